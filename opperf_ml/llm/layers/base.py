"""What a kind of layer must provide.

A model's layer has two halves: a mixer, such as attention, which lets tokens see one another, and
an MLP. A kind of either is a frozen dataclass of its sizes. One that leaves a method out cannot be
instantiated.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar, NamedTuple

from opperf_ml.core.errors import UsageError
from opperf_ml.llm.builder import OperatorBuilder
from opperf_ml.llm.operator import Operator
from opperf_ml.llm.setup import Setup


class Cache(NamedTuple):
    """What one layer keeps on one device between steps."""

    token_bytes: int = 0
    window: int = 0  # The most tokens of a request that it keeps; 0 for all of them.
    state_bytes: int = 0  # For each request, whatever its length.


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

    @abstractmethod
    def describe(self) -> str:
        """Words that end the sentence "The layers are taken to have ..."."""


class Mixer(Sublayer):
    """The half that lets tokens see one another."""

    is_recurrent: ClassVar[bool] = False  # True if it keeps a state in place of keys and values.

    @abstractmethod
    def cache(self, setup: Setup) -> Cache:
        """What it keeps of each request."""


class Mlp(Sublayer):
    """The half that works on each token alone."""


def check_heads_divide(tp: int, heads: int, what: str = "attention heads") -> None:
    if heads % tp:
        raise UsageError(f"tp is {tp}; it must divide the model's {heads} {what}")
