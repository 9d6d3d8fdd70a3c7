"""Where a defined op's kernel is expected to fail, as when a variant does not compile.

A *box* has a least and a greatest value for each coordinate, as [2, coordinates]. A regime's card
keeps boxes that hold all of its failed shapes, and none that worked.
"""

import numpy as np
from numpy.typing import ArrayLike

from opperf_ml.core.fields import Size
from opperf_ml.ops import Family

CARD_KEY = "failing_boxes"
_MOST_ALIGNMENT = 256


def coordinates(family: Family, codes: np.ndarray) -> np.ndarray:
    """Return each shape's codes, and then the power of two that divides each of its sizes."""
    is_size = [isinstance(field, Size) for field in family.fields]
    return np.hstack([codes, np.gcd(codes[:, is_size].astype(np.int64), _MOST_ALIGNMENT)])


def is_in_a_box(family: Family, codes: np.ndarray, boxes: ArrayLike) -> np.ndarray:
    """Say for each shape whether any of the boxes holds it."""
    points = coordinates(family, codes)
    is_inside = np.zeros(len(codes), bool)
    for least, most in np.asarray(boxes):
        is_inside |= ((least <= points) & (points <= most)).all(axis=1)
    return is_inside
