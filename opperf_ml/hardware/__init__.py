"""Finding a chip's profile by name."""

import dataclasses
import json
import logging
import os
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from opperf_ml.core.errors import HardwareError, nearest_name
from opperf_ml.core.home import Home
from opperf_ml.hardware.host import host_profile
from opperf_ml.hardware.products import product_named
from opperf_ml.hardware.profile import Hardware, canonical_name
from opperf_ml.hardware.vendor_files import vendor_files

__all__ = ["Hardware", "find_profile", "known_profiles", "profile_or_placeholder"]

log = logging.getLogger(__name__)

_BRANDS = re.compile(r"^(?:(?:huawei|ascend|nvidia|amd|instinct|radeon)[\s_-]*)+")
_SERIES_LETTERS = 3  # Names that begin with the same three, such as 910, are of one series.


class _Entry(NamedTuple):
    profile: Hardware
    users_file: str = ""  # Empty for a built-in profile.

    def fault(self) -> str | None:
        return self.profile.implausibility() if self.users_file else None


def known_profiles(home: Home | None = None) -> dict[str, Hardware]:
    """The built-in profiles, overridden and extended by the home's sound ones."""
    return {name: entry.profile for name, entry in _entries(home).items() if not entry.fault()}


def find_profile(name: str | os.PathLike[str], home: Home | None = None) -> Hardware | None:
    """The profile for a chip's or a product's name, or a JSON file's path, if there is one."""
    if str(name).lower().endswith(".json"):
        entry = _Entry(_read_profile(Path(name)), str(name))
    else:
        entries = _entries(home)
        profile = _named(str(name), [entry.profile for entry in entries.values()])
        if not profile:
            return None
        entry = entries[profile.name]
        if not entry.users_file:  # A product may give its chip another amount of memory.
            return profile
    if fault := entry.fault():
        raise HardwareError(f"{entry.users_file}: {fault}")
    return entry.profile


def profile_or_placeholder(name: str, home: Home | None = None) -> Hardware:
    """For commands that bring their own data, where a chip needs no profile."""
    if profile := find_profile(name, home):
        return profile
    name = canonical_name(name)
    known = known_profiles(home)
    nearest = known[nearest_name(name, known)]
    hint = product_line(name) or f"the nearest name is {nearest.name}"
    log.warning("%s has no profile (%s), so its rates are fitted from the data", name, hint)
    if _key(name)[:_SERIES_LETTERS] == _key(nearest.name)[:_SERIES_LETTERS]:
        return _variant_of(nearest, name)
    vendor = "ascend" if name.startswith("ascend") else "other"
    return Hardware(name, vendor=vendor, profiled=False)


def product_line(name: str) -> str | None:
    """For a name that fixes no one chip, such as A3: the chips that it may mean, in words."""
    product = product_named(name, _built_in().values())
    if not product:
        return None
    return (
        f"{product.line} is a line of several chips, and `npu-smi info` shows which you have:"
        f" {', '.join(chip.name for chip in product.chips)}"
    )


def _variant_of(known: Hardware, name: str) -> Hardware:
    """A known chip's cores and buffers are the best guess at the tiling. Its peaks bind nothing."""
    return dataclasses.replace(
        known,
        name=name,
        aliases=(),
        profiled=False,
        fp16_tflops=0,
        fp32_tflops=0,
        int8_tops=0,
        fp8_tflops=0,
        visible_memory_gib=0,
    )


def _entries(home: Home | None) -> dict[str, _Entry]:
    entries = [_Entry(profile) for profile in (*_built_in().values(), host_profile())]
    if home:
        paths = sorted(home.profiles.glob("*.json"))
        entries += [_Entry(_read_profile(path), str(path)) for path in paths]
    return {entry.profile.name: entry for entry in entries}


@cache
def _built_in() -> dict[str, Hardware]:
    profiles = {}
    for file_name, vendor in vendor_files().items():
        for chip in vendor["chips"]:
            profiles[chip["name"]] = Hardware.from_mapping(vendor["shared"] | chip, file_name)
    return profiles


def _read_profile(path: Path) -> Hardware:
    try:
        figures = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise HardwareError(f"cannot read the hardware profile {path}: {error}") from error
    if not isinstance(figures, dict):
        raise HardwareError(f"{path}: a hardware profile is one JSON object")
    like = figures.pop("like", None)
    inherited = _figures_of_built_in(like, path) if like else {}
    if figures.get("memory_gib") not in (None, inherited.get("memory_gib")):
        inherited.pop("visible_memory_gib", None)  # It was seen on memory of another size.
    for key, value in figures.items():
        if isinstance(value, bool) and key != "profiled":
            raise HardwareError(f"{path}: {key} is {value!r}; only profiled takes true or false")
    return Hardware.from_mapping(inherited | {"name": path.stem} | figures, str(path))


def _figures_of_built_in(like: object, path: Path) -> dict[str, Any]:
    parent = _named(str(like), list(_built_in().values()))
    if not parent:
        nearest = nearest_name(str(like), _built_in())
        raise HardwareError(f"{path}: like is {like!r:.60}; did you mean {nearest!r}?")
    return dataclasses.asdict(parent) | {"aliases": ()}


def _named(name: str, profiles: Sequence[Hardware]) -> Hardware | None:
    """The last profile with that name or alias, since a user's come after the built-in ones.

    Failing that, the built-in chip that a product of that name must have.
    """
    wanted = _key(name)
    for profile in reversed(profiles):
        if wanted in map(_key, (profile.name, *profile.aliases)):
            return profile
    product = product_named(name, _built_in().values())
    return product.chips[0] if product and len(product.chips) == 1 else None


def _key(name: str) -> str:
    """A whole name, less its brand and punctuation: 910B4 must not match 910B4-1."""
    unbranded = _BRANDS.sub("", name.strip().lower())
    return re.sub(r"[\s_-]", "", unbranded)
