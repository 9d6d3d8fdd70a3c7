"""Screening the splits for one pool, from the smallest up, with the best so far as the bar."""

import logging
import math
from collections.abc import Callable, Sequence
from itertools import groupby

from opperf_ml.simulation.schedulers.base import Role
from opperf_ml.simulation.sizing.choices import Split
from opperf_ml.simulation.sizing.goal import Goal
from opperf_ml.simulation.sizing.judge import Conditions, Trial
from opperf_ml.simulation.sizing.prospects import Prospect, prospect_of, survey

log = logging.getLogger(__name__)

FINALISTS = 3
_MOST_COST_OVER_LEADER = 1.5  # A choice that costs more is no runner-up.
_JUST_UNDER = 0.999
_PROGRESS_OF_ROLES = {Role.WHOLE: "", Role.PREFILL: "prefill at ", Role.DECODE: "decode at "}


def best_pools(goal: Goal, role: Role, is_wanted: Callable[[Split], bool]) -> list[Trial]:
    """The leading trials among the usual splits, or as a last resort, among the others."""
    screening = _Screening(goal, role, is_wanted)
    screening.try_each(screening.is_usual)
    if not screening.leading:
        screening.try_each(lambda split: True)
    return screening.leading


def leading_trials(goal: Goal, trials: Sequence[Trial]) -> list[Trial]:
    """The leader and its runners-up."""
    ranked = sorted(trials, key=lambda trial: (goal.cost(trial), trial.choice.intricacy))
    return [
        trial
        for trial in ranked[:FINALISTS]
        if goal.cost(trial) <= _MOST_COST_OVER_LEADER * goal.cost(ranked[0])
    ]


class _Screening:
    def __init__(self, goal: Goal, role: Role, is_wanted: Callable[[Split], bool]) -> None:
        self.leading: list[Trial] = []
        self._goal = goal
        self._role = role
        self._memories = survey(goal.workshop, goal.judges.demand, role).runnable
        self._splits = sorted(filter(is_wanted, self._memories), key=_size)
        self._tried: dict[Split, Prospect] = {}

    def is_usual(self, split: Split) -> bool:
        """TP stays inside a machine, since the network is slow and the least measured.

        More pipeline stages give only room. So they are for a split that does not fit in fewer, or
        that does well in fewer and lacks cache there.
        """
        if split.tp > self._goal.workshop.chip.node_devices:
            return False
        shallower = [
            other
            for other in self._splits
            if (other.tp, other.ep) == (split.tp, split.ep) and other.pp < split.pp
        ]
        if not shallower:
            return True
        does_well = any(trial.choice.servers.split == shallower[-1] for trial in self.leading)
        return does_well and self._tried[shallower[-1]].lacks_cache

    def try_each(self, is_admitted: Callable[[Split], bool]) -> None:
        """Splits of one size are tried together, the most promising first."""
        for _, of_one_size in groupby(self._splits, key=_size):
            prospects = [
                self._prospect(split)
                for split in of_one_size
                if split not in self._tried and is_admitted(split) and self._is_affordable(split)
            ]
            for prospect in sorted(prospects, key=lambda prospect: -prospect.ideal_rate):
                self._try(prospect)

    def _is_affordable(self, split: Split) -> bool:
        return self._goal.least_cost(split) <= self._cost_to_beat(split)

    def _cost_to_beat(self, split: Split) -> float:
        if not self.leading:
            return math.inf
        leader = self.leading[0]
        if split.pp > leader.choice.servers.split.pp:  # More stages have to win outright.
            return _JUST_UNDER * self._goal.cost(leader)
        if len(self.leading) == FINALISTS:
            return _JUST_UNDER * self._goal.cost(self.leading[-1])
        return _MOST_COST_OVER_LEADER * self._goal.cost(leader)

    def _prospect(self, split: Split) -> Prospect:
        goal = self._goal
        return prospect_of(
            goal.workshop, goal.judges.demand, self._role, split, self._memories[split]
        )

    def _try(self, prospect: Prospect) -> None:
        goal = self._goal
        split = prospect.split
        self._tried[split] = prospect
        trial = goal.fit_pool(prospect, Conditions(self._role), self._cost_to_beat(split))
        if trial:
            self.leading = leading_trials(goal, [*self.leading, trial])
        outcome = goal.describe(trial) if trial else "out"
        log.info(
            "%s, %s%s: %s", goal.workshop.chip.name, _PROGRESS_OF_ROLES[self._role], split, outcome
        )


def _size(split: Split) -> tuple[int, int]:
    """Pipelines are slow to simulate, so they come when there is a leader to beat."""
    return split.pp, split.group_devices
