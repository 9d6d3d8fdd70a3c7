"""Measuring all the ops of one deployment in a given time.

The ops take turns on the devices. Each has a first turn, and every later one goes to the op whose
measuring most lowers the doubt about the time of a step.
"""

import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np

from opperf_ml.bundle.bundle import Bundle
from opperf_ml.core.errors import DeviceError, UsageError
from opperf_ml.llm.typical_shapes import Demand, demands
from opperf_ml.measure.run.candidates import Candidates
from opperf_ml.measure.run.sampling_run import NOISE_TIME_SHARE, SamplingRun
from opperf_ml.measure.run.session import Collected, Session, Setup
from opperf_ml.ops import FAMILIES, Family

EVERY_REGIME = ""
# By op and regime, why shapes were not measured. A reason for a whole op is under `EVERY_REGIME`.
Reasons = dict[tuple[str, str], str]

_FIRST_TURNS_TIME_SHARE = 0.5  # For the first turns of all the ops together.
_LATER_TURN_TIME_SHARE = 0.08
_SHORTEST_TURN_S = 1
_SHORTEST_RUN_S = 1.0  # Even if finding the candidates took all the time.
_DEMANDED_SHARE = 0.9  # Of an op's importance, for the deployment's own shapes.
_UNKNOWN_ERROR_PCT = 30.0  # An op's error, until it has enough shapes to tell.
_LEAST_BUSY_S = 0.1


@dataclass(frozen=True)
class DeploymentRows:
    """Each measured op's rows, and the reasons for whatever was not measured."""

    collected: dict[str, Collected]
    reasons: Reasons


def measure_deployment(setup: Setup, base_of: Callable[[Family], Bundle | None]) -> DeploymentRows:
    """Measure the ops of the model in `setup.options`, for the minutes given there.

    `base_of` gives the model of an op that will be adapted, if there is one.

    Raises:
        DeviceError: None of the ops can be measured.
    """
    assert setup.options.minutes
    deadline = time.monotonic() + 60 * setup.options.minutes
    demand_of = demands(setup.options.deployments(setup.hardware))
    turns = _Turns(deadline)
    with ExitStack() as locks:
        for op, family in FAMILIES.items():  # In one order, so that two runs cannot deadlock.
            if op not in demand_of:
                continue
            try:
                session = Session(setup, family, base_of(family), demand_of[op])
                session.announce()
                locks.enter_context(session.exclusive())
                turns.add(session, session.find_candidates())
            except (DeviceError, UsageError) as error:
                turns.reasons[op, EVERY_REGIME] = str(error)
        return turns.measure(demand_of)


class _Turns:
    """Shares the time until a deadline among the sessions of several ops."""

    def __init__(self, deadline: float) -> None:
        self.reasons: Reasons = {}
        self._deadline = deadline
        self._sessions: dict[str, Session] = {}
        self._candidates: dict[str, Candidates] = {}
        self._runs: dict[str, SamplingRun] = {}
        self._unfinished: set[str] = set()

    def add(self, session: Session, candidates: Candidates) -> None:
        op = session.family.name
        self._sessions[op] = session
        self._candidates[op] = candidates
        self._unfinished.add(op)
        self.reasons |= _reasons_for_gaps(candidates)

    def measure(self, demand_of: Mapping[str, Demand]) -> DeploymentRows:
        if not self._sessions:
            first_reason = next(iter(self.reasons.values()))
            raise DeviceError(f"none of the model's ops can be measured here: {first_reason}")
        shape_shares = _shares_of_a_step(self._candidates, demand_of)
        op_shares = {op: float(shares.sum()) for op, shares in shape_shares.items()}
        total_s = max(self._deadline - time.monotonic(), _SHORTEST_RUN_S)
        for op in self._sessions:
            # Halfway between the op's share of a step and an equal share.
            time_share = (op_shares[op] + 1 / len(op_shares)) / 2
            self._first_turn(op, shape_shares[op], time_share * total_s)
        self._later_turns(op_shares, total_s)
        return DeploymentRows(self._finish(total_s), self.reasons)

    def _first_turn(self, op: str, shape_shares: np.ndarray, expected_s: float) -> None:
        candidates = self._candidates[op].favouring_demanded(shape_shares, _DEMANDED_SHARE)
        self._runs[op] = self._sessions[op].start_sampling(candidates, expected_s)
        self._turn(op, until=time.monotonic() + _FIRST_TURNS_TIME_SHARE * expected_s)

    def _later_turns(self, op_shares: Mapping[str, float], total_s: float) -> None:
        end = self._deadline - NOISE_TIME_SHARE * total_s
        while self._unfinished:
            now = time.monotonic()
            if now >= end - _SHORTEST_TURN_S:
                return
            gains = {op: _gain(self._runs[op], op_shares[op]) for op in sorted(self._unfinished)}
            neediest = max(gains, key=lambda op: gains[op])
            self._turn(neediest, until=min(now + _LATER_TURN_TIME_SHARE * total_s, end))

    def _turn(self, op: str, until: float) -> None:
        try:
            has_more = self._runs[op].measure_until(until)
        except DeviceError as error:
            self.reasons[op, EVERY_REGIME] = str(error)
            has_more = False
        if not has_more:
            self._unfinished.discard(op)

    def _finish(self, total_s: float) -> dict[str, Collected]:
        """Give each op its time for the noise floor, even past the deadline, and collect it."""
        noise_s = NOISE_TIME_SHARE * total_s / len(self._runs)
        collected = {}
        for op, run in self._runs.items():
            if (op, EVERY_REGIME) not in self.reasons:
                run.finish(max(self._deadline, time.monotonic() + noise_s))
            collected[op] = self._sessions[op].collect(run.measured, run.busy_s)
        return collected


def _gain(run: SamplingRun, share_of_step: float) -> float:
    """How much one more second on an op lowers the variance of a step's time.

    This takes an op's error to fall as the square root of the time spent measuring it.
    """
    error_pct = run.sampler.error_pct or _UNKNOWN_ERROR_PCT
    return (share_of_step * error_pct) ** 2 / max(run.busy_s, _LEAST_BUSY_S)


def _shares_of_a_step(
    candidates_of: Mapping[str, Candidates], demand_of: Mapping[str, Demand]
) -> dict[str, np.ndarray]:
    """By op, each demanded shape's share of a typical step, or 0 if it cannot be measured.

    The shares add up to 1. The times come from the probes, since no model may be read.
    """
    spent_us = {}  # By op, [batches, shapes].
    for op, candidates in candidates_of.items():
        latency_us = [
            candidates.costs.latency_us(job) if candidates.can_train_on(job) else 0.0
            for job in candidates.demanded
        ]
        spent_us[op] = demand_of[op].calls * latency_us
    step_us = sum(op_us.sum(axis=1, keepdims=True) for op_us in spent_us.values())
    step_us = np.maximum(step_us, 1e-9)
    over_batches = {op: (op_us / step_us).sum(axis=0) for op, op_us in spent_us.items()}
    total = max(sum(shares.sum() for shares in over_batches.values()), 1e-9)
    return {op: shares / total for op, shares in over_batches.items()}


def _reasons_for_gaps(candidates: Candidates) -> Reasons:
    """For each regime with demanded shapes that cannot be measured, the commonest cause."""
    family = candidates.family
    causes: dict[str, Counter[str]] = {}
    for job in candidates.demanded:
        if candidates.can_train_on(job):
            continue
        if job.objection:
            cause = job.objection
        elif job.regime in candidates.costs.broken:
            cause = "every probe of it failed"
        else:
            cause = "too slow for the time given; raise `max_latency_ms=`"
        causes.setdefault(family.regime(job.shape), Counter())[cause] += 1

    reasons = {}
    for regime, counts in causes.items():
        [(commonest, _)] = counts.most_common(1)
        reasons[family.name, regime] = commonest
    return reasons
