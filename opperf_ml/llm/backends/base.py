"""What a backend, which is an engine on one vendor's chips, must say about itself."""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from opperf_ml.core.constants import fitted
from opperf_ml.hardware import Hardware
from opperf_ml.llm.backends.launcher import Launcher
from opperf_ml.llm.backends.memory_rules import MemoryRules

FITTED_HOST_COSTS = fitted(
    Path(__file__).with_name("host_costs.json"),
    "By experiments/fit_engines.py, to published steps and serving runs.",
)


class Dispatch(Enum):
    """How tokens reach their experts."""

    GATHER = auto()  # Every device gets every token.
    ALL_TO_ALL = auto()  # A device gets only its own rows.
    MC2 = auto()  # The same, by CANN's fused kernels.


class ExpertSplit(NamedTuple):
    """What an engine looks at to choose a way of dispatching."""

    hardware: Hardware
    experts: int
    tp: int
    ep: int
    most_captured: int  # The tokens of the largest captured graph; 0 if there is none.


class DispatchRule(NamedTuple):
    """One way of dispatching for steps of up to `capacity_tokens`, and one for larger steps."""

    within_capacity: Dispatch
    beyond_capacity: Dispatch
    capacity_tokens: int = 0

    @classmethod
    def always(cls, method: Dispatch) -> "DispatchRule":
        return cls(method, method)

    @property
    def methods(self) -> list[Dispatch]:
        return list(dict.fromkeys((self.within_capacity, self.beyond_capacity)))

    def chooses(self, methods: Collection[Dispatch], tokens: np.ndarray) -> np.ndarray:
        """For each count of tokens, whether its step goes by one of `methods`."""
        return np.where(
            tokens <= self.capacity_tokens,
            self.within_capacity in methods,
            self.beyond_capacity in methods,
        )


def all_to_all_across_replicas(split: ExpertSplit) -> DispatchRule:
    """Within one replica every device has all the tokens already."""
    spans_replicas = split.ep > split.tp
    return DispatchRule.always(Dispatch.ALL_TO_ALL if spans_replicas else Dispatch.GATHER)


@dataclass(frozen=True)
class Kernels:
    """Which kernels a backend runs. The defaults fuse nothing."""

    # Kinds of `elementwise` and `collective` that only this backend runs, and that can be measured.
    own_kernels: frozenset[str] = frozenset()

    fused_qk_norm_head_dim: int = 0  # At this head size, q norm, k norm and RoPE are one kernel.
    rotates_in_cache_write: bool = False  # Otherwise a decode's RoPE is a kernel of its own.
    prompts_attend_in_16_bits: bool = False  # Even where the cache is narrower.

    # Up to this many tokens, the residual norm is a part of the all-reduce before it.
    norm_in_all_reduce_tokens: int = 0
    # The columns that a block of threads takes in a dense MLP's activation. 0 for a whole row.
    activation_tile: int = 0

    fuses_latent_cache_write: bool = False  # With MLA's KV norm and its keys' RoPE.
    pads_latent_heads: bool = False  # To a power of two.
    absorbs_only_decodes: bool = False  # Otherwise, also prompts for which that is less arithmetic.
    takes_rotary_keys_apart: bool = False  # Otherwise they are first copied to each head's key.
    indexer_selects: bool = False  # Otherwise a second kernel picks the best keys.
    indexer_scores_in_fp8: bool = True  # On a chip that has fp8, whatever the weights are.

    dispatch_rule: Callable[[ExpertSplit], DispatchRule] = all_to_all_across_replicas
    experts_gather_their_rows: bool = False  # Otherwise a routing kernel copies them first.
    experts_fixed_us: float = 0.0  # The least that the experts of one layer take.
    # How many more rows the busiest rank gets than the mean, in standard deviations. It is 0 where
    # the measurements are of that rank already.
    busiest_rank_deviations: float = 0.0
    shared_expert_overlap_tokens: int = 0  # Up to this, it hides behind the routed experts.


class HostCosts(NamedTuple):
    """An engine's time on the host.

        step = max(device time, floor) + step_us + request_us * requests

    The floor is the host's work while the device runs. It has a part for each request, and a part
    for each kernel.
    """

    step_us: float = 0.0
    request_us: float = 0.0
    hidden_request_us: float = 0.0  # In the floor.
    replay_us: float = 0.0  # For a kernel in a captured graph.
    launch_us: float = 0.0  # For a kernel outside one.

    def kernels_us(self, kernels: int, launched: int) -> float:
        """The floor's part for so many kernels, of which `launched` are outside a graph."""
        return self.launch_us * launched + self.replay_us * (kernels - launched)


def no_graphs(decode_tokens: int) -> Sequence[int]:
    return ()


@dataclass(frozen=True)
class Backend:
    name: str
    engine: str | None  # None for the device's time alone.
    vendors: tuple[str, ...]
    kernels: Kernels
    assumed_host_costs: HostCosts  # Each holds until published runs settle it.
    # The token counts that get a graph by default, given the new tokens of one decode.
    capture_sizes: Callable[[int], Sequence[int]] = no_graphs
    # Whether a step with a prompt replays the pieces between its attention calls from graphs.
    captures_prompts: bool = False
    # The cache's type that a type of weights brings, unless the user names one.
    cache_of_weights: Mapping[str, str] = field(default_factory=dict)
    launcher: Launcher | None = None  # None where we write no launch lines.
    memory_rules: MemoryRules | None = None  # None where vLLM's are taken, and that is said.
    assumptions: tuple[str, ...] = ()  # What it takes from another backend, in words for the user.

    @property
    def has_graphs(self) -> bool:
        return self.capture_sizes is not no_graphs

    @property
    def fitted_host_costs(self) -> Mapping[str, float]:
        return _fitted_host_costs().get(self.name, {})

    @property
    def host_costs(self) -> HostCosts:
        return self.assumed_host_costs._replace(**self.fitted_host_costs)


@cache
def _fitted_host_costs() -> dict[str, dict[str, float]]:
    return json.loads(FITTED_HOST_COSTS.read_bytes())
