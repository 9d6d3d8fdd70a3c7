"""One rank's part in a collective over `bench.group`, on 16-bit elements. `bytes` is the full buffer."""

import torch
from torch import Tensor, distributed

from opperf_ml.core.fields import Shape
from opperf_ml.measure.workloads import mc2
from opperf_ml.measure.workloads.bench import Bench, Case, Workload
from opperf_ml.ops.collective import KINDS, MODEL_KINDS

_DTYPE = torch.bfloat16


def _build(bench: Bench, shape: Shape) -> Case:
    if shape["kind"] in MODEL_KINDS:
        return mc2.build(bench, shape)
    kind, group, whole = shape["kind"], bench.group, shape["bytes"] // _DTYPE.itemsize
    share = whole // shape["ranks"]
    received = bench.full((share if kind == "reduce_scatter" else whole,), 0, _DTYPE)
    # Newer releases of torch rename these two.
    gather = getattr(distributed, "all_gather_single", distributed.all_gather_into_tensor)
    scatter = getattr(distributed, "reduce_scatter_single", distributed.reduce_scatter_tensor)
    exchanges = {
        "all_gather": gather,
        "reduce_scatter": scatter,
        "all_to_all": distributed.all_to_all_single,
    }

    def call(sent: Tensor) -> Tensor:
        if kind == "all_reduce":
            distributed.all_reduce(sent, group=group)
            return sent
        exchanges[kind](received, sent, group=group)
        return received

    # Each rank sends its own number, from one.
    size, value = (share if kind == "all_gather" else whole,), distributed.get_rank(group) + 1
    return Case(call, lambda: (bench.full(size, value, _DTYPE),))


def expected(shape: Shape) -> Tensor:
    """What the first call leaves with every rank."""
    if shape["kind"] in MODEL_KINDS:
        return torch.ones(mc2.sizes(shape))
    ranks, whole = shape["ranks"], shape["bytes"] // _DTYPE.itemsize
    numbers = torch.arange(1.0, ranks + 1)
    if shape["kind"] in ("all_gather", "all_to_all"):
        return numbers.repeat_interleave(whole // ranks)
    return numbers.sum().expand(whole if shape["kind"] == "all_reduce" else whole // ranks)


def _objection(bench: Bench, shape: Shape) -> str:
    if shape["kind"] in MODEL_KINDS:
        return mc2.limits(bench, shape)
    pieces = 1 if shape["kind"] == "all_reduce" else shape["ranks"]
    return (
        "bytes must divide into 16-bit elements, equally among the ranks"
        if shape["bytes"] % (2 * pieces)
        else ""
    )


WORKLOAD = Workload(
    _build,
    _build,
    _objection,
    lambda bench, shape: (
        3.0 * shape["bytes"] * (shape["ranks"] if shape["kind"] in MODEL_KINDS else 1)
    ),
    examples=tuple({"kind": kind, "bytes": 4096, "ranks": 2} for kind in KINDS),
)
