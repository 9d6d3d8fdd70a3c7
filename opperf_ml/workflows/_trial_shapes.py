"""Predicting shapes that are only being tried, and of which some may be invalid."""

import numpy as np

from opperf_ml.features import describe
from opperf_ml.ops.family import no_broken_rule
from opperf_ml.query.loaded_family import LoadedFamily


def trial_times_us(loaded: LoadedFamily, codes: np.ndarray) -> np.ndarray:
    """Return the time of each row of codes, or NaN where it is no valid shape."""
    family = loaded.family
    least, most = np.transpose([field.codes for field in family.fields])
    is_valid = ((least <= codes) & (codes <= most)).all(axis=1)
    if family.broken_rule is not no_broken_rule:
        is_valid &= describe(family, loaded.hardware, codes).regimes >= 0
    times_us = np.full(len(codes), np.nan)
    times_us[is_valid] = loaded.answers(codes[is_valid]).predicted_us
    return times_us
