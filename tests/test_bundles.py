"""Saving and reading bundles, and what becomes of damaged and newer ones."""

import csv
import dataclasses
import errno
import json
from pathlib import Path

import numpy as np
import pytest

from opperf_ml import BundleError, Predictor
from opperf_ml.bundle.directory import BundleDirectory
from opperf_ml.bundle.file import read_bundle, write_bundle
from opperf_ml.hardware import Hardware
from tests.made_up import gemm_rows, write_table

GEMM_SHAPE = {"m": 128, "n": 4096, "k": 7168}
FIXTURES = Path(__file__).parent / "fixtures" / "home-v1"


@pytest.fixture
def saved(training, home):
    return BundleDirectory(home / "models").install(training.bundle)


def rewrite(path, change):
    """Let `change(manifest, arrays)` alter a saved bundle."""
    arrays = dict(np.load(path))
    manifest = json.loads(arrays["manifest"].tobytes())
    change(manifest, arrays)
    arrays["manifest"] = np.frombuffer(json.dumps(manifest).encode(), np.uint8)
    np.savez(path, **arrays)


def test_format_1_bundles_give_the_predictions_that_they_gave():
    with open(FIXTURES / "answers.csv") as file:
        rows = list(csv.DictReader(file))
    assert len({row["op"] for row in rows}) == 9
    predictors = {
        name: Predictor(name, home=FIXTURES) for name in {row["hardware"] for row in rows}
    }
    for row in rows:
        answer = predictors[row["hardware"]].estimate(row["op"], json.loads(row["shape"]))
        # The rest may now be answered by a shipped model, or a better donor.
        if row["source"] == "model":
            assert answer.predicted_us == pytest.approx(float(row["predicted_us"]), rel=1e-3), row


def test_a_bundle_keeps_its_provenance_range_and_error(saved, training):
    model = read_bundle(saved).regimes["bf16"]
    assert model.card == training.bundle.regimes["bf16"].card
    assert model.card["rows"] == 150
    assert model.card["error"]["basis"] == "held-out"
    assert model.measured_range[1, 0] == training.rows.codes[:, 0].max()


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[: len(data) // 2],
        lambda data: b"",
        lambda data: data[:9000] + b"x" * 50 + data[9050:],
    ],
)
def test_a_damaged_bundle_is_named_and_takes_nothing_else_down(saved, damage, home, caplog, run):
    saved.write_bytes(damage(saved.read_bytes()))
    predictor = Predictor("ascend-910b3")
    assert "gemm.npz is damaged" in caplog.text
    for call in (
        predictor.predict,
        predictor.estimate,
        predictor.predict_many,
        lambda op, _: predictor.bind(op),
    ):
        with pytest.raises(BundleError, match=r"gemm\.npz is damaged"):
            call("gemm", GEMM_SHAPE)
    for chip, op, shape in (
        ("910b3", "attention", (1, 1, 999, 8, 8, 128)),
        ("910b2", "gemm", GEMM_SHAPE),
        ("910-9372", "gemm", GEMM_SHAPE),
    ):
        undamaged = Predictor(chip, home=home / "empty")
        assert Predictor(chip).estimate(op, shape) == undamaged.estimate(op, shape)
    predictor.reload()
    assert run("predict", "--op", "mla", "deepseek-mtp").status == 0


def test_a_chip_with_no_profile_outlives_one_damaged_bundle(home, training):
    path = BundleDirectory(home / "models").install(
        dataclasses.replace(training.bundle, hardware=Hardware("rack"))
    )
    path.with_name("attention.npz").write_bytes(b"")
    assert Predictor("rack").estimate("gemm", GEMM_SHAPE).source == "model"


def first_layer(manifest):
    return manifest["regimes"]["bf16"]["layers"][0]


@pytest.mark.parametrize(
    "change",
    [
        lambda manifest, _: manifest.update(format_version=99),
        lambda manifest, _: manifest["added_fields"].append("sparsity"),
        lambda manifest, _: manifest["regimes"].update(fp4=manifest["regimes"]["bf16"]),
        lambda manifest, _: manifest["hardware"].update(fp4_tflops=1),
        lambda manifest, _: first_layer(manifest)["formulas"]["terms"].append("new_us"),
        lambda manifest, _: first_layer(manifest)["formulas"]["features"].append("new"),
    ],
)
def test_a_bundle_from_a_newer_release_asks_for_an_upgrade_and_is_left_as_it_is(
    saved, change, training, run, tmp_path
):
    saved.with_name("gemm.previous.npz").write_bytes(saved.read_bytes())
    rewrite(saved, change)
    before = {path: path.read_bytes() for path in saved.parent.glob("*.npz")}
    with pytest.raises(BundleError, match=r"newer.*upgrade"):
        Predictor("ascend-910b3").predict("gemm", GEMM_SHAPE)
    with pytest.raises(BundleError, match="left as it is"):
        BundleDirectory(saved.parents[1]).install(training.bundle)
    table = write_table(tmp_path / "rows.csv", gemm_rows(20))
    for words in (("train", "--data", table, "--force"), ("restore",)):
        outcome = run(*words, "--op", "gemm", "--hardware", "910b3")
        assert outcome.status == 2
        assert "upgrade" in outcome.err
    assert {path: path.read_bytes() for path in saved.parent.glob("*.npz")} == before


@pytest.mark.parametrize(
    ("part", "name", "change"),
    [
        ("trees", "columns", lambda array: array + 1000),
        ("trees", "leaves", lambda array: array * np.nan),
        ("trend", "centres", lambda array: array[:, :2]),
        ("trend", "origin", lambda array: array[1:]),
        ("roofline", "gated", lambda array: array[1:]),
        ("roofline", "serial", lambda array: array.astype(object)),
    ],
)
def test_arrays_that_compiled_code_would_misread_are_refused(saved, part, name, change):
    def spoil(manifest, arrays):
        key = first_layer(manifest)[part][name]["array"]
        arrays[key] = change(arrays[key])

    rewrite(saved, spoil)
    with pytest.raises(BundleError):
        read_bundle(saved)


def test_a_failed_save_leaves_the_old_model(saved, training, monkeypatch):
    def fill_the_disk(file, **arrays):
        file.write(b"half")
        raise OSError("No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr(np, "savez_compressed", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        write_bundle(training.bundle, saved)
    assert saved.read_bytes() == before
    assert not list(saved.parent.glob("*.tmp"))


def test_installing_keeps_other_regimes_and_an_unreadable_file(saved, training, home):
    directory = BundleDirectory(home / "models")
    directory.install(
        dataclasses.replace(training.bundle, regimes={"fp16": training.bundle.regimes["bf16"]})
    )
    assert set(read_bundle(saved).regimes) == {"bf16", "fp16"}
    saved.write_bytes(b"half a file")
    directory.install(training.bundle)
    assert directory.path("ascend-910b3", "gemm", "unreadable").read_bytes() == b"half a file"


def test_the_shipped_models_are_small_and_complete():
    directory = BundleDirectory.shipped()
    assert sum(path.stat().st_size for path in directory.folder.rglob("*")) < 14 * 10**6
    ops = {chip: set(names) for chip, names in directory.contents().items()}
    assert ops["ascend-910b2"] >= {"gemm", "attention", "moe", "mla", "linear_attention"}
    assert ops["ascend-910-9392"] == {"collective", "gemm", "grouped_gemm", "elementwise"}
    assert ops["h100-sxm"] == {
        "attention",
        "collective",
        "elementwise",
        "gemm",
        "indexer",
        "linear_attention",
        "mla",
        "moe",
        "sparse_attention",
    }


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_saving_and_restoring_need_no_flock(training, home, monkeypatch, code):
    def unsupported(*_):
        raise OSError(code, "no locks here")

    monkeypatch.setattr("fcntl.flock", unsupported)
    directory = BundleDirectory(home / "models")
    for _ in range(2):
        directory.install(training.bundle)
    assert set(read_bundle(directory.restore("ascend-910b3", "gemm")).regimes) == {"bf16"}
