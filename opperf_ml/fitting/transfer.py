"""Judging an adapted model. Its base knows its own training shapes by heart, so errors on those flatter it."""

import math
from dataclasses import dataclass

import numpy as np

from opperf_ml.bundle.bundle import Bundle
from opperf_ml.bundle.regime import RegimeModel
from opperf_ml.data.rows import Rows
from opperf_ml.query.scores import errors_pct

LEAST_FAIR_ROWS = 10  # In a regime.


@dataclass(frozen=True)
class Judged:
    rows: np.ndarray  # Which rows to score and calibrate on.
    optimism: dict[
        str, float
    ]  # As in `Scores`, for the regimes that have too few rows new to the base.


def base_models(base: Bundle | None) -> dict[int, RegimeModel]:
    """The model that each regime starts from, by the regime's number."""
    if base is None:
        return {}
    donors = enumerate(map(base.same_kernel, base.family.regimes))
    return {number: base.regimes[name] for number, name in donors if name}


def judge(base: Bundle | None, rows: Rows, regimes: np.ndarray, predicted_us: np.ndarray) -> Judged:
    """The rows that the base never saw. Where those are too few, all rows, with the base's held-out error added."""
    judged, optimism = np.ones(len(rows), bool), dict[str, float]()
    if base is None:
        return Judged(judged, optimism)
    seen, errors = (
        base.has_seen(rows.codes, through_base=True),
        errors_pct(predicted_us, rows.latency_us),
    )
    for name in np.unique(regimes[seen]).tolist():
        own = regimes == name
        if (own & ~seen).sum() >= LEAST_FAIR_ROWS:
            judged[own & seen] = False
            continue
        # What the base gets wrong on a new shape is independent of what adapting leaves, so they add in squares.
        base_pct = base.regimes[base.same_kernel(name) or name].card["error"]["mape_pct"]
        apparent_pct = max(float(errors[own].mean()), 1e-9)
        optimism[name] = (
            math.hypot(apparent_pct, math.sqrt(seen[own].mean()) * base_pct) / apparent_pct
        )
    return Judged(judged, optimism)
