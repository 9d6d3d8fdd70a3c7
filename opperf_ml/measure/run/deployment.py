"""Measuring every op of one deployment, with the time going where it most lowers the doubt about a step."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field

import numpy as np

from opperf_ml.bundle.bundle import Bundle
from opperf_ml.core.errors import DeviceError, UsageError
from opperf_ml.data.store import Store
from opperf_ml.hardware import Hardware
from opperf_ml.llm.typical_shapes import Demand, demands
from opperf_ml.measure.run.candidates import Plan
from opperf_ml.measure.run.fleet import Fleet
from opperf_ml.measure.run.options import Options
from opperf_ml.measure.run.session import Collected, Session
from opperf_ml.ops import FAMILIES, Family

log = logging.getLogger(__name__)

# Shares of the time: a first turn for every op, each later turn, and timing held-out shapes again.
_FIRST_TURNS, _TURN, _NOISE = 0.5, 0.08, 0.04
_OWN_SHARE = 0.9  # Of an op's importance, for the deployment's own shapes.
_UNKNOWN_ERROR_PCT = 30.0


@dataclass
class DeploymentRows:
    collected: dict[str, Collected] = field(default_factory=dict)
    # By op and regime, why some or all of its shapes were not measured. The regime "" is all of them.
    reasons: dict[tuple[str, str], str] = field(default_factory=dict)


def measure_deployment(
    fleet: Fleet,
    hardware: Hardware,
    store: Store,
    options: Options,
    base_of: Callable[[Family], Bundle | None],
) -> DeploymentRows:
    assert options.minutes
    deadline, wanted, found = (
        time.monotonic() + 60 * options.minutes,
        demands(options.deployments(hardware)),
        DeploymentRows(),
    )
    with ExitStack() as locks:
        sessions, plans = dict[str, Session](), dict[str, Plan]()
        for op in (
            name for name in FAMILIES if name in wanted
        ):  # One order, so that two runs cannot deadlock.
            try:
                session = Session(
                    fleet, FAMILIES[op], hardware, store, options, base_of(FAMILIES[op]), wanted[op]
                )
                session.announce()
                locks.enter_context(session.exclusive())
                sessions[op], plans[op] = session, session.planner.plan()
                found.reasons |= _reasons(FAMILIES[op], plans[op])
            except (DeviceError, UsageError) as error:
                found.reasons[op, ""] = str(error)
        if not sessions:
            raise DeviceError(
                f"none of the model's ops can be measured here: {next(iter(found.reasons.values()))}"
            )
        weights = _time_shares(plans, wanted)
        shares, seconds = (
            {op: float(each.sum()) for op, each in weights.items()},
            max(deadline - time.monotonic(), 1.0),
        )
        first = {op: (share + 1 / len(shares)) / 2 for op, share in shares.items()}
        unfinished = set(sessions)

        def turn(op: str, until: float) -> None:
            try:
                if not sessions[op].measure_until(until):
                    unfinished.discard(op)
            except DeviceError as error:
                found.reasons[op, ""] = str(error)
                unfinished.discard(op)

        for op, session in sessions.items():
            session.begin(
                plans[op].favouring(session.family, weights[op], _OWN_SHARE), first[op] * seconds
            )
            turn(op, time.monotonic() + _FIRST_TURNS * first[op] * seconds)
        while unfinished and (now := time.monotonic()) < (end := deadline - _NOISE * seconds) - 1:
            turn(
                max(sorted(unfinished), key=lambda op: _gain(sessions[op], shares[op])),
                min(now + _TURN * seconds, end),
            )
        for op, session in sessions.items():
            if (op, "") not in found.reasons:
                session.finish(max(deadline, time.monotonic() + _NOISE * seconds / len(sessions)))
            found.collected[op] = session.collected()
    return found


def _gain(session: Session, share: float) -> float:
    """How fast one more second lowers the variance of a step, where an op's error falls as the root of its time."""
    return (share * (session.chooser.error_pct or _UNKNOWN_ERROR_PCT)) ** 2 / max(
        session.busy_s, 0.1
    )


def _time_shares(plans: Mapping[str, Plan], wanted: Mapping[str, Demand]) -> dict[str, np.ndarray]:
    """Each measurable shape's share of a typical step. The times come from the probes, since no model may be read."""
    spent = {}
    for op, plan in plans.items():
        measurable = {id(job) for job in plan.candidates}
        spent[op] = wanted[op].calls * [
            plan.costs.latency_us(job) * (id(job) in measurable) for job in plan.demanded
        ]
    step_us = np.maximum(sum(each.sum(axis=1, keepdims=True) for each in spent.values()), 1e-9)
    summed = {op: (each / step_us).sum(axis=0) for op, each in spent.items()}
    return {op: each / max(sum(map(np.sum, summed.values())), 1e-9) for op, each in summed.items()}


def _reasons(family: Family, plan: Plan) -> dict[tuple[str, str], str]:
    measurable, causes = {id(job) for job in plan.candidates}, dict[str, Counter[str]]()
    for job in (each for each in plan.demanded if id(each) not in measurable):
        slow = "too slow for the time given; raise `max_latency_ms=`"
        cause = job.objection or (
            "every probe of it failed" if job.regime in plan.costs.broken else slow
        )
        causes.setdefault(family.regime(job.shape), Counter())[cause] += 1
    return {(family.name, regime): each.most_common(1)[0][0] for regime, each in causes.items()}
