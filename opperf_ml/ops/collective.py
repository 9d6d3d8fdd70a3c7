"""Communication among `ranks` devices on `nodes` hosts. `bytes` is the full buffer."""

from typing import NamedTuple

import numpy as np

from opperf_ml.compiled.jit import jitable
from opperf_ml.core.fields import Choice, Size
from opperf_ml.hardware.profile import Chip
from opperf_ml.ops import axes
from opperf_ml.ops.family import Family, Prior, Rule, Weight
from opperf_ml.tiling.rounding import alignment, round_up

GRID_KINDS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")
# Ascend's dispatch to experts and then its combine, with the tokens sent in 16 bits or quantised on the way.
MODEL_KINDS = ("mc2", "mc2_quant")
KINDS = GRID_KINDS + MODEL_KINDS
_ALL_REDUCE, _ALL_TO_ALL = KINDS.index("all_reduce"), KINDS.index("all_to_all")
_BUFFER_BYTES = tuple(2**power for power in range(9, 30))
_LINK_EFFICIENCY = 0.7
_SHORT_MESSAGE_BYTES = 2.0**21
_ALIGNED_BYTES = 64


class Collective(NamedTuple):
    kind: float
    bytes: float
    ranks: float
    nodes: float


class Terms(NamedTuple):
    link_us: float
    memory_us: float
    network_us: float
    hops_us: float
    short_protocol_us: float
    bulk_setup_us: float
    bulk_hops_us: float
    unaligned_us: float


class Features(NamedTuple):
    bytes_over_short: float
    ranks: float
    nodes: float
    bytes_per_rank: float
    share_alignment: float


@jitable
def broken_rule(s: Collective) -> int:
    return 0 if s.nodes > s.ranks else -1


@jitable
def variant(s: Collective) -> int:
    return int(s.kind)


@jitable
def work(s: Collective) -> tuple[float, float]:
    return 0.0, s.bytes


@jitable
def describe(s: Collective, chip: Chip) -> tuple[Terms, Features]:
    passes = 2.0 if s.kind == _ALL_REDUCE or s.kind > _ALL_TO_ALL else 1.0
    local = s.ranks / s.nodes
    # In a full mesh, only the links to the group's own members carry data.
    mesh_share = min(max(local - 1, 1.0) / chip.mesh_peers, 1.0) if chip.mesh_peers else 1.0
    link_us = passes * s.bytes * (local - 1) / local / (chip.link_rate * mesh_share)
    # Reductions and gathers cross the network once per node, shared among its devices; all-to-all cannot.
    crossing = s.bytes * (s.nodes - 1) / s.nodes / (1.0 if s.kind >= _ALL_TO_ALL else local)
    local_hops = min(local - 1, 1.0) if chip.mesh_peers else (local - 1) / 7
    share_alignment = alignment(round_up(s.bytes / s.ranks, 4.0), _ALIGNED_BYTES)
    terms = Terms(
        link_us=link_us,
        memory_us=2 * s.bytes / chip.memory_rate,
        network_us=passes * crossing / chip.network_rate,
        hops_us=passes
        * (local_hops * chip.link_latency_us + (s.nodes - 1) * chip.network_latency_us),
        # Empirical: short messages move less per cycle, as under a low-latency protocol.
        short_protocol_us=link_us / (1 + s.bytes / (_SHORT_MESSAGE_BYTES * s.ranks)),
        bulk_setup_us=10 * chip.link_latency_us,
        bulk_hops_us=10 * local_hops * chip.link_latency_us,
        # Empirical: a reduction is several times slower where each rank's share starts off a 64-byte boundary.
        unaligned_us=link_us * min(_ALIGNED_BYTES / share_alignment - 1, 3.0),
    )
    return terms, Features(
        bytes_over_short=s.bytes / _SHORT_MESSAGE_BYTES,
        ranks=s.ranks,
        nodes=s.nodes,
        bytes_per_rank=s.bytes / s.ranks,
        share_alignment=share_alignment,
    )


def _grid(rng: np.random.Generator, count: int) -> dict[str, np.ndarray]:
    return axes.draw(rng, count, kind=GRID_KINDS, bytes=_BUFFER_BYTES, ranks=(2, 4, 8, 16))


FAMILY = Family(
    name="collective",
    fields=(
        Choice(
            "kind",
            required=True,
            options=KINDS,
            spellings={kind.replace("_", ""): kind for kind in KINDS},
        ),
        Size("bytes", required=True, most=2**40),
        Size("ranks", required=True),
        Size("nodes", 1),
    ),
    record=Collective,
    work=work,
    describe=describe,
    all_terms=Terms._fields,
    all_features=Features._fields,
    weights={
        "link_us": Weight(1 / _LINK_EFFICIENCY),
        "memory_us": Weight(1),
        "network_us": Weight(0, 1 / _LINK_EFFICIENCY),
        "hops_us": Weight(0, 1),
        "short_protocol_us": Weight(0, empirical=True),
        "bulk_setup_us": Weight(0, past_cliff=True, empirical=True),
        "bulk_hops_us": Weight(0, past_cliff=True, empirical=True),
        "unaligned_us": Weight(0, empirical=True),
    },
    grid=_grid,
    sweep="bytes",
    sweep_values=_BUFFER_BYTES,
    rules=(Rule("nodes", "at most ranks ({ranks})"),),
    broken_rule=broken_rule,
    variants=KINDS,
    variant=variant,
    across_devices=True,
    alike=(("all_reduce", "all_gather", "reduce_scatter"), MODEL_KINDS),
    priors={
        "ascend": dict.fromkeys(MODEL_KINDS, Prior(launch_us=76))
    },  # The least that a GLM-5 profile shows.
)
