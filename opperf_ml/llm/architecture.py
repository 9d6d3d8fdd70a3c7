"""What decides a step's work, whichever config it was read from: its sizes and its layers."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from opperf_ml.llm.layers.base import Mixer, Mlp
from opperf_ml.llm.layers.experts import Experts


class Layer(NamedTuple):
    mixer: Mixer
    mlp: Mlp


@dataclass(frozen=True)
class Architecture:
    hidden: int
    heads: int
    vocabulary: int
    layers: tuple[Layer, ...]  # In order.
    tied_embeddings: bool
    has_mtp: bool  # Whether it has a multi-token prediction layer, which can draft.
    assumptions: tuple[str, ...] = ()  # Made where the architecture is only approximated.

    def __post_init__(self) -> None:
        for mixer, mlp in self.layer_counts:
            if not (isinstance(mixer, Mixer) and isinstance(mlp, Mlp)):
                raise TypeError(f"a layer is a Mixer and an Mlp, not {mixer!r} and {mlp!r}")

    @cached_property
    def layer_counts(self) -> Counter[Layer]:
        """How many there are of each distinct layer, in the order in which they first come."""
        return Counter(self.layers)

    @property
    def experts(self) -> Experts | None:
        return next((mlp for _, mlp in self.layer_counts if isinstance(mlp, Experts)), None)
