"""Which chip is meant, and which model answers for each of its regimes."""

import dataclasses
import logging
import os
from collections.abc import Iterator

from opperf_ml.core.errors import BundleError, HardwareError, nearest_name
from opperf_ml.core.home import Home
from opperf_ml.hardware import Hardware, find_profile, known_profiles
from opperf_ml.hardware.profile import canonical_name
from opperf_ml.model.bundle import Bundle
from opperf_ml.model.directory import BundleDirectory
from opperf_ml.ops import Family
from opperf_ml.serving.donors import profile_distance, resolve
from opperf_ml.serving.packing import ResolvedModel
from opperf_ml.serving.served import ServedFamily

log = logging.getLogger(__name__)

DEFAULT_HARDWARE = "ascend-910b2"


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
        unreadable = []
        for op in self._contents[-1].get(canonical, ()):
            try:
                if bundle := self.bundle(canonical, op):
                    return dataclasses.replace(bundle.hardware, name=canonical)
            except BundleError as error:
                unreadable.append(error)
        if unreadable:
            raise unreadable[0]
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

    def serve(self, family: Family, hardware: Hardware) -> ServedFamily:
        return ServedFamily(family, hardware, self.resolve(family, hardware))

    def _relatives(self, family: Family, hardware: Hardware) -> Iterator[Bundle]:
        """Models of the vendor's other chips, nearest first. Another vendor's kernels say little."""
        if hardware.vendor in ("cpu", "other") or not hardware.profiled:
            return
        profiles = known_profiles(self.home)
        names = {name for contents in self._contents for name, ops in contents.items() if family.name in ops}
        others = [profiles[name] for name in names - {hardware.name} if name in profiles]
        for other in sorted(others, key=lambda each: (profile_distance(each, hardware), each.name)):
            try:
                if other.vendor == hardware.vendor and (bundle := self.bundle(other.name, family.name)):
                    yield bundle
            except BundleError as error:
                log.warning("warning: %s borrows nothing from %s: %s", hardware.name, other.name, error)

    def default_name(self) -> str:
        if named := os.environ.get("OPPERF_ML_HARDWARE"):
            return named
        trained = sorted(set(self._contents[-1]) - {"cpu"})
        if len(trained) > 1:
            raise HardwareError(
                f"the home has models for {', '.join(trained)}: name the hardware, or set OPPERF_ML_HARDWARE"
            )
        return trained[0] if trained else DEFAULT_HARDWARE
