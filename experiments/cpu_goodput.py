"""Requests within their targets in a real vLLM engine on the CPU, under our scheduler and stock.

    bash experiments/install_cpu_engine.sh
    .cache/vllm-cpu/bin/python experiments/cpu_goodput.py [--seeds 3] [--requests 30] [--jobs 2]

Each run has an engine and an empty home of its own, and one core. The load is the mixed one of
goodput_loads.py in small. Its targets and its rate are scaled to the speed of this machine, which
is measured first. Every time is taken from outside the scheduler.
"""

import multiprocessing
import os
import statistics
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from command_line import parser_for
from markdown_tables import table_head, table_row
from real_engine import Request, serve, serve_arrivals, start

OURS = "opperf-ml"
DEFAULT_BUDGET = 2048
STOCK_BUDGETS = (DEFAULT_BUDGET, 128, 32)
MOST_REQUESTS = 16

TPOT_IN_DECODES = 2.5
TTFT_IN_DECODES = 20  # For any prompt. Its own length adds to that.
TTFT_IN_PROMPT_TIMES = 3
PROMPT_SHARE = 0.4  # Of the engine's time, on average.


class Speed(NamedTuple):
    decode_ms: float  # A step of a few decodes.
    prompt_token_ms: float


class Outcome(NamedTuple):
    is_good: list[bool]
    gaps_s: list[float]
    longest_ttft_s: float


def measure_speed() -> Speed:
    llm = start(max_num_batched_tokens=DEFAULT_BUDGET, max_num_seqs=MOST_REQUESTS)
    requests = [Request(prompt_tokens=128, output_tokens=20)] * 4
    prompts, *decodes = serve(llm, requests)
    return Speed(
        decode_ms=1e3 * statistics.median(step.time_s for step in decodes),
        prompt_token_ms=1e3 * prompts.time_s / sum(new for new, _ in prompts.batch),
    )


def load(count: int, seed: int, speed: Speed) -> list[Request]:
    """Nine prompts in ten are of about 40 tokens, and the tenth has 500 to 1,200."""
    rng = np.random.default_rng(seed)
    is_long = rng.permutation(count) < count / 10
    prompts = np.where(
        is_long, rng.uniform(500, 1200, count), rng.lognormal(np.log(40), 0.6, count)
    )
    answers = rng.lognormal(np.log(24), 0.6, count).clip(2, 100)
    length_s = prompts.sum() * speed.prompt_token_ms / 1e3 / PROMPT_SHARE
    arrivals_s = np.sort(rng.uniform(0, length_s, count))
    return [
        Request(int(prompt), int(answer), float(arrival_s), targets_of(int(prompt), speed))
        for prompt, answer, arrival_s in zip(prompts, answers, arrivals_s, strict=True)
    ]


def targets_of(prompt_tokens: int, speed: Speed) -> dict[str, float]:
    prompt_ms = prompt_tokens * speed.prompt_token_ms
    return {
        "ttft_ms": TTFT_IN_DECODES * speed.decode_ms + TTFT_IN_PROMPT_TIMES * prompt_ms,
        "tpot_ms": TPOT_IN_DECODES * speed.decode_ms,
    }


def schedulers(speed: Speed) -> dict[str, dict[str, Any]]:
    """Return vLLM's options for each scheduler, by its name in the table."""
    ours = {
        "max_num_batched_tokens": DEFAULT_BUDGET,
        "scheduler_cls": "opperf_ml.engines.vllm.Scheduler",
        "additional_config": {"opperf_ml": targets_of(0, speed)},
    }
    stock = {
        f"Stock, {budget:,} tokens": {"max_num_batched_tokens": budget} for budget in STOCK_BUDGETS
    }
    return {OURS: ours} | stock


def serve_from_empty_home(options: dict[str, Any], requests: list[Request]) -> Outcome:
    with tempfile.TemporaryDirectory() as home:
        os.environ["OPPERF_ML_HOME"] = home
        llm = start(max_num_seqs=MOST_REQUESTS, **options)
        token_times_s = serve_arrivals(llm, requests)
    if "scheduler_cls" in options:  # Had it failed, the stock scheduler would have stood in.
        assert llm.llm_engine.engine_core.engine_core.scheduler._governor
    return outcome_of(requests, token_times_s)


def outcome_of(requests: list[Request], token_times_s: list[list[float]]) -> Outcome:
    is_good = []
    gaps_s = []
    ttfts_s = []
    for request, times_s in zip(requests, token_times_s, strict=True):
        assert len(times_s) == request.output_tokens
        ttft_s = times_s[0] - request.arrival_s
        tpot_s = np.diff(times_s).mean()
        targets = request.targets
        is_good.append(1e3 * ttft_s <= targets["ttft_ms"] and 1e3 * tpot_s <= targets["tpot_ms"])
        gaps_s.extend(np.diff(times_s))
        ttfts_s.append(ttft_s)
    return Outcome(is_good, gaps_s, max(ttfts_s))


def in_new_process(work: Callable[[], Any]) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work).result()


def report(name: str, outcomes: list[Outcome]) -> None:
    is_good = np.concatenate([outcome.is_good for outcome in outcomes])
    gaps_s = np.concatenate([outcome.gaps_s for outcome in outcomes])
    line = table_row(
        name,
        ", ".join(str(sum(outcome.is_good)) for outcome in outcomes),
        f"{is_good.mean():.0%}",
        f"{np.quantile(gaps_s, 0.99):.2f} s",
        f"{max(outcome.longest_ttft_s for outcome in outcomes):.1f} s",
    )
    print(line)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--requests", type=int, default=30, help="in each run")
    parser.add_argument("--jobs", type=int, default=2, help="runs at once; each needs an idle core")
    args = parser.parse_args()

    speed = in_new_process(measure_speed)
    print(
        f"A step of four decodes takes {speed.decode_ms:.0f} ms,"
        f" and a prompt's token {speed.prompt_token_ms:.1f} ms.\n",
        flush=True,
    )
    options = schedulers(speed)
    runs = {name: [] for name in options}
    with ThreadPoolExecutor(args.jobs) as pool:
        for seed, name in product(range(args.seeds), options):
            work = partial(serve_from_empty_home, options[name], load(args.requests, seed, speed))
            runs[name].append(pool.submit(in_new_process, work))

    good = f"Within targets, of {args.requests} in each run"
    print(table_head("Scheduler", good, "Share", "p99 gap", "Longest TTFT"))
    for name, futures in runs.items():
        report(name, [future.result() for future in futures])


if __name__ == "__main__":
    main()
