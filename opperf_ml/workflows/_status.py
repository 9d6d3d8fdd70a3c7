"""What a home holds, and bringing back the model that a training replaced."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from opperf_ml.bundle.directory import BundleDirectory
from opperf_ml.core.errors import BundleError, UsageError
from opperf_ml.core.files import PathOrName
from opperf_ml.core.home import Home
from opperf_ml.data.rows import timing
from opperf_ml.data.store import Store
from opperf_ml.hardware import known_profiles
from opperf_ml.ops import get_family
from opperf_ml.query.catalogue import Catalogue
from opperf_ml.tracking.lookup import run_bundles
from opperf_ml.workflows._arguments import stored_name


@dataclass(frozen=True)
class Status:
    home: str
    measurements: list[dict[str, Any]]
    models: list[dict[str, Any]]
    problems: list[str]


@dataclass(frozen=True)
class Restored:
    op: str
    hardware: str
    model: str


def status(*, profiles: bool = False, home: PathOrName | None = None) -> Any:
    """A `Status`; with `profiles`, each hardware profile's figures instead."""
    folder = Home.find(home)
    if profiles:
        return [{**vars(each)} for each in known_profiles(folder).values()]
    measurements = _measurements(Store(folder.store))
    models = [
        *_models(BundleDirectory(folder.models), "home"),
        *_models(BundleDirectory.shipped(), "shipped"),
    ]
    problems = [model.pop("problem") for model in models if "problem" in model]
    return Status(str(folder.root), measurements, models, problems)


def restore(
    op: str | None = None,
    *,
    hardware: PathOrName | None = None,
    run: str | None = None,
    home: PathOrName | None = None,
) -> Any:
    """Swap the model with the one that it replaced, which the same call undoes. Or install an MLflow run's model.

    Returns a `Restored`; for the run of a whole deployment, and no `op`, a list of them.
    """
    op, folder = op and get_family(op).name, Home.find(home)
    directory, name = (
        BundleDirectory(folder.models),
        stored_name(hardware, folder) if hardware else None,
    )
    if run is None:
        if not op:
            raise UsageError("give `op=`, or `run=` for the model of an MLflow run")
        name = name or stored_name(Catalogue(folder).default_name(), folder)
        return Restored(op, name, str(directory.restore(name, op)))
    logged = run_bundles(folder, run)
    wanted = [
        each
        for each in logged
        if op in (None, each.family.name) and name in (None, each.hardware.name)
    ]
    if not wanted:
        held = ", ".join(f"{each.family.name} for {each.hardware.name}" for each in logged)
        raise UsageError(f"the run holds {held}; leave out `op=` and `hardware=`")
    done = [
        Restored(each.family.name, each.hardware.name, str(directory.install(each)))
        for each in wanted
    ]
    return done if len(logged) > 1 and not op else done[0]


def _measurements(store: Store) -> list[dict[str, Any]]:
    counts: dict[tuple[str, str, str], dict[str, int]] = {}
    for tally in store.tallies():
        none = dict.fromkeys(("train", "holdout", "flagged", "failed"), 0)
        own = counts.setdefault((tally.hardware, tally.op, timing(tally)), none)
        own[tally.kind if tally.kind in own else "holdout"] += tally.rows
    return [
        {"hardware": chip, "op": op, **own, "timing": method}
        for (chip, op, method), own in counts.items()
    ]


def _models(directory: BundleDirectory, place: str) -> Iterator[dict[str, Any]]:
    for hardware, ops in directory.contents().items():
        for op in ops:
            try:
                bundle = directory.load(hardware, op)
            except BundleError as error:
                yield {
                    "hardware": hardware,
                    "op": op,
                    "regime": "unreadable",
                    "place": place,
                    "problem": str(error),
                }
                continue
            for regime, model in bundle.regimes.items() if bundle else ():
                card, scored = model.card, model.card.get("error", {})
                yield {
                    "hardware": hardware,
                    "op": op,
                    "regime": regime,
                    "place": place,
                    "rows": card.get("rows"),
                    "mape_pct": round(scored["mape_pct"], 1) if scored else None,
                    "basis": scored.get("basis"),
                    "trained_at": card.get("trained_at"),
                }
