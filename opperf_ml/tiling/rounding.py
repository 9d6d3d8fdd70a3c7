"""Rounding for sizes held as floats, which cannot overflow however large their products grow."""

import numpy as np

from opperf_ml.compiled.jit import jitable


@jitable
def cdiv(size: float, step: float) -> float:
    """How many steps cover `size`."""
    return np.ceil(size / step)


@jitable
def round_up(size: float, step: float) -> float:
    """The least multiple of `step` that is at least `size`."""
    return np.ceil(size / step) * step


@jitable
def round_down(size: float, step: float) -> float:
    """The greatest multiple of `step` that is at most `size`."""
    return np.floor(size / step) * step


@jitable
def whole_times(size: float, step: float) -> float:
    """How many whole steps fit in `size`, counting at least one."""
    return max(np.floor(size / step), 1.0)


@jitable
def alignment(size: float, most: int) -> float:
    """The largest power of two, up to `most`, that divides `size`."""
    bits = int(size) | most
    return float(bits & -bits)  # Only the lowest set bit survives.
