"""Saying in one line what was never measured on a chip, and which command measures it."""

import shlex
from functools import cache

import numpy as np

from opperf_ml.core.dtypes import DTYPES
from opperf_ml.hardware import Hardware
from opperf_ml.ops import Family
from opperf_ml.ops.family import Regime
from opperf_ml.query.loaded_family import LoadedFamily
from opperf_ml.query.records import MODEL, SOURCES

_DEVICE_OF_VENDOR = {"ascend": "npu", "cpu": "cpu"}  # torch calls any other accelerator "cuda".
_GRID_DRAWS = 512


def unmeasured_message(loaded: LoadedFamily, regime: str) -> str:
    """Describe a regime that borrows its model, or has none."""
    family = loaded.family
    resolved = dict(zip(family.regime_parts.values(), loaded.resolved, strict=True))
    wanted = family.regime_parts[regime]
    measured = [parts for parts, model in resolved.items() if model.source == MODEL]
    missing = _what_is_missing(family, loaded.hardware, wanted, measured)
    answer = resolved[wanted]
    return (
        f"{missing}, so its time is {SOURCES[answer.source]}, from {answer.origin}."
        f" To measure it: {_command(family, loaded.hardware, wanted)}"
    )


def _what_is_missing(
    family: Family, hardware: Hardware, wanted: Regime, measured: list[Regime]
) -> str:
    variant = f" ({wanted.variant})" if len(family.variants) > 1 else ""
    dtype = f" in {wanted.dtype}" if wanted.dtype else ""
    missing = f"{family.name}{variant}{dtype} is not measured on {hardware.name}"
    if other_dtypes := [parts.dtype for parts in measured if parts.variant == wanted.variant]:
        return f"{missing} (only the dtype is missing: it has {', '.join(other_dtypes)})"
    return missing


def _command(family: Family, hardware: Hardware, wanted: Regime) -> str:
    train = f"opperf-ml train --op {family.name} --hardware {shlex.quote(hardware.name)}"
    if wanted.dtype and DTYPES[wanted.dtype].matrix_format:
        return f"{train} --data TIMES.csv"  # We have no workload in these formats.
    device = _DEVICE_OF_VENDOR.get(hardware.vendor, "cuda")
    if device == "cpu":
        train += " --device cpu"
    elif family.across_devices:
        train += f" --devices {device}:0-{hardware.node_devices - 1}"
    else:
        train += f" --device {device}:0"
    if family.definition:
        train += " --kernel FILE:FUNCTION"
    elif _is_off_the_grid(family, wanted.variant):
        return f"{train} --shapes SHAPES.csv"  # The table gives the dtype too.
    return f"{train} --dtype {wanted.dtype}" if wanted.dtype else train


@cache
def _is_off_the_grid(family: Family, variant: str) -> bool:
    """Say whether the variant is a kind of kernel that is measured only at sizes that are given."""
    drawn = family.grid(np.random.default_rng(0), _GRID_DRAWS)
    kind, _, _ = variant.partition("-")
    return "kind" in drawn and kind not in drawn["kind"]
