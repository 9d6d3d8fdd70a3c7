"""Settings and installs that are known to spoil measuring, found without importing torch."""

import re
import shutil
from collections.abc import Mapping
from importlib import metadata
from typing import NamedTuple

# The CANN release that each torch-npu release was built for.
_CANN_FOR = {
    "2.7.1": "8.3",
    "2.7.1.post2": "8.5",
    "2.7.1.post4": "9.0",
    "2.8.0": "8.3",
    "2.8.0.post2": "8.5",
    "2.8.0.post4": "9.0",
    "2.9.0": "8.5",
    "2.9.0.post2": "9.0",
    "2.9.0.post6": "9.1",
    "2.10.0": "9.0",
    "2.10.0.post2": "9.0",
    "2.10.0.post4": "9.1",
    "2.11.0": "9.1",
    "2.12.0": "9.1",
}


class Finding(NamedTuple):
    is_problem: bool  # Otherwise a note: measuring works all the same.
    text: str


def installed_versions() -> dict[str, str]:
    versions = {}
    for package in ("numpy", "numba", "scikit-learn", "torch", "torch-npu", "ray"):
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    return versions


def findings(environment: Mapping[str, str], versions: Mapping[str, str]) -> list[Finding]:
    """`versions` holds the installed packages, and `cann` if it is known."""
    found = [
        Finding(False, f"{name}={value} {effect}. opperf-ml's workers override it")
        for name, value, effect in (
            ("TASK_QUEUE_ENABLE", "2", "makes graph capture fail"),
            ("TASK_QUEUE_ENABLE", "0", "adds host time to every op"),
            ("ASCEND_LAUNCH_BLOCKING", "1", "makes every op synchronous"),
            ("CUDA_LAUNCH_BLOCKING", "1", "makes every op synchronous"),
        )
        if environment.get(name) == value
    ]
    if environment.get("ASCEND_GLOBAL_LOG_LEVEL") in ("0", "1"):
        found.append(
            Finding(
                False, "ASCEND_GLOBAL_LOG_LEVEL below 2 logs every op, which slows eager timing"
            )
        )
    if (visible := environment.get("ASCEND_RT_VISIBLE_DEVICES")) is not None:
        ids = (
            [int(each) for each in visible.split(",")]
            if re.fullmatch(r"\d+(,\d+)*", visible)
            else []
        )
        if not ids or ids != sorted(set(ids)):
            cure = "it must be rising ids with commas and no spaces, as in 0,1"
            found.append(
                Finding(
                    True, f"ASCEND_RT_VISIBLE_DEVICES is {visible!r}, which hides devices; {cure}"
                )
            )
    return found + (_ascend_findings(environment, versions) if "torch-npu" in versions else [])


def _ascend_findings(environment: Mapping[str, str], versions: Mapping[str, str]) -> list[Finding]:
    found = []
    adapter, torch, cann = (
        versions["torch-npu"],
        versions.get("torch", "not installed"),
        versions.get("cann", ""),
    )
    if adapter.split(".")[:2] != torch.split(".")[:2]:
        found.append(
            Finding(
                True,
                f"torch-npu {adapter} needs the torch of the same number, but torch is {torch}",
            )
        )
    if cann[:1].isdigit() and not cann.startswith(_CANN_FOR.get(adapter, "")):
        found.append(
            Finding(
                False, f"torch-npu {adapter} was built for CANN {_CANN_FOR[adapter]}, not {cann}"
            )
        )
    if "ASCEND_HOME_PATH" not in environment:
        found.append(
            Finding(
                False, "ASCEND_HOME_PATH is not set, so CANN's set_env.sh was probably not sourced"
            )
        )
    if not shutil.which("msprof", path=environment.get("PATH")):
        found.append(Finding(False, 'msprof is not on PATH, so `timer="profiler"` will not work'))
    return found
