"""A correction as a JSON file."""

import json
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from opperf_ml.core.errors import BundleError, WriteError
from opperf_ml.core.files import replacing
from opperf_ml.core.migrations import Document, Migration, NewerFormat, latest_version, migrated
from opperf_ml.llm.deployment import Deployment
from opperf_ml.llm.options import DeploymentOptions
from opperf_ml.step.correction.apply import FIGURES
from opperf_ml.step.correction.kalman import Correction, Errors
from opperf_ml.step.correction.residuals import MOST_RESIDUALS, Pace, Residuals

FORMAT = "opperf-ml step correction"
_MOST_BYTES = 2**20
_MOST_LOG_PACE = 10
_FIGURES_IN_FORMAT_1 = 35
_UNSTATED_IN_FORMAT_1 = ("engine", "kv_dtype", "speculative_tokens")  # Such a file suits any.
# A correction carries over to a deployment that differs only in these.
_FREE_OPTIONS = ("draft", "capture_sizes", "graph_mode", "approximate", "pp_layers")


def _tell_kinds_apart(contents: Document) -> Document:
    """Format 1 to 2.

    Overheads go from units of 1,000 and 10 us to microseconds. Steps with a prompt gain an
    overhead, an attention gain and errors of their own.
    """
    old_state = _numbers(contents["state"])
    if len(old_state) != _FIGURES_IN_FORMAT_1:
        raise ValueError("a list has the wrong length")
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


# There is one for each change of the format, and what one does never changes.
MIGRATIONS: tuple[Migration, ...] = (_tell_kinds_apart,)


def write_correction(path: Path, correction: Correction, deployment: Deployment) -> None:
    covariance = correction.covariance
    contents = {
        "format": FORMAT,
        "version": latest_version(MIGRATIONS),
        "learned_for": _identity(deployment),
        "observations": correction.observations,
        "state": correction.state.tolist(),
        "covariance": None if covariance is None else _lower_triangle(covariance),
        "kinds": [_stored_errors(errors) for errors in correction.errors],
        "pace": correction.pace,
    }
    try:
        with replacing(path) as scratch:
            scratch.write_text(json.dumps(contents) + "\n", encoding="utf-8")
    except (OSError, ValueError) as error:
        raise WriteError(f"cannot save the step correction as {path}: {error}") from error


def read_correction(path: Path, deployment: Deployment) -> Correction:
    try:
        with path.open("rb") as file:
            contents = json.loads(file.read(_MOST_BYTES))
        if not isinstance(contents, dict) or contents.get("format") != FORMAT:
            raise BundleError(f"{path} is not a saved step correction")
        contents = migrated(contents, contents["version"], MIGRATIONS)
        _check_identity(path, contents["learned_for"], deployment)
        return _correction(contents)
    except NewerFormat as lacking:
        raise BundleError(
            f"{path} has {lacking}, from a newer version; upgrade opperf-ml to read it"
        ) from None
    except KeyError as error:
        raise BundleError(f"the step correction {path} is damaged: it has no {error}") from error
    except (OSError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise BundleError(f"cannot read the step correction {path}: {error}") from error


def _identity(deployment: Deployment) -> dict[str, Any]:
    """What a correction was learned for."""
    model = deployment.model
    options = {name: getattr(deployment.options, name) for name in _option_defaults()}
    return {
        "hardware": deployment.hardware.name,
        **options,
        "dp": deployment.replicas,  # Ranks that share no experts do not change a step.
        "dtype": deployment.precision.name,
        "kv_dtype": deployment.precision.cache,
        "engine": deployment.backend.engine,
        "layers": len(model.layers),
        "hidden": model.hidden,
        "heads": model.heads,
        "experts": model.experts.count if model.experts else 0,
    }


def _option_defaults() -> dict[str, Any]:
    options = fields(DeploymentOptions)
    return {option.name: option.default for option in options if option.name not in _FREE_OPTIONS}


def _check_identity(path: Path, stored: Document, deployment: Deployment) -> None:
    """A file that is older than an option was learned with that option's default."""
    identity = _identity(deployment)
    unstated = {name: identity[name] for name in _UNSTATED_IN_FORMAT_1}
    unstated["dp"] = max(stored["ep"] // max(stored["tp"], 1), 1)
    learned_for = _option_defaults() | unstated | stored
    for name, value in identity.items():
        if learned_for[name] != value:
            raise BundleError(
                f"{path} was learned with {name} {learned_for[name]!r:.40},"
                f" and this step model has {value!r}"
            )


def _correction(contents: Document) -> Correction:
    state = _numbers(contents["state"])
    pace_figures = _numbers(contents["pace"])
    errors = tuple(map(_errors, contents["kinds"]))
    if len(state) != FIGURES or len(pace_figures) != len(Pace._fields) or len(errors) != 2:
        raise ValueError("a list has the wrong length")
    pace = Pace(*pace_figures.tolist())
    triangle = contents["covariance"]
    covariance = None if triangle is None else _symmetric(triangle, FIGURES)
    has_sound_variances = covariance is None or (covariance.diagonal() > 0).all()
    if abs(pace.recent) > _MOST_LOG_PACE or pace.strength < 0 or not has_sound_variances:
        raise ValueError("its pace must be plausible, and its variances positive")
    return Correction(state, covariance, errors, pace, int(contents["observations"]))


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
    noise, outliers = _numbers([stored["noise"], stored["absurdities"]])
    if not (0 < noise <= 1 and (ratios > 0).all() and len(ratios) <= MOST_RESIDUALS):
        raise ValueError(f"its noise and its residuals, at most {MOST_RESIDUALS}, must be positive")
    return Errors(
        noise=float(noise),
        surprises=int(stored["run"]),
        outliers=float(outliers),
        residuals=Residuals(tuple(ratios.tolist()), int(stored["count"])),
    )


def _lower_triangle(matrix: np.ndarray) -> list[float]:
    return matrix[np.tril_indices(len(matrix))].tolist()


def _symmetric(triangle: Any, size: int) -> np.ndarray:
    rows, columns = np.tril_indices(size)
    if len(triangle) != len(rows):
        raise ValueError("a list has the wrong length")
    values = _numbers(triangle)
    matrix = np.empty((size, size))
    matrix[rows, columns] = values
    matrix[columns, rows] = values
    return matrix


def _numbers(given: Any) -> np.ndarray:
    numbers = np.array(given, dtype=np.float64)
    if numbers.ndim != 1 or not np.isfinite(numbers).all():
        raise ValueError("its lists must hold finite numbers")
    return numbers
