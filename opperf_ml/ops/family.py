"""What the rest of the product knows about an op family.

A family is a kind of operator, such as GEMM, and a shape is a value for each of its fields. The
family describes a shape on a chip in two ways. Its work terms are times in microseconds, such as
"the arithmetic at peak rate", which a roofline model weighs and adds up. Its features are positive
numbers, such as the count of waves, from which a model learns what the roofline misses.

A regime is the shapes that run one kernel, and so get one model. The cliff is the size at which a
kernel's time steps up, mostly because its data no longer fits the L2 cache.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from opperf_ml.compiled.jit import CFunction, jitable
from opperf_ml.core.dtypes import DTYPES
from opperf_ml.core.errors import ShapeError, nearest_name
from opperf_ml.core.fields import Field, Shape
from opperf_ml.hardware.profile import Chip, Hardware

# A shape as compiled code holds it: the family's own NamedTuple, with a float for each field.
Record = Any
# A shape as a caller gives it: fields by name, the required fields in order, or a preset's name.
GivenShape = Mapping[str, Any] | Sequence[Any] | str
Columns = dict[str, np.ndarray]  # Many shapes, as an array for each field.

NO_RULE_BROKEN = -1


class Rule(NamedTuple):
    """A condition between fields, worded for the message "`field` is ...; it must be `allowed`"."""

    field: str
    allowed: str  # It may name other fields in braces.


class Weight(NamedTuple):
    """What a work term is expected to cost before any measurement, as a multiple of its value.

    Attributes:
        overlapped: Its weight inside the roofline's maximum, where only the slowest term shows.
        serial: Its weight in the time that is added on top of that maximum.
        limit: "compute", "memory" or "vector". Both weights are divided by that efficiency.
        past_cliff: Whether it counts only once the first feature passes a fitted threshold.
        empirical: Whether it was found by fitting, and is no documented fact of the hardware.
    """

    overlapped: float
    serial: float = 0.0
    limit: str = ""
    past_cliff: bool = False
    empirical: bool = False


class Prior(NamedTuple):
    """What is expected of one kernel on one kind of chip, in place of the general defaults."""

    launch_us: float = 0.0  # The device's fixed cost of a call; 0 for the hardware profile's.
    vector_efficiency: float = 1.0  # The share of the vector units' peak that it reaches.
    weights: Mapping[str, Weight] = {}  # These replace the family's weights of the same names.


_NO_PRIOR = Prior()


class Formulas(NamedTuple):
    """The names of the work terms and features that a model reads."""

    terms: tuple[str, ...]  # The first two are arithmetic and memory.
    features: tuple[str, ...]  # The first places the cliff, which is expected near 1.


class Regime(NamedTuple):
    """The shapes of a family that run one kernel. A part is empty in a family that lacks it."""

    variant: str
    dtype: str

    @property
    def name(self) -> str:
        return f"{self.variant}-{self.dtype}".strip("-")


class Stage(NamedTuple):
    """The least work of one part of a layer, as `explain` lists it."""

    name: str
    flops: float
    bytes: float


@jitable
def no_broken_rule(shape: Record) -> int:
    return NO_RULE_BROKEN


@jitable
def single_variant(shape: Record) -> int:
    return 0


def no_weights(shape: Shape) -> int:
    return 0


@dataclass(frozen=True, eq=False)
class Family:
    """One op family. The attributes up to `sweep_values` are required.

    `work`, `describe`, `broken_rule` and `variant` must be `jitable`, and take a `record`. They run
    both as plain Python and compiled, so training, prediction and `explain` share one definition.

    Bundles name the terms and features that they were fitted on, so the formula behind a released
    name never changes. To replace one, add a new name, and take the old one out of `weights` or
    list it in `retired_features`. `scripts/pin_formulas.py` records the values of new names.

    Attributes:
        name: What users call the op: lower case, with underscores.
        fields: The fields of a shape. The required ones come first, in the order of a shape tuple.
        record: A NamedTuple class with a float for each of `fields`, in the same order.
        work: Gives a record's least FLOPs on the matrix units, and its least bytes moved. No true
            measurement beats these at peak rate.
        describe: Gives the work terms and the features of a record on a `Chip`, as two NamedTuples
            of floats. Terms are in microseconds and never negative. Features are positive, because
            models read their logarithms. Numba allows no conditional expression inside a call of
            more than 15 keywords, so name such a value first.
        all_terms: The names of the terms that `describe` returns, in order.
        all_features: The names of its features, in order. The first places the cliff, so scale it
            to be near 1 there. A model has room for 32 inputs, a few of which are the roofline's.
        weights: The terms that new models are fitted on, with what each is expected to cost. The
            first is the arithmetic and the second the memory traffic. A chip with no measurements
            is predicted from these weights alone.
        grid: Draws a number of shapes from the theory grid, the shapes that are worth measuring.
            A draw that breaks a rule is dropped.
        sweep: The field that varies most at run time. Held-out grids and plots run along it.
        sweep_values: The values of that field on the grid, in rising order.

        rules: The conditions between fields that a valid shape meets.
        broken_rule: Gives the index in `rules` of one that a record breaks, or `NO_RULE_BROKEN`.
        derived_defaults: Gives the defaults that depend on the chip or on other fields. It may read
            choices, such as the dtype, but never sizes.
        presets: Shapes that a user may ask for by name.

        variants: The cases that run different kernels, such as decode and prefill. A variant and a
            dtype make a regime.
        variant: Gives a record's index in `variants`.
        alike: Groups of variants that do the same sort of work. One that was never measured may
            borrow the roofline of another in its group.
        priors: What is known of the kernels on some chips: by architecture or else by vendor, and
            then by variant. The variant "" stands for any.

        tokens: The fields that a scheduler sets to any value. The sampler offers unaligned values
            of these too.
        retired_features: The features that only older models read.
        noisy: The features that grow with the scatter of a measurement. Fitting trusts such rows
            less, and an import allows for more bytes than `work` expects.
        ranged: The features that must, like the fields, lie in their measured range for an answer's
            source to be `model`.
        chunked: Whether a `q_len` between 1 and `kv_len` can be bridged from a decode and a whole
            prompt. Such a family's fields begin with `requests.REQUEST_FIELDS`.

        on_vector_units: Whether it runs on the vector units alone. It then has their launch cost,
            and is measured with its inputs in the cache.
        across_devices: Whether several devices run one call together. It is then measured on all
            of them at once, with warm inputs and without the profiler. Its models are lent only
            between chips that are linked in the same way.
        fills_every_core: Whether a large call uses all matrix cores, so that a profile's block
            count tells how many the chip has.
        paddable: The sizes that a caller may round up to reach a faster kernel. `audit` tries that.

        streams_cold: Whether, in a real step, its weights or its cache come from memory and not
            from L2. The timing `serving` then takes every shape to be past the cliff.
        streamed: The terms that add up to reading those at full bandwidth, which no answer in that
            timing beats.
        kernels_per_call: How many kernels the host launches for a call, in a step run eagerly.
        weight_count: Gives how many of a model's parameters a shape's call reads. A family that
            has weights must give it, or they are missing from a deployment's memory.

        stages: Gives the least work of each part of the layer around a record, for `explain`.
        tiling: Gives the tiling of a record on a `Chip` in full, by tiler, for `explain`.

        definition: For an op that a user defined, its definition as JSON. See `ops.defined`.
        tunable: The fields that choose among interchangeable builds of the kernel, such as its
            block sizes. Users call a setting of them all a variant. Variants share one model.
        interpreter: Gives a compiled function to call in place of compiling `describe` and `work`.
        program: The numbers that `interpreter` runs, which it finds after the chip's figures.
    """

    name: str
    fields: tuple[Field, ...]
    record: type[Record]
    work: Callable[[Record], tuple[float, float]]
    describe: Callable[[Record, Chip], tuple[Any, Any]]
    all_terms: tuple[str, ...]
    all_features: tuple[str, ...]
    weights: Mapping[str, Weight]
    grid: Callable[[np.random.Generator, int], Columns]
    sweep: str
    sweep_values: tuple[int, ...]

    # Valid shapes
    rules: tuple[Rule, ...] = ()
    broken_rule: Callable[[Record], int] = no_broken_rule
    derived_defaults: Callable[[Shape, Hardware], Shape] | None = None
    presets: Mapping[str, Shape] = field(default_factory=dict)

    # Kernels
    variants: tuple[str, ...] = ("",)
    variant: Callable[[Record], int] = single_variant
    alike: tuple[tuple[str, ...], ...] = ()
    priors: Mapping[str, Mapping[str, Prior]] = field(default_factory=dict)

    # Sampling and fitting
    tokens: tuple[str, ...] = ()
    retired_features: tuple[str, ...] = ()
    noisy: tuple[str, ...] = ()
    ranged: tuple[str, ...] = ()
    chunked: bool = False

    # On the device
    on_vector_units: bool = False
    across_devices: bool = False
    fills_every_core: bool = False
    paddable: tuple[str, ...] = ()

    # In a step
    streams_cold: bool = False
    streamed: tuple[str, ...] = ()
    kernels_per_call: int = 1
    weight_count: Callable[[Shape], int] = no_weights

    # For `explain`
    stages: Callable[[Record], list[Stage]] | None = None
    tiling: Callable[[Record, Chip], dict[str, Any]] | None = None

    # An op that a user defined
    definition: str = ""
    tunable: tuple[str, ...] = ()
    interpreter: Callable[[], CFunction] | None = None
    program: tuple[float, ...] = ()

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The names of all fields."""
        return tuple(field.name for field in self.fields)

    @cached_property
    def required(self) -> tuple[str, ...]:
        """The names of the fields that have no default."""
        return tuple(field.name for field in self.fields if field.required)

    @cached_property
    def features(self) -> tuple[str, ...]:
        """The features that new models are fitted on."""
        return tuple(name for name in self.all_features if name not in self.retired_features)

    @cached_property
    def formulas(self) -> Formulas:
        """The terms and features that new models are fitted on."""
        return Formulas(tuple(self.weights), self.features)

    @cached_property
    def regime_parts(self) -> dict[str, Regime]:
        """Every regime by its name. Compiled code knows a regime by its place here."""
        dtypes = DTYPES if "dtype" in self.names else ("",)
        regimes = (Regime(variant, dtype) for variant in self.variants for dtype in dtypes)
        return {regime.name: regime for regime in regimes}

    @cached_property
    def regimes(self) -> tuple[str, ...]:
        """The names of all regimes."""
        return tuple(self.regime_parts)

    @cached_property
    def added_defaults(self) -> Shape:
        """The values of the fields that older stored rows and bundles lack."""
        return {field.name: field.default for field in self.fields if field.added}

    def shape(self, given: GivenShape, hardware: Hardware) -> Shape:
        """Check a caller's shape, and return every field with its canonical value."""
        shape = self.canonical(given)
        for name in self.required:
            if name not in shape:
                raise ShapeError(f"{name} is missing; {self.name} needs {', '.join(self.required)}")
        shape = self.defaults(shape, hardware) | shape
        broken = self.broken_rule(self.as_record(shape))
        if broken != NO_RULE_BROKEN:
            name, allowed = self.rules[broken]
            raise ShapeError(f"{name} is {shape[name]!r}; it must be {allowed.format(**shape)}")
        return {name: shape[name] for name in self.names}

    def canonical(self, given: GivenShape) -> Shape:
        """Check each field that is given on its own, and return their canonical values."""
        values = self.named(given)
        return {
            field.name: field.canonical(values[field.name])
            for field in self.fields
            if not field.is_absent(values.get(field.name))
        }

    def named(self, given: GivenShape) -> Mapping[str, Any]:
        """Return a caller's shape by field name. Its values are not checked."""
        if isinstance(given, str) and given in self.presets:
            return self.presets[given]
        if isinstance(given, Mapping):
            self._refuse_unknown_fields(given)
            return given
        if not _is_row(given) or len(given) != len(self.required):
            presets = f", or one of {', '.join(self.presets)}" if self.presets else ""
            raise ShapeError(
                f"shape is {given!r:.80}; {self.name} takes ({', '.join(self.required)})"
                f" or a dict of fields{presets}"
            )
        return dict(zip(self.required, given, strict=True))

    def _refuse_unknown_fields(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self.names:
                nearest = nearest_name(str(name), self.names)
                raise ShapeError(
                    f"{self.name} has no field {name!r} (nearest: {nearest});"
                    f" its fields are {', '.join(self.names)}"
                )

    def defaults(self, chosen: Shape, hardware: Hardware) -> Shape:
        """The default of every optional field, given the choices (dtype, kind) made so far."""
        defaults = {field.name: field.default for field in self.fields if not field.required}
        if "dtype" in defaults:
            defaults["dtype"] = hardware.default_dtype
        if self.derived_defaults:
            defaults |= self.derived_defaults(defaults | chosen, hardware)
        return defaults

    def brief(self, shape: Shape, hardware: Hardware) -> Shape:
        """The shape without the fields that are at their default. The dtype always stays."""
        defaults = self.defaults(shape, hardware)
        defaults.pop("dtype", None)
        return {
            name: value for name, value in shape.items() if (name, value) not in defaults.items()
        }

    def key(self, shape: Shape) -> tuple[Any, ...]:
        """A hashable identity for a complete shape."""
        return tuple(shape[name] for name in self.names)

    def problem_key(self, shape: Shape) -> tuple[Any, ...]:
        """A hashable identity that all the variants of a complete shape share."""
        return tuple(shape[name] for name in self.names if name not in self.tunable)

    def as_record(self, shape: Shape) -> Record:
        """A complete shape in the form that `work` and `describe` take."""
        return self.record(*(float(field.encode(shape[field.name])) for field in self.fields))

    def encode(self, shapes: Iterable[Shape]) -> np.ndarray:
        """Complete shapes as float64 codes, [shapes, fields]."""
        records = [self.as_record(shape) for shape in shapes]
        return np.array(records, dtype=np.float64).reshape(-1, len(self.fields))

    def decode(self, codes: Iterable[float]) -> Shape:
        """The shape that one row of codes stands for."""
        return {
            field.name: field.decode(int(code))
            for field, code in zip(self.fields, codes, strict=True)
        }

    def regime(self, shape: Shape) -> str:
        """The name of a complete shape's regime."""
        variant = self.variants[self.variant(self.as_record(shape))]
        return Regime(variant, shape.get("dtype", "")).name

    def prior(self, hardware: Hardware, variant: str) -> Prior:
        """What is expected of a variant's kernel on this chip."""
        of_vendor = self.priors.get(hardware.vendor, {})
        by_variant = self.priors.get(hardware.architecture, of_vendor)
        return by_variant.get(variant) or by_variant.get("") or _NO_PRIOR

    def fastest_possible_us(self, shape: Shape, hardware: Hardware) -> float:
        """A time that no true measurement beats. It is 0 where the profile lists no peak."""
        flops, _ = self.work(self.as_record(shape))
        return flops / hardware.credible_flops_per_us(shape.get("dtype", "bf16"))


def _is_row(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim == 1
    return isinstance(value, tuple | list)
