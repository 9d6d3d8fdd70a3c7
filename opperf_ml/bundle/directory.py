"""Where bundles are kept: in a home's `models` folder, or shipped with the package."""

import shutil
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from opperf_ml.bundle.bundle import Bundle
from opperf_ml.bundle.file import holds_a_definition, read_bundle, write_bundle
from opperf_ml.core.errors import BundleError, NewerBundleError, UsageError
from opperf_ml.core.files import replacing
from opperf_ml.core.locks import locked
from opperf_ml.ops import FAMILIES


@dataclass(frozen=True)
class BundleDirectory:
    """A folder in which each model in use is `<hardware>/<op>.npz`.

    Beside it may lie `<op>.<which>.npz`, such as the "previous" model, which it replaced, and the
    last one that was kept aside.
    """

    folder: Path

    @classmethod
    def shipped(cls) -> "BundleDirectory":
        """Find the models that come with the package, in a wheel or else in a checkout."""
        package = Path(__file__).parents[1]
        in_wheel = package / "shipped"
        return cls(in_wheel if in_wheel.is_dir() else package.parent / "models")

    def path(self, hardware: str, op: str, which: str = "") -> Path:
        """Return the path of the model in use, or of the copy beside it that `which` names."""
        name = f"{op}.{which}.npz" if which else f"{op}.npz"
        return self.folder / hardware / name

    def contents(self) -> dict[str, list[str]]:
        """List the ops that have a model, by hardware."""
        ops_by_hardware: dict[str, list[str]] = {}
        for path in sorted(self.folder.glob("*/*.npz")):
            is_a_copy = "." in path.stem
            if path.stem in FAMILIES or (not is_a_copy and holds_a_definition(path)):
                ops_by_hardware.setdefault(path.parent.name, []).append(path.stem)
        return ops_by_hardware

    def load(self, hardware: str, op: str) -> Bundle | None:
        """Read the model in use, or return None if there is none."""
        path = self.path(hardware, op)
        if not path.exists():
            return None
        bundle = read_bundle(path)
        if bundle.family.name != op:
            raise BundleError(f"the model {path} is for {bundle.family.name}, not {op}")
        return bundle

    def load_replaceable(self, hardware: str, op: str) -> Bundle | None:
        """Read a model that is about to be replaced. A damaged one counts as none.

        Raises:
            NewerBundleError: The model is from a newer release, so it must be left as it is.
        """
        try:
            return self.load(hardware, op)
        except NewerBundleError as error:
            raise NewerBundleError(
                f"{error}, or work in another home. It is left as it is"
            ) from None
        except BundleError:
            return None

    def install(self, bundle: Bundle) -> Path:
        """Replace the regimes that `bundle` has, keep the others, and return the model's path.

        The whole earlier file is kept for `restore`. If it is of another definition of the op,
        none of its regimes stays in use.
        """
        hardware = bundle.hardware.name
        op = bundle.family.name
        path = self.path(hardware, op)
        # Two trainings of different dtypes must not drop each other's regimes.
        with _folder_lock(path):
            earlier = self.load_replaceable(hardware, op)
            regimes = bundle.regimes
            if earlier:
                _copy(path, self.path(hardware, op, "previous"))
                if earlier.family is bundle.family:
                    regimes = earlier.regimes | bundle.regimes
            elif path.exists():
                # A damaged file must not displace a good previous model.
                _copy(path, self.path(hardware, op, "unreadable"))
            write_bundle(Bundle(bundle.family, bundle.hardware, regimes), path)
        return path

    def restore(self, hardware: str, op: str) -> Path:
        """Swap the model with the previous one, so that restoring twice undoes it."""
        path = self.path(hardware, op)
        previous = self.path(hardware, op, "previous")
        displaced = self.path(hardware, op, "displaced")
        if not previous.exists():
            raise UsageError(f"there is no previous {op} model for {hardware} in {self.folder}")
        with _folder_lock(path):
            self.load_replaceable(hardware, op)  # Refuses to displace a newer release's model.
            read_bundle(previous)  # Refuses to restore a damaged one.
            if path.exists():
                _copy(path, displaced)
            _copy(previous, path)
            if displaced.exists():
                displaced.replace(previous)
        return path


def _folder_lock(model: Path) -> AbstractContextManager[object]:
    return locked(model.with_name(".lock"))


def _copy(source: Path, target: Path) -> None:
    with replacing(target) as scratch:
        shutil.copyfile(source, scratch)
