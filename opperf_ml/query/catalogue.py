"""Which chip is meant, and which model answers for each of its regimes."""

import dataclasses
import logging
import os
from collections.abc import Iterator
from pathlib import Path

from opperf_ml.bundle.bundle import Bundle
from opperf_ml.bundle.directory import BundleDirectory
from opperf_ml.bundle.timing import MEASURED
from opperf_ml.core.errors import BundleError, HardwareError, nearest_name
from opperf_ml.core.home import Home
from opperf_ml.hardware import Hardware, find_profile, known_profiles, product_line
from opperf_ml.hardware.profile import canonical_name
from opperf_ml.ops import Family
from opperf_ml.query.donors import ResolvedModel, kinship, may_lend, resolve
from opperf_ml.query.loaded_family import LoadedFamily

log = logging.getLogger(__name__)

DEFAULT_HARDWARE = "ascend-910b2"


class Catalogue:
    """The models in a home and the shipped ones. Each file is read at most once."""

    def __init__(self, home: Home, shipped: BundleDirectory | None = None) -> None:
        self.home = home
        self._directories = (
            shipped or BundleDirectory.shipped(),
            BundleDirectory(home.models),
        )  # The later one wins.
        self._contents = [directory.contents() for directory in self._directories]
        self._bundles: dict[Path, Bundle | None] = {}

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
        if line := product_line(canonical):
            raise HardwareError(f"hardware {str(name)!r} names no one chip. {line}")
        nearest = nearest_name(canonical, [*known_profiles(self.home), *self._contents[-1]])
        raise HardwareError(
            f"hardware {str(name)!r} has neither a profile nor a model; did you mean {nearest!r}?"
        )

    def bundle(self, hardware: str, op: str) -> Bundle | None:
        """The chip's own regimes: the home's, and the shipped ones that the home lacks."""
        found = [
            bundle
            for directory in self._directories
            if (bundle := self._load(directory, hardware, op))
        ]
        regimes = {name: model for bundle in found for name, model in bundle.regimes.items()}
        return dataclasses.replace(found[-1], regimes=regimes) if found else None

    def resolve(self, family: Family, hardware: Hardware) -> list[ResolvedModel]:
        own, in_home = (
            self.bundle(hardware.name, family.name),
            self._load(self._directories[-1], hardware.name, family.name),
        )
        shipped = own.regimes.keys() - (in_home.regimes if in_home else ()) if own else ()
        return resolve(family, hardware, own, list(self._relatives(family, hardware)), shipped)

    def load(self, family: Family, hardware: Hardware, timing: str = MEASURED) -> LoadedFamily:
        return LoadedFamily(family, hardware, self.resolve(family, hardware), timing)

    def _load(self, directory: BundleDirectory, hardware: str, op: str) -> Bundle | None:
        if (key := directory.path(hardware, op)) not in self._bundles:
            self._bundles[key] = directory.load(hardware, op)
        return self._bundles[key]

    def _relatives(self, family: Family, hardware: Hardware) -> Iterator[Bundle]:
        """Models of the other chips that may lend theirs, nearest first."""
        profiles = known_profiles(self.home)
        names = {
            name
            for contents in self._contents
            for name, ops in contents.items()
            if family.name in ops
        }
        others = [profiles[name] for name in sorted(names & profiles.keys() - {hardware.name})]
        for other in sorted(others, key=lambda each: kinship(each, hardware)):
            try:
                if may_lend(family, other, hardware) and (
                    bundle := self.bundle(other.name, family.name)
                ):
                    yield bundle
            except BundleError as error:
                log.warning(
                    "warning: %s borrows nothing from %s: %s", hardware.name, other.name, error
                )

    def default_name(self) -> str:
        if named := os.environ.get("OPPERF_ML_HARDWARE"):
            return named
        trained = sorted(set(self._contents[-1]) - {"cpu"})
        if len(trained) > 1:
            raise HardwareError(
                f"the home has models for {', '.join(trained)}: name the hardware, or set OPPERF_ML_HARDWARE"
            )
        return trained[0] if trained else DEFAULT_HARDWARE
