"""How a checkpoint says that it is quantised."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from opperf_ml.llm.config import DESCRIPTION, ModelConfig
from opperf_ml.llm.refusals import NotCoveredError

STATIC_W8A8 = "w8a8_static"  # Activations have a fixed scale, so a norm can quantise them.
PLAIN = ""  # Not quantised.
NAME_A_DTYPE = "say what it runs in with `dtype=`, such as bf16 or w8a8"

# The kinds of matrix that a checkpoint may quantise.
EXPERTS = "experts"
SHARED_UP = "shared up"
SHARED_DOWN = "shared down"
UP = "up"
DOWN = "down"
MIXER_IN = "mixer in"
MIXER_OUT = "mixer out"
LINEAR_IN = "linear in"
LINEAR_OUT = "linear out"
HEAD = "head"

_NAME_PATTERNS = {  # The first that matches a weight's name gives its kind.
    SHARED_DOWN: re.compile(r"shared_experts?\.down_proj"),
    SHARED_UP: re.compile(r"shared_experts?\.(gate_up|up)_proj"),
    EXPERTS: re.compile(r"\.experts\."),
    DOWN: re.compile(r"\.down_proj"),
    UP: re.compile(r"\.(gate_up|up)_proj"),
    LINEAR_OUT: re.compile(r"linear_attn\.out_proj"),
    LINEAR_IN: re.compile(r"linear_attn\.in_proj_qkv"),
    MIXER_OUT: re.compile(r"\.o_proj"),
    MIXER_IN: re.compile(r"\.(q|k|v|qkv|q_a|q_b|kv_a)_proj"),
    HEAD: re.compile(r"lm_head"),
}
_TYPICAL_NAMES = {
    UP: "mlp.up_proj",
    DOWN: "mlp.down_proj",
    EXPERTS: "mlp.experts.0.up_proj",
    SHARED_UP: "mlp.shared_experts.up_proj",
    SHARED_DOWN: "mlp.shared_experts.down_proj",
    MIXER_IN: "self_attn.q_proj",
    MIXER_OUT: "self_attn.o_proj",
    LINEAR_IN: "linear_attn.in_proj_qkv",
    LINEAR_OUT: "linear_attn.out_proj",
}
_DTYPE_OF_LABEL = {
    "float": PLAIN,
    "w8a8": STATIC_W8A8,
    "w8a8s": STATIC_W8A8,
    "w8a8sc": STATIC_W8A8,
    "w8a8_dynamic": "w8a8",
    "w8a8_mix": "w8a8",
    "w4a8": "w4a8",
    "w4a8_dynamic": "w4a8",
    "w8a8_mxfp8": "fp8_block",
    "w8a16": "w8a16",
    "w4a16": "w4a16",
}
_MALFORMED = (AttributeError, KeyError, StopIteration, TypeError)


def described_dtypes(config: ModelConfig) -> dict[str, Counter[str]]:
    """For each kind of matrix in msModelSlim's description, how many have each type."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for name, label in _description(config).items():
        if matrix := _kind_of_weight(name):
            counts[matrix][_labelled(label, f"{DESCRIPTION} gives {name:.80}")] += 1
    return dict(counts)


def ignored_matrices(config: ModelConfig) -> list[str]:
    """The kinds that compressed-tensors leaves unquantised in every layer."""
    ignored = _scheme(config).get("ignore")
    entries = map(str, ignored) if isinstance(ignored, list) else ()
    patterns = [entry.removeprefix("re:") for entry in entries if entry.startswith("re:")]

    def is_ignored(layer: int, name: str) -> bool:
        return any(re.match(pattern, f"model.layers.{layer}.{name}") for pattern in patterns)

    try:
        return [
            matrix
            for matrix, name in _TYPICAL_NAMES.items()
            if is_ignored(0, name) and is_ignored(10, name)
        ]
    except re.error as error:
        reason = f"quantization_config ignores a bad pattern ({error})"
        raise NotCoveredError(reason, NAME_A_DTYPE) from None


def cache_dtype(config: ModelConfig) -> str:
    """The KV cache's type, or `PLAIN`."""
    scheme = _scheme(config).get("kv_cache_scheme")
    if isinstance(scheme, Mapping):
        return "fp8" if scheme.get("type") == "float" else "int8"
    description = _description(config)
    labels = (description.get("kv_cache_type"), description.get("kv_quant_type"))
    return "int8" if description.get("fa_quant_type") or "C8" in labels else PLAIN


def scale_bits(config: ModelConfig) -> float:
    """What the scales of groups of weights add to each quantised weight."""
    scheme = _scheme(config)
    if scheme.get("quant_method") == "mxfp4":
        return 8 / 32
    with suppress(*_MALFORMED):
        scheme = dict(_first_group(scheme)["weights"])
    group_size = scheme.get("group_size")
    return 16 / group_size if isinstance(group_size, int) and group_size > 0 else 0.0


def declared_dtype(config: ModelConfig) -> str:
    """The one type that the checkpoint names for itself, or `PLAIN`."""
    if label := _description(config).get("model_quant_type"):
        return _labelled(label, f"{DESCRIPTION} gives the model")
    if label := config.get("quantize"):  # It does not tell a static scale from a dynamic one.
        dtype = _labelled(label, "quantize gives the model")
        return "w8a8" if dtype == STATIC_W8A8 else dtype
    scheme = config.get("quantization_config")
    if not scheme:
        return PLAIN
    if scheme_dtype := _dtype_of_scheme(_scheme(config)):
        return scheme_dtype
    method = scheme.get("quant_method") if isinstance(scheme, Mapping) else scheme
    reason = f"the step model does not cover quant_method {method!r:.60}"
    raise NotCoveredError(reason, NAME_A_DTYPE)


def _kind_of_weight(name: str) -> str | None:
    is_of_vision_tower = "vis" in name.partition(".layers.")[0]
    if is_of_vision_tower or not name.endswith((".weight", "_proj")):
        return None
    return next((kind for kind, pattern in _NAME_PATTERNS.items() if pattern.search(name)), None)


def _dtype_of_scheme(scheme: Mapping[str, Any]) -> str | None:
    method = scheme.get("quant_method")
    if method == "fp8":
        return "fp8_block" if scheme.get("weight_block_size") else "fp8"
    if method == "mxfp4":
        return "w4a16"
    if method in ("awq", "gptq"):
        return _DTYPE_OF_LABEL.get(f"w{scheme.get('bits')}a16")
    try:
        return _dtype_of_group(_first_group(scheme))
    except _MALFORMED:
        return None


def _dtype_of_group(group: Mapping[str, Any]) -> str | None:
    """For a group of compressed-tensors."""
    weights = group["weights"]
    inputs = group.get("input_activations")
    if not inputs:
        return _DTYPE_OF_LABEL.get(f"w{weights['num_bits']}a16")
    if weights["type"] == "float":
        if weights["num_bits"] != 8:
            return None
        return "fp8_block" if weights.get("strategy") == "block" else "fp8"
    scaling = "_dynamic" if inputs["dynamic"] else ""
    return _DTYPE_OF_LABEL.get(f"w{weights['num_bits']}a{inputs['num_bits']}{scaling}")


def _first_group(scheme: Mapping[str, Any]) -> Mapping[str, Any]:
    return next(iter(scheme["config_groups"].values()))


def _scheme(config: ModelConfig) -> Mapping[str, Any]:
    scheme = config.get("quantization_config")
    return scheme if isinstance(scheme, Mapping) else {}


def _description(config: ModelConfig) -> Mapping[str, Any]:
    description = config.get(DESCRIPTION)
    return description if isinstance(description, Mapping) else {}


def _labelled(label: object, where: str) -> str:
    dtype = _DTYPE_OF_LABEL.get(str(label).strip().lower())
    if dtype is None:
        reason = f"{where} the type {label!r:.60}, which the step model does not cover"
        raise NotCoveredError(reason, NAME_A_DTYPE)
    return dtype
