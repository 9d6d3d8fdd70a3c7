"""The built-in profiles' files: one for each vendor, with its chips and their generations."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

# How tokens can reach experts on other devices. MC2 is CANN's fused dispatch and combine.
GATHER_ONLY = "gather"
MC2_WHEN_WIDE = "mc2_when_wide"  # Only where the experts are spread thinly over many devices.
MC2_ALWAYS = "mc2"
EXPERT_DISPATCHES = (GATHER_ONLY, MC2_WHEN_WIDE, MC2_ALWAYS)


@dataclass(frozen=True)
class Generation:
    """What all the chips of a product line can do."""

    spellings: str = ""  # A pattern of the line's names, in lower case and without punctuation.
    expert_dispatch: str = ""  # One of `EXPERT_DISPATCHES`, or empty where it is not known.
    dies_per_package: int = 1  # Each die is a device.
    matrix_formats: Sequence[str] = ()  # Those of `MATRIX_FORMATS` that it can multiply in.
    has_bf16: bool = True


@cache
def vendor_files() -> dict[str, dict[str, Any]]:
    """The contents of each file, by its name."""
    paths = sorted(Path(__file__).parent.glob("*.json"))
    return {path.name: json.loads(path.read_bytes()) for path in paths}


@cache
def generations() -> dict[str, Generation]:
    by_name = {}
    for vendor in vendor_files().values():
        for name, capabilities in vendor.get("generations", {}).items():
            by_name[name] = Generation(**capabilities)
    return by_name
