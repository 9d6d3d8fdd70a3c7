"""Which model answers for each regime of a family, and how far it can be trusted there."""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from opperf_ml.bundle.bundle import Bundle
from opperf_ml.bundle.calibration import MOST_GRID_VALUES, Calibration
from opperf_ml.bundle.regime import Layer, RegimeModel
from opperf_ml.bundle.roofline import DERIVED_FEATURES, Roofline
from opperf_ml.bundle.timing import Timing
from opperf_ml.core.dtypes import DTYPES, twins
from opperf_ml.hardware import Hardware
from opperf_ml.ops import Family
from opperf_ml.ops.family import Regime
from opperf_ml.query import widening
from opperf_ml.query.records import ANALYTICAL, EXTRAPOLATED, MODEL, TRANSFERRED

_ROOFLINE_SCALE = 0.05  # A roofline's own error, before it is borrowed or assumed.
_UNKNOWN_FLOOR = dict.fromkeys(widening.FLOORS, 1.0)
# How a donor's kernel differs from the wanted one, from the least to the most.
_SAME, _TWIN, _OTHER_DTYPE, _OTHER_KERNEL = range(4)


class ResolvedModel(NamedTuple):
    model: RegimeModel
    source: int
    doubts: Mapping[str, float]  # How much of each cause in `widening` applies.
    origin: str


class _Donor(NamedTuple):
    bundle: Bundle
    regime: str
    difference: int
    is_own: bool  # Of the same chip.


def resolve(
    family: Family,
    hardware: Hardware,
    own: Bundle | None,
    relatives: Sequence[Bundle],
    shipped: Collection[str] = (),
) -> list[ResolvedModel]:
    """One for each regime. `relatives` come nearest first. `shipped` are the regimes of `own` that others measured."""
    bundles = [own, *relatives] if own else relatives
    lent: dict[tuple[int, bool], RegimeModel] = {}  # Regimes that borrow alike share one copy.
    found = []
    for name, wanted in family.regime_parts.items():
        donors = [
            _Donor(bundle, regime, difference, bundle is own)
            for bundle in bundles
            for regime in bundle.regimes
            if (difference := _difference(family, hardware, wanted, family.regime_parts[regime]))
            is not None
        ]
        if not donors:
            found.append(analytical(family, hardware, name))
            continue
        donor = min(donors, key=lambda each: _rank(family, wanted, each, shipped))
        model, corrected = donor.bundle.regimes[donor.regime], donor.difference <= _TWIN
        if (source := _source(family, wanted, donor)) != MODEL:
            if (key := (id(model), corrected)) not in lent:
                lent[key] = _lent(family, model, None if donor.is_own else hardware, corrected)
            model = lent[key]
        origin = f"{donor.bundle.hardware.name} {donor.regime}".strip()
        found.append(
            ResolvedModel(model, source, _doubts(hardware, wanted, donor, shipped), origin)
        )
    return found


def analytical(family: Family, hardware: Hardware, regime: str) -> ResolvedModel:
    layer = Layer(hardware, family.formulas, Roofline.analytical(family, hardware, regime))
    no_range, no_grid = (
        np.zeros((2, len(family.fields))),
        np.zeros((len(family.fields), MOST_GRID_VALUES)),
    )
    model = RegimeModel((layer,), _assumed(layer), no_range, no_grid, timing=Timing(""))
    doubts = {
        widening.ANALYTICAL if hardware.has_rates else widening.NO_PROFILE: 1.0,
        **_UNKNOWN_FLOOR,
    }
    return ResolvedModel(model, ANALYTICAL, doubts, "the profile alone")


def may_lend(family: Family, lender: Hardware, borrower: Hardware) -> bool:
    """Another vendor's kernels say little. So do those for another design of core, and a mesh's links of a switch's."""
    if family.name == "collective" and bool(lender.mesh_peers) != bool(borrower.mesh_peers):
        return False
    designs = {lender.architecture, borrower.architecture} - {""}
    return borrower.has_rates and borrower.vendor == lender.vendor != "other" and len(designs) < 2


def kinship(one: Hardware, other: Hardware) -> tuple[bool, float]:
    """Lower for a nearer relative. A generation shares its links as well as its cores."""
    return one.generation != other.generation, profile_distance(one, other)


def profile_distance(one: Hardware, other: Hardware) -> float:
    figures = ("cores", "clock_mhz", "bandwidth_tb_s", "l2_mib", "l0c_kib", "l1_kib")
    return sum(abs(math.log(getattr(one, figure) / getattr(other, figure))) for figure in figures)


def _difference(family: Family, hardware: Hardware, wanted: Regime, other: Regime) -> int | None:
    """None for a kernel that does another sort of work: the profile says more, if it has rates to go by."""
    if other.variant == wanted.variant:
        return (
            _SAME
            if other == wanted
            else _TWIN
            if other.dtype in twins(wanted.dtype)
            else _OTHER_DTYPE
        )
    return _OTHER_KERNEL if _alike(family, wanted, other) or not hardware.has_rates else None


def _alike(family: Family, one: Regime, other: Regime) -> bool:
    return any(one.variant in group and other.variant in group for group in family.alike)


def _rank(
    family: Family, wanted: Regime, donor: _Donor, shipped: Collection[str]
) -> tuple[object, ...]:
    """Of equals, `min` keeps the first, which is the nearest chip's."""
    other = family.regime_parts[donor.regime]
    # A quantised twin has a kernel more or fewer, so a relative's exact one is better, unless the twin is the user's.
    stands_in = donor.difference == _TWIN and (
        donor.regime not in shipped or not DTYPES[wanted.dtype].quantised
    )
    is_first_choice = donor.is_own and (donor.difference == _SAME or stands_in)
    widths_apart = (0, 0)
    if wanted.dtype:
        one, two = DTYPES[wanted.dtype], DTYPES[other.dtype]
        widths_apart = (
            abs(one.activation_bits - two.activation_bits),
            abs(one.weight_bits - two.weight_bits),
        )
    is_unlike = donor.difference == _OTHER_KERNEL and not _alike(family, wanted, other)
    return not is_first_choice, donor.difference, is_unlike, widths_apart


def _source(family: Family, wanted: Regime, donor: _Donor) -> int:
    """Another phase is the same op at other sizes. Another kind is another op."""
    kinds = {each.variant.split("-")[0] for each in (wanted, family.regime_parts[donor.regime])}
    if not donor.is_own or ("kind" in family.names and len(kinds) > 1):
        return TRANSFERRED
    return MODEL if donor.difference == _SAME else EXTRAPOLATED


def _doubts(
    hardware: Hardware, wanted: Regime, donor: _Donor, shipped: Collection[str]
) -> dict[str, float]:
    doubts: dict[str, float] = {}
    if not donor.is_own or donor.regime in shipped:
        doubts |= {widening.TEAM: 1.0, **_UNKNOWN_FLOOR}
    if not donor.is_own:
        other_generation, distance = kinship(donor.bundle.hardware, hardware)
        doubts |= {widening.OTHER_CHIP: float(other_generation), widening.CHIP_DISTANCE: distance}
    if donor.difference == _TWIN and not DTYPES[wanted.dtype].quantised:
        doubts[widening.TWIN] = 1.0
    elif donor.difference != _SAME:
        doubts[
            widening.OTHER_KERNEL if donor.difference == _OTHER_KERNEL else widening.OTHER_DTYPE
        ] = 1.0
    return doubts


def _lent(
    family: Family, model: RegimeModel, other_chip: Hardware | None, corrected: bool
) -> RegimeModel:
    """Terms are times at peak rates, so giving a roofline another chip's profile rescales it."""
    *inherited, last = model.layers
    last = dataclasses.replace(last, hardware=other_chip or last.hardware)
    layers = (
        (*inherited, last) if corrected else (Layer(last.hardware, last.formulas, last.roofline),)
    )
    opened = (
        model.measured_range.copy()
    )  # The fields that choose the regime have doubts of their own.
    for name in {"dtype", "kind"} & set(family.names):
        opened[:, family.names.index(name)] = family.fields[family.names.index(name)].codes
    return dataclasses.replace(
        model,
        layers=layers,
        calibration=model.calibration if corrected else _assumed(last),
        measured_range=opened,
        bandwidth_share=1.0 if other_chip else model.bandwidth_share,
        alternatives=tuple(
            _lent(family, each, other_chip, corrected) for each in model.alternatives
        ),
    )


def _assumed(layer: Layer) -> Calibration:
    return Calibration.assumed(
        len(layer.formulas.features) + len(DERIVED_FEATURES), _ROOFLINE_SCALE
    )
