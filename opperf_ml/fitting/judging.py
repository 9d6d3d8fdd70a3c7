"""Choosing the rows that an adapted model is fairly judged on.

Its base knows its own training shapes by heart, so errors on those shapes flatter it.
"""

import math
from dataclasses import dataclass

import numpy as np

from opperf_ml.bundle.bundle import Bundle
from opperf_ml.core.constants import assumed
from opperf_ml.data.rows import Rows
from opperf_ml.query.scores import errors_pct

LEAST_FAIR_ROWS = assumed(
    10, "Ten shapes of a regime that its base never saw are the fewest that give a usable error."
)
_LEAST_ERROR_PCT = 1e-9


@dataclass(frozen=True)
class Judged:
    """The rows to score and to calibrate on.

    Attributes:
        rows: A mask of those rows.
        optimism: For each regime that has too few rows that are new to the base, how many times
            larger its errors are taken to be on new shapes.
    """

    rows: np.ndarray
    optimism: dict[str, float]


def judge(
    base: Bundle | None, rows: Rows, regime_names: np.ndarray, predicted_us: np.ndarray
) -> Judged:
    """Take the rows that the base never saw, or where those are too few, all with an optimism."""
    is_judged = np.ones(len(rows), bool)
    optimism: dict[str, float] = {}
    if base is None:
        return Judged(is_judged, optimism)
    seen = base.has_seen(rows.codes, through_base=True)
    errors = errors_pct(predicted_us, rows.latency_us)
    for regime in np.unique(regime_names[seen]).tolist():
        in_regime = regime_names == regime
        if (in_regime & ~seen).sum() >= LEAST_FAIR_ROWS:
            is_judged[in_regime & seen] = False
        else:
            optimism[regime] = _optimism(base, regime, errors[in_regime], seen[in_regime])
    return Judged(is_judged, optimism)


def _optimism(base: Bundle, regime: str, errors: np.ndarray, seen: np.ndarray) -> float:
    """The error that is expected on new shapes, over the apparent one.

    What the base gets wrong on a new shape is independent of what adapting leaves, so the base's
    held-out error and the apparent error add in squares.
    """
    base_pct = base.regimes[base.same_kernel(regime) or regime].card["error"]["mape_pct"]
    hidden_pct = math.sqrt(seen.mean()) * base_pct
    apparent_pct = max(float(errors.mean()), _LEAST_ERROR_PCT)
    return math.hypot(apparent_pct, hidden_pct) / apparent_pct
