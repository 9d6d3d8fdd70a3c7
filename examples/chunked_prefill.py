"""A chunked-prefill loop that keeps its steps under a latency target.

    python examples/chunked_prefill.py

Pass your engine's forward pass as `run_step`. Run as a script, it uses a stand-in that is not a
measurement.
"""

import random
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from opperf_ml import StepModel

Batch = list[tuple[int, int]]  # (new tokens, cached tokens) for each request

CONFIG = Path(__file__).parent / "small-model"
TARGET_US = 25_000
BLOCK_TOKENS = 128  # A prompt is cut only at a multiple of this.


@dataclass
class Request:
    prompt_tokens: int
    output_tokens: int
    cached_tokens: int = 0

    @property
    def is_finished(self) -> bool:
        return self.cached_tokens >= self.prompt_tokens + self.output_tokens


Schedule = list[tuple[Request, int]]  # The requests of a step, and the new tokens of each


def as_batch(schedule: Schedule) -> Batch:
    return [(new_tokens, request.cached_tokens) for request, new_tokens in schedule]


def schedule_step(step: StepModel, decoding: list[Request], waiting: Iterable[Request]) -> Schedule:
    """Take every decode, and then as many tokens of the waiting prompts as the target allows."""
    schedule = [(request, 1) for request in decoding]
    for request in waiting:
        tokens_to_go = request.prompt_tokens - request.cached_tokens
        chunk = step.max_tokens_within(
            TARGET_US,
            as_batch(schedule),
            limit=tokens_to_go,
            cached=request.cached_tokens,
            align=BLOCK_TOKENS,
            quantile=0.95,
        )
        if not chunk and not schedule:
            # Even one block misses the target, but empty steps would never finish the prompt.
            chunk = min(tokens_to_go, BLOCK_TOKENS)
        if chunk:
            schedule.append((request, chunk))
        if chunk < tokens_to_go:
            break
    return schedule


def serve(
    step: StepModel, requests: Iterable[Request], run_step: Callable[[Batch], float]
) -> list[float]:
    """Run every request to its end, and return each step's measured time."""
    waiting = deque(requests)
    decoding: list[Request] = []
    times_us = []
    while waiting or decoding:
        schedule = schedule_step(step, decoding, waiting)
        batch = as_batch(schedule)
        measured_us = run_step(batch)
        step.observe(batch, measured_us)
        times_us.append(measured_us)

        for request, new_tokens in schedule:
            request.cached_tokens += new_tokens
        while waiting and waiting[0].cached_tokens == waiting[0].prompt_tokens:
            decoding.append(waiting.popleft())
        decoding = [request for request in decoding if not request.is_finished]
    return times_us


def stand_in_engine(rng: random.Random) -> Callable[[Batch], float]:
    """Make up an engine: a quarter slower than predicted, with 3 ms of host time and 2% noise."""
    operators = StepModel(CONFIG, "ascend-910b2")
    return lambda batch: (1.25 * operators.predict(batch) + 3000) * rng.lognormvariate(0, 0.02)


def traffic(rng: random.Random) -> list[Request]:
    return [
        Request(prompt_tokens=rng.randint(200, 8000), output_tokens=rng.randint(20, 100))
        for _ in range(100)
    ]


if __name__ == "__main__":
    rng = random.Random(0)
    times_us = serve(StepModel(CONFIG, "ascend-910b2"), traffic(rng), stand_in_engine(rng))
    within = sum(time_us <= TARGET_US for time_us in times_us) / len(times_us)
    print(f"{len(times_us)} steps, {within:.1%} of them within {TARGET_US / 1000:g} ms")
