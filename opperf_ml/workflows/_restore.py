"""Bringing back the model that a training replaced, or installing an MLflow run's."""

from dataclasses import dataclass

from opperf_ml.bundle.bundle import Bundle
from opperf_ml.bundle.directory import BundleDirectory
from opperf_ml.core.errors import UsageError
from opperf_ml.core.files import PathOrName
from opperf_ml.core.home import Home
from opperf_ml.ops import op_name
from opperf_ml.query.catalogue import Catalogue
from opperf_ml.tracking.lookup import run_bundles
from opperf_ml.workflows._arguments import stored_name


@dataclass(frozen=True)
class Restored:
    """A model that `restore` put in place.

    Attributes:
        op: The op's name.
        hardware: The chip's name.
        model: The path of the model's file in the home.
    """

    op: str
    hardware: str
    model: str


def restore(
    op: str | None = None,
    *,
    hardware: PathOrName | None = None,
    run: str | None = None,
    home: PathOrName | None = None,
) -> Restored | list[Restored]:
    """Swap an op's model with the one that it replaced, or install the model of an MLflow run.

    The same call undoes a swap.

    Args:
        op: The op's name. With `run` it may be left out, for every model that the run holds.
        hardware: A chip's name or a profile's path. The default is `Predictor`'s, or the run's.
        run: The id of the MLflow run whose model to install.
        home: The folder of measurements and models. The default is `Predictor`'s.

    Returns:
        The model that is now in place. For the run of a whole deployment and no `op`, a list.

    Raises:
        UsageError: There is no previous model, or the run holds none for this op and chip.
    """
    home_folder = Home.find(home)
    chip = stored_name(hardware, home_folder) if hardware else None
    if run is not None:
        return _install_run(run, op and op_name(op), chip, home_folder)
    if not op:
        raise UsageError("give `op=`, or `run=` for the model of an MLflow run")
    catalogue = Catalogue(home_folder)
    op = catalogue.family(op).name
    chip = chip or stored_name(catalogue.default_name(), home_folder)
    path = BundleDirectory(home_folder.models).restore(chip, op)
    return Restored(op=op, hardware=chip, model=str(path))


def _install_run(
    run: str, op: str | None, chip: str | None, home: Home
) -> Restored | list[Restored]:
    logged = run_bundles(home, run)
    wanted = [
        bundle
        for bundle in logged
        if op in (None, bundle.family.name) and chip in (None, bundle.hardware.name)
    ]
    if not wanted:
        held = ", ".join(f"{bundle.family.name} for {bundle.hardware.name}" for bundle in logged)
        raise UsageError(f"the run holds {held}; leave out `op=` and `hardware=`")
    installed = [_install(bundle, home) for bundle in wanted]
    is_whole_deployment = len(logged) > 1 and not op
    return installed if is_whole_deployment else installed[0]


def _install(bundle: Bundle, home: Home) -> Restored:
    path = BundleDirectory(home.models).install(bundle)
    return Restored(op=bundle.family.name, hardware=bundle.hardware.name, model=str(path))
