"""Have a Triton autotuner time only the few configs that a model ranks first.

    @triton.autotune(
        configs=CONFIGS,
        key=["M", "N", "K"],
        prune_configs_by={"early_config_prune": keep_best("blocked_matmul", ["M", "N", "K"])},
    )

The op's fields and variants have the names of the kernel's arguments, in lower case.
"""

from opperf_ml import Predictor


def keep_best(op, sizes, top=3, hardware=None):
    """Return an `early_config_prune` that keeps `top` configs. `sizes` names the shape's fields."""
    predictor = Predictor(hardware)

    def prune(configs, named_args, **keywords):
        arguments = named_args | keywords
        shape = {name.lower(): arguments[name] for name in sizes}
        kept = []
        for ranked in predictor.best_variants(op, shape):
            kept += [config for config in configs if is_variant(config, ranked.variant)]
            if len(kept) >= top:
                break
        return kept[:top] or configs

    return prune


def is_variant(config, variant):
    settings = {name.lower(): value for name, value in config.all_kwargs().items()}
    return variant.items() <= settings.items()
