"""Scoring a saved model on fresh measurements."""

import logging
import math
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from opperf_ml.bundle.bundle import Bundle
from opperf_ml.core import arguments
from opperf_ml.core.errors import DataError, UsageError
from opperf_ml.core.files import PathOrName
from opperf_ml.core.home import Home
from opperf_ml.data.rows import MIXED, Rows, usable
from opperf_ml.data.store import Store
from opperf_ml.data.tables.sheet import Table
from opperf_ml.importers.detect import as_tables
from opperf_ml.llm.config import GivenConfig
from opperf_ml.ops import Family
from opperf_ml.query.catalogue import Catalogue
from opperf_ml.query.loaded_family import LoadedFamily
from opperf_ml.query.records import SOURCES
from opperf_ml.query.scores import Scored, Scores, answers_as_timed, score
from opperf_ml.tracking import runs
from opperf_ml.workflows._arguments import STEP_OPTIONS, read_rows, step_model, tables_text
from opperf_ml.workflows._evaluate_steps import EvaluatedSteps, evaluate_steps

log = logging.getLogger(__name__)

_TIMING_SEPARATOR = "; "  # Between the timings in the name of a mixture.


@dataclass(frozen=True)
class Evaluated(Scored):
    """The result of `evaluate` for an op. `mape_pct` and `coverage_pct` read from its `error`.

    Attributes:
        op: The op's name.
        hardware: The chip's name.
        error: The figures, in percent: "mape_pct", "median_pct", "p90_pct" and "worst_pct" of the
            absolute error, and "coverage_pct" and "width_pct" of the 90% interval. With them are
            the count of "rows", their "digest", and the same figures "by_regime" and "by_timing".
        sources: How many answers came from each source, such as "model" or "transferred".
        trained_on: How many of the scored shapes the model was trained on.
        passed: False if the mean absolute error is above `max_error`.
        mlflow_run: The id of the MLflow run, or None if it could not be recorded.
    """

    op: str
    hardware: str
    error: dict[str, Any]
    sources: dict[str, int]
    trained_on: int
    passed: bool
    mlflow_run: str | None


def evaluate(
    op: str | None = None,
    *,
    hardware: PathOrName | None = None,
    data: Table | None = None,
    max_error: float | None = None,
    only: str | None = None,
    mix: bool = False,
    steps: PathOrName | None = None,
    model: GivenConfig | None = None,
    home: PathOrName | None = None,
    **step_options: Any,
) -> Evaluated | EvaluatedSteps:
    """Score an op's saved model on fresh measurements, or the step model on a trace.

    The scores are also recorded as an MLflow run, where MLflow is installed.

    Args:
        op: The op to score. Leave it out with `steps`.
        hardware: A chip's name or a profile's path. The default is `Predictor`'s.
        data: A file, a folder or a DataFrame of measurements, or a list of them. The default is
            the stored rows that the model was not trained on.
        max_error: The mean absolute error, in percent, above which the result has not `passed`.
        only: Keep the rows whose timing method or software contains this text.
        mix: Count all timing methods and software versions as one.
        steps: A trace of measured steps, to score `model` on.
        model: With `steps`, a Hugging Face config.json, its folder or its contents.
        home: The folder of measurements and models. The default is `Predictor`'s.
        **step_options: With `steps`, the keywords of `StepModel` that describe the deployment,
            such as `tp=4`; `command`, a `vllm serve` line that gives them and the model; and
            `correction`, a file that `StepModel.save_correction` wrote.

    Returns:
        An `Evaluated` for an op, or an `EvaluatedSteps` for a trace.

    Raises:
        DataError: There is nothing to score.

    Example:
        >>> import pandas
        >>> from opperf_ml import workflows
        >>> rows = pandas.DataFrame({"m": [16, 32], "n": 4096, "k": 7168, "latency_us": 900.0})
        >>> evaluated = workflows.evaluate("gemm", hardware="ascend-910b2", data=rows, max_error=10)
        >>> evaluated.error["rows"], evaluated.passed
        (2, False)
    """
    arguments.known_keywords(step_options, STEP_OPTIONS, evaluate)
    home_folder = Home.find(home)
    limit_pct = math.inf if max_error is None else arguments.positive("max_error", max_error)

    if steps is not None:
        if op or data is not None or only or mix:
            raise UsageError(
                "`steps=` scores whole steps, so it takes `model=` and no `op=` or `data=`"
            )
        trace = arguments.path("steps", steps)
        step = step_model(model, hardware, home, step_options)
        parameters = {"model": model if isinstance(model, str | Path) else "a dict", **step_options}
        if parameters.pop("command", None):  # It may hold an API key, so it is not logged.
            parameters["model"] = repr(step)
        return evaluate_steps(trace, step, limit_pct, home_folder, parameters)

    if not op or model or step_options:
        raise UsageError(
            "give `op=`; or `steps=` with `model=` and the options that describe its deployment"
        )
    family = Catalogue(home_folder).family(op)
    choice = _RowChoice(tables=None if data is None else as_tables(data), only=only, mix=mix)
    return _evaluate_op(family, hardware, choice, max_error, home_folder)


@dataclass(frozen=True)
class _RowChoice:
    """Which measurements to score: those in `tables`, or without them the store's."""

    tables: list[Table] | None
    only: str | None
    mix: bool

    @property
    def origin(self) -> str:
        return tables_text(self.tables) if self.tables else "store"

    def rows(self, loaded: LoadedFamily, bundle: Bundle | None, home: Home) -> Rows:
        family = loaded.family
        chip = loaded.hardware
        if self.tables:
            measurements = read_rows(self.tables, chip, family)
        else:
            measurements = Store(home.store, [family]).measurements(chip.name, family.name)
        rows = Rows.of(family, usable(measurements, self.only), self.mix)
        if bundle and not self.tables:
            rows = rows[~_was_fitted_on(bundle, rows)]
        if not len(rows):
            raise DataError(
                f"the store has no {family.name} rows for {chip.name} that are new to the model;"
                " pass `data=`"
            )
        return rows


def _evaluate_op(
    family: Family,
    hardware: PathOrName | None,
    choice: _RowChoice,
    max_error: float | None,
    home: Home,
) -> Evaluated:
    began_at = time.time()
    catalogue = Catalogue(home)
    profile = catalogue.hardware(hardware)
    loaded = catalogue.load(family, profile)
    bundle = catalogue.bundle(profile.name, family.name)
    rows = choice.rows(loaded, bundle, home)
    trained_on = _count_seen_shapes(bundle, rows) if bundle else 0

    scores = score(loaded, rows, "fresh")
    passed = max_error is None or scores.figures()["mape_pct"] <= float(max_error)
    parameters = {
        "op": family.name,
        "hardware": profile.name,
        "data": choice.origin,
        "timing": _TIMING_SEPARATOR.join(rows.timing),
        "holdout_digest": rows.digest(),
        "scored_on": scores.basis,
        "max_error": max_error,
        "passed": passed,
    }
    return Evaluated(
        op=family.name,
        hardware=profile.name,
        error=scores.summary(),
        sources=_count_sources(loaded, rows),
        trained_on=trained_on,
        passed=passed,
        mlflow_run=_record(home, scores, parameters, began_at),
    )


def _was_fitted_on(bundle: Bundle, rows: Rows) -> np.ndarray:
    """Tell which rows the model was fitted on: the same shape, and timed in the same way."""
    timings: set[str] = set()
    for model in bundle.regimes.values():
        timings.update(model.card.get("timing", ()))
    is_trained_timing = np.isin(rows.timing, list(_with_mixtures(timings)))
    return bundle.has_seen(rows.codes) & is_trained_timing[rows.timed_by]


def _with_mixtures(timings: set[str]) -> set[str]:
    """Add the other names that these timings may go by, with `mix=True` and without."""
    parts: set[str] = set()
    for name in timings:
        parts.update(name.removeprefix(MIXED).split(_TIMING_SEPARATOR))
    return {*timings, *parts, MIXED + _TIMING_SEPARATOR.join(sorted(parts))}


def _count_seen_shapes(bundle: Bundle, rows: Rows) -> int:
    """Count the shapes that the model was trained on, and warn that they flatter it."""
    seen = bundle.has_seen(rows.codes)
    if seen.any():
        log.warning(
            "note: the model was trained on %d of these %d shapes, which flatters it",
            seen.sum(),
            len(rows),
        )
    seen_by_base = bundle.has_seen(rows.codes, through_base=True) & ~seen
    if seen_by_base.any():
        log.warning(
            "note: the model's base may have been trained on %d of these shapes, which flatters it",
            seen_by_base.sum(),
        )
    return int(seen.sum())


def _count_sources(loaded: LoadedFamily, rows: Rows) -> dict[str, int]:
    counts = Counter(answers_as_timed(loaded, rows).sources.tolist())
    return {source: counts[source] for source in SOURCES if source in counts}


def _record(home: Home, scores: Scores, parameters: dict[str, Any], began_at: float) -> str | None:
    """Log the evaluation to MLflow if that can be done, and return the run's id."""

    def draw(folder: Path) -> None:
        from opperf_ml.plots.scores import draw_all

        draw_all(scores, folder)

    op = scores.family.name
    metrics = runs.scores_as_metrics(scores)
    run = runs.Run(
        name=f"{metrics['mape_pct']:.1f}% {op} on {parameters['hardware']}, evaluation",
        parameters=parameters,
        metrics=metrics,
        write_artifacts=draw,
        began_at=began_at,
        datasets=[runs.Dataset("held-out", scores.rows, parameters["data"])],
        table=runs.scores_as_table(scores),
    )
    return runs.record_if_possible(home, f"opperf-ml {op}", run)
