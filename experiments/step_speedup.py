"""StepModel's calls beside those of an earlier checkout, as ratios within one run.

    python experiments/step_speedup.py CHECKOUT [--calls 200] [--rounds 25]

Each checkout runs in a process of its own, and the two take turns at the same batches. A batch has
64 decodes and a chunk of a prompt. Each figure is the median over the rounds, in CPU time.
"""

import os
import random
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from command_line import parser_for
from cpu_name import cpu_name

from opperf_ml import StepModel, UnmeasuredWarning

Call = Callable[[], object]

HERE = Path(__file__).resolve().parent
CONFIG = HERE.parent / "examples/small-model"
DECODES = 64
MOST_CHUNK = 2048
CACHED = 2048
PREDICT_TARGET = 0.7


def decodes(rng: random.Random) -> list[tuple[int, int]]:
    return [(1, rng.randint(100, 4000)) for _ in range(DECODES)]


def chunk(rng: random.Random) -> tuple[int, int]:
    return rng.randint(128, MOST_CHUNK), CACHED


def prediction(step: StepModel, rng: random.Random) -> Call:
    return partial(step.predict, [*decodes(rng), chunk(rng)])


def search(step: StepModel, rng: random.Random, align: int) -> Call:
    """The budget cuts the prompt somewhere, so that the search has work to do."""
    running = decodes(rng)
    budget_us = step.predict([*running, chunk(rng)], quantile=0.9)
    limits = {"limit": 2 * MOST_CHUNK, "cached": CACHED, "align": align}
    return partial(step.max_tokens_within, budget_us, running, quantile=0.9, **limits)


CASES = {
    "predict": prediction,
    "max_tokens_within, aligned to 128": partial(search, align=128),
    "max_tokens_within, unaligned": partial(search, align=1),
}


def serve_rounds(call_count: int) -> None:
    """For each line of input, which is a seed and a case, print the microseconds of a call."""
    warnings.simplefilter("ignore", UnmeasuredWarning)
    step = StepModel(CONFIG, "ascend-910b2", tp=2)
    for line in sys.stdin:
        seed, case = line.strip().split(maxsplit=1)
        rng = random.Random(seed)
        calls = [CASES[case](step, rng) for _ in range(call_count)]
        started = time.process_time()
        for call in calls:
            call()
        print(1e6 * (time.process_time() - started) / call_count, flush=True)


def start(checkout: Path, call_count: int) -> subprocess.Popen[str]:
    return subprocess.Popen(
        [sys.executable, "-c", f"import step_speedup; step_speedup.serve_rounds({call_count})"],
        cwd=HERE,
        env=os.environ | {"PYTHONPATH": str(checkout.resolve())},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def round_us(process: subprocess.Popen[str], seed: int, case: str) -> float:
    print(seed, case, file=process.stdin, flush=True)
    return float(process.stdout.readline())


def report(
    case: str, ours: subprocess.Popen[str], earlier: subprocess.Popen[str], round_count: int
) -> None:
    our_us = []
    earlier_us = []
    ratios = []
    for seed in range(round_count):
        our_us.append(round_us(ours, seed, case))
        earlier_us.append(round_us(earlier, seed, case))
        ratios.append(our_us[-1] / earlier_us[-1])
    ratio = statistics.median(ratios)
    line = (
        f"{case:36}{statistics.median(our_us):7.1f} us against"
        f" {statistics.median(earlier_us):6.1f}  ratio {ratio:.2f}"
    )
    if case == "predict":
        line += f"  target {PREDICT_TARGET}: {'met' if ratio <= PREDICT_TARGET else 'MISSED'}"
    print(line, flush=True)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("earlier", type=Path, help="a checkout of aeba5ca")
    parser.add_argument("--calls", type=int, default=200, help="how many are in a round")
    parser.add_argument("--rounds", type=int, default=25)
    args = parser.parse_args()
    if not (args.earlier / "opperf_ml").is_dir():  # The installed package would stand in for it.
        parser.error(f"{args.earlier} is not a checkout")
    print(f"CPU: {cpu_name()}")
    with ExitStack() as processes:
        ours = processes.enter_context(start(HERE.parent, args.calls))
        earlier = processes.enter_context(start(args.earlier, args.calls))
        for case in CASES:
            report(case, ours, earlier, args.rounds)


if __name__ == "__main__":
    main()
