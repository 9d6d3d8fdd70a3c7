"""The table of which CANN kernel types are which of our ops."""

import re
from collections.abc import Callable

from opperf_ml.data.tables.sheet import Row
from opperf_ml.importers.cann import matmul, vector
from opperf_ml.importers.cann.tensors import Call, Converted
from opperf_ml.importers.row_reader import Case, Skipped

NO_MATCHING_OP = "no op of ours matches the kernel"
NO_MESSAGE_SIZES = "message sizes and ranks are not recorded"
EMPTY_TENSOR = "an empty tensor, or a size that was not fixed"

_Converter = Callable[[Call], Converted]

# These two give the kernel types that each function converts.
_PRODUCTS: dict[_Converter, list[str]] = {
    matmul.matmul: ["MatMul", "MatMulV2", "MatMulV3", "MatMulCommon"],
    matmul.batch_matmul: ["BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", "BatchMatMulNd"],
    matmul.transpose_batch_matmul: ["TransposeBatchMatMul"],
    matmul.quant_matmul: ["QuantBatchMatmulV3"],
}
_VECTOR_KERNELS: dict[_Converter, list[str]] = {
    vector.add: ["Add", "AddV2"],
    vector.mul: ["Mul"],
    vector.rms_norm: ["RmsNorm"],
    vector.add_rms_norm: ["AddRmsNorm", "AddRmsNormBias", "InplaceAddRmsNorm"],
    vector.swiglu: ["SwiGlu"],
    vector.rope: ["RotaryPositionEmbedding", "RotaryMul", "InterleaveRope", "_triton_rope_siso"],
    vector.paired_rope: ["ApplyRotaryPosEmb", "AtbRopeKernel", "_triton_rope"],
    vector.softmax: ["SoftmaxV2"],
    vector.quant: ["DynamicQuant"],
    vector.pad: ["Pad", "PadV3"],
}
# Why any other kernel is skipped. The first pattern that is found in its name decides.
_REASONS_TO_SKIP = {
    "^$": "no kernel type is recorded; a profile needs profiler_level=ProfilerLevel.Level1",
    "grad|backprop": "a gradient",
    "attention|indexer|ringmla": "KV lengths or the kind of mask are not recorded",
    "groupedmatmul": "tokens per expert are not recorded",
    "^hcom": NO_MESSAGE_SIZES,
}


def _by_kernel(op: str, table: dict[_Converter, list[str]]) -> dict[str, tuple[str, _Converter]]:
    by_kernel = {}
    for converter, kernels in table.items():
        for kernel in kernels:
            by_kernel[kernel.lower()] = (op, converter)
    return by_kernel


_PRODUCT_CONVERTERS = _by_kernel("gemm", _PRODUCTS)
_CONVERTERS = _PRODUCT_CONVERTERS | _by_kernel("elementwise", _VECTOR_KERNELS)


def is_product(kernel: str) -> bool:
    """Tell whether a kernel type is one of the matrix products that we read."""
    return _plain_name(kernel) in _PRODUCT_CONVERTERS


def is_collective(kernel: str) -> bool:
    """Tell whether a kernel type is one of HCCL's, which exchange data between ranks."""
    return kernel.lower().startswith("hcom")


def kernel_case(kernel: str, row: Row, call_of: Callable[[Row], Call], method: str) -> Case:
    """Return what a row measured. Its tensors are read only if the kernel is one that we know."""
    name = _plain_name(kernel)
    if name not in _CONVERTERS:
        raise Skipped(_reason_to_skip(name))
    op, convert = _CONVERTERS[name]
    call = call_of(row)
    _skip_if_empty(call)
    converted = convert(without_empty_inputs(call))
    return Case(op, converted.fields, method, assumed=converted.assumed)


def _plain_name(kernel: str) -> str:
    return kernel.lower().removesuffix("aicore")


def _reason_to_skip(name: str) -> str:
    for pattern, reason in _REASONS_TO_SKIP.items():
        if re.search(pattern, name):
            return reason
    return NO_MATCHING_OP


def _skip_if_empty(call: Call) -> None:
    sizes = call.input(0).dims + call.input(1).dims + call.output.dims
    if any(size < 1 for size in sizes):
        raise Skipped(EMPTY_TENSOR)


def without_empty_inputs(call: Call) -> Call:
    """Mark as left out each optional input that was given as a tensor of no elements."""
    inputs = [tensor if tensor.size else tensor._replace(dims=()) for tensor in call.inputs]
    return Call(inputs, call.outputs)
