"""The `adaptive` strategy, which steers by the latencies that it has been told.

It spreads out a first round. In each later round it refits the roofline and the trend, and takes
the shapes whose measurement should most lower the error on all others (`information_gain`).
"""

import numpy as np

from opperf_ml.core.constants import fitted
from opperf_ml.sampling.candidates import Pool
from opperf_ml.sampling.history import one_thread
from opperf_ml.sampling.spread import SpreadStrategy

_FIRST_ROUND_SHARE = fitted(
    0.5,
    "The share of a budget that is spread out before any latency is used, chosen while the method "
    "was developed on the public tables.",
)
_LARGEST_FIRST_ROUND = fitted(
    200,
    "The most shapes that are spread out before any latency is used, chosen while the method was "
    "developed on the public tables.",
)
_FIRST_ROUND_PER_REGIME = fitted(
    35,
    "With fewer shapes, a regime's trend was too unsure of its length scales to steer by while "
    "the method was developed on the public tables.",
)


class AdaptiveStrategy(SpreadStrategy):
    """Takes the most informative shapes for their cost, and spreads out while it has no trend."""

    def choose(self, most: int) -> list[int]:
        with one_thread():
            pool = self.candidates.pool()
            first_round = self._first_round(pool)
            count = min(most, self.round_size(first_round))
            rows = []
            if self.history.taken_count >= first_round and self.history.measured:
                rows = self._most_informative(pool, count)
            return pool.places[rows or self.spread_out(pool, count)].tolist()

    def _first_round(self, pool: Pool) -> int:
        usual = min(round(_FIRST_ROUND_SHARE * self.budget), _LARGEST_FIRST_ROUND)
        least = _FIRST_ROUND_PER_REGIME * len(np.unique(pool.shapes.regimes))
        return min(max(usual, least), self.budget)

    def _most_informative(self, pool: Pool, count: int) -> list[int]:
        from opperf_ml.sampling.information_gain import most_informative

        return most_informative(
            self.history.fit(),
            pool,
            pending=self.history.describe(self.history.pending),
            count=count,
            rng=np.random.default_rng([self.seed, self.history.taken_count]),
        )
