"""A deployment: a model, and how it is run."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from opperf_ml.core.constants import documented
from opperf_ml.core.errors import UsageError
from opperf_ml.hardware import Hardware
from opperf_ml.llm.architecture import Architecture
from opperf_ml.llm.architectures import read_architecture
from opperf_ml.llm.backends import Backend, find_backend
from opperf_ml.llm.config import ModelConfig
from opperf_ml.llm.layers.base import ROWS, SplitWidth
from opperf_ml.llm.limits import NO_LIMITS, ServerLimits
from opperf_ml.llm.options import DeploymentOptions
from opperf_ml.llm.precision import read_precision
from opperf_ml.llm.quantization import EXPERTS
from opperf_ml.llm.refusals import CutBlockError
from opperf_ml.llm.setup import Setup
from opperf_ml.llm.stages import Stage, cut_into_stages

_LEAST_EXPERT_GROUP = documented(
    32, "vLLM halves the groups of an expert's integer weights until they fit, down to this size."
)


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
        precision = read_precision(
            config, hardware, options, layers=len(model.layers), has_experts=bool(model.experts)
        )
        backend = find_backend(options.engine, hardware)
        if options.kv_dtype in (None, "auto"):
            cache = backend.cache_of_weights.get(precision.name, precision.cache)
            precision = replace(precision, cache=cache)
        capture_sizes = _capture_sizes(backend, options)
        deployment = cls(
            model=replace(model, assumptions=model.assumptions + precision.assumptions),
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
        try:
            _check_blocks(deployment)
        except CutBlockError as refusal:
            if not options.approximate:
                raise
            guesses = (*deployment.model.assumptions, f"{refusal.reason}, so it may not start")
            return replace(deployment, model=replace(model, assumptions=guesses))
        return deployment

    def like_layers(self, indexes: range) -> list[list[int]]:
        """Those layers, in groups that have the same sizes and are quantised alike."""
        groups: dict[object, list[int]] = defaultdict(list)
        for index in indexes:
            groups[self.model.layers[index], self.precision.of_layer(index)].append(index)
        return list(groups.values())

    @property
    def assumptions(self) -> tuple[str, ...]:
        """What had to be assumed of the model, the backend, the options and the launch line."""
        return (
            *self.model.assumptions,
            *self.backend.assumptions,
            *_assumed_of_options(self),
            *self.draft_assumptions,
            *self.launch_notes,
        )

    @property
    def draft_assumptions(self) -> tuple[str, ...]:
        if self.draft == "mtp" and not self.model.has_mtp:
            return ("the checkpoint is taken to have an MTP layer, though its config names none",)
        return ()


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


def _check_blocks(deployment: Deployment) -> None:
    """The weights of a block or a group share one scale, so vLLM refuses to split it."""
    layers = deployment.model.layers
    for first, *_ in deployment.like_layers(range(len(layers))):
        layer = layers[first]
        for split in (*layer.mixer.split_widths(deployment), *layer.mlp.split_widths(deployment)):
            block = deployment.precision.storage(split.matrix, first).block
            if block and split.local < split.whole:
                _check_block(deployment, split, block)


def _check_block(setup: Setup, split: SplitWidth, block: tuple[int, int]) -> None:
    is_group = block[ROWS] == 1
    side = block[split.axis]
    is_regrouped = is_group and split.matrix == EXPERTS and split.local % _LEAST_EXPERT_GROUP == 0
    if split.local % side == 0 or is_regrouped:
        return
    remedy = "use a smaller tp"
    if split.matrix == EXPERTS:
        remedy += ", or share out whole experts with `ep=`"
    raise CutBlockError(
        f"tp {setup.tp} and ep {setup.ep} leave each device {split.local} of the {split.whole}"
        f" columns of {split.what}, which cuts a {'group' if is_group else 'block'} of {side} that"
        " shares one scale",
        remedy,
    )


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
