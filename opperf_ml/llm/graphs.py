"""Graph modes: how each kind of step is launched, if its tokens fit a captured graph."""

from enum import Enum, auto
from typing import NamedTuple


class Replay(Enum):
    """How much of a step is replayed from graphs."""

    NOTHING = auto()  # The host launches every kernel, and the step is not padded.
    PIECES = auto()  # The pieces between the attention calls.
    WHOLE = auto()


class GraphMode(NamedTuple):
    decodes: Replay
    prompts: Replay  # Any step that has a prompt in it.


GRAPH_MODES = {
    "none": GraphMode(decodes=Replay.NOTHING, prompts=Replay.NOTHING),
    "piecewise": GraphMode(decodes=Replay.PIECES, prompts=Replay.PIECES),
    "full_decode_only": GraphMode(decodes=Replay.WHOLE, prompts=Replay.NOTHING),
    "full_and_piecewise": GraphMode(decodes=Replay.WHOLE, prompts=Replay.PIECES),
    "full": GraphMode(decodes=Replay.WHOLE, prompts=Replay.WHOLE),
}
