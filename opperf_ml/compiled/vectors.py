"""The inner loops of a prediction, written on LLVM vectors of float32.

The auto-vectoriser keeps none of them in registers. Each public function is a Numba intrinsic: it
returns its signature and a `generate` function, which emits LLVM instructions through a builder.
Only compiled code can call one, and it leaves out the first argument.
"""

import functools
import math
from collections.abc import Callable, Sequence

from llvmlite import ir
from numba import types
from numba.core import cgutils

from opperf_ml.compiled.pointers import (
    WORD,
    Context,
    Intrinsic,
    Signature,
    TypingContext,
    intrinsic,
)

LANES = 32  # The floats in one vector. It is also the most inputs that a model may have.
DIMENSIONS = 16  # Of a trend's centres.
DEPTH = 5  # Of a tree.
LEAVES = 2**DEPTH
SPLITS = LEAVES - 1

_FLOAT = ir.FloatType()
_INT32 = ir.IntType(32)
_VECTOR = ir.VectorType(_FLOAT, LANES)
_INT_VECTOR = ir.VectorType(_INT32, LANES)
_POINT = ir.VectorType(_FLOAT, DIMENSIONS)
_FLOATS = types.CPointer(types.float32)
_INTEGERS = types.CPointer(types.int32)
_ALIGN = 4  # Arrays are aligned only to one float.
_FUSED = ("contract",)  # Lets a product and a sum become one instruction.

_MANTISSA_BITS = 23
_ROOT_HALF_BITS = 0x3F3504F3  # The square root of 1/2, as a float32.

# A block of a trend's centres has a row for each coordinate, and then these two.
_SQUARED_LENGTHS_ROW = DIMENSIONS
_WEIGHTS_ROW = DIMENSIONS + 1
_BLOCK_ROWS = DIMENSIONS + 2
_DECAY_SQUARINGS = 3  # They raise to the power `bundle.trend.DECAY_POWER`.
_FAR = 1e30


def _constant(value: float) -> ir.Value:
    return _VECTOR([value] * LANES)


def _splat(builder: ir.IRBuilder, value: ir.Value, lanes: int = LANES) -> ir.Value:
    """A vector that has `value` in every lane."""
    first = builder.insert_element(_VECTOR(ir.Undefined), value, _INT32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INT32, lanes)([0] * lanes))


def _element(builder: ir.IRBuilder, array: ir.Value, index: ir.Value) -> ir.Value:
    return builder.load(builder.gep(array, [index]))


def _row_pointer(builder: ir.IRBuilder, array: ir.Value, row: ir.Value) -> ir.Value:
    """Where a row of an array [rows, LANES] starts."""
    start = builder.gep(array, [builder.mul(row, WORD(LANES))])
    return builder.bitcast(start, _VECTOR.as_pointer())


def _row(builder: ir.IRBuilder, array: ir.Value, row: ir.Value) -> ir.Value:
    return builder.load(_row_pointer(builder, array, row), align=_ALIGN)


def _flat_index(builder: ir.IRBuilder, row: ir.Value, width: int, column: int) -> ir.Value:
    return builder.add(builder.mul(row, WORD(width)), WORD(column))


def _minimum(builder: ir.IRBuilder, left: ir.Value, right: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered("<", left, right), left, right)


def _reduce_lanes(
    builder: ir.IRBuilder, vector: ir.Value, combine: Callable[[ir.Value, ir.Value], ir.Value]
) -> ir.Value:
    """Combine a vector's halves until one lane is left, and return that as a double."""
    width = LANES // 2
    while width:
        mask = ir.VectorType(_INT32, width)
        lower = builder.shuffle_vector(vector, vector, mask(list(range(width))))
        upper = builder.shuffle_vector(vector, vector, mask(list(range(width, 2 * width))))
        vector = combine(lower, upper)
        width //= 2
    return builder.fpext(builder.extract_element(vector, _INT32(0)), ir.DoubleType())


def _logarithm(builder: ir.IRBuilder, values: ir.Value) -> ir.Value:
    """Write each value as m * 2^exponent, with m between 0.71 and 1.41.

    Then log m = 2 atanh((m - 1) / (m + 1)), whose series is short.
    """
    bits = builder.bitcast(values, _INT_VECTOR)
    shift = _INT_VECTOR([_MANTISSA_BITS] * LANES)
    exponent = builder.ashr(builder.sub(bits, _INT_VECTOR([_ROOT_HALF_BITS] * LANES)), shift)
    mantissa = builder.bitcast(builder.sub(bits, builder.shl(exponent, shift)), _VECTOR)
    ones = _constant(1.0)
    ratio = builder.fdiv(builder.fsub(mantissa, ones), builder.fadd(mantissa, ones))
    square = builder.fmul(ratio, ratio)
    series = _constant(2 / 9)
    for power in (7, 5, 3, 1):
        series = builder.fadd(builder.fmul(series, square), _constant(2 / power))
    of_exponent = builder.fmul(builder.sitofp(exponent, _VECTOR), _constant(math.log(2)))
    return builder.fadd(of_exponent, builder.fmul(series, ratio))


@intrinsic
def logarithms(typing_context: TypingContext, values: types.Type) -> Intrinsic:
    """Replace LANES positive floats by their logarithms.

    Training uses this too, because a tree must see the same bits as it will when predicting.
    """

    def generate(
        context: Context, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        (values,) = arguments
        pointer = _row_pointer(builder, values, WORD(0))
        result = _logarithm(builder, builder.load(pointer, align=_ALIGN))
        builder.store(result, pointer, align=_ALIGN)
        return context.get_dummy_value()

    return types.void(_FLOATS), generate


@intrinsic
def project(
    typing_context: TypingContext,
    inputs: types.Type,
    count: types.Type,
    origin: types.Type,
    projection: types.Type,
    point: types.Type,
) -> Intrinsic:
    """Set `point` to (inputs - origin) @ projection, where `projection` is [count, DIMENSIONS]."""

    def generate(
        context: Context, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        inputs, count, origin, projection, point = arguments
        rows = builder.bitcast(projection, _POINT.as_pointer())
        total = cgutils.alloca_once_value(builder, _POINT(None))
        with cgutils.for_range(builder, count) as loop:
            value = _element(builder, inputs, loop.index)
            offset = builder.fsub(value, _element(builder, origin, loop.index))
            row = builder.load(builder.gep(rows, [loop.index]), align=_ALIGN)
            part = builder.fmul(_splat(builder, offset, DIMENSIONS), row)
            builder.store(builder.fadd(builder.load(total), part), total)
        target = builder.bitcast(point, _POINT.as_pointer())
        builder.store(builder.load(total), target, align=_ALIGN)
        return context.get_dummy_value()

    return types.void(_FLOATS, types.int64, _FLOATS, _FLOATS, _FLOATS), generate


def _distances(
    builder: ir.IRBuilder,
    coordinates: Sequence[ir.Value],
    squared_length: ir.Value,
    block: ir.Value,
) -> ir.Value:
    """The distances from a point to a block's centres, as the root of |c|^2 + |p|^2 - 2 c.p."""
    squares = _row(builder, block, WORD(_SQUARED_LENGTHS_ROW))
    squares = builder.fadd(squares, _splat(builder, squared_length))
    for axis, coordinate in enumerate(coordinates):
        row = _row(builder, block, WORD(axis))
        part = builder.fmul(row, _splat(builder, coordinate), flags=_FUSED)
        squares = builder.fadd(squares, part, flags=_FUSED)
    zero = _constant(0.0)  # Rounding can take a square below it.
    squares = builder.select(builder.fcmp_ordered(">", squares, zero), squares, zero)
    square_root = cgutils.get_or_insert_function(
        builder.module, ir.FunctionType(_VECTOR, [_VECTOR]), f"llvm.sqrt.v{LANES}f32"
    )
    return builder.call(square_root, [squares])


def _weighted_similarity(builder: ir.IRBuilder, weights: ir.Value, distance: ir.Value) -> ir.Value:
    """The weights times (1 + 8 d) / (1 + d)^8, at distance d."""
    ones = _constant(1.0)
    decay = builder.fdiv(ones, builder.fadd(ones, distance))
    for _ in range(_DECAY_SQUARINGS):
        decay = builder.fmul(decay, decay)
    power = _constant(2.0**_DECAY_SQUARINGS)
    rise = builder.fadd(ones, builder.fmul(power, distance, flags=_FUSED), flags=_FUSED)
    return builder.fmul(builder.fmul(weights, rise), decay, flags=_FUSED)


@intrinsic
def kernel_sum(
    typing_context: TypingContext, point: types.Type, centres: types.Type, blocks: types.Type
) -> Intrinsic:
    """Return a trend's value at `point`, and the distance to its nearest centre.

    The value is the weighted sum of `bundle.trend.similarity` over the centres. `centres` is
    [blocks, DIMENSIONS + 2, LANES]: coordinates times -2, then squared lengths, then weights.
    """
    result = types.UniTuple(types.float64, 2)

    def generate(
        context: Context, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        point, centres, blocks = arguments
        total = cgutils.alloca_once_value(builder, _constant(0.0))
        least = cgutils.alloca_once_value(builder, _constant(_FAR))
        coordinates = [_element(builder, point, WORD(axis)) for axis in range(DIMENSIONS)]
        squares = (builder.fmul(coordinate, coordinate) for coordinate in coordinates)
        squared_length = functools.reduce(builder.fadd, squares)
        with cgutils.for_range(builder, blocks) as loop:
            block = builder.gep(centres, [builder.mul(loop.index, WORD(_BLOCK_ROWS * LANES))])
            distance = _distances(builder, coordinates, squared_length, block)
            weights = _row(builder, block, WORD(_WEIGHTS_ROW))
            part = _weighted_similarity(builder, weights, distance)
            builder.store(builder.fadd(builder.load(total), part, flags=_FUSED), total)
            builder.store(_minimum(builder, distance, builder.load(least)), least)
        value = _reduce_lanes(builder, builder.load(total), builder.fadd)
        nearest = _reduce_lanes(builder, builder.load(least), functools.partial(_minimum, builder))
        return context.make_tuple(builder, result, [value, nearest])

    return result(_FLOATS, _FLOATS, types.int64), generate


@intrinsic
def tree_sums(
    typing_context: TypingContext,
    inputs: types.Type,
    trees: types.Type,
    columns: types.Type,
    thresholds: types.Type,
    leaves: types.Type,
    sums: types.Type,
) -> Intrinsic:
    """Add up every tree's answer for LANES shapes at once, into `sums`.

    `inputs` is [inputs, LANES], `columns` and `thresholds` are [trees, SPLITS], and `leaves` is
    [trees, LEAVES]. Testing all of a tree's nodes and blending its leaves is more work than one
    walk, but has no branch or gather.
    """

    def generate(
        context: Context, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        inputs, trees, columns, thresholds, leaves, sums = arguments

        def value_under(node: int, tree: ir.Value) -> ir.Value:
            """Nodes are numbered level by level, so the leaves follow the splits."""
            if node >= SPLITS:
                leaf = _flat_index(builder, tree, LEAVES, node - SPLITS)
                return _splat(builder, _element(builder, leaves, leaf))
            below = value_under(2 * node + 1, tree)
            above = value_under(2 * node + 2, tree)
            split = _flat_index(builder, tree, SPLITS, node)
            tested = _row(builder, inputs, builder.sext(_element(builder, columns, split), WORD))
            threshold = _splat(builder, _element(builder, thresholds, split))
            return builder.select(builder.fcmp_ordered(">", threshold, tested), below, above)

        total = cgutils.alloca_once_value(builder, _constant(0.0))
        with cgutils.for_range(builder, trees) as loop:
            builder.store(builder.fadd(value_under(0, loop.index), builder.load(total)), total)
        builder.store(builder.load(total), _row_pointer(builder, sums, WORD(0)), align=_ALIGN)
        return context.get_dummy_value()

    return types.void(_FLOATS, types.int64, _INTEGERS, _FLOATS, _FLOATS, _FLOATS), generate
