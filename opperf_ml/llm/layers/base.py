"""What a kind of layer must provide.

A model's layer has two halves: a mixer, such as attention, which lets tokens see one another, and
an MLP. A kind of either is a frozen dataclass of its sizes. One that leaves a method out cannot be
instantiated.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import ClassVar, NamedTuple

from opperf_ml.core.errors import UsageError
from opperf_ml.llm.builder import OperatorBuilder
from opperf_ml.llm.operator import Operator
from opperf_ml.llm.setup import Setup

ROWS = 0  # The axis of a matrix of weights that has its outputs.
COLUMNS = 1


class Cache(NamedTuple):
    """What one layer keeps on one device between steps."""

    token_bytes: int = 0
    window: int = 0  # The most tokens of a request that it keeps; 0 for all of them.
    state_bytes: int = 0  # For each request, whatever its length.
    convolution_bytes: int = 0  # The part of one recurrent state that is a convolution's inputs.


class SpreadAttention(NamedTuple):
    """What context parallelism needs to know of a mixer on one device."""

    ops: tuple[str, ...]  # The families that attend over the cache that is shared out.
    query_width: int  # The elements of one token's queries.
    output_width: int


class SplitWidth(NamedTuple):
    """A side of a matrix that is split between devices."""

    what: str  # Words that end "the columns of ...".
    matrix: str
    axis: int
    whole: int
    local: int


class Sublayer(ABC):
    """Either half of a layer."""

    @abstractmethod
    def operators(self, build: OperatorBuilder) -> Iterator[Operator]:
        """One device's operators in the order they run, from after the norm to the all-reduce.

        The weights are counted from these, so they need no method of their own.
        """

    @abstractmethod
    def check_split(self, tp: int, ep: int) -> None:
        """Raise `UsageError` if it cannot be split over that many devices."""

    def split_widths(self, setup: Setup) -> Iterable[SplitWidth]:
        """The sides of its quantisable matrices where a split could cut a block of weights."""
        return ()

    @abstractmethod
    def describe(self) -> str:
        """Words that end the sentence "The layers are taken to have ..."."""


class Mixer(Sublayer):
    """The half that lets tokens see one another."""

    is_recurrent: ClassVar[bool] = False  # True if it keeps a state in place of keys and values.

    @abstractmethod
    def cache(self, setup: Setup) -> Cache:
        """What it keeps of each request."""

    def check_context_split(self, tp: int, dcp: int) -> None:
        """Raise `UsageError` unless context parallelism can share out its cache.

        A mixer that allows it must divide its cache by `Setup.context_ranks`, and must override
        `spread_attention`.
        """
        raise UsageError(
            f"context parallelism (dcp and pcp) is not covered for layers with {self.describe()}"
        )

    def spread_attention(self, setup: Setup) -> SpreadAttention | None:
        """Its attention under context parallelism, or None if that leaves it as it is."""
        raise NotImplementedError(f"{type(self).__name__} does not say how its attention spreads")


class Mlp(Sublayer):
    """The half that works on each token alone."""


def check_heads_divide(tp: int, heads: int, what: str = "attention heads") -> None:
    if heads % tp:
        raise UsageError(f"tp is {tp}; it must divide the model's {heads} {what}")
