"""What a launch line says of the model: its config, and the types of its weights and its cache."""

import re
from pathlib import Path
from typing import Any

from opperf_ml.core.errors import ConfigError, UsageError
from opperf_ml.llm.config import SIDE_FILES, GivenConfig, ModelConfig, read_config
from opperf_ml.llm.hub_cache import cached_model, is_model_id
from opperf_ml.llm.launch.flags import Flags, merged

_FLOAT_DTYPES = {"half": "float16", "float": "float32"}
_DTYPE_IN_A_NAME = re.compile(
    r"(?:mx|nv)?fp[48]|w\da\d+(?![\w-]*(?:mx|nv)fp)"
)  # w8a8-mxfp8 is mxfp8.
_WEIGHTS_ONLY_IN_A_NAME = re.compile(r"\b(?:awq|gptq)\b(?P<wide>.*(?:int8|8bit))?")
_DTYPES_OF_METHODS = {"ascend": "w8a8", "awq": "w4a16", "gptq": "w4a16"}
_INT8_CACHE_SWITCHES = (
    "--additional-config.enable_sparse_sfa_c8",
    "--additional-config.enable_sparse_c8",
)
_INT8_INDEXER_SWITCH = "--additional-config.enable_sparse_li_c8"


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
        changes["torch_dtype"] = _FLOAT_DTYPES.get(dtype, dtype)
    return merged(config, changes)


def weights_dtype(flags: Flags, model: str, config: ModelConfig) -> tuple[str | None, list[str]]:
    """The type, or None where the config settles it; and what had to be assumed."""
    method = flags.text("--quantization")
    stored_method = _stored_method(config)
    is_described = config.get("quantize") or any(name in config for name in SIDE_FILES)
    # The config of a model that was published in fp8 is often given for its integer conversion.
    if is_described or stored_method not in (None, "fp8"):
        return None, _mismatch_notes(method, stored_method)
    if method == "fp8":
        return (None if stored_method else "fp8"), []
    in_name = _dtype_in_name(Path(model).name.lower())
    if in_name and in_name != stored_method:
        return in_name, [
            f"the config does not describe the quantised weights, so they are taken as"
            f" {in_name}, from the model's name"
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


def _dtype_in_name(name: str) -> str | None:
    if dtype := _DTYPE_IN_A_NAME.search(name):
        return dtype[0]
    if method := _WEIGHTS_ONLY_IN_A_NAME.search(name):
        return "w8a16" if method["wide"] else "w4a16"
    return None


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
    remedy = "beside the command, `StepModel.from_command` takes config=, and the others `model=`"
    if not location:
        raise UsageError(f"the command names no model; {remedy}")
    try:
        if revision and is_model_id(location) and not Path(location).exists():
            return read_config(cached_model(location, str(revision)))
        return read_config(location)
    except ConfigError as error:
        raise ConfigError(f"{error} ({remedy})") from error


def _stored_method(config: ModelConfig) -> Any:
    scheme = config.get("quantization_config")
    if not scheme:
        return None
    return scheme.get("quant_method", "") if isinstance(scheme, dict) else scheme
