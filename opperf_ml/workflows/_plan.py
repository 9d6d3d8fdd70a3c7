"""Choosing a split and a concurrency for a number of devices.

A *split* is a choice of tensor and expert parallelism. A *candidate* is a split at one concurrency.
"""

import logging
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from opperf_ml.core import arguments
from opperf_ml.core.constants import assumed
from opperf_ml.core.errors import UsageError
from opperf_ml.core.files import PathOrName
from opperf_ml.core.home import Home
from opperf_ml.llm.architectures.settings import longest_context
from opperf_ml.llm.commands import PoolLaunch, vllm_flags
from opperf_ml.llm.config import GivenConfig, ModelConfig, read_config
from opperf_ml.llm.deployment import Deployment
from opperf_ml.llm.limits import NO_LIMITS, ServerLimits
from opperf_ml.llm.memory import MEMORY_SHARE, Memory, memory_of, shortfall
from opperf_ml.llm.options import SPLIT_OPTION_NAMES, DeploymentOptions
from opperf_ml.llm.refusals import CutBlockError
from opperf_ml.query.catalogue import Catalogue
from opperf_ml.simulation.loads import GivenLoad
from opperf_ml.simulation.pools import DEFAULT_MAX_BATCH_TOKENS
from opperf_ml.simulation.result import Simulation
from opperf_ml.simulation.run import run_scenario
from opperf_ml.simulation.scenario import Scenario
from opperf_ml.simulation.search import (
    MOST_CONCURRENCY_TRIED,
    LatencyLimits,
    Split,
    requests_that_fit,
    search_concurrency,
    splits,
)
from opperf_ml.workflows._arguments import (
    STEP_OPTIONS,
    checked_picture,
    checked_step_options,
    launched_server,
    required_model,
    step_model,
)

log = logging.getLogger(__name__)

_MOST_DEVICES = 4096
_OUTPUT_SPREAD = assumed(
    0.2, "Real answers differ in length, and this much keeps a closed loop from moving in bursts."
)


@dataclass(frozen=True)
class Candidate:
    """A split at one concurrency, and what its simulation gave.

    Attributes:
        tp: The devices in tensor parallel.
        ep: The devices that share out the experts.
        replicas: How many replicas of `tp` devices there are. Groups of ep / tp share experts.
        concurrency: The requests in flight on each replica.
        tokens_per_s_per_device: The output tokens a second, for each device.
        low_tokens_per_s_per_device: The low end of that figure's 90% interval.
        high_tokens_per_s_per_device: Its high end.
        ttft_us: The median time to the first token.
        tpot_us: The mean time for each later token.
        unmeasured_share: The share of the time that is in operators not measured on this chip.
        qualifies: Whether it meets the limits.
        servers: How many times to run `vllm serve`.
        flags: The flags of each `vllm serve`.
    """

    tp: int
    ep: int
    replicas: int
    concurrency: int
    tokens_per_s_per_device: float
    low_tokens_per_s_per_device: float
    high_tokens_per_s_per_device: float
    ttft_us: float
    tpot_us: float
    unmeasured_share: float
    qualifies: bool
    servers: int
    flags: str


@dataclass(frozen=True)
class Plan:
    """The ways of serving a model on some devices, ranked.

    Attributes:
        hardware: The chip's name.
        devices: How many devices were planned for.
        best: Each split's best candidate that meets the limits, the leader first.
        tied: How many of those, the leader included, have an interval that reaches the leader's.
        failure: Why `best` is empty, or None if it is not.
        do_not_fit: The "tp", "ep" and "weights_bytes" of each split with no room for a request.
        candidates: All that were simulated.
    """

    hardware: str
    devices: int
    best: list[Candidate]
    tied: int
    failure: str | None
    do_not_fit: list[dict[str, int]]
    candidates: list[Candidate] = field(repr=False)


def plan(
    model: GivenConfig | None = None,
    *,
    devices: int,
    input_tokens: int,
    output_tokens: int,
    hardware: PathOrName | None = None,
    ttft_ms: float | None = None,
    tpot_ms: float | None = None,
    output_spread: float = _OUTPUT_SPREAD,
    max_batch_tokens: int | None = None,
    accept_length: float = 1.0,
    decode_only: bool = False,
    memory_share: float | None = None,
    plot: PathOrName | None = None,
    home: PathOrName | None = None,
    **step_options: Any,
) -> Plan:
    """Rank every split of a model over the devices, by output tokens a second for each device.

    Each split is simulated as a closed loop, up to the highest concurrency that meets the limits.

    Args:
        model: The model's Hugging Face config: a file, its folder, or a dict.
        devices: How many there are. On an A3, count dies.
        input_tokens: The length of each prompt.
        output_tokens: The mean length of an answer.
        hardware: The chip's name or profile, as for `StepModel`.
        ttft_ms: The limit on the median time to the first token. By default there is none.
        tpot_ms: The limit on the mean time for each later token. By default there is none.
        output_spread: Answers are longer or shorter by up to this share of their length.
        max_batch_tokens: The most new tokens in a step. By default the command's, or 8,192.
        accept_length: The tokens that a request gains in a step, with `speculative_tokens`.
        decode_only: Prompts arrive already cached, as on the decode side of a split deployment.
        memory_share: The share of each device's memory that the engine may use. By default the
            command's, or 0.9.
        plot: A .png, .svg or .pdf file, for throughput against each user's speed.
        home: The folder of stored measurements and models.
        **step_options: `StepModel`'s keywords, but for those of a split, such as `tp` and `ep`.
            `engine` is "vllm" by default, and the launch flags are vLLM's whatever it is.
            `command`, a `vllm serve` line, gives the model and the options. Its split is ignored.

    Returns:
        The splits that meet the limits, the best first, or the reason why none does.

    Raises:
        UsageError: An argument is invalid.
        ConfigError: The model's config cannot be read, or its architecture is not covered.

    Example:
        >>> from opperf_ml import workflows
        >>> result = workflows.plan(
        ...     "examples/small-model",
        ...     hardware="ascend-910b2",
        ...     devices=1,
        ...     input_tokens=512,
        ...     output_tokens=64,
        ...     tpot_ms=20,
        ... )
        >>> leader = result.best[0]
        >>> leader.tp, leader.tpot_us <= 20_000
        (1, True)
    """
    arguments.known_keywords(step_options, STEP_OPTIONS, plan)
    config, options, line_limits = _shared_settings(model, step_options)
    if max_batch_tokens is None:
        max_batch_tokens = line_limits.max_batch_tokens or DEFAULT_MAX_BATCH_TOKENS
    if memory_share is None:
        memory_share = line_limits.memory_share or MEMORY_SHARE
    devices = arguments.whole("devices", devices, most=_MOST_DEVICES)
    picture = checked_picture(plot)
    load = _Load(
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        output_spread=output_spread,
        max_batch_tokens=max_batch_tokens,
        accept_length=accept_length,
        decode_only=decode_only,
    )
    planner = _Planner(
        load=load,
        memory_share=arguments.positive("memory_share", memory_share, most=1),
        limits=LatencyLimits(_limit_us("ttft_ms", ttft_ms), _limit_us("tpot_ms", tpot_ms)),
        config=config,
        options=options,
        devices=devices,
        hardware=hardware,
        home=home,
    )
    result = planner.plan()
    if picture and result.candidates:
        _draw(result, picture)
    return result


def _shared_settings(
    model: GivenConfig | None, step_options: dict[str, Any]
) -> tuple[ModelConfig, DeploymentOptions, ServerLimits]:
    """Return what all splits have in common."""
    keywords = {"engine": "vllm", **checked_step_options(model, step_options)}
    if refused := keywords.keys() & {*SPLIT_OPTION_NAMES, "correction"}:
        raise UsageError(f"a plan tries every split, so it takes no `{min(refused)}=`")
    server = launched_server(model, keywords)
    if not server:
        config = read_config(required_model(model))
        return config, DeploymentOptions.from_keywords(keywords), NO_LIMITS
    unsplit = {**server.keywords, **dict.fromkeys(SPLIT_OPTION_NAMES)}
    return server.config, DeploymentOptions.from_keywords(unsplit), server.limits


def _limit_us(name: str, limit_ms: float | None) -> float:
    return math.inf if limit_ms is None else 1000 * arguments.positive(name, limit_ms)


@dataclass(frozen=True)
class _Load:
    """The keywords of `simulate` that all candidates have in common."""

    input_tokens: int
    output_tokens: int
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
class _Planner:
    """The checked arguments of `plan`, and the search that they describe."""

    config: ModelConfig
    options: DeploymentOptions
    devices: int
    load: _Load
    limits: LatencyLimits
    memory_share: float
    hardware: PathOrName | None
    home: PathOrName | None

    def plan(self) -> Plan:
        chip = Catalogue(Home.find(self.home)).hardware(self.hardware)
        tokens = self.load.longest_request_tokens
        _warn_if_too_long(self.config, tokens)
        model = Deployment.of(self.config, chip, self.options).model
        trials: list[_Trial] = []
        too_small: dict[Split, Memory] = {}
        for split in splits(model, self.devices):
            options = replace(self.options, tp=split.tp, ep=split.ep)
            try:
                deployment = Deployment.of(self.config, chip, options)
            except CutBlockError as refusal:
                log.info("%s", refusal.reason)
                continue
            memory = self._memory(deployment, max_requests=1)
            if requests_that_fit(memory, tokens):
                trials += self._try_split(deployment, memory)
            else:
                too_small[split] = memory

        candidates = [trial.candidate for trial in trials]
        best = _best_of_each_split(candidates)
        failure = None
        if not trials:
            failure = _why_none_fits(too_small, chip.name, tokens)
        elif not best:
            failure = _nearest_miss(trials, self.limits)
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

    def _memory(self, deployment: Deployment, max_requests: int) -> Memory:
        """Return the memory of a server that is launched with a candidate's flags."""
        return memory_of(
            deployment,
            memory_share=self.memory_share,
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
        step = step_model(self.config, self.hardware, self.home, asdict(deployment.options))

        def simulate_at(concurrency: int) -> Simulation:
            memory = self._memory(deployment, max_requests=concurrency)
            scenario = Scenario(step, concurrency=concurrency, memory=memory, **asdict(self.load))
            return run_scenario(scenario)

        for concurrency, run in search_concurrency(simulate_at, most, self.limits).items():
            yield _Trial(self._candidate(deployment, concurrency, run), run)

    def _candidate(self, deployment: Deployment, concurrency: int, run: Simulation) -> Candidate:
        tp = deployment.tp
        return Candidate(
            tp=tp,
            ep=deployment.ep,
            replicas=self.devices // tp,
            concurrency=concurrency,
            tokens_per_s_per_device=run.output_tokens_per_s / tp,
            low_tokens_per_s_per_device=run.slow.output_tokens_per_s / tp,
            high_tokens_per_s_per_device=run.fast.output_tokens_per_s / tp,
            ttft_us=run.median_ttft_us,
            tpot_us=run.mean_tpot_us,
            unmeasured_share=run.unmeasured_share,
            qualifies=self.limits.are_met(run),
            servers=self.devices // (tp * deployment.replicas),
            flags=self._vllm_flags(deployment, concurrency),
        )

    def _vllm_flags(self, deployment: Deployment, concurrency: int) -> str:
        pool = PoolLaunch(
            deployment=deployment,
            replicas=deployment.dp,
            max_requests=concurrency,
            max_batch_tokens=self.load.max_batch_tokens,
            max_request_tokens=self.load.longest_request_tokens,
            memory_share=self.memory_share,
        )
        return vllm_flags(self.config, pool)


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


def _why_none_fits(memories: dict[Split, Memory], hardware: str, tokens: int) -> str:
    roomiest = max(memories, key=lambda split: memories[split].kv_bytes)
    memory = memories[roomiest]
    if not memory.fits:
        return f"Even with tp {roomiest.tp} and ep {roomiest.ep}, {shortfall(memory, hardware)}"
    return (
        f"At best, with tp {roomiest.tp} and ep {roomiest.ep}, the cache holds"
        f" {memory.kv_capacity_tokens:,} of a request's {tokens:,} tokens"
    )


def _draw(result: Plan, path: Path) -> None:
    from opperf_ml.plots.steps import draw_frontier

    curves: dict[str, list[tuple[float, float, bool]]] = {}
    for candidate in result.candidates:
        # An answer of one token has no TPOT.
        user_tokens_per_s = 1e6 / (candidate.tpot_us or candidate.ttft_us)
        point = (user_tokens_per_s, candidate.tokens_per_s_per_device, candidate.qualifies)
        curves.setdefault(f"tp {candidate.tp}, ep {candidate.ep}", []).append(point)
    draw_frontier(curves, f"{result.devices} x {result.hardware}", path)
