"""Communication among `ranks` devices on `nodes` hosts. `bytes` is the full buffer.

Links join the devices of one node, either as a full mesh or through a switch. The network joins
the nodes.
"""

from typing import NamedTuple

import numpy as np

from opperf_ml.compiled.jit import jitable
from opperf_ml.core.constants import assumed, documented, fitted
from opperf_ml.core.fields import Choice, Size
from opperf_ml.hardware.profile import Chip
from opperf_ml.ops import axes
from opperf_ml.ops.family import NO_RULE_BROKEN, Columns, Family, Prior, Rule, Weight
from opperf_ml.tiling.rounding import alignment, round_up

GRID_KINDS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")
# These are measured only at a model's own sizes. MC2 is Ascend's dispatch to experts and then its
# combine, with the tokens sent in 16 bits or quantised on the way.
MODEL_KINDS = ("mc2", "mc2_quant")
KINDS = GRID_KINDS + MODEL_KINDS
_ALL_REDUCE = KINDS.index("all_reduce")
_ALL_TO_ALL = KINDS.index("all_to_all")
_MC2 = KINDS.index("mc2")
_MC2_QUANT = KINDS.index("mc2_quant")

_BUFFER_BYTES = tuple(2**power for power in range(9, 30))
_RANKS = (2, 4, 8, 16)

_LINK_EFFICIENCY = documented(
    0.7, "msModeling's tensor_cast/device.py applies it to Ascend's links. It is used for all here."
)
_RING_HOPS_PER_LATENCY = assumed(7, "A profile's link latency is taken to be a ring of eight's.")
_SHORT_MESSAGE_BYTES = assumed(
    2.0**21, "Libraries leave their low-latency protocol at a few MiB; a model fits the place."
)
_BULK_LATENCIES = assumed(10, "A round cost of the bulk protocol; a model fits its weight.")
_WORD_BYTES = assumed(4.0, "A rank's share of the buffer is taken to be whole 32-bit words.")
_ALIGNED_BYTES = fitted(
    64, "In hccl_test on one A2 server, a reduction is slow where shares start off this boundary."
)
_MOST_UNALIGNED_PASSES = fitted(
    3.0, "In hccl_test on one A2 server, an unaligned reduction is several times slower at most."
)


class Collective(NamedTuple):
    kind: float
    bytes: float
    ranks: float
    nodes: float


class Terms(NamedTuple):
    link_us: float  # One device's traffic within its node.
    memory_us: float  # The buffer read and written once.
    network_us: float  # One device's traffic between nodes.
    hops_us: float  # The latency of each hop, over links and network.
    # The rest were found by fitting, and each comment gives only a likely cause.
    short_protocol_us: float  # Short messages move less per cycle, as under a low-latency protocol.
    bulk_setup_us: float  # The protocol for long messages has a fixed cost.
    bulk_hops_us: float  # It has another for each hop.
    unaligned_us: float  # A reduction is slower where each rank's share starts off a boundary.
    # No model is fitted on these. Each pair adds up to `hops_us`, which `query.across_nodes` parts
    # into the hops that were measured and those that were not.
    link_hops_us: float
    network_hops_us: float
    two_node_hops_us: float  # Those over links, and the first over the network.
    further_hops_us: float


class Features(NamedTuple):
    bytes_over_short: float  # Near 1 where the protocol is expected to change.
    ranks: float
    nodes: float
    bytes_per_rank: float
    share_alignment: float  # The power of two that divides a rank's share, in bytes.


@jitable
def broken_rule(shape: Collective) -> int:
    return 0 if shape.nodes > shape.ranks else NO_RULE_BROKEN


@jitable
def variant(shape: Collective) -> int:
    return int(shape.kind)


@jitable
def work(shape: Collective) -> tuple[float, float]:
    return 0.0, shape.bytes


@jitable
def _is_mc2(shape: Collective) -> bool:
    return shape.kind in (_MC2, _MC2_QUANT)


@jitable
def _link_share_and_hops(chip: Chip, local_ranks: float) -> tuple[float, float]:
    """The share of a device's link rate that the group can use, and the link latencies it pays."""
    peers = local_ranks - 1
    if chip.mesh_peers:  # Only the links to the group's own members carry data, all at once.
        return min(max(peers, 1.0) / chip.mesh_peers, 1.0), min(peers, 1.0)
    return 1.0, peers / _RING_HOPS_PER_LATENCY


@jitable
def _network_bytes(shape: Collective, local_ranks: float) -> float:
    """What one device sends to other nodes in one pass."""
    crossing = shape.bytes * (shape.nodes - 1) / shape.nodes
    if shape.kind == _ALL_TO_ALL or _is_mc2(shape):
        return crossing
    # Reductions and gathers cross once for each node, which its devices share.
    return crossing / local_ranks


@jitable
def describe(shape: Collective, chip: Chip) -> tuple[Terms, Features]:
    # All-reduce scatters and then gathers, and MC2 dispatches and then combines.
    passes = 2.0 if shape.kind == _ALL_REDUCE or _is_mc2(shape) else 1.0
    local_ranks = shape.ranks / shape.nodes
    link_share, link_hops = _link_share_and_hops(chip, local_ranks)
    link_us = passes * shape.bytes * (local_ranks - 1) / local_ranks / (chip.link_rate * link_share)
    links_latency_us = link_hops * chip.link_latency_us
    network_hops = shape.nodes - 1
    first_network_hop = min(network_hops, 1.0)
    share_alignment = alignment(round_up(shape.bytes / shape.ranks, _WORD_BYTES), _ALIGNED_BYTES)
    terms = Terms(
        link_us=link_us,
        memory_us=2 * shape.bytes / chip.memory_rate,
        network_us=passes * _network_bytes(shape, local_ranks) / chip.network_rate,
        hops_us=passes * (links_latency_us + network_hops * chip.network_latency_us),
        short_protocol_us=link_us / (1 + shape.bytes / (_SHORT_MESSAGE_BYTES * shape.ranks)),
        bulk_setup_us=_BULK_LATENCIES * chip.link_latency_us,
        bulk_hops_us=_BULK_LATENCIES * link_hops * chip.link_latency_us,
        unaligned_us=link_us * min(_ALIGNED_BYTES / share_alignment - 1, _MOST_UNALIGNED_PASSES),
        link_hops_us=passes * links_latency_us,
        network_hops_us=passes * network_hops * chip.network_latency_us,
        two_node_hops_us=passes * (links_latency_us + first_network_hop * chip.network_latency_us),
        further_hops_us=passes * (network_hops - first_network_hop) * chip.network_latency_us,
    )
    features = Features(
        bytes_over_short=shape.bytes / _SHORT_MESSAGE_BYTES,
        ranks=shape.ranks,
        nodes=shape.nodes,
        bytes_per_rank=shape.bytes / shape.ranks,
        share_alignment=share_alignment,
    )
    return terms, features


def _grid(rng: np.random.Generator, count: int) -> Columns:
    return axes.draw(rng, count, kind=GRID_KINDS, bytes=_BUFFER_BYTES, ranks=_RANKS)


_WEIGHTS = assumed(
    {
        "link_us": Weight(1 / _LINK_EFFICIENCY),
        "memory_us": Weight(1),
        "network_us": Weight(0, serial=1 / _LINK_EFFICIENCY),
        "hops_us": Weight(0, serial=1),
        "short_protocol_us": Weight(0, empirical=True),
        "bulk_setup_us": Weight(0, past_cliff=True, empirical=True),
        "bulk_hops_us": Weight(0, past_cliff=True, empirical=True),
        "unaligned_us": Weight(0, empirical=True),
    },
    "Until it is measured, a collective crosses the links, then the network, and pays each hop.",
)
_PRIORS = fitted(
    {"ascend": dict.fromkeys(MODEL_KINDS, Prior(launch_us=76))},
    "MC2's dispatch and combine together take at least this long in one profile of a GLM-5 server.",
)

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
    weights=_WEIGHTS,
    grid=_grid,
    sweep="bytes",
    sweep_values=_BUFFER_BYTES,
    rules=(Rule("nodes", "at most ranks ({ranks})"),),
    broken_rule=broken_rule,
    variants=KINDS,
    variant=variant,
    alike=(("all_reduce", "all_gather", "reduce_scatter"), MODEL_KINDS),
    priors=_PRIORS,
    across_devices=True,
)
