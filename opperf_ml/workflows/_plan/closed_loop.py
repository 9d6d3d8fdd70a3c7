"""A plan for a closed loop: the split and the concurrency with the most throughput."""

import logging
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from opperf_ml.core import arguments
from opperf_ml.core.errors import UsageError
from opperf_ml.core.files import PathOrName
from opperf_ml.hardware import Hardware
from opperf_ml.llm import commands
from opperf_ml.llm.architectures.settings import longest_context
from opperf_ml.llm.config import ModelConfig
from opperf_ml.llm.deployment import Deployment
from opperf_ml.llm.memory import Memory, memory_of
from opperf_ml.llm.options import DeploymentOptions
from opperf_ml.llm.refusals import CutBlockError
from opperf_ml.simulation.loads import GivenLoad
from opperf_ml.simulation.pools import DEFAULT_MAX_BATCH_TOKENS
from opperf_ml.simulation.result import Simulation
from opperf_ml.simulation.run import run_scenario
from opperf_ml.simulation.scenario import Scenario
from opperf_ml.simulation.sizing.choices import Split
from opperf_ml.simulation.sizing.concurrency import (
    MOST_CONCURRENCY_TRIED,
    LatencyLimits,
    requests_that_fit,
    search_concurrency,
    splits,
)
from opperf_ml.simulation.sizing.failure import why_none_fits, why_none_starts
from opperf_ml.workflows._plan.keywords import Keywords
from opperf_ml.workflows._plan.results import Candidate, Plan
from opperf_ml.workflows._plan.subject import Subject

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ClosedLoop:
    """The keywords of `simulate` that all candidates have in common."""

    input_tokens: Any
    output_tokens: Any
    output_spread: float
    max_batch_tokens: int
    accept_length: float
    decode_only: bool

    def __post_init__(self) -> None:
        # The lengths are needed before any simulation, so they are checked as one would check them.
        GivenLoad(
            concurrency=1,
            input_tokens=self.input_tokens,
            output_tokens=self.output_tokens,
            output_spread=self.output_spread,
        ).traffic()

    @property
    def longest_request_tokens(self) -> int:
        return int(self.input_tokens) + math.ceil(self.output_tokens * (1 + self.output_spread))


class _Trial(NamedTuple):
    """A candidate, and the simulation that it came from."""

    candidate: Candidate
    run: Simulation


@dataclass(frozen=True)
class ClosedLoopPlanner:
    """The checked arguments of `plan`, and the search that they describe."""

    subject: Subject
    hardware: PathOrName | None
    devices: int
    load: ClosedLoop
    limits: LatencyLimits

    def plan(self) -> Plan:
        chip = self.subject.chip(self.hardware)
        tokens = self.load.longest_request_tokens
        _warn_if_too_long(self.subject.config, tokens)
        trials: list[_Trial] = []
        too_small: dict[Split, Memory] = {}
        deployments, refused = self._deployments(chip)
        for split, deployment in deployments.items():
            memory = self._memory(deployment, max_requests=1)
            if requests_that_fit(memory, tokens):
                trials += self._try_split(deployment, memory)
            else:
                too_small[split] = memory

        candidates = [trial.candidate for trial in trials]
        best = _best_of_each_split(candidates)
        failure = None
        if trials and not best:
            failure = _nearest_miss(trials, self.limits)
        elif too_small and not best:
            failure = why_none_fits(too_small, chip.name, tokens)
        elif not best:
            failure = why_none_starts(refused)
        return Plan(
            hardware=chip.name,
            devices=self.devices,
            best=best,
            tied=_count_tied(best),
            failure=failure,
            do_not_fit=[
                {"tp": split.tp, "ep": split.ep, "weights_bytes": memory.weights_bytes}
                for split, memory in too_small.items()
            ],
            candidates=candidates,
        )

    def _deployments(self, chip: Hardware) -> tuple[dict[Split, Deployment], dict[Split, str]]:
        """Return those that the engine would start, memory aside, and why it refuses the rest."""
        config = self.subject.config
        options = self._options_on(chip)
        model = Deployment.of(config, chip, options).model
        deployments = {}
        refused = {}
        for split in splits(model, self.devices, int(chip.node_devices)):
            try:
                deployment = Deployment.of(config, chip, replace(options, tp=split.tp, ep=split.ep))
                refusal = commands.refusal_of(deployment)
            except CutBlockError as error:
                refusal = error.reason
            if refusal:
                log.info("%s", refusal)
                refused[split] = refusal
            else:
                deployments[split] = deployment
        return deployments, refused

    def _options_on(self, chip: Hardware) -> DeploymentOptions:
        """A chip may have one type only. Graphs are left to the engine, at any concurrency."""
        options = self.subject.options
        launched = commands.launch_options(self.subject.config, chip, options, max_requests=1)
        return replace(options, dtype=launched.get("dtype", options.dtype))

    def _memory(self, deployment: Deployment, max_requests: int) -> Memory:
        """Return the memory of a server that is launched with a candidate's flags."""
        return memory_of(
            deployment,
            memory_share=self.subject.memory_share,
            max_batch_tokens=self.load.max_batch_tokens,
            max_requests=max_requests,
        )

    def _try_split(self, deployment: Deployment, memory: Memory) -> Iterator[_Trial]:
        max_batch_tokens = arguments.whole("max_batch_tokens", self.load.max_batch_tokens)
        most_decodes = max(max_batch_tokens // deployment.decode_tokens, 1)
        tokens = self.load.longest_request_tokens
        most = min(requests_that_fit(memory, tokens), most_decodes, MOST_CONCURRENCY_TRIED)
        # Sampling for that many takes room from the cache, which may then hold fewer.
        most = max(min(most, requests_that_fit(self._memory(deployment, most), tokens)), 1)
        log.info("trying tp %d, ep %d", deployment.tp, deployment.ep)
        step = self.subject.step(self.hardware, deployment.options)
        if note := self.subject.carry_note(step):
            log.info("%s", note)

        def simulate_at(concurrency: int) -> Simulation:
            memory = self._memory(deployment, max_requests=concurrency)
            scenario = Scenario(step, concurrency=concurrency, memory=memory, **asdict(self.load))
            return run_scenario(scenario)

        for concurrency, run in search_concurrency(simulate_at, most, self.limits).items():
            yield _Trial(self._candidate(deployment, concurrency, run), run)

    def _candidate(self, deployment: Deployment, concurrency: int, run: Simulation) -> Candidate:
        servers = self.devices // deployment.devices
        pool = commands.PoolLaunch(
            deployment=deployment,
            replicas=servers * deployment.dp,
            max_requests=concurrency,
            max_batch_tokens=self.load.max_batch_tokens,
            max_request_tokens=self.load.longest_request_tokens,
            memory_share=self.subject.memory_share,
        )
        devices_for_each = self.devices / pool.replicas  # With its share of any idle ones.
        return Candidate(
            **self.subject.launch_fields(pool),
            devices=servers * deployment.devices,
            tokens_per_s_per_device=run.output_tokens_per_s / devices_for_each,
            low_tokens_per_s_per_device=run.slow.output_tokens_per_s / devices_for_each,
            high_tokens_per_s_per_device=run.fast.output_tokens_per_s / devices_for_each,
            ttft_us=run.median_ttft_us,
            tpot_us=run.mean_tpot_us,
            unmeasured_share=run.unmeasured_share,
            qualifies=self.limits.are_met(run),
        )


def closed_loop_planner(subject: Subject, given: Keywords) -> ClosedLoopPlanner:
    _refuse_keywords_of_traffic(subject, given)
    devices = given.checked_devices
    if devices is None:
        raise UsageError(
            "give `rate=` or `arrivals=` to find the fewest devices, or `devices=` to find the most"
            " that they serve"
        )
    max_batch_tokens = given.max_batch_tokens
    if max_batch_tokens is None:
        max_batch_tokens = subject.launched_batch_tokens or DEFAULT_MAX_BATCH_TOKENS
    load = ClosedLoop(
        input_tokens=given.input_tokens,
        output_tokens=given.output_tokens,
        output_spread=given.load.output_spread,
        max_batch_tokens=max_batch_tokens,
        accept_length=given.accept_length,
        decode_only=given.decode_only,
    )
    limits = LatencyLimits(given.ttft_us, given.tpot_us)
    return ClosedLoopPlanner(subject, given.chips[0], devices, load, limits)


def _refuse_keywords_of_traffic(subject: Subject, given: Keywords) -> None:
    remedy = "give `rate=`, `arrivals=` or `percentile=`"
    if len(given.chips) > 1:
        raise UsageError(f"to compare several chips, {remedy}")
    only_for_traffic = {
        "price": given.price,
        "split": given.split,
        "deadlines": given.deadlines or None,
        "router": given.router,
        "requests": given.requests,
        "seed": given.seed,
        "report": given.report,
        **subject.given_degrees,
    }
    for name, value in only_for_traffic.items():
        if value is not None:
            raise UsageError(
                f"a plan for a closed loop takes no `{name}=`; to plan for traffic, {remedy}"
            )


def _warn_if_too_long(config: ModelConfig, tokens: int) -> None:
    positions = longest_context(config) or 0
    if 0 < positions < tokens:
        log.warning(
            "warning: requests have up to %d tokens, and the model's config allows %d",
            tokens,
            positions,
        )


def _best_of_each_split(candidates: list[Candidate]) -> list[Candidate]:
    """Return each split's fastest candidate that qualifies, the fastest first."""
    qualified = [candidate for candidate in candidates if candidate.qualifies]
    qualified.sort(key=lambda candidate: candidate.tokens_per_s_per_device, reverse=True)
    best: dict[Split, Candidate] = {}
    for candidate in qualified:
        best.setdefault(Split(candidate.tp, candidate.ep), candidate)
    return list(best.values())


def _count_tied(best: list[Candidate]) -> int:
    if not best:
        return 0
    leaders_low = best[0].low_tokens_per_s_per_device
    return sum(candidate.high_tokens_per_s_per_device >= leaders_low for candidate in best)


def _nearest_miss(trials: list[_Trial], limits: LatencyLimits) -> str:
    nearest, run = min(trials, key=lambda trial: limits.worst_ratio(trial.run))
    times_us = {"TTFT": nearest.ttft_us, "TPOT": nearest.tpot_us}
    misses = [
        f"its {name} of {times_us[name] / 1000:,.1f} ms is {ratio - 1:.0%} over the limit"
        for name, ratio in limits.ratios(run).items()
        if ratio > 1
    ]
    return (
        f"The nearest is tp {nearest.tp}, ep {nearest.ep} at concurrency {nearest.concurrency}:"
        f" {' and '.join(misses)}"
    )


def draw_frontier(result: Plan, path: Path) -> None:
    from opperf_ml.plots import steps

    curves: dict[str, list[tuple[float, float, bool]]] = {}
    for candidate in result.candidates:
        # An answer of one token has no TPOT.
        user_tokens_per_s = 1e6 / (candidate.tpot_us or candidate.ttft_us)
        point = (user_tokens_per_s, candidate.tokens_per_s_per_device, candidate.qualifies)
        curves.setdefault(f"tp {candidate.tp}, ep {candidate.ep}", []).append(point)
    steps.draw_frontier(curves, f"{result.devices} x {result.hardware}", path)
