"""Raw memory for compiled code.

Handing Numba an array costs about 100 ns a call, and a model has dozens. So a model is packed once
into records of addresses, and a call passes one integer. Whoever holds the address must keep the
arrays alive.

The functions here are Numba intrinsics. Each is given the types of its arguments, and returns its
signature and a `generate` function, which emits LLVM instructions for their values. Only compiled
code can call one, and it leaves out the first argument.
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.core.base import BaseContext as Context
from numba.core.typing import Context as TypingContext
from numba.core.typing import Signature

Intrinsic = tuple[Signature, Callable[..., ir.Value]]
# No annotation can say that an intrinsic's callers leave out its first argument.
intrinsic: Any = extending.intrinsic

WORD = ir.IntType(64)
DOUBLES = types.CPointer(types.float64)
C_FUNCTION = types.int64(DOUBLES, DOUBLES, DOUBLES)
_DOUBLE_POINTER = ir.DoubleType().as_pointer()
_C_FUNCTION_POINTER = ir.FunctionType(WORD, [_DOUBLE_POINTER] * 3).as_pointer()


def _as_word(
    context: Context, builder: ir.IRBuilder, address: ir.Value, address_type: Any
) -> ir.Value:
    """An address may come as a pointer, an array, an integer, or a double that holds it exactly."""
    if isinstance(address_type, types.Array):
        array = context.make_array(address_type)(context, builder, address)
        return builder.ptrtoint(array.data, WORD)
    if isinstance(address_type, types.CPointer):
        return builder.ptrtoint(address, WORD)
    return context.cast(builder, address, address_type, types.int64)


def _pointer_to(element: types.Type) -> Callable[..., Any]:
    """Make an intrinsic that takes an address and an offset in elements, and gives a pointer."""
    pointer = types.CPointer(element)

    def at(
        typing_context: TypingContext, address_type: types.Type, offset: types.Type
    ) -> Intrinsic:
        def generate(
            context: Context,
            builder: ir.IRBuilder,
            signature: Signature,
            arguments: Sequence[ir.Value],
        ) -> ir.Value:
            address, offset = arguments
            word = _as_word(context, builder, address, address_type)
            return builder.gep(builder.inttoptr(word, context.get_value_type(pointer)), [offset])

        return pointer(address_type, types.int64), generate

    return intrinsic(at)


doubles = _pointer_to(types.float64)
floats = _pointer_to(types.float32)
integers = _pointer_to(types.int32)


@intrinsic(prefer_literal=True)
def stack_doubles(typing_context: TypingContext, count: types.Type) -> Intrinsic | None:
    """Make scratch space on the caller's stack, which is what makes calls safe from many threads.

    `count` must be a constant.
    """
    if not isinstance(count, types.IntegerLiteral):
        return None
    size = count.literal_value

    def generate(
        context: Context, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        return cgutils.alloca_once(builder, ir.DoubleType(), size=size)

    return DOUBLES(count), generate


@intrinsic
def load(
    typing_context: TypingContext,
    record: Any,
    address_type: types.Type,
    index: types.Type,
) -> Intrinsic:
    """Read record number `index` of an array of records. `record` is their NamedTuple of floats."""
    width = len(record.instance_class._fields)
    result = types.NamedUniTuple(types.float64, width, record.instance_class)

    def generate(
        context: Context, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        _, address, index = arguments
        array = builder.inttoptr(_as_word(context, builder, address, address_type), _DOUBLE_POINTER)
        start = builder.gep(array, [builder.mul(index, WORD(width))])
        values = [builder.load(builder.gep(start, [WORD(place)])) for place in range(width)]
        return context.make_tuple(builder, result, values)

    return result(record, address_type, types.int64), generate


@intrinsic
def call(
    typing_context: TypingContext,
    function: types.Type,
    first: types.Type,
    second: types.Type,
    third: types.Type,
) -> Intrinsic:
    """Call a `C_FUNCTION` by its address, with three more addresses as its arguments."""

    def generate(
        context: Context, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        target, *addresses = (
            _as_word(context, builder, address, address_type)
            for address, address_type in zip(arguments, signature.args, strict=True)
        )
        pointers = [builder.inttoptr(address, _DOUBLE_POINTER) for address in addresses]
        return builder.call(builder.inttoptr(target, _C_FUNCTION_POINTER), pointers)

    return types.int64(function, first, second, third), generate
