"""Finding a chip's profile by name."""

import dataclasses
import json
import logging
import os
import re
from functools import cache
from pathlib import Path

from opperf_ml.core.errors import HardwareError, nearest_name
from opperf_ml.core.home import Home
from opperf_ml.hardware.host import host_profile
from opperf_ml.hardware.profile import Hardware, canonical_name

__all__ = ["Hardware", "find_profile", "known_profiles", "profile_or_placeholder"]

log = logging.getLogger(__name__)

_BRANDS = re.compile(r"^(?:(?:huawei|ascend|nvidia|amd|instinct|radeon)[\s_-]*)+")
_PRODUCT_LINES = {
    "A2": r"a2|atlas.*a2.*|910b",
    "A3": r"a3|atlas.*a3.*|910c|91093|(atlas)?cloudmatrix.*",
    "310P": r"310p|atlas300[iv](duo|pro)?",
    "950": r"950(pr|dt)?|a5|atlas(350|850|950).*",
}


def known_profiles(home: Home | None = None) -> dict[str, Hardware]:
    """The built-in profiles, overridden and extended by the sound JSON files in the home's `hardware` folder."""
    return {
        name: profile
        for name, (profile, origin) in _listed(home).items()
        if not (origin and profile.implausibility())
    }


def find_profile(name: str | os.PathLike[str], home: Home | None = None) -> Hardware | None:
    """The profile for a name, a runtime name or the path of a JSON file; None if the name has none."""
    if str(name).lower().endswith(".json"):
        profile, origin = _read_profile(Path(name)), str(name)
    else:
        listed = _listed(home)
        if not (found := _match(str(name), {key: each for key, (each, _) in listed.items()})):
            return None
        profile, origin = listed[found.name]
    if origin and (fault := profile.implausibility()):
        raise HardwareError(f"{origin}: {fault}")
    return profile


def profile_or_placeholder(name: str, home: Home | None = None) -> Hardware:
    """For commands that bring their own data, where a chip needs no profile."""
    if profile := find_profile(name, home):
        return profile
    name = canonical_name(name)
    known = known_profiles(home)
    nearest = known[nearest_name(name, known)]
    hint = product_line(name) or f"the nearest name is {nearest.name}"
    log.warning("%s has no profile (%s), so its rates are fitted from the data", name, hint)
    if _key(name)[:3] != _key(nearest.name)[:3]:
        return Hardware(
            name, vendor="ascend" if name.startswith("ascend") else "other", profiled=False
        )
    # A variant of a known chip: its cores and buffers are the best guess at the tiling, but its peaks bind nothing.
    return dataclasses.replace(
        nearest,
        name=name,
        aliases=(),
        profiled=False,
        fp16_tflops=0,
        fp32_tflops=0,
        int8_tops=0,
        fp8_tflops=0,
    )


def product_line(name: str) -> str | None:
    """For a name such as A3 or Atlas 800I A2, which fixes no one chip: the chips that it may mean, in words."""
    key = _key(name)
    for generation, pattern in _PRODUCT_LINES.items():
        if re.fullmatch(pattern, key):
            chips = ", ".join(
                each.name for each in _built_in().values() if each.generation == generation
            )
            return f"{generation} is a line of several chips, and `npu-smi info` shows which you have: {chips}"
    return None


def _listed(home: Home | None) -> dict[str, tuple[Hardware, str]]:
    """Each profile, and the user's file that it came from, if any."""
    own = (
        [(_read_profile(path), str(path)) for path in sorted(home.profiles.glob("*.json"))]
        if home
        else []
    )
    built_in = [(profile, "") for profile in (*_built_in().values(), host_profile())]
    return {profile.name: (profile, origin) for profile, origin in built_in + own}


@cache
def _built_in() -> dict[str, Hardware]:
    profiles = {}
    for path in sorted(Path(__file__).parent.glob("*.json")):
        vendor = json.loads(path.read_bytes())
        for chip in vendor["chips"]:
            profiles[chip["name"]] = Hardware.from_mapping({**vendor["shared"], **chip}, path.name)
    return profiles


def _read_profile(path: Path) -> Hardware:
    try:
        figures = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise HardwareError(f"cannot read the hardware profile {path}: {error}") from error
    if not isinstance(figures, dict):
        raise HardwareError(f"{path}: a hardware profile is one JSON object")
    base = {}
    if like := figures.pop("like", None):
        if not (parent := _match(str(like), _built_in())):
            raise HardwareError(
                f"{path}: like is {like!r:.60}; did you mean {nearest_name(str(like), _built_in())!r}?"
            )
        base = dataclasses.asdict(parent) | {"aliases": ()}
    for key, value in figures.items():
        if isinstance(value, bool) and key != "profiled":
            raise HardwareError(f"{path}: {key} is {value!r}; only profiled takes true or false")
    return Hardware.from_mapping({**base, "name": path.stem, **figures}, str(path))


def _match(name: str, profiles: dict[str, Hardware]) -> Hardware | None:
    wanted = _key(name)
    matches = (p for p in reversed(profiles.values()) if wanted in map(_key, (p.name, *p.aliases)))
    return next(matches, None)


def _key(name: str) -> str:
    """Whole names, less brand and punctuation: 910B4 must not match 910B4-1."""
    return re.sub(r"[\s_-]", "", _BRANDS.sub("", name.strip().lower()))
