"""Reading a Hugging Face `config.json`, and the values in it."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from opperf_ml.core.errors import ConfigError, ShapeError
from opperf_ml.core.fields import Size
from opperf_ml.llm.hub_cache import CONFIG_FILE, cached_model, is_model_id
from opperf_ml.llm.tensor_headers import read_tensors

ModelConfig = Mapping[str, Any]
GivenConfig = str | os.PathLike[str] | ModelConfig

# Tools that quantise a model write these beside its config. Each is kept under its file's name.
DESCRIPTION = "quant_model_description.json"  # By Ascend's msModelSlim.
MODELOPT_FILE = "hf_quant_config.json"
GPTQ_FILE = "quantize_config.json"
AWQ_FILE = "quant_config.json"
SIDE_FILES = (DESCRIPTION, MODELOPT_FILE, GPTQ_FILE, AWQ_FILE)
TENSORS = "safetensors headers"  # The key under which the tensors' types and shapes are kept.
_MOST_BYTES = 2**27  # A description lists every expert's tensors.
# Where a multimodal model keeps its language model, from the outermost to the innermost.
_NESTED_CONFIGS = ("thinker_config", "llm_config", "text_config")


def read_config(given: GivenConfig) -> dict[str, Any]:
    """The language model's config, from a mapping, a `config.json`, its folder, or a model id.

    Nested settings are lifted to the top, so a thinker's `vision_config` is found there too.
    """
    if isinstance(given, Mapping):
        config = dict(given)
    elif isinstance(given, str | os.PathLike):
        config = _read_files(_config_path(given))
    else:
        raise ConfigError(
            f"config is {given!r:.60}; it must be the path of a config.json,"
            " or a dict of its contents"
        )
    for name in _NESTED_CONFIGS:
        config |= _nested_settings(config, name)
        config.pop(name, None)
    return config


def size(config: ModelConfig, name: str, default: int | None = None, most: int = 1_000_000) -> int:
    """A whole number. It is required if it has no default, and may be 0 if that is its default."""
    value = config.get(name)
    if value is None:
        if default is None:
            raise ConfigError(f"the config has no {name}")
        return default
    try:
        return Size(name, least=0 if default == 0 else 1, most=most).encode(value)
    except ShapeError as error:
        raise ConfigError(f"the config's {error}") from None


def listed(config: ModelConfig, name: str) -> list[Any]:
    """A list, which is empty if the config lacks it."""
    value = config.get(name) or []
    if not isinstance(value, list | tuple):
        raise ConfigError(f"the config's {name} is {value!r:.60}; it must be a list")
    return list(value)


def _nested_settings(config: ModelConfig, name: str) -> dict[str, Any]:
    nested = config.get(name) or {}
    if not isinstance(nested, Mapping):
        raise ConfigError(f"the config's {name} is {nested!r:.60}; it must be a JSON object")
    settings = {setting: value for setting, value in nested.items() if value is not None}
    if name == "thinker_config" and config.get("architectures"):
        settings.pop("architectures", None)  # Engines know an Omni model by its outer name.
    return settings


def _config_path(given: str | os.PathLike[str]) -> Path:
    path = Path(os.path.expanduser(given))
    if not os.path.exists(path) and is_model_id(path.as_posix()):
        path = cached_model(path.as_posix())
    return path / CONFIG_FILE if os.path.isdir(path) else path


def _read_files(path: Path) -> dict[str, Any]:
    config = _read_object(path, "a model's config.json")
    for name in SIDE_FILES:
        side_file = path.with_name(name)
        if side_file.exists():
            config[name] = _read_object(side_file, "a description of quantised weights")
    if path.name == CONFIG_FILE and (tensors := read_tensors(path.parent)):
        config[TENSORS] = tensors
    return config


def _read_object(path: Path, what: str) -> dict[str, Any]:
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise ValueError(f"it is over {_MOST_BYTES >> 20} MiB")
        with path.open("rb") as file:
            contents = json.loads(file.read(_MOST_BYTES))
    except (OSError, ValueError, RecursionError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ConfigError(f"cannot read {path} as {what}: {cause}") from error
    if not isinstance(contents, dict):
        raise ConfigError(f"{path}: {what} is one JSON object")
    return contents
