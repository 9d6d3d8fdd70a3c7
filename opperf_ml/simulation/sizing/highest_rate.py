"""The goal of serving the highest rate on given devices."""

import math

from opperf_ml.simulation.schedulers.base import Role
from opperf_ml.simulation.sizing.choices import FleetChoice, PoolChoice, Split
from opperf_ml.simulation.sizing.goal import MOST_SHARE_OF_IDEAL, USUAL_SHARE_OF_IDEAL, Goal, Guess
from opperf_ml.simulation.sizing.judge import Conditions, Trial
from opperf_ml.simulation.sizing.ladder import Rungs, lowest_rung, lowest_rung_of_any
from opperf_ml.simulation.sizing.prospects import Prospect
from opperf_ml.simulation.sizing.request_limit import with_best_limit

_RATE_STEP = 1.02
# A fleet that misses its targets at this share of the expected rate is all but idle.
_LEAST_SHARE = 0.002
_MOST_GAIN = 4  # Of faster steps, or of all the traffic, over what was screened.


class HighestRate(Goal):
    """A rung is a step down in the rate. The cost is the devices for each request a second."""

    def cost(self, trial: Trial) -> float:
        return self._charged_devices(trial.choice, trial.role) / trial.rate

    def least_cost(self, split: Split) -> float:
        return 0.0

    def describe(self, trial: Trial) -> str:
        return f"{trial.rate:g} requests a second on {trial.choice.devices} of the devices"

    def fit_pool(
        self, prospect: Prospect, conditions: Conditions, most_cost: float
    ) -> Trial | None:
        split = prospect.split
        devices = self._devices if self._is_whole_fleet(conditions.role) else self._devices // 2
        groups = max(devices // split.group_devices, 1)
        ideal_rate = groups * prospect.ideal_rate

        def choice_with(budget: int) -> FleetChoice:
            return FleetChoice(PoolChoice(split, groups, budget))

        def attempt(budget: int, rung: int) -> Trial | None:
            return with_best_limit(self.judges.at(_rate_at(rung), conditions), choice_with(budget))

        budgets = self.workshop.budgets(conditions.role)
        least_rate = self._charged_devices(choice_with(budgets[0]), conditions.role) / most_cost
        rungs = Rungs(
            lowest=_rung_of(MOST_SHARE_OF_IDEAL * ideal_rate),
            likely=_rung_of(USUAL_SHARE_OF_IDEAL * ideal_rate),
            highest=_rung_of(max(least_rate, _LEAST_SHARE * ideal_rate)),
        )
        return lowest_rung_of_any(attempt, budgets, rungs)

    def join(self, prefill: Trial, decode: Trial) -> Guess | None:
        """Share out the devices so that the slower pool is as fast as it can be."""
        choice = FleetChoice(decode.choice.servers, prefill.choice.servers)
        decode_size, prefill_size = (pool.split.group_devices for pool in choice.pools)
        rates = {}
        for decode_groups in range(1, (self._devices - prefill_size) // decode_size + 1):
            prefill_groups = (self._devices - decode_groups * decode_size) // prefill_size
            rates[decode_groups, prefill_groups] = min(
                decode.rate * decode_groups / decode.choice.servers.groups,
                prefill.rate * prefill_groups / prefill.choice.servers.groups,
            )
        if not rates:
            return None
        groups = max(rates, key=lambda groups: rates[groups])
        return Guess(choice.with_groups(groups), self._devices / rates[groups])

    def refit(
        self, choice: FleetChoice, cost: float, conditions: Conditions, may_improve: bool = True
    ) -> Trial | None:
        rate = self._devices / cost

        def attempt(rung: int) -> Trial | None:
            return with_best_limit(self.judges.at(_rate_at(rung), conditions), choice)

        most_rate = _MOST_GAIN * rate if may_improve else rate
        rungs = Rungs(_rung_of(most_rate), _rung_of(rate), _rung_of(_LEAST_SHARE * rate))
        return lowest_rung(attempt, rungs)

    @property
    def _devices(self) -> int:
        return self.workshop.scope.most_devices

    def _is_whole_fleet(self, role: Role) -> bool:
        return role is self.workshop.scope.one_pool

    def _charged_devices(self, choice: FleetChoice, role: Role) -> int:
        """A whole fleet is charged for the devices that it leaves idle. One pool of two is not."""
        return self._devices if choice.prefill or self._is_whole_fleet(role) else choice.devices


def _rate_at(rung: int) -> float:
    """It has three digits, so that the printed rate is the one that was simulated."""
    return float(f"{_RATE_STEP**-rung:.3g}")


def _rung_of(rate: float) -> int:
    return round(-math.log(rate, _RATE_STEP))
