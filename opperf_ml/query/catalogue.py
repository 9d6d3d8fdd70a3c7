"""Which chip and which op a name means, and which stored models may answer for it."""

import dataclasses
import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path

from opperf_ml.bundle.bundle import Bundle
from opperf_ml.bundle.directory import BundleDirectory
from opperf_ml.bundle.timing import MEASURED
from opperf_ml.core.errors import BundleError, DataError, HardwareError, nearest_name
from opperf_ml.core.files import PathOrName
from opperf_ml.core.home import Home
from opperf_ml.hardware import Hardware, find_profile, known_profiles, product_line
from opperf_ml.hardware.profile import canonical_name, hyphenated
from opperf_ml.ops import FAMILIES, Family, get_family, op_name
from opperf_ml.ops.defined.family import DefinedFamily
from opperf_ml.ops.defined.saved import load_definition, saved_names
from opperf_ml.query.donors import ResolvedModel, kinship, may_lend, resolve
from opperf_ml.query.loaded_family import LoadedFamily

log = logging.getLogger(__name__)

DEFAULT_HARDWARE = "ascend-910b2"


class Catalogue:
    """The models in a home and the shipped ones. Each file is read at most once."""

    def __init__(self, home: Home, shipped: BundleDirectory | None = None) -> None:
        self.home = home
        self._shipped = shipped or BundleDirectory.shipped()
        self._trained = BundleDirectory(home.models)
        self._shipped_ops = self._shipped.contents()
        self._trained_ops = self._trained.contents()
        self._bundles: dict[Path, Bundle | None] = {}
        self._defined: dict[str, DefinedFamily] = {}

    def family(self, op: str) -> Family:
        """Find a built-in op or one of the home's, under any spelling of its name."""
        name = op_name(op)
        return FAMILIES.get(name) or self.defined_family(name) or get_family(op, self.families())

    def families(self) -> dict[str, Family]:
        """Return every op by its name. A damaged definition is logged, and left out."""
        families = dict(FAMILIES)
        names = {*saved_names(self.home), *chain.from_iterable(self._trained_ops.values())}
        for name in sorted(names - FAMILIES.keys()):
            try:
                if family := self.defined_family(name):
                    families[name] = family
            except DataError as error:
                log.warning("warning: %s", error)
        return families

    def defined_family(self, name: str) -> DefinedFamily | None:
        """Find an op that a user defined: in this home, or else where its model was trained."""
        if name not in self._defined:
            family = load_definition(self.home, name) or self._family_in_a_model(name)
            if family is None:
                return None
            self._defined[name] = family
        return self._defined[name]

    def default_name(self) -> str:
        """Name the chip that is meant when none is named.

        That is OPPERF_ML_HARDWARE, or else the one accelerator that has a model in the home, or
        else `DEFAULT_HARDWARE`.
        """
        if name := os.environ.get("OPPERF_ML_HARDWARE"):
            return name
        accelerators = sorted(set(self._trained_ops) - {"cpu"})
        if len(accelerators) > 1:
            raise HardwareError(
                f"the home has models for {', '.join(accelerators)}: "
                "name the hardware, or set OPPERF_ML_HARDWARE"
            )
        return accelerators[0] if accelerators else DEFAULT_HARDWARE

    def hardware(self, name: PathOrName | None = None) -> Hardware:
        """Find any chip that has a profile or a model. With no name, find the default one."""
        if name is None:
            name = self.default_name()
        if profile := find_profile(name, self.home):
            return profile
        if profile := self._profile_in_a_model(hyphenated(str(name))):
            return profile
        if line := product_line(str(name)):
            raise HardwareError(f"hardware {str(name)!r} names no one chip. {line}")
        canonical = canonical_name(str(name))
        nearest = nearest_name(canonical, [*known_profiles(self.home), *self._trained_ops])
        raise HardwareError(
            f"hardware {str(name)!r} has neither a profile nor a model; did you mean {nearest!r}?"
        )

    def bundle(self, hardware: str, op: str) -> Bundle | None:
        """Gather the chip's own regimes: the home's, and the shipped ones that the home lacks."""
        shipped = self._read(self._shipped, hardware, op)
        trained = self._read(self._trained, hardware, op)
        if shipped and trained:
            return dataclasses.replace(trained, regimes=shipped.regimes | trained.regimes)
        return trained or shipped

    def resolve(self, family: Family, hardware: Hardware) -> list[ResolvedModel]:
        """Choose the model that answers for each of the family's regimes on this chip."""
        chip_bundle = self.bundle(hardware.name, family.name)
        shipped_regimes = set(chip_bundle.regimes) if chip_bundle else set()
        if trained := self._read(self._trained, hardware.name, family.name):
            shipped_regimes -= trained.regimes.keys()
        relatives = list(self._relatives(family, hardware))
        return resolve(family, hardware, chip_bundle, relatives, shipped_regimes)

    def load(self, family: Family, hardware: Hardware, timing: str = MEASURED) -> LoadedFamily:
        """Make the family ready to answer on this chip."""
        return LoadedFamily(family, hardware, self.resolve(family, hardware), timing)

    def _read(self, directory: BundleDirectory, hardware: str, op: str) -> Bundle | None:
        path = directory.path(hardware, op)
        if path not in self._bundles:
            bundle = directory.load(hardware, op)
            if bundle and bundle.family is not self.family(op):
                log.warning(
                    "warning: %s was trained under another definition of %s, so it is not used;"
                    " train it again",
                    path,
                    op,
                )
                bundle = None
            self._bundles[path] = bundle
        return self._bundles[path]

    def _family_in_a_model(self, op: str) -> DefinedFamily | None:
        for hardware, ops in self._trained_ops.items():
            with suppress(BundleError):
                bundle = self._trained.load(hardware, op) if op in ops else None
                if bundle and isinstance(bundle.family, DefinedFamily):
                    return bundle.family
        return None

    def _profile_in_a_model(self, name: str) -> Hardware | None:
        """Take the profile from the chip's first readable model. Raise if all are damaged."""
        errors = []
        for op in self._trained_ops.get(name, ()):
            try:
                if bundle := self._trained.load(name, op):
                    return dataclasses.replace(bundle.hardware, name=name)
            except BundleError as error:
                errors.append(error)
        if errors:
            raise errors[0]
        return None

    def _relatives(self, family: Family, hardware: Hardware) -> Iterator[Bundle]:
        """Yield the bundles of the other chips that may lend theirs, nearest first."""
        lenders = [
            profile
            for name, profile in sorted(known_profiles(self.home).items())
            if name != hardware.name and self._has_model(name, family.name)
        ]
        for lender in sorted(lenders, key=lambda lender: kinship(lender, hardware)):
            if not may_lend(family, lender, hardware):
                continue
            try:
                if bundle := self.bundle(lender.name, family.name):
                    yield bundle
            except BundleError as error:
                log.warning(
                    "warning: %s borrows nothing from %s: %s", hardware.name, lender.name, error
                )

    def _has_model(self, hardware: str, op: str) -> bool:
        return op in self._shipped_ops.get(hardware, []) + self._trained_ops.get(hardware, [])
