"""The `contenders` strategy, which measures where the choice among an op's variants is close.

A *problem* is a shape without its variant, and its *leader* is the variant that is predicted to be
quickest. After a first round that is spread out, each round takes the shapes that should most lower
the expected regret: how much slower the leaders are than the variants that are truly best.

A variant whose time lies a gap g above its leader's, give or take s, costs an expected regret whose
slope in the variance s^2 is pdf(g / s) / 2s. The trend is a Gaussian process, so it also says how
far any measurement would lower that variance. Their product, summed over all the gaps of a sample
of problems, is the measurement's worth. An op without variants is sampled as by `adaptive`.
"""

from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from opperf_ml.bundle.failing import is_in_a_box
from opperf_ml.core.constants import assumed
from opperf_ml.sampling.adaptive import AdaptiveStrategy
from opperf_ml.sampling.candidates import Pool
from opperf_ml.sampling.history import one_thread

if TYPE_CHECKING:
    from opperf_ml.sampling.information_gain import Posterior

_SPREAD_SHARE = assumed(
    0.4, "Of a budget for variants, what is spread out, so that slow ones are predicted too."
)
_LEAST_SPREAD_OUT = assumed(35, "As for `adaptive`, a trend needs this many shapes to steer by.")
_MOST_SPREAD_OUT = assumed(200, "As for `adaptive`, more shapes than this need no spreading out.")
_CONVINCING_FAILURES = assumed(
    5, "After five failures and no success among like shapes, the rest are not worth trying."
)
_ROUND_GROWTH = 0.15
_LEAST_ROUND = 12
_MOST_ROWS = 1200  # Of the problems that one round looks at.
_LEAST_VARIANCE = 1e-8


class ContendersStrategy(AdaptiveStrategy):
    """Takes the shapes that settle close choices, and keeps away from where a kernel fails."""

    def choose(self, most: int) -> list[int]:
        if not self.history.family.tunable:
            return super().choose(most)
        taken = self.history.taken_count
        spread_out = np.clip(
            round(_SPREAD_SHARE * self.budget), _LEAST_SPREAD_OUT, _MOST_SPREAD_OUT
        )
        # Even the first round is taken in parts, to hear of failures early.
        count = min(most, max(_LEAST_ROUND, round(_ROUND_GROWTH * taken)))
        with one_thread():
            may_work = self._may_work()
            if taken >= spread_out and (places := self._settling(may_work, count)):
                return places
            pool = self.candidates.pool()
            hopeful = pool[may_work[pool.places]]
            pool = hopeful if hopeful.is_open.any() else pool
            return pool.places[self.spread_out(pool, count)].tolist()

    @cached_property
    def _codes(self) -> np.ndarray:
        return self.history.family.encode(self.candidates.shapes)

    @cached_property
    def _problems(self) -> np.ndarray:
        """For each candidate, the number of its problem."""
        keys = map(self.history.family.problem_key, self.candidates.shapes)
        numbers: dict[object, int] = {}
        return np.array([numbers.setdefault(key, len(numbers)) for key in keys])

    def _may_work(self) -> np.ndarray:
        """Say which candidates have not failed, and do not lie among many that have."""
        from opperf_ml.fitting.failing import failing_boxes

        family = self.history.family
        failed = family.encode(self.history.failed)
        boxes = [
            box
            for box in failing_boxes(family, family.encode(self.history.measured), failed)
            if is_in_a_box(family, failed, [box]).sum() >= _CONVINCING_FAILURES
        ]
        failed_shapes = set(map(bytes, failed))
        has_failed = np.array([bytes(shape) in failed_shapes for shape in self._codes])
        return ~has_failed & ~is_in_a_box(family, self._codes, boxes)

    def _settling(self, may_work: np.ndarray, count: int) -> list[int]:
        """The places of up to `count` candidates. There is none while no regime has a trend."""
        from opperf_ml.sampling.information_gain import Posterior

        pool = self._some_problems(may_work)
        pending = self.history.describe(self.history.pending)
        contests = []
        for regime, smooth in self.history.fit().items():
            part = pool[pool.shapes.regimes == regime]
            if part.is_open.any() and smooth.trend_fit.amplitude:
                known = pending[pending.regimes == regime]
                posterior = Posterior(smooth, part.shapes, known, targets=slice(None))
                log_us = np.log(smooth.predict_us(self.history.family, part.shapes))
                contests.append(_Contest(part, self._problems[part.places], log_us, posterior))
        places: list[int] = []
        while contests and len(places) < count:
            closest = max(contests, key=lambda contest: contest.worths.max())
            if closest.worths.max() <= 0:
                break
            places.append(closest.pick_best())
        return places

    def _some_problems(self, may_work: np.ndarray) -> Pool:
        """The variants of a few problems, which are drawn anew for each round."""
        rng = np.random.default_rng([self.seed, self.history.taken_count])
        turns = rng.permutation(self._problems.max() + 1)[self._problems]
        places = np.argsort(turns, kind="stable")
        return self.candidates.part(places[may_work[places]][:_MOST_ROWS])


class _Contest:
    """One regime's candidates in one round, and what each is worth for its cost."""

    def __init__(
        self, pool: Pool, problems: np.ndarray, log_us: np.ndarray, posterior: "Posterior"
    ) -> None:
        self._pool = pool
        self._posterior = posterior
        self._is_open = pool.is_open.copy()
        is_rival = problems[:, None] == problems
        self._leaders = np.where(is_rival, log_us, np.inf).argmin(axis=1)
        self._gaps = log_us - log_us[self._leaders]
        self.worths = self._appraise()

    def pick_best(self) -> int:
        """Take the worthiest candidate, and return its place."""
        best = int(self.worths.argmax())
        self._is_open[best] = False
        self._posterior.count_as_measured(best)
        self.worths = self._appraise()
        return int(self._pool.places[best])

    def _appraise(self) -> np.ndarray:
        covariance = self._posterior.to_targets
        to_gaps = covariance - covariance[:, self._leaders]  # [candidates, gaps]
        rows = np.arange(len(to_gaps))
        gap_variance = to_gaps[rows, rows] - to_gaps[self._leaders, rows]
        doubt = np.sqrt(np.maximum(gap_variance, _LEAST_VARIANCE))
        slopes = np.exp(-0.5 * (self._gaps / doubt) ** 2) / doubt
        gains = np.square(to_gaps) @ slopes.astype(np.float32) / self._posterior.measured_variance
        return np.where(self._is_open, gains / self._pool.cost, 0)
