"""How a model is run, whichever model it is: the chip, the split, the types and the backend."""

from dataclasses import dataclass

from opperf_ml.core.rounding import ceil_div
from opperf_ml.hardware import Hardware
from opperf_ml.llm.backends import Backend
from opperf_ml.llm.backends.vllm import MOST_CAPTURED_BY_DEFAULT
from opperf_ml.llm.graphs import GRAPH_MODES, GraphMode, Replay
from opperf_ml.llm.limits import ServerLimits
from opperf_ml.llm.options import DeploymentOptions
from opperf_ml.llm.precision import Precision


@dataclass(frozen=True)
class Setup:
    hardware: Hardware
    options: DeploymentOptions  # As the user gave them. The fields below settle their defaults.
    precision: Precision
    backend: Backend
    capture_sizes: tuple[int, ...]  # The rising token counts that have a captured graph.
    graph_mode: str
    draft: str
    dp: int
    replicas: int  # The data-parallel ranks that keep in step: all of them, if there are experts.
    limits: ServerLimits
    # Those of the backend's own kernels that are priced as themselves, and not as a like op.
    measured_kernels: frozenset[str]

    @property
    def tp(self) -> int:
        return self.options.tp

    @property
    def ep(self) -> int:
        return self.options.ep

    @property
    def pp(self) -> int:
        return self.options.pp

    @property
    def dcp(self) -> int:
        return self.options.dcp

    @property
    def pcp(self) -> int:
        return self.options.pcp

    @property
    def context_ranks(self) -> int:
        """The devices that each keep a part of a request's cache."""
        return self.dcp * self.pcp

    @property
    def stage_devices(self) -> int:
        """The devices of one stage of one data-parallel rank. They are neighbours."""
        return self.tp * self.pcp

    @property
    def devices(self) -> int:
        """All of the server's."""
        return self.stage_devices * self.pp * self.dp

    @property
    def token_groups(self) -> int:
        """The groups of tp devices that each bring their own tokens to a layer's experts."""
        return self.pcp * self.replicas

    @property
    def expert_devices(self) -> int:
        """The devices that hold one layer's experts between them."""
        return self.tp * self.token_groups

    @property
    def expert_span(self) -> int:
        """As many neighbours as would fill the machines that one layer's experts lie on.

        Devices are numbered by rank and then by stage, so other stages lie between them.
        """
        if self.pp == 1 or self.replicas == 1:
            return self.expert_devices if self.token_groups > 1 else self.ep
        node_devices = self.hardware.node_devices
        machines = {
            (rank * self.pp * self.stage_devices + device) // node_devices
            for rank in range(self.replicas)
            for device in range(self.stage_devices)
        }
        return len(machines) * node_devices

    @property
    def speculative_tokens(self) -> int:
        return self.options.speculative_tokens

    @property
    def decode_tokens(self) -> int:
        """The new tokens of one decode: its own, and the draft tokens that it verifies."""
        return 1 + self.speculative_tokens

    @property
    def most_captured(self) -> int:
        """A step of more tokens than this runs eagerly."""
        return max(self.capture_sizes, default=0)

    @property
    def most_captured_decode(self) -> int:
        """The same for a step of decodes alone.

        An engine's default graphs follow its limit on requests. So where nobody has said what they
        are, a batch of more decodes than usual shows that there are larger graphs too.
        """
        if self.capture_sizes and self.options.capture_sizes is None:
            return max(self.most_captured, MOST_CAPTURED_BY_DEFAULT)
        return self.most_captured

    @property
    def replays(self) -> GraphMode:
        return GRAPH_MODES[self.graph_mode]

    @property
    def pads_prompts(self) -> bool:
        """Whether a step with a prompt is padded to a captured size, as a decode is."""
        return self.replays.prompts is not Replay.NOTHING

    def share(self, size: int) -> int:
        """One device's part of a dimension that tensor parallelism splits."""
        return ceil_div(size, self.tp)
