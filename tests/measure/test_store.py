"""The measurement store: its formats, its transactions, and files that it must refuse."""

import dataclasses
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from opperf_ml.core.errors import StoreError
from opperf_ml.data.store import Failure, Measurement, Store

SOFTWARE = {"cann": "8.5.1"}
ROW = Measurement(
    op="collective",
    shape={"kind": "all_reduce", "bytes": 512, "ranks": 2, "nodes": 1},
    latency_us=12.5,
    method="eager-warm",
    spread=0.02,
    repeats=10,
    device="npu:0",
    software=SOFTWARE,
    details={"copies": 1},
)
FAILURE = Failure(
    op="collective",
    shape={**ROW.shape, "bytes": 1024},
    method="eager-warm",
    kind="hang",
    reason="no answer",
    software=SOFTWARE,
)
FORMAT_1_STORE = Path(__file__).parents[1] / "fixtures" / "store-v1.sqlite"


def sized(size):
    return dataclasses.replace(ROW, shape={**ROW.shape, "bytes": size})


@pytest.fixture
def store(tmp_path):
    """A copy of a store as format 1 wrote it."""
    return Store(Path(shutil.copy(FORMAT_1_STORE, tmp_path)))


@pytest.mark.parametrize("version", [1, 2])
def test_each_format_still_reads(version, tmp_path):
    store = Store(Path(shutil.copy(FORMAT_1_STORE.with_stem(f"store-v{version}"), tmp_path)))
    assert store.measurements("chip", "collective") == [ROW]
    assert store.failures("chip", "collective") == [FAILURE]
    assert store.probes("chip", "collective", "eager-warm", SOFTWARE) == {"all_reduce": 1.5}
    assert store.contents() == [("chip", "collective")]


def test_first_values_stand_and_a_row_clears_its_failure(store):
    assert store.add("chip", [dataclasses.replace(ROW, latency_us=99), sized(1024)]) == 1
    store.add_probes(
        "chip", "collective", "eager-warm", SOFTWARE, {"all_reduce": 9, "all_gather": 2}
    )
    assert store.measurements("chip", "collective") == [ROW, sized(1024)]
    assert not store.failures("chip", "collective")
    assert store.probes("chip", "collective", "eager-warm", SOFTWARE) == {
        "all_reduce": 1.5,
        "all_gather": 2,
    }


def test_rows_are_added_all_or_none(store):
    with pytest.raises(StoreError):
        store.add("chip", [sized(2), dataclasses.replace(sized(4), latency_us=float("nan"))])
    assert store.measurements("chip", "collective") == [ROW]


def test_writers_can_race_to_make_a_store(tmp_path):
    store = Store(tmp_path / "new" / "store.sqlite")
    assert store.measurements("chip", "collective") == []
    assert not store.path.parent.exists()
    with ThreadPoolExecutor(4) as threads:
        # Two writers try to add each row.
        added = threads.map(lambda turn: store.add("chip", [sized(turn // 2)]), range(24))
        assert sum(added) == 12


def test_a_newer_or_damaged_store_is_refused_and_left_alone(store):
    with closing(sqlite3.connect(store.path)) as database:
        database.execute("PRAGMA user_version = 3")
    for content, cause in ((store.path.read_bytes(), "newer"), (b"junk" * 500, "not a database")):
        store.path.write_bytes(content)
        with pytest.raises(StoreError, match=cause):
            store.add("chip", [sized(2)])
        assert store.path.read_bytes() == content
