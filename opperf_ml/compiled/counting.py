"""Searching a short sorted array by comparing all of it at once, which has no branch to miss."""

from collections.abc import Sequence

from llvmlite import ir
from numba import types

from opperf_ml.compiled.pointers import (
    DOUBLES,
    WORD,
    Context,
    Intrinsic,
    Signature,
    TypingContext,
    intrinsic,
)

_ALIGN = 8  # Arrays are aligned only to one double.


@intrinsic(prefer_literal=True)
def count_up_to(
    typing_context: TypingContext, values: types.Type, length: types.Type, limit: types.Type
) -> Intrinsic | None:
    """Count the doubles, of the first `length`, that are at most `limit`.

    `length` must be a constant below 64.
    """
    if not isinstance(length, types.IntegerLiteral):
        return None
    lanes = length.literal_value
    vector = ir.VectorType(ir.DoubleType(), lanes)
    first_lane = ir.IntType(32)(0)
    all_from_first = ir.VectorType(first_lane.type, lanes)([0] * lanes)

    def generate(
        context: Context, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        values, _, limit = arguments
        loaded = builder.load(builder.bitcast(values, vector.as_pointer()), align=_ALIGN)
        one_limit = builder.insert_element(vector(ir.Undefined), limit, first_lane)
        limits = builder.shuffle_vector(one_limit, one_limit, all_from_first)
        bits = builder.bitcast(builder.fcmp_ordered("<=", loaded, limits), ir.IntType(lanes))
        return builder.ctpop(builder.zext(bits, WORD))

    return types.int64(DOUBLES, length, types.float64), generate
