"""The command, run as a user would run it."""

import csv
import os
import socket
import sys

import pytest

from opperf_ml import Predictor
from opperf_ml.bundle.directory import BundleDirectory
from opperf_ml.core.home import Home
from opperf_ml.tracking import server
from tests.made_up import gemm_rows, write_table

TARGET = ("--op", "gemm", "--hardware", "ascend-910b3")
TRAIN_QUICKLY = ("train", *TARGET, "--trials", 1, "--json")
SHAPE = (128, 4096, 7168)


@pytest.fixture
def table(tmp_path):
    """A function that writes made-up GEMM rows to a new file, and returns its path."""

    def table(count, seed=0, slowdown=1.0, **columns):
        number = len(list(tmp_path.glob("table-*")))
        rows = gemm_rows(count, seed, slowdown)
        return write_table(tmp_path / f"table-{number}.csv", rows, **columns)

    return table


@pytest.fixture
def installed(home, training):
    return BundleDirectory(home / "models").install(training.bundle)


def test_a_training_is_an_mlflow_run_with_trials_plots_and_the_bundle(run, table, tmp_path):
    home = tmp_path / "a home, 100%?#"
    common = (*TARGET, "--home", home, "--json")
    tables = ("--data", table(40), "--holdout", table(30, seed=1))
    trained = run("train", *common, *tables, "--trials", 2).json
    from mlflow import MlflowClient  # Only now has the command turned its telemetry off.

    client = MlflowClient(server.home_uri(Home(home)))
    run_id = trained["mlflow_run"]
    logged = client.get_run(run_id)
    assert (home / "mlflow" / "mlflow.db").exists()
    assert logged.info.status == "FINISHED"
    assert logged.data.params["holdout_digest"] == trained["error"]["digest"]

    figures = ("mape", "median", "p90", "worst", "coverage", "roofline_mape", "interpolation_mape")
    for name in figures:
        assert logged.data.metrics[f"{name}_pct"] == trained["error"][f"{name}_pct"]
    assert "bf16/mape_pct" in logged.data.metrics

    is_trial = f"tags.mlflow.parentRunId = '{run_id}'"
    assert len(client.search_runs([logged.info.experiment_id], is_trial)) == 2
    assert {artifact.path for artifact in client.list_artifacts(run_id)} >= {
        "gemm.npz",
        "predicted_vs_measured.png",
        "sweeps.png",
        "error_map.png",
        "shapes.json",
    }

    evaluated = run("evaluate", *common, "--data", table(30, seed=2)).json
    metrics = client.get_run(evaluated["mlflow_run"]).data.metrics
    assert metrics["mape_pct"] == evaluated["error"]["mape_pct"]


def test_an_unreachable_server_does_not_cost_the_model(run, table, monkeypatch):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        _, port = not_listening.getsockname()
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{port}")
        outcome = run(*TRAIN_QUICKLY, "--data", table(20))
    assert outcome.json["mlflow_run"] is None
    assert "not in MLflow" in outcome.err
    assert Predictor().estimate("gemm", SHAPE).source in ("model", "extrapolated")


def test_training_measures_the_cpu_and_its_suggestions_work(run, untracked):
    command = "train --op gemm --device cpu --budget 20 --max-latency-ms 0.3 --trials 1"
    outcome = run(*command.split())
    assert outcome.status == 0, outcome.err
    for text in ("held-out error", "roofline alone", "interpolation alone"):
        assert text in outcome.out

    _, suggestions = outcome.out.split("Next:\n")
    for suggestion in suggestions.splitlines()[:2]:
        _program, *words = suggestion.split()
        assert run(*words).status == 0

    stored = run("status", "--json").json["measurements"][0]
    evaluated = run("evaluate", "--op", "gemm", "--hardware", "cpu", "--json").json
    assert stored["train"] == 20
    assert evaluated["error"]["rows"] == stored["holdout"] > 0


def test_training_from_the_store_ignores_row_order(run, table, untracked, tmp_path):
    path = table(30)
    header, *lines = path.read_text().splitlines()
    (tmp_path / "reversed.csv").write_text("\n".join([header, *reversed(lines)]))
    assert run("import", path, "--hardware", "910b3").status == 0

    from_store = run(*TRAIN_QUICKLY).json
    from_file = run(*TRAIN_QUICKLY, "--data", tmp_path / "reversed.csv").json
    assert from_store["error"] == from_file["error"]
    assert from_store["error"]["basis"] == "cross-validated"


def test_a_chip_with_no_profile_trains_and_then_predicts(run, table, untracked):
    target = ("--op", "gemm", "--hardware", "Ascend-910X9")
    assert "no profile" in run("train", *target, "--data", table(20), "--trials", 1).err
    untrained = Predictor("ASCEND-910x9").estimate("attention", (1, 1, 99, 8, 8, 128))
    assert untrained.source == "analytical"
    assert Predictor().hardware == "ascend-910x9"


def test_timing_methods_are_not_mixed_silently(run, table, untracked):
    tables = [table(20, method="graph"), table(15, seed=1, method="eager")]
    words = (*TRAIN_QUICKLY, "--data", *tables)
    assert "20 timed by graph\n  15 timed by eager" in run(*words).err
    assert run(*words, "--only", "eager").json["training_rows"] == 15
    assert run(*words, "--mix").json["training_rows"] == 35


def test_held_out_shapes_that_were_trained_on_are_refused(run, table):
    outcome = run("train", *TARGET, "--data", table(20), "--holdout", table(20))
    assert "nothing is held out" in outcome.err


@pytest.mark.parametrize("holdout", [True, False])
def test_a_worse_model_is_kept_aside_unless_forced_and_can_be_undone(
    run, table, installed, untracked, holdout
):
    good_us = Predictor().predict("gemm", SHAPE)
    words = [*TRAIN_QUICKLY, "--data", table(14, seed=7)]
    if holdout:
        words += ["--holdout", table(60, seed=8)]
    assert list(run(*words).json["kept_aside"]["regimes"]) == ["bf16"]
    assert Predictor().predict("gemm", SHAPE) == good_us

    assert run(*words, "--force").json["kept_aside"] is None
    forced_us = Predictor().predict("gemm", SHAPE)
    assert forced_us != good_us

    for expected_us in (good_us, forced_us):
        assert run("restore", "--op", "gemm").status == 0
        assert Predictor().predict("gemm", SHAPE) == expected_us


def test_drift_fails_evaluation_and_adapting_cures_it(run, table, installed, untracked):
    evaluate = ("evaluate", *TARGET, "--max-error", 10, "--data")
    drifted = table(60, seed=8, slowdown=1.5)
    assert run(*evaluate, table(60, seed=8)).status == 0
    assert run(*evaluate, drifted).status == 1

    adapted = run(*TRAIN_QUICKLY, "--data", table(20, seed=9, slowdown=1.5), "--from", "910b3")
    assert adapted.json["kept_aside"] is None
    assert run(*evaluate, drifted).status == 0


def test_predict_one_shape_and_a_table(run, tmp_path):
    predict = ("predict", "--op", "gemm")
    answer = run(*predict, "m=128", "N=4096", "k=7168", "--quantile", 0.9, "--json").json
    assert answer["low_us"] < answer["predicted_us"] < answer["quantile_us"] < answer["high_us"]

    shapes = tmp_path / "in.csv"
    answers = tmp_path / "out.csv"
    shapes.write_text("layer;M;n;k\nup;7;512;512\n\ndown;128;4096;7168\n")
    assert run(*predict, "--shapes", shapes, "--out", answers).status == 0
    up, down = csv.DictReader(answers.read_text().splitlines())
    assert [up["layer"], down["layer"]] == ["up", "down"]
    assert float(down["predicted_us"]) == pytest.approx(answer["predicted_us"], rel=1e-5)


def test_explain_adds_up_to_the_prediction(run):
    explanation = run("explain", "--op", "gemm", "m=4096", "n=4096", "k=4096", "--json").json
    total_us = explanation["roofline_us"]
    for change_pct in explanation["corrections_pct"].values():
        total_us *= 1 + change_pct / 100
    assert total_us == pytest.approx(explanation["predicted_us"], rel=1e-3)
    assert explanation["tiling"]["PpMatmul"]["k0"] == 256
    assert explanation["limited_by"] in ("cube", "ideal_cube", "square_waves", "l1_load")

    command = "explain --op attention batch=1 q_len=1 kv_len=9 heads=8 kv_heads=1 head_dim=128"
    assert "<- limits" in run(*command.split()).out


def test_status_reports_a_damaged_model(run, installed):
    installed.write_bytes(b"")
    assert "damaged" in run("status").out
    assert "1.6?" in run("status", "--profiles").out


def test_the_ui_is_served_on_loopback_without_telemetry(run, monkeypatch):
    started = {}

    def execv(program, words):
        started.update(words=words, environment=dict(os.environ))

    monkeypatch.setattr("os.environ", dict(os.environ, MLFLOW_DISABLE_TELEMETRY="false"))
    monkeypatch.setattr("os.execv", execv)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        _, port = taken.getsockname()
        assert "choose another with --port" in run("ui", "--port", port).err
    assert run("ui", "--port", port).status == 0
    assert started["words"][0] == sys.executable
    assert f"--host 127.0.0.1 --port {port}" in " ".join(started["words"])
    assert started["environment"]["MLFLOW_DISABLE_TELEMETRY"] == "true"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("predict --op gemm m=0 n=1 k=1", "m is '0'"),
        ("predict --op gemm 128 4096 7168", "field=value"),
        ("predict --op gemm m=1 n=1 k=1 --hardware 910b9", "did you mean"),
        ("predict --op gemm m=1 n=1 k=1 --hardware 910b4 --strict", "transferred"),
        ("predict --op gemm --shapes nowhere.csv", "nowhere.csv"),
        ("train --op gemm --data rows.csv", "needs --hardware"),
        ("train --op gemm --hardware 910b2 --data rows.csv --budget 9", "--budget"),
        ("train --op gemm --from mi300x", "no gemm model"),
        ("train --op conv", "must be one of"),
        ("train --op gemm --seed -1", "whole number"),
        ("evaluate --op gemm", "pass --data"),
        ("export --tp 2", "go with --model"),
        ("restore --op gemm", "no previous"),
        ("dance", "invalid choice"),
    ],
)
def test_a_mistake_gets_one_line_and_status_2(run, command, message):
    outcome = run(*command.split())
    assert outcome.status == 2
    assert outcome.out == ""
    (line,) = outcome.err.splitlines()
    assert message in line
