"""Rounding for sizes held as floats, which cannot overflow however large their products grow."""

import numpy as np
from numba.extending import register_jitable


@register_jitable
def cdiv(size: float, step: float) -> float:
    return np.ceil(size / step)


@register_jitable
def round_up(size: float, step: float) -> float:
    return np.ceil(size / step) * step


@register_jitable
def round_down(size: float, step: float) -> float:
    return np.floor(size / step) * step


@register_jitable
def alignment(size: float, most: int) -> float:
    """The largest power of two, up to `most`, that divides `size`."""
    whole = int(size) | most
    return float(whole & -whole)
