"""Shape and hardware to work terms and a feature row, through the one compiled kernel that serving also calls."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from opperf_ml.compiled.jit import compile_now
from opperf_ml.compiled.pointers import C_FUNCTION, call, doubles, floats, load
from opperf_ml.compiled.vectors import LANES, logarithms
from opperf_ml.hardware.profile import Chip, Hardware
from opperf_ml.ops import Family
from opperf_ml.ops.family import Formulas

# A kernel writes the least FLOPs and bytes, then all of its work terms, then all of its features.
FLOPS, BYTES, WORK_FIGURES = range(3)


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

    def __add__(self, other: "Description") -> "Description":
        return Description(
            *map(np.concatenate, zip(vars(self).values(), vars(other).values(), strict=True))
        )

    def __getitem__(self, rows: Any) -> "Description":
        return Description(*(array[rows] for array in vars(self).values()))


def describe(
    family: Family, hardware: Hardware, codes: np.ndarray, formulas: Formulas | None = None
) -> Description:
    """The terms and features are those of `formulas`; by default, the ones that new models are fitted on."""
    codes = np.array(codes, dtype=np.float64, order="C")
    term_places, feature_places = places(family, formulas or family.formulas)
    out = np.ones((len(codes), description_size(family)))
    logs = np.ones((len(codes), LANES), np.float32)
    regimes = np.empty(len(codes), dtype=np.int64)
    _describe_rows()(kernel(family).address, codes, np.array(hardware.chip()), out, regimes)
    logs[:, : len(feature_places)] = out[:, feature_places]
    _log_rows()(logs)
    terms, features = out.take(term_places, axis=1), logs[:, : len(feature_places)]
    return Description(codes, regimes, out[:, FLOPS], out[:, BYTES], terms, features)


def description_size(family: Family) -> int:
    return WORK_FIGURES + len(family.all_terms) + len(family.all_features)


def places(family: Family, formulas: Formulas) -> tuple[list[int], list[int]]:
    """Where the family's kernel writes these terms, and these features."""
    first_feature = WORK_FIGURES + len(family.all_terms)
    return (
        [WORK_FIGURES + family.all_terms.index(name) for name in formulas.terms],
        [first_feature + family.all_features.index(name) for name in formulas.features],
    )


@cache
def kernel(family: Family) -> Any:
    """The family's description as a C function (shape, chip, out) -> regime, or -1 for a broken rule.

    Calling families through an address keeps the serving engine free of them: it compiles once.
    """
    record, broken_rule, variant = family.record, family.broken_rule, family.variant
    work, describe_one = family.work, family.describe
    dtypes = len(family.regimes) // len(family.variants)
    dtype_field = family.names.index("dtype") if dtypes > 1 else 0

    def describe_shape(codes: Any, figures: Any, out: Any) -> int:
        shape = load(record, codes, 0)
        if broken_rule(shape) >= 0:
            return -1
        terms, features = describe_one(shape, load(Chip, figures, 0))
        out[FLOPS], out[BYTES] = work(shape)
        for index in range(len(terms)):
            out[WORK_FIGURES + index] = terms[index]
        for index in range(len(features)):
            out[WORK_FIGURES + len(terms) + index] = features[index]
        return variant(shape) * dtypes + int(codes[dtype_field]) % dtypes

    return compile_now(describe_shape, C_FUNCTION, name=family.name, as_c=True)


@cache
def _describe_rows() -> Any:
    def describe_rows(
        address: int, codes: np.ndarray, chip: np.ndarray, out: np.ndarray, regimes: np.ndarray
    ) -> None:
        for row in range(len(codes)):
            regimes[row] = call(
                address,
                doubles(codes, row * codes.shape[1]),
                chip,
                doubles(out, row * out.shape[1]),
            )

    return compile_now(
        describe_rows, "void(int64, float64[:, ::1], float64[::1], float64[:, ::1], int64[::1])"
    )


@cache
def _log_rows() -> Any:
    def log_rows(rows: np.ndarray) -> None:
        for row in range(len(rows)):
            logarithms(floats(rows, row * LANES))

    return compile_now(log_rows, "void(float32[:, ::1])")
