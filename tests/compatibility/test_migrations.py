"""Each reader's place for migrations, tried with a format that does not exist yet."""

import json
import random
import shutil
import sqlite3
from contextlib import closing

import pytest

from opperf_ml import BundleError, OpperfError, StepModel, StoreError
from opperf_ml.bundle import file as bundle_file
from opperf_ml.data import store
from opperf_ml.step.correction import file as correction_file
from tests.compatibility.pins import FIXTURES
from tests.compatibility.released_program import BATCHES, CONFIG

HOME = FIXTURES / "home-6e7dc00"


@pytest.fixture
def old_store(tmp_path):
    return store.Store(tmp_path / shutil.copy(HOME / "measurements.sqlite", tmp_path))


def step_model():
    return StepModel(CONFIG, "ascend-910b3", tp=2, ep=1, dtype="w8a8", home=HOME)


def test_a_store_is_migrated_once_and_whole(old_store, monkeypatch):
    rows = old_store.measurements("ascend-910b3", "gemm")
    migration = ("ALTER TABLE measurements ADD COLUMN later TEXT",)
    monkeypatch.setattr(store, "MIGRATIONS", (*store.MIGRATIONS, migration))
    for _ in range(2):
        assert old_store.measurements("ascend-910b3", "gemm") == rows
    with closing(sqlite3.connect(old_store.path)) as database:
        assert database.execute("PRAGMA user_version").fetchone() == (len(store.MIGRATIONS) + 1,)
        assert database.execute("SELECT later FROM measurements").fetchone() == (None,)


def test_a_failed_migration_leaves_the_store_as_it_was(old_store, monkeypatch):
    before = old_store.path.read_bytes()
    migration = ("DELETE FROM measurements", "NOT SQL")
    monkeypatch.setattr(store, "MIGRATIONS", (*store.MIGRATIONS, migration))
    with pytest.raises(StoreError):
        old_store.contents()
    assert old_store.path.read_bytes() == before


def test_a_bundle_goes_through_each_migration_that_it_lacks(tmp_path, monkeypatch):
    def rename(manifest):
        manifest["hardware"]["name"] += "-later"
        return manifest

    monkeypatch.setattr(bundle_file, "MIGRATIONS", (*bundle_file.MIGRATIONS, rename))
    bundle = bundle_file.read_bundle(HOME / "models" / "rack-7" / "gemm.npz")
    bundle_file.write_bundle(bundle, tmp_path / "gemm.npz")
    assert bundle_file.read_bundle(tmp_path / "gemm.npz").hardware.name == "rack-7-later"


def test_a_correction_goes_through_each_migration_that_it_lacks(tmp_path, monkeypatch):
    def add_an_observation(old):
        return {**old, "observations": old["observations"] + 1}

    step = step_model()
    path = tmp_path / "correction.json"
    migrations = (*correction_file.MIGRATIONS, add_an_observation)
    with monkeypatch.context() as later:
        later.setattr(correction_file, "MIGRATIONS", migrations)
        step.load_correction(HOME / "correction.json")
        expected = step.predict(BATCHES[0])
        step.save_correction(path)
        step.load_correction(path)
        assert step.observations == 61
        assert step.predict(BATCHES[0]) == expected
    assert json.loads(path.read_bytes())["version"] == len(migrations) + 1
    with pytest.raises(BundleError, match="upgrade"):
        step.load_correction(path)


def test_a_correction_that_cannot_be_saved_says_where(tmp_path):
    step = step_model()
    (tmp_path / "file").touch()
    for path in (
        tmp_path,
        tmp_path / "file" / "below.json",
        tmp_path / ("x" * 300),
        "",
        "/",
        "a\0b",
        None,
        7,
    ):
        with pytest.raises(OpperfError, match=r"cannot save|must be a path"):
            step.save_correction(path)
    assert [entry.name for entry in tmp_path.iterdir()] == ["file"]


def test_a_damaged_store_never_gives_a_traceback(run, home, monkeypatch):
    monkeypatch.setattr("opperf_ml.workflows._status._models", lambda *_: ())
    home.mkdir()
    sound = (HOME / "measurements.sqlite").read_bytes()
    rng = random.Random(0)
    refused = 0
    for _ in range(150):
        damaged = bytearray(sound)
        for _ in range(rng.choice((1, 5, 50))):
            damaged[rng.randrange(len(sound))] = rng.randrange(256)
        (home / "measurements.sqlite").write_bytes(damaged)
        for words in (
            ("status",),
            ("export", "--op", "gemm", "--hardware", "910b3"),
            ("export", "--op", "attention"),
        ):
            outcome = run(*words)
            assert (outcome.status, len(outcome.err.splitlines())) in ((0, 0), (2, 1))
            if outcome.status == 2:
                refused += 1
    assert refused > 50
