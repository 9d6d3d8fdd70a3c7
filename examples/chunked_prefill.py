"""A chunked-prefill loop that keeps its steps under a latency target.

    python examples/chunked_prefill.py

Pass your engine's forward pass as `run_step`. Run as a script, it uses a stand-in that is not a measurement.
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
BLOCK = 128


@dataclass
class Request:
    prompt: int
    output: int
    cached: int = 0


def serve(
    step: StepModel, requests: Iterable[Request], run_step: Callable[[Batch], float]
) -> list[float]:
    """Run every request to its end, and return each step's measured time."""
    waiting, decoding, times_us = deque(requests), [], []
    while waiting or decoding:
        scheduled = [(request, 1) for request in decoding]
        batch = [(1, request.cached) for request in decoding]
        for request in waiting:
            left = request.prompt - request.cached
            chunk = step.max_tokens_within(
                TARGET_US, batch, limit=left, cached=request.cached, align=BLOCK, quantile=0.95
            )
            if not chunk and not batch:
                chunk = min(
                    left, BLOCK
                )  # Even one block misses the target, but an empty step would never end.
            if chunk:
                scheduled.append((request, chunk))
                batch.append((chunk, request.cached))
            if chunk < left:
                break
        times_us.append(run_step(batch))
        step.observe(batch, times_us[-1])
        for request, new in scheduled:
            request.cached += new
        while waiting and waiting[0].cached == waiting[0].prompt:
            decoding.append(waiting.popleft())
        decoding = [
            request for request in decoding if request.cached < request.prompt + request.output
        ]
    return times_us


def stand_in_engine(rng: random.Random) -> Callable[[Batch], float]:
    """A quarter slower than the operators say, with 3 ms of host time and 2% of noise."""
    operators = StepModel(CONFIG, "ascend-910b2")
    return lambda batch: (1.25 * operators.predict(batch) + 3000) * rng.lognormvariate(0, 0.02)


def traffic(rng: random.Random) -> list[Request]:
    return [Request(prompt=rng.randint(200, 8000), output=rng.randint(20, 100)) for _ in range(100)]


if __name__ == "__main__":
    rng = random.Random(0)
    times_us = serve(StepModel(CONFIG, "ascend-910b2"), traffic(rng), stand_in_engine(rng))
    within = sum(each <= TARGET_US for each in times_us) / len(times_us)
    print(f"{len(times_us)} steps, {within:.1%} of them within {TARGET_US / 1000:g} ms")
