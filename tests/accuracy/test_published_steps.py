"""Published steps and serving runs, from the shipped models alone. A refused row fails its test.

The engines' host costs and the steps' interval were fitted to these rows, so this guards the
published figures, and says little about a model that is new.
"""

from functools import cache

import pandas as pd
import pytest

from opperf_ml import StepModel, simulate
from tests.accuracy import limits

# Nothing here is sampled or trained, so no seed can move a figure, and the margin can be narrower.
ERROR_MARGIN = 0.1
# One of the 12 Ascend steps is 8 points of coverage.
COVERAGE_MARGIN_PCT = 10
# A mean error hardly notices an engine's host costs, which are a few percent of most steps. The
# mean signed error of the engine's rows does.
BIAS_MARGIN_PCT = 1.5
STEP_BIASES_PCT = {"ascend": {"vllm": 2.3}, "gpu": {"sglang": -0.6, "vllm": -6.8}}
TPOT_BIASES_PCT = {"ascend": {}, "gpu": {"sglang": 1.7, "trtllm": 1.0, "vllm": -11.8}}
CLOSED_LOOP_ROUNDS = 4  # The requests for each one in flight, which the sources do not give.
OPTION_TYPES = {
    "tp": int,
    "ep": int,
    "speculative_tokens": int,
    "dtype": str,
    "kv_dtype": str,
    "draft": str,
    "engine": str,
}


def published_rows(shared, table, vendor):
    rows = pd.read_csv(shared / "data/steps" / f"{table}.csv")
    on_ascend = rows.hardware.str.startswith("ascend")
    return rows[on_ascend if vendor == "ascend" else ~on_ascend]


@cache
def loaded(config, hardware, **options):
    return StepModel(config, hardware, **options)


def step_model_of(row, shared):
    """A blank cell leaves the option at its default."""
    options = {
        name: as_type(row[name])
        for name, as_type in OPTION_TYPES.items()
        if pd.notna(row.get(name))
    }
    return loaded(
        shared / "data/steps/configs" / f"{row['model']}.json", row["hardware"], **options
    )


def predicted_step(row, shared):
    step = step_model_of(row, shared)
    batch = [(row["new_tokens"], row["cached_tokens"])] * row["requests"]
    return {
        "predicted_us": step.predict(batch),
        "low_us": step.predict(batch, quantile=0.05),
        "high_us": step.predict(batch, quantile=0.95),
    }


def simulated_tpot_ms(row, shared):
    rounds = CLOSED_LOOP_ROUNDS if row["mode"] == "closed" else 1
    run = simulate(
        step_model_of(row, shared),
        concurrency=row["concurrency"],
        requests=rounds * row["concurrency"],
        input_tokens=row["input_tokens"],
        output_tokens=row["output_tokens"],
        accept_length=row["accept_length"] if pd.notna(row["accept_length"]) else 1.0,
        decode_only=row["mode"] == "decode",
    )
    return run.mean_tpot_us / 1000


def assert_biases_hold(rows, predicted, measured, recorded_pct):
    errors_pct = 100 * (list(predicted) / measured - 1)
    biases_pct = errors_pct.groupby(rows.engine).mean().to_dict()
    assert biases_pct == pytest.approx(recorded_pct, abs=BIAS_MARGIN_PCT)


@pytest.mark.parametrize(
    ("vendor", "mape_pct", "coverage_pct", "width_pct"),
    [("ascend", 4.6, 100, 38), ("gpu", 6.9, 93, 35)],
)
def test_single_steps(vendor, mape_pct, coverage_pct, width_pct, shared):
    rows = published_rows(shared, "steps", vendor)
    answers = pd.DataFrame([predicted_step(row, shared) for row in rows.to_dict("records")])
    error_pct = limits.mape_pct(answers.predicted_us, rows.latency_us)
    covered_pct = limits.coverage_pct(answers.low_us, answers.high_us, rows.latency_us)
    limits.assert_error_holds(error_pct, mape_pct, ERROR_MARGIN)
    assert_biases_hold(rows, answers.predicted_us, rows.latency_us, STEP_BIASES_PCT[vendor])
    limits.assert_coverage_holds(covered_pct, coverage_pct, COVERAGE_MARGIN_PCT)
    limits.assert_width_holds(answers.low_us, answers.high_us, answers.predicted_us, width_pct)


@pytest.mark.parametrize(("vendor", "mape_pct"), [("ascend", 7.2), ("gpu", 7.1)])
def test_the_tpot_of_serving_runs(vendor, mape_pct, shared):
    """The runs' settings are unknown, which leaves their TTFT meaningless here."""
    rows = published_rows(shared, "serving", vendor)
    tpots_ms = [simulated_tpot_ms(row, shared) for row in rows.to_dict("records")]
    limits.assert_error_holds(limits.mape_pct(tpots_ms, rows.tpot_ms), mape_pct, ERROR_MARGIN)
    assert_biases_hold(rows, tpots_ms, rows.tpot_ms, TPOT_BIASES_PCT[vendor])
