import csv
import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest

from opperf_ml import BundleError, Predictor
from opperf_ml.model.bundle import Bundle
from opperf_ml.model.directory import BundleDirectory
from opperf_ml.ops import FAMILIES

FIXTURES = Path(__file__).parent / "fixtures" / "home-v1"


@pytest.fixture
def saved(training, home):
    return BundleDirectory(home / "models").install(training.bundle)


def rewrite(path, change):
    arrays = dict(np.load(path))
    manifest = json.loads(arrays["manifest"].tobytes())
    change(manifest, arrays)
    np.savez(path, **{**arrays, "manifest": np.frombuffer(json.dumps(manifest).encode(), np.uint8)})


def test_format_1_bundles_give_the_answers_that_they_gave():
    """This fails if a family's terms or features change: that takes a new format, with the old one kept."""
    with open(FIXTURES / "answers.csv") as file:
        rows = list(csv.DictReader(file))
    assert {row["op"] for row in rows} == set(FAMILIES)
    predictors = {name: Predictor(name, home=FIXTURES) for name in {row["hardware"] for row in rows}}
    for row in rows:
        answer = predictors[row["hardware"]].estimate(row["op"], json.loads(row["shape"]))
        expected = [float(row[name]) for name in ("predicted_us", "low_us", "high_us")]
        assert [answer.predicted_us, answer.low_us, answer.high_us] == pytest.approx(expected, rel=1e-3), row
        assert answer.source == row["source"]


def test_a_bundle_keeps_its_provenance_range_and_error(saved, training):
    model = Bundle.load(saved).regimes["bf16"]
    assert model.card == training.bundle.regimes["bf16"].card
    assert (model.card["rows"], model.card["error"]["basis"]) == (150, "held-out")
    assert model.measured_range[1, 0] == training.rows.codes[:, 0].max()


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[: len(data) // 2], lambda data: b"", lambda data: data[:9000] + b"x" * 50 + data[9050:]],
)
def test_a_damaged_bundle_is_named(saved, damage):
    saved.write_bytes(damage(saved.read_bytes()))
    with pytest.raises(BundleError, match=r"gemm\.npz is damaged"):
        Predictor("ascend-910b3")


def test_a_bundle_from_a_newer_version_asks_for_an_upgrade(saved):
    rewrite(saved, lambda manifest, _: manifest.update(format_version=99))
    with pytest.raises(BundleError, match=r"format 99.*upgrade"):
        Predictor("ascend-910b3")


@pytest.mark.parametrize(
    ("part", "name", "change"),
    [
        ("trees", "columns", lambda array: array + 1000),
        ("trees", "leaves", lambda array: array * np.nan),
        ("trend", "centres", lambda array: array[:, :2]),
        ("roofline", "serial", lambda array: array.astype(object)),
    ],
)
def test_arrays_that_compiled_code_would_misread_are_refused(saved, part, name, change):
    def spoil(manifest, arrays):
        key = manifest["regimes"]["bf16"]["layers"][0][part][name]["array"]
        arrays[key] = change(arrays[key])

    rewrite(saved, spoil)
    with pytest.raises(BundleError):
        Bundle.load(saved)


def test_a_failed_save_leaves_the_old_model(saved, training, monkeypatch):
    def fill_the_disk(file, **arrays):
        file.write(b"half")
        raise OSError("No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr(np, "savez_compressed", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        training.bundle.save(saved)
    assert saved.read_bytes() == before
    assert not list(saved.parent.glob("*.tmp"))


def test_installing_keeps_other_regimes_and_an_unreadable_file(saved, training, home):
    directory = BundleDirectory(home / "models")
    directory.install(dataclasses.replace(training.bundle, regimes={"fp16": training.bundle.regimes["bf16"]}))
    assert set(Bundle.load(saved).regimes) == {"bf16", "fp16"}
    saved.write_bytes(b"from the future")
    directory.install(training.bundle)
    assert directory.path("ascend-910b3", "gemm", "unreadable").read_bytes() == b"from the future"


def test_the_shipped_models_are_small_and_complete():
    directory = BundleDirectory.shipped()
    assert sum(path.stat().st_size for path in directory.folder.rglob("*")) < 10**7
    assert set(directory.contents()["ascend-910b2"]) == {"gemm", "attention", "moe"}
    assert set(directory.contents()["h100-sxm"]) == set(FAMILIES) - {"grouped_gemm"}
