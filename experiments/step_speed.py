"""StepModel's calls beside AIConfigurator's off-grid GEMM query, as ratios within one run.

    python experiments/step_speed.py [--calls 300] [--rounds 9]

Batches are Python lists of tuples, and no two in a round are the same. The peer's operators are
built outside the timing. Each figure is the median over the rounds.
"""

import random
import statistics
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from command_line import parser_for
from cpu_name import cpu_name
from peer import peer_queries
from public_data import data_folder

from opperf_ml import StepModel, UnmeasuredWarning

Call = Callable[[], object]

# Each has a model's name, its TP and its dtype.
DEPLOYMENTS = (("Qwen3-8B", 2, "bf16"), ("DeepSeek-V3", 16, "w8a8"), ("DeepSeek-V3.2", 16, "w8a8"))
REQUESTS = 256
PROMPTS = 4  # So many of a mixed batch's requests are chunks of prompts.
PEER_QUERIES = 1000
# The most that a call should cost, in the peer's queries.
PREDICT_TARGET = 20
SEARCH_TARGET = 100


def decodes(rng: random.Random, count: int) -> list[tuple[int, int]]:
    return [(1, rng.randint(100, 4000)) for _ in range(count)]


def prediction(step: StepModel, rng: random.Random, quantile: float | None = None) -> Call:
    """Prepare a call of `predict` on a mixed batch."""
    batch = decodes(rng, REQUESTS - PROMPTS)
    for _ in range(PROMPTS):
        new_tokens = rng.randint(2, 2 ** rng.randint(3, 11))
        batch.append((new_tokens, rng.randint(0, 4000)))
    if quantile is None:  # Passing a keyword would add to the time.
        return partial(step.predict, batch)
    return partial(step.predict, batch, quantile=quantile)


def search(step: StepModel, rng: random.Random, align: int, limit: int, cached: int = 2048) -> Call:
    """Prepare a call of `max_tokens_within`, for one prompt beside decodes."""
    running = decodes(rng, REQUESTS - 1)
    # The budget cuts the prompt somewhere, so that the search has work to do.
    fitting_tokens = rng.randint(128, min(limit, 4096))
    budget_us = step.predict([*running, (fitting_tokens, cached)], quantile=0.9)
    return partial(
        step.max_tokens_within,
        budget_us,
        running,
        limit=limit,
        cached=cached,
        align=align,
        quantile=0.9,
    )


class Case(NamedTuple):
    target: int
    prepare_call: Callable[[StepModel, random.Random], Call]


CASES = {
    "predict, 256 requests": Case(PREDICT_TARGET, prediction),
    "predict, 256 requests, quantile": Case(PREDICT_TARGET, partial(prediction, quantile=0.9)),
    "max_tokens_within, align 128, limit 3,000": Case(
        SEARCH_TARGET, partial(search, align=128, limit=3000)
    ),
    "max_tokens_within, align 16, limit 32,768": Case(
        SEARCH_TARGET, partial(search, align=16, limit=32_768)
    ),
    "max_tokens_within, align 1, limit 8,192": Case(
        SEARCH_TARGET, partial(search, align=1, limit=8192)
    ),
    "max_tokens_within, align 1, 65,536 cached": Case(
        SEARCH_TARGET, partial(search, align=1, limit=8192, cached=65_536)
    ),
}


def mean_us(calls: list[Call]) -> float:
    """Make the calls, and return the CPU time of each."""
    started = time.process_time()
    for call in calls:
        call()
    return (time.process_time() - started) / len(calls) * 1e6


def report(name: str, calls: list[Call], round_count: int, rng: random.Random) -> None:
    our_us = []
    peer_us = []
    ratios = []
    for _ in range(round_count):
        our_us.append(mean_us(calls))
        peer_us.append(mean_us(peer_queries(rng, PEER_QUERIES)))
        ratios.append(our_us[-1] / peer_us[-1])
    print(
        f"  {name:<44}{statistics.median(our_us):9.1f} us = {statistics.median(ratios):6.1f}"
        f" queries of {statistics.median(peer_us):.1f} us (target {CASES[name].target})"
    )


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--calls", type=int, default=300, help="how many are in a round")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    print(f"CPU: {cpu_name()}")
    configs = data_folder() / "raw/model-configs"
    warnings.simplefilter("ignore", UnmeasuredWarning)
    rng = random.Random(0)
    mean_us(peer_queries(rng, PEER_QUERIES))  # This warms the peer up.
    for model, tp, dtype in DEPLOYMENTS:
        step = StepModel(configs / f"{model}.json", "ascend-910b2", tp=tp, dtype=dtype)
        print(f"{model}, TP {tp}, {dtype}")
        calls_by_case = {}
        for name, case in CASES.items():
            calls_by_case[name] = [case.prepare_call(step, rng) for _ in range(args.calls)]
        for name, calls in calls_by_case.items():
            report(name, calls, args.rounds, rng)


if __name__ == "__main__":
    main()
