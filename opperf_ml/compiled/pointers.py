"""Raw memory for compiled code.

Handing Numba an array costs about 100 ns a call, and a model has dozens. So a model is packed once into records of
addresses, and a call passes one integer. Whoever holds the address must keep the arrays alive.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

intrinsic: Any = (
    extending.intrinsic
)  # Its callers leave out the first argument, which no annotation can say.

DOUBLES = types.CPointer(types.float64)
C_FUNCTION = types.int64(DOUBLES, DOUBLES, DOUBLES)
_WORD = ir.IntType(64)


def _as_word(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    """An address may come as a pointer, an array, an integer, or a double, which holds it exactly."""
    if isinstance(kind, types.Array):
        return builder.ptrtoint(context.make_array(kind)(context, builder, value).data, _WORD)
    if isinstance(kind, types.CPointer):
        return builder.ptrtoint(value, _WORD)
    return context.cast(builder, value, kind, types.int64)


def _pointer_to(element: Any) -> Callable[..., Any]:
    pointer = types.CPointer(element)

    def at(typing_context: Any, address: Any, offset: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            start = builder.inttoptr(
                _as_word(context, builder, arguments[0], address), context.get_value_type(pointer)
            )
            return builder.gep(start, [arguments[1]])

        return pointer(address, types.int64), generate

    return intrinsic(at)


doubles = _pointer_to(types.float64)  # (address, offset in elements) -> pointer
floats = _pointer_to(types.float32)
integers = _pointer_to(types.int32)


@intrinsic(prefer_literal=True)
def stack_doubles(typing_context: Any, count: Any) -> Any:
    """Scratch space on the caller's stack, which is what makes calls safe from many threads."""
    if not isinstance(count, types.IntegerLiteral):
        return None

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return cgutils.alloca_once(builder, ir.DoubleType(), size=count.literal_value)

    return DOUBLES(count), generate


@intrinsic
def load(typing_context: Any, record: Any, address: Any, index: Any) -> Any:
    """Record number `index` of an array of NamedTuples of doubles."""
    loaded = types.NamedUniTuple(
        types.float64, len(record.instance_class._fields), record.instance_class
    )

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        start = builder.inttoptr(
            _as_word(context, builder, arguments[1], address), ir.DoubleType().as_pointer()
        )
        start = builder.gep(start, [builder.mul(arguments[2], _WORD(len(loaded)))])
        values = [builder.load(builder.gep(start, [_WORD(place)])) for place in range(len(loaded))]
        return context.make_tuple(builder, loaded, values)

    return loaded(record, address, types.int64), generate


@intrinsic
def call(typing_context: Any, function: Any, first: Any, second: Any, third: Any) -> Any:
    """Call a C_FUNCTION by its address."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        words = [
            _as_word(context, builder, *each)
            for each in zip(arguments, signature.args, strict=True)
        ]
        pointer = ir.DoubleType().as_pointer()
        target = builder.inttoptr(words[0], ir.FunctionType(_WORD, [pointer] * 3).as_pointer())
        return builder.call(target, [builder.inttoptr(word, pointer) for word in words[1:]])

    return types.int64(function, first, second, third), generate
