"""Checking the measurement store, and keeping the sound rows of a damaged one."""

from dataclasses import dataclass

from opperf_ml.core.files import PathOrName
from opperf_ml.core.home import Home
from opperf_ml.data.repair import salvage
from opperf_ml.data.store import DamagedStoreError, Store


@dataclass(frozen=True)
class Repaired:
    """The result of `repair`.

    Attributes:
        store: The store's path.
        kept: How many measurements it has now.
        lost: How many were lost, or None if the store no longer tells how many it had.
        damaged_file: Where the damaged store is kept, or None if the store was sound.
        had_checksums: Whether every kept row passed its checksum. It is False for a store that was
            damaged before it got checksums, in which a changed time may go unseen.
    """

    store: str
    kept: int
    lost: int | None
    damaged_file: str | None
    had_checksums: bool


def repair(*, home: PathOrName | None = None) -> Repaired:
    """Check every stored row, and replace a damaged store by one of its sound rows.

    The damaged file is kept beside the new one. Stop whatever else uses the home first.

    Args:
        home: The folder of measurements and models. The default is `Predictor`'s.

    Returns:
        How many measurements were kept and lost.

    Raises:
        StoreError: The store is from a newer release, or cannot be opened. It is left as it is.
    """
    path = Home.find(home).store
    try:
        kept = Store(path).check()
    except DamagedStoreError:
        found = salvage(path)
        return Repaired(
            store=str(path),
            kept=found.kept,
            lost=found.lost,
            damaged_file=str(found.damaged_file),
            had_checksums=found.had_checksums,
        )
    return Repaired(store=str(path), kept=kept, lost=0, damaged_file=None, had_checksums=True)
