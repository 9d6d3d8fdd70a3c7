"""What is known of a call whose sizes a profile does not record in full.

Attention's context lengths and the experts' loads are values inside tensors, and a profile holds
only the tensors' shapes. Such a call is no measurement, but its shapes bound its work.
"""

from collections.abc import Sequence
from typing import NamedTuple

from opperf_ml.importers.cann.tensors import Call
from opperf_ml.importers.row_reader import Fields


class GivenSizes(NamedTuple):
    """What the user says that the profile does not. None stands for not known.

    Attributes:
        context: The mean number of tokens that a decoding request attends to.
        expert_tokens: The mean number of rows that one expert gets in a call.
        ep: The devices that share out the experts. If it is known, routing is taken to be even.
    """

    context: int | None = None
    expert_tokens: float | None = None
    ep: int | None = None


class Surroundings(NamedTuple):
    """All that is known of a call beside its own tensors.

    Attributes:
        given: What the user says.
        node_devices: The devices in one machine.
        gating: The call that chose the experts of this layer, if there was one.
        dispatch: The call that then sent the tokens to them, if there was one.
    """

    given: GivenSizes
    node_devices: int
    gating: Call | None = None
    dispatch: Call | None = None


class Bounds(NamedTuple):
    """The shapes that a call may have had, as one of our ops.

    Attributes:
        op: The op's name.
        extremes: Shapes among which are the quickest and the slowest that it may have had. There is
            just one if every size is known.
        assumed: What stood in for the sizes that the profile lacks.
        share: The call's share of the op's time, where the op is several kernels.
    """

    op: str
    extremes: Sequence[Fields]
    assumed: str = ""
    share: float = 1.0
