"""Making a `Family` of a definition, so that the code of the built-in ops serves it too."""

import itertools
import json
import math
from collections import namedtuple
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from opperf_ml.core.errors import DataError
from opperf_ml.core.fields import DTYPE, Field, Shape, Size
from opperf_ml.hardware.profile import Chip
from opperf_ml.ops.defined.definition import Definition, Sizes
from opperf_ml.ops.defined.formulas import Derived
from opperf_ml.ops.defined.listed import Listed
from opperf_ml.ops.defined.program import MOST_STEPS, NO_FIELD, Program, interpreter
from opperf_ml.ops.family import Columns, Family, Record

_MOST_DRAWING_ROUNDS = 50  # Constraints may refuse most draws.
_CHECKED_SHAPES = 2000
_LARGEST_RESULT = 1e24
_LEAST_RESULTS = {"flops": 0, "bytes": 1, "tiles": 1}
# A regime needs a name, which a dtype gives it if there is one.
_REGIME_WITHOUT_DTYPE = "all"


@dataclass(frozen=True)
class Domain:
    """The shapes that a defined op's kernel runs. A method's `codes` are rows of shapes' codes.

    Attributes:
        definition: The op's definition.
        fields: The fields of a shape.
        conditions: Has an output for each constraint.
    """

    definition: Definition
    fields: tuple[Field, ...]
    conditions: Program

    @cached_property
    def axes(self) -> dict[str, tuple[int, ...]]:
        """The codes that each field takes on the theory grid. The dtype is at its default."""
        axes = {name: _axis(sizes) for name, sizes in self.definition.sizes.items()}
        for field in self.fields:
            if isinstance(field, Listed):
                axes[field.name] = tuple(range(len(field.options)))
        if self.definition.dtypes:
            axes["dtype"] = (DTYPE.encode(self.definition.dtypes[0]),)
        return axes

    @property
    def grid_size(self) -> int:
        """How many shapes the grid has, counting each variant, before any constraint."""
        return math.prod(map(len, self.axes.values()))

    @cached_property
    def variant_columns(self) -> list[int]:
        """The places of the variants' fields among all fields."""
        names = [field.name for field in self.fields]
        return [names.index(name) for name in self.definition.variants]

    @cached_property
    def variants(self) -> np.ndarray:
        """The codes of every variant, [variants, their fields]."""
        axes = [self.axes[name] for name in self.definition.variants]
        return np.array(list(itertools.product(*axes)), np.float64)

    def with_variants(self, codes: np.ndarray, variants: np.ndarray | None = None) -> np.ndarray:
        """Repeat each row once for each variant, or each of `variants`, in place of its own."""
        variants = self.variants if variants is None else variants
        repeated = np.repeat(codes, len(variants), axis=0)
        repeated[:, self.variant_columns] = np.tile(variants, (len(codes), 1))
        return repeated

    def meets_constraints(self, codes: np.ndarray) -> np.ndarray:
        return np.all([np.ones(len(codes)), *self.conditions.run(codes)], axis=0)

    def is_samplable(self, codes: np.ndarray) -> np.ndarray:
        """Say which rows lie within the definition's sizes, and meet its constraints."""
        is_samplable = self.meets_constraints(codes)
        for column, sizes in zip(codes.T, self.definition.sizes.values(), strict=False):
            if sizes.is_range:
                is_samplable &= (sizes.values[0] <= column) & (column <= sizes.values[1])
            else:
                is_samplable &= np.isin(column, sizes.values)
        return is_samplable

    def draw_codes(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Draw `count` rows of the grid that meet the constraints, or none if none is found."""
        kept = np.empty((0, len(self.fields)))
        for _ in range(_MOST_DRAWING_ROUNDS):
            drawn = np.column_stack([rng.choice(axis, count) for axis in self.axes.values()])
            kept = np.vstack([kept, drawn[self.meets_constraints(drawn)]])
            if len(kept) >= count:
                break
        return np.resize(kept, (count, len(self.fields))) if len(kept) else kept

    def draw(self, rng: np.random.Generator, count: int) -> Columns:
        """Draw shapes as `Family.grid` does. The caller chooses the dtype."""
        codes = self.draw_codes(rng, count)
        if not len(codes):
            raise DataError(
                "no shape of the grid meets the constraints. A size that must be an odd multiple"
                " can list its values, as in k = { values = [448, 896] }"
            )
        return {
            field.name: np.array([field.decode(code) for code in column])
            for field, column in zip(self.fields, codes.T, strict=True)
            if field is not DTYPE
        }


@dataclass(frozen=True, eq=False, kw_only=True)
class DefinedFamily(Family):
    """The family of an op that a user defined.

    Attributes:
        domain: The shapes and the variants that its kernel runs.
        meanings: A sentence on each work term and each feature, by name.
        stated: Gives the definition's flops, bytes and any tiles, just as they are written.
    """

    domain: Domain
    meanings: Mapping[str, str]
    stated: Program

    def check_on_grid(self) -> None:
        """Raise `DataError` unless the grid has shapes, and the formulas make sense on them."""
        rng = np.random.default_rng(0)
        self.domain.draw(rng, _CHECKED_SHAPES)
        codes = self.domain.draw_codes(rng, _CHECKED_SHAPES)
        results = zip(_LEAST_RESULTS.items(), self.stated.run(codes), strict=False)
        for (key, least), values in results:
            for row in np.flatnonzero((values < least) | (values > _LARGEST_RESULT))[:1]:
                value = f"{values[row]:g}" if abs(values[row]) <= _LARGEST_RESULT else "not finite"
                fields = [f"{name}={size}" for name, size in self.decode(codes[row]).items()]
                raise DataError(
                    f"{key} is {value} at {' '.join(fields)};"
                    f" it must be from {least} to {_LARGEST_RESULT:g}"
                )


def family_from_json(text: str) -> DefinedFamily:
    """Make the family of a stored definition. A faulty one raises `DataError`."""
    try:
        contents = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DataError(f"it is not JSON ({error!s:.100})") from None
    if not isinstance(contents, dict):
        raise DataError("it is not a JSON object")
    return family_of(contents)


def family_of(contents: Mapping[str, Any]) -> DefinedFamily:
    """Make the family of a definition. Equal definitions give the very same object."""
    return _family(Definition.from_mapping(contents).as_json())


@cache
def _family(text: str) -> DefinedFamily:
    definition = Definition.from_mapping(json.loads(text))
    fields = _fields(definition)
    derived = Derived(definition, fields)
    quantities = [*derived.terms.values(), *derived.features.values()]
    whole = derived.builder.program([*derived.work, *(part.register for part in quantities)])
    if len(whole.steps) > MOST_STEPS:
        raise DataError(
            f"its formulas and our features take {len(whole.steps)} steps, and the limit is"
            f" {MOST_STEPS}; simplify flops, bytes or tiles"
        )
    domain = Domain(definition, fields, derived.builder.program(derived.constraints))
    ranges = [name for name, sizes in definition.sizes.items() if sizes.is_range]
    sweep = (ranges or list(definition.sizes))[0]
    alignments = [f"{name}_alignment" for name in definition.sizes if name != sweep]
    terms = _record_type("Terms", list(derived.terms))
    features = _record_type("Features", list(derived.features))
    return DefinedFamily(
        name=definition.name,
        fields=fields,
        record=_record_type("Shape", [field.name for field in fields]),
        work=partial(_work, derived.builder.program(derived.work)),
        describe=partial(_describe, whole, terms, features),
        all_terms=terms._fields,
        all_features=features._fields,
        weights={name: term.weight for name, term in derived.terms.items()},
        grid=domain.draw,
        sweep=sweep,
        sweep_values=domain.axes[sweep],
        derived_defaults=lambda shape, hardware: _default_dtype(definition),
        variants=("",) if definition.dtypes else (_REGIME_WITHOUT_DTYPE,),
        tokens=tuple(ranges[:1]),
        ranged=tuple(name for name in alignments if name in derived.features),
        definition=text,
        tunable=tuple(definition.variants),
        interpreter=interpreter,
        program=whole.packed(regime_field=len(fields) - 1 if definition.dtypes else NO_FIELD),
        domain=domain,
        meanings={name: part.meaning for name, part in (derived.terms | derived.features).items()},
        stated=derived.builder.program(list(derived.stated.values())),
    )


def _fields(definition: Definition) -> tuple[Field, ...]:
    """The sizes, the choices, the variants, and last any dtype."""
    fields: list[Field] = [
        Size(name, required=True, least=min(sizes.values[0], 1))
        for name, sizes in definition.sizes.items()
    ]
    for name, options in (definition.choices | definition.variants).items():
        fields.append(Listed(name, required=True, options=options))
    return (*fields, DTYPE) if definition.dtypes else tuple(fields)


def _axis(sizes: Sizes) -> tuple[int, ...]:
    """A range's ends, and between them the powers of two and the sizes half-way between those."""
    if not sizes.is_range:
        return sizes.values
    least, most = sizes.values
    steps = {multiple << power for multiple in (1, 3) for power in range(most.bit_length())}
    return tuple(sorted({least, most} | {size for size in steps if least < size < most}))


def _record_type(title: str, names: list[str]) -> Any:
    return namedtuple(title, names)


def _default_dtype(definition: Definition) -> Shape:
    return {"dtype": definition.dtypes[0]} if definition.dtypes else {}


def _work(work: Program, record: Record) -> tuple[float, float]:
    flops, moved_bytes = work.run(record)
    return float(flops), float(moved_bytes)


def _describe(
    whole: Program, terms: Any, features: Any, record: Record, chip: Chip
) -> tuple[Any, Any]:
    _, _, *values = map(float, whole.run(record, chip))
    count = len(terms._fields)
    return terms(*values[:count]), features(*values[count:])
