"""Where bundles are kept: a home's `models` folder, and the shipped ones."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from opperf_ml.core.errors import BundleError, UsageError
from opperf_ml.core.files import replacing
from opperf_ml.model.bundle import Bundle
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
        return self.folder / hardware / f"{op}{'.' * bool(which)}{which}.npz"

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
        bundle = Bundle.load(path)
        if bundle.family.name != op:
            raise BundleError(f"the model {path} is for {bundle.family.name}, not {op}")
        return bundle

    def install(self, bundle: Bundle) -> Path:
        """Replace the regimes that `bundle` has, keep the others, and keep the whole earlier file for `restore`."""
        hardware, op = bundle.hardware.name, bundle.family.name
        path = self.path(hardware, op)
        with _locked(path.parent):
            earlier = None
            with suppress(BundleError):
                earlier = self.load(hardware, op)
            if path.exists():
                # An unreadable file, perhaps from a newer version, must not displace a good previous model.
                _copy(path, self.path(hardware, op, "previous" if earlier else "unreadable"))
            regimes = {**(earlier.regimes if earlier else {}), **bundle.regimes}
            Bundle(bundle.family, bundle.hardware, regimes).save(path)
        return path

    def restore(self, hardware: str, op: str) -> Path:
        """Swap the model with the previous one, so that restoring twice undoes it."""
        path, previous = self.path(hardware, op), self.path(hardware, op, "previous")
        if not previous.exists():
            raise UsageError(f"there is no previous {op} model for {hardware} in {self.folder}")
        with _locked(path.parent):
            restored = Bundle.load(previous)
            displaced = self.path(hardware, op, "displaced")
            if path.exists():
                _copy(path, displaced)
            restored.save(path)
            if displaced.exists():
                displaced.replace(previous)
        return path


def _copy(source: Path, target: Path) -> None:
    with replacing(target) as scratch:
        shutil.copyfile(source, scratch)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Two trainings of different dtypes must not drop each other's regimes."""
    import fcntl

    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
