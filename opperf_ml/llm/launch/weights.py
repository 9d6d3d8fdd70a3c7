"""What a launch line says of the model: its config, and the types of its weights and its cache."""

import re
from pathlib import Path
from typing import Any

from opperf_ml.core.errors import ConfigError, UsageError
from opperf_ml.llm.architectures.towers import AUDIO, VISION
from opperf_ml.llm.config import SIDE_FILES, TENSORS, GivenConfig, ModelConfig, read_config
from opperf_ml.llm.hub_cache import cached_model, is_model_id
from opperf_ml.llm.launch.flags import Flags, merged, refusal

_FLOAT_DTYPES = {
    "half": "float16",
    "float16": "float16",
    "bfloat16": "bfloat16",
    "float": "float32",
    "float32": "float32",
}
# What a model's name says of its weights. The first pattern that it has decides.
_DTYPES_IN_NAMES = {
    r"w4a8|w4afp8": "w4a8",
    r"w4a16": "w4a16",
    r"mxfp8": "mxfp8",
    r"mxfp4": "mxfp4",
    r"fp4": "nvfp4",
    r"fp8": "fp8",
    r"w4a4": "w4a4",
    r"w8a8": "w8a8",
    r"w8a16|(awq|gptq).*(int8|8bit)": "w8a16",
    r"awq|gptq|int4": "w4a16",
    r"int8": "w8a8",
}
_DTYPES_OF_METHODS = {"ascend": "w8a8", "awq": "w4a16", "gptq": "w4a16"}
_INT8_CACHE_SWITCHES = (
    "--additional-config.enable_sparse_sfa_c8",
    "--additional-config.enable_sparse_c8",
)
_INT8_INDEXER_SWITCH = "--additional-config.enable_sparse_li_c8"
_MEDIA_LIMITS = "--limit-mm-per-prompt"
_MEDIA_OF_TOWERS = {VISION: ("image", "video"), AUDIO: ("audio",)}


def model_name(flags: Flags) -> str:
    """It is empty if the line names no model."""
    named = flags.take("--model")
    if named is None and flags.positionals:
        named = flags.positionals.pop(0)
    return str(named or "")


def served_config(flags: Flags, model: str, given: GivenConfig | None) -> dict[str, Any]:
    """The config as vLLM has it once the line has changed it."""
    location = flags.take("--hf-config-path") or model
    revision = flags.take("--revision")
    config = _located_config(str(location), revision) if given is None else read_config(given)
    changes = read_config(flags.json_object("--hf-overrides"))
    if rope_scaling := flags.json_object("--rope-scaling"):
        changes["rope_scaling"] = rope_scaling
    dtype = flags.text("--dtype")
    if dtype and dtype != "auto":
        if dtype not in _FLOAT_DTYPES:
            raise refusal("--dtype", dtype, f"one of auto, {', '.join(_FLOAT_DTYPES)}")
        changes["torch_dtype"] = _FLOAT_DTYPES[dtype]
    elif _is_float32(merged(config, changes)):  # Unless it is asked for, vLLM halves it.
        changes["torch_dtype"] = "bfloat16"
    return merged(config, changes | _unused_towers(flags, config))


def weights_dtype(flags: Flags, model: str, config: ModelConfig) -> tuple[str | None, list[str]]:
    """The type, or None where the config settles it; and what had to be assumed."""
    method = flags.text("--quantization")
    if method == "None":  # As vLLM lets a script turn it off.
        method = None
    stored_method = _stored_method(config)
    is_described = config.get("quantize") or any(name in config for name in SIDE_FILES)
    # The config of a model that was published in fp8 is often given for its integer conversion.
    if is_described or stored_method not in (None, "fp8"):
        return None, _mismatch_notes(method, stored_method)
    if method == "fp8":
        return (None if stored_method else "fp8"), []
    if TENSORS in config and not method:  # The weights' own files know better than a name.
        return None, []
    if in_name := _dtype_in_name(model, stored_method):
        return in_name, [
            f"the weights are taken as {in_name}, from the model's name, though the config does"
            " not say so"
        ]
    if not method:
        return None, []
    dtype = _DTYPES_OF_METHODS.get(method.removesuffix("_marlin"))
    if not dtype:
        raise UsageError(
            f"the command's --quantization is {method!r:.60}, which the config does not describe;"
            " give the checkpoint's own config, or `dtype=`"
        )
    return dtype, [
        f"--quantization is {method}, but the config does not describe the quantised weights,"
        f" so they are taken as {dtype}"
    ]


def cache_dtype(flags: Flags) -> str | None:
    """vLLM names a type's layouts too, as in fp8_e4m3. vLLM-Ascend has switches of its own."""
    if flags.switch(*_INT8_CACHE_SWITCHES):
        flags.take(_INT8_INDEXER_SWITCH)
        return "int8"
    name = flags.text("--kv-cache-dtype")
    return name and next((dtype for dtype in ("fp8", "int8") if name.startswith(dtype)), name)


def _is_float32(config: ModelConfig) -> bool:
    return (config.get("torch_dtype") or config.get("dtype")) == "float32"


def _unused_towers(flags: Flags, config: ModelConfig) -> dict[str, None]:
    """vLLM does not load a tower if a prompt may hold nothing that it encodes."""
    is_text_only = flags.switch("--language-model-only")
    limits = flags.peek(_MEDIA_LIMITS)
    unused: dict[str, None] = {}
    for tower, media in _MEDIA_OF_TOWERS.items():
        if isinstance(limits, dict) and all(limits.get(medium) == 0 for medium in media):
            flags.take(*(f"{_MEDIA_LIMITS}.{medium}" for medium in media))
        elif not is_text_only:
            continue
        if tower in config:
            unused[tower] = None
    return unused


def _dtype_in_name(model: str, stored_method: str | None) -> str | None:
    """None where the name tells nothing that the config does not."""
    name = Path(model.partition("/snapshots/")[0]).name.lower()
    for pattern, dtype in _DTYPES_IN_NAMES.items():
        if re.search(pattern, name):
            return None if dtype == stored_method else dtype
    return "bf16" if stored_method and "bf16" in name else None


def _mismatch_notes(method: str | None, stored_method: Any) -> list[str]:
    """A method's faster kernels, such as awq_marlin, have its name and an ending."""
    if not (method and stored_method) or method == "moe_wna16":
        return []
    if method.replace("_", "-").startswith(str(stored_method).lower().replace("_", "-")):
        return []
    return [
        f"--quantization is {method:.60} and the checkpoint's method is {stored_method!s:.60},"
        " which vLLM refuses; the checkpoint is followed"
    ]


def _located_config(location: str, revision: object) -> dict[str, Any]:
    remedy = "a config.json can stand in for it, as `model=` or from_command's config="
    if not location:
        raise UsageError(f"the command names no model; {remedy}")
    try:
        if revision and is_model_id(location) and not Path(location).exists():
            return read_config(cached_model(location, str(revision)))
        return read_config(location)
    except ConfigError as error:
        raise ConfigError(f"the command's model is not at hand ({remedy}): {error}") from error


def _stored_method(config: ModelConfig) -> Any:
    scheme = config.get("quantization_config")
    if not scheme:
        return None
    return scheme.get("quant_method", "") if isinstance(scheme, dict) else scheme
