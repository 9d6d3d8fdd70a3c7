import csv
import socket
import sys

import pytest

from opperf_ml import Predictor
from opperf_ml.bundle.directory import BundleDirectory
from opperf_ml.core.home import Home
from opperf_ml.tracking import server
from tests.made_up import gemm_rows, write_table

TARGET = ("--op", "gemm", "--hardware", "ascend-910b3")
SHAPE = (128, 4096, 7168)


@pytest.fixture
def table(tmp_path):
    def table(count, seed=0, columns=None, **options):
        path = tmp_path / f"table-{len(list(tmp_path.glob('table-*')))}.csv"
        return write_table(path, gemm_rows(count, seed, **options), **columns or {})

    return table


@pytest.fixture
def installed(home, training):
    return BundleDirectory(home / "models").install(training.bundle)


def test_a_training_is_an_mlflow_run_with_trials_plots_and_the_bundle(run, table, tmp_path):
    home = tmp_path / "a home, 100%?#"
    result = run(
        "train",
        *TARGET,
        "--data",
        table(40),
        "--holdout",
        table(30, 1),
        "--trials",
        2,
        "--home",
        home,
        "--json",
    ).json
    from mlflow import MlflowClient

    client = MlflowClient(server.home_uri(Home(home)))
    logged = client.get_run(result["mlflow_run"])
    assert (home / "mlflow" / "mlflow.db").exists()
    assert logged.info.status == "FINISHED"
    assert logged.data.params["holdout_digest"] == result["error"]["digest"]
    for name in (
        "mape",
        "median",
        "p90",
        "worst",
        "coverage",
        "roofline_mape",
        "interpolation_mape",
    ):
        assert logged.data.metrics[f"{name}_pct"] == result["error"][f"{name}_pct"]
    assert "bf16/mape_pct" in logged.data.metrics
    assert (
        len(
            client.search_runs(
                [logged.info.experiment_id], f"tags.mlflow.parentRunId = '{logged.info.run_id}'"
            )
        )
        == 2
    )
    artifacts = {each.path for each in client.list_artifacts(logged.info.run_id)}
    assert artifacts >= {
        "gemm.npz",
        "predicted_vs_measured.png",
        "sweeps.png",
        "error_map.png",
        "shapes.json",
    }
    evaluated = run("evaluate", *TARGET, "--data", table(30, 2), "--home", home, "--json").json
    assert (
        client.get_run(evaluated["mlflow_run"]).data.metrics["mape_pct"]
        == evaluated["error"]["mape_pct"]
    )


def test_an_unreachable_server_does_not_cost_the_model(run, table, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{closed.getsockname()[1]}")
        done = run("train", *TARGET, "--data", table(20), "--trials", 1, "--json")
    assert done.json["mlflow_run"] is None
    assert "not in MLflow" in done.err
    assert Predictor().estimate("gemm", SHAPE).source in ("model", "extrapolated")


def test_training_measures_the_cpu_and_its_suggestions_work(run, untracked):
    words = (
        "train",
        "--op",
        "gemm",
        "--device",
        "cpu",
        "--budget",
        20,
        "--max-latency-ms",
        0.3,
        "--trials",
        1,
    )
    done = run(*words)
    assert done.status == 0, done.err
    assert all(
        text in done.out for text in ("held-out error", "roofline alone", "interpolation alone")
    )
    for line in done.out.partition("Next:\n")[2].splitlines()[:2]:
        assert run(*line.split()[1:]).status == 0
    stored = run("status", "--json").json["measurements"][0]
    assert stored["train"] == 20
    assert (
        run("evaluate", "--op", "gemm", "--hardware", "cpu", "--json").json["error"]["rows"]
        == stored["holdout"]
        > 0
    )


def test_training_from_the_store_ignores_row_order(run, table, untracked, tmp_path):
    path = table(30)
    head, *lines = path.read_text().splitlines()
    (tmp_path / "reversed.csv").write_text("\n".join([head, *reversed(lines)]))
    assert run("import", path, "--hardware", "910b3").status == 0
    stored, from_file = (
        run("train", *TARGET, *more, "--trials", 1, "--json").json
        for more in ((), ("--data", tmp_path / "reversed.csv"))
    )
    assert stored["error"] == from_file["error"]
    assert stored["error"]["basis"] == "cross-validated"


def test_a_chip_with_no_profile_trains_and_then_predicts(run, table, untracked):
    done = run(
        "train", "--op", "gemm", "--hardware", "Ascend-910X9", "--data", table(20), "--trials", 1
    )
    assert "no profile" in done.err
    assert (
        Predictor("ASCEND-910x9").estimate("attention", (1, 1, 99, 8, 8, 128)).source
        == "analytical"
    )
    assert Predictor().hardware == "ascend-910x9"


def test_timing_methods_are_not_mixed_silently(run, table, untracked):
    words = (
        "train",
        *TARGET,
        "--trials",
        1,
        "--json",
        "--data",
        table(20, 0, {"method": "graph"}),
        table(15, 1, {"method": "eager"}),
    )
    assert "20 timed by graph\n  15 timed by eager" in run(*words).err
    assert run(*words, "--only", "eager").json["training_rows"] == 15
    assert run(*words, "--mix").json["training_rows"] == 35


def test_held_out_shapes_that_were_trained_on_are_refused(run, table):
    assert (
        "nothing is held out"
        in run("train", *TARGET, "--data", table(20), "--holdout", table(20)).err
    )


@pytest.mark.parametrize("holdout", [True, False])
def test_a_worse_model_is_kept_aside_unless_forced_and_can_be_undone(
    run, table, installed, untracked, holdout
):
    good = Predictor().predict("gemm", SHAPE)
    words = (
        "train",
        *TARGET,
        "--data",
        table(14, 7),
        "--trials",
        1,
        "--json",
        *(("--holdout", table(60, 8)) * holdout),
    )
    assert list(run(*words).json["kept_aside"]["regimes"]) == ["bf16"]
    assert Predictor().predict("gemm", SHAPE) == good
    assert run(*words, "--force").json["kept_aside"] is None
    forced = Predictor().predict("gemm", SHAPE)
    for expected in (good, forced):
        assert run("restore", "--op", "gemm").status == 0
        assert Predictor().predict("gemm", SHAPE) == expected
    assert forced != good


def test_drift_fails_evaluation_and_adapting_cures_it(run, table, installed, untracked):
    check = ("evaluate", *TARGET, "--max-error", 10, "--data")
    drifted = table(60, 8, slowdown=1.5)
    assert run(*check, table(60, 8)).status == 0
    assert run(*check, drifted).status == 1
    adapted = run(
        "train",
        *TARGET,
        "--data",
        table(20, 9, slowdown=1.5),
        "--from",
        "910b3",
        "--trials",
        1,
        "--json",
    )
    assert adapted.json["kept_aside"] is None
    assert run(*check, drifted).status == 0


def test_predict_one_shape_and_a_table(run, tmp_path):
    answer = run(
        "predict", "--op", "gemm", "m=128", "N=4096", "k=7168", "--quantile", 0.9, "--json"
    ).json
    assert answer["low_us"] < answer["predicted_us"] < answer["quantile_us"] < answer["high_us"]
    (tmp_path / "in.csv").write_text("layer;M;n;k\nup;7;512;512\n\ndown;128;4096;7168\n")
    assert (
        run(
            "predict",
            "--op",
            "gemm",
            "--shapes",
            tmp_path / "in.csv",
            "--out",
            tmp_path / "out.csv",
        ).status
        == 0
    )
    with open(tmp_path / "out.csv") as file:
        rows = list(csv.DictReader(file))
    assert [row["layer"] for row in rows] == ["up", "down"]
    assert float(rows[1]["predicted_us"]) == pytest.approx(answer["predicted_us"], rel=1e-5)


def test_explain_adds_up_to_the_prediction(run):
    found = run("explain", "--op", "gemm", "m=4096", "n=4096", "k=4096", "--json").json
    total = found["roofline_us"]
    for change in found["corrections_pct"].values():
        total *= 1 + change / 100
    assert total == pytest.approx(found["predicted_us"], rel=1e-3)
    assert found["tiling"]["PpMatmul"]["k0"] == 256
    assert found["limited_by"] in ("cube", "ideal_cube", "square_waves", "l1_load")
    assert (
        "<- limits"
        in run(
            "explain",
            "--op",
            "attention",
            *["batch=1", "q_len=1", "kv_len=9", "heads=8", "kv_heads=1", "head_dim=128"],
        ).out
    )


def test_status_reports_a_damaged_model(run, installed):
    installed.write_bytes(b"")
    assert "damaged" in run("status").out
    assert "1.6?" in run("status", "--profiles").out


def test_the_ui_is_served_on_loopback_without_telemetry(run, monkeypatch):
    started = {}
    monkeypatch.setattr("os.environ", dict(server.os.environ, MLFLOW_DISABLE_TELEMETRY="false"))
    monkeypatch.setattr(
        "os.execv",
        lambda program, words: started.update(words=words, environment=dict(server.os.environ)),
    )
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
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
        ("restore --op gemm", "no previous"),
        ("dance", "invalid choice"),
    ],
)
def test_a_mistake_gets_one_line_and_status_2(run, command, message):
    done = run(*command.split())
    assert (done.status, done.out, len(done.err.splitlines())) == (2, "", 1)
    assert message in done.err
