"""What the adapter adds to vLLM's `schedule` and `update_from_output`, with 256 requests.

    PYTHONPATH=.cache/vllm/0.23.0:. .cache/vllm/env/bin/python experiments/adapter_overhead.py

The stock scheduler and ours take turns at the same steps: 255 decodes, and one long prompt. The target is never
reached, but is searched for in every step.
"""

import os
import statistics
import time

from scripts.fetch_vllm import OFFLINE

os.environ.update(OFFLINE)

from tests.engines.virtual_engine import add, batch_of, make_scheduler, sampled
from tests.llm.configs import DENSE

STEPS, CHUNK = 200, 256


def timed_step(scheduler) -> tuple[float, float]:
    started = time.perf_counter()
    output = scheduler.schedule()
    scheduling_s, result = time.perf_counter() - started, sampled(scheduler, batch_of(output))
    time.sleep(0.01)  # The device's turn.
    started = time.perf_counter()
    scheduler.update_from_output(output, result)
    return 1e6 * scheduling_s, 1e6 * (time.perf_counter() - started)


def main() -> None:
    schedulers = [
        make_scheduler(DENSE, settings, max_num_batched_tokens=255 + CHUNK)
        for settings in (None, {"hardware": "h100-sxm", "target_ms": 1000})
    ]
    for scheduler in schedulers:
        for number in range(255):
            add(scheduler, str(number), [number] * 100, 10_000)
        while scheduler.waiting:
            timed_step(scheduler)
        add(scheduler, "long", [7] * (STEPS * CHUNK + 1), 1)
    times_us = [[timed_step(each) for each in schedulers] for _ in range(STEPS)]
    assert schedulers[1]._governor.step.observations > STEPS
    for place, call in enumerate(("schedule", "update_from_output")):
        stock = statistics.median(theirs[place] for theirs, _ in times_us)
        added = statistics.median(ours[place] - theirs[place] for theirs, ours in times_us)
        print(
            f"{call}: {stock:.0f} us, and the adapter adds {added:.0f} us, or {added / stock:.1%}"
        )


if __name__ == "__main__":
    main()
