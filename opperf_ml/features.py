"""From shapes and a chip to the work terms and features that a model reads.

Training comes through here, and prediction calls the same compiled kernel, so the two cannot
disagree. `ops.family` says what terms and features are.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from opperf_ml.compiled.jit import CFunction, compile_now
from opperf_ml.compiled.pointers import C_FUNCTION, call, doubles, floats, load
from opperf_ml.compiled.vectors import LANES, logarithms
from opperf_ml.hardware.profile import Chip, Hardware
from opperf_ml.ops import Family
from opperf_ml.ops.family import NO_RULE_BROKEN, Formulas

# A kernel writes the least FLOPs and bytes, then all of its work terms, then all of its features.
FLOPS = 0
BYTES = 1
_FIRST_TERM = 2

_NO_REGIME = -1  # What a kernel returns for a shape that breaks a rule.


@dataclass(frozen=True)
class Description:
    """What a batch of shapes looks like to a model. Every array has one row for each shape."""

    codes: np.ndarray  # [shapes, fields]
    regimes: np.ndarray  # Index into the family's regimes; negative for a shape that breaks a rule.
    flops: np.ndarray
    bytes: np.ndarray
    terms: np.ndarray  # [shapes, terms], microseconds
    features: np.ndarray  # [shapes, features], natural logarithms, float32

    def __len__(self) -> int:
        return len(self.codes)

    def __add__(self, other: "Description") -> "Description":
        """These shapes, followed by the other's."""
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Description(*map(np.concatenate, pairs))

    def __getitem__(self, rows: np.ndarray | slice | Sequence[int]) -> "Description":
        """The shapes that a mask, a slice or a list of rows selects."""
        return Description(*(array[rows] for array in vars(self).values()))


def describe(
    family: Family, hardware: Hardware, codes: np.ndarray, formulas: Formulas | None = None
) -> Description:
    """Describe shapes, given as `Family.encode` returns them.

    The terms and features are those of `formulas`: by default, what new models are fitted on.
    """
    codes = np.array(codes, dtype=np.float64, order="C")
    # A shape that breaks a rule keeps these ones, which have a logarithm.
    outputs = np.ones((len(codes), description_size(family)))
    regimes = np.empty(len(codes), dtype=np.int64)
    figures = kernel_figures(family, hardware)
    _describe_rows()(kernel(family).address, codes, figures, outputs, regimes)
    term_places, feature_places = places(family, formulas or family.formulas)
    return Description(
        codes=codes,
        regimes=regimes,
        flops=outputs[:, FLOPS],
        bytes=outputs[:, BYTES],
        terms=outputs.take(term_places, axis=1),
        features=_logarithms_of(outputs[:, feature_places]),
    )


def kernel_figures(family: Family, hardware: Hardware) -> np.ndarray:
    """What the family's kernel takes beside a shape: the chip, and then any program."""
    return np.array([*hardware.chip(), *family.program])


def description_size(family: Family) -> int:
    """How many numbers the family's kernel writes."""
    return _FIRST_TERM + len(family.all_terms) + len(family.all_features)


def places(family: Family, formulas: Formulas) -> tuple[list[int], list[int]]:
    """Where the family's kernel writes these terms, and where it writes these features."""
    first_feature = _FIRST_TERM + len(family.all_terms)
    terms = [_FIRST_TERM + family.all_terms.index(name) for name in formulas.terms]
    features = [first_feature + family.all_features.index(name) for name in formulas.features]
    return terms, features


@cache
def kernel(family: Family) -> CFunction:
    """Compile the family as a C function of (shape, chip, output) that returns the shape's regime.

    The rest of prediction calls a family through this address, and so compiles once for them all.
    """
    if family.interpreter:
        return family.interpreter()
    # Numba can capture functions and numbers, but not the family that holds them.
    record = family.record
    broken_rule = family.broken_rule
    variant = family.variant
    work = family.work
    describe_record = family.describe
    dtype_count = len(family.regimes) // len(family.variants)
    dtype_field = family.names.index("dtype") if dtype_count > 1 else 0

    def describe_shape(codes: Any, chip_figures: Any, output: Any) -> int:
        shape = load(record, codes, 0)
        if broken_rule(shape) != NO_RULE_BROKEN:
            return _NO_REGIME
        terms, features = describe_record(shape, load(Chip, chip_figures, 0))
        output[FLOPS], output[BYTES] = work(shape)
        for index in range(len(terms)):
            output[_FIRST_TERM + index] = terms[index]
        for index in range(len(features)):
            output[_FIRST_TERM + len(terms) + index] = features[index]
        dtype = int(codes[dtype_field]) % dtype_count  # Always 0 in a family with no dtype.
        return variant(shape) * dtype_count + dtype

    return compile_now(describe_shape, C_FUNCTION, name=family.name, as_c=True)


def _logarithms_of(features: np.ndarray) -> np.ndarray:
    """Take the logarithms with prediction's own routine, which works on rows of LANES floats."""
    rows, columns = features.shape
    padded = np.ones((rows, LANES), np.float32)
    padded[:, :columns] = features
    _log_rows()(padded)
    return padded[:, :columns]


@cache
def _describe_rows() -> Callable[..., None]:
    """Compile a loop that calls a family's kernel, by its address, on each row."""

    def describe_rows(
        address: int, codes: np.ndarray, chip: np.ndarray, outputs: np.ndarray, regimes: np.ndarray
    ) -> None:
        for row in range(len(codes)):
            shape = doubles(codes, row * codes.shape[1])
            output = doubles(outputs, row * outputs.shape[1])
            regimes[row] = call(address, shape, chip, output)

    signature = "void(int64, float64[:, ::1], float64[::1], float64[:, ::1], int64[::1])"
    return compile_now(describe_rows, signature)


@cache
def _log_rows() -> Callable[[np.ndarray], None]:
    """Compile a loop that replaces each row of LANES floats by its logarithms."""

    def log_rows(rows: np.ndarray) -> None:
        for row in range(len(rows)):
            logarithms(floats(rows, row * LANES))

    return compile_now(log_rows, "void(float32[:, ::1])")
