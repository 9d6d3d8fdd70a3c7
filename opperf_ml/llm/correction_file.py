"""A correction as a JSON file."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from opperf_ml.core.errors import BundleError, WriteError
from opperf_ml.core.files import replacing
from opperf_ml.core.migrations import Migration, NewerFormat, latest_version, migrated
from opperf_ml.llm.correction import RESIDUALS_KEPT, STATES, Correction
from opperf_ml.llm.deployment import Deployment

FORMAT = "opperf-ml step correction"
MIGRATIONS: tuple[Migration, ...] = ()  # One for each change of the format. A released one is never edited.
_MOST_BYTES = 2**20
_TRIANGLE = np.tril_indices(STATES)


def write_correction(path: Path, correction: Correction, deployment: Deployment) -> None:
    contents = {
        "format": FORMAT,
        "version": latest_version(MIGRATIONS),
        "learned_for": _identity(deployment),
        "observations": correction.observations,
        "noise": correction.noise,
        "run": correction.run,
        "state": correction.state.tolist(),
        "covariance": correction.covariance[_TRIANGLE].tolist(),
        "residuals": correction.residuals.tolist(),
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
        for name, value in _identity(deployment).items():
            if (learned := contents["learned_for"][name]) != value:
                raise BundleError(f"{path} was learned with {name} {learned!r:.40}, and this step model has {value!r}")
        return _correction(contents)
    except NewerFormat as lacking:
        raise BundleError(f"{path} has {lacking}, from a newer version; upgrade opperf-ml to read it") from None
    except KeyError as error:
        raise BundleError(f"the step correction {path} is damaged: it has no {error}") from error
    except (OSError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise BundleError(f"cannot read the step correction {path}: {error}") from error


def _identity(deployment: Deployment) -> dict[str, Any]:
    model = deployment.model
    return {
        "hardware": deployment.hardware.name,
        "tp": deployment.tp,
        "ep": deployment.ep,
        "dtype": deployment.dtype,
        "layers": model.layers,
        "hidden": model.hidden,
        "heads": model.heads,
        "experts": model.experts.count if model.experts else 0,
    }


def _correction(contents: dict[str, Any]) -> Correction:
    state, triangle, residuals = (_numbers(contents, name) for name in ("state", "covariance", "residuals"))
    noise = float(contents["noise"])
    if len(state) != STATES or len(triangle) != len(_TRIANGLE[0]) or len(residuals) > RESIDUALS_KEPT:
        raise ValueError("a list has the wrong length")
    covariance = np.empty((STATES, STATES))
    covariance[_TRIANGLE] = covariance.T[_TRIANGLE] = triangle
    if not (0 < noise <= 1 and (residuals > 0).all() and np.linalg.eigvalsh(covariance)[0] > 0):
        raise ValueError("its noise, residuals and covariance must be positive")
    return Correction(state, covariance, noise, int(contents["run"]), residuals, int(contents["observations"]))


def _numbers(contents: dict[str, Any], name: str) -> np.ndarray:
    numbers = np.array(contents[name], dtype=np.float64)
    if numbers.ndim != 1 or not np.isfinite(numbers).all():
        raise ValueError(f"{name} must be a list of finite numbers")
    return numbers
