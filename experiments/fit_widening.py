"""Fit how much intervals widen beyond a model's own folds, and write opperf_ml/query/widening.json.

    python experiments/fit_widening.py

The amounts minimise the pinball loss of the 5% and 95% quantiles over the cases of `left_out`.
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
from opperf_ml.query import entry_points as calls
from opperf_ml.query import widening
from opperf_ml.query.uncertainty import MOST_SCALE

CAUSES = [
    *(widening.GAP, widening.SETTING, widening.TEAM, *widening.FLOORS),
    *(
        widening.OTHER_DTYPE,
        widening.OTHER_KERNEL,
        widening.OTHER_CHIP,
        widening.CHIP_DISTANCE,
        widening.ANALYTICAL,
    ),
]
# Ascend's teams and defaults differ in their own ways from those of GPUs.
BY_VENDOR = [widening.TEAM, *widening.FLOORS[:2], widening.OTHER_DTYPE, widening.ANALYTICAL]
_REACH = np.log(10)  # Laplace's 95% quantile, in scales.
_PROBE = 1e-3
_PRIOR = np.log(0.01)
_PRIOR_WEIGHT = 0.002  # Enough to hold an amount that no case bears on.
_MOST_ROWS = 1500


class Evidence(NamedTuple):
    """One case, as what each amount would do to it."""

    errors: np.ndarray  # log(measured / predicted)
    unwidened: np.ndarray  # [2, rows]: the squared log reach of the interval, down and up.
    effects: dict[
        str, np.ndarray
    ]  # [2, rows]: what a unit of each amount adds to the square of the scale.


def evidence(case: Case) -> Evidence:
    family, rows = FAMILIES[case.op], case.rows[~_is_artefact(case)]
    rows = rows[np.random.default_rng(0).permutation(len(rows))[:_MOST_ROWS]]

    def answers(amounts: dict[str, float]) -> tuple[np.ndarray, np.ndarray]:
        found = case.serve({**widening.ASSUMED, **amounts}).estimate_codes(rows.codes)
        return found[:, calls.TIME], np.square(
            np.log(found[:, [calls.LOW, calls.HIGH]].T / found[:, calls.TIME])
        )

    predicted_us, unwidened = answers({})
    sizes = [each.name for each in family.fields if isinstance(each, Size)]
    on_ascend = case.name.startswith("ascend")
    names = [f"ascend.{name}" if on_ascend and name in BY_VENDOR else name for name in CAUSES]
    names += [f"{case.op}.{name}" for name in (*sizes, *family.ranged)]
    effects = {
        name: (answers({name: _PROBE})[1] - unwidened).clip(0) / _PROBE / _REACH**2
        for name in names
    }
    return Evidence(
        np.log(rows.latency_us / predicted_us),
        unwidened,
        {n: e for n, e in effects.items() if e.max() > 1e-6},
    )


def _is_artefact(case: Case) -> np.ndarray:
    """Rows that time something else. They are still scored, but no width could hold them and be of use."""
    family, codes = FAMILIES[case.op], case.rows.codes
    if case.name.startswith(
        "ascend-910b2 linear_attention.xiaowan"
    ):  # Prompts hold 2 ms of host time.
        return codes[:, family.names.index("q_len")] > 1
    if (
        case.name == "h100-sxm moe.fp8"
    ):  # Per-tensor fp8 fell back on a kernel that is five times slower.
        return codes[:, family.names.index("dtype")] == DTYPE.encode("fp8")
    return np.zeros(len(codes), bool)


@threadpool_limits.wrap(limits=1)
def fit(cases: Sequence[Evidence]) -> dict[str, float]:
    """A large case counts for more, but not in proportion: its rows share one team's ways."""
    names = sorted({*CAUSES, *(name for case in cases for name in case.effects)})
    by_case = [[case.effects.get(name, 0 * case.unwidened) for name in names] for case in cases]
    effects = np.concatenate(by_case, axis=2).reshape(len(names), -1)
    errors, unwidened = (
        np.concatenate([case.errors for case in cases]),
        np.hstack([case.unwidened for case in cases]),
    )
    weights = np.concatenate(
        [
            np.full(len(each.errors), min(len(each.errors) / 200, 1) ** 0.5 / len(each.errors))
            for each in cases
        ]
    )
    excess = np.array([-errors, errors])

    def loss(logs: np.ndarray) -> tuple[float, np.ndarray]:
        added = (np.exp(logs) @ effects).reshape(2, -1)
        reach = np.sqrt(unwidened + _REACH**2 * np.minimum(added, MOST_SCALE**2) + 1e-12)
        slopes = 0.05 - (excess > reach)
        value = (
            weights @ (slopes * (reach - excess)).sum(axis=0)
            + _PRIOR_WEIGHT / 2 * np.square(logs - _PRIOR).sum()
        )
        by_added = weights * slopes / (2 * reach) * _REACH**2 * (added < MOST_SCALE**2)
        return value, np.exp(logs) * (effects @ by_added.ravel()) + _PRIOR_WEIGHT * (logs - _PRIOR)

    found = dict(
        zip(
            names,
            np.exp(minimize(loss, np.full(len(names), _PRIOR), jac=True, method="L-BFGS-B").x),
            strict=True,
        )
    )
    # A size that no case moved may well be one of the worse ones.
    sizes = [value for name, value in found.items() if name.partition(".")[0] in FAMILIES]
    found[widening.OUTSIDE] = np.quantile(sizes, 0.75)
    return {name: float(f"{value:.3g}") for name, value in sorted(found.items())}


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        whole = recipe.build_all(Path(scratch) / "whole")
        cases = [*without_each_source(whole, Path(scratch)), *without_each_range()]
    widening.FITTED.write_text(json.dumps(fit([evidence(case) for case in cases]), indent=2) + "\n")
    print(widening.FITTED.read_text())


if __name__ == "__main__":
    main()
