"""Damage copies of a store at random, and see what reading and `repair` make of them.

    python experiments/damaged_stores.py [--stores 400] [--seed 0]

The store is the made-up one of release aeba5ca's test fixture, brought up to today's format. Each
way of reading must give what was written, or refuse. The exit status is 1 if any does neither, or
if a repaired store has a row that was never written. "Miscounted" is the repairs that reported a
wrong number of lost measurements.
"""

import random
import shutil
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

from command_line import parser_for

from opperf_ml import StoreError
from opperf_ml.core.home import Home
from opperf_ml.data.checksums import COLUMNS
from opperf_ml.data.store import Failure, Store, connect
from opperf_ml.workflows import repair

RELEASED_STORE = Path(__file__).parents[1] / "tests/fixtures/home-aeba5ca/measurements.sqlite"
PAGE = 4096
SECTOR = 512


def flip_a_bit(contents: bytearray, rng: random.Random) -> None:
    contents[rng.randrange(len(contents))] ^= 1 << rng.randrange(8)


def change_a_digit(contents: bytearray, rng: random.Random) -> None:
    """This is the damage that most often leaves a valid row."""
    digits = b"123456789"
    place = rng.choice([place for place, byte in enumerate(contents) if byte in digits])
    contents[place] = rng.choice([digit for digit in digits if digit != contents[place]])


def change_20_bytes(contents: bytearray, rng: random.Random) -> None:
    for _ in range(20):
        contents[rng.randrange(len(contents))] = rng.randrange(256)


def zero_a_sector(contents: bytearray, rng: random.Random) -> None:
    start = rng.randrange(0, len(contents), SECTOR)
    contents[start : start + SECTOR] = bytes(SECTOR)


def zero_a_page(contents: bytearray, rng: random.Random) -> None:
    start = rng.randrange(0, len(contents), PAGE)
    contents[start : start + PAGE] = bytes(PAGE)


def misplace_a_page(contents: bytearray, rng: random.Random) -> None:
    source, target = rng.sample(range(0, len(contents), PAGE), 2)
    contents[target : target + PAGE] = contents[source : source + PAGE]


def cut_short(contents: bytearray, rng: random.Random) -> None:
    del contents[rng.randrange(SECTOR, len(contents)) :]


DAMAGES = (
    flip_a_bit,
    change_a_digit,
    change_20_bytes,
    zero_a_sector,
    zero_a_page,
    misplace_a_page,
    cut_short,
)


def fill(store: Store) -> list[Callable[[], object]]:
    """Give a store rows in every table, and return every way to read it."""
    shutil.copyfile(RELEASED_STORE, store.path)
    reads: list[Callable[[], object]] = [store.contents, store.tallies]
    for hardware, op in store.contents():
        row = store.measurements(hardware, op)[0]
        store.add_failure(hardware, Failure(op, row.shape, "another", "hang", "no answer"))
        store.add_probes(hardware, op, row.method, row.software, {"ratio": 1.5})
        reads.append(partial(store.measurements, hardware, op))
        reads.append(partial(store.failures, hardware, op))
        reads.append(partial(store.probes, hardware, op, row.method, row.software))
    return reads


def stored_rows(path: Path) -> dict[str, set[tuple[object, ...]]]:
    """Each table's rows, read past all of the store's own checks."""
    with closing(connect(path)) as database:
        return {
            table: set(database.execute(f"SELECT {', '.join(columns)} FROM {table}"))
            for table, columns in COLUMNS.items()
        }


def outcome_of_reading(reads: list[Callable[[], object]], expected: list[object]) -> str:
    outcome = "unharmed"
    for read, written in zip(reads, expected, strict=True):
        try:
            if read() != written:
                return "changed"
        except StoreError:
            outcome = "refused"
    return outcome


def trials(folder: Path, stores: int, seed: int) -> dict[str, Counter[str]]:
    """Damage, read and repair this many stores, and count the outcomes by kind of damage."""
    store = Store(Home(folder).store)
    reads = fill(store)
    expected = [read() for read in reads]
    written = stored_rows(store.path)
    sound = store.path.read_bytes()
    rng = random.Random(seed)
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for trial in range(stores):
        damage = DAMAGES[trial % len(DAMAGES)]
        contents = bytearray(sound)
        damage(contents, rng)
        store.path.write_bytes(contents)
        count = counts[damage.__name__.replace("_", " ")]
        count[outcome_of_reading(reads, expected)] += 1

        result = repair(home=folder)
        kept = stored_rows(store.path)
        count["false rows"] += sum(len(kept[table] - written[table]) for table in COLUMNS)
        count["written"] += len(written["measurements"])
        count["kept"] += len(kept["measurements"])
        truly_lost = len(written["measurements"] - kept["measurements"])
        count["miscounted"] += result.lost not in (None, truly_lost)
        if result.damaged_file:
            Path(result.damaged_file).unlink()
    return counts


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--stores", type=int, default=400)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        counts = trials(Path(folder), args.stores, args.seed)
    total = sum(counts.values(), Counter[str]())
    titles = ("unharmed", "refused", "changed", "false rows", "miscounted")
    print(f"{'damage':18}{''.join(f'{title:>12}' for title in titles)}   rows kept")
    for name, count in (*counts.items(), ("all", total)):
        cells = "".join(f"{count[title]:12}" for title in titles)
        print(f"{name:18}{cells}{count['kept'] / count['written']:12.1%}")
    sys.exit(bool(total["changed"] or total["false rows"]))


if __name__ == "__main__":
    main()
