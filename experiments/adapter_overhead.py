"""What the adapter adds to vLLM's `schedule` and `update_from_output`, with 256 requests.

    PYTHONPATH=.cache/vllm/0.23.0:. .cache/vllm/env/bin/python experiments/adapter_overhead.py

The stock scheduler and ours take turns at the same steps: 255 decodes, and a chunk of one long
prompt. The target is never reached, but is searched for in every step. No model runs.
"""

import os
import statistics
import time
from typing import Any

from scripts.fetch_vllm import OFFLINE

os.environ.update(OFFLINE)  # vLLM reads these as it is imported.

from tests.engines.virtual_engine import add, batch_of, make_scheduler, sampled
from tests.llm.configs import DENSE

STEPS = 200
DECODES = 255
CHUNK_TOKENS = 256
DEVICE_S = 0.01  # The pause that stands for the device's turn.
ADAPTER_SETTINGS = {"hardware": "h100-sxm", "target_ms": 1000}


def timed_step_us(scheduler: Any) -> dict[str, float]:
    """Take one step, and return the time of each of the scheduler's two calls."""
    started = time.perf_counter()
    output = scheduler.schedule()
    schedule_s = time.perf_counter() - started

    model_output = sampled(scheduler, batch_of(output))
    time.sleep(DEVICE_S)

    started = time.perf_counter()
    scheduler.update_from_output(output, model_output)
    update_s = time.perf_counter() - started
    return {"schedule": 1e6 * schedule_s, "update_from_output": 1e6 * update_s}


def busy_scheduler(settings: dict[str, Any] | None) -> Any:
    """Make a scheduler whose decodes are under way, with a prompt that outlasts the steps.

    With no settings it is the stock one.
    """
    scheduler = make_scheduler(DENSE, settings, max_num_batched_tokens=DECODES + CHUNK_TOKENS)
    for number in range(DECODES):
        add(scheduler, str(number), prompt=[number] * 100, output_tokens=10_000)
    while scheduler.waiting:
        timed_step_us(scheduler)
    add(scheduler, "long", prompt=[7] * (STEPS * CHUNK_TOKENS + 1), output_tokens=1)
    return scheduler


def main() -> None:
    stock = busy_scheduler(None)
    adapter = busy_scheduler(ADAPTER_SETTINGS)
    turns = [(timed_step_us(stock), timed_step_us(adapter)) for _ in range(STEPS)]
    # An adapter that had failed would fall back on the stock scheduler, and seem to cost nothing.
    assert adapter._governor.step.observations > STEPS
    for call in ("schedule", "update_from_output"):
        stock_us = statistics.median(theirs[call] for theirs, _ in turns)
        added_us = statistics.median(ours[call] - theirs[call] for theirs, ours in turns)
        print(
            f"{call}: {stock_us:.0f} us,"
            f" and the adapter adds {added_us:.0f} us, or {added_us / stock_us:.1%}"
        )


if __name__ == "__main__":
    main()
