"""What a search chooses among."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import NamedTuple

from opperf_ml.core.constants import assumed
from opperf_ml.llm.architecture import Architecture
from opperf_ml.simulation.schedulers.base import Role

MOST_DEVICES = 4096
# A search tries them in this order, so the usual ones come first.
TOKEN_BUDGETS = {
    Role.WHOLE: (2048, 8192, 1024, 4096, 512, 16384),
    Role.PREFILL: (8192, 2048, 16384, 4096),
    Role.DECODE: (2048, 512),
}
# Scheduling by deadlines sizes each step itself, so there a budget only trades against memory.
_BUDGETS_UNDER_DEADLINES = (8192, 2048)
# Each is the size of a graph that vLLM captures, so a full batch needs no padding.
REQUEST_LIMITS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024)
_PIPELINE_STAGES = (1, 2, 4)
_MOST_MACHINES_IN_TP = assumed(
    4, "Tensor parallelism over more machines than this spends most of a step on the network."
)


class Split(NamedTuple):
    """Experts are either split by width, with ep at 1, or shared out over a group of replicas."""

    tp: int
    ep: int = 1
    pp: int = 1

    @property
    def group_replicas(self) -> int:
        return max(self.ep // self.tp, 1)

    @property
    def group_devices(self) -> int:
        return self.tp * self.pp * self.group_replicas

    def __str__(self) -> str:
        degrees = {"ep": self.ep, "pp": self.pp}
        others = [f"{name} {degree}" for name, degree in degrees.items() if degree > 1]
        return ", ".join([f"tp {self.tp}", *others])


@dataclass(frozen=True)
class PoolChoice:
    split: Split
    groups: int
    max_batch_tokens: int
    max_requests: int = 1

    @property
    def replicas(self) -> int:
        return self.groups * self.split.group_replicas

    @property
    def devices(self) -> int:
        return self.groups * self.split.group_devices


@dataclass(frozen=True)
class FleetChoice:
    servers: PoolChoice  # With a prefill pool, the decode side.
    prefill: PoolChoice | None = None

    @property
    def pools(self) -> list[PoolChoice]:
        return [self.servers, self.prefill] if self.prefill else [self.servers]

    @property
    def devices(self) -> int:
        return sum(pool.devices for pool in self.pools)

    @property
    def groups(self) -> list[int]:
        return [pool.groups for pool in self.pools]

    @property
    def intricacy(self) -> tuple[int, ...]:
        """Of two equally good choices, the one that is simpler to run comes first."""
        splits = [pool.split for pool in self.pools]
        stages = max(split.pp for split in splits)
        return len(splits), stages, max(split.group_devices for split in splits)

    def with_groups(self, groups: Sequence[int]) -> "FleetChoice":
        """The counts are in the order of `pools`."""
        sizes = zip(self.pools, groups, strict=True)
        return FleetChoice(*(replace(pool, groups=count) for pool, count in sizes))

    def __str__(self) -> str:
        if self.prefill:
            return f"prefill at {self.prefill.split} and decode at {self.servers.split}"
        return str(self.servers.split)


@dataclass(frozen=True)
class Scope:
    """What the user leaves to the search."""

    most_devices: int = MOST_DEVICES
    fixed_degrees: Mapping[str, int] = field(default_factory=dict)
    max_batch_tokens: int | None = None
    one_pool: Role | None = Role.WHOLE  # The role of a fleet's only pool, if it may have just one.
    two_pools: bool = False

    def budgets(self, role: Role, has_deadlines: bool) -> Sequence[int]:
        if self.max_batch_tokens:
            return [self.max_batch_tokens]
        if has_deadlines and role is Role.WHOLE:
            return _BUDGETS_UNDER_DEADLINES
        return TOKEN_BUDGETS[role]

    def splits(self, model: Architecture, node_devices: int) -> Iterator[Split]:
        """Yield the splits that lie evenly on machines."""
        experts = model.experts.count if model.experts else 1
        degrees = {
            "tp": even_sizes(node_devices, _MOST_MACHINES_IN_TP * node_devices),
            "ep": [size for size in even_sizes(node_devices, experts) if experts % size == 0],
            "pp": _PIPELINE_STAGES,
        }
        degrees |= {name: [degree] for name, degree in self.fixed_degrees.items()}
        for tp, ep, pp in product(degrees["tp"], degrees["ep"], degrees["pp"]):
            split = Split(tp, ep, pp)
            if (ep == 1 or ep % tp == 0) and split.group_devices <= self.most_devices:
                yield split


def even_sizes(node_devices: int, most: int) -> list[int]:
    """The counts of devices that divide a machine, or are whole machines."""
    sizes = range(1, most + 1)
    return [size for size in sizes if node_devices % size == 0 or size % node_devices == 0]
