"""What decides a step's work, whichever config it was read from: its sizes and its layers."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from opperf_ml.llm.layers.base import Mixer, Mlp
from opperf_ml.llm.layers.experts import Experts


class Layer(NamedTuple):
    mixer: Mixer
    mlp: Mlp


@dataclass(frozen=True)
class Tower:
    """An encoder of images or of sound. It takes memory, but its time is not priced."""

    modality: Literal["vision", "audio"]
    parameters: int  # With the layers that project its output into the language model.
    split_parameters: int  # Those that tensor parallelism splits. Every device has the rest.
    width: int
    mlp_width: int  # What an MLP's first product gives, with the gate where it has one.
    most_patches: int  # Of one image. For sound, the frames of one clip.
    patches_per_token: int  # How many become one token of the language model.


@dataclass(frozen=True)
class Architecture:
    hidden: int
    heads: int
    vocabulary: int
    layers: tuple[Layer, ...]  # In order.
    tied_embeddings: bool
    has_mtp: bool  # Whether it has a multi-token prediction layer, which can draft.
    assumptions: tuple[str, ...] = ()  # Made where the architecture is only approximated.
    towers: tuple[Tower, ...] = ()
    longest_context: int | None = None  # In tokens. None where the config does not say.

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
