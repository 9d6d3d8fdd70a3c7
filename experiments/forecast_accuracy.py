"""Forecasts beside what vLLM's real scheduler then does on a virtual clock.

    PYTHONPATH=.cache/vllm/0.23.0:. .cache/vllm/env/bin/python experiments/forecast_accuracy.py

In a trial, requests arrive at random at one replica, and the last of them is forecast. Nothing
arrives after it. The forecast is made by examples/router.py, which knows the prompts' lengths and
the tokens that have come back, and nothing else of the engine or of the answers.

The scheduler is real, but the steps take what the step model says of Qwen3-32B on four 910B3s. So
this scores the forecast's picture of the scheduler, and not the step model.
"""

import json
import os
import warnings
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from scripts.fetch_vllm import OFFLINE

os.environ.update(OFFLINE)  # vLLM reads these as it is imported.
os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")

import numpy as np
from command_line import parser_for
from goodput_loads import azure, mixed
from markdown_tables import table_head, table_row
from public_data import data_folder

from examples.router import Router, Stream
from opperf_ml import Forecast, ReplicaModel, StepModel, UnmeasuredWarning
from tests.engines.virtual_engine import Served, make_config, scheduler_for, serve, true_steps

REQUESTS_IN_A_TRIAL = 24
KV_TOKENS = 2**18  # No trial fills it.
BLOCK_TOKENS = 128
QUANTILE = 0.9
REPLICA = "replica"


class Case(NamedTuple):
    load: Callable[[int, int], dict[str, np.ndarray]]
    rate: float  # Requests a second.
    is_async: bool = True
    max_batch_tokens: int = 8192
    max_requests: int = 256
    slowdown: float = 1.0  # Real steps take this many times what the step model says...
    noise: float = 0.0  # ...times lognormal noise.
    learns: bool = False  # From each trial's last request, once it has been scored.


CASES = {
    "Mixed, async": Case(mixed, rate=1.5),
    "Mixed, sync": Case(mixed, rate=1.5, is_async=False),
    "Azure, async": Case(azure, rate=3),
    "Azure, sync": Case(azure, rate=3, is_async=False),
    "Mixed, 2,048 tokens a step": Case(mixed, rate=1.5, max_batch_tokens=2048),
    "Azure, only 12 seats": Case(azure, rate=3, max_requests=12),
    "Azure, slow steps": Case(azure, rate=2.4, slowdown=1.25, noise=0.1),
    "Azure, slow steps, with `observe`": Case(azure, 2.4, slowdown=1.25, noise=0.1, learns=True),
}


class Trial(NamedTuple):
    """Each time is the forecast over the truth."""

    ttft: float
    tpot: float
    delay: float  # Not a number if no request decodes throughout, or if the steps are noisy.
    is_under_quantile: bool  # Of TTFT.


class Replica:
    """vLLM's stock scheduler, and a model of it."""

    def __init__(self, config: dict[str, Any], step: StepModel, case: Case) -> None:
        self.case = case
        self.model = ReplicaModel(
            step,
            max_batch_tokens=case.max_batch_tokens,
            max_requests=case.max_requests,
            async_scheduling=case.is_async,
            output_tokens=case.load(1000, 0)["output_tokens"].mean(),
        )
        self._step_us = true_steps(step, case.slowdown, case.noise)
        self._vllm_config = make_config(
            config,
            is_async=case.is_async,
            prefix_caching=False,
            block=BLOCK_TOKENS,
            max_num_batched_tokens=case.max_batch_tokens,
            max_num_seqs=case.max_requests,
        )

    def serve(self, requests: list[Served]) -> list[Served]:
        served = [replace(request, token_times_us=[]) for request in requests]
        serve(scheduler_for(self._vllm_config, kv_tokens=KV_TOKENS), served, self._step_us)
        return served


class AtQuantile:
    """Stands for a replica's model, and asks it for a quantile."""

    def __init__(self, model: ReplicaModel) -> None:
        self._model = model

    def forecast(self, prompt_tokens: int, **view: Any) -> Forecast:
        return self._model.forecast(prompt_tokens, **view, quantile=QUANTILE)


def requests_of(case: Case, seed: int) -> list[Served]:
    # A longer draw, so that the share of long prompts varies from trial to trial.
    columns = case.load(10 * REQUESTS_IN_A_TRIAL, seed)
    gaps_us = np.random.default_rng(seed).exponential(1e6 / case.rate, REQUESTS_IN_A_TRIAL)
    rows = zip(gaps_us.cumsum(), columns["input_tokens"], columns["output_tokens"], strict=False)
    return [Served(float(at_us), [1] * prompt, int(answer)) for at_us, prompt, answer in rows]


def forecast_of(model: Any, new: Served, earlier: list[Served]) -> Forecast:
    """Give the router what had come back by the time that the new request arrived."""
    router = Router({REPLICA: model}, ttft_us=1, tpot_us=1)
    for request in earlier:
        tokens = bisect_right(request.token_times_us, new.arrival_us)
        if tokens:
            ended_us = max(router.prompt_ended_us[REPLICA], request.token_times_us[0])
            router.prompt_ended_us[REPLICA] = ended_us
        if tokens < request.output_tokens:
            stream = Stream(REPLICA, len(request.prompt), request.arrival_us, None, tokens)
            router.streams[REPLICA].append(stream)
    return router.forecast(REPLICA, len(new.prompt), new.arrival_us)


def true_delay_us(replica: Replica, new: Served, earlier: list[Served]) -> float:
    """How much later the others' tokens are by the new request's first, than without it."""
    first_token_us = new.token_times_us[0]
    until_then = [
        replace(request, output_tokens=max(bisect_right(request.token_times_us, first_token_us), 1))
        for request in earlier
    ]
    delays_us = []
    for delayed, undisturbed in zip(earlier, replica.serve(until_then), strict=True):
        times_us = delayed.token_times_us
        if times_us[0] <= new.arrival_us and first_token_us in times_us:  # It decodes throughout.
            delays_us.append(first_token_us - undisturbed.token_times_us[-1])
    return float(np.median(delays_us)) if delays_us else np.nan


def trials(replica: Replica, count: int) -> Iterator[Trial]:
    case = replica.case
    for seed in range(count):
        *earlier, new = replica.serve(requests_of(case, seed))
        forecast = forecast_of(replica.model, new, earlier)
        high = forecast_of(AtQuantile(replica.model), new, earlier)
        delay_us = np.nan if case.noise else true_delay_us(replica, new, earlier)
        yield Trial(
            ttft=forecast.ttft_us / new.ttft_us,
            tpot=forecast.tpot_us / (new.tpot_us or np.nan),
            delay=forecast.delay_us / (delay_us or np.nan),
            is_under_quantile=new.ttft_us <= high.ttft_us,
        )
        if case.learns:
            replica.model.observe(forecast, ttft_us=new.ttft_us, tpot_us=new.tpot_us or None)


def errors(ratios: tuple[float, ...]) -> str:
    if np.isnan(ratios).all():
        return ""
    median, p90 = np.nanquantile(np.abs(np.subtract(ratios, 1)), [0.5, 0.9])
    return f"{median:.1%} ({p90:.0%})"


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--trials", type=int, default=40, help="for each row")
    args = parser.parse_args()
    warnings.simplefilter("ignore", UnmeasuredWarning)
    config = json.loads((data_folder() / "steps/configs/Qwen3-32B.json").read_text())
    step = StepModel(config, "ascend-910b3", tp=4, engine="vllm")
    print("The median error, and in brackets the 90th percentile:")
    print(table_head("Case", "TTFT", "TPOT", "Delay", f"TTFTs under the {QUANTILE} quantile"))
    for name, case in CASES.items():
        *times, are_under = zip(*trials(Replica(config, step, case), args.trials), strict=True)
        print(table_row(name, *map(errors, times), f"{np.mean(are_under):.0%}"), flush=True)


if __name__ == "__main__":
    main()
