"""Predictions beside measurements, and the figures that sum them up."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from opperf_ml.bundle.bundle import Bundle
from opperf_ml.bundle.timing import Timing
from opperf_ml.data.rows import Rows
from opperf_ml.features import describe
from opperf_ml.hardware import Hardware
from opperf_ml.ops import Family
from opperf_ml.query import entry_points as calls
from opperf_ml.query.answers import Answers
from opperf_ml.query.donors import resolve
from opperf_ml.query.loaded_family import LoadedFamily


@dataclass(frozen=True)
class Scores:
    basis: str  # "held-out", "cross-validated", "estimated" or "fresh"
    family: Family
    rows: Rows
    regimes: np.ndarray  # Names.
    predicted_us: np.ndarray
    low_us: np.ndarray
    high_us: np.ndarray
    baselines_us: dict[str, np.ndarray] = field(default_factory=dict)
    # By regime: how many times larger the errors are taken to be on shapes that no base model has seen.
    optimism: dict[str, float] = field(default_factory=dict)

    def __getitem__(self, chosen: np.ndarray) -> "Scores":
        by_row = {
            name: getattr(self, name)[chosen]
            for name in ("rows", "regimes", "predicted_us", "low_us", "high_us")
        }
        baselines = {name: us[chosen] for name, us in self.baselines_us.items()}
        return replace(self, **by_row, baselines_us=baselines)

    def errors_pct(self) -> np.ndarray:
        return self._factors() * errors_pct(self.predicted_us, self.rows.latency_us)

    def _factors(self) -> np.ndarray:
        return np.array([self.optimism.get(name, 1.0) for name in self.regimes.tolist()])

    def figures(self, regime: str | None = None) -> dict[str, float]:
        chosen = self.regimes == regime if regime is not None else slice(None)
        measured, low, high = (
            self.rows.latency_us[chosen],
            self.low_us[chosen],
            self.high_us[chosen],
        )
        errors = self.errors_pct()[chosen]
        baselines = {
            f"{name}_mape_pct": errors_pct(us[chosen], measured).mean()
            for name, us in self.baselines_us.items()
        }
        figures = {
            "mape_pct": errors.mean(),
            "median_pct": np.median(errors),
            "p90_pct": np.quantile(errors, 0.9),
            "worst_pct": errors.max(),
            "coverage_pct": 100 * ((low <= measured) & (measured <= high)).mean(),
            "width_pct": 100
            * np.median(self._factors()[chosen] * (high - low) / self.predicted_us[chosen]),
            **baselines,
        }
        return {
            **{name: round(float(value), 3) for name, value in figures.items()},
            "rows": len(errors),
        }

    def by_regime(self) -> dict[str, dict[str, float]]:
        return {name: self.figures(name) for name in np.unique(self.regimes).tolist()}

    def by_timing(self) -> dict[str, dict[str, float]]:
        timed_by = self.rows.timed_by
        return {
            self.rows.timing[index]: self[timed_by == index].figures()
            for index in np.unique(timed_by).tolist()
        }

    def summary(self) -> dict[str, object]:
        parts = {"by_regime": self.by_regime(), "by_timing": self.by_timing()}
        return {"basis": self.basis, "digest": self.rows.digest(), **self.figures(), **parts}


def errors_pct(predicted_us: np.ndarray, measured_us: np.ndarray) -> np.ndarray:
    return 100 * np.abs(predicted_us / measured_us - 1)


def load_alone(bundle: Bundle) -> LoadedFamily:
    """The bundle with no shipped or other model behind it."""
    return LoadedFamily(
        bundle.family, bundle.hardware, resolve(bundle.family, bundle.hardware, bundle, [])
    )


def score(served: LoadedFamily, rows: Rows, basis: str) -> Scores:
    answers = answer_as_timed(served, rows)[:, [calls.TIME, calls.LOW, calls.HIGH]]
    return Scores(
        basis, served.family, rows, regime_names(served.family, served.hardware, rows), *answers.T
    )


def answers_as_timed(loaded: LoadedFamily, rows: Rows) -> Answers:
    """Answer each row under its own timing if the model has that."""
    return Answers.from_table(answer_as_timed(loaded, rows))


# TEMPORARY ALIAS: `answers_as_timed` replaces it.
def answer_as_timed(served: LoadedFamily, rows: Rows) -> np.ndarray:
    """Each row under its own timing if the model has that, and a profile's in serving timing.

    It goes through the compiled path, so that what is scored is what is served.
    """
    answers = np.empty((len(rows), calls.ESTIMATE_COLUMNS))
    for index, name in enumerate(rows.timing):
        timed = LoadedFamily(
            served.family, served.hardware, served.resolved, Timing.named(name, served.hardware)
        )
        answers[rows.timed_by == index] = timed.estimate_codes(rows.codes[rows.timed_by == index])
    return answers


def regime_names(family: Family, hardware: Hardware, rows: Rows) -> np.ndarray:
    return np.array(family.regimes)[describe(family, hardware, rows.codes).regimes]


class Scored:
    error: dict[str, Any]  # Every figure, overall and by regime, and their `basis`.

    @property
    def mape_pct(self) -> float:
        return float(self.error["mape_pct"])

    @property
    def coverage_pct(self) -> float:
        """The share of the scored rows that lie inside their 90% interval."""
        return float(self.error["coverage_pct"])
