"""The forms in which one matrix may be stored, and the names that tools give them."""

from typing import NamedTuple

from opperf_ml.core.constants import assumed, documented
from opperf_ml.llm.refusals import NotCoveredError

STATIC_W8A8 = "w8a8_static"  # Activations have a fixed scale, so a norm can quantise them.
NAME_A_DTYPE = "say what it runs in with `dtype=`, such as bf16 or w8a8"

USUAL_GROUP = assumed(128, "AWQ and GPTQ give a scale to this many weights unless told otherwise.")
USUAL_BLOCK = documented(128, "DeepSeek's and Qwen's fp8 checkpoints scale squares of this side.")
_MX_GROUP = documented(32, "The OCP's MX formats give an 8-bit scale to this many numbers.")
_NVFP4_GROUP = documented(16, "NVFP4 gives an 8-bit scale to this many numbers.")


class Storage(NamedTuple):
    """How one matrix is stored. A scale for a whole row or matrix is too small to count."""

    dtype: str  # Empty if it is not quantised.
    scale_bits: float = 0.0  # What scales and zero points add to each weight.
    block: tuple[int, int] | None = None  # The rows and columns that share a scale.


def in_groups(dtype: str, group_size: int | None, zero_point_bits: int = 0) -> Storage:
    """Each group of weights has a 16-bit scale. A size of None, 0 or -1 means a whole row."""
    if not isinstance(group_size, int | None):
        raise ValueError(f"its group size is {group_size!r:.20}, not a whole number")
    if group_size is None or group_size < 1:
        return Storage(dtype)
    return Storage(dtype, (16 + zero_point_bits) / group_size, (1, group_size))


def _in_usual_groups(dtype: str) -> Storage:
    """The size is only assumed, so it rules out no split."""
    return in_groups(dtype, USUAL_GROUP)._replace(block=None)


def in_blocks(rows: int, columns: int) -> Storage:
    """Each block of fp8 weights has a 32-bit scale."""
    if not all(isinstance(side, int) and side > 0 for side in (rows, columns)):
        raise ValueError(f"a block is {rows!r:.20} by {columns!r:.20}")
    return Storage("fp8_block", 32 / (rows * columns), (rows, columns))


PLAIN = Storage("")
FP8 = Storage("fp8")
MXFP8 = Storage("mxfp8", 8 / _MX_GROUP)
MXFP4 = Storage("mxfp4", 8 / _MX_GROUP)
NVFP4 = Storage("nvfp4", 8 / _NVFP4_GROUP)
MXFP4_WEIGHTS = MXFP4._replace(dtype="w4a16")  # With 16-bit activations, any chip can run them.
NVFP4_WEIGHTS = NVFP4._replace(dtype="w4a16")

_USUAL_STORAGE = {
    "fp8_block": in_blocks(USUAL_BLOCK, USUAL_BLOCK),
    "w4a16": _in_usual_groups("w4a16"),
    "mxfp8": MXFP8,
    "mxfp4": MXFP4,
    "nvfp4": NVFP4,
}
MODELSLIM_LABELS = {
    "float": PLAIN,
    "w8a8": Storage(STATIC_W8A8),
    "w8a8s": Storage(STATIC_W8A8),
    "w8a8sc": Storage(STATIC_W8A8),
    "w8a8_dynamic": Storage("w8a8"),
    "w8a8_mix": Storage("w8a8"),
    "w8a8fp8_dynamic": FP8,
    "w8a8_mxfp8": MXFP8,
    "w8a16": Storage("w8a16"),
    "w4a8": Storage("w4a8"),
    "w4a8_dynamic": Storage("w4a8"),
    "w4a8_mxfp": MXFP4._replace(dtype="w4a8"),
    "w4a16": Storage("w4a16"),
    "w4a16_mxfp4": MXFP4_WEIGHTS,
    "w4a4": Storage("w4a4"),
    "w4a4_dynamic": Storage("w4a4"),
    "w4a4_flatquant_dynamic": Storage("w4a4"),
    "w4a4_mxfp4": MXFP4,
}
MODELOPT_LABELS = {
    "none": PLAIN,
    "fp8": FP8,
    "fp8_per_channel_per_token": FP8,
    "fp8_pb_wo": _USUAL_STORAGE["fp8_block"],
    "mxfp8": MXFP8,
    "nvfp4": NVFP4,
    "nvfp4_awq": NVFP4,
    "w4a16_nvfp4": NVFP4_WEIGHTS,
    "w4a16_awq": _in_usual_groups("w4a16"),
    "w4a8_awq": _in_usual_groups("w4a8"),
    "int8_pb_wo": _in_usual_groups("w8a16"),
}


def usual_storage(dtype: str) -> Storage:
    """How published checkpoints store a type, for when only the type is known."""
    return _USUAL_STORAGE.get(dtype, Storage(dtype))


def labelled(label: object, labels: dict[str, Storage], where: str) -> Storage:
    """The storage that a tool's label means. `where` begins the sentence that refuses it."""
    storage = labels.get(str(label).strip().lower())
    if storage is None:
        raise not_covered(f"{where} the type {label!r:.60}")
    return storage


def not_covered(what: str) -> NotCoveredError:
    return NotCoveredError(f"{what}, which the step model does not cover", NAME_A_DTYPE)
