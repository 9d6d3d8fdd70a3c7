"""The error against the number of measured shapes, which shows whether more would help."""

import numpy as np
from threadpoolctl import threadpool_limits

from opperf_ml.bundle.bundle import Bundle
from opperf_ml.data.rows import Rows
from opperf_ml.features import describe
from opperf_ml.fitting.groups import StartingPoint
from opperf_ml.fitting.smooth import fit_one_timing
from opperf_ml.fitting.transfer import base_models
from opperf_ml.hardware import Hardware
from opperf_ml.ops import Family
from opperf_ml.query.scores import errors_pct

_POINTS = 3
_LEAST_SHAPES = 5
_MOST_SHAPES = 400
_MOST_SCORED = 2000
_PREFERRED_TIMING = 0


@threadpool_limits.wrap(limits=1)
def learning_curve(
    family: Family, hardware: Hardware, rows: Rows, holdout: Rows | None, base: Bundle | None
) -> dict[int, float]:
    """The MAPE from a random half, quarter and eighth of the rows, by the number of shapes.

    Only the preferred timing's rows count, and only the roofline and trend are fitted, which is
    quick. Without a `holdout`, they are scored on the rows that the largest part leaves.
    """
    preferred = np.flatnonzero(rows.timed_by == _PREFERRED_TIMING)
    shuffled = rows[np.random.default_rng(0).permutation(preferred)]
    largest = min(len(shuffled) // 2, _MOST_SHAPES)
    test = shuffled[largest:] if holdout is None else holdout
    start = StartingPoint(family, hardware, base_models(base))
    curve = {}
    for halvings in range(_POINTS):
        count = largest // 2**halvings
        if count < _LEAST_SHAPES:
            break
        errors = _test_errors_pct(start, shuffled[:count], test[:_MOST_SCORED])
        if errors:
            curve[count] = float(np.mean(errors))
    return curve


def _test_errors_pct(start: StartingPoint, known: Rows, test: Rows) -> list[float]:
    """The errors on the test rows of those regimes that have a known row."""
    known_shapes = describe(start.family, start.hardware, known.codes)
    test_shapes = describe(start.family, start.hardware, test.codes)
    errors = []
    for regime, smooth in fit_one_timing(start, known_shapes, known.latency_us).items():
        in_regime = test_shapes.regimes == regime
        if in_regime.any():
            predicted_us = smooth.predict_us(start.family, test_shapes[in_regime])
            errors += errors_pct(predicted_us, test.latency_us[in_regime]).tolist()
    return errors
