"""What compiled code can ask about a dtype, given its code: its place in `DTYPES`."""

from opperf_ml.compiled.jit import jitable
from opperf_ml.core.dtypes import DTYPES

_WEIGHT_BYTES = tuple(dtype.weight_bits / 8 for dtype in DTYPES.values())
_ACTIVATION_BYTES = tuple(dtype.activation_bits / 8 for dtype in DTYPES.values())
_QUANTISED = tuple(dtype.quantised for dtype in DTYPES.values())
_QUANTISES_INPUT = tuple(dtype.quantises_input for dtype in DTYPES.values())
_RESULT_BYTES = tuple(dtype.result_bits / 8 for dtype in DTYPES.values())


@jitable
def weight_bytes(dtype: float) -> float:
    """The size of one element of a weight, or of a KV cache."""
    return _WEIGHT_BYTES[int(dtype)]


@jitable
def activation_bytes(dtype: float) -> float:
    """The size of one element as the matrix units take it."""
    return _ACTIVATION_BYTES[int(dtype)]


@jitable
def result_bytes(dtype: float) -> float:
    """The size of one element of an output."""
    return _RESULT_BYTES[int(dtype)]


@jitable
def is_quantised(dtype: float) -> bool:
    """Whether its weights have fewer than 16 bits."""
    return _QUANTISED[int(dtype)]


@jitable
def quantises_input(dtype: float) -> bool:
    """Whether its time includes a separate pass that quantises the activations."""
    return _QUANTISES_INPUT[int(dtype)]
