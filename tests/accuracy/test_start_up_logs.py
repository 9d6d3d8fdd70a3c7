"""vLLM's start-up logs. A refused log fails its test.

A few costs were fitted to these logs, so this guards the published figures.
experiments/fit_memory.py gives the errors with each model left out.
"""

import pandas as pd
import pytest

from opperf_ml import workflows
from tests.accuracy import limits

GIB = 2**30
KV_MARGIN_GIB = 0.1
KEYWORD_TYPES = {
    "tp": int,
    "ep": int,
    "speculative_tokens": int,
    "dtype": str,
    "kv_dtype": str,
    "memory_share": float,
    "max_batch_tokens": int,
}


def predicted(log, shared):
    keywords = {
        name: kind(log[name]) for name, kind in KEYWORD_TYPES.items() if pd.notna(log[name])
    }
    config = shared / "data/steps/configs" / f"{log['model']}.json"
    memory = workflows.memory(config, hardware=log["hardware"], **keywords)
    assert memory.fits, log["model"]
    return {"weights_gib": memory.weights_bytes / GIB, "kv_gib": memory.kv_bytes / GIB}


@pytest.mark.parametrize(
    ("vendor", "weights_pct", "kv_error_gib"), [("ascend", 1.3, 0.87), ("gpu", 0.4, 0.21)]
)
def test_weights_and_room_for_the_cache(vendor, weights_pct, kv_error_gib, shared):
    logs = pd.read_csv(shared / "data/steps/memory.csv").query("not rough")
    on_ascend = logs.hardware.str.startswith("ascend")
    logs = logs[on_ascend if vendor == "ascend" else ~on_ascend].reset_index()
    answers = pd.DataFrame([predicted(log, shared) for log in logs.to_dict("records")])
    limits.assert_error_holds(limits.mape_pct(answers.weights_gib, logs.weights_gib), weights_pct)
    assert (answers.kv_gib - logs.kv_gib).abs().mean() <= kv_error_gib + KV_MARGIN_GIB
