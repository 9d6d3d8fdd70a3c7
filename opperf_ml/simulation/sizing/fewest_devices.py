"""The goal of serving a given rate on the fewest devices."""

import math
from functools import partial

from opperf_ml.core.constants import assumed
from opperf_ml.core.errors import counted
from opperf_ml.core.rounding import ceil_div
from opperf_ml.simulation.sizing.choices import MOST_DEVICES, FleetChoice, PoolChoice, Split
from opperf_ml.simulation.sizing.goal import MOST_SHARE_OF_IDEAL, USUAL_SHARE_OF_IDEAL, Goal, Guess
from opperf_ml.simulation.sizing.judge import Conditions, Judge, Judges, Trial
from opperf_ml.simulation.sizing.ladder import Rungs, lowest_rung, lowest_rung_of_any
from opperf_ml.simulation.sizing.prospects import Prospect
from opperf_ml.simulation.sizing.request_limit import with_best_limit

_MOST_OVER_LIKELY = assumed(
    8, "A fleet keeps up on at most this many times the groups that its mean request calls for."
)


class FewestDevices(Goal):
    """A rung is a number of groups."""

    def __init__(self, judges: Judges, rate: float | None) -> None:
        super().__init__(judges)
        self._rate = rate

    def cost(self, trial: Trial) -> float:
        return trial.choice.devices

    def least_cost(self, split: Split) -> float:
        return split.group_devices

    def describe(self, trial: Trial) -> str:
        return counted(trial.choice.devices, "device")

    def fit_pool(
        self, prospect: Prospect, conditions: Conditions, most_cost: float
    ) -> Trial | None:
        judge = self.judges.at(self._rate, conditions)
        split = prospect.split
        ideal_groups = judge.rate / prospect.ideal_rate
        likely = math.ceil(ideal_groups / USUAL_SHARE_OF_IDEAL)
        most_groups = _most_groups(judge, likely, split.group_devices, min(most_cost, MOST_DEVICES))
        if ideal_groups / MOST_SHARE_OF_IDEAL > most_groups:
            return None

        def attempt(budget: int, groups: int) -> Trial | None:
            return with_best_limit(judge, FleetChoice(PoolChoice(split, groups, budget)))

        rungs = Rungs(1, likely, most_groups)
        return lowest_rung_of_any(attempt, self.workshop.budgets(conditions.role), rungs)

    def join(self, prefill: Trial, decode: Trial) -> Guess:
        choice = FleetChoice(decode.choice.servers, prefill.choice.servers)
        return Guess(choice, choice.devices)

    def refit(
        self, choice: FleetChoice, cost: float, conditions: Conditions, may_improve: bool = True
    ) -> Trial | None:
        """Grow the pools together until the targets are met, and then trim each in turn."""
        judge = self.judges.at(self._rate, conditions)
        trial = _grown(judge, choice, cost / choice.devices, may_improve)
        if trial and may_improve:
            for pool_number in range(len(choice.pools)):
                trial = _trimmed(judge, trial, pool_number)
        return trial


def _most_groups(judge: Judge, likely: int, group_devices: int, most_devices: float) -> int:
    """Once every request can have a group to itself, more groups make none faster.

    They may still be needed to keep up, where no target bounds how long a request takes.
    """
    useful = max(judge.most_in_flight, _MOST_OVER_LIKELY * likely)
    return min(int(most_devices // group_devices), useful)


def _grown(
    judge: Judge, choice: FleetChoice, likely_growth: float, may_shrink: bool
) -> Trial | None:
    """A rung is the groups of the pool that has most, and the other keeps in proportion."""
    groups = max(choice.groups)

    def attempt(rung: int) -> Trial | None:
        scaled = [ceil_div(count * rung, groups) for count in choice.groups]
        return with_best_limit(judge, choice.with_groups(scaled))

    likely = round(groups * likely_growth)
    most_groups = _most_groups(judge, likely, ceil_div(choice.devices, groups), MOST_DEVICES)
    return lowest_rung(
        attempt, Rungs(1 if may_shrink else likely, likely, max(most_groups, groups))
    )


def _trimmed(judge: Judge, trial: Trial, pool_number: int) -> Trial:
    fewer = trial.choice.groups[pool_number] - 1
    attempt = partial(_with_pool_of, judge, trial.choice, pool_number)
    return lowest_rung(attempt, Rungs(1, fewer, fewer)) or trial


def _with_pool_of(judge: Judge, choice: FleetChoice, pool_number: int, count: int) -> Trial | None:
    groups = choice.groups
    groups[pool_number] = count
    return with_best_limit(judge, choice.with_groups(groups))
