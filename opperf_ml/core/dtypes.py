"""Element types: their widths, the peak that they run at, and their spellings."""

from typing import NamedTuple


class Dtype(NamedTuple):
    """How an operator holds its weights and its activations."""

    weight_bits: int  # Also those of a KV cache.
    activation_bits: int  # As the matrix units take them.
    peak: str  # Whose arithmetic rate applies: fp16, fp32, int8 or fp8.
    # Whether its time includes a separate pass that quantises the activations.
    quantises_input: bool = False
    # The number format that the matrix units must have, where few chips have it.
    matrix_format: str = ""

    @property
    def quantised(self) -> bool:
        return self.weight_bits < 16

    @property
    def peak_multiple(self) -> int:
        """Matrix units multiply 4-bit numbers at twice their 8-bit peak."""
        return 2 if self.activation_bits == 4 else 1

    @property
    def arithmetic(self) -> tuple[int, int, str, str]:
        """What two types must share to run much the same kernels."""
        return self.weight_bits, self.activation_bits, self.peak, self.matrix_format

    @property
    def result_bits(self) -> int:
        """The width of an output. Quantised products still return 16 bits."""
        return max(self.activation_bits, 16)


# Bundles hold a dtype as its place here, so new ones go at the end. The place says nothing else.
DTYPES = {
    "bf16": Dtype(16, 16, "fp16"),
    "fp16": Dtype(16, 16, "fp16"),
    "fp32": Dtype(32, 32, "fp32"),
    "int8": Dtype(8, 8, "int8"),
    "w8a8": Dtype(8, 8, "int8", quantises_input=True),
    "fp8": Dtype(8, 8, "fp8"),
    "fp8_block": Dtype(8, 8, "fp8"),
    "w4a8": Dtype(4, 8, "int8", quantises_input=True),
    "w4a16": Dtype(4, 16, "fp16"),
    "w8a16": Dtype(8, 16, "fp16"),
    "w4a4": Dtype(4, 4, "int8", quantises_input=True, matrix_format="int4"),
    "mxfp8": Dtype(8, 8, "fp8", quantises_input=True, matrix_format="mxfp8"),
    "mxfp4": Dtype(4, 4, "fp8", quantises_input=True, matrix_format="mxfp4"),
    "nvfp4": Dtype(4, 4, "fp8", quantises_input=True, matrix_format="nvfp4"),
}
MATRIX_FORMATS = tuple(dtype.matrix_format for dtype in DTYPES.values() if dtype.matrix_format)

# What torch, CANN and checkpoints call these types, in lower case.
SPELLINGS = {
    "bfloat16": "bf16",
    "dt_bf16": "bf16",
    "float16": "fp16",
    "half": "fp16",
    "f16": "fp16",
    "dt_float16": "fp16",
    "float32": "fp32",
    "float": "fp32",
    "f32": "fp32",
    "dt_float": "fp32",
    "i8": "int8",
    "dt_int8": "int8",
    "w8a8_dynamic": "w8a8",
    "w8a8_int8": "w8a8",
    "w4a8_dynamic": "w4a8",
    "w4a4_dynamic": "w4a4",
    "w8a8_mxfp8": "mxfp8",
    "w4a4_mxfp4": "mxfp4",
    "float8": "fp8",
    "float8_e4m3fn": "fp8",
    "fp8_e4m3": "fp8",
    "e4m3": "fp8",
}


def twins(dtype: str) -> list[str]:
    """List `dtype`, then the others of its widths and peak, which run much the same kernels."""
    if dtype not in DTYPES:  # A family with no dtype.
        return [dtype]
    arithmetic = DTYPES[dtype].arithmetic
    others = [name for name in DTYPES if name != dtype and DTYPES[name].arithmetic == arithmetic]
    return [dtype, *others]
