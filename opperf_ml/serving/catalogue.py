"""Which chip is meant, and which model answers for each of its regimes."""

import dataclasses
import math
import os
from collections.abc import Iterator

import numpy as np

from opperf_ml.core.errors import HardwareError, nearest_name
from opperf_ml.core.home import Home
from opperf_ml.hardware import Hardware, find_profile, known_profiles
from opperf_ml.hardware.profile import canonical_name
from opperf_ml.model.bundle import Bundle
from opperf_ml.model.directory import BundleDirectory
from opperf_ml.model.intervals import MOST_GRID_VALUES, Calibration
from opperf_ml.model.regime import Layer, RegimeModel
from opperf_ml.model.roofline import DERIVED_FEATURES, Roofline
from opperf_ml.ops import Family
from opperf_ml.serving.layout import ANALYTICAL, EXTRAPOLATED, MODEL, TRANSFERRED
from opperf_ml.serving.packing import ResolvedModel

DEFAULT_HARDWARE = "ascend-910b2"

_TWINS = {"bf16": "fp16", "fp16": "bf16", "int8": "w8a8", "w8a8": "int8", "fp8": "fp8_block", "fp8_block": "fp8"}
# Assumed mean absolute log errors, where there is nothing to calibrate on.
_TWIN_SCALE = {"bf16": 0.03, "fp16": 0.03}
_OTHER_KERNEL_SCALE = 0.2
_TRANSFER_SCALE, _TRANSFER_SCALE_PER_DISTANCE = 0.04, 0.04
_ANALYTICAL_SCALE = 0.35


class Catalogue:
    """The models in a home and the shipped ones. Each file is read at most once."""

    def __init__(self, home: Home) -> None:
        self.home = home
        self._directories = (BundleDirectory.shipped(), BundleDirectory(home.models))  # The later one wins.
        self._contents = [directory.contents() for directory in self._directories]
        self._bundles: dict[tuple[str, str], Bundle | None] = {}

    def hardware(self, name: str | os.PathLike[str] | None = None) -> Hardware:
        """Any chip with a profile or a model; with no name, the default one."""
        if name is None:
            name = self.default_name()
        if profile := find_profile(name, self.home):
            return profile
        canonical = canonical_name(str(name))
        for op in self._contents[-1].get(canonical, ()):
            if bundle := self.bundle(canonical, op):
                return dataclasses.replace(bundle.hardware, name=canonical)
        nearest = nearest_name(canonical, [*known_profiles(self.home), *self._contents[-1]])
        raise HardwareError(f"hardware {str(name)!r} has neither a profile nor a model; did you mean {nearest!r}?")

    def bundle(self, hardware: str, op: str) -> Bundle | None:
        """The chip's own regimes: the home's, and the shipped ones that the home lacks."""
        if (hardware, op) not in self._bundles:
            found = [bundle for directory in self._directories if (bundle := directory.load(hardware, op))]
            regimes = {name: model for bundle in found for name, model in bundle.regimes.items()}
            self._bundles[hardware, op] = dataclasses.replace(found[-1], regimes=regimes) if found else None
        return self._bundles[hardware, op]

    def resolve(self, family: Family, hardware: Hardware) -> list[ResolvedModel]:
        own = self.bundle(hardware.name, family.name)
        return resolve(family, hardware, own, list(self._relatives(family, hardware)))

    def _relatives(self, family: Family, hardware: Hardware) -> Iterator[Bundle]:
        """Models of the vendor's other chips, nearest first. Another vendor's kernels say little."""
        if hardware.vendor in ("cpu", "other") or not hardware.profiled:
            return
        profiles = known_profiles(self.home)
        names = {name for contents in self._contents for name, ops in contents.items() if family.name in ops}
        others = [profiles[name] for name in names - {hardware.name} if name in profiles]
        for other in sorted(others, key=lambda each: (profile_distance(each, hardware), each.name)):
            if other.vendor == hardware.vendor and (bundle := self.bundle(other.name, family.name)):
                yield bundle

    def default_name(self) -> str:
        if named := os.environ.get("OPPERF_ML_HARDWARE"):
            return named
        trained = sorted(set(self._contents[-1]) - {"cpu"})
        if len(trained) > 1:
            raise HardwareError(
                f"the home has models for {', '.join(trained)}: name the hardware, or set OPPERF_ML_HARDWARE"
            )
        return trained[0] if trained else DEFAULT_HARDWARE


def profile_distance(one: Hardware, other: Hardware) -> float:
    figures = ("cores", "clock_mhz", "bandwidth_tb_s", "l2_mib", "l0c_kib", "l1_kib")
    return sum(abs(math.log(getattr(one, figure) / getattr(other, figure))) for figure in figures)


def resolve(family: Family, hardware: Hardware, own: Bundle | None, relatives: list[Bundle]) -> list[ResolvedModel]:
    """For each regime the first of: the same kernel here, the same kernel on a relative, another kernel, nothing."""
    bundles = [own, *relatives] if own else relatives
    moved: dict[tuple[int, bool], tuple[Layer, ...]] = {}
    found = []
    for regime in family.regimes:
        donors = [(bundle, name) for bundle in bundles if (name := same_kernel(regime, bundle))]
        donors += [(bundle, closest_regime(family, regime, bundle)) for bundle in bundles if bundle.regimes]
        if not donors:
            found.append(ResolvedModel(analytical(family, hardware, regime), ANALYTICAL, origin="the profile alone"))
            continue
        bundle, name = donors[0]
        model, source, extra_scale = bundle.regimes[name], MODEL, 0.0
        corrected = bool(same_kernel(regime, bundle))
        if name != regime:
            source = EXTRAPOLATED
            extra_scale = _TWIN_SCALE.get(_dtype(regime), _OTHER_KERNEL_SCALE) if corrected else _OTHER_KERNEL_SCALE
        if bundle is not own:
            source = TRANSFERRED
            extra_scale += _TRANSFER_SCALE + _TRANSFER_SCALE_PER_DISTANCE * profile_distance(bundle.hardware, hardware)
        if source != MODEL:
            layers = moved.setdefault((id(model), corrected), _lent(model, hardware, bundle is own, corrected))
            model = dataclasses.replace(model, layers=layers, measured_range=_any_regime(family, model))
            if not corrected:
                model = dataclasses.replace(model, calibration=Calibration.assumed(_inputs(family), 0.1))
        found.append(ResolvedModel(model, source, extra_scale, f"{bundle.hardware.name} {name}".strip()))
    return found


def analytical(family: Family, hardware: Hardware, regime: str) -> RegimeModel:
    layer = Layer(hardware, Roofline.analytical(family, hardware, regime))
    no_range, no_grid = np.zeros((2, len(family.fields) + 1)), np.zeros((len(family.fields), MOST_GRID_VALUES))
    return RegimeModel((layer,), Calibration.assumed(_inputs(family), _ANALYTICAL_SCALE), no_range, no_grid)


def same_kernel(regime: str, bundle: Bundle) -> str | None:
    """The bundle's regime of this name, or of the other dtype of the same width."""
    dtype = _dtype(regime)
    twin = regime.removesuffix(dtype) + _TWINS.get(dtype, dtype)
    return next((name for name in (regime, twin) if name in bundle.regimes), None)


def closest_regime(family: Family, regime: str, bundle: Bundle) -> str:
    words, place = set(regime.split("-")[:-1]), family.regimes.index(regime)
    return min(
        bundle.regimes, key=lambda name: (-len(words & set(name.split("-"))), abs(family.regimes.index(name) - place))
    )


def _lent(model: RegimeModel, hardware: Hardware, same_chip: bool, corrected: bool) -> tuple[Layer, ...]:
    """Terms are times at peak rates, so giving a roofline another chip's profile rescales it."""
    *inherited, last = model.layers
    profile = last.hardware if same_chip else hardware
    if not corrected:
        return (Layer(profile, last.roofline),)
    return (*inherited, dataclasses.replace(last, hardware=profile))


def _any_regime(family: Family, model: RegimeModel) -> np.ndarray:
    """The measured range, with the fields that choose the regime left open: `extra_scale` covers those."""
    opened = model.measured_range.copy()
    for name in {"dtype", "kind"} & set(family.names):
        opened[:, family.names.index(name)] = family.fields[family.names.index(name)].codes
    return opened


def _dtype(regime: str) -> str:
    return regime.rpartition("-")[2]


def _inputs(family: Family) -> int:
    return len(family.features) + len(DERIVED_FEATURES)
