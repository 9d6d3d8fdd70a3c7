"""A correction as a JSON file."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from opperf_ml.core.errors import BundleError, WriteError
from opperf_ml.core.files import replacing
from opperf_ml.core.migrations import Migration, NewerFormat, latest_version, migrated
from opperf_ml.llm.deployment import Deployment
from opperf_ml.step.correction.kalman import STATES, Correction, Kind
from opperf_ml.step.correction.residuals import KEPT, Pace, Residuals

FORMAT = "opperf-ml step correction"
_MOST_BYTES = 2**20
_ADDED_IN_2 = ("engine", "kv_dtype", "speculative_tokens")  # An older file suits any.
_TRIANGLE = np.tril_indices(STATES)


def _tell_kinds_apart(contents: dict[str, Any]) -> dict[str, Any]:
    """1 to 2. Overheads go from units of 1,000 and 10 us to microseconds, and steps with a prompt gain an overhead,
    an attention gain and errors of their own."""
    old, count = _numbers(contents["state"]), 35
    if len(old) != count:
        raise ValueError("a list has the wrong length")
    mapping, covariance = (
        np.eye(count)[[0, 1, 0, 2, *range(2, count)]],
        _symmetric(contents["covariance"], count),
    )
    mapping[:3] *= [[1000], [10], [0]]
    covariance = mapping @ covariance @ mapping.T + np.diag(
        [0, 0, 100**2, 0, 0.01**2, *[0] * (count - 3)]
    )
    kind = {name: contents[name] for name in ("noise", "run", "residuals")}
    kind |= {"absurdities": 0.0, "count": contents["observations"]}
    grown = {
        "state": (mapping @ old).tolist(),
        "covariance": covariance[np.tril_indices(count + 2)].tolist(),
    }
    return {**contents, **grown, "kinds": [kind, kind], "pace": [0.0, 0.0, 0.0]}


MIGRATIONS: tuple[Migration, ...] = (
    _tell_kinds_apart,
)  # One for each change of the format. None is ever edited.


def write_correction(path: Path, correction: Correction, deployment: Deployment) -> None:
    contents = {
        "format": FORMAT,
        "version": latest_version(MIGRATIONS),
        "learned_for": _identity(deployment),
        "observations": correction.observations,
        "state": correction.state.tolist(),
        "covariance": None
        if correction.covariance is None
        else correction.covariance[_TRIANGLE].tolist(),
        "kinds": [
            {**each._asdict(), "residuals": each.residuals.ratios, "count": each.residuals.count}
            for each in correction.kinds
        ],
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
        identity = _identity(deployment)
        learned_for = {name: identity[name] for name in _ADDED_IN_2} | contents["learned_for"]
        for name, value in identity.items():
            if (learned := learned_for[name]) != value:
                raise BundleError(
                    f"{path} was learned with {name} {learned!r:.40}, and this step model has {value!r}"
                )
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
    model = deployment.model
    return {
        "hardware": deployment.hardware.name,
        "tp": deployment.tp,
        "ep": deployment.ep,
        "dtype": deployment.precision.name,
        "engine": deployment.engine.name,
        "kv_dtype": deployment.precision.cache,
        "speculative_tokens": deployment.speculative_tokens,
        "layers": model.layers,
        "hidden": model.hidden,
        "heads": model.heads,
        "experts": model.experts.count if model.experts else 0,
    }


def _correction(contents: dict[str, Any]) -> Correction:
    state, pace, kinds = (
        _numbers(contents["state"]),
        _numbers(contents["pace"]),
        tuple(map(_kind, contents["kinds"])),
    )
    if (len(state), len(pace), len(kinds)) != (STATES, len(Pace._fields), 2):
        raise ValueError("a list has the wrong length")
    covariance = (
        None if contents["covariance"] is None else _symmetric(contents["covariance"], STATES)
    )
    if (
        abs(pace[0]) > 10
        or pace[2] < 0
        or (covariance is not None and not (covariance.diagonal() > 0).all())
    ):
        raise ValueError("its pace must be plausible, and its variances positive")
    return Correction(state, covariance, kinds, Pace(*pace.tolist()), int(contents["observations"]))


def _kind(contents: dict[str, Any]) -> Kind:
    ratios = _numbers(contents["residuals"])
    noise, absurdities = _numbers([contents["noise"], contents["absurdities"]])
    if not (0 < noise <= 1 and (ratios > 0).all() and len(ratios) <= KEPT):
        raise ValueError(f"its noise and its residuals, at most {KEPT}, must be positive")
    residuals = Residuals(tuple(ratios.tolist()), int(contents["count"]))
    return Kind(float(noise), int(contents["run"]), float(absurdities), residuals)


def _symmetric(triangle: Any, size: int) -> np.ndarray:
    matrix, lower = np.empty((size, size)), np.tril_indices(size)
    if len(triangle) != len(lower[0]):
        raise ValueError("a list has the wrong length")
    matrix[lower] = matrix.T[lower] = _numbers(triangle)
    return matrix


def _numbers(given: Any) -> np.ndarray:
    numbers = np.array(given, dtype=np.float64)
    if numbers.ndim != 1 or not np.isfinite(numbers).all():
        raise ValueError("its lists must hold finite numbers")
    return numbers
