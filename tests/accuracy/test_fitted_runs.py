"""Two published deployments, each fitted to two of its runs and scored on the others.

The shipped prior has seen them, so this guards the fit, and is no measure of it.
"""

import pandas as pd
import pytest
from fit_run_prior import Deployment, scores_of
from published_runs import read_runs

from opperf_ml.workflows import fit_runs
from tests.accuracy import limits

COVERAGE_MARGIN_PCT = 17  # One run is up to 17 points.


def result_of(run):
    ttft_ms = run.ttft_us and run.ttft_us / 1000
    return {**run.settings, "mean_tpot_ms": run.tpot_us / 1000, "mean_ttft_ms": ttft_ms}


@pytest.mark.parametrize(
    ("server", "errors_pct", "coverage_pct"),
    [
        (("Llama-3.1-70B", "h200-sxm", "vllm", 4), {"ttft": 5.9, "tpot": 5.2}, 75),
        (("Qwen3-30B-A3B", "ascend-910b3", None, 8), {"tpot": 13.1}, 100),
    ],
)
def test_other_loads_after_a_fit(server, errors_pct, coverage_pct, shared):
    rows = [
        row
        for row in read_runs(shared / "data")
        if row["kind"] == "closed"
        and (row["model"], row["hardware"], row.get("engine"), row["tp"]) == server
    ]
    deployment = Deployment(rows)
    fitted = fit_runs(deployment.step, [result_of(deployment.runs[at]) for at in deployment.seen])
    scores = pd.DataFrame(scores_of(deployment, "", "The fit", fitted))
    for metric, recorded_pct in errors_pct.items():
        limits.assert_error_holds(scores[metric].mean(), recorded_pct)
    limits.assert_coverage_holds(scores.tpot_cover.mean(), coverage_pct, COVERAGE_MARGIN_PCT)
