"""Reading a Hugging Face `config.json`, and the values in it."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from opperf_ml.core.errors import ConfigError, ShapeError
from opperf_ml.core.fields import Size

Settings = Mapping[str, Any]
GivenConfig = str | os.PathLike[str] | Settings

_MOST_BYTES = 2**24


def read_config(given: GivenConfig) -> dict[str, Any]:
    """The settings in a mapping, a `config.json`, or the folder that holds one."""
    if isinstance(given, Mapping):
        return dict(given)
    if not isinstance(given, str | os.PathLike):
        raise ConfigError(f"config is {given!r:.60}; it must be the path of a config.json, or a dict of its contents")
    path = Path(given).expanduser()
    path = path / "config.json" if path.is_dir() else path
    try:
        with path.open("rb") as file:
            text = file.read(_MOST_BYTES + 1)
        if len(text) > _MOST_BYTES:
            raise ValueError(f"it is over {_MOST_BYTES >> 20} MiB")
        settings = json.loads(text)
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(f"cannot read {path} as a model's config.json: {error}") from error
    if not isinstance(settings, dict):
        raise ConfigError(f"{path}: a model's config.json is one JSON object")
    return settings


def size(settings: Settings, name: str, default: int | None = None, most: int = 1_000_000) -> int:
    value = settings.get(name)
    if value is None:
        if default is None:
            raise ConfigError(f"the config has no {name}")
        return default
    try:
        return Size(name, least=0 if default == 0 else 1, most=most).encode(value)
    except ShapeError as error:
        raise ConfigError(f"the config's {error}") from None


def listed(settings: Settings, name: str) -> list[Any]:
    value = settings.get(name) or []
    if not isinstance(value, list | tuple):
        raise ConfigError(f"the config's {name} is {value!r:.60}; it must be a list")
    return list(value)
