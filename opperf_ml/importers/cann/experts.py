"""Bounding the kernels of a layer of experts, whose loads a profile does not record."""

import math

from opperf_ml.core.constants import assumed
from opperf_ml.core.rounding import ceil_div
from opperf_ml.importers.cann.bounds import Bounds, Surroundings
from opperf_ml.importers.cann.tensors import (
    FLOAT_DTYPES,
    UNFAMILIAR_LAYOUT,
    UNSUPPORTED_DTYPES,
    Call,
)
from opperf_ml.importers.row_reader import Fields, Skipped

_DISPATCH_SHARE = assumed(
    0.62,
    "A dispatch takes this share of its time together with its combine, as the least times do in"
    " one profile of GLM-5 on 32 A3 dies. It is taken to hold for any model.",
)
_SENT_BYTES = 2  # Our `mc2` counts an element in 16 bits, however it is sent.
_EXPERT_COUNTS = 3  # The output of a dispatch that has an entry for each of the device's experts.

_LOADS_GIVEN = "an expert gets `expert_tokens=` rows on average, or all that its input holds"
_LOADS_EVEN = "routing is taken to be even over the experts"
_LOADS_OPEN = (
    "the experts' loads are not recorded, so they may have from one row to all that their input"
    " holds; give `expert_tokens=` or `model=` for a closer judgement"
)


def grouped_matmul(call: Call, around: Surroundings) -> Bounds:
    """Bound the experts' product. Its input is a buffer, of which routing fills the first rows."""
    rows = call.input(0)
    weights = call.input(1)
    if len(rows.dims) != 2 or len(weights.dims) < 3:
        raise Skipped(UNFAMILIAR_LAYOUT)
    if rows.dtype != weights.dtype or rows.dtype not in (*FLOAT_DTYPES, "int8"):
        raise Skipped(UNSUPPORTED_DTYPES)
    capacity, k = rows.dims
    experts = weights.dims[0]
    n, remainder = divmod(weights.size, experts * k)  # This holds for blocked weights too.
    if remainder:
        raise Skipped(UNFAMILIAR_LAYOUT)
    loads, assumption = _loads(experts, capacity, around)
    extremes = [load | {"n": n, "k": k, "dtype": rows.dtype} for load in loads]
    return Bounds("grouped_gemm", extremes, assumption)


def dispatch(call: Call, around: Surroundings) -> Bounds:
    """Convert the sending of tokens to their experts, which is the first part of our `mc2`."""
    return _exchange(call, around, _DISPATCH_SHARE)


def combine(call: Call, around: Surroundings) -> Bounds:
    """Convert the bringing back of the results, which takes its sizes from the dispatch."""
    if around.dispatch is None:
        raise Skipped("no dispatch comes before it; are the rows in the order in which they ran?")
    return _exchange(around.dispatch, around, 1 - _DISPATCH_SHARE)


def _loads(experts: int, capacity: int, around: Surroundings) -> tuple[list[Fields], str]:
    given = around.given
    if given.expert_tokens:
        return [_at_random(experts, min(given.expert_tokens * experts, capacity))], _LOADS_GIVEN
    if given.ep:
        return [_at_random(experts, _even_rows(capacity, given.ep, around))], _LOADS_EVEN
    busy = min(experts, capacity)
    return [{"groups": 1, "m": 1}, {"groups": busy, "m": ceil_div(capacity, busy)}], _LOADS_OPEN


def _even_rows(capacity: int, ep: int, around: Surroundings) -> float:
    """Return the rows that a device's experts get if routing is even."""
    if around.dispatch:  # Each device then receives as many rows as it sends.
        return min(around.dispatch.input(1).size, capacity)
    holds_every_devices_rows = around.gating and _routed_rows(around.gating) == capacity
    return capacity / ep if holds_every_devices_rows else capacity


def _routed_rows(gating: Call) -> int:
    return gating.output.size  # A weight for each token and each of its experts.


def _at_random(experts: int, rows: float) -> Fields:
    """Spread rows over experts at random. An expert that gets none has its weights left unread."""
    busy = max(round(experts * -math.expm1(-rows / experts)), 1)
    return {"groups": busy, "m": max(round(rows / busy), 1)}


def _exchange(sending: Call, around: Surroundings, share: float) -> Bounds:
    tokens = sending.input(0)
    chosen_experts = sending.input(1)
    if len(tokens.dims) != 2 or len(chosen_experts.dims) != 2:
        raise Skipped(UNFAMILIAR_LAYOUT)
    ranks, doubt = _ranks(sending, around)
    fields = {
        "kind": "mc2_quant" if sending.output.dtype == "int8" else "mc2",
        "bytes": chosen_experts.size * tokens.dims[1] * _SENT_BYTES,
        "ranks": ranks,
        "nodes": ceil_div(ranks, around.node_devices),
    }
    return Bounds("collective", [fields], doubt, share)


def _ranks(sending: Call, around: Surroundings) -> tuple[int, str]:
    """Return the ranks of an exchange, and a remark if the user and the tensors disagree.

    The user is believed, since spare copies of experts hide ranks. But an `ep` of 1 is only the
    default, under which nothing would be dispatched.
    """
    ep = around.given.ep
    implied = _implied_ranks(sending, around.gating)
    ranks = ep if ep and ep > 1 else implied
    if not ranks:
        raise Skipped("the number of ranks is not recorded; give `model=` and `ep=`")
    if ep and implied and ep != implied:
        return ranks, (
            f"the profile's experts seem to span {implied} ranks, and the model's span {ep}."
            " Is `ep=` right?"
        )
    return ranks, ""


def _implied_ranks(sending: Call, gating: Call | None) -> int | None:
    """Divide the experts that gating chose among by those on this device."""
    if gating and gating.input(0).dims and len(sending.outputs) > _EXPERT_COUNTS:
        local_experts = sending.outputs[_EXPERT_COUNTS]
        if local_experts.dims and local_experts.size:
            return ceil_div(gating.input(0).dims[-1], local_experts.size)
    return None
