"""Which shapes to measure next. Choosing (`ask`) is kept apart from measuring (`tell`)."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from opperf_ml.features import Description, describe
from opperf_ml.hardware import Hardware
from opperf_ml.ops import Family, Shape

if TYPE_CHECKING:
    from opperf_ml.fitting.smooth import Smooth

STRATEGIES = ("adaptive", "spread", "random")

_FIRST_SHARE = 0.5  # Of the budget, spread out before any latency is used.
_MOST_FIRST = 200
_FIRST_PER_REGIME = (
    35  # With fewer, a regime's trend is too unsure of its length scales to steer by.
)
_ROUND_GROWTH = 0.3
_LEAST_ROUND = 16
_LEAST_POOL = 4000
_MOST_SPREAD_AT_ONCE = 1000
_EDGE_SHARE = 0.15
_FRESH_WINDOW = 30
_FRESH_CHECK_EVERY = 10


class Sampler:
    """Picks among `candidates`, and never offers one twice. It knows only the latencies that it is told."""

    def __init__(
        self,
        family: Family,
        hardware: Hardware,
        candidates: Sequence[Shape],
        *,
        budget: int,
        seed: int = 0,
        strategy: str = "adaptive",
        importance: Sequence[float] | None = None,
        cost_s: Sequence[float] | None = None,
        last_resort: np.ndarray | None = None,
    ) -> None:
        """`budget` is the expected total of shapes. The other lists have one value per candidate.

        Give `cost_s` when device time, not the count of shapes, is what runs out. Candidates that `last_resort` marks
        are offered only once the others are gone.
        """
        self._family, self._hardware, self._candidates = family, hardware, candidates
        self._budget, self._seed, self._strategy = budget, seed, strategy
        self._weights = (
            np.ones(len(candidates)) if importance is None else np.maximum(importance, 1e-9)
        )
        self._cost = np.ones(len(candidates)) if cost_s is None else np.maximum(cost_s, 1e-9)
        self._places = {family.key(shape): place for place, shape in enumerate(candidates)}
        self._open = np.zeros(len(candidates), bool)
        self._open[list(self._places.values())] = True
        self._held_back = self._open & (False if last_resort is None else last_resort)
        self._open &= ~self._held_back
        draws = np.random.default_rng(seed).exponential(size=len(candidates)) / self._weights
        self._order = np.lexsort((draws, self._held_back))
        self._pending: dict[tuple[object, ...], Shape] = {}
        self._measured: list[Shape] = []
        self._latency_us: list[float] = []
        self._fresh: tuple[int, float | None] = (0, None)
        self._described: tuple[np.ndarray, Description] | None = None

    def ask(self, most: int) -> list[Shape]:
        """Up to `most` shapes. It may give fewer, to hear their results first; none means no candidate is left."""
        if not self._open.any():
            self._open, self._held_back = self._held_back, self._open
        if most <= 0 or not self._open.any():
            return []
        if self._strategy == "random" or self._open.sum() <= most:
            places = self._order[self._open[self._order]][:most].tolist()
        else:
            from threadpoolctl import threadpool_limits

            with threadpool_limits(
                1
            ):  # The same choices on any machine, and no contest with a measuring worker.
                places = self._choose(most)
        self._open[places] = False
        shapes = [self._candidates[place] for place in places]
        self._pending.update((self._family.key(shape), shape) for shape in shapes)
        return shapes

    def tell(self, shape: Shape, latency_us: float | None) -> None:
        """Report a result, None for a failure. On resuming, tell the stored rows, in order, before asking."""
        key = self._family.key(shape)
        self._pending.pop(key, None)
        if key in self._places:
            self._open[self._places[key]] = self._held_back[self._places[key]] = False
        if latency_us is not None:
            self._measured.append(shape)
            self._latency_us.append(latency_us)

    def fresh_error_pct(self) -> float | None:
        """The MAPE, plus one standard error, on the latest shapes as predicted from the earlier ones alone."""
        count = len(self._measured)
        if count >= 2 * _FRESH_WINDOW and count >= self._fresh[0] + max(
            _FRESH_CHECK_EVERY, count // 10
        ):
            from threadpoolctl import threadpool_limits

            earlier = count - max(_FRESH_WINDOW, count // 5)
            fresh, errors = self._describe(self._measured[earlier:]), np.ones(count - earlier)
            with threadpool_limits(1):
                fits = self._fit(earlier)
            for number in fits.keys() & set(fresh.regimes.tolist()):
                own = fresh.regimes == number
                predicted_us = fits[number].predict_us(self._family, fresh[own])
                errors[own] = np.abs(predicted_us / np.array(self._latency_us[earlier:])[own] - 1)
            self._fresh = count, float(100 * (errors.mean() + errors.std() / np.sqrt(len(errors))))
        return self._fresh[1]

    def _choose(self, most: int) -> list[int]:
        from opperf_ml.sampling.adaptive import most_informative

        places, pool = self._pool()
        taken = len(self._measured) + len(self._pending)
        first = self._budget
        if self._strategy == "adaptive":
            least = _FIRST_PER_REGIME * len(np.unique(pool.regimes))
            first = min(
                max(min(round(_FIRST_SHARE * self._budget), _MOST_FIRST), least), self._budget
            )
        count = min(
            most,
            first - taken if taken < first else max(_LEAST_ROUND, round(_ROUND_GROWTH * taken)),
        )
        chosen: list[int] = []
        if self._strategy == "adaptive" and taken >= first and self._measured:
            pending, rng = (
                self._describe(list(self._pending.values())),
                np.random.default_rng([self._seed, taken]),
            )
            arrays = self._weights[places], self._cost[places], self._open[places]
            chosen = most_informative(
                self._fit(len(self._measured)), pool, pending, *arrays, count, rng
            )
        return places[
            chosen or self._spread(places, pool, min(count, _MOST_SPREAD_AT_ONCE))
        ].tolist()

    def _spread(self, places: np.ndarray, pool: Description, count: int) -> list[int]:
        from opperf_ml.sampling.spread import edges, spread, standardise

        taken = self._describe([*self._measured, *self._pending.values()])
        points, taken_points = np.split(standardise(pool + taken), [len(pool)])
        allowed, cost = self._open[places], self._cost[places]
        outermost = [
            row for row in edges(pool, cost)[: int(_EDGE_SHARE * self._budget)] if allowed[row]
        ][:count]
        allowed[outermost] = False
        if len(outermost) == count:
            return outermost
        weights = self._weights[places] / np.sqrt(cost)
        taken_points = np.vstack([taken_points, points[outermost]])
        return outermost + spread(
            points, weights, taken_points, allowed, count - len(outermost), self._seed
        )

    def _pool(self) -> tuple[np.ndarray, Description]:
        """A random part of the candidates, which bounds the cost of choosing. It grows when it runs low."""
        size = len(self._described[0]) if self._described else 0
        if not size or (
            size < len(self._order) and self._open[self._order[:size]].sum() < size / 2
        ):
            size = max(2 * size, _LEAST_POOL, 4 * int((~self._open & ~self._held_back).sum()))
            self._described = (
                self._order[:size],
                self._describe([self._candidates[at] for at in self._order[:size]]),
            )
        assert self._described
        return self._described

    def _describe(self, shapes: Sequence[Shape]) -> Description:
        return describe(self._family, self._hardware, self._family.encode(shapes))

    def _fit(self, rows: int) -> "dict[int, Smooth]":
        from opperf_ml.fitting.smooth import Start, fit_smooth

        shapes = self._describe(self._measured[:rows])
        start, latency_us = Start(self._family, self._hardware), np.array(self._latency_us[:rows])
        fits = fit_smooth(start, shapes, latency_us, np.zeros(rows, np.intp))
        return {group.regime: smooth for group, smooth in fits.items()}
