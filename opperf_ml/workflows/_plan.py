"""Choosing a split and a concurrency for a number of devices."""

import logging
import math
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from opperf_ml.core import arguments
from opperf_ml.core.errors import UsageError
from opperf_ml.core.files import PathOrName
from opperf_ml.core.home import Home
from opperf_ml.engines.vllm_flags import serve_flags
from opperf_ml.llm.config import GivenConfig, read_config, size
from opperf_ml.llm.deployment import Deployment
from opperf_ml.llm.memory import MEMORY_SHARE, Memory, memory_of, shortfall
from opperf_ml.llm.options import SPLIT_OPTION_NAMES, DeploymentOptions
from opperf_ml.query.catalogue import Catalogue
from opperf_ml.simulation.run import Simulation, simulate
from opperf_ml.simulation.search import Limits, most_requests, over_concurrency, splits
from opperf_ml.simulation.traffic import Traffic
from opperf_ml.workflows._arguments import checked_picture, checked_step_options, step_model

log = logging.getLogger(__name__)

_MOST_DEVICES = 4096


@dataclass(frozen=True)
class Candidate:
    tp: int
    ep: int
    replicas: int  # Of `tp` devices each. Groups of ep / tp share their experts.
    concurrency: int  # For each replica.
    tokens_per_s_per_device: float
    low_tokens_per_s_per_device: float  # The 90% interval.
    high_tokens_per_s_per_device: float
    ttft_us: float
    tpot_us: float
    unmeasured_share: float
    qualifies: bool
    servers: int
    flags: str  # For each server's `vllm serve`.


@dataclass(frozen=True)
class Plan:
    hardware: str
    devices: int
    best: list[Candidate]  # Each split's best that meets the limits, the leader first.
    tied: int  # How many of them, the leader included, are within each other's intervals.
    failure: str | None  # Why `best` is empty.
    do_not_fit: list[dict[str, int]]
    candidates: list[Candidate] = field(repr=False)  # All that were simulated.


def plan(
    model: GivenConfig | None = None,
    *,
    devices: int,
    input_tokens: int,
    output_tokens: int,
    hardware: PathOrName | None = None,
    ttft_ms: float | None = None,
    tpot_ms: float | None = None,
    output_spread: float = 0.2,
    max_batch_tokens: int = 8192,
    accept_length: float = 1.0,
    decode_only: bool = False,
    memory_share: float = MEMORY_SHARE,
    plot: PathOrName | None = None,
    home: PathOrName | None = None,
    **step_options: Any,
) -> Plan:
    """Rank every split by output tokens a second for each device. `step_options` are `StepModel`'s keywords."""
    options = {"engine": "vllm", **checked_step_options(model, step_options)}
    if chosen := options.keys() & {*SPLIT_OPTION_NAMES, "correction"}:
        raise UsageError(f"a plan tries every split, so it takes no `{min(chosen)}=`")
    devices, picture = (
        arguments.whole("devices", devices, most=_MOST_DEVICES),
        checked_picture(plot),
    )
    sample = Traffic.of(1, None, None, input_tokens, output_tokens, 1, 0).with_outputs_spread(
        output_spread, 0
    )
    tokens = int(sample.input_tokens[0]) + math.ceil(
        output_tokens * (1 + output_spread)
    )  # Of the longest request.
    share, given = (
        arguments.positive("memory_share", memory_share, most=1),
        {"ttft_ms": ttft_ms, "tpot_ms": tpot_ms},
    )
    limits = Limits(
        *(
            math.inf if ms is None else 1000 * arguments.positive(name, ms)
            for name, ms in given.items()
        )
    )
    settings, chip = read_config(model or {}), Catalogue(Home.find(home)).hardware(hardware)
    if tokens > (positions := size(settings, "max_position_embeddings", 0)) > 0:
        log.warning(
            "warning: requests have up to %d tokens, and the model's config allows %d",
            tokens,
            positions,
        )
    load: dict[str, Any] = {
        "input_tokens": input_tokens,
        "output_tokens": output_tokens,
        "decode_only": decode_only,
    }
    load |= {
        "max_batch_tokens": max_batch_tokens,
        "accept_length": accept_length,
        "output_spread": output_spread,
    }
    candidates, too_small, runs = list[Candidate](), dict[tuple[int, int], Memory](), []
    for tp, ep in splits(
        Deployment.of(settings, chip, DeploymentOptions(**options)).model, devices
    ):
        on = Deployment.of(settings, chip, DeploymentOptions(tp, ep, **options))
        if not (most := most_requests(memory := memory_of(on, share), tokens)):
            too_small[tp, ep] = memory
            continue
        most = min(
            most, max(arguments.whole("max_batch_tokens", max_batch_tokens) // on.decode_tokens, 1)
        )
        log.info("trying tp %d, ep %d", tp, ep)
        step = step_model(settings, hardware, home, dict(options, tp=tp, ep=ep))
        serve = partial(simulate, step, memory=memory, **load)
        for concurrency, run in over_concurrency(serve, most, limits).items():
            flags = serve_flags(settings, on, concurrency, max_batch_tokens, tokens, share)
            runs.append(run)
            candidates.append(_candidate(on, devices, concurrency, run, limits.are_met(run), flags))
    ranked = sorted(
        (each for each in candidates if each.qualifies),
        key=lambda each: -each.tokens_per_s_per_device,
    )
    best = [
        each
        for each in ranked
        if each is next(one for one in ranked if (one.tp, one.ep) == (each.tp, each.ep))
    ]
    tied = sum(
        each.high_tokens_per_s_per_device >= best[0].low_tokens_per_s_per_device for each in best
    )
    failure = (
        None
        if best
        else _missed(candidates, runs, limits)
        if runs
        else _too_small(too_small, chip.name, tokens)
    )
    if picture and candidates:
        _draw(candidates, f"{devices} x {chip.name}", picture)
    do_not_fit = [
        {"tp": tp, "ep": ep, "weights_bytes": each.weights_bytes}
        for (tp, ep), each in too_small.items()
    ]
    return Plan(chip.name, devices, best, tied, failure, do_not_fit, candidates)


def _candidate(
    on: Deployment, devices: int, concurrency: int, run: Simulation, qualifies: bool, flags: str
) -> Candidate:
    rates = [each.output_tokens_per_s / on.tp for each in (run, run.slow, run.fast)]
    figures = run.median_ttft_us, run.mean_tpot_us, run.unmeasured_share
    servers = devices // (on.tp * on.replicas)
    return Candidate(
        on.tp,
        on.ep,
        devices // on.tp,
        concurrency,
        rates[0],
        rates[1],
        rates[2],
        *figures,
        qualifies,
        servers,
        flags,
    )


def _missed(candidates: list[Candidate], runs: list[Simulation], limits: Limits) -> str:
    nearest, run = min(
        zip(candidates, runs, strict=True), key=lambda pair: max(limits.loads(pair[1]).values())
    )
    times_us = {"TTFT": nearest.ttft_us, "TPOT": nearest.tpot_us}
    misses = [
        f"its {name} of {times_us[name] / 1000:,.1f} ms is {load - 1:.0%} over the limit"
        for name, load in limits.loads(run).items()
        if load > 1
    ]
    return f"The nearest is tp {nearest.tp}, ep {nearest.ep} at concurrency {nearest.concurrency}: {' and '.join(misses)}"


def _too_small(memories: dict[tuple[int, int], Memory], hardware: str, tokens: int) -> str:
    (tp, ep), memory = max(memories.items(), key=lambda item: item[1].kv_bytes)
    if memory.fits:
        held = f"{memory.kv_capacity_tokens:,} of a request's {tokens:,} tokens"
        return f"At best, with tp {tp} and ep {ep}, the cache holds {held}"
    return f"Even with tp {tp} and ep {ep}, {shortfall(memory, hardware)}"


def _draw(candidates: list[Candidate], title: str, path: Path) -> None:
    from opperf_ml.plots.steps import draw_frontier

    curves: dict[str, list[tuple[float, float, bool]]] = {}
    for each in candidates:
        point = 1e6 / (each.tpot_us or each.ttft_us), each.tokens_per_s_per_device, each.qualifies
        curves.setdefault(f"tp {each.tp}, ep {each.ep}", []).append(point)
    draw_frontier(curves, title, path)
