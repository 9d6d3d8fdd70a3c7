"""What compiled code can ask about a dtype, given its code."""

from opperf_ml.compiled.jit import jitable
from opperf_ml.core.dtypes import DTYPES

_WEIGHT_BYTES = tuple(each.weight_bits / 8 for each in DTYPES.values())
_ACTIVATION_BYTES = tuple(each.activation_bits / 8 for each in DTYPES.values())
_QUANTISES_INPUT = tuple(each.quantises_input for each in DTYPES.values())
_RESULT_BYTES = tuple(each.result_bits / 8 for each in DTYPES.values())


@jitable
def weight_bytes(dtype: float) -> float:
    """Size of one element of a weight, or of a KV cache."""
    return _WEIGHT_BYTES[int(dtype)]


@jitable
def activation_bytes(dtype: float) -> float:
    """Size of one element as the matrix units take it."""
    return _ACTIVATION_BYTES[int(dtype)]


@jitable
def result_bytes(dtype: float) -> float:
    return _RESULT_BYTES[int(dtype)]


@jitable
def is_quantised(dtype: float) -> bool:
    return weight_bytes(dtype) < 2


@jitable
def quantises_input(dtype: float) -> bool:
    return _QUANTISES_INPUT[int(dtype)]
