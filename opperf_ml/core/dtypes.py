"""Element types, their spellings and their sizes. Compiled code knows a dtype by its index."""

from opperf_ml.compiled.jit import jitable

DTYPES = ("bf16", "fp16", "fp32", "int8", "w8a8", "fp8", "fp8_block")
BF16, FP16, FP32, INT8, W8A8, FP8, FP8_BLOCK = range(len(DTYPES))

SPELLINGS = {
    **dict.fromkeys(("bfloat16", "dt_bf16"), "bf16"),
    **dict.fromkeys(("float16", "half", "f16", "dt_float16"), "fp16"),
    **dict.fromkeys(("float32", "float", "f32", "dt_float"), "fp32"),
    **dict.fromkeys(("i8", "dt_int8"), "int8"),
    **dict.fromkeys(("w8a8_dynamic", "w8a8_int8"), "w8a8"),
    **dict.fromkeys(("float8", "float8_e4m3fn", "fp8_e4m3", "e4m3"), "fp8"),
}


@jitable
def is_quantised(dtype: float) -> bool:
    return dtype >= INT8


@jitable
def operand_bytes(dtype: float) -> float:
    """Size of one element of a matrix product's inputs."""
    return 1.0 if is_quantised(dtype) else 4.0 if dtype == FP32 else 2.0


@jitable
def result_bytes(dtype: float) -> float:
    """Size of one activation element: quantised products still return 16 bits."""
    return 4.0 if dtype == FP32 else 2.0
