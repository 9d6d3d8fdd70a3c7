"""Deciding under which hardware a device's measurements are filed."""

import dataclasses
import re

from opperf_ml.core.errors import UsageError
from opperf_ml.core.home import Home
from opperf_ml.hardware import Hardware, find_profile, profile_or_placeholder
from opperf_ml.hardware.profile import GIB, MIB
from opperf_ml.measure.device.protocol import DeviceInfo

# By kind of device, the vendors that make one, the usual vendor first.
_VENDORS = {"npu": ("ascend",), "cuda": ("nvidia", "amd"), "cpu": ("cpu",)}
_LONGEST_NAME = 64


def identify(info: DeviceInfo, name: str | None, home: Home) -> Hardware:
    """The device's own hardware profile, or the one that the user names if it fits the device.

    A name that has no profile gets the device's. If the device has none either, its sizes are
    taken from what it reports.
    """
    detected = find_profile("cpu" if info.kind == "cpu" else info.chip, home)
    if name is None and detected:
        return detected

    named = profile_or_placeholder(name or _name_for(info.chip), home)
    if _is_another_chip(named, detected, info.kind):
        actual = detected.name if detected else info.chip
        raise UsageError(
            f"`hardware=` is {named.name}, but {info.device} is {actual}."
            " Drop `hardware=`, or run this on that chip"
        )
    if named.profiled:
        return named
    if detected:
        return dataclasses.replace(detected, name=named.name, aliases=())
    return dataclasses.replace(
        named,
        vendor="amd" if "rocm" in info.software else _VENDORS[info.kind][0],
        cores=info.cores,
        l2_mib=info.cache_bytes / MIB,
        memory_gib=info.memory_bytes / GIB,
    )


def _name_for(chip: str) -> str:
    return re.sub(r"[^A-Za-z0-9.]+", "-", chip).strip("-")[:_LONGEST_NAME]


def _is_another_chip(named: Hardware, detected: Hardware | None, kind: str) -> bool:
    """Whether `named` is a built-in chip other than the detected one, or another vendor's."""
    if detected and find_profile(named.name) and named.name != detected.name:
        return True
    return named.profiled and named.vendor not in (*_VENDORS[kind], "other")
