"""Sample, train and predict on real tables: four of the operator cases in the accuracy figures.

A random 30% of each table is the test, and neither the sampler nor the training sees it. The work
terms and the default settings were developed with these tables in view.
"""

import math
from typing import NamedTuple

import pandas as pd
import pytest

from opperf_ml import Predictor, workflows
from tests.accuracy import limits

HARDWARE = "ascend-910b2"
TEST_SHARE = 0.3
SEED = 0


class Case(NamedTuple):
    op: str
    rows: str | None  # A query on the op's table.
    budget: int | None  # Without one, training takes the whole pool.
    mape_pct: float
    coverage_pct: int
    width_pct: int
    trials: int | None = None


CASES = {
    "gemm-bf16-100": Case(
        "gemm", "dtype == 'bf16'", budget=100, mape_pct=9.7, coverage_pct=87, width_pct=40
    ),
    "prefill-100": Case(
        "attention", "q_len > 1", budget=100, mape_pct=3.6, coverage_pct=92, width_pct=14
    ),
    # Tuning leans on the trend if the trees break, and the reverse. One trial lets either show.
    "decode-all": Case(
        "attention",
        "q_len == 1",
        budget=None,
        mape_pct=4.4,
        coverage_pct=91,
        width_pct=19,
        trials=1,
    ),
    "moe-all": Case("moe", None, budget=None, mape_pct=9.5, coverage_pct=88, width_pct=24),
}


def pool_and_test(table):
    shuffled = table.sample(frac=1, random_state=SEED)
    test_rows = math.ceil(TEST_SHARE * len(shuffled))
    return shuffled.iloc[test_rows:], shuffled.iloc[:test_rows]


def sampled_rows(case, pool, home):
    """The pool's own rows, so that the sampler decides the shapes and nothing else."""
    sampled = workflows.sample(
        case.op, hardware=HARDWARE, replay=pool, budget=case.budget, seed=SEED, home=home
    )
    fields = pool.columns.drop("latency_us")
    rows = pool.merge(pd.DataFrame(sampled.table)[fields].drop_duplicates())
    assert len(rows) <= case.budget
    return rows


@pytest.mark.usefixtures("untracked")
@pytest.mark.parametrize("name", CASES)
def test_a_trained_model_predicts_rows_that_it_never_saw(name, shared, home, tmp_path):
    case = CASES[name]
    table = pd.read_csv(shared / "data/tables" / HARDWARE / f"{case.op}.csv")
    pool, test = pool_and_test(table.query(case.rows) if case.rows else table)
    training_rows = sampled_rows(case, pool, tmp_path / "sampling") if case.budget else pool

    workflows.train(
        case.op, hardware=HARDWARE, data=training_rows, seed=SEED, trials=case.trials, home=home
    )
    predictor = Predictor(HARDWARE, home=home)
    answers = predictor.estimate_many(case.op, test.drop(columns="latency_us"))

    error_pct = limits.mape_pct(answers.predicted_us, test.latency_us)
    covered_pct = limits.coverage_pct(answers.low_us, answers.high_us, test.latency_us)
    limits.assert_error_holds(error_pct, case.mape_pct)
    limits.assert_coverage_holds(covered_pct, case.coverage_pct)
    limits.assert_width_holds(answers.low_us, answers.high_us, answers.predicted_us, case.width_pct)
