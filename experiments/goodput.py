"""The rate at which 90% of requests meet their targets, in vLLM's scheduler on a virtual clock.

    PYTHONPATH=.cache/vllm/0.23.0:. .cache/vllm/env/bin/python experiments/goodput.py

The result is simulated: a step takes what our model says of Qwen3-32B on four 910B3s, times 10%
noise and a slowdown of which the adapter is not told. Stock vLLM and the gate are first tuned in
our simulator, on the very requests that they are then scored on. The deadline policy is not tuned.
"""

import gc
import json
import logging
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product
from statistics import mean
from typing import Any, NamedTuple

import goodput_loads
import numpy as np
from command_line import parser_for
from goodput_gate import GATE_SETTINGS, Gate, GateSettings
from markdown_tables import table_head, table_row
from public_data import data_folder

from opperf_ml import StepModel, UnmeasuredWarning
from opperf_ml.simulation.fleet import Servers
from opperf_ml.simulation.scenario import Scenario
from opperf_ml.simulation.schedulers.deadlines import DeadlineScheduler
from tests.engines import virtual_engine

HARDWARE = "ascend-910b3"
ENGINE = {
    "parallel": {"tensor_parallel_size": 4},
    "graph_mode": "FULL_AND_PIECEWISE",
    "prefix_caching": False,
}
LOADS = {"mixed": goodput_loads.mixed, "azure": goodput_loads.azure}
GOOD_SHARE = 0.9
MOST_LATE_US = 60e6
NOISE = 0.1
RATE_STEP = 1.06  # Rates this far apart are tried, and the answer is interpolated between two.
LEAST_RATE = 0.01


class Policy(NamedTuple):
    """One way of scheduling, with its settings."""

    is_stock: bool = False
    budget: int = 8192
    gate: GateSettings | None = None
    target_ms: float | None = None

    def __str__(self) -> str:
        return f"budget {self.budget}" if self.is_stock else str(self.gate or "none")


CANDIDATES = {
    "stock": [Policy(True, budget) for budget in (2048, 4096, 8192, 16384, 1536, 1024, 512, 256)],
    "gate": [Policy(gate=settings) for settings in GATE_SETTINGS],
    "deadlines": [Policy()],
    # These two keep the gap between tokens short as well.
    "short-gate": [Policy(gate=each) for each in GATE_SETTINGS if each.chunk_tokens < 512],
    "short-deadlines": [Policy(target_ms=150)],
}


class Trial(NamedTuple):
    """Some requests, and how fast their steps really are."""

    load: str
    slowdown: float
    requests: int
    seed: int

    def columns(self, rate: float) -> dict[str, np.ndarray]:
        """Poisson arrivals, given that so many fall in the time that this rate takes."""
        shares = np.sort(np.random.default_rng([self.seed, 12]).random(self.requests))
        arrival_ms = 1000 * (shares - shares[0]) * self.requests / rate
        return {**lengths(self.load, self.requests, self.seed), "arrival_ms": arrival_ms}


@dataclass(frozen=True)
class Outcome:
    """One run. Only a run in vLLM's scheduler has gaps."""

    columns: dict[str, np.ndarray]
    ttft_us: np.ndarray
    tpot_us: np.ndarray
    p99_gap_us: float | None = None

    @property
    def is_good(self) -> np.ndarray:
        is_slow = self.tpot_us > 1000 * self.columns["tpot_target_ms"]
        return (self.late_us <= 0) & ~is_slow

    @property
    def late_us(self) -> np.ndarray:
        return self.ttft_us - 1000 * self.columns["ttft_target_ms"]

    @property
    def passes(self) -> bool:
        return self.is_good.mean() >= GOOD_SHARE and self.late_us.max() <= MOST_LATE_US

    @property
    def long_good_share(self) -> float:
        """Among the longest tenth of the prompts."""
        by_length = np.argsort(self.columns["input_tokens"], kind="stable")
        return self.is_good[by_length[-len(by_length) // 10 :]].mean()


class Found(NamedTuple):
    rate: float
    outcome: Outcome  # Of the fastest run that passed.


@dataclass(frozen=True)
class GatedServers(Servers):
    gate: Any = None

    def scheduler(self, slowdown: float) -> DeadlineScheduler:
        make_gate = partial(Gate, self.gate, None, max_wait_us=self.max_wait_us)
        return DeadlineScheduler(self.rules, make_gate)


@cache
def lengths(load: str, requests: int, seed: int) -> dict[str, np.ndarray]:
    return LOADS[load](requests, seed)


@cache
def model_config() -> dict[str, Any]:
    return json.loads((data_folder() / "steps/configs/Qwen3-32B.json").read_text())


@cache
def true_model() -> StepModel:
    """The model that the adapter starts from, too."""
    from opperf_ml.engines.vllm_config import step_model  # It needs the virtual engine's set-up.

    return step_model(virtual_engine.make_config(model_config(), **ENGINE), HARDWARE)


def in_simulator(policy: Policy, trial: Trial, rate: float) -> Outcome:
    columns = trial.columns(rate)
    scenario = Scenario(
        true_model(),
        arrivals=columns,
        max_batch_tokens=policy.budget,
        prefix_caching=False,
        deadlines=not policy.is_stock,
        target_ms=policy.target_ms,
    )
    fleet, traffic = scenario.build()
    if policy.gate:
        fleet = replace(fleet, servers=GatedServers(**vars(fleet.servers), gate=policy.gate))
    served = fleet.serve(traffic, trial.slowdown).requests.columns()
    return Outcome(columns, served["ttft_us"], served["tpot_us"])


def in_vllm(policy: Policy, trial: Trial, is_async: bool, rate: float) -> Outcome:
    columns = trial.columns(rate)
    requests = [
        virtual_engine.Served(
            arrival_us=1000 * float(columns["arrival_ms"][number]),
            prompt=[1] * int(columns["input_tokens"][number]),
            output_tokens=int(columns["output_tokens"][number]),
            extra_args={"ttft_ms": float(columns["ttft_target_ms"][number])},
        )
        for number in range(trial.requests)
    ]
    scheduler = vllm_scheduler(policy, is_async)
    steps = virtual_engine.true_steps(true_model(), trial.slowdown, NOISE, trial.seed)
    virtual_engine.serve(scheduler, requests, steps)
    assert all(request.is_complete for request in requests)
    assert policy.is_stock or scheduler._governor, "the adapter fell back on the stock scheduler"
    gaps_us = np.concatenate([np.diff(request.token_times_us) for request in requests])
    return Outcome(
        columns,
        ttft_us=np.array([request.ttft_us for request in requests]),
        tpot_us=np.array([request.tpot_us for request in requests]),
        p99_gap_us=float(np.quantile(gaps_us, 0.99)),
    )


def vllm_scheduler(policy: Policy, is_async: bool) -> Any:
    from opperf_ml.engines.vllm import Scheduler  # It needs the virtual engine's set-up.

    class Gated(Scheduler):
        _make_policy = staticmethod(partial(Gate, policy.gate))

    settings = {"hardware": HARDWARE, "tpot_ms": goodput_loads.TPOT_TARGET_MS}
    if policy.target_ms:
        settings["target_ms"] = policy.target_ms
    return virtual_engine.make_scheduler(
        model_config(),
        None if policy.is_stock else settings,
        scheduler_cls=Gated if policy.gate else None,
        kv_tokens=true_model().memory(max_batch_tokens=policy.budget).kv_capacity_tokens,
        is_async=is_async,
        max_num_batched_tokens=policy.budget,
        **ENGINE,
    )


def highest_rate(run: Callable[[float], Outcome], rate: float, step: float = RATE_STEP) -> Found:
    """Walk from a guess until one rate passes and the next does not."""
    run = cache(run)
    turns = 0
    while not run(rate * step**turns).passes:
        turns -= 1
        if rate * step**turns < LEAST_RATE:
            sys.exit("no rate is low enough")
    while run(rate * step ** (turns + 1)).passes:
        turns += 1
    passed = run(rate * step**turns)
    failed_share = run(rate * step ** (turns + 1)).is_good.mean()
    between = 0.0
    if failed_share < GOOD_SHARE:
        passed_share = passed.is_good.mean()
        between = (passed_share - GOOD_SHARE) / (passed_share - failed_share)
    return Found(rate * step ** (turns + between), passed)


@cache
def tuned(name: str, trial: Trial) -> tuple[Policy, float]:
    """The candidate with the highest rate in our simulator, and that rate."""
    best, *others = CANDIDATES[name]
    rough_rate, _ = highest_rate(partial(in_simulator, best, trial), 1.0, step=1.5)
    best_rate, _ = highest_rate(partial(in_simulator, best, trial), rough_rate)
    for policy in others:
        if in_simulator(policy, trial, best_rate).passes:
            rate, _ = highest_rate(partial(in_simulator, policy, trial), best_rate)
            if rate > best_rate:
                best = policy
                best_rate = rate
    return best, best_rate


def measure(name: str, trial: Trial, mode: str) -> Found:
    policy, guess = tuned(name, trial)
    found = highest_rate(partial(in_vllm, policy, trial, mode == "async"), guess / RATE_STEP**0.5)
    print(
        f"{trial}, {mode}, {name} (setting: {policy}): {found.rate:.3f}; {guess:.3f} by simulate",
        file=sys.stderr,
    )
    return found


def cells(found: list[Found], stock: list[Found]) -> list[str]:
    """Means over the seeds, but for the longest wait."""
    rate = mean(each.rate for each in found)
    outcomes = [each.outcome for each in found]
    return [
        f"{rate:.2f}",
        f"{rate / mean(each.rate for each in stock):.2f}" if stock else "",
        f"{mean(outcome.p99_gap_us for outcome in outcomes) / 1000:.0f} ms",
        f"{max(outcome.ttft_us.max() for outcome in outcomes) / 1e6:.0f} s",
        f"{mean(outcome.long_good_share for outcome in outcomes):.0%}",
    ]


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=list(LOADS))
    parser.add_argument("--modes", nargs="+", choices=["sync", "async"], default=["sync", "async"])
    parser.add_argument("--slowdowns", nargs="+", type=float, default=[1.0, 1.25])
    parser.add_argument("--policies", nargs="+", choices=CANDIDATES, default=list(CANDIDATES)[:3])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--requests", type=int, default=1000)
    options = parser.parse_args()
    warnings.simplefilter("ignore", UnmeasuredWarning)
    logging.disable(logging.WARNING)
    gc.freeze()  # Or each full collection walks all of vLLM and PyTorch.

    cases = ("Load", "Slowdown", "Mode", "Policy")
    figures = ("Requests a second", "Over stock", "p99 gap", "Longest wait", "Long prompts good")
    print(table_head(*cases, *figures))
    for slowdown, load, mode in product(options.slowdowns, options.loads, options.modes):
        trials = [Trial(load, slowdown, options.requests, seed) for seed in options.seeds]
        found = {}
        for name in options.policies:
            found[name] = [measure(name, trial, mode) for trial in trials]
            row = cells(found[name], found.get("stock", []))
            print(table_row(load, f"{slowdown:g}", mode, name, *row), flush=True)


if __name__ == "__main__":
    main()
