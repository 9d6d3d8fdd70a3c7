"""StepModel's calls beside AIConfigurator's off-grid GEMM query, as ratios within one run.

    OPPERF_ML_SHARED=FOLDER python experiments/step_speed.py [--calls 300] [--rounds 9]

It needs `pip install aiconfigurator-core==0.12.0`. Batches are Python lists of tuples, and no two in a round are the
same. The peer's operators are built beforehand, outside the timing. Each figure is the median over the rounds.
"""

import argparse
import os
import random
import statistics
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

from peer import peer_queries

from opperf_ml import StepModel, UnmeasuredWarning

MODELS = (("Qwen3-8B", 2, "bf16"), ("DeepSeek-V3", 16, "w8a8"), ("DeepSeek-V3.2", 16, "w8a8"))
PEER_QUERIES = 1000
Calls = list[Callable[[], object]]


def step_calls(step: StepModel, rng: random.Random, count: int) -> dict[str, tuple[int, Calls]]:
    """Each case's target, in the peer's queries, and its calls."""

    def decodes(requests: int) -> list[tuple[int, int]]:
        return [(1, rng.randint(100, 4000)) for _ in range(requests)]

    def mixed() -> list[tuple[int, int]]:
        return decodes(252) + [
            (rng.randint(2, 2 ** rng.randint(3, 11)), rng.randint(0, 4000)) for _ in range(4)
        ]

    def search(limit: int, cached: int, align: int) -> Callable[[], int]:
        running = decodes(255)
        # A budget that cuts the request somewhere, so that the search has work to do.
        budget_us = step.predict(
            [*running, (rng.randint(128, min(limit, 4096)), cached)], quantile=0.9
        )
        return partial(
            step.max_tokens_within,
            budget_us,
            running,
            limit=limit,
            cached=cached,
            align=align,
            quantile=0.9,
        )

    makers = {
        "predict, 256 requests": (20, lambda: partial(step.predict, mixed())),
        "predict, 256 requests, quantile": (
            20,
            lambda: partial(step.predict, mixed(), quantile=0.9),
        ),
        "max_tokens_within, align 128, limit 3,000": (100, lambda: search(3000, 2048, 128)),
        "max_tokens_within, align 16, limit 32,768": (100, lambda: search(32768, 2048, 16)),
        "max_tokens_within, align 1, limit 8,192": (100, lambda: search(8192, 2048, 1)),
        "max_tokens_within, align 1, 65,536 cached": (100, lambda: search(8192, 65536, 1)),
    }
    return {
        name: (target, [make() for _ in range(count)]) for name, (target, make) in makers.items()
    }


def mean_us(calls: Calls) -> float:
    start = time.process_time()
    for call in calls:
        call()
    return (time.process_time() - start) / len(calls) * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--calls", type=int, default=300)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    if not (folder := os.environ.get("OPPERF_ML_SHARED")):
        parser.error("set OPPERF_ML_SHARED to the folder that holds data/")
    warnings.simplefilter("ignore", UnmeasuredWarning)
    rng = random.Random(0)
    mean_us(peer_queries(rng, PEER_QUERIES))
    for name, tp, dtype in MODELS:
        step = StepModel(
            Path(folder) / f"data/raw/model-configs/{name}.json", "ascend-910b2", tp, dtype=dtype
        )
        print(f"{name}, TP {tp}, {dtype}")
        for case, (target, calls) in step_calls(step, rng, args.calls).items():
            rounds = [
                (mean_us(calls), mean_us(peer_queries(rng, PEER_QUERIES)))
                for _ in range(args.rounds)
            ]
            ours, theirs = map(statistics.median, zip(*rounds, strict=True))
            ratio = statistics.median(one / other for one, other in rounds)
            print(
                f"  {case:<44}{ours:9.1f} us = {ratio:6.1f} queries of {theirs:.1f} us (target {target})"
            )


if __name__ == "__main__":
    main()
