"""One rank's part in a collective over `bench.group`, on 16-bit elements.

A shape's `bytes` is the full buffer. Each rank sends its own number, counted from one, so the right
result is known without running anything.
"""

from collections.abc import Callable

import torch
from torch import Tensor, distributed

from opperf_ml.core.fields import Shape
from opperf_ml.measure.workloads import mc2
from opperf_ml.measure.workloads.bench import Bench
from opperf_ml.measure.workloads.workload import Case, Workload
from opperf_ml.ops.collective import KINDS

_DTYPE = torch.bfloat16


def _build(bench: Bench, shape: Shape) -> Case:
    if mc2.is_mc2(shape):
        return mc2.build(bench, shape)
    kind = shape["kind"]
    elements = shape["bytes"] // _DTYPE.itemsize
    share = elements // shape["ranks"]
    sent_size = (share if kind == "all_gather" else elements,)
    received = bench.full((share if kind == "reduce_scatter" else elements,), 0, _DTYPE)
    exchanges = _exchanges()
    rank_number = distributed.get_rank(bench.group) + 1

    def call(sent: Tensor) -> Tensor:
        if kind == "all_reduce":
            distributed.all_reduce(sent, group=bench.group)
            return sent
        exchanges[kind](received, sent, group=bench.group)
        return received

    return Case(call, operands=lambda: (bench.full(sent_size, rank_number, _DTYPE),))


def _exchanges() -> dict[str, Callable[..., object]]:
    """Torch's function for each kind that does not work in place."""
    # Newer releases of torch rename these two.
    gather = getattr(distributed, "all_gather_single", distributed.all_gather_into_tensor)
    scatter = getattr(distributed, "reduce_scatter_single", distributed.reduce_scatter_tensor)
    return {
        "all_gather": gather,
        "reduce_scatter": scatter,
        "all_to_all": distributed.all_to_all_single,
    }


def _known_result(shape: Shape) -> Tensor:
    """What the first call leaves with every rank."""
    if mc2.is_mc2(shape):
        return torch.ones(mc2.input_size(shape))
    elements = shape["bytes"] // _DTYPE.itemsize
    share = elements // shape["ranks"]
    rank_numbers = torch.arange(1.0, shape["ranks"] + 1)
    if shape["kind"] in ("all_gather", "all_to_all"):
        return rank_numbers.repeat_interleave(share)
    return rank_numbers.sum().expand(elements if shape["kind"] == "all_reduce" else share)


def _objection(bench: Bench, shape: Shape) -> str:
    if mc2.is_mc2(shape):
        return mc2.objection(bench, shape)
    pieces = 1 if shape["kind"] == "all_reduce" else shape["ranks"]
    if shape["bytes"] % (_DTYPE.itemsize * pieces):
        return "bytes must divide into 16-bit elements, equally among the ranks"
    return ""


def _memory_bytes(bench: Bench, shape: Shape) -> float:
    buffers_bytes = 3.0 * shape["bytes"]
    # Under MC2, a rank needs room for what every rank sends.
    return buffers_bytes * shape["ranks"] if mc2.is_mc2(shape) else buffers_bytes


WORKLOAD = Workload(
    npu=_build,
    portable=_build,
    objection=_objection,
    memory_bytes=_memory_bytes,
    examples=tuple({"kind": kind, "bytes": 4096, "ranks": 2} for kind in KINDS),
    known_result=_known_result,
)
