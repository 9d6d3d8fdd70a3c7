"""Listing what a home holds."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, TypedDict, overload

from opperf_ml.bundle.bundle import Bundle
from opperf_ml.bundle.directory import BundleDirectory
from opperf_ml.core.errors import BundleError
from opperf_ml.core.files import PathOrName
from opperf_ml.core.home import Home
from opperf_ml.data.rows import timing
from opperf_ml.data.store import Store
from opperf_ml.hardware import known_profiles
from opperf_ml.query.catalogue import Catalogue

_KINDS_OF_ROW = ("train", "holdout", "flagged", "failed")


class StoredRows(TypedDict):
    """How many rows the store has of one op on one chip, timed in one way.

    Attributes:
        hardware: The chip's name.
        op: The op's name.
        train: Measurements to train on.
        holdout: Measurements that are kept for scoring.
        flagged: Measurements that looked wrong, and are not used.
        failed: Shapes that the device could not run.
        timing: The timing method, and the software's versions.
    """

    hardware: str
    op: str
    train: int
    holdout: int
    flagged: int
    failed: int
    timing: str


class StoredModel(TypedDict, total=False):
    """One regime of a saved model: the shapes of an op that run one kernel, such as bf16 GEMMs.

    A file that cannot be read has only the first four keys.

    Attributes:
        hardware: The chip's name.
        op: The op's name.
        regime: The regime's name, or "unreadable".
        place: "home" or "shipped".
        rows: How many measurements it was trained on.
        mape_pct: Its mean absolute error, in percent, if it was scored.
        basis: How it was scored, such as "held-out" or "cross-validated".
        trained_at: When it was trained.
    """

    hardware: str
    op: str
    regime: str
    place: str
    rows: int | None
    mape_pct: float | None
    basis: str | None
    trained_at: str | None


@dataclass(frozen=True)
class Status:
    """The result of `status`.

    Attributes:
        home: The home's path.
        measurements: The stored rows, counted by chip, op and timing.
        models: Every regime of the home's models, and then of the shipped ones.
        problems: For each model file that cannot be read, why not.
    """

    home: str
    measurements: list[StoredRows]
    models: list[StoredModel]
    problems: list[str]


@overload
def status(*, profiles: Literal[False] = False, home: PathOrName | None = None) -> Status: ...


@overload
def status(*, profiles: Literal[True], home: PathOrName | None = None) -> list[dict[str, Any]]: ...


def status(
    *, profiles: bool = False, home: PathOrName | None = None
) -> Status | list[dict[str, Any]]:
    """List the measurements and models at hand, or the chips that have a profile.

    Args:
        profiles: List the hardware profiles instead.
        home: The folder of measurements and models. The default is `Predictor`'s.

    Returns:
        A `Status`. With `profiles`, a dict for each chip, with the keys of a profile's file.

    Example:
        >>> from opperf_ml import workflows
        >>> {model["place"] for model in workflows.status().models}
        {'shipped'}
        >>> "ascend-910b2" in [chip["name"] for chip in workflows.status(profiles=True)]
        True
    """
    home_folder = Home.find(home)
    if profiles:
        return [dict(vars(profile)) for profile in known_profiles(home_folder).values()]
    families = Catalogue(home_folder).families()
    measurements = _count_rows(Store(home_folder.store, families.values()))
    problems: list[str] = []
    models = [
        *_models(BundleDirectory(home_folder.models), "home", problems),
        *_models(BundleDirectory.shipped(), "shipped", problems),
    ]
    return Status(
        home=str(home_folder.root), measurements=measurements, models=models, problems=problems
    )


def _count_rows(store: Store) -> list[StoredRows]:
    counts: dict[tuple[str, str, str], Counter[str]] = defaultdict(Counter)
    for tally in store.tallies():
        # A role that we do not know is not trained on.
        kind = tally.kind if tally.kind in _KINDS_OF_ROW else "holdout"
        counts[tally.hardware, tally.op, timing(tally)][kind] += tally.rows
    return [
        StoredRows(
            hardware=hardware,
            op=op,
            train=rows["train"],
            holdout=rows["holdout"],
            flagged=rows["flagged"],
            failed=rows["failed"],
            timing=timed_by,
        )
        for (hardware, op, timed_by), rows in counts.items()
    ]


def _models(directory: BundleDirectory, place: str, problems: list[str]) -> Iterator[StoredModel]:
    """List a directory's regimes, and add to `problems` why any of its files cannot be read."""
    for hardware, ops in directory.contents().items():
        for op in ops:
            try:
                bundle = directory.load(hardware, op)
            except BundleError as error:
                problems.append(str(error))
                yield StoredModel(hardware=hardware, op=op, regime="unreadable", place=place)
                continue
            if bundle:
                yield from _regimes(bundle, hardware, place)


def _regimes(bundle: Bundle, hardware: str, place: str) -> Iterator[StoredModel]:
    for regime, model in bundle.regimes.items():
        error = model.card.get("error", {})
        yield StoredModel(
            hardware=hardware,
            op=bundle.family.name,
            regime=regime,
            place=place,
            rows=model.card.get("rows"),
            mape_pct=round(error["mape_pct"], 1) if error else None,
            basis=error.get("basis"),
            trained_at=model.card.get("trained_at"),
        )
