"""Element types: their widths, the peak that they run at, and their spellings."""

from typing import NamedTuple


class Dtype(NamedTuple):
    weight_bits: int  # Also those of a KV cache.
    activation_bits: int  # As the matrix units take them.
    peak: str  # Whose arithmetic rate applies: fp16, fp32, int8 or fp8.
    quantises_input: bool = (
        False  # Whether its time includes a separate pass that quantises the activations.
    )

    @property
    def quantised(self) -> bool:
        return self.weight_bits < 16

    @property
    def arithmetic(self) -> tuple[int, int, str]:
        return self.weight_bits, self.activation_bits, self.peak

    @property
    def result_bits(self) -> int:
        """Quantised products still return 16 bits."""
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
}

SPELLINGS = {
    **dict.fromkeys(("bfloat16", "dt_bf16"), "bf16"),
    **dict.fromkeys(("float16", "half", "f16", "dt_float16"), "fp16"),
    **dict.fromkeys(("float32", "float", "f32", "dt_float"), "fp32"),
    **dict.fromkeys(("i8", "dt_int8"), "int8"),
    **dict.fromkeys(("w8a8_dynamic", "w8a8_int8"), "w8a8"),
    "w4a8_dynamic": "w4a8",
    **dict.fromkeys(("float8", "float8_e4m3fn", "fp8_e4m3", "e4m3"), "fp8"),
}


def twins(dtype: str) -> list[str]:
    """The types of the same widths and peak, which run much the same kernels. `dtype` itself comes first."""
    if dtype not in DTYPES:  # A family with no dtype.
        return [dtype]
    alike = (name for name, each in DTYPES.items() if each.arithmetic == DTYPES[dtype].arithmetic)
    return sorted(alike, key=lambda name: name != dtype)
