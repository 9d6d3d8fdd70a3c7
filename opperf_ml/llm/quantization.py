"""How a checkpoint says that it is quantised."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from opperf_ml.core.errors import ConfigError
from opperf_ml.llm.config import DESCRIPTION, ModelConfig

STATIC = (
    "w8a8_static"  # Activations have a fixed scale, so a norm can quantise them on its way out.
)
PLAIN = ""  # Not quantised.
NAME_A_DTYPE = "say what it runs in with `dtype=`, such as bf16 or w8a8"

# The kinds of layer, each with a pattern of its weights' names. The first that matches counts.
EXPERTS, SHARED_UP, SHARED_DOWN, UP, DOWN = "experts", "shared up", "shared down", "up", "down"
MIXER_IN, MIXER_OUT, LINEAR_IN, LINEAR_OUT, HEAD = (
    "mixer in",
    "mixer out",
    "linear in",
    "linear out",
    "head",
)
_WEIGHTS = re.compile(
    r"(?P<shared_down>shared_experts?\.down_proj)|(?P<shared_up>shared_experts?\.(gate_up|up)_proj)"
    r"|(?P<experts>\.experts\.)|(?P<down>\.down_proj)|(?P<up>\.(gate_up|up)_proj)"
    r"|(?P<linear_out>linear_attn\.out_proj)|(?P<linear_in>linear_attn\.in_proj_qkv)"
    r"|(?P<mixer_out>\.o_proj)|(?P<mixer_in>\.(q|k|v|qkv|q_a|q_b|kv_a)_proj)|(?P<head>lm_head)"
)
_MODULES = {  # A typical name of each kind.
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
_LABELS = {
    "float": PLAIN,
    **dict.fromkeys(("w8a8", "w8a8s", "w8a8sc"), STATIC),
    **dict.fromkeys(("w8a8_dynamic", "w8a8_mix"), "w8a8"),
    **dict.fromkeys(("w4a8", "w4a8_dynamic"), "w4a8"),
    "w8a8_mxfp8": "fp8_block",
    "w8a16": "w8a16",
    "w4a16": "w4a16",
}


def described_types(settings: ModelConfig) -> dict[str, Counter[str]]:
    """For each kind of layer that msModelSlim's description lists, how many of its weights have each type."""
    found: dict[str, Counter[str]] = defaultdict(Counter)
    for name, label in _description(settings).items():
        is_language_weight = (
            name.endswith((".weight", "_proj")) and "vis" not in name.partition(".layers.")[0]
        )
        if is_language_weight and (match := _WEIGHTS.search(name)):
            found[str(match.lastgroup).replace("_", " ")][
                _labelled(label, f"{DESCRIPTION} gives {name:.80}")
            ] += 1
    return dict(found)


def ignored_kinds(settings: ModelConfig) -> list[str]:
    """Those that compressed-tensors leaves unquantised in every layer."""
    ignored = _scheme(settings).get("ignore")
    patterns = [
        each[3:]
        for each in map(str, ignored if isinstance(ignored, list) else ())
        if each.startswith("re:")
    ]
    try:
        return [
            kind
            for kind, module in _MODULES.items()
            if all(
                any(re.match(each, f"model.layers.{layer}.{module}") for each in patterns)
                for layer in (0, 10)
            )
        ]
    except re.error as error:
        raise ConfigError(
            f"quantization_config ignores a bad pattern ({error}); {NAME_A_DTYPE}"
        ) from None


def cache_type(settings: ModelConfig) -> str:
    """Or PLAIN."""
    description, scheme = _description(settings), _scheme(settings).get("kv_cache_scheme")
    if isinstance(scheme, Mapping):
        return "fp8" if scheme.get("type") == "float" else "int8"
    is_int8 = description.get("fa_quant_type") or "C8" in map(
        description.get, ("kv_cache_type", "kv_quant_type")
    )
    return "int8" if is_int8 else PLAIN


def scale_bits(settings: ModelConfig) -> float:
    """What the scales of groups of weights add to each quantised one."""
    scheme = _scheme(settings)
    if scheme.get("quant_method") == "mxfp4":
        return 8 / 32
    with suppress(AttributeError, KeyError, StopIteration, TypeError):
        scheme = {**next(iter(scheme["config_groups"].values()))["weights"]}
    return 16 / size if isinstance(size := scheme.get("group_size"), int) and size > 0 else 0.0


def declared_type(settings: ModelConfig) -> str:
    """The one type that the checkpoint names for itself, or PLAIN."""
    if label := _description(settings).get("model_quant_type"):
        return _labelled(label, f"{DESCRIPTION} gives the model")
    if label := settings.get("quantize"):  # It does not tell a static scale from a dynamic one.
        return _labelled(label, "quantize gives the model").replace(STATIC, "w8a8")
    if not (scheme := settings.get("quantization_config")):
        return PLAIN
    method = scheme.get("quant_method") if isinstance(scheme, Mapping) else scheme
    if isinstance(scheme, Mapping) and (found := _of_scheme(method, scheme)):
        return found
    raise ConfigError(f"the step model does not cover quant_method {method!r:.60}; {NAME_A_DTYPE}")


def _of_scheme(method: Any, scheme: Mapping[str, Any]) -> str | None:
    if method == "fp8":
        return "fp8_block" if scheme.get("weight_block_size") else "fp8"
    if method == "mxfp4":
        return "w4a16"
    if method in ("awq", "gptq"):
        return _LABELS.get(f"w{scheme.get('bits')}a16")
    try:
        group = next(iter(scheme["config_groups"].values()))  # compressed-tensors
        weights, inputs = group["weights"], group.get("input_activations")
        if not inputs:
            return _LABELS.get(f"w{weights['num_bits']}a16")
        if weights["type"] == "float":
            in_blocks = weights.get("strategy") == "block"
            return None if weights["num_bits"] != 8 else "fp8_block" if in_blocks else "fp8"
        return _LABELS.get(
            f"w{weights['num_bits']}a{inputs['num_bits']}{'_dynamic' if inputs['dynamic'] else ''}"
        )
    except (AttributeError, KeyError, StopIteration, TypeError):
        return None


def _scheme(settings: ModelConfig) -> Mapping[str, Any]:
    scheme = settings.get("quantization_config")
    return scheme if isinstance(scheme, Mapping) else {}


def _description(settings: ModelConfig) -> Mapping[str, Any]:
    description = settings.get(DESCRIPTION)
    return description if isinstance(description, Mapping) else {}


def _labelled(label: Any, where: str) -> str:
    if (found := _LABELS.get(str(label).strip().lower())) is None:
        raise ConfigError(
            f"{where} the type {label!r:.60}, which the step model does not cover; {NAME_A_DTYPE}"
        )
    return found
