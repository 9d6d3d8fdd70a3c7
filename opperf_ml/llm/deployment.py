"""A deployment: a model, and how it is run."""

from dataclasses import dataclass, replace

from opperf_ml.core.errors import ConfigError, UsageError
from opperf_ml.hardware import Hardware
from opperf_ml.llm.architecture import Architecture
from opperf_ml.llm.architectures import read_architecture
from opperf_ml.llm.backends import Backend, find_backend
from opperf_ml.llm.config import ModelConfig
from opperf_ml.llm.options import DeploymentOptions
from opperf_ml.llm.precision import Precision, read_precision
from opperf_ml.llm.refusals import NoArithmeticError, reason_of
from opperf_ml.llm.setup import Setup


@dataclass(frozen=True)
class Deployment(Setup):
    model: Architecture

    @classmethod
    def of(
        cls, config: ModelConfig, hardware: Hardware, options: DeploymentOptions
    ) -> "Deployment":
        model = read_architecture(config, options.approximate)
        check_split(model, options.tp, options.ep)
        precision, guesses = _precision(config, hardware, model, options)
        backend = find_backend(options.engine, hardware)
        if options.kv_dtype in (None, "auto"):
            cache = backend.cache_of_weights.get(precision.name, precision.cache)
            precision = replace(precision, cache=cache)
        return cls(
            model=replace(model, assumptions=model.assumptions + guesses),
            hardware=hardware,
            options=options,
            precision=precision,
            backend=backend,
            capture_sizes=_capture_sizes(backend, options),
            draft=_draft(model, options),
            measured_kernels=frozenset(),
        )

    @property
    def assumptions(self) -> tuple[str, ...]:
        """What had to be assumed of the model and of the backend."""
        return self.model.assumptions + self.backend.assumptions


def check_split(model: Architecture, tp: int, ep: int) -> None:
    """Raise `UsageError` if the model cannot be split so."""
    for layer in model.layer_counts:
        layer.mixer.check_split(tp, ep)
        layer.mlp.check_split(tp, ep)
    if ep > 1 and not model.experts:
        raise UsageError(f"ep is {ep}, but the model has no experts")
    if tp % ep and ep % tp:
        raise UsageError(f"ep is {ep}; it must be a divisor or a multiple of tp ({tp})")


def _precision(
    config: ModelConfig, hardware: Hardware, model: Architecture, options: DeploymentOptions
) -> tuple[Precision, tuple[str, ...]]:
    """The types, and what `approximate` had to guess of them."""
    has_experts = bool(model.experts)
    try:
        return read_precision(config, hardware, has_experts, options.dtype, options.kv_dtype), ()
    except (ConfigError, NoArithmeticError) as refusal:
        if not options.approximate:
            raise
        nearest_dtype = "w8a8" if isinstance(refusal, NoArithmeticError) else None
        dtype = options.dtype or nearest_dtype
        precision = read_precision({}, hardware, has_experts, dtype, options.kv_dtype)
        return precision, (f"{reason_of(refusal)}, so the weights are taken as {precision.name}",)


def _capture_sizes(backend: Backend, options: DeploymentOptions) -> tuple[int, ...]:
    if options.capture_sizes is not None:
        return options.capture_sizes
    decode_tokens = 1 + options.speculative_tokens
    return tuple(sorted(set(backend.capture_sizes(decode_tokens))))


def _draft(model: Architecture, options: DeploymentOptions) -> str:
    if not options.speculative_tokens:
        return "none"
    return options.draft or ("mtp" if model.has_mtp else "eagle3")
