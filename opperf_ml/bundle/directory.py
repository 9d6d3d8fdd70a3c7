"""Where bundles are kept: a home's `models` folder, and the shipped ones."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from opperf_ml.bundle.bundle import Bundle
from opperf_ml.bundle.file import read_bundle, write_bundle
from opperf_ml.core.errors import BundleError, NewerBundleError, UsageError
from opperf_ml.core.files import replacing
from opperf_ml.core.locks import locked
from opperf_ml.ops import FAMILIES


@dataclass(frozen=True)
class BundleDirectory:
    """`<hardware>/<op>.npz`, beside the model that it replaced and the last one that was kept aside."""

    folder: Path

    @classmethod
    def shipped(cls) -> "BundleDirectory":
        package = Path(__file__).parents[1]
        in_wheel = package / "shipped"
        return cls(in_wheel if in_wheel.is_dir() else package.parent / "models")

    def path(self, hardware: str, op: str, which: str = "") -> Path:
        return self.folder / hardware / (f"{op}.{which}.npz" if which else f"{op}.npz")

    def contents(self) -> dict[str, list[str]]:
        """The ops that have a model, by hardware."""
        found: dict[str, list[str]] = {}
        for path in sorted(self.folder.glob("*/*.npz")):
            if path.stem in FAMILIES:
                found.setdefault(path.parent.name, []).append(path.stem)
        return found

    def load(self, hardware: str, op: str) -> Bundle | None:
        path = self.path(hardware, op)
        if not path.exists():
            return None
        bundle = read_bundle(path)
        if bundle.family.name != op:
            raise BundleError(f"the model {path} is for {bundle.family.name}, not {op}")
        return bundle

    def load_replaceable(self, hardware: str, op: str) -> Bundle | None:
        """None for a damaged model too. One from a newer release raises, because it must be left as it is."""
        try:
            return self.load(hardware, op)
        except NewerBundleError as error:
            raise NewerBundleError(
                f"{error}, or work in another home. It is left as it is"
            ) from None
        except BundleError:
            return None

    def install(self, bundle: Bundle) -> Path:
        """Replace the regimes that `bundle` has, keep the others, and keep the whole earlier file for `restore`."""
        hardware, op = bundle.hardware.name, bundle.family.name
        path = self.path(hardware, op)
        with locked(
            path.with_name(".lock")
        ):  # Two trainings of different dtypes must not drop each other's regimes.
            earlier = self.load_replaceable(hardware, op)
            if path.exists():
                # A damaged file must not displace a good previous model.
                _copy(path, self.path(hardware, op, "previous" if earlier else "unreadable"))
            regimes = {**(earlier.regimes if earlier else {}), **bundle.regimes}
            write_bundle(Bundle(bundle.family, bundle.hardware, regimes), path)
        return path

    def restore(self, hardware: str, op: str) -> Path:
        """Swap the model with the previous one, so that restoring twice undoes it."""
        path, previous = self.path(hardware, op), self.path(hardware, op, "previous")
        if not previous.exists():
            raise UsageError(f"there is no previous {op} model for {hardware} in {self.folder}")
        with locked(path.with_name(".lock")):
            self.load_replaceable(hardware, op)
            read_bundle(previous)
            displaced = self.path(hardware, op, "displaced")
            if path.exists():
                _copy(path, displaced)
            _copy(previous, path)
            if displaced.exists():
                displaced.replace(previous)
        return path


def _copy(source: Path, target: Path) -> None:
    with replacing(target) as scratch:
        shutil.copyfile(source, scratch)
