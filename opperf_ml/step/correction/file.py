"""A correction as a JSON file."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from opperf_ml.core.errors import BundleError, UsageError, WriteError
from opperf_ml.core.files import replacing
from opperf_ml.core.migrations import Document, Migration, NewerFormat, latest_version, migrated
from opperf_ml.llm.deployment import Deployment
from opperf_ml.step.correction.apply import FIGURES
from opperf_ml.step.correction.identity import (
    Identity,
    differences,
    identity_of,
    refuse_any,
    stored_identity,
)
from opperf_ml.step.correction.kalman import LEAST_NOISE, Correction, Errors
from opperf_ml.step.correction.residuals import MOST_RESIDUALS, Pace, Residuals
from opperf_ml.step.correction.run_fit import IS_TIME, UNKNOWNS, RunFit

FORMAT = "opperf-ml step correction"
_MOST_BYTES = 2**20
_FIGURES_IN_FORMAT_1 = 35

# Nothing that is learned comes near these bounds, and within them the arithmetic stays finite.
_MOST_TIME_US = 1e10
_MOST_FACTOR = 1e5
_MOST_UNKNOWNS = np.where(IS_TIME, _MOST_TIME_US, _MOST_FACTOR)
_MOST_COUNT = 2**53
_MOST_LOG_PACE = 10
_MOST_STEP_SCALE = 10
_ROUNDING = 1e-9  # How far below zero it may take an eigenvalue of a correlation matrix.


def _tell_kinds_apart(contents: Document) -> Document:
    """Format 1 to 2.

    Overheads go from units of 1,000 and 10 us to microseconds. Steps with a prompt gain an
    overhead, an attention gain and errors of their own.
    """
    old_state = _numbers(contents["state"], _FIGURES_IN_FORMAT_1)
    old_covariance = _symmetric(contents["covariance"], _FIGURES_IN_FORMAT_1)
    # The new figures: two overheads, a prompt's of 0, the attention gain twice, and the others.
    old_places = [0, 1, 0, 2, *range(2, _FIGURES_IN_FORMAT_1)]
    mapping = np.eye(_FIGURES_IN_FORMAT_1)[old_places]
    mapping[:3] *= [[1000], [10], [0]]
    new_variances = np.zeros(len(old_places))
    new_variances[2] = 100**2
    new_variances[4] = 0.01**2
    covariance = mapping @ old_covariance @ mapping.T + np.diag(new_variances)
    errors = {
        "noise": contents["noise"],
        "run": contents["run"],
        "absurdities": 0.0,
        "residuals": contents["residuals"],
        "count": contents["observations"],
    }
    return contents | {
        "state": (mapping @ old_state).tolist(),
        "covariance": _lower_triangle(covariance),
        "kinds": [errors, errors],
        "pace": [0.0, 0.0, 0.0],
    }


def _make_room_for_runs(contents: Document) -> Document:
    """Format 2 to 3. No earlier correction was fitted to runs."""
    return contents | {"run_fit": None}


# There is one for each change of the format, and what one does never changes.
MIGRATIONS: tuple[Migration, ...] = (_tell_kinds_apart, _make_room_for_runs)


def write_correction(path: Path, correction: Correction, deployment: Deployment) -> None:
    covariance = correction.covariance
    contents = {
        "format": FORMAT,
        "version": latest_version(MIGRATIONS),
        "learned_for": identity_of(deployment),
        "observations": correction.observations,
        "state": correction.state.tolist(),
        "covariance": None if covariance is None else _lower_triangle(covariance),
        "kinds": [_stored_errors(errors) for errors in correction.errors],
        "pace": correction.pace,
        "run_fit": _stored_run_fit(correction.run_fit) if correction.run_fit else None,
    }
    try:
        with replacing(path) as scratch:
            scratch.write_text(json.dumps(contents) + "\n", encoding="utf-8")
    except (OSError, ValueError) as error:
        raise WriteError(f"cannot save the step correction as {path}: {error}") from error


def check_replaceable(path: Path) -> None:
    """Refuse to save over a file that is no correction, such as a benchmark's result."""
    if not path.is_file() or not path.stat().st_size:
        return
    with path.open("rb") as file:
        if FORMAT.encode() not in file.read(_MOST_BYTES):
            raise UsageError(f"`out=` would overwrite {path}, which is no correction; name another")


def read_correction(path: Path, deployment: Deployment) -> Correction:
    """Read a correction that was learned for this very deployment."""
    learned_for, correction = read_saved(path)
    refuse_any(str(path), differences(learned_for, deployment))
    return correction


def read_saved(path: Path) -> tuple[Identity, Correction]:
    try:
        with path.open("rb") as file:
            contents = json.loads(file.read(_MOST_BYTES))
        if not isinstance(contents, dict) or contents.get("format") != FORMAT:
            raise BundleError(f"{path} is not a saved step correction")
        with np.errstate(all="ignore"):  # What overflows is refused as not finite.
            contents = migrated(contents, contents["version"], MIGRATIONS)
            return stored_identity(contents["learned_for"]), _correction(contents)
    except NewerFormat as lacking:
        raise BundleError(
            f"{path} has {lacking}, from a newer version; upgrade opperf-ml to read it"
        ) from None
    except KeyError as error:
        raise BundleError(f"the step correction {path} is damaged: it has no {error}") from error
    except (OSError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise BundleError(f"cannot read the step correction {path}: {error}") from error


def _correction(contents: Document) -> Correction:
    state = _numbers(contents["state"], FIGURES)
    if (state < 0).any() or (state > _MOST_UNKNOWNS[:FIGURES]).any():
        raise ValueError("its overheads and gains must be plausible, and none negative")
    errors = tuple(map(_errors, contents["kinds"]))
    if len(errors) != 2:
        raise ValueError("a list has the wrong length")
    triangle = contents["covariance"]
    run_fit = contents["run_fit"]
    return Correction(
        state=state,
        covariance=None if triangle is None else _covariance(triangle, FIGURES),
        errors=errors,
        pace=_pace(contents["pace"]),
        observations=int(_within("count of steps", contents["observations"], 0, _MOST_COUNT)),
        run_fit=None if run_fit is None else _run_fit(run_fit),
    )


def _pace(stored: Any) -> Pace:
    recent, agreement, strength = _numbers(stored, len(Pace._fields))
    return Pace(
        recent=_within("pace", recent, -_MOST_LOG_PACE, _MOST_LOG_PACE),
        agreement=_within("pace's agreement", agreement, -_MOST_FACTOR, _MOST_FACTOR),
        strength=_within("pace's strength", strength, 0, _MOST_FACTOR),
    )


def _stored_run_fit(fit: RunFit) -> Document:
    return fit._asdict() | {"covariance": _lower_triangle(fit.covariance)}


def _run_fit(stored: Document) -> RunFit:
    scales = _numbers(stored["step_scales"], 2)
    return RunFit(
        front_end_us=_within("front end's time", stored["front_end_us"], 0, _MOST_TIME_US),
        front_end_gain=_factor("front end's gain", stored["front_end_gain"]),
        covariance=_covariance(stored["covariance"], UNKNOWNS),
        noise_factor=_factor("noise factor", stored["noise_factor"]),
        carried_share=_within("carried share", stored["carried_share"], 0, 1),
        step_scales=tuple(_within("steps' scale", scale, 0, _MOST_STEP_SCALE) for scale in scales),
    )


def _stored_errors(errors: Errors) -> Document:
    return {
        "noise": errors.noise,
        "run": errors.surprises,
        "absurdities": errors.outliers,
        "residuals": errors.residuals.ratios,
        "count": errors.residuals.count,
    }


def _errors(stored: Document) -> Errors:
    ratios = _numbers(stored["residuals"])
    [noise] = _numbers([stored["noise"]])
    if not (noise > 0 and (ratios > 0).all() and len(ratios) <= MOST_RESIDUALS):
        raise ValueError(f"its noise and its residuals, at most {MOST_RESIDUALS}, must be positive")
    return Errors(
        noise=_within("noise", noise, LEAST_NOISE / 10, 1),
        surprises=int(_within("run of surprises", stored["run"], -_MOST_COUNT, _MOST_COUNT)),
        outliers=_within("count of outliers", stored["absurdities"], -_MOST_FACTOR, _MOST_FACTOR),
        residuals=Residuals(
            ratios=tuple(_factor("residual", ratio) for ratio in ratios),
            count=int(_within("count of residuals", stored["count"], 0, _MOST_COUNT)),
        ),
    )


def _covariance(triangle: Any, size: int) -> np.ndarray:
    covariance = _symmetric(triangle, size)
    deviations = np.sqrt(covariance.diagonal())
    if not ((deviations > 0) & (deviations < _MOST_UNKNOWNS[:size])).all():
        raise ValueError("its variances must be positive and plausible")
    correlations = covariance / np.outer(deviations, deviations)
    if not np.isfinite(correlations).all() or np.linalg.eigvalsh(correlations)[0] < -_ROUNDING:
        raise ValueError("its covariance would give some steps a negative variance")
    return covariance


def _lower_triangle(matrix: np.ndarray) -> list[float]:
    return matrix[np.tril_indices(len(matrix))].tolist()


def _symmetric(triangle: Any, size: int) -> np.ndarray:
    rows, columns = np.tril_indices(size)
    values = _numbers(triangle, len(rows))
    matrix = np.empty((size, size))
    matrix[rows, columns] = values
    matrix[columns, rows] = values
    return matrix


def _numbers(given: Any, count: int | None = None) -> np.ndarray:
    numbers = np.array(given, dtype=np.float64)
    if numbers.ndim != 1 or not np.isfinite(numbers).all():
        raise ValueError("its lists must hold finite numbers")
    if count is not None and len(numbers) != count:
        raise ValueError("a list has the wrong length")
    return numbers


def _within(name: str, given: Any, least: float, most: float) -> float:
    number = float(given)
    if not least <= number <= most:
        raise ValueError(f"its {name} is {number:g}; it must be from {least:g} to {most:g}")
    return number


def _factor(name: str, given: Any) -> float:
    return _within(name, given, 1 / _MOST_FACTOR, _MOST_FACTOR)
