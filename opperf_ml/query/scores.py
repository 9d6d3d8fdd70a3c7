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
from opperf_ml.query.answers import Answers
from opperf_ml.query.donors import resolve
from opperf_ml.query.loaded_family import LoadedFamily
from opperf_ml.query.variants import regret_figures


@dataclass(frozen=True)
class Scores:
    """A model's answers for some measured rows. Every array has one entry for each row.

    Attributes:
        basis: How the rows stand to the model: "held-out", "cross-validated", "estimated" or
            "fresh".
        family: The op.
        rows: The measurements.
        regimes: The name of each row's regime.
        predicted_us: The predictions.
        low_us: The lower ends of their 90% intervals.
        high_us: The upper ends.
        baselines_us: The predictions of simpler models, by name.
        optimism: By regime, how many times larger the errors are taken to be on shapes that no base
            model has seen.
    """

    basis: str
    family: Family
    rows: Rows
    regimes: np.ndarray
    predicted_us: np.ndarray
    low_us: np.ndarray
    high_us: np.ndarray
    baselines_us: dict[str, np.ndarray] = field(default_factory=dict)
    optimism: dict[str, float] = field(default_factory=dict)

    def __getitem__(self, chosen: np.ndarray) -> "Scores":
        return replace(
            self,
            rows=self.rows[chosen],
            regimes=self.regimes[chosen],
            predicted_us=self.predicted_us[chosen],
            low_us=self.low_us[chosen],
            high_us=self.high_us[chosen],
            baselines_us={name: times_us[chosen] for name, times_us in self.baselines_us.items()},
        )

    def errors_pct(self) -> np.ndarray:
        """Return each row's error, scaled up by its regime's optimism."""
        return self._optimism_by_row() * errors_pct(self.predicted_us, self.rows.latency_us)

    def _optimism_by_row(self) -> np.ndarray:
        return np.array([self.optimism.get(regime, 1.0) for regime in self.regimes.tolist()])

    def figures(self, regime: str | None = None) -> dict[str, float]:
        """Sum up the errors and the intervals of all rows, or of one regime's."""
        if regime is not None:
            return self[self.regimes == regime].figures()
        measured_us = self.rows.latency_us
        errors = self.errors_pct()
        is_covered = (self.low_us <= measured_us) & (measured_us <= self.high_us)
        widths = self._optimism_by_row() * (self.high_us - self.low_us) / self.predicted_us
        figures = {
            "mape_pct": errors.mean(),
            "median_pct": np.median(errors),
            "p90_pct": np.quantile(errors, 0.9),
            "worst_pct": errors.max(),
            "coverage_pct": 100 * is_covered.mean(),
            "width_pct": 100 * np.median(widths),
        }
        for name, times_us in self.baselines_us.items():
            figures[f"{name}_mape_pct"] = errors_pct(times_us, measured_us).mean()
        rounded = {name: round(float(value), 3) for name, value in figures.items()}
        return {**rounded, "rows": len(errors)}

    def by_regime(self) -> dict[str, dict[str, float]]:
        """Return the figures of each regime, by its name."""
        return {regime: self.figures(regime) for regime in np.unique(self.regimes).tolist()}

    def by_timing(self) -> dict[str, dict[str, float]]:
        """Return the figures of each way in which the rows were timed, by its name."""
        timed_by = self.rows.timed_by
        return {
            self.rows.timing[index]: self[timed_by == index].figures()
            for index in np.unique(timed_by).tolist()
        }

    def regret(self) -> dict[str, Any] | None:
        """Score the model's choice among an op's variants, where several were measured."""
        codes = np.column_stack([self.rows.codes, self.rows.timed_by])
        return regret_figures(self.family, codes, self.rows.latency_us, self.predicted_us)

    def summary(self) -> dict[str, object]:
        """Return every figure, as a model's card and the JSON output hold them."""
        regret = self.regret()
        return {
            "basis": self.basis,
            "digest": self.rows.digest(),
            **self.figures(),
            "by_regime": self.by_regime(),
            "by_timing": self.by_timing(),
            **({"variants": regret} if regret else {}),
        }


class Scored:
    """The base of the results that have an error.

    Attributes:
        error: Every figure, overall, by regime and by timing, and their `basis`.
    """

    error: dict[str, Any]

    @property
    def mape_pct(self) -> float:
        """The mean absolute error of the scored rows, in percent."""
        return float(self.error["mape_pct"])

    @property
    def coverage_pct(self) -> float:
        """The share of the scored rows that lie inside their 90% interval, in percent."""
        return float(self.error["coverage_pct"])


def errors_pct(predicted_us: np.ndarray, measured_us: np.ndarray) -> np.ndarray:
    """Return each prediction's absolute error, in percent of its measurement."""
    return 100 * np.abs(predicted_us / measured_us - 1)


def load_alone(bundle: Bundle) -> LoadedFamily:
    """Load a bundle with no shipped or other model behind it."""
    resolved = resolve(bundle.family, bundle.hardware, bundle, relatives=[])
    return LoadedFamily(bundle.family, bundle.hardware, resolved)


def score(loaded: LoadedFamily, rows: Rows, basis: str) -> Scores:
    """Set the models' answers beside these measurements."""
    answers = answers_as_timed(loaded, rows)
    return Scores(
        basis=basis,
        family=loaded.family,
        rows=rows,
        regimes=regime_names(loaded.family, loaded.hardware, rows),
        predicted_us=answers.predicted_us,
        low_us=answers.low_us,
        high_us=answers.high_us,
    )


def answers_as_timed(loaded: LoadedFamily, rows: Rows) -> Answers:
    """Answer each row under its own timing if the model has that, and a profile's as in serving.

    This goes through the compiled path, so that what is scored is what users get.
    """
    answers = Answers.blank(len(rows))
    for index, name in enumerate(rows.timing):
        timing = Timing.named(name, loaded.hardware)
        timed = LoadedFamily(loaded.family, loaded.hardware, loaded.resolved, timing)
        chosen = rows.timed_by == index
        answers[chosen] = timed.answers(rows.codes[chosen])
    return answers


def regime_names(family: Family, hardware: Hardware, rows: Rows) -> np.ndarray:
    """Return the name of each row's regime."""
    return np.array(family.regimes)[describe(family, hardware, rows.codes).regimes]
