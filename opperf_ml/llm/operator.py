"""One operator of a step, and how a batch sizes it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from opperf_ml.core.dtypes import DTYPES
from opperf_ml.core.fields import Shape
from opperf_ml.llm.drivers import EACH_REQUEST, TOKENS
from opperf_ml.ops import Family


class Load(NamedTuple):
    """Many uniform batches, as arrays: each has so many requests of the same lengths."""

    requests: np.ndarray
    new: np.ndarray
    cached: np.ndarray

    @classmethod
    def counted(cls, counts: ArrayLike) -> "Load":
        """For an operator that a count drives: that many requests, of one token each."""
        requests = np.atleast_1d(np.asarray(counts, np.float64))
        return cls(requests, new=np.ones_like(requests), cached=np.zeros_like(requests))

    @property
    def tokens(self) -> np.ndarray:
        return self.requests * self.new


Sizing = Callable[[Load], dict[str, np.ndarray]]  # The fields that a load sets, for each batch.
Condition = Callable[[Load], np.ndarray]  # True for each batch in which an operator runs.


class Sized(NamedTuple):
    """An operator in each batch of a load."""

    codes: np.ndarray  # [batches, fields]
    # How many calls of that shape one call is worth: 0 where the operator does not run, and more
    # than 1 where a size is too large for its field.
    worth: np.ndarray

    @property
    def runs(self) -> np.ndarray:
        return self.worth > 0


@dataclass(frozen=True)
class Operator:
    name: str
    family: Family
    shape: Shape  # Complete, with placeholders in the fields that `sizing` sets.
    calls: int  # In one step.
    sizing: Sizing  # The time is taken to be in proportion to the first field that it sets.
    driver: int = TOKENS
    condition: Condition | None = None  # None if it runs in every step.
    fixed_us: float = 0.0  # If given, a call takes at least this and the time to move its bytes.
    owns_weights: bool = True  # False where it reads another operator's.
    no_slower_than: tuple["Operator", ...] = ()  # Each does all of its work and more.
    overhead_bits: float = 0.0  # What scales and padding add to each of its weights.

    @property
    def weight_bytes(self) -> int:
        """What the weights of all its calls take in memory."""
        count = self.family.weight_count(self.shape)
        if not (count and self.owns_weights):
            return 0
        bits = DTYPES[self.shape["dtype"]].weight_bits + self.overhead_bits
        return int(self.calls * count * bits / 8)

    def where(self, condition: Condition) -> "Operator":
        """The same operator, run only in some steps."""
        return replace(self, condition=condition)

    def for_requests(self, condition: Condition) -> "Operator":
        """The same operator, run only for some of a step's requests."""
        return replace(self, condition=condition, driver=EACH_REQUEST)

    def sized(self, load: Load) -> Sized:
        codes = np.tile(self.family.encode([self.shape]), (len(load.requests), 1))
        cuts = []
        for name, size in self.sizing(load).items():
            column = self.family.names.index(name)
            _, largest = self.family.fields[column].codes
            wanted = np.maximum(np.ceil(size), 1)
            codes[:, column] = np.minimum(wanted, largest)
            cuts.append(wanted / codes[:, column])
        runs = load.requests > 0
        if self.condition:
            runs = runs & self.condition(load)
        return Sized(codes, worth=np.where(runs, cuts[0], 0.0))
