"""What a collective's model says of more nodes, or of another chip, than it was measured on.

Rows from one server say nothing about the network. A fit still gives the network's traffic a
weight, by scaling its prior along with the links', and it charges the network's hops at whatever
weight suited the links' hops. So each kind of collective would get a network of its own. Here,
the part that no row exercised costs what the chip's profile says. That part is zero for every
shape within the measured nodes, whose answers therefore stay as they were.
"""

from dataclasses import replace

import numpy as np

from opperf_ml.bundle.regime import Layer, RegimeModel
from opperf_ml.hardware import Hardware
from opperf_ml.ops import Family
from opperf_ml.ops.family import Weight

_HOPS = "hops_us"
_TRAFFIC = "network_us"
_MEMORY = "memory_us"
# These pass from node to node. The others send to all at once, so two nodes show all their hops.
_RING_KINDS = ("all_reduce", "all_gather", "reduce_scatter")
# By the most nodes measured: the terms for the hops within so many nodes, and for those beyond.
_SPLIT_HOPS = {
    1: ("link_hops_us", "network_hops_us"),
    2: ("two_node_hops_us", "further_hops_us"),
}


def with_profile_network(family: Family, regime: str, model: RegimeModel) -> RegimeModel:
    """Return the model with the profile's costs for the network that its rows never crossed."""
    if not family.across_devices:
        return model
    *inherited, last = model.layers
    _, greatest_codes = model.measured_range
    most_nodes = int(greatest_codes[family.names.index("nodes")])
    if most_nodes not in _SPLIT_HOPS or not {_HOPS, _TRAFFIC} <= set(last.formulas.terms):
        return model
    if most_nodes > 1 and family.regime_parts[regime].variant not in _RING_KINDS:
        return model
    measured_hops, unmeasured_hops = _SPLIT_HOPS[most_nodes]
    last = _renamed(last, _HOPS, measured_hops)
    last = _weighted(last, unmeasured_hops, family.weights[_HOPS])
    if most_nodes == 1:
        last = _weighted(last, _TRAFFIC, family.weights[_TRAFFIC])
    return replace(model, layers=(*inherited, last))


def at_link_speed(layer: Layer, borrower: Hardware) -> Layer:
    """Weigh a layer so that on the borrower its time follows the links, and not the memory.

    Rows from one chip cannot tell the two apart, as both terms grow with the bytes. Fits put much
    of the time on memory, at many times its true cost, but it is the links that are the limit.
    """
    lender_chip = layer.hardware.chip()
    borrower_chip = borrower.chip()
    memory_gain = borrower_chip.memory_rate / lender_chip.memory_rate
    link_gain = borrower_chip.link_rate / lender_chip.link_rate
    is_memory = np.array(layer.formulas.terms) == _MEMORY
    factors = np.where(is_memory, memory_gain / link_gain, 1.0)
    roofline = replace(
        layer.roofline,
        overlapped=layer.roofline.overlapped * factors,
        serial=layer.roofline.serial * factors,
    )
    return replace(layer, roofline=roofline)


def _renamed(layer: Layer, term: str, new_name: str) -> Layer:
    terms = tuple(new_name if name == term else name for name in layer.formulas.terms)
    return replace(layer, formulas=layer.formulas._replace(terms=terms))


def _weighted(layer: Layer, term: str, weight: Weight) -> Layer:
    """Give a term this weight, and add it if the layer lacks it."""
    terms = layer.formulas.terms

    def with_term(weights: np.ndarray, value: float) -> np.ndarray:
        by_term = dict(zip(terms, weights, strict=True)) | {term: value}
        return np.array(list(by_term.values()))

    roofline = replace(
        layer.roofline,
        overlapped=with_term(layer.roofline.overlapped, weight.overlapped),
        serial=with_term(layer.roofline.serial, weight.serial),
        gated=with_term(layer.roofline.gated, float(weight.past_cliff)),
    )
    formulas = layer.formulas._replace(terms=tuple(dict.fromkeys((*terms, term))))
    return replace(layer, formulas=formulas, roofline=roofline)
