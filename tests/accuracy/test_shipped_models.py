"""The shipped models, on real rows.

Each was trained on every row of its own tables, so no row of those is held out from it. Three
checks stand in for that: rows from other chips, the error that the build recorded on a held-out
fifth, and the fit to the training rows.
"""

from functools import cache

import numpy as np
import pandas as pd
import pytest

from opperf_ml import Predictor, workflows
from tests.accuracy import limits

A2 = "ascend-910b2"
A3 = "ascend-910-9392"
PR = "ascend-950pr-9579"
H100 = "h100-sxm"

# No shipped model was fitted on these GEMM tables. The widening of the intervals was, so their
# coverage is no independent test. The figures are the error, the coverage and the width.
OTHER_CHIPS = {
    "h200-sxm": (4.8, 100, 110),
    "a100-sxm": (19.3, 99, 124),
    "mi355x": (57.6, 100, 256),
}

# `make models` trains each model without a fifth of its rows, and keeps the error on that fifth in
# the bundle. These are the means over a model's regimes, weighted by their rows. The 950PR's
# fifths are of one or two rows, too few to guard.
HELD_OUT_MAPE_PCT = {
    (A2, "attention"): 2.6,
    (A2, "collective"): 8.6,
    (A2, "gemm"): 4.2,
    (A2, "linear_attention"): 2.5,
    (A2, "mla"): 5.3,
    (A2, "moe"): 12.2,
    (A3, "collective"): 8.4,
    (A3, "elementwise"): 5.2,
    (A3, "gemm"): 8.2,
    (A3, "grouped_gemm"): 4.2,
    (H100, "attention"): 1.8,
    (H100, "collective"): 5.2,
    (H100, "elementwise"): 1.9,
    (H100, "gemm"): 3.6,
    (H100, "indexer"): 3.9,
    (H100, "linear_attention"): 0.4,
    (H100, "mla"): 2.0,
    (H100, "moe"): 3.5,
    (H100, "sparse_attention"): 1.3,
}

# The models saw these rows, so the errors are no measure of accuracy. They rise if a bundle is
# damaged, or if the query no longer computes what was fitted.
TRAINING_MAPE_PCT = {
    f"tables/{A2}/gemm.csv": 1.6,
    f"tables/{A2}/attention.csv": 1.4,
    f"tables/{A2}/moe.csv": 3.0,
    f"sources/{A2}/mla.xiaowan.csv": 1.5,
    f"sources/{A2}/linear_attention.xiaowan-decode.csv": 0.4,
    f"sources/{A2}/linear_attention.xiaowan-prefill.csv": 0.4,
    f"sources/{A2}/collective.hccl-test.csv": 2.9,
    f"sources/{A3}/gemm.glm5-profile.csv": 1.9,
    f"sources/{A3}/grouped_gemm.glm5-profile.csv": 1.9,
    f"sources/{A3}/elementwise.glm5-profile.csv": 3.0,
    f"sources/{A3}/collective.msmodeling.csv": 2.0,
    f"sources/{PR}/gemm.cann-bench.csv": 1.5,
    f"sources/{PR}/grouped_gemm.cann-bench.csv": 7.4,
    f"sources/{PR}/attention.cann-bench.csv": 5.4,
    f"sources/{PR}/mla.cann-bench.csv": 2.2,
    f"sources/{PR}/elementwise.cann-bench.csv": 0.8,
    f"tables/{H100}/gemm.csv": 3.1,
    f"tables/{H100}/attention.csv": 1.4,
    f"tables/{H100}/moe.csv": 1.9,
    f"tables/{H100}/mla.csv": 1.4,
    f"tables/{H100}/indexer.csv": 1.8,
    f"tables/{H100}/sparse_attention.csv": 0.9,
    f"tables/{H100}/elementwise.csv": 1.1,
    f"tables/{H100}/collective.csv": 1.6,
    f"sources/{H100}/linear_attention.aiconfigurator.csv": 0.3,
}


@cache
def shipped(hardware, timing):
    """Every test's home is empty, so only the shipped models can answer."""
    return Predictor(hardware, timing=timing)


@cache
def shipped_regimes():
    return workflows.status().models


def answers_to(table, hardware, op, timing="measured"):
    return shipped(hardware, timing).estimate_many(op, table.drop(columns="latency_us"))


def assert_figures_hold(answers, measured_us, mape_pct, coverage_pct, width_pct):
    covered_pct = limits.coverage_pct(answers.low_us, answers.high_us, measured_us)
    limits.assert_error_holds(limits.mape_pct(answers.predicted_us, measured_us), mape_pct)
    limits.assert_coverage_holds(covered_pct, coverage_pct)
    limits.assert_width_holds(answers.low_us, answers.high_us, answers.predicted_us, width_pct)


@pytest.mark.parametrize("hardware", OTHER_CHIPS)
def test_the_gemms_of_a_gpu_that_no_model_saw(hardware, shared):
    table = pd.read_csv(shared / "data/tables" / hardware / "gemm.csv")
    answers = answers_to(table, hardware, "gemm")
    assert_figures_hold(answers, table.latency_us, *OTHER_CHIPS[hardware])


@pytest.mark.parametrize(
    ("op", "mape_pct", "coverage_pct", "width_pct"),
    [("gemm", 6.4, 100, 146), ("elementwise", 54.7, 75, 181)],
)
def test_an_ascend_profile_that_no_model_saw(
    op, mape_pct, coverage_pct, width_pct, shared, tmp_path
):
    """A training step on a chip like the 910B4: 11 GEMM shapes and 8 elementwise ones."""
    hardware = "ascend-910b4"
    store = tmp_path / "imported"
    workflows.import_files(shared / "data/raw/profiler/llm-train", hardware=hardware, home=store)
    table = pd.DataFrame(workflows.export(op, hardware=hardware, home=store).table)
    answers = answers_to(table, hardware, op, timing="serving")
    assert_figures_hold(answers, table.latency_us, mape_pct, coverage_pct, width_pct)


@pytest.mark.parametrize(("hardware", "op"), HELD_OUT_MAPE_PCT)
def test_the_build_recorded_no_worse_a_held_out_error(hardware, op):
    regimes = [
        regime
        for regime in shipped_regimes()
        if (regime["hardware"], regime["op"], regime["basis"]) == (hardware, op, "held-out")
    ]
    assert regimes
    errors_pct = [regime["mape_pct"] for regime in regimes]
    error_pct = np.average(errors_pct, weights=[regime["rows"] for regime in regimes])
    limits.assert_error_holds(error_pct, HELD_OUT_MAPE_PCT[hardware, op])


@pytest.mark.parametrize("name", TRAINING_MAPE_PCT)
def test_a_model_still_fits_the_rows_that_it_was_trained_on(name, shared):
    path = shared / "data" / name
    table = pd.read_csv(path)
    op = path.name.partition(".")[0]
    timing = "serving" if path.stem.endswith("profile") else "measured"
    answers = answers_to(table, path.parent.name, op, timing)
    error_pct = limits.mape_pct(answers.predicted_us, table.latency_us)
    limits.assert_error_holds(error_pct, TRAINING_MAPE_PCT[name])
