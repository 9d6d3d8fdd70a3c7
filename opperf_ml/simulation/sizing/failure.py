"""Saying why a search found nothing."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from opperf_ml.core.errors import counted
from opperf_ml.hardware.profile import GIB
from opperf_ml.llm.memory import Memory, shortfall
from opperf_ml.simulation.schedulers.base import Role
from opperf_ml.simulation.sizing.choices import MOST_DEVICES, FleetChoice, PoolChoice, Scope, Split
from opperf_ml.simulation.sizing.demand import longest_request_tokens
from opperf_ml.simulation.sizing.judge import Judge, Judges
from opperf_ml.simulation.sizing.prospects import Survey
from opperf_ml.simulation.sizing.targets import Latencies

_LONELY_REQUESTS = 1000
_LONELY_GAP_US = 1e10  # Nearly three hours, so that each request has ended before the next.


def why_nothing_serves(judges: Judges, role: Role, survey: Survey) -> str:
    workshop = judges.workshop
    longest = longest_request_tokens(judges.demand.sample)
    if survey.runnable:
        return _why_too_slow(_lonely_judge(judges, role), survey)
    if survey.too_small:
        return why_none_fits(survey.too_small, workshop.chip.name, longest)
    if survey.refused:
        return why_none_starts(survey.refused)
    return _why_no_split(workshop.scope)


def why_none_starts(refused: Mapping[Split, str]) -> str:
    split, refusal = next(iter(refused.items()))
    return f"No split would start. With {split}, {refusal}"


def _why_no_split(scope: Scope) -> str:
    degrees = " and ".join(f"{name} {degree}" for name, degree in scope.fixed_degrees.items())
    reason = f"No split with {degrees} lies evenly on the devices: ep must be 1 or a multiple of tp"
    if scope.most_devices < MOST_DEVICES:
        return f"{reason}, and one server may take at most {counted(scope.most_devices, 'device')}"
    return reason


def why_none_fits(memories: Mapping[Split, Memory], hardware: str, tokens: int) -> str:
    roomiest = max(memories, key=lambda split: memories[split].kv_bytes)
    memory = memories[roomiest]
    degrees = f"tp {roomiest.tp} and ep {roomiest.ep}"
    if roomiest.pp > 1:
        degrees += f" in {roomiest.pp} pipeline stages"
    if not memory.fits:
        return f"Even with {degrees}, {shortfall(memory, hardware)}"
    if memory.request_bytes(tokens) <= memory.kv_bytes:
        return (
            f"Even with {degrees}, the model does not fit on {hardware} with room to spare: it"
            f" leaves {memory.kv_bytes / GIB:.2f} GiB of cache, so it may well not start"
        )
    return (
        f"At best, with {degrees}, the cache holds {memory.kv_capacity_tokens:,} of a request's"
        f" {tokens:,} tokens"
    )


def _lonely_judge(judges: Judges, role: Role) -> Judge:
    """A judge of requests from all over the traffic, which never meet each other."""
    sample = judges.demand.sample
    count = min(len(sample), _LONELY_REQUESTS)
    traffic = sample.shuffled(stream=0).stretch(0, count)
    return Judge(
        workshop=judges.workshop,
        role=role,
        traffic=replace(traffic, arrival_us=_LONELY_GAP_US * np.arange(count)),
        rate=0.0,
        longest_request_tokens=longest_request_tokens(sample),
        targets=judges.demand.targets,
    )


def _why_too_slow(judge: Judge, survey: Survey) -> str:
    targets = judge.targets
    alone = dict(_latencies_alone(judge, survey))
    if not alone:
        return "No split has room for the longest request beside a step's activations"
    nearest = min(alone, key=lambda split: targets.worst_ratio(alone[split]))
    times_us = dict(zip(("TTFT", "TPOT"), alone[nearest], strict=True))
    misses = [
        f"its {targets.name} {name} of {times_us[name] / 1000:,.1f} ms is {ratio - 1:.0%} over"
        " the target"
        for name, ratio in targets.ratios(alone[nearest]).items()
        if ratio > 1
    ]
    if misses:
        return (
            f"No number of devices would do. The nearest is {nearest}, and even when it serves one"
            f" request at a time, {' and '.join(misses)}"
        )
    if not judge.workshop.scope.one_pool:
        return "No two pools that can pass caches fit on the devices and meet the targets"
    return (
        f"A request meets the targets alone at {nearest}, but no fleet of up to {MOST_DEVICES:,}"
        " devices meets them under this load"
    )


def _latencies_alone(judge: Judge, survey: Survey) -> Iterator[tuple[Split, Latencies]]:
    budgets = sorted(judge.workshop.budgets(judge.role), reverse=True)
    for split in survey.runnable:
        choices = (FleetChoice(PoolChoice(split, 1, budget)) for budget in budgets)
        if choice := next(filter(judge.fits, choices), None):
            yield split, judge.latencies(choice)
