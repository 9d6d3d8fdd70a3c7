"""The shapes that a sampler may offer, and which of them it has yet to offer."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from opperf_ml.features import Description, describe
from opperf_ml.hardware import Hardware
from opperf_ml.ops import Family, Shape

_LEAST_POOL = 4000
_POOL_PER_TAKEN = 4
_LEAST_POSITIVE = 1e-9


@dataclass(frozen=True)
class Pool:
    """A random part of the candidates, which bounds the cost of choosing. A row is a candidate.

    Attributes:
        places: Each row's place among all candidates.
        shapes: Their work terms and features.
        importance: How much the error on each matters.
        cost: What each costs to measure.
        is_open: Whether each may be offered now.
    """

    places: np.ndarray
    shapes: Description
    importance: np.ndarray
    cost: np.ndarray
    is_open: np.ndarray

    def __getitem__(self, rows: np.ndarray) -> "Pool":
        return Pool(*(column[rows] for column in vars(self).values()))


class Candidates:
    """A list of shapes, each known by its place in that list.

    A candidate is open while it may be offered, and closed once it has been offered or measured.
    A last resort is held back until no other is open. `Sampler` describes the arguments.
    """

    def __init__(
        self,
        family: Family,
        hardware: Hardware,
        shapes: Sequence[Shape],
        *,
        seed: int,
        importance: Sequence[float] | None,
        cost_s: Sequence[float] | None,
        last_resort: np.ndarray | None,
    ) -> None:
        self._family = family
        self._hardware = hardware
        self.shapes = shapes
        self._importance = _positive_or_ones(importance, len(shapes))
        self._cost = _positive_or_ones(cost_s, len(shapes))
        # Of a shape that is listed twice, only the last place is ever open.
        self._place_of = {family.key(shape): place for place, shape in enumerate(shapes)}
        is_distinct = np.zeros(len(shapes), bool)
        is_distinct[list(self._place_of.values())] = True
        if last_resort is None:
            last_resort = np.zeros(len(shapes), bool)
        self._is_held_back = is_distinct & last_resort
        self._is_open = is_distinct & ~self._is_held_back

        # Sorting by these draws shuffles the shapes so that important ones tend to come first.
        draws = np.random.default_rng(seed).exponential(size=len(shapes)) / self._importance
        self._shuffled = np.lexsort((draws, self._is_held_back))
        self._pool_shapes: Description | None = None

    @property
    def open_count(self) -> int:
        return int(self._is_open.sum())

    def open_at_random(self, most: int) -> list[int]:
        """The places of up to `most` open candidates, drawn in proportion to their importance."""
        return self._shuffled[self._is_open[self._shuffled]][:most].tolist()

    def pool(self) -> Pool:
        """The pool as it now stands. A call enlarges it if less than half of it is open."""
        size = 0 if self._pool_shapes is None else len(self._pool_shapes)
        can_grow = size < len(self.shapes)
        runs_low = self._is_open[self._shuffled[:size]].sum() < size / 2
        if self._pool_shapes is None or (can_grow and runs_low):
            closed = int((~self._is_open & ~self._is_held_back).sum())
            size = max(2 * size, _LEAST_POOL, _POOL_PER_TAKEN * closed)
            self._pool_shapes = self._describe(self._shuffled[:size])
        return self._pool_of(self._shuffled[:size], self._pool_shapes)

    def part(self, places: np.ndarray) -> Pool:
        """A pool of just these candidates."""
        return self._pool_of(places, self._describe(places))

    def _pool_of(self, places: np.ndarray, shapes: Description) -> Pool:
        return Pool(
            places=places,
            shapes=shapes,
            importance=self._importance[places],
            cost=self._cost[places],
            is_open=self._is_open[places],
        )

    def close(self, shape: Shape) -> None:
        """Never offer this shape from now on. It need not be a candidate."""
        place = self._place_of.get(self._family.key(shape))
        if place is not None:
            self._is_open[place] = False
            self._is_held_back[place] = False

    def open_last_resorts(self) -> None:
        self._is_open |= self._is_held_back
        self._is_held_back[:] = False

    def _describe(self, places: np.ndarray) -> Description:
        codes = self._family.encode(self.shapes[place] for place in places)
        return describe(self._family, self._hardware, codes)


def _positive_or_ones(values: Sequence[float] | None, count: int) -> np.ndarray:
    return np.ones(count) if values is None else np.maximum(values, _LEAST_POSITIVE)
