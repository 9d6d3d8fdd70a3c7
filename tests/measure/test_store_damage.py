"""Checksums on stored rows: getting them, noticing damage by them, and repairing a store."""

import dataclasses
import shutil
import sqlite3
from collections import Counter
from contextlib import closing

import damaged_stores
import pytest

from opperf_ml import StoreError
from opperf_ml.data import checksums
from opperf_ml.data import repair as repairing
from opperf_ml.data import store as store_module
from opperf_ml.data.store import DamagedStoreError, Store
from opperf_ml.workflows import repair
from tests.compatibility.pins import FIXTURES
from tests.measure.test_store import FAILURE, ROW, SOFTWARE, sized

RELEASED = [FIXTURES / f"home-{commit}/measurements.sqlite" for commit in ("6e7dc00", "aeba5ca")]
ROWS = [sized(size) for size in (2560, 4096, 8192)]


@pytest.fixture
def store(home):
    store = Store(home / "measurements.sqlite")
    store.add("chip", ROWS, [FAILURE])
    store.add_probes("chip", ROW.op, ROW.method, SOFTWARE, {"all_reduce": 1.5})
    return store


@pytest.fixture
def old_store(home):
    """A released store, of format 1, that nothing has opened yet."""
    home.mkdir()
    return Store(shutil.copyfile(RELEASED[0], home / "measurements.sqlite"))


def overwrite(store, old, new, count=-1):
    """Change bytes behind SQLite's back, and return the damaged file's contents."""
    contents = store.path.read_bytes()
    assert old in contents
    store.path.write_bytes(contents.replace(old, new, count))
    return store.path.read_bytes()


def execute(store, statement):
    with closing(sqlite3.connect(store.path, isolation_level=None)) as database:
        return database.execute(statement).fetchall()


@pytest.mark.parametrize("released", RELEASED)
def test_a_released_store_gets_checksums_and_keeps_every_cell(released, tmp_path):
    store = Store(shutil.copyfile(released, tmp_path / "store.sqlite"))
    written = damaged_stores.stored_rows(store.path)
    read = [row for group in store.contents() for row in store.measurements(*group)]
    assert len(read) == len(written["measurements"]) == store.check() > 100
    assert damaged_stores.stored_rows(store.path) == written
    assert execute(store, "PRAGMA user_version") == [(2,)]


def test_an_old_store_that_cannot_be_written_is_read_and_left_alone(old_store, monkeypatch):
    writable = Store(shutil.copyfile(old_store.path, old_store.path.with_name("copy")))
    expected = writable.measurements("ascend-910b3", "gemm")
    connect = sqlite3.connect

    def connect_read_only(path, **options):
        """As SQLite opens a file that it may not write. Permissions do not bind root."""
        return connect(f"{path.as_uri()}?mode=ro" if path else path, uri=True, **options)

    monkeypatch.setattr(sqlite3, "connect", connect_read_only)
    assert old_store.measurements("ascend-910b3", "gemm") == expected != []
    assert old_store.path.read_bytes() == RELEASED[0].read_bytes()
    with pytest.raises(StoreError, match="readonly") as refusal:
        old_store.add("chip", ROWS)
    assert "repair" not in str(refusal.value)


def test_every_kind_of_write_keeps_the_store_sound(store):
    whole_numbers = dataclasses.replace(sized(1024), latency_us=12, spread=-0.0, device="卡")
    store.add_failure("chip", dataclasses.replace(FAILURE, kind="crash"))
    assert [failure.kind for failure in store.failures("chip", ROW.op)] == ["crash"]
    store.add("chip", [whole_numbers, ROWS[0]])
    revised = dataclasses.replace(ROWS[1], latency_us=7.0, flag="unsteady")
    store.revise("chip", revised)
    assert store.measurements("chip", ROW.op) == [ROWS[0], revised, ROWS[2], whole_numbers]
    assert [(tally.kind, tally.rows) for tally in store.tallies()] == [("train", 3), ("flagged", 1)]
    assert store.check() == 4


def test_rows_may_be_deleted_by_hand_but_not_changed(store):
    execute(store, "DELETE FROM measurements WHERE id = 1")
    assert store.measurements("chip", ROW.op) == ROWS[1:]
    execute(store, "UPDATE measurements SET latency_us = 1")
    with pytest.raises(DamagedStoreError, match="checksum"):
        store.measurements("chip", ROW.op)


def test_a_changed_shape_is_refused_and_repair_keeps_the_rest(store, run):
    store.path.chmod(0o664)
    damaged = overwrite(store, b":2560,", b":2561,")
    for words in (["status"], ["export", "--op", ROW.op, "--hardware", "chip"]):
        outcome = run(*words)
        assert outcome.status == 2
        assert "`opperf-ml repair`" in outcome.err
    assert store.path.read_bytes() == damaged

    aside = store.path.with_name("measurements.damaged-1.sqlite")
    assert run("repair").out.startswith("Kept 2 measurements, and lost 1.")
    assert aside.read_bytes() == damaged
    assert store.path.stat().st_mode & 0o777 == 0o664
    assert store.measurements("chip", ROW.op) == ROWS[1:]
    assert store.failures("chip", ROW.op) == [FAILURE]
    assert store.probes("chip", ROW.op, ROW.method, SOFTWARE) == {"all_reduce": 1.5}

    overwrite(store, b":4096,", b":4097,")
    assert run("repair", "--json").json["damaged_file"].endswith("damaged-2.sqlite")
    assert aside.read_bytes() == damaged
    assert len(list(store.path.parent.iterdir())) == 3


def test_a_row_that_damage_hides_from_its_op_is_missed(store):
    overwrite(store, b'chipcollective{"bytes":8192', b'chiqcollective{"bytes":8192')
    for read in (store.contents, lambda: store.measurements("chip", ROW.op)):
        with pytest.raises(DamagedStoreError, match="totals"):
            read()


def test_revising_does_not_vouch_for_a_damaged_cell(store):
    overwrite(store, b"train", b"trail")
    with pytest.raises(DamagedStoreError):
        store.revise("chip", ROWS[0])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b"SQLite format 3", bytes(15)),
        (b"CREATE TABLE measurements", b"CREATE TABLE\0measurements"),
        (b"excluded.row_count", b"excluded.row_couns"),
    ],
    ids=["header", "schema", "trigger"],
)
def test_damage_outside_the_rows_loses_none(old, new, store):
    overwrite(store, old, new)
    assert repair().damaged_file
    store.add("chip", [ROW])
    assert store.measurements("chip", ROW.op) == [*ROWS, ROW]


@pytest.mark.parametrize("version", [0, 1, 1 << 20])
def test_a_damaged_version_is_not_taken_for_an_empty_old_or_new_store(version, store):
    execute(store, f"PRAGMA user_version = {version}")
    with pytest.raises(DamagedStoreError):
        store.contents()
    result = repair()
    assert (result.kept, result.lost, result.had_checksums) == (3, 0, True)


@pytest.mark.parametrize(
    ("old", "new", "lost"),
    [(b'"k":4096', b'"k":4097', 1), (b"{}2026-", b"{[2026-", 1), (b"SQLite", b"sqlite", 0)],
    ids=["shape", "details", "header"],
)
def test_damage_that_shows_in_an_old_store_gets_no_checksum(old, new, lost, old_store):
    written = damaged_stores.stored_rows(old_store.path)["measurements"]
    damaged = overwrite(old_store, old, new, count=1)
    with pytest.raises(DamagedStoreError):
        old_store.contents()
    assert old_store.path.read_bytes() == damaged
    result = repair()
    assert (result.kept, result.had_checksums) == (len(written) - lost, False)
    assert damaged_stores.stored_rows(old_store.path)["measurements"] <= written


def test_repair_leaves_alone_a_store_that_is_missing_sound_or_newer(home, run):
    store = Store(home / "measurements.sqlite")
    assert run("repair").out == f"There is no store at {store.path}, so nothing was checked.\n"
    assert not home.exists()
    store.add("chip", ROWS)
    sound = store.path.read_bytes()
    assert repair().kept == 3
    assert run("repair").out == "The store is sound, and has 3 measurements.\n"
    assert store.path.read_bytes() == sound
    execute(store, f"PRAGMA user_version = {len(store_module.MIGRATIONS) + 2}")
    with pytest.raises(StoreError, match="newer"):
        repair()
    assert list(home.iterdir()) == [store.path]


def test_a_row_that_is_added_during_a_repair_is_not_lost(store, monkeypatch):
    overwrite(store, b":2560,", b":2561,")
    with monkeypatch.context() as meanwhile:
        meanwhile.setattr(repairing, "_count_lost", lambda *_: store.add("other", ROWS))
        with pytest.raises(StoreError, match="written during its repair"):
            repair()
    assert repair().kept == 5


def test_no_randomly_damaged_store_gives_a_changed_value(tmp_path):
    total = sum(damaged_stores.trials(tmp_path, stores=21, seed=1).values(), Counter())
    assert total["changed"] == total["false rows"] == total["miscounted"] == 0
    assert total["refused"] > 10
    assert total["kept"] > 0.7 * total["written"]


def test_without_the_checks_the_same_damage_does_change_values(tmp_path, monkeypatch):
    monkeypatch.setattr(checksums, "checksum", lambda *_: 0)
    monkeypatch.setattr(damaged_stores, "DAMAGES", [damaged_stores.change_a_digit])
    assert damaged_stores.trials(tmp_path, stores=8, seed=1)["change a digit"]["changed"]
