"""Scoring a saved model on fresh measurements."""

import logging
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
from opperf_ml.ops import get_family
from opperf_ml.query import entry_points as calls
from opperf_ml.query.catalogue import Catalogue
from opperf_ml.query.records import SOURCES
from opperf_ml.query.scores import Scored, Scores, answer_as_timed, score
from opperf_ml.tracking import runs
from opperf_ml.workflows._arguments import read_rows, step_model, tables_text
from opperf_ml.workflows._evaluate_steps import evaluate_steps

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluated(Scored):
    op: str
    hardware: str
    error: dict[str, Any]
    sources: dict[str, int]
    trained_on: int  # How many of the scored shapes the model was trained on.
    passed: bool  # False if the MAPE is above `max_error`.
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
) -> Any:
    """Score an op on `data`, one table or several; without it, on the stored rows that are new to the model.

    Or score `model` on the trace `steps`. `step_options` are then `StepModel`'s keywords, and `correction`.
    """
    folder, limit = (
        Home.find(home),
        np.inf if max_error is None else arguments.positive("max_error", max_error),
    )
    if steps is not None:
        if op or data is not None or only or mix:
            raise UsageError(
                "`steps=` scores whole steps, so it takes `model=` and no `op=` or `data=`"
            )
        trace, step = (
            arguments.path("steps", steps),
            step_model(model, hardware, home, step_options),
        )
        named = {"model": model if isinstance(model, str | Path) else "a dict", **step_options}
        return evaluate_steps(trace, step, limit, folder, named)
    if not op or model or step_options:
        raise UsageError(
            "give `op=`; or `steps=` with `model=` and the options that describe its deployment"
        )
    family, began_at = get_family(op), time.time()
    catalogue, data = Catalogue(folder), None if data is None else as_tables(data)
    profile = catalogue.hardware(hardware)
    served, bundle = catalogue.load(family, profile), catalogue.bundle(profile.name, family.name)
    found = (
        read_rows(data, profile, family.name)
        if data
        else Store(folder.store).measurements(profile.name, family.name)
    )
    rows = Rows.of(family, usable(found, only), mix)
    seen = bundle.has_seen(rows.codes) if bundle else np.zeros(len(rows), bool)
    if not data:
        fitted = (
            seen & np.isin(rows.timing, list(_trained_timing(bundle)))[rows.timed_by]
        )  # The very rows.
        rows, seen = rows[~fitted], seen[~fitted]
    if not len(rows):
        raise DataError(
            f"the store has no {family.name} rows for {profile.name} that are new to the model; pass `data=`"
        )
    if seen.any():
        log.warning(
            "note: the model was trained on %d of these %d shapes, which flatters it",
            seen.sum(),
            len(rows),
        )
    if bundle and (
        inherited := int((bundle.has_seen(rows.codes, through_base=True) & ~seen).sum())
    ):
        log.warning(
            "note: the model's base may have been trained on %d of these shapes, which flatters it",
            inherited,
        )

    scores = score(served, rows, "fresh")
    counts = Counter(answer_as_timed(served, rows)[:, calls.SOURCE].astype(int).tolist())
    sources = {SOURCES[number]: count for number, count in sorted(counts.items())}
    passed = scores.figures()["mape_pct"] <= limit
    parameters = {
        "op": family.name,
        "hardware": profile.name,
        "data": tables_text(data) if data else "store",
        "timing": "; ".join(rows.timing),
        "holdout_digest": rows.digest(),
        "scored_on": scores.basis,
        "max_error": max_error,
        "passed": passed,
    }
    run_id = _record(folder, scores, parameters, began_at)
    return Evaluated(
        family.name, profile.name, scores.summary(), sources, int(seen.sum()), passed, run_id
    )


def _trained_timing(bundle: Bundle | None) -> set[str]:
    names = (
        {name for model in bundle.regimes.values() for name in model.card.get("timing", ())}
        if bundle
        else set()
    )
    pooled = {part for name in names for part in name.removeprefix(MIXED).split("; ")}
    return names | pooled | {MIXED + "; ".join(sorted(pooled))}


def _record(home: Home, scores: Scores, parameters: dict[str, Any], began_at: float) -> str | None:
    def draw(folder: Path) -> None:
        from opperf_ml.plots.scores import draw_all

        draw_all(scores, folder)

    metrics, scored = (
        runs.scores_as_metrics(scores),
        runs.Dataset("held-out", scores.rows, parameters["data"]),
    )
    name = (
        f"{metrics['mape_pct']:.1f}% {scores.family.name} on {parameters['hardware']}, evaluation"
    )
    run = runs.Run(
        name,
        parameters,
        metrics,
        draw,
        began_at=began_at,
        datasets=[scored],
        table=runs.scores_as_table(scores),
    )
    return runs.record_if_possible(home, f"opperf-ml {scores.family.name}", run)
