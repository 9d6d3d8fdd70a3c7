"""Finding the nearest size at which one more makes a kernel suddenly slower."""

import numpy as np

from opperf_ml.ops import Shape
from opperf_ml.query.loaded_family import LoadedFamily
from opperf_ml.workflows._trial_shapes import trial_times_us

LEAST_JUMP = 1.05  # Beyond what one more would cost if the time were in proportion to the size.
REACH = 2  # Sizes are tried from the shape's own over this, to its own times this.
_MOST_TRIED = 2048


def nearest_cliff(loaded: LoadedFamily, shape: Shape) -> tuple[Shape, Shape] | None:
    """Return the shapes just below and just above the nearest cliff along the op's main size."""
    family = loaded.family
    column = family.names.index(family.sweep)
    (own_codes,) = family.encode([shape])
    size = int(own_codes[column])
    sizes = _sizes_to_try(size, *family.fields[column].codes)
    below = np.tile(own_codes, (len(sizes), 1))
    below[:, column] = sizes
    above = below.copy()
    above[:, column] += 1

    jumps = trial_times_us(loaded, above) / trial_times_us(loaded, below)
    cliffs = np.flatnonzero(jumps > LEAST_JUMP * (sizes + 1) / sizes)  # An invalid shape is NaN.
    if not len(cliffs):
        return None
    nearest = cliffs[abs(sizes[cliffs] + 0.5 - size).argmin()]
    return family.decode(below[nearest]), family.decode(above[nearest])


def _sizes_to_try(size: int, least: int, most: int) -> np.ndarray:
    """List every size nearby, or the multiples of a power of two, since tiles end at those."""
    lowest = max(size // REACH, least, 1)
    highest = min(size * REACH, most - 1)
    stride = 1 << ((highest - lowest) // _MOST_TRIED).bit_length()
    multiples = np.arange(highest // stride * stride, lowest - 1, -stride)
    either_side = [other for other in (size - 1, size) if lowest <= other <= highest]
    return np.union1d(multiples, np.array(either_side, dtype=multiples.dtype))
