"""What decides a step's work, whichever config it was read from: its sizes and its layers."""

from collections import Counter
from dataclasses import dataclass, field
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
class Tables:
    """What a model holds beside its matrices and its token embedding. vLLM logs it as weights."""

    split_parameters: int = 0  # Embeddings that tensor parallelism splits.
    whole_bytes: int = 0  # On every device.
    batch_token_bytes: int = 0  # On every device, for each token that a step may have.

    def device_bytes(self, tp: int, element_bytes: int, batch_tokens: int) -> int:
        split_bytes = self.split_parameters * element_bytes // tp
        return split_bytes + self.whole_bytes + self.batch_token_bytes * batch_tokens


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
    tables: Tables = field(default_factory=Tables)
    mtp_layer: Layer | None = None  # None where it is like the model's other layers.
    mtp_tables: Tables = field(default_factory=Tables)  # Held only while the MTP layer drafts.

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
