"""Settings and installs that are known to spoil measuring, found without importing torch."""

import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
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
# (variable, value): what that does to measuring.
_OVERRIDDEN_SETTINGS = {
    ("TASK_QUEUE_ENABLE", "2"): "makes graph capture fail",
    ("TASK_QUEUE_ENABLE", "0"): "adds host time to every op",
    ("ASCEND_LAUNCH_BLOCKING", "1"): "makes every op synchronous",
    ("CUDA_LAUNCH_BLOCKING", "1"): "makes every op synchronous",
}
_PACKAGES = ("numpy", "numba", "scikit-learn", "torch", "torch-npu", "ray")


class Finding(NamedTuple):
    """Something to tell the user: a problem, or else a note, with which measuring still works."""

    is_problem: bool
    text: str


def installed_versions() -> dict[str, str]:
    """The version of each package that matters to measuring, if it is installed."""
    versions = {}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def findings(environment: Mapping[str, str], versions: Mapping[str, str]) -> list[Finding]:
    """Check the environment variables and the install.

    `versions` holds the installed packages, and `cann` if it is known.
    """
    return [*_variable_findings(environment), *_ascend_install_findings(environment, versions)]


def _variable_findings(environment: Mapping[str, str]) -> Iterator[Finding]:
    for (name, value), effect in _OVERRIDDEN_SETTINGS.items():
        if environment.get(name) == value:
            yield _note(f"{name}={value} {effect}. opperf-ml's workers override it")
    if environment.get("ASCEND_GLOBAL_LOG_LEVEL") in ("0", "1"):
        yield _note("ASCEND_GLOBAL_LOG_LEVEL below 2 logs every op, which slows eager timing")
    visible = environment.get("ASCEND_RT_VISIBLE_DEVICES")
    if visible is not None and not _lists_rising_ids(visible):
        yield _problem(
            f"ASCEND_RT_VISIBLE_DEVICES is {visible!r}, which hides devices; "
            "it must be rising ids with commas and no spaces, as in 0,1"
        )


def _lists_rising_ids(text: str) -> bool:
    if not re.fullmatch(r"\d+(,\d+)*", text):
        return False
    ids = [int(word) for word in text.split(",")]
    return ids == sorted(set(ids))


def _ascend_install_findings(
    environment: Mapping[str, str], versions: Mapping[str, str]
) -> Iterator[Finding]:
    if "torch-npu" not in versions:
        return
    torch_npu = versions["torch-npu"]
    torch = versions.get("torch", "not installed")
    if _major_and_minor(torch_npu) != _major_and_minor(torch):
        yield _problem(
            f"torch-npu {torch_npu} needs the torch of the same number, but torch is {torch}"
        )
    cann = versions.get("cann", "")
    is_cann_known = cann[:1].isdigit()
    built_for = _CANN_FOR.get(torch_npu)
    if is_cann_known and built_for and not cann.startswith(built_for):
        yield _note(f"torch-npu {torch_npu} was built for CANN {built_for}, not {cann}")
    if "ASCEND_HOME_PATH" not in environment:
        yield _note("ASCEND_HOME_PATH is not set, so CANN's set_env.sh was probably not sourced")
    if not shutil.which("msprof", path=environment.get("PATH")):
        yield _note('msprof is not on PATH, so `timer="profiler"` will not work')


def _major_and_minor(version: str) -> list[str]:
    return version.split(".")[:2]


def _problem(text: str) -> Finding:
    return Finding(is_problem=True, text=text)


def _note(text: str) -> Finding:
    return Finding(is_problem=False, text=text)
