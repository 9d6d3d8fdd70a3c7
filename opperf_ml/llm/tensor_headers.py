"""The types and shapes of a checkpoint's tensors, from the headers of its safetensors files.

Such a file starts with its header's length in 8 bytes, and then the header in JSON. No weight is
ever read.
"""

import json
import re
from pathlib import Path
from typing import Any

from opperf_ml.core.errors import ConfigError

# One kernel runs all of a layer's experts, so the first stands for the rest.
LATER_EXPERT = re.compile(r"\.experts\.[1-9]")
_MOST_HEADER_BYTES = 2**26  # Of one file. A header takes about 130 bytes for a tensor.
_LENGTH_BYTES = 8
_GIT_LFS_POINTER = b"version "  # A clone made without its large files has text in their place.
_SHARD_COUNT = re.compile(r"-of-(\d+)\.safetensors$")


def read_tensors(folder: Path) -> dict[str, Any]:
    """Each tensor's `dtype` and `shape`, by its name. It is empty unless every file is there."""
    paths = sorted(folder.glob("[!.]*.safetensors"))
    shard_counts = [int(count) for path in paths for count in _SHARD_COUNT.findall(path.name)]
    if len(shard_counts) < max(shard_counts, default=0):
        return {}
    tensors: dict[str, Any] = {}
    for path in paths:
        try:
            header = _read_header(path)
        except (
            OSError,
            ValueError,
            LookupError,
            TypeError,
            AttributeError,
            RecursionError,
        ) as error:
            raise ConfigError(
                f"cannot read the header of {path}: {error}; download it again, or remove it"
            ) from error
        if header is None:
            return {}
        tensors |= header
    return tensors


def _read_header(path: Path) -> dict[str, Any] | None:
    """None for a file that only holds the place of the weights."""
    with path.open("rb") as file:
        start = file.read(_LENGTH_BYTES)
        if start in (b"", _GIT_LFS_POINTER):
            return None
        length = int.from_bytes(start, "little")
        if length > _MOST_HEADER_BYTES:
            raise ValueError(f"it claims to be over {_MOST_HEADER_BYTES >> 20} MiB")
        header = json.loads(file.read(length))
    return {
        name: {"dtype": tensor["dtype"], "shape": tensor["shape"]}
        for name, tensor in header.items()
        if name != "__metadata__" and not LATER_EXPERT.search(name)
    }
