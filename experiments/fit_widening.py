"""Fit how much intervals widen beyond a model's own folds, and write opperf_ml/query/widening.json.

    python experiments/fit_widening.py

`opperf_ml.query.widening` says what causes and amounts are. The amounts minimise the pinball loss
of the 5% and 95% quantiles over the cases of `left_out`. An interval's *reach* is the logarithm of
the ratio between one of its ends and the prediction.
"""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import recipe
from left_out import Case, without_each_range, without_each_source
from scipy.optimize import minimize
from threadpoolctl import threadpool_limits

from opperf_ml.core.fields import DTYPE, Size
from opperf_ml.ops import FAMILIES
from opperf_ml.query import widening
from opperf_ml.query.answers import Answers
from opperf_ml.query.uncertainty import MOST_SCALE

CAUSES = [
    widening.GAP,
    widening.SETTING,
    widening.TEAM,
    widening.LOWER_FLOOR,
    widening.HIGHER_FLOOR,
    widening.KERNEL_FLOOR,
    widening.OTHER_DTYPE,
    widening.OTHER_KERNEL,
    widening.OTHER_CHIP,
    widening.CHIP_DISTANCE,
    widening.ANALYTICAL,
]
# Ascend's teams and defaults differ in their own ways from those of GPUs.
FITTED_APART_ON_ASCEND = [
    widening.TEAM,
    widening.LOWER_FLOOR,
    widening.HIGHER_FLOOR,
    widening.OTHER_DTYPE,
    widening.ANALYTICAL,
]
_TAIL = 0.05  # The share of rows that should fall beyond each end of an interval.
_REACH_PER_SCALE = np.log(10)  # Laplace's 95% quantile.
_PROBE_AMOUNT = 1e-3
_LEAST_EFFECT = 1e-6
_PRIOR_LOG_AMOUNT = np.log(0.01)
_PRIOR_WEIGHT = 0.002  # Enough to hold an amount that no case bears on.
_MOST_ROWS = 1500
_FULL_WEIGHT_ROWS = 200


class Evidence(NamedTuple):
    """One case, as what each amount would do to its intervals.

    An array of [2, rows] has the lower ends and then the upper ends.

    Attributes:
        log_errors: log(measured / predicted) for each row.
        unwidened: The squared reaches with no fitted amount, [2, rows].
        effects: What a unit of each amount adds to the square of the scale, [2, rows].
    """

    log_errors: np.ndarray
    unwidened: np.ndarray
    effects: dict[str, np.ndarray]


def evidence(case: Case) -> Evidence:
    """Probe a case's models with a little of each amount in turn."""
    rows = case.rows[~_is_artefact(case)]
    rows = rows[np.random.default_rng(0).permutation(len(rows))[:_MOST_ROWS]]
    plain = case.widened_by(widening.ASSUMED).answers(rows.codes)
    unwidened = _squared_reaches(plain)
    effects = {}
    for name in _amount_names(case):
        probed = case.widened_by(widening.ASSUMED | {name: _PROBE_AMOUNT}).answers(rows.codes)
        added = (_squared_reaches(probed) - unwidened).clip(0)
        effect = added / _PROBE_AMOUNT / _REACH_PER_SCALE**2
        if effect.max() > _LEAST_EFFECT:
            effects[name] = effect
    return Evidence(np.log(rows.latency_us / plain.predicted_us), unwidened, effects)


def _squared_reaches(answers: Answers) -> np.ndarray:
    ends_us = np.array([answers.low_us, answers.high_us])
    return np.square(np.log(ends_us / answers.predicted_us))


def _amount_names(case: Case) -> list[str]:
    """List the keys of widening.json that may bear on a case."""
    names = []
    for cause in CAUSES:
        if case.name.startswith("ascend") and cause in FITTED_APART_ON_ASCEND:
            names.append(f"ascend.{cause}")
        else:
            names.append(cause)
    family = case.family
    sizes = [field.name for field in family.fields if isinstance(field, Size)]
    return names + [f"{family.name}.{name}" for name in (*sizes, *family.ranged)]


def _is_artefact(case: Case) -> np.ndarray:
    """Mark the rows that time something else.

    They are still scored, but no width could hold them and be of use.
    """
    columns = dict(zip(case.family.names, case.rows.codes.T, strict=True))
    if case.name.startswith("ascend-910b2 linear_attention.xiaowan"):
        return columns["q_len"] > 1  # Prompts hold 2 ms of host time.
    if case.name == "h100-sxm moe.fp8":
        # Per-tensor fp8 fell back on a kernel that is five times slower.
        return columns["dtype"] == DTYPE.encode("fp8")
    return np.zeros(len(case.rows), bool)


class _PinballLoss:
    """The loss over all cases, and its gradient, as a function of the amounts' logarithms."""

    def __init__(self, cases: Sequence[Evidence], names: Sequence[str]) -> None:
        effects = np.concatenate([_effects_of(case, names) for case in cases], axis=2)
        self._effects = effects.reshape(len(names), -1)  # [amounts, 2 * rows]
        self._unwidened = np.hstack([case.unwidened for case in cases])
        self._weights = np.concatenate([_row_weights(case) for case in cases])
        log_errors = np.concatenate([case.log_errors for case in cases])
        self._needed_reach = np.array([-log_errors, log_errors])

    def __call__(self, log_amounts: np.ndarray) -> tuple[float, np.ndarray]:
        amounts = np.exp(log_amounts)
        doubt = (amounts @ self._effects).reshape(2, -1)
        capped_doubt = np.minimum(doubt, MOST_SCALE**2)
        reach = np.sqrt(self._unwidened + _REACH_PER_SCALE**2 * capped_doubt + 1e-12)
        slopes = np.where(self._needed_reach > reach, _TAIL - 1, _TAIL)
        from_prior = log_amounts - _PRIOR_LOG_AMOUNT

        pinball = self._weights @ (slopes * (reach - self._needed_reach)).sum(axis=0)
        loss = pinball + _PRIOR_WEIGHT / 2 * np.square(from_prior).sum()

        by_doubt = self._weights * slopes / (2 * reach) * _REACH_PER_SCALE**2
        by_doubt[doubt >= MOST_SCALE**2] = 0
        gradient = amounts * (self._effects @ by_doubt.ravel()) + _PRIOR_WEIGHT * from_prior
        return loss, gradient


def _effects_of(case: Evidence, names: Sequence[str]) -> np.ndarray:
    no_effect = np.zeros_like(case.unwidened)
    return np.array([case.effects.get(name, no_effect) for name in names])


def _row_weights(case: Evidence) -> np.ndarray:
    """A large case counts for more, but not in proportion: its rows share one team's ways."""
    row_count = len(case.log_errors)
    case_weight = min(row_count / _FULL_WEIGHT_ROWS, 1) ** 0.5
    return np.full(row_count, case_weight / row_count)


@threadpool_limits.wrap(limits=1)
def fit(cases: Sequence[Evidence]) -> dict[str, float]:
    """Fit the amounts, to three significant digits."""
    names = sorted(set(CAUSES).union(*(case.effects for case in cases)))
    start = np.full(len(names), _PRIOR_LOG_AMOUNT)
    solution = minimize(_PinballLoss(cases, names), start, jac=True, method="L-BFGS-B")
    amounts = dict(zip(names, np.exp(solution.x), strict=True))
    # A size that no case moved may well be one of the worse ones, so it gets the upper quartile.
    of_sizes = [amount for name, amount in amounts.items() if name.partition(".")[0] in FAMILIES]
    amounts[widening.OUTSIDE] = np.quantile(of_sizes, 0.75)
    return {name: float(f"{amount:.3g}") for name, amount in sorted(amounts.items())}


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        whole = recipe.build_all(Path(scratch) / "whole")
        cases = [*without_each_source(whole, Path(scratch)), *without_each_range()]
    amounts = fit([evidence(case) for case in cases])
    widening.FITTED.write_text(json.dumps(amounts, indent=2) + "\n")
    print(widening.FITTED.read_text())


if __name__ == "__main__":
    main()
