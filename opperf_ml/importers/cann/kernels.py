"""Which CANN kernel types are which of our ops."""

import re
from collections.abc import Callable
from typing import Any

from opperf_ml.data.tables.sheet import Row
from opperf_ml.importers.cann import matmul as matrix
from opperf_ml.importers.cann import vector
from opperf_ml.importers.cann.tensors import Call
from opperf_ml.importers.tally import Case, Skipped

Converter = Callable[[Call], tuple[dict[str, Any], str]]  # -> fields, and what was assumed

_PRODUCTS: dict[Converter, str] = {
    matrix.matmul: "MatMul MatMulV2 MatMulV3 MatMulCommon",
    matrix.batch_matmul: "BatchMatMul BatchMatMulV2 BatchMatMulV3 BatchMatMulNd",
    matrix.transpose_batch_matmul: "TransposeBatchMatMul",
    matrix.quant_matmul: "QuantBatchMatmulV3",
}
_VECTOR_OPS: dict[Converter, str] = {
    vector.add: "Add AddV2",
    vector.mul: "Mul",
    vector.rms_norm: "RmsNorm",
    vector.add_rms_norm: "AddRmsNorm AddRmsNormBias InplaceAddRmsNorm",
    vector.swiglu: "SwiGlu",
    vector.rope: "RotaryPositionEmbedding RotaryMul InterleaveRope _triton_rope_siso",
    vector.paired_rope: "ApplyRotaryPosEmb AtbRopeKernel _triton_rope",
    vector.softmax: "SoftmaxV2",
    vector.quant: "DynamicQuant",
    vector.pad: "Pad PadV3",
}
_CONVERTERS = {
    kernel: (op, converter)
    for op, converters in (("gemm", _PRODUCTS), ("elementwise", _VECTOR_OPS))
    for converter, kernels in converters.items()
    for kernel in kernels.lower().split()
}
_REASONS = (
    ("^$", "no kernel type is recorded; a profile needs profiler_level=ProfilerLevel.Level1"),
    ("grad|backprop", "a gradient"),
    ("attention|indexer|ringmla", "KV lengths or the kind of mask are not recorded"),
    ("groupedmatmul", "tokens per expert are not recorded"),
    ("^hcom", "message sizes and ranks are not recorded"),
)


def kernel_case(kernel: str, row: Row, call_of: Callable[[Row], Call], method: str) -> Case:
    name = kernel.lower().removesuffix("aicore")
    if name not in _CONVERTERS:
        reasons = (reason for pattern, reason in _REASONS if re.search(pattern, name))
        raise Skipped(next(reasons, "no op of ours matches the kernel"))
    op, convert = _CONVERTERS[name]
    call = call_of(row)
    if any(size < 1 for tensor in (*call.inputs[:2], call.outputs[0]) for size in tensor.dims):
        raise Skipped("an empty tensor, or a size that was not fixed")
    if not all(
        tensor.size for tensor in call.inputs
    ):  # An optional input may be given as a tensor of no elements.
        call = call._replace(
            inputs=[each if each.size else each._replace(dims=()) for each in call.inputs]
        )
    fields, assumed = convert(call)
    return Case(op, fields, method, assumed=assumed)
