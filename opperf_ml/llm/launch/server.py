"""The deployment that a launch line describes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from opperf_ml.core import arguments
from opperf_ml.core.errors import UsageError
from opperf_ml.hardware import Hardware
from opperf_ml.llm.config import GivenConfig, ModelConfig
from opperf_ml.llm.deployment import Deployment
from opperf_ml.llm.launch import captures, weights
from opperf_ml.llm.launch.conflicts import conflicts
from opperf_ml.llm.launch.flags import Flags, refusal, whole_number
from opperf_ml.llm.launch.shell import server_call
from opperf_ml.llm.limits import ServerLimits
from opperf_ml.llm.options import OPTION_NAMES, DeploymentOptions

_SPLIT_FLAGS = {
    "tp": "--tensor-parallel-size",
    "dp": "--data-parallel-size",
    "pp": "--pipeline-parallel-size",
    "dcp": "--decode-context-parallel-size",
    "pcp": "--prefill-context-parallel-size",
}
_DRAFTLESS_METHODS = ("ngram", "ngram_gpu", "suffix")
_FITTED_LENGTHS = ("-1", "auto")  # vLLM then takes the longest request that fits.


@dataclass(frozen=True)
class Server:
    """All that a launch line says, whichever chip it runs on."""

    config: ModelConfig
    keywords: Mapping[str, Any]  # The options that the line or the caller gave.
    limits: ServerLimits
    asked_sizes: captures.AskedSizes
    notes: tuple[str, ...]
    model_name: str | None  # As the line names it. None if it does not, or by an unset variable.

    def options(self, hardware: Hardware) -> DeploymentOptions:
        """Its options on a chip, which decides the graphs that are captured by default."""
        options = DeploymentOptions.from_keywords(self.keywords)
        if options.capture_sizes is not None:
            return options
        sizes = self.asked_sizes.captured(hardware, options, self.limits)
        return replace(options, capture_sizes=sizes)

    def deployment(self, hardware: Hardware) -> Deployment:
        options = self.options(hardware)
        return Deployment.of(self.config, hardware, options, self.limits, self.notes)


def read_server(line: str, config: GivenConfig | None = None, **overrides: Any) -> Server:
    """`config` stands for the line's model, and any of `overrides` for the line's own option."""
    arguments.known_keywords(overrides, OPTION_NAMES)
    overrides = {name: value for name, value in overrides.items() if value is not None}
    flags = Flags(server_call(line))
    if flags.take("--config"):
        raise UsageError("the command's --config file is not read; write its settings as flags")
    model = weights.model_name(flags)
    served_config = weights.served_config(flags, model, config)
    if "dtype" in overrides:
        flags.take("--quantization")
        dtype = overrides["dtype"]
        dtype_notes: list[str] = []
    else:
        dtype, dtype_notes = weights.weights_dtype(flags, model, served_config)
    speculation, draft_notes = _speculation(flags)
    graph_mode, graph_notes = captures.graph_mode(flags)
    asked_sizes = captures.AskedSizes.of(flags)
    keywords = {
        "engine": "vllm",
        "dtype": dtype,
        "kv_dtype": weights.cache_dtype(flags),
        "graph_mode": graph_mode,
        **speculation,
        **_split(flags, overrides),
        **overrides,
    }
    limits = _limits(flags)
    notes = [
        *conflicts(flags, limits, served_config),
        *dtype_notes,
        *draft_notes,
        *graph_notes,
        *asked_sizes.notes(),
        *flags.notes(),
    ]
    return Server(
        config=served_config,
        keywords={name: value for name, value in keywords.items() if value is not None},
        limits=limits,
        asked_sizes=asked_sizes,
        notes=tuple(notes),
        model_name=model if model and "$" not in model else None,
    )


def _split(flags: Flags, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A size that is overridden need not be readable, as where a script takes it as `$1`."""
    split: dict[str, Any] = {}
    for name, flag in _SPLIT_FLAGS.items():
        value = flags.take(flag)
        if name in overrides:
            split[name] = overrides[name]
        elif value is not None:
            split[name] = whole_number(flag, value)
    sizes = DeploymentOptions.from_keywords(split)
    if flags.switch("--enable-expert-parallel"):
        split["ep"] = sizes.tp * sizes.pcp * (sizes.dp or 1)
    stage_layers = flags.wholes("VLLM_PP_LAYER_PARTITION")
    if "pp" not in overrides or len(stage_layers or ()) == sizes.pp:
        split["pp_layers"] = stage_layers
    return split


def _speculation(flags: Flags) -> tuple[dict[str, Any], list[str]]:
    method = flags.text("--speculative-config.method", "--spec-method")
    draft_model = flags.take("--speculative-config.model", "--spec-model")
    tokens = flags.whole("--speculative-config.num_speculative_tokens", "--spec-tokens")
    if not (method or draft_model or tokens):
        return {}, []
    method = method or _method_of(draft_model)
    notes = []
    if method.endswith("mtp"):
        draft = "mtp"
    elif method in _DRAFTLESS_METHODS:
        draft = "none"
    else:
        draft = "eagle3"
        if method != "eagle3":
            notes.append(f"the speculative method {method:.60} is priced as an EAGLE3 draft")
    if tokens is None:
        notes.append("num_speculative_tokens is not given, and is taken as 1")
    return {"speculative_tokens": 1 if tokens is None else tokens, "draft": draft}, notes


def _method_of(draft_model: object) -> str:
    """vLLM tells the method from the draft's name."""
    if not draft_model:
        return "mtp"
    name = str(draft_model).lower()
    return next(
        (method for method in ("eagle3", "eagle", "ngram") if method in name), "draft_model"
    )


def _limits(flags: Flags) -> ServerLimits:
    names_a_length = flags.has("--max-model-len")
    return ServerLimits(
        memory_share=_share(flags, "--gpu-memory-utilization", "--device-memory-utilization"),
        max_batch_tokens=_limit(flags, "--max-num-batched-tokens"),
        max_requests=_limit(flags, "--max-num-seqs"),
        max_request_tokens=_limit(flags, "--max-model-len", unlimited=_FITTED_LENGTHS),
        block_tokens=_limit(flags, "--block-size"),
        prefix_caching=flags.switch("--enable-prefix-caching"),
        chunked_prefill=flags.switch("--enable-chunked-prefill"),
        async_scheduling=flags.switch("--async-scheduling"),
        kv_bytes=_limit(flags, "--kv-cache-memory-bytes"),
        needs_longest_context=not names_a_length,
    )


def _limit(flags: Flags, name: str, unlimited: tuple[str, ...] = ()) -> int | None:
    value = flags.take(name)
    if value is None or value in unlimited:
        return None
    limit = whole_number(name, value)
    if not limit:
        raise refusal(name, value, "at least 1")
    return limit


def _share(flags: Flags, *names: str) -> float | None:
    value = flags.take(*names)
    if value is None:
        return None
    try:
        return arguments.positive(names[0], float(str(value)), most=1)
    except (ValueError, UsageError):
        raise refusal(names[0], value, "above 0 and at most 1") from None
