"""The search: screen each split, pair prefill with decode, confirm the best, and bound them."""

import logging
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from opperf_ml.simulation.intervals import slowdowns_at_the_ends
from opperf_ml.simulation.schedulers.base import Role
from opperf_ml.simulation.sizing.choices import Split
from opperf_ml.simulation.sizing.goal import Goal
from opperf_ml.simulation.sizing.judge import Conditions, Trial
from opperf_ml.simulation.sizing.screening import FINALISTS, best_pools, leading_trials

log = logging.getLogger(__name__)


class End(NamedTuple):
    """What a choice's splits would need, or could serve, at one end of the steps' interval."""

    devices: int
    rate: float


@dataclass(frozen=True)
class Finalist:
    """A choice that meets the targets on all of the traffic."""

    trial: Trial
    fast: End
    slow: End | None  # None if slow steps miss the targets however light the load is.


def finalists(goal: Goal) -> list[Finalist]:
    """The best few choices, each of other splits, in no order."""
    scope = goal.workshop.scope
    screened = []
    if scope.one_pool:
        screened += best_pools(goal, scope.one_pool, lambda split: True)
    if scope.two_pools:
        screened += _best_pairs(goal)
    leading = leading_trials(goal, screened)
    confirmed = (
        # A run on all of a long log is dear, so only what may lead is tried for less than before.
        _confirmed(goal, trial, may_improve=goal.cost(trial) == goal.cost(leading[0]))
        for trial in leading
    )
    return [finalist for finalist in confirmed if finalist]


def _best_pairs(goal: Goal) -> list[Trial]:
    """Each pool is fitted alone, and only the most promising pairs are simulated together."""
    can_hand_over = goal.workshop.can_hand_over
    decodes = best_pools(goal, Role.DECODE, lambda split: can_hand_over(split, split))

    def can_feed_one(split: Split) -> bool:
        return any(can_hand_over(split, decode.choice.servers.split) for decode in decodes)

    prefills = best_pools(goal, Role.PREFILL, can_feed_one)
    guesses = [
        guess
        for prefill, decode in product(prefills, decodes)
        if can_hand_over(prefill.choice.servers.split, decode.choice.servers.split)
        and (guess := goal.join(prefill, decode))
    ]
    guesses.sort(key=lambda guess: (guess.cost, guess.choice.intricacy))
    trials = []
    for choice, cost in guesses[:FINALISTS]:
        trial = goal.refit(choice, cost, Conditions(Role.DECODE))
        outcome = goal.describe(trial) if trial else "out"
        log.info("%s, %s: %s", goal.workshop.chip.name, choice, outcome)
        if trial:
            trials.append(trial)
    return trials


def _confirmed(goal: Goal, screened: Trial, may_improve: bool) -> Finalist | None:
    log.info("%s, confirming %s, with its interval", goal.workshop.chip.name, screened.choice)
    cost = goal.cost(screened)
    on_all = Conditions(screened.role, is_screening=False)
    trial = goal.refit(screened.choice, cost, on_all, may_improve)
    if not trial:
        return None
    fast, slow = (
        goal.refit(screened.choice, cost * slowdown, Conditions(screened.role, slowdown=slowdown))
        for slowdown in slowdowns_at_the_ends(trial.fleet, trial.served)
    )
    return Finalist(
        trial=trial,
        fast=_end(trial, screened, min(fast or screened, screened, key=goal.cost)),
        slow=_end(trial, screened, max(slow, screened, key=goal.cost)) if slow else None,
    )


def _end(confirmed: Trial, screened: Trial, at_the_end: Trial) -> End:
    """An end is found on the busiest stretch, and moves the answer as far as it moved that one."""
    more_devices = at_the_end.choice.devices - screened.choice.devices
    least_devices = sum(pool.split.group_devices for pool in confirmed.choice.pools)
    rate = confirmed.rate
    if at_the_end.rate != screened.rate:
        rate = float(f"{rate * at_the_end.rate / screened.rate:.3g}")
    return End(max(confirmed.choice.devices + more_devices, least_devices), rate)
