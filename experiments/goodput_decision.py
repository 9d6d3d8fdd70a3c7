"""The time of one scheduling decision with 256 requests running and 1,000 waiting.

    PYTHONPATH=.cache/vllm/0.23.0:. .cache/vllm/env/bin/python experiments/goodput_decision.py

A decision is all that the adapter does before vLLM schedules: it reads the requests, and asks the
policy. The yardstick is the predicted time of those 256 decodes for Qwen3-32B on four 910B3s. Seats
are free and no prompt is near its longest wait, so each decision orders the queue and sizes a step.
"""

import gc
import logging
import time
import warnings
from collections.abc import Callable
from typing import Any

import goodput_loads
import numpy as np
from command_line import parser_for
from goodput import ENGINE, HARDWARE, model_config, true_model
from markdown_tables import table_head, table_row

from opperf_ml import UnmeasuredWarning
from tests.engines.virtual_engine import (
    Served,
    VirtualEngine,
    make_scheduler,
    true_steps,
    virtual_clock,
)

RUNNING = 256
WAITING = 1000
CONTEXT_TOKENS = 1000
SETTINGS = {"hardware": HARDWARE, "tpot_ms": 150, "max_wait_ms": 3_600_000}


def requests(steps: int) -> list[Served]:
    """Decodes that outlast the steps, and then prompts that leave with their first token."""
    decodes = [Served(0, [1] * CONTEXT_TOKENS, 1000 + steps) for _ in range(RUNNING)]
    lengths = goodput_loads.azure(WAITING + 10 * steps, seed=0)["input_tokens"]
    targets_ms = np.random.default_rng(0).uniform(2000, 120_000, len(lengths))
    prompts = [
        Served(0, [1] * int(tokens), 1, {"ttft_ms": float(ttft_ms)})
        for tokens, ttft_ms in zip(lengths, targets_ms, strict=True)
    ]
    return decodes + prompts


def timed(call: Callable[..., Any], times_us: list[float]) -> Callable[..., Any]:
    def timed_call(*args: Any, **kwargs: Any) -> Any:
        began_ns = time.thread_time_ns()  # It leaves out the turns of other processes.
        result = call(*args, **kwargs)
        times_us.append((time.thread_time_ns() - began_ns) / 1000)
        return result

    return timed_call


def step(engine: VirtualEngine) -> None:
    with virtual_clock(engine):
        engine.admit_arrivals()
        engine.begin_step()
        engine.end_step()


def busy_engine(settings: dict[str, Any] | None, steps: int) -> VirtualEngine:
    scheduler = make_scheduler(
        model_config(), settings, max_num_seqs=2 * RUNNING, max_num_batched_tokens=2048, **ENGINE
    )
    engine = VirtualEngine(scheduler, requests(steps), true_steps(true_model()), RUNNING)
    while not all(request.token_times_us for request in engine.requests[:RUNNING]):
        step(engine)
    engine.concurrency = RUNNING + WAITING
    step(engine)
    return engine


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--steps", type=int, default=500)
    steps = parser.parse_args().steps
    warnings.simplefilter("ignore", UnmeasuredWarning)
    logging.disable(logging.WARNING)
    stock = busy_engine(None, steps)
    ours = busy_engine(SETTINGS, steps)
    gc.freeze()  # As vLLM's engine does once it has started.

    steering = ours.scheduler._steering
    calls = {
        "The decision": (steering, "plan"),
        "Of that, the policy": (steering._policy, "choose"),
        "All of `schedule`, with the adapter": (ours.scheduler, "schedule"),
        "All of `schedule`, stock": (stock.scheduler, "schedule"),
    }
    times_us: dict[str, list[float]] = {title: [] for title in calls}
    for title, (owner, name) in calls.items():
        setattr(owner, name, timed(getattr(owner, name), times_us[title]))
    for _ in range(steps):
        step(stock)
        step(ours)
    # An adapter that had failed would fall back on the stock scheduler, and seem to cost nothing.
    assert all(len(times) == steps for times in times_us.values())
    assert len(ours.scheduler.running) >= RUNNING

    step_us = true_model().predict([(1, CONTEXT_TOKENS)] * RUNNING)
    print(f"A step of the decodes alone takes {step_us / 1000:.0f} ms.\n")
    print(table_head("Call", "Median", "p99", "Median, over the step", "p99, over the step"))
    for title, times in times_us.items():
        figures_us = np.quantile(times, [0.5, 0.99])
        shares = [f"{time_us / step_us:.2%}" for time_us in figures_us]
        print(table_row(title, *(f"{time_us:.0f} us" for time_us in figures_us), *shares))


if __name__ == "__main__":
    main()
