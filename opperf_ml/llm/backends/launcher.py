"""What an engine is told at its start, and the base class that words it as a command."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from opperf_ml.hardware import Hardware
from opperf_ml.llm.limits import ServerLimits

Role = Literal["whole", "prefill", "decode"]  # Which part of a request a server computes.

TORCH_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
_VISIBLE_DEVICES = {
    "ascend": "ASCEND_RT_VISIBLE_DEVICES",
    "nvidia": "CUDA_VISIBLE_DEVICES",
    "amd": "HIP_VISIBLE_DEVICES",
}


class Placeholder(NamedTuple):
    """A word with a part that only the user knows, and sets as a variable of the shell."""

    variable: str
    meaning: str
    before: str = ""
    after: str = ""


Word = str | int | float | Placeholder
NETWORK_INTERFACE = Placeholder("NIC", "the network interface between the machines, such as eth0")
DRAFT_MODEL = Placeholder("DRAFT_MODEL", "an EAGLE3 draft that was trained for this model")


class Command(NamedTuple):
    environment: Mapping[str, Word]
    words: list[Word]


class Routing(NamedTuple):
    """What a layer of experts asks of the devices' links."""

    experts: int
    topk: int
    hidden: int
    sends_rows: bool  # In a step of decodes, a device gets only the rows for its own experts.


@dataclass(frozen=True)
class Layout:
    """How one server's model lies over its devices, and how it takes its steps."""

    hardware: Hardware
    tp: int
    ep: int
    dp: int
    pp: int
    dcp: int
    pcp: int
    pp_layers: tuple[int, ...] | None  # None for the engine's own cut.
    routing: Routing | None  # None if the model has no experts.
    speculative_tokens: int
    draft: str
    graph_mode: str | None  # None where the engine has no graphs.


@dataclass(frozen=True)
class Checkpoint:
    """The files at the line's model path, beside the types that were priced."""

    dtype: str  # The type of most of the weights, as priced.
    activations: str
    cache: str
    stated_activations: str | None  # By the config.
    stored_cache: str | None  # A narrow type that the checkpoint itself gives its cache.
    is_as_priced: bool  # Whether it is quantised in just the way that was priced, if at all.
    is_plain: bool  # Whether it is not quantised.
    names_its_method: bool
    has_own_code: bool
    has_indexer: bool  # Whether its attention is sparse, as DeepSeek-V3.2's is.

    @property
    def runs_quantised(self) -> bool:
        return self.dtype != self.activations


@dataclass(frozen=True)
class Launch:
    """All that the processes of one pool have in common."""

    layout: Layout
    checkpoint: Checkpoint
    limits: ServerLimits  # With the share and the limits on tokens and requests all set.
    capture_sizes: tuple[int, ...]
    resident_share: float  # The share of a device's memory that is weights or cache.
    scheduler_settings: Mapping[str, float] | None


@dataclass(frozen=True)
class Process:
    """The part of a server that runs on one machine."""

    machine: int
    devices: range  # By their numbers on that machine.
    node_rank: int  # Its number among the server's processes. The first is the head.
    nodes: int
    head_machine: int
    port_offset: int  # It differs between servers whose heads share a machine.
    shares_machine: bool
    is_networked: bool  # Whether it exchanges tensors with another machine.


class Handoff(NamedTuple):
    """A server's part in passing caches from a prefill pool to a decode pool."""

    role: Role
    server: int  # Its number in its pool.
    port_offset: int  # From here it has a port for each of its devices, on any machine.
    prefill: Layout
    decode: Layout
    prefill_machine: int  # That of the first prefill server's head.


def address_of(machine: int) -> Placeholder:
    return Placeholder(f"MACHINE_{machine}_IP", "the address of the machine with that number")


def compact_json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


@dataclass(frozen=True)
class Launcher(ABC):
    """Writes the commands of one engine on one vendor's chips, and knows what it would refuse."""

    quantises_to_fp8: bool = field(default=True, kw_only=True)  # As it loads 16-bit weights.

    @abstractmethod
    def flags(self, launch: Launch) -> list[Word]:
        """Those of a whole server, wherever it runs."""

    @abstractmethod
    def command(
        self, model: Word, launch: Launch, process: Process, handoff: Handoff | None
    ) -> Command:
        """All that starts one process, but for the devices that it may see."""

    @abstractmethod
    def refusals(self, layout: Layout) -> Iterator[str]:
        """Why the engine would not start a server so, if it would not."""

    @abstractmethod
    def handoff_refusals(self, prefill: Layout, decode: Layout) -> Iterator[str]:
        """Why it could not pass caches from the one kind of server to the other."""

    @abstractmethod
    def handoff_note(self) -> str:
        """What split pools need beside their servers."""

    def notes(self, launch: Launch) -> Iterator[str]:
        """What the user has to do or know that no flag can say."""
        yield from ()

    def only_dtype(self, hardware: Hardware) -> str | None:
        """The type of the activations, on a chip where the engine has no other."""
        return None

    def activations(self, launch: Launch) -> str:
        return self.only_dtype(launch.layout.hardware) or launch.checkpoint.activations

    def dtype_flags(self, launch: Launch) -> list[Word]:
        """Unless they are told, engines narrow an fp32 checkpoint to 16 bits."""
        activations = self.activations(launch)
        if activations == launch.checkpoint.stated_activations != "fp32":
            return []
        return ["--dtype", TORCH_DTYPES[activations]]

    def quantises_as_it_loads(self, checkpoint: Checkpoint) -> bool:
        return self.quantises_to_fp8 and checkpoint.is_plain and checkpoint.dtype == "fp8"

    def visibility(self, hardware: Hardware, process: Process) -> dict[str, Word]:
        variable = _VISIBLE_DEVICES.get(hardware.vendor)
        if not (variable and process.shares_machine):
            return {}
        return {variable: ",".join(map(str, process.devices))}
