"""The inner loops, written on LLVM vectors because the auto-vectoriser keeps none of them in registers."""

import functools
import math
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from opperf_ml.compiled.pointers import intrinsic

LANES = 32  # Also the most inputs that a model may have.
DIMENSIONS = 16  # Of a trend's centres.
DEPTH = 5  # Of a tree.
LEAVES = 2**DEPTH
SPLITS = LEAVES - 1
_FLOAT, _INDEX, _WORD = ir.FloatType(), ir.IntType(32), ir.IntType(64)
_VECTOR = ir.VectorType(_FLOAT, LANES)
_FLOATS, _INTEGERS = types.CPointer(types.float32), types.CPointer(types.int32)
_ROOT_HALF_BITS = 0x3F3504F3
_FUSED = ("contract",)


def _splat(builder: Any, value: Any, lanes: int = LANES) -> Any:
    first = builder.insert_element(_VECTOR(ir.Undefined), value, _INDEX(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INDEX, lanes)([0] * lanes))


def _lanes_at(builder: Any, pointer: Any, row: Any) -> Any:
    return builder.bitcast(
        builder.gep(pointer, [builder.mul(row, _WORD(LANES))]), _VECTOR.as_pointer()
    )


def _constant(value: float) -> Any:
    return _VECTOR([value] * LANES)


def _fold(builder: Any, vector: Any, combine: Any) -> Any:
    width = LANES // 2
    while width:
        mask = ir.VectorType(_INDEX, width)
        halves = [
            builder.shuffle_vector(vector, vector, mask(list(range(at, at + width))))
            for at in (0, width)
        ]
        vector, width = combine(*halves), width // 2
    return builder.fpext(builder.extract_element(vector, _INDEX(0)), ir.DoubleType())


@intrinsic
def logarithms(typing_context: Any, values: Any) -> Any:
    """Replace LANES positive floats by their logarithms. Training uses this too: a tree must see the same bits."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        place, words = _lanes_at(builder, arguments[0], _WORD(0)), ir.VectorType(_INDEX, LANES)
        bits = builder.bitcast(builder.load(place, align=4), words)
        exponent = builder.ashr(
            builder.sub(bits, words([_ROOT_HALF_BITS] * LANES)), words([23] * LANES)
        )
        mantissa = builder.bitcast(
            builder.sub(bits, builder.shl(exponent, words([23] * LANES))), _VECTOR
        )
        # log m = 2 atanh((m - 1) / (m + 1)), whose series is short for m between 0.71 and 1.41.
        ratio = builder.fdiv(
            builder.fsub(mantissa, _constant(1.0)), builder.fadd(mantissa, _constant(1.0))
        )
        square, series = builder.fmul(ratio, ratio), _constant(2 / 9)
        for power in (7, 5, 3, 1):
            series = builder.fadd(builder.fmul(series, square), _constant(2 / power))
        whole = builder.fmul(builder.sitofp(exponent, _VECTOR), _constant(math.log(2)))
        builder.store(builder.fadd(whole, builder.fmul(series, ratio)), place, align=4)
        return context.get_dummy_value()

    return types.void(_FLOATS), generate


@intrinsic
def project(
    typing_context: Any, inputs: Any, count: Any, origin: Any, projection: Any, point: Any
) -> Any:
    """point = (inputs - origin) @ projection"""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        inputs, count, origin, projection, point = arguments
        row = ir.VectorType(_FLOAT, DIMENSIONS)
        rows, total = (
            builder.bitcast(projection, row.as_pointer()),
            cgutils.alloca_once_value(builder, row(None)),
        )
        with cgutils.for_range(builder, count) as loop:
            offset = builder.fsub(
                *(builder.load(builder.gep(each, [loop.index])) for each in (inputs, origin))
            )
            part = builder.fmul(
                _splat(builder, offset, DIMENSIONS),
                builder.load(builder.gep(rows, [loop.index]), align=4),
            )
            builder.store(builder.fadd(builder.load(total), part), total)
        builder.store(builder.load(total), builder.bitcast(point, row.as_pointer()), align=4)
        return context.get_dummy_value()

    return types.void(_FLOATS, types.int64, _FLOATS, _FLOATS, _FLOATS), generate


@intrinsic
def kernel_sum(typing_context: Any, point: Any, centres: Any, blocks: Any) -> Any:
    """(weighted sum of `model.trend.similarity`, least distance) over `centres`.

    `centres` is [blocks, DIMENSIONS + 2, LANES]: coordinates times -2, then squared lengths, then weights.
    """
    result = types.UniTuple(types.float64, 2)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        point, centres, blocks = arguments
        root = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(_VECTOR, [_VECTOR]), f"llvm.sqrt.v{LANES}f32"
        )

        def lesser(one: Any, other: Any) -> Any:
            return builder.select(builder.fcmp_ordered("<", one, other), one, other)

        total, least = (
            cgutils.alloca_once_value(builder, _constant(start)) for start in (0.0, 1e30)
        )
        coordinates = [
            builder.load(builder.gep(point, [_WORD(axis)])) for axis in range(DIMENSIONS)
        ]
        length = functools.reduce(builder.fadd, (builder.fmul(each, each) for each in coordinates))
        with cgutils.for_range(builder, blocks) as block:

            def row(number: int) -> Any:
                place = builder.add(builder.mul(block.index, _WORD(DIMENSIONS + 2)), _WORD(number))
                return builder.load(_lanes_at(builder, centres, place), align=4)

            squares = builder.fadd(row(DIMENSIONS), _splat(builder, length))
            for axis, coordinate in enumerate(coordinates):
                part = builder.fmul(row(axis), _splat(builder, coordinate), flags=_FUSED)
                squares = builder.fadd(squares, part, flags=_FUSED)
            zero = _constant(0.0)
            distance = builder.call(
                root, [builder.select(builder.fcmp_ordered(">", squares, zero), squares, zero)]
            )
            decay = builder.fdiv(_constant(1.0), builder.fadd(_constant(1.0), distance))
            for _ in range(3):
                decay = builder.fmul(decay, decay)
            rise = builder.fadd(
                _constant(1.0), builder.fmul(_constant(8.0), distance, flags=_FUSED), flags=_FUSED
            )
            weighted = builder.fmul(builder.fmul(row(DIMENSIONS + 1), rise), decay, flags=_FUSED)
            builder.store(builder.fadd(builder.load(total), weighted, flags=_FUSED), total)
            builder.store(lesser(distance, builder.load(least)), least)
        folded = [
            _fold(builder, builder.load(total), builder.fadd),
            _fold(builder, builder.load(least), lesser),
        ]
        return context.make_tuple(builder, result, folded)

    return result(_FLOATS, _FLOATS, types.int64), generate


@intrinsic
def tree_sums(
    typing_context: Any,
    inputs: Any,
    trees: Any,
    columns: Any,
    thresholds: Any,
    leaves: Any,
    sums: Any,
) -> Any:
    """Every tree on LANES rows at once. `inputs` is [inputs, LANES].

    Testing all of a tree's nodes and blending its leaves is more work than one walk, but has no branch or gather.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        inputs, trees, columns, thresholds, leaves, sums = arguments
        total = cgutils.alloca_once_value(builder, _constant(0.0))
        with cgutils.for_range(builder, trees) as tree:

            def entry(array: Any, width: int, place: int) -> Any:
                return builder.load(
                    builder.gep(
                        array, [builder.add(builder.mul(tree.index, _WORD(width)), _WORD(place))]
                    )
                )

            def value(node: int) -> Any:
                if node >= SPLITS:
                    return _splat(builder, entry(leaves, LEAVES, node - SPLITS))
                below, above = value(2 * node + 1), value(2 * node + 2)
                tested = builder.load(
                    _lanes_at(builder, inputs, builder.sext(entry(columns, SPLITS, node), _WORD)),
                    align=4,
                )
                threshold = _splat(builder, entry(thresholds, SPLITS, node))
                return builder.select(builder.fcmp_ordered(">", threshold, tested), below, above)

            builder.store(builder.fadd(value(0), builder.load(total)), total)
        builder.store(builder.load(total), _lanes_at(builder, sums, _WORD(0)), align=4)
        return context.get_dummy_value()

    return types.void(_FLOATS, types.int64, _INTEGERS, _FLOATS, _FLOATS, _FLOATS), generate
