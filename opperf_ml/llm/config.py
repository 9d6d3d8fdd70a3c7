"""Reading a Hugging Face `config.json`, and the values in it."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from opperf_ml.core.errors import ConfigError, ShapeError
from opperf_ml.core.fields import Size

ModelConfig = Mapping[str, Any]
GivenConfig = str | os.PathLike[str] | ModelConfig

# Ascend's msModelSlim writes this file beside the config. Its contents are kept under its name.
DESCRIPTION = "quant_model_description.json"
_MOST_BYTES = 2**27  # A description lists every expert's tensors.


def read_config(given: GivenConfig) -> dict[str, Any]:
    """The language model's config, from a mapping, a `config.json`, or the folder of one."""
    if isinstance(given, Mapping):
        config = dict(given)
    elif isinstance(given, str | os.PathLike):
        config = _read_files(Path(given).expanduser())
    else:
        raise ConfigError(
            f"config is {given!r:.60}; it must be the path of a config.json,"
            " or a dict of its contents"
        )
    text_config = config.pop("text_config", None) or {}
    if not isinstance(text_config, Mapping):
        raise ConfigError(
            f"the config's text_config is {text_config!r:.60}; it must be a JSON object"
        )
    return config | {name: value for name, value in text_config.items() if value is not None}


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


def _read_files(path: Path) -> dict[str, Any]:
    if path.is_dir():
        path = path / "config.json"
    config = _read_object(path, "a model's config.json")
    description = path.with_name(DESCRIPTION)
    if description.exists():
        config[DESCRIPTION] = _read_object(description, "a description of quantised weights")
    return config


def _read_object(path: Path, what: str) -> dict[str, Any]:
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise ValueError(f"it is over {_MOST_BYTES >> 20} MiB")
        with path.open("rb") as file:
            contents = json.loads(file.read(_MOST_BYTES))
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(f"cannot read {path} as {what}: {error}") from error
    if not isinstance(contents, dict):
        raise ConfigError(f"{path}: {what} is one JSON object")
    return contents
