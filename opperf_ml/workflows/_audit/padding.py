"""Finding a larger, aligned shape that would run faster."""

from itertools import product

import numpy as np

from opperf_ml.query.loaded_family import LoadedFamily
from opperf_ml.workflows._trial_shapes import trial_times_us

_ALIGNMENTS = np.array([1, 16, 128, 256])  # Padding is tried up to a multiple of each.
_WORTH_PADDING = 0.9  # The padded shape must take less than this share of the time.


def faster_paddings(loaded: LoadedFamily, codes: np.ndarray) -> dict[int, tuple[np.ndarray, float]]:
    """Return, by row of `codes`, the best padded codes and the share of the time that they take.

    A row that gains too little has no entry.
    """
    columns = [loaded.family.names.index(name) for name in loaded.family.paddable]
    if not columns:
        return {}
    # Each choice picks an alignment for every column. The first leaves the shape as it is.
    choices = np.array(list(product(range(len(_ALIGNMENTS)), repeat=len(columns))))
    sizes = np.ceil(codes[:, columns, None] / _ALIGNMENTS) * _ALIGNMENTS
    is_new_size = np.diff(sizes, prepend=0) > 0
    each_column = np.arange(len(columns))
    rows, chosen = np.nonzero(is_new_size[:, each_column, choices].all(axis=2))
    padded = codes[rows]
    padded[:, columns] = sizes[rows[:, None], each_column, choices[chosen]]

    times_us = np.full((len(codes), len(choices)), np.nan)
    times_us[rows, chosen] = trial_times_us(loaded, padded)
    best = np.nanargmin(times_us, axis=1)
    shares = np.nanmin(times_us, axis=1) / times_us[:, 0]
    paddings = {}
    for row in np.flatnonzero(shares < _WORTH_PADDING).tolist():
        best_codes = codes[row].copy()
        best_codes[columns] = sizes[row, each_column, choices[best[row]]]
        paddings[row] = (best_codes, float(shares[row]))
    return paddings
