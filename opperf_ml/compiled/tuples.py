"""Reading a caller's tuples of numbers in compiled code.

Python takes tens of nanoseconds to check or convert each number, which adds up to more than the
work on them. So compiled code is handed the tuple itself, as an `OBJECT`, and reads it through
CPython's stable C interface. It must hold the GIL. Only plain tuples, ints and floats are read:
those cannot change or run any code, and reading them raises nothing. Python deals with the rest.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

from opperf_ml.compiled.jit import jitable
from opperf_ml.compiled.pointers import (
    WORD,
    Context,
    Intrinsic,
    Signature,
    TypingContext,
    intrinsic,
)

NO_TUPLE = -1  # In place of a length.

_OVERFLOW_FLAG = ir.IntType(32)
_TYPE_WORD = object.__basicsize__ // 8 - 1  # Every object's header ends with its type's address.


class _Borrowed(types.Type):
    """Any Python object, as its address. The caller keeps it alive."""


OBJECT = _Borrowed("borrowed_object")  # The type of such an argument, in a signature.
extending.register_model(_Borrowed)(extending.models.OpaqueModel)
extending.unbox(_Borrowed)(lambda _type, value, _context: extending.NativeValue(value))


def _type_test(symbol: str) -> Callable[[Any], bool]:
    """Make an intrinsic that says whether an object is of exactly the type with this C name."""

    def has_type(typing_context: TypingContext, value: types.Type) -> Intrinsic:
        def generate(
            context: Context,
            builder: ir.IRBuilder,
            signature: Signature,
            arguments: Sequence[ir.Value],
        ) -> ir.Value:
            (value,) = arguments
            header = builder.bitcast(value, value.type.as_pointer())
            found = builder.load(builder.gep(header, [WORD(_TYPE_WORD)]))
            wanted = context.get_python_api(builder).get_c_object(symbol)
            return builder.icmp_unsigned("==", found, wanted)

        return types.boolean(OBJECT), generate

    return intrinsic(has_type)


_is_tuple = _type_test("PyTuple_Type")
_is_int = _type_test("PyLong_Type")
_is_float = _type_test("PyFloat_Type")
_length = types.ExternalFunction("PyTuple_Size", types.intp(OBJECT))
_float_value = types.ExternalFunction("PyFloat_AsDouble", types.float64(OBJECT))
# It takes a tuple, and an index that is within it.
item: Any = types.ExternalFunction("PyTuple_GetItem", OBJECT(OBJECT, types.intp))


@intrinsic
def _int_value(typing_context: TypingContext, value: types.Type) -> Intrinsic:
    """Return an int's value, or NaN if it is too large for a word."""

    def generate(
        context: Context, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        (value,) = arguments
        overflow = cgutils.alloca_once(builder, _OVERFLOW_FLAG)
        convert = cgutils.get_or_insert_function(
            builder.module,
            ir.FunctionType(WORD, [value.type, overflow.type]),
            "PyLong_AsLongLongAndOverflow",
        )
        number = builder.sitofp(builder.call(convert, [value, overflow]), ir.DoubleType())
        fits = cgutils.is_null(builder, builder.load(overflow))
        return builder.select(fits, number, ir.DoubleType()(math.nan))

    return types.float64(OBJECT), generate


@jitable
def tuple_length(value: Any) -> int:
    """Return the length of a plain tuple, or NO_TUPLE."""
    return _length(value) if _is_tuple(value) else NO_TUPLE


@jitable
def int_or_nan(value: Any) -> float:
    """Return the value of a plain int as a double, or NaN."""
    return _int_value(value) if _is_int(value) else math.nan


@jitable
def number_or_nan(value: Any) -> float:
    """Return the value of a plain float or int, or NaN."""
    return _float_value(value) if _is_float(value) else int_or_nan(value)
