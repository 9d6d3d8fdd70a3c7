"""The work terms and features that a definition implies, as steps of one program.

Bundles name the terms and features that they were fitted on. So, as in any family, the formula
behind a released name never changes.
"""

import ast
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from opperf_ml.compiled import dtypes
from opperf_ml.core.constants import assumed
from opperf_ml.core.dtypes import DTYPES
from opperf_ml.core.fields import DTYPE, Field
from opperf_ml.hardware.profile import CPU, Chip, matrix_rate
from opperf_ml.ops.defined import arithmetic, program
from opperf_ml.ops.defined.arithmetic import Scope, parse
from opperf_ml.ops.defined.definition import WIDTHS, Definition, faults_of
from opperf_ml.ops.defined.listed import Listed
from opperf_ml.ops.family import Weight

MOST_FEATURES = 27  # A model has room for 32 inputs, and 5 are the roofline's.
_MOST_TRAFFIC_PARTS = 4
_MATRIX_RATES = ("fp16_rate", "fp32_rate", "int8_rate")
_LEAST_FEATURE = 0.5  # Stands for a size of 0, which has no logarithm.
_WAVE_CYCLES = assumed(200, "A round cost of starting a wave of tiles; a model fits its weight.")
_MOST_ALIGNMENT = assumed(128, "Few kernels gain from sizes that a larger power of two divides.")


class Quantity(NamedTuple):
    """A work term or a feature: its register, what it means, and for a term its prior weight."""

    register: int
    meaning: str
    weight: Weight = Weight(0)


class Derived:
    """All that is worked out from a definition.

    Attributes:
        builder: Holds the steps behind every register below.
        stated: The registers of `flops`, `bytes` and any `tiles`, just as the user wrote them.
        constraints: The register of each constraint.
        work: The registers of the FLOPs and the bytes, kept within bounds that models can take.
        terms: The work terms, by name.
        features: The features, by name.
    """

    def __init__(self, definition: Definition, fields: Sequence[Field]) -> None:
        """Parse the definition's formulas. One that is not allowed raises `DataError`."""
        self.builder = program.Builder()
        self._definition = definition
        self._fields = fields
        self._codes = {
            field.name: self.builder.step(program.FIELD, place)
            for place, field in enumerate(fields)
        }
        self._users = self._users_scope()
        self.stated = {
            key: self._users_formula(key, getattr(definition, key))
            for key in ("flops", "bytes", "tiles")
            if getattr(definition, key)
        }
        self.constraints = [
            self._users_formula(f'the constraint "{text:.60}"', text)
            for text in definition.constraints
        ]
        self._ours = self._our_scope()
        self.work = (self._ours.numbers["flops"], self._ours.numbers["bytes"])
        self.terms = self._terms()
        self.features = self._features()

    def _users_scope(self) -> Scope:
        scope = Scope(self.builder)
        for field in self._fields:
            code = self._codes[field.name]
            if field is DTYPE or (isinstance(field, Listed) and field.has_words):
                scope.words[field.name] = (field, code)
            elif isinstance(field, Listed):
                values = list(map(float, field.options))
                scope.numbers[field.name] = self.builder.lookup(code, values)
            else:
                scope.numbers[field.name] = code
        if self._definition.dtypes:
            for name in WIDTHS:
                scope.numbers[name] = self._by_dtype(list(map(getattr(dtypes, name), _DTYPE_CODES)))
        return scope

    def _by_dtype(self, values: Sequence[float]) -> int:
        return self.builder.lookup(self._codes["dtype"], values)

    def _users_formula(self, subject: str, text: str) -> int:
        with faults_of(subject):
            return self._users.register(parse(text))

    def _our_scope(self) -> Scope:
        """Name the chip's figures and the user's results, for the formulas of this module."""
        figures = {name: self.builder.step(program.CHIP, place) for place, name in _CHIP_PLACES}
        scope = self._users.with_numbers(figures | self.stated)
        formulas = {"flops": "max(flops, 0)", "bytes": "max(bytes, 1)"}
        if self._definition.dtypes:
            for rate in _MATRIX_RATES:
                scope.numbers[f"{rate}_multiple"] = self._by_dtype(_rate_multiples(rate))
            formulas["rate"] = " + ".join(f"{rate} * {rate}_multiple" for rate in _MATRIX_RATES)
        else:
            formulas["rate"] = f"fp32_rate if vendor == {CPU} else fp16_rate"
        if self._definition.tiles:
            scope.numbers["tail_fill"] = self._tail_fill()
            formulas |= {
                "tail_fill": "min(max(tail_fill, 1e-6), 1)",
                "tiles": "max(tiles, 1)",
                "waves": "cdiv(tiles, cores)",
                "core_use": "tiles / (waves * cores)",
            }
        for name, text in formulas.items():
            scope.numbers[name] = scope.register(parse(text))
        return scope

    def _tail_fill(self) -> int:
        """The share of the tiles that is not padding, going by each `cdiv` in their count."""
        step = self.builder.step
        fill = self.builder.constant(1)
        for operands in arithmetic.rounded_divisions(parse(self._definition.tiles)):
            size, tile = map(self._users.register, operands)
            exact = step(program.DIVIDE, size, tile)
            share = step(program.DIVIDE, exact, step(program.CEIL_DIVIDE, size, tile))
            fill = step(program.MULTIPLY, fill, share)
        return fill

    def _quantity(self, text: str, meaning: str, weight: Weight | None = None) -> Quantity:
        return Quantity(self._ours.register(parse(text)), meaning, weight or Weight(0))

    def _terms(self) -> dict[str, Quantity]:
        term = self._quantity
        ideal = term("flops / rate", "The arithmetic at peak rate, with no padding or idle core.")
        compute = ideal
        terms = {}
        if self._definition.tiles:
            compute = term(
                "flops / rate / tail_fill / core_use",
                "The arithmetic at peak rate, in whole tiles and whole waves.",
            )
            terms["ideal_compute_us"] = ideal
            terms["padded_compute_us"] = term(
                "flops / rate / tail_fill", "The arithmetic at peak rate, in whole tiles."
            )
            terms["waves_us"] = term(
                f"waves * {_WAVE_CYCLES} / clock_mhz", "The fixed cost of each wave of tiles."
            )
        return {
            "compute_us": compute._replace(weight=Weight(1, limit="compute")),
            "memory_us": term(
                "bytes / memory_rate", "The bytes at full bandwidth.", Weight(1, limit="memory")
            ),
            **terms,
            "spill_us": term(
                "flops / rate * max(1 - l2_bytes / bytes, 0)",
                "The share of the arithmetic whose data does not fit the last cache.",
            ),
            "uncached_us": term(
                "bytes / memory_rate",
                "The bytes again, counted once they no longer fit the last cache.",
                Weight(0, past_cliff=True),
            ),
            **self._traffic_parts(),
        }

    def _traffic_parts(self) -> dict[str, Quantity]:
        """A term for each addend of the bytes, since inputs and outputs seldom cost the same."""
        parts = arithmetic.addends(parse(self._definition.bytes))
        if not 1 < len(parts) <= _MOST_TRAFFIC_PARTS:
            return {}
        terms = {}
        for number, part in enumerate(parts, 1):
            self._ours.numbers["part"] = self._users.register(part)
            terms[f"traffic_{number}_us"] = self._quantity(
                "max(part, 0) / memory_rate", f"The bytes of {ast.unparse(part)} at full bandwidth."
            )
        return terms

    def _features(self) -> dict[str, Quantity]:
        feature = self._quantity
        features = {
            "bytes_over_l2": feature("bytes / l2_bytes", "The bytes over the last cache's size."),
            "intensity": feature("max(flops, 1) / bytes", "FLOPs per byte."),
        }
        if self._definition.tiles:
            features |= {
                "tiles": feature("tiles", "The tasks that the cores share."),
                "waves": feature("waves", "The tiles that the busiest core runs."),
                "core_use": feature("core_use", "The share of the waves' places that hold a tile."),
                "tail_fill": feature("tail_fill", "The share of the tiles that is not padding."),
                "tile_flops": feature(
                    "max(flops, 1) / tail_fill / tiles", "The FLOPs of one tile, with its padding."
                ),
            }
        for field in self._fields:
            if field is not DTYPE:
                features[field.name] = self._field_feature(field)
        extras = self._alignments() | self._word_marks()
        for name in list(extras)[: MOST_FEATURES - len(features)]:
            features.setdefault(name, extras[name])
        return features

    def _field_feature(self, field: Field) -> Quantity:
        code = self._codes[field.name]
        if not isinstance(field, Listed):
            least = self.builder.constant(_LEAST_FEATURE)
            return Quantity(self.builder.step(program.GREATEST, code, least), "The field's value.")
        if not field.has_words and float(field.options[0]) > 0:
            return Quantity(self._users.numbers[field.name], "The field's value.")
        places = range(1, len(field.options) + 1)
        return Quantity(self.builder.lookup(code, places), "The value's place in its sorted list.")

    def _alignments(self) -> dict[str, Quantity]:
        most = self.builder.constant(_MOST_ALIGNMENT)
        return {
            f"{name}_alignment": Quantity(
                self.builder.step(program.ALIGNMENT, self._codes[name], most),
                f"The largest power of two, up to {_MOST_ALIGNMENT}, that divides {name}.",
            )
            for name in self._definition.sizes
        }

    def _word_marks(self) -> dict[str, Quantity]:
        """Words have no order, so where a field has more than two, each gets a feature."""
        marks = {}
        for field in self._fields:
            if isinstance(field, Listed) and field.has_words and len(field.options) > 2:
                for code, mark in enumerate((1 + np.eye(len(field.options))).tolist()):
                    marks[f"{field.name}_mark_{code + 1}"] = Quantity(
                        self.builder.lookup(self._codes[field.name], mark),
                        f"2 if {field.name} is {field.options[code]}, and otherwise 1.",
                    )
        return marks


_DTYPE_CODES = range(len(DTYPES))
_CHIP_PLACES = tuple(enumerate(Chip._fields))


def _rate_multiples(rate: str) -> list[float]:
    """For each dtype, how many times one of a chip's matrix rates it runs at. It may be 0."""
    chip = Chip(*(float(name == rate) for name in Chip._fields))
    return [matrix_rate(chip, code) for code in _DTYPE_CODES]
