"""Which model answers for each regime of a family, and how far it can be trusted there.

A regime that was never measured on a chip borrows from a *donor*: a model of another dtype, of
another kernel that does like work, or of a related chip. With no donor, the answer is analytical.
"""

import dataclasses
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from opperf_ml.bundle.bundle import Bundle
from opperf_ml.bundle.calibration import MOST_GRID_VALUES, Calibration
from opperf_ml.bundle.regime import Layer, RegimeModel
from opperf_ml.bundle.roofline import Roofline
from opperf_ml.bundle.timing import Timing
from opperf_ml.core.constants import assumed
from opperf_ml.core.dtypes import DTYPES, twins
from opperf_ml.hardware import Hardware
from opperf_ml.ops import Family
from opperf_ml.ops.family import Regime
from opperf_ml.query import widening
from opperf_ml.query.across_nodes import at_link_speed
from opperf_ml.query.records import ANALYTICAL, EXTRAPOLATED, MODEL, TRANSFERRED

_ROOFLINE_SCALE = assumed(
    0.05,
    "A roofline without its corrections is taken to be off by this mean log error, before the "
    "widening for having borrowed it or for having no measurements.",
)
_COMPARED_FIGURES = assumed(
    ("cores", "clock_mhz", "bandwidth_tb_s", "l2_mib", "l0c_kib", "l1_kib"),
    "These figures of a profile shape a kernel's time the most, so the distance between two chips "
    "is the sum of their log ratios, with equal weights.",
)
_UNKNOWN_FLOOR = dict.fromkeys(widening.FLOORS, 1.0)
_REGIME_FIELDS = ("dtype", "kind")  # The fields whose value chooses a regime.


class ResolvedModel(NamedTuple):
    """The model that answers for one regime.

    Attributes:
        model: The model, already adapted to the chip if it is borrowed.
        source: The code of its answers' source, for a shape within its measured range.
        doubts: How far each cause in `widening` applies.
        origin: Where it comes from, in words for a user.
    """

    model: RegimeModel
    source: int
    doubts: Mapping[str, float]
    origin: str


class _Difference(IntEnum):
    """How a donor's kernel differs from the wanted one, from the least to the most."""

    NONE = 0
    TWIN_DTYPE = 1  # The same kernel in a like dtype, as fp16 is to bf16.
    OTHER_DTYPE = 2
    OTHER_KERNEL = 3


@dataclasses.dataclass(frozen=True)
class _Donor:
    """A model that could answer for the regime `wanted`. It may be that regime's own."""

    wanted: Regime
    offered: Regime
    bundle: Bundle
    difference: _Difference
    is_same_chip: bool
    is_users: bool  # Whether the user trained it on this very chip.

    @property
    def model(self) -> RegimeModel:
        return self.bundle.regimes[self.offered.name]

    @property
    def lends_corrections(self) -> bool:
        """Whether its trend and trees carry over. They hold only for the kernel that they saw."""
        return self.difference <= _Difference.TWIN_DTYPE


def resolve(
    family: Family,
    hardware: Hardware,
    chip_bundle: Bundle | None,
    relatives: Sequence[Bundle],
    shipped: Collection[str] = (),
) -> list[ResolvedModel]:
    """Choose the model that answers for each of the family's regimes.

    Args:
        family: The op.
        hardware: The chip that is asked about.
        chip_bundle: That chip's bundle, if it has one.
        relatives: The bundles of other chips that may lend, nearest first.
        shipped: The regimes of that bundle that were measured by others than the user.

    Returns:
        One model for each of `family.regimes`, in order.
    """
    copies: dict[tuple[int, bool], RegimeModel] = {}  # Regimes that borrow alike share one copy.
    resolved = []
    for name, wanted in family.regime_parts.items():
        donors = list(_donors(family, hardware, wanted, chip_bundle, relatives, shipped))
        if not donors:
            resolved.append(analytical(family, hardware, name))
            continue
        donor = min(donors, key=_rank)  # Of equals this keeps the first, the nearest chip's.
        source = _source(family, donor)
        model = donor.model
        if source != MODEL:
            key = (id(model), donor.lends_corrections)
            if key not in copies:
                copies[key] = _borrowed(model, donor, hardware)
            model = copies[key]
        origin = f"{donor.bundle.hardware.name} {donor.offered.name}".strip()
        resolved.append(ResolvedModel(model, source, _doubts(donor, hardware), origin))
    return resolved


def analytical(family: Family, hardware: Hardware, regime: str) -> ResolvedModel:
    """Make a regime's model from the chip's profile alone."""
    layer = Layer(hardware, family.formulas, Roofline.analytical(family, hardware, regime))
    model = RegimeModel(
        layers=(layer,),
        calibration=Calibration.assumed(layer.input_count, _ROOFLINE_SCALE),
        measured_range=np.zeros((2, len(family.fields))),
        grid=np.zeros((len(family.fields), MOST_GRID_VALUES)),
        timing=Timing(""),
    )
    cause = widening.ANALYTICAL if hardware.has_rates else widening.NO_PROFILE
    return ResolvedModel(model, ANALYTICAL, {cause: 1.0, **_UNKNOWN_FLOOR}, "the profile alone")


def may_lend(family: Family, lender: Hardware, borrower: Hardware) -> bool:
    """Say whether one chip's model of a family tells anything about another chip.

    Another vendor's kernels say little, and so do those for another design of core. Nor do the
    links of a mesh say much about those of a switch.
    """
    if family.across_devices and bool(lender.mesh_peers) != bool(borrower.mesh_peers):
        return False
    is_same_vendor = borrower.vendor == lender.vendor != "other"
    known_designs = {lender.architecture, borrower.architecture} - {""}
    return borrower.has_rates and is_same_vendor and len(known_designs) < 2


def kinship(chip: Hardware, other: Hardware) -> tuple[bool, float]:
    """Return a key that is lower for a nearer relative.

    The generation comes first, because its chips share their links as well as their cores.
    """
    return chip.generation != other.generation, profile_distance(chip, other)


def profile_distance(chip: Hardware, other: Hardware) -> float:
    """Sum the log ratios of two chips' main figures."""
    ratios = [getattr(chip, figure) / getattr(other, figure) for figure in _COMPARED_FIGURES]
    return sum(abs(math.log(ratio)) for ratio in ratios)


def _donors(
    family: Family,
    hardware: Hardware,
    wanted: Regime,
    chip_bundle: Bundle | None,
    relatives: Sequence[Bundle],
    shipped: Collection[str],
) -> Iterator[_Donor]:
    """Yield every model that could answer for a regime, with the chip's own first."""
    bundles = [chip_bundle, *relatives] if chip_bundle else relatives
    for bundle in bundles:
        for name in bundle.regimes:
            offered = family.regime_parts[name]
            # For another sort of work the profile says more, if it has rates to go by.
            if hardware.has_rates and not _does_like_work(family, wanted, offered):
                continue
            yield _Donor(
                wanted=wanted,
                offered=offered,
                bundle=bundle,
                difference=_difference(wanted, offered),
                is_same_chip=bundle is chip_bundle,
                is_users=bundle is chip_bundle and name not in shipped,
            )


def _does_like_work(family: Family, wanted: Regime, offered: Regime) -> bool:
    if wanted.variant == offered.variant:
        return True
    return any(wanted.variant in group and offered.variant in group for group in family.alike)


def _difference(wanted: Regime, offered: Regime) -> _Difference:
    if offered == wanted:
        return _Difference.NONE
    if offered.variant != wanted.variant:
        return _Difference.OTHER_KERNEL
    if offered.dtype in twins(wanted.dtype):
        return _Difference.TWIN_DTYPE
    return _Difference.OTHER_DTYPE


def _rank(donor: _Donor) -> tuple[bool, _Difference, bool, tuple[int, int]]:
    """Return a key that is lower for a better donor."""
    return (
        not _is_first_choice(donor),
        donor.difference,
        not _does_like_work(donor.bundle.family, donor.wanted, donor.offered),
        _bits_apart(donor.wanted, donor.offered),
    )


def _is_first_choice(donor: _Donor) -> bool:
    """Say whether the donor beats even a relative's model of the very regime."""
    if not donor.is_same_chip:
        return False
    if donor.difference == _Difference.TWIN_DTYPE:
        # A quantised twin has a kernel more or fewer, so a relative's exact model is better,
        # unless the twin is the user's.
        return donor.is_users or not DTYPES[donor.wanted.dtype].quantised
    return donor.difference == _Difference.NONE


def _bits_apart(wanted: Regime, offered: Regime) -> tuple[int, int]:
    """Return how much the widths of the activations differ, and then those of the weights."""
    if not wanted.dtype:
        return 0, 0
    wanted_dtype = DTYPES[wanted.dtype]
    offered_dtype = DTYPES[offered.dtype]
    return (
        abs(wanted_dtype.activation_bits - offered_dtype.activation_bits),
        abs(wanted_dtype.weight_bits - offered_dtype.weight_bits),
    )


def _source(family: Family, donor: _Donor) -> int:
    """Return the code of the source that the donor's answers have.

    Another phase, such as prefill for decode, is the same op at other sizes. Another kind, such as
    rms_norm for softmax, is another op. So is one in a matrix format that the donor did not use.
    """
    is_other_kind = "kind" in family.names and _kind(donor.wanted) != _kind(donor.offered)
    is_other_format = _matrix_format(donor.wanted) != _matrix_format(donor.offered)
    if is_other_kind or is_other_format or not donor.is_same_chip:
        return TRANSFERRED
    return MODEL if donor.difference == _Difference.NONE else EXTRAPOLATED


def _matrix_format(regime: Regime) -> str:
    return DTYPES[regime.dtype].matrix_format if regime.dtype else ""


def _kind(regime: Regime) -> str:
    """Read the kind from a variant's name, which is "KIND" or "KIND-PHASE"."""
    kind, _, _ = regime.variant.partition("-")
    return kind


def _doubts(donor: _Donor, hardware: Hardware) -> dict[str, float]:
    doubts: dict[str, float] = {}
    if not donor.is_users:
        doubts[widening.TEAM] = 1.0
        doubts |= _UNKNOWN_FLOOR
    if not donor.is_same_chip:
        is_other_generation, distance = kinship(donor.bundle.hardware, hardware)
        doubts[widening.OTHER_CHIP] = 1.0 if is_other_generation else 0.0
        doubts[widening.CHIP_DISTANCE] = distance
    if donor.difference == _Difference.OTHER_KERNEL:
        doubts[widening.OTHER_KERNEL] = 1.0
    elif donor.difference == _Difference.TWIN_DTYPE and not DTYPES[donor.wanted.dtype].quantised:
        doubts[widening.TWIN] = 1.0
    elif donor.difference != _Difference.NONE:
        doubts[widening.OTHER_DTYPE] = 1.0
    return doubts


def _borrowed(model: RegimeModel, donor: _Donor, hardware: Hardware) -> RegimeModel:
    """Adapt the donor's model, or one of its alternatives, to answer on `hardware`."""
    *inherited, last = model.layers
    if not donor.is_same_chip:
        if donor.bundle.family.across_devices:
            last = at_link_speed(last, hardware)
        # Terms are times at peak rates, so giving a roofline another chip's profile rescales it.
        last = dataclasses.replace(last, hardware=hardware)
    if donor.lends_corrections:
        layers = (*inherited, last)
        calibration = model.calibration
    else:
        layers = (Layer(last.hardware, last.formulas, last.roofline),)
        calibration = Calibration.assumed(last.input_count, _ROOFLINE_SCALE)
    return dataclasses.replace(
        model,
        layers=layers,
        calibration=calibration,
        measured_range=_open_to_any_regime(donor.bundle.family, model.measured_range),
        bandwidth_share=model.bandwidth_share if donor.is_same_chip else 1.0,
        alternatives=tuple(_borrowed(other, donor, hardware) for other in model.alternatives),
    )


def _open_to_any_regime(family: Family, measured_range: np.ndarray) -> np.ndarray:
    """Admit every value of the fields that choose a regime, which have doubts of their own."""
    opened = measured_range.copy()
    for column, field in enumerate(family.fields):
        if field.name in _REGIME_FIELDS:
            opened[:, column] = field.codes
    return opened
