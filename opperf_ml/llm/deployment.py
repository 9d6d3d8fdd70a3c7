"""A deployment: a model, and how it is run."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from opperf_ml.core.errors import ConfigError, UsageError
from opperf_ml.hardware import Hardware
from opperf_ml.llm.architecture import Architecture
from opperf_ml.llm.architectures import read_architecture
from opperf_ml.llm.backends import Backend, find_backend
from opperf_ml.llm.config import ModelConfig
from opperf_ml.llm.limits import NO_LIMITS, ServerLimits
from opperf_ml.llm.options import DeploymentOptions
from opperf_ml.llm.precision import Precision, read_precision
from opperf_ml.llm.refusals import NoArithmeticError, reason_of
from opperf_ml.llm.setup import Setup
from opperf_ml.llm.stages import Stage, cut_into_stages


@dataclass(frozen=True)
class Deployment(Setup):
    model: Architecture
    stages: tuple[Stage, ...]
    launch_notes: tuple[str, ...]  # What its launch line says that is not modelled, in words.

    @classmethod
    def of(
        cls,
        config: ModelConfig,
        hardware: Hardware,
        options: DeploymentOptions,
        limits: ServerLimits = NO_LIMITS,
        launch_notes: tuple[str, ...] = (),
    ) -> "Deployment":
        model = read_architecture(config, options.approximate)
        check_split(model, options.tp, options.ep)
        _check_context_split(model, options)
        dp = _data_parallel_ranks(options)
        precision, guesses = _precision(config, hardware, model, options)
        backend = find_backend(options.engine, hardware)
        if options.kv_dtype in (None, "auto"):
            cache = backend.cache_of_weights.get(precision.name, precision.cache)
            precision = replace(precision, cache=cache)
        capture_sizes = _capture_sizes(backend, options)
        return cls(
            model=replace(model, assumptions=model.assumptions + guesses),
            hardware=hardware,
            options=options,
            precision=precision,
            backend=backend,
            stages=cut_into_stages(len(model.layers), options.pp, options.pp_layers),
            dp=dp,
            replicas=dp if model.experts else 1,
            limits=limits,
            launch_notes=launch_notes,
            capture_sizes=capture_sizes,
            graph_mode=_graph_mode(backend, options) if capture_sizes else "none",
            draft=_draft(model, options),
            measured_kernels=frozenset(),
        )

    @property
    def assumptions(self) -> tuple[str, ...]:
        """What had to be assumed of the model, the backend, the options and the launch line."""
        return (
            *self.model.assumptions,
            *self.backend.assumptions,
            *_assumed_of_options(self),
            *self.launch_notes,
        )


def check_split(model: Architecture, tp: int, ep: int) -> None:
    """Raise `UsageError` if the model cannot be split so."""
    for layer in model.layer_counts:
        layer.mixer.check_split(tp, ep)
        layer.mlp.check_split(tp, ep)
    if ep > 1 and not model.experts:
        raise UsageError(f"ep is {ep}, but the model has no experts")
    if tp % ep and ep % tp:
        raise UsageError(f"ep is {ep}; it must be a divisor or a multiple of tp ({tp})")


def _check_context_split(model: Architecture, options: DeploymentOptions) -> None:
    if options.dcp == options.pcp == 1:
        return
    if options.tp % options.dcp:
        raise UsageError(f"dcp is {options.dcp}; it must divide tp ({options.tp})")
    for layer in model.layer_counts:
        layer.mixer.check_context_split(options.tp, options.dcp)


def _data_parallel_ranks(options: DeploymentOptions) -> int:
    """Across ranks, vLLM shares out whole experts over every device or over none."""
    stage_devices = options.tp * options.pcp
    dp = options.dp or max(options.ep // stage_devices, 1)
    is_within_one_group = dp == options.pcp == 1 and options.ep <= options.tp
    if not is_within_one_group and options.ep not in (1, stage_devices * dp):
        product = "tp x pcp x dp" if options.pcp > 1 else "tp x dp"
        raise UsageError(
            f"ep is {options.ep} and dp is {dp}; ep must be {product} ({stage_devices * dp}) to"
            " share out the experts, or 1 to split each expert's width"
        )
    return dp


def _assumed_of_options(setup: Setup) -> Iterator[str]:
    if setup.pp > 1:
        yield "pipeline parallelism is priced from its operators, and rests on no measured step"
    if setup.context_ranks > 1:
        yield "context parallelism is priced from its operators, and rests on no measured step"
    if setup.options.graph_mode not in (None, setup.graph_mode):
        yield (
            f"graph mode {setup.options.graph_mode} has no effect, since there is no engine that"
            " captures a graph of any size"
        )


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
    if options.graph_mode == "none":
        return ()
    if options.capture_sizes is not None:
        return options.capture_sizes
    decode_tokens = 1 + options.speculative_tokens
    return tuple(sorted(set(backend.capture_sizes(decode_tokens))))


def _graph_mode(backend: Backend, options: DeploymentOptions) -> str:
    if options.graph_mode:
        return options.graph_mode
    runs_prompts_eagerly = backend.engine and not backend.captures_prompts
    return "full_decode_only" if runs_prompts_eagerly else "full_and_piecewise"


def _draft(model: Architecture, options: DeploymentOptions) -> str:
    if not options.speculative_tokens:
        return "none"
    return options.draft or ("mtp" if model.has_mtp else "eagle3")
