"""Published runs whose settings are known, from the shipped models alone.

Two runs of each model, engine and kind of load stand for the rest. The host costs, the delays and
the intervals were fitted to these rows, so this guards the published figures, and is no measure.
"""

from collections import defaultdict

import pandas as pd
import pytest
from published_runs import arguments_of, read_runs

from opperf_ml import simulate
from tests.accuracy import limits

MOST_REQUESTS = 3000
COVERAGE_MARGIN_PCT = 15  # A group has few runs.


def chosen_runs(shared, kind, vendor):
    """Of each model and engine, the shortest run and the one of middle length."""
    groups = defaultdict(list)
    for row in read_runs(shared / "data"):
        is_on_ascend = row["hardware"].startswith("ascend")
        is_quick = row["requests"] <= MOST_REQUESTS
        if row["kind"] == kind and is_on_ascend == (vendor == "ascend") and is_quick:
            groups[row["model"], row.get("engine")].append(row)
    for rows in groups.values():
        rows.sort(key=lambda row: row["requests"])
        yield from (rows[place] for place in sorted({0, len(rows) // 2}))


def latencies_of(row):
    run = simulate(**arguments_of(row))
    for metric in ("ttft", "tpot") if row["ttft_reliable"] else ("tpot",):
        figure = f"mean_{metric}_us"
        yield {
            "metric": metric,
            "measured_us": 1000 * row[f"{metric}_ms"],
            "predicted_us": getattr(run, figure),
            "fast_us": getattr(run.fast, figure),
            "slow_us": getattr(run.slow, figure),
        }


@pytest.mark.parametrize(
    ("kind", "vendor", "errors_pct", "widths_pct", "coverage_pct"),
    [
        ("closed", "ascend", {"ttft": 20.5, "tpot": 20.4}, {"ttft": 221, "tpot": 92}, 92),
        ("closed", "gpu", {"ttft": 15.6, "tpot": 11.2}, {"ttft": 79, "tpot": 40}, 93),
        ("open", "ascend", {"ttft": 1.6, "tpot": 18.9}, {"ttft": 782, "tpot": 120}, 100),
        ("open", "gpu", {"ttft": 5.3, "tpot": 8.8}, {"ttft": 79, "tpot": 41}, 100),
        ("split", "ascend", {"ttft": 14.1, "tpot": 13.7}, {"ttft": 222, "tpot": 92}, 100),
        ("split", "gpu", {"ttft": 29.9, "tpot": 9.1}, {"ttft": 137, "tpot": 40}, 100),
    ],
)
def test_latencies_and_their_intervals(kind, vendor, errors_pct, widths_pct, coverage_pct, shared):
    runs = chosen_runs(shared, kind, vendor)
    found = pd.DataFrame([latency for row in runs for latency in latencies_of(row)])
    for metric, recorded_pct in errors_pct.items():
        own = found[found.metric == metric]
        limits.assert_error_holds(limits.mape_pct(own.predicted_us, own.measured_us), recorded_pct)
        limits.assert_width_holds(own.fast_us, own.slow_us, own.predicted_us, widths_pct[metric])
    covered_pct = limits.coverage_pct(found.fast_us, found.slow_us, found.measured_us)
    limits.assert_coverage_holds(covered_pct, coverage_pct, COVERAGE_MARGIN_PCT)
