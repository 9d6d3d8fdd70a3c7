"""Rounding for sizes held as floats, which cannot overflow however large their products grow."""

import numpy as np

from opperf_ml.compiled.jit import jitable


@jitable
def cdiv(size: float, step: float) -> float:
    return np.ceil(size / step)


@jitable
def round_up(size: float, step: float) -> float:
    return np.ceil(size / step) * step


@jitable
def round_down(size: float, step: float) -> float:
    return np.floor(size / step) * step


@jitable
def alignment(size: float, most: int) -> float:
    """The largest power of two, up to `most`, that divides `size`."""
    whole = int(size) | most
    return float(whole & -whole)
