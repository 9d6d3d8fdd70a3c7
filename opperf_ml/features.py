"""Shape and hardware to work terms and a feature row, through the one compiled kernel that serving also calls."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numba import carray, types
from numba.extending import intrinsic
from numba.np.unsafe.ndarray import to_fixed_tuple

from opperf_ml.hardware.profile import Chip, Hardware
from opperf_ml.jit import compile_now
from opperf_ml.ops import Family

_DOUBLES = types.CPointer(types.float64)
_KERNEL = types.int64(_DOUBLES, _DOUBLES, _DOUBLES)
CHIP_FIGURES = len(Chip._fields)
WORK_FIGURES = 2  # A kernel writes the least FLOPs and bytes, then the work terms, then the features.


@dataclass(frozen=True)
class Description:
    """What a batch of shapes looks like to a model. Every array has one row per shape."""

    codes: np.ndarray  # [shapes, fields]
    regimes: np.ndarray  # Index into the family's regimes; negative for a shape that breaks a rule.
    flops: np.ndarray
    bytes: np.ndarray
    terms: np.ndarray  # [shapes, terms], microseconds
    features: np.ndarray  # [shapes, features], natural logarithms, float32

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: Any) -> "Description":
        return Description(*(array[rows] for array in vars(self).values()))


def describe(family: Family, hardware: Hardware, codes: np.ndarray) -> Description:
    codes = np.array(codes, dtype=np.float64, order="C")
    first_feature = WORK_FIGURES + len(family.weights)
    out = np.ones((len(codes), first_feature + len(family.features)))
    regimes = np.empty(len(codes), dtype=np.int64)
    _describe_rows()(kernel(family).address, codes, np.array(hardware.chip()), out, regimes)
    features = np.log(out[:, first_feature:]).astype(np.float32)
    return Description(codes, regimes, out[:, 0], out[:, 1], out[:, WORK_FIGURES:first_feature], features)


@cache
def kernel(family: Family) -> Any:
    """The family's description as a C function (shape, chip, out) -> regime, or -1 for a broken rule.

    Calling families through an address keeps the serving engine free of them: it compiles once.
    """
    record, broken_rule, variant = family.record, family.broken_rule, family.variant
    work, describe_one = family.work, family.describe
    fields, dtypes = len(family.fields), len(family.regimes) // len(family.variants)
    dtype_field = family.names.index("dtype") if dtypes > 1 else 0

    def describe_shape(codes: Any, figures: Any, out: Any) -> int:
        shape = record(*to_fixed_tuple(carray(codes, fields), fields))
        if broken_rule(shape) >= 0:
            return -1
        terms, features = describe_one(shape, Chip(*to_fixed_tuple(carray(figures, CHIP_FIGURES), CHIP_FIGURES)))
        out[0], out[1] = work(shape)
        for index in range(len(terms)):
            out[WORK_FIGURES + index] = terms[index]
        for index in range(len(features)):
            out[WORK_FIGURES + len(terms) + index] = features[index]
        return variant(shape) * dtypes + int(codes[dtype_field]) % dtypes

    return compile_now(describe_shape, _KERNEL, name=family.name, as_c=True)


@intrinsic
def call_kernel(typing_context: Any, address: Any, codes: Any, chip: Any, out: Any) -> Any:
    """Call a family's kernel with three contiguous float64 arrays."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        from llvmlite import ir

        arrays = zip(signature.args[1:], arguments[1:], strict=True)
        pointers = [context.make_array(kind)(context, builder, value).data for kind, value in arrays]
        function = ir.FunctionType(ir.IntType(64), [pointer.type for pointer in pointers])
        return builder.call(builder.inttoptr(arguments[0], function.as_pointer()), pointers)

    return types.int64(types.int64, codes, chip, out), generate


@cache
def _describe_rows() -> Any:
    def describe_rows(address: int, codes: np.ndarray, chip: np.ndarray, out: np.ndarray, regimes: np.ndarray) -> None:
        for row in range(len(codes)):
            regimes[row] = call_kernel(address, codes[row], chip, out[row])

    return compile_now(describe_rows, "void(int64, float64[:, ::1], float64[::1], float64[:, ::1], int64[::1])")
