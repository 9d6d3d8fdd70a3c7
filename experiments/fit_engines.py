"""Fit each engine's host costs, and the width of a step's interval, to published measurements.

    python experiments/fit_engines.py

It writes host_costs.json and prior_scales.json in the package. It prints the errors of that fit,
and those with each deployment, and then each model, left out of it in turn. TTFT is taken with the
shipped front end, so run fit_serving.py afterwards.
"""

import json
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path

import numpy as np
from markdown_tables import table_head, table_row
from published import (
    CLOSED_TPOT,
    CLOSED_TTFT,
    KINDS,
    SERVING_TPOT,
    STEPS,
    Published,
    deployment_of,
    model_of,
    published,
)
from published_runs import Row
from scipy.optimize import least_squares

from opperf_ml.llm.backends import Backend, HostCosts
from opperf_ml.llm.backends.base import FITTED_HOST_COSTS
from opperf_ml.step.correction.prior import FITTED_SCALES

# In natural logarithms: a row's expected error, and how far a cost may be from its assumed value.
# A step is timed directly, whereas a run's TPOT also holds the errors of simulating its load, and
# its TTFT those of the front end and the queue too.
_NOISE_BY_KIND = {STEPS: 0.05, SERVING_TPOT: 0.1, CLOSED_TPOT: 0.1, CLOSED_TTFT: 0.2}
_PRIOR_WIDTH = 1.0
# A cost stays assumed unless the rows move it by this much, again as a logarithm.
_LEAST_MOVE = 0.1

# In a closed loop, each request's prompt delays all the others, so slow launches in prompt steps
# also make TPOT grow with the requests. No published row tells `hidden_request_us` from that, and
# a fit would use it to override the operators in every large decode.
_FITTED_COSTS = ("step_us", "request_us", "replay_us", "launch_us")
# Launches that the device hides show in no row, so a search that starts low could stay there.
_STARTING_LAUNCH_MOVES = (0.0, 1.0)

Grouping = Callable[[Row], Hashable]


def fit_costs(backend: Backend, rows: Sequence[Published]) -> dict[str, float]:
    """The costs that the backend's rows move from their assumed values."""
    rows = [row for row in rows if row.backend.name == backend.name]
    assumed = backend.assumed_host_costs
    if not (rows and backend.engine):
        return {}
    moves = _fit_moves(rows, assumed, _FITTED_COSTS)
    moved = [name for name, move in moves.items() if abs(move) >= _LEAST_MOVE]
    if not moved:
        return {}
    costs = _moved_costs(assumed, _fit_moves(rows, assumed, moved))
    return {name: _rounded(getattr(costs, name)) for name in moved}


def _fit_moves(
    rows: Sequence[Published], assumed: HostCosts, names: Sequence[str]
) -> dict[str, float]:
    """The logarithm of each named cost over its assumed value."""
    # A model's rows of one kind share its errors, so they count as the root of their number.
    groups = [(model_of(row.row), row.kind) for row in rows]
    sizes = Counter(groups)
    weights = np.array([sizes[group] for group in groups]) ** -0.25
    noise = np.array([_NOISE_BY_KIND[row.kind] for row in rows])

    def residuals(moves: np.ndarray) -> np.ndarray:
        costs = _moved_costs(assumed, dict(zip(names, moves, strict=True)))
        errors = np.array([_log_error(row, costs) for row in rows]) / noise
        softened = errors * np.sqrt(2 / (1 + np.sqrt(1 + errors**2)))  # Outliers pull less.
        return np.concatenate([weights * softened, moves / _PRIOR_WIDTH])

    is_launch = np.array([name == "launch_us" for name in names])
    searches = [least_squares(residuals, move * is_launch) for move in _STARTING_LAUNCH_MOVES]
    best = min(searches, key=lambda search: search.cost)
    return dict(zip(names, best.x, strict=True))


def _moved_costs(assumed: HostCosts, moves: Mapping[str, float]) -> HostCosts:
    moved = {name: getattr(assumed, name) * np.exp(move) for name, move in moves.items()}
    return assumed._replace(**moved)


def _log_error(row: Published, costs: HostCosts) -> float:
    return np.log(row.predicted_us(costs) / row.measured_us)


def log_errors(rows: Sequence[Published], leaving_out: Grouping | None = None) -> np.ndarray:
    """Each row's error, under costs that were fitted without the rows of its group."""
    fits: dict[Hashable, HostCosts] = {}
    errors = []
    for row in rows:
        backend = row.backend
        group = leaving_out(row.row) if leaving_out else None
        if (backend.name, group) not in fits:
            seen = [other for other in rows if not leaving_out or leaving_out(other.row) != group]
            moved = fit_costs(backend, seen)
            fits[backend.name, group] = backend.assumed_host_costs._replace(**moved)
        errors.append(_log_error(row, fits[backend.name, group]))
    return np.array(errors)


def prior_scales(rows: Sequence[Published], errors: Sequence[np.ndarray]) -> dict[str, float]:
    """Each generation's Laplace scale: the mean size of the errors on its vendor's steps."""
    scales = {}
    for row in rows:
        is_like = [other.kind == STEPS and other.chips == row.chips for other in rows]
        scales[row.generation] = _rounded(np.abs(errors)[:, is_like].mean())
    return scales


def print_errors(rows: Sequence[Published], errors: Mapping[str, np.ndarray]) -> None:
    print(table_head("Rows", "Count", *errors))
    for chips in ("Ascend", "GPU"):
        for kind in KINDS:
            chosen = np.array([(row.chips, row.kind) == (chips, kind) for row in rows])
            mapes_pct = [100 * np.abs(np.expm1(logs[chosen])).mean() for logs in errors.values()]
            cells = [f"{mape_pct:.1f}" for mape_pct in mapes_pct]
            print(table_row(f"{chips}: {kind}", chosen.sum(), *cells))


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")


def _write(path: Path, contents: Mapping[str, object]) -> None:
    path.write_text(json.dumps(contents, indent=2, sort_keys=True) + "\n")


def fit_and_write(rows: Sequence[Published]) -> None:
    backends = {row.backend.name: row.backend for row in rows}
    costs = {name: fit_costs(backend, rows) for name, backend in backends.items()}
    _write(FITTED_HOST_COSTS, {name: moved for name, moved in costs.items() if moved})

    fitted = log_errors(rows)
    without_deployment = log_errors(rows, leaving_out=deployment_of)
    without_model = log_errors(rows, leaving_out=model_of)
    # A user's model is somewhere between one that was fitted and one that was left out.
    _write(FITTED_SCALES, prior_scales(rows, [fitted, without_model]))
    errors = {
        "MAPE": fitted,
        "With its deployment left out": without_deployment,
        "With its model left out": without_model,
    }
    print_errors(rows, errors)


if __name__ == "__main__":
    fit_and_write(published())
