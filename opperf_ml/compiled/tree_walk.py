"""Walking boosted trees for one shape, which is the largest part of a single query.

LLVM turns a loop over trees into gathers, which are slower than plain loads, so the walk is written
out. A step down a tree is two loads and a comparison of integers, with no branch:

- A float's *key* is a 32-bit integer that sorts as the float does.
- A split is one word, with its threshold's key in the high half and its input's number in the low.
- An input is a word with its key in the high half, and the low half all ones. So it is above a
  split's word exactly when the input is at or above the threshold.
"""

from collections.abc import Sequence

import numpy as np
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
from opperf_ml.compiled.vectors import DEPTH, LANES, LEAVES, SPLITS

# So many trees go down together, so that their loads overlap. More would not fit the registers.
GROUP_TREES = 8

# Nodes are numbered from 1, so that the children of node i are 2i and 2i + 1.
_ROOT = 1
_TREE = np.dtype([("splits", np.uint64, _ROOT + SPLITS), ("leaves", np.float32, LEAVES)])
_TREE_TYPE = ir.LiteralStructType(
    [ir.ArrayType(WORD, _ROOT + SPLITS), ir.ArrayType(ir.FloatType(), LEAVES)]
)
_SPLITS_FIELD = ir.IntType(32)(0)
_LEAVES_FIELD = ir.IntType(32)(1)

_HALF_BITS = 32
_LOW_HALF = 2**_HALF_BITS - 1
_SIGN_BIT = 2 ** (_HALF_BITS - 1)
_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_KEYS = ir.VectorType(ir.IntType(_HALF_BITS), LANES)
_WORDS = ir.VectorType(WORD, LANES)
_ALIGN = 4  # The inputs are aligned only to one float.


def walkable(columns: np.ndarray, thresholds: np.ndarray, leaves: np.ndarray) -> np.ndarray:
    """Lay out the arrays of `Trees` for `walk_trees`. Trees that add 0 fill the last group."""
    count = len(leaves)
    trees = np.zeros(count + -count % GROUP_TREES, _TREE)
    high_halves = _keys(thresholds).astype(np.uint64) << np.uint64(_HALF_BITS)
    trees["splits"][:count, _ROOT:] = high_halves | columns.astype(np.uint64)
    trees["leaves"][:count] = leaves
    return trees


def _keys(values: np.ndarray) -> np.ndarray:
    """Flip a negative float's every bit, and a positive one's sign."""
    bits = (values.astype(np.float32) + np.float32(0)).view(np.uint32)  # -0 + 0 is +0.
    return np.where(bits >= _SIGN_BIT, ~bits, bits | np.uint32(_SIGN_BIT))


def _input_words(builder: ir.IRBuilder, inputs: ir.Value) -> ir.Value:
    """Make an array of the words of LANES inputs, with keys as `_keys` gives them."""
    values = builder.load(builder.bitcast(inputs, _FLOATS.as_pointer()), align=_ALIGN)
    bits = builder.bitcast(builder.fadd(values, _FLOATS([0.0] * LANES)), _KEYS)
    ones_if_negative = builder.ashr(bits, _KEYS([_HALF_BITS - 1] * LANES))
    keys = builder.xor(bits, builder.or_(ones_if_negative, _KEYS([_SIGN_BIT] * LANES)))
    high_halves = builder.shl(builder.zext(keys, _WORDS), _WORDS([_HALF_BITS] * LANES))
    words = cgutils.alloca_once(builder, WORD, size=LANES)
    as_vector = builder.bitcast(words, _WORDS.as_pointer())
    builder.store(builder.or_(high_halves, _WORDS([_LOW_HALF] * LANES)), as_vector, align=_ALIGN)
    return words


def _opaque(builder: ir.IRBuilder, word: ir.Value) -> ir.Value:
    """Pass a word through an empty piece of assembly, which hides its origin from the optimiser."""
    return builder.asm(ir.FunctionType(WORD, [WORD]), "", "=r,0", [word], side_effect=False)


def _child(builder: ir.IRBuilder, tree: ir.Value, node: ir.Value, words: ir.Value) -> ir.Value:
    split = builder.load(builder.gep(tree, [WORD(0), _SPLITS_FIELD, node]))
    tested = builder.load(builder.gep(words, [builder.and_(split, WORD(_LOW_HALF))]))
    goes_right = builder.icmp_unsigned("<", split, tested)
    # LLVM would rebuild each node's number from all the comparisons above it, at twice the work.
    left = _opaque(builder, builder.add(node, node))
    return builder.add(left, builder.zext(goes_right, WORD))


def _leaf(builder: ir.IRBuilder, tree: ir.Value, node: ir.Value) -> ir.Value:
    place = builder.sub(node, WORD(_ROOT + SPLITS))
    return builder.load(builder.gep(tree, [WORD(0), _LEAVES_FIELD, place]))


@intrinsic
def walk_trees(
    typing_context: TypingContext, inputs: types.Type, trees_at: types.Type, count: types.Type
) -> Intrinsic:
    """Add up the answers of `count` trees from `walkable`, for LANES inputs.

    The sum is in single precision and in order, so it has the bits of `vectors.tree_sums`.
    """

    def generate(
        context: Context, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        inputs, trees_at, count = arguments
        trees = builder.inttoptr(trees_at, _TREE_TYPE.as_pointer())
        words = _input_words(builder, inputs)
        total = cgutils.alloca_once_value(builder, ir.FloatType()(0.0))
        with cgutils.for_range_slice(builder, WORD(0), count, WORD(GROUP_TREES)) as (first, _):
            start = builder.gep(trees, [first])
            group = [builder.gep(start, [WORD(place)]) for place in range(GROUP_TREES)]
            nodes = [WORD(_ROOT)] * GROUP_TREES
            for _ in range(DEPTH):
                for place, tree in enumerate(group):
                    nodes[place] = _child(builder, tree, nodes[place], words)
            for tree, node in zip(group, nodes, strict=True):
                builder.store(builder.fadd(builder.load(total), _leaf(builder, tree, node)), total)
        return builder.fpext(builder.load(total), ir.DoubleType())

    return types.float64(types.CPointer(types.float32), types.int64, types.int64), generate
