"""What the rest of the product knows about an op family."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from opperf_ml.compiled.jit import jitable
from opperf_ml.core.dtypes import DTYPES
from opperf_ml.core.errors import ShapeError, nearest_name
from opperf_ml.core.fields import Field, Shape
from opperf_ml.hardware import Hardware


class Rule(NamedTuple):
    """A condition between fields. `allowed` may name other fields in braces."""

    field: str
    allowed: str


class Weight(NamedTuple):
    """What a work term is expected to cost before any measurement, in multiples of its time at peak rate."""

    overlapped: float  # Inside the roofline's maximum.
    serial: float = 0.0  # Added on top of it.
    limit: str = ""  # "compute", "memory" or "vector": divided by the efficiency of that name.
    past_cliff: bool = False  # Counts only once the first feature passes a fitted threshold.
    empirical: bool = (
        False  # Found by fitting measurements, and not a documented fact of the hardware.
    )


class Prior(NamedTuple):
    """What profiles of real chips show about one kernel, in place of the general defaults."""

    launch_us: float = 0.0  # The device's fixed cost of a call; 0 for the profile's.
    vector_efficiency: float = 1.0
    weights: Mapping[str, Weight] = {}


_NO_PRIOR = Prior()


class Formulas(NamedTuple):
    """The names of the work terms and features that a model reads."""

    terms: tuple[str, ...]  # The first two are arithmetic and memory.
    features: tuple[str, ...]  # The first places the cliff, which is expected near 1.


class Regime(NamedTuple):
    """The shapes of a family that run one kernel. Either part is empty in a family that lacks it."""

    variant: str
    dtype: str

    @property
    def name(self) -> str:
        return f"{self.variant}-{self.dtype}".strip("-")


class Stage(NamedTuple):
    name: str
    flops: float
    bytes: float


@jitable
def no_broken_rule(shape: Any) -> int:
    return -1


@jitable
def single_variant(shape: Any) -> int:
    return 0


def no_weights(shape: Shape) -> int:
    return 0


@dataclass(frozen=True, eq=False)
class Family:
    """One op family.

    `work`, `describe`, `broken_rule` and `variant` take a `record` of floats. They run both as
    plain Python and compiled, so training, serving and `explain` share one definition.

    Bundles name the terms and features that they were fitted on, so the formula behind a released name never changes.
    To replace one, add a new name, and take the old one out of `weights` or list it in `retired_features`.
    """

    name: str
    fields: tuple[Field, ...]  # Required ones first, in the order of a shape tuple.
    record: Any  # A NamedTuple class with the same fields.
    work: Callable[
        [Any], tuple[float, float]
    ]  # -> least FLOPs on the matrix units, least bytes moved
    describe: Callable[
        [Any, Any], tuple[Any, Any]
    ]  # (record, Chip) -> work terms in us, positive features
    all_terms: tuple[str, ...]  # What `describe` returns, in order.
    all_features: tuple[str, ...]
    weights: Mapping[str, Weight]  # The terms that new models are fitted on.
    grid: Callable[
        [np.random.Generator, int], dict[str, np.ndarray]
    ]  # Draws from the theory grid, by column.
    sweep: str  # The field that varies most at run time; held-out grids and plots run along it.
    sweep_values: tuple[int, ...]
    retired_features: tuple[str, ...] = ()  # Only older models read these.
    tokens: tuple[
        str, ...
    ] = ()  # Fields that a scheduler sets to any value, so unaligned ones are offered too.
    noisy: tuple[str, ...] = ()  # Features that say how much a measurement scatters.
    ranged: tuple[
        str, ...
    ] = ()  # Features that must, like the fields, be in their measured range to be `model`.
    streams_cold: bool = (
        False  # In a real step its weights or cache come from memory, past the cliff.
    )
    streamed: tuple[str, ...] = ()  # The terms that add up to reading those at full bandwidth.
    chunked: bool = (
        False  # Whether q_len between 1 and kv_len can be bridged from a decode and a whole prompt.
    )
    rules: tuple[Rule, ...] = ()
    broken_rule: Callable[[Any], int] = no_broken_rule  # -> index into `rules`, or -1
    variants: tuple[str, ...] = (
        "",
    )  # Cases that run different kernels. With the dtype, they make a regime.
    variant: Callable[[Any], int] = single_variant
    alike: tuple[
        tuple[str, ...], ...
    ] = ()  # Variants that do the same sort of work, and may lend a roofline.
    derived_defaults: Callable[[Shape, Hardware], Shape] | None = (
        None  # May read choices only, never sizes.
    )
    on_vector_units: bool = False
    kernels_per_call: int = 1  # Each is launched by the host, in a step that runs eagerly.
    weight_count: Callable[[Shape], int] = no_weights  # The model's parameters that a call reads.
    # By architecture or else vendor, then by variant; "" stands for any variant.
    priors: Mapping[str, Mapping[str, Prior]] = field(default_factory=dict)
    presets: Mapping[str, Shape] = field(default_factory=dict)
    stages: Callable[[Any], list[Stage]] | None = None
    tiling: Callable[[Any, Any], dict[str, Any]] | None = None  # Tiling in full, for `explain`.

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(each.name for each in self.fields)

    @cached_property
    def required(self) -> tuple[str, ...]:
        return tuple(each.name for each in self.fields if each.required)

    @cached_property
    def features(self) -> tuple[str, ...]:
        return tuple(name for name in self.all_features if name not in self.retired_features)

    @cached_property
    def formulas(self) -> Formulas:
        """What new models are fitted on."""
        return Formulas(tuple(self.weights), self.features)

    @cached_property
    def regime_parts(self) -> dict[str, Regime]:
        dtypes = DTYPES if "dtype" in self.names else ("",)
        regimes = (Regime(variant, dtype) for variant in self.variants for dtype in dtypes)
        return {regime.name: regime for regime in regimes}

    @cached_property
    def regimes(self) -> tuple[str, ...]:
        return tuple(self.regime_parts)

    @cached_property
    def added_defaults(self) -> Shape:
        """What stored rows and bundles mean by the fields that they lack."""
        return {each.name: each.default for each in self.fields if each.added}

    def shape(self, given: Mapping[str, Any] | Sequence[Any] | str, hardware: Hardware) -> Shape:
        """Check a mapping, a tuple or a preset's name, and return every field with its canonical value."""
        shape = self.canonical(given)
        for name in self.required:
            if name not in shape:
                raise ShapeError(f"{name} is missing; {self.name} needs {', '.join(self.required)}")
        shape = {**self.defaults(shape, hardware), **shape}
        broken = self.broken_rule(self.as_record(shape))
        if broken >= 0:
            name, allowed = self.rules[broken]
            raise ShapeError(f"{name} is {shape[name]!r}; it must be {allowed.format(**shape)}")
        return {name: shape[name] for name in self.names}

    def canonical(self, given: Mapping[str, Any] | Sequence[Any] | str) -> Shape:
        """The fields that are given, each checked on its own."""
        values = self.named(given)
        present = (each for each in self.fields if not each.is_absent(values.get(each.name)))
        return {each.name: each.canonical(values[each.name]) for each in present}

    def named(self, given: Mapping[str, Any] | Sequence[Any] | str) -> Mapping[str, Any]:
        if isinstance(given, str) and given in self.presets:
            return self.presets[given]
        if isinstance(given, Mapping):
            for name in given:
                if name not in self.names:
                    raise ShapeError(
                        f"{self.name} has no field {name!r} (nearest: {nearest_name(str(name), self.names)});"
                        f" its fields are {', '.join(self.names)}"
                    )
            return given
        is_row = isinstance(given, tuple | list) or (
            isinstance(given, np.ndarray) and given.ndim == 1
        )
        if not is_row or len(given) != len(self.required):
            presets = f", or one of {', '.join(self.presets)}" if self.presets else ""
            raise ShapeError(
                f"shape is {given!r:.80}; {self.name} takes ({', '.join(self.required)}) or a dict of fields{presets}"
            )
        return dict(zip(self.required, given, strict=True))

    def defaults(self, chosen: Shape, hardware: Hardware) -> Shape:
        """The default of every optional field, given the choices (dtype, kind) made so far."""
        fixed = {each.name: each.default for each in self.fields if not each.required}
        if "dtype" in fixed:
            fixed["dtype"] = hardware.default_dtype
        derived = (
            self.derived_defaults({**fixed, **chosen}, hardware) if self.derived_defaults else {}
        )
        return {**fixed, **derived}

    def brief(self, shape: Shape, hardware: Hardware) -> Shape:
        """Without the fields that are at their default, but for the dtype."""
        defaults = {**self.defaults(shape, hardware), "dtype": None}.items()
        return {name: value for name, value in shape.items() if (name, value) not in defaults}

    def key(self, shape: Shape) -> tuple[Any, ...]:
        """A hashable identity for a complete shape."""
        return tuple(shape[name] for name in self.names)

    def as_record(self, shape: Shape) -> Any:
        return self.record(*(float(each.encode(shape[each.name])) for each in self.fields))

    def encode(self, shapes: Iterable[Shape]) -> np.ndarray:
        """Complete shapes as float64 codes, [shapes, fields]."""
        return np.array([self.as_record(shape) for shape in shapes], dtype=np.float64).reshape(
            -1, len(self.fields)
        )

    def decode(self, codes: Iterable[float]) -> Shape:
        return {
            each.name: each.decode(int(code)) for each, code in zip(self.fields, codes, strict=True)
        }

    def regime(self, shape: Shape) -> str:
        return Regime(
            self.variants[self.variant(self.as_record(shape))], shape.get("dtype", "")
        ).name

    def prior(self, hardware: Hardware, variant: str) -> Prior:
        known = self.priors.get(hardware.architecture, self.priors.get(hardware.vendor, {}))
        return known.get(variant) or known.get("") or _NO_PRIOR

    def fastest_possible_us(self, shape: Shape, hardware: Hardware) -> float:
        """No true measurement is quicker. 0 where no peak is listed."""
        return self.work(self.as_record(shape))[0] / hardware.credible_flops_per_us(
            shape.get("dtype", "bf16")
        )
