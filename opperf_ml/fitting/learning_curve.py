"""The error against the number of shapes."""

import numpy as np
from threadpoolctl import threadpool_limits

from opperf_ml.bundle.bundle import Bundle
from opperf_ml.data.rows import Rows
from opperf_ml.features import describe
from opperf_ml.fitting.smooth import Start, fit_smooth
from opperf_ml.fitting.transfer import base_models
from opperf_ml.hardware import Hardware
from opperf_ml.ops import Family
from opperf_ml.query.scores import errors_pct

_LEAST_SHAPES, _MOST_SHAPES, _MOST_SCORED, _POINTS = 5, 400, 2000, 3


@threadpool_limits.wrap(limits=1)
def learning_curve(
    family: Family, hardware: Hardware, rows: Rows, holdout: Rows | None, base: Bundle | None
) -> dict[int, float]:
    """The MAPE of the roofline and trend alone, which are quick, from halved random parts of the preferred timing's
    rows. Without a `holdout`, they are scored on the rows that the largest part leaves."""
    own = rows[np.random.default_rng(0).permutation(np.flatnonzero(rows.timed_by == 0))]
    most, start, curve = (
        min(len(own) // 2, _MOST_SHAPES),
        Start(family, hardware, base_models(base)),
        dict[int, float](),
    )
    test = (own[most:] if holdout is None else holdout)[:_MOST_SCORED]
    asked = describe(family, hardware, test.codes)
    for count in (
        most >> halvings for halvings in range(_POINTS) if most >> halvings >= _LEAST_SHAPES
    ):
        shapes, errors = describe(family, hardware, own.codes[:count]), []
        for group, smooth in fit_smooth(
            start, shapes, own.latency_us[:count], np.zeros(count, np.intp)
        ).items():
            if (theirs := asked.regimes == group.regime).any():
                errors += errors_pct(
                    smooth.predict_us(family, asked[theirs]), test.latency_us[theirs]
                ).tolist()
        curve |= {count: float(np.mean(errors))} if errors else {}
    return curve
