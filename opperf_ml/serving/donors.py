"""Which model answers for each regime of a family, and how far it can be trusted there."""

import dataclasses
import math

import numpy as np

from opperf_ml.core.dtypes import DTYPES
from opperf_ml.hardware import Hardware
from opperf_ml.model.bundle import Bundle
from opperf_ml.model.intervals import MOST_GRID_VALUES, Calibration
from opperf_ml.model.regime import Layer, RegimeModel
from opperf_ml.model.roofline import DERIVED_FEATURES, Roofline
from opperf_ml.ops import Family
from opperf_ml.serving.layout import ANALYTICAL, EXTRAPOLATED, MODEL, TRANSFERRED
from opperf_ml.serving.packing import ResolvedModel

# Assumed mean absolute log errors, where there is nothing to calibrate on.
_TWIN_SCALE = {"bf16": 0.03, "fp16": 0.03}
_OTHER_KERNEL_SCALE = 0.2
_TRANSFER_SCALE, _TRANSFER_SCALE_PER_DISTANCE = 0.04, 0.04
_ANALYTICAL_SCALE = 0.35


def profile_distance(one: Hardware, other: Hardware) -> float:
    figures = ("cores", "clock_mhz", "bandwidth_tb_s", "l2_mib", "l0c_kib", "l1_kib")
    return sum(abs(math.log(getattr(one, figure) / getattr(other, figure))) for figure in figures)


def resolve(family: Family, hardware: Hardware, own: Bundle | None, relatives: list[Bundle]) -> list[ResolvedModel]:
    """For each regime the first of: the same kernel here, the same kernel on a relative, another kernel, nothing."""
    bundles = [own, *relatives] if own else relatives
    moved: dict[tuple[int, bool], tuple[Layer, ...]] = {}
    found = []
    for regime in family.regimes:
        donors = [(bundle, name) for bundle in bundles if (name := bundle.same_kernel(regime))]
        donors += [(bundle, closest_regime(family, regime, bundle)) for bundle in bundles if bundle.regimes]
        if not donors:
            found.append(ResolvedModel(analytical(family, hardware, regime), ANALYTICAL, origin="the profile alone"))
            continue
        bundle, name = donors[0]
        model, source, extra_scale = bundle.regimes[name], MODEL, 0.0
        corrected = bool(bundle.same_kernel(regime))
        if name != regime:
            source = EXTRAPOLATED
            extra_scale = (
                _TWIN_SCALE.get(family.regime_parts[regime].dtype, _OTHER_KERNEL_SCALE)
                if corrected
                else _OTHER_KERNEL_SCALE
            )
        if bundle is not own:
            source = TRANSFERRED
            extra_scale += _TRANSFER_SCALE + _TRANSFER_SCALE_PER_DISTANCE * profile_distance(bundle.hardware, hardware)
        if source != MODEL:
            layers = moved.setdefault((id(model), corrected), _lent(model, hardware, bundle is own, corrected))
            model = dataclasses.replace(model, layers=layers, measured_range=_any_regime(family, model))
            if not corrected:
                model = dataclasses.replace(model, calibration=_assumed(layers[-1], 0.1))
        found.append(ResolvedModel(model, source, extra_scale, f"{bundle.hardware.name} {name}".strip()))
    return found


def analytical(family: Family, hardware: Hardware, regime: str) -> RegimeModel:
    layer = Layer(hardware, family.formulas, Roofline.analytical(family, hardware, regime))
    no_range, no_grid = np.zeros((2, len(family.fields) + 1)), np.zeros((len(family.fields), MOST_GRID_VALUES))
    return RegimeModel((layer,), _assumed(layer, _ANALYTICAL_SCALE), no_range, no_grid)


def closest_regime(family: Family, regime: str, bundle: Bundle) -> str:
    wanted = family.regime_parts[regime]

    def distance(name: str) -> tuple[int, ...]:
        other = family.regime_parts[name]
        shared_words = set(wanted.variant.split("-")) & set(other.variant.split("-"))
        variants_apart = family.variants.index(wanted.variant) - family.variants.index(other.variant)
        bits_apart = DTYPES[wanted.dtype].weight_bits - DTYPES[other.dtype].weight_bits if wanted.dtype else 0
        return -len(shared_words), abs(variants_apart), abs(bits_apart)

    return min(bundle.regimes, key=distance)


def _lent(model: RegimeModel, hardware: Hardware, same_chip: bool, corrected: bool) -> tuple[Layer, ...]:
    """Terms are times at peak rates, so giving a roofline another chip's profile rescales it."""
    *inherited, last = model.layers
    profile = last.hardware if same_chip else hardware
    if not corrected:
        return (Layer(profile, last.formulas, last.roofline),)
    return (*inherited, dataclasses.replace(last, hardware=profile))


def _any_regime(family: Family, model: RegimeModel) -> np.ndarray:
    """The measured range, with the fields that choose the regime left open: `extra_scale` covers those."""
    opened = model.measured_range.copy()
    for name in {"dtype", "kind"} & set(family.names):
        opened[:, family.names.index(name)] = family.fields[family.names.index(name)].codes
    return opened


def _assumed(layer: Layer, scale: float) -> Calibration:
    return Calibration.assumed(len(layer.formulas.features) + len(DERIVED_FEATURES), scale)
