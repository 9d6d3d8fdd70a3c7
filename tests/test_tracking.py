"""What goes into MLflow, and its database surviving whatever happens while it is being made."""

import os
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from importlib import import_module

import pandas as pd
import pytest

from opperf_ml import Predictor, UsageError
from opperf_ml.core.home import Home
from opperf_ml.tracking import lookup as finding
from opperf_ml.tracking import runs, server
from opperf_ml.workflows import compare, restore, train
from tests.made_up import CHIP, gemm_rows, write_table

RECORD = """
from opperf_ml.core.home import Home
from opperf_ml.tracking import runs
print(runs.record(Home.find(), "first", runs.Run("run", {}, {"error": 1.0})))
"""


def start():
    return subprocess.Popen([sys.executable, "-c", RECORD], stdout=subprocess.PIPE, text=True)


def logged(home):
    with closing(sqlite3.connect(home / "mlflow" / "mlflow.db")) as database:
        return {
            run_id
            for (run_id,) in database.execute("SELECT run_uuid FROM runs WHERE status = 'FINISHED'")
        }


def test_a_kill_and_then_two_first_runs_at_once(home):
    with start() as victim:
        while victim.poll() is None and not any(
            path.stat().st_size > 50_000 for path in home.rglob("*.db")
        ):
            time.sleep(0.002)
        os.kill(victim.pid, signal.SIGKILL)
    ids = {process.communicate(timeout=120)[0].strip() for process in [start(), start()]}
    assert len(ids) == 2 and logged(home) == ids
    assert not (home / "mlflow" / "being-made").exists()


def test_a_half_made_database_is_made_again(home):
    (home / "mlflow").mkdir(parents=True)
    with closing(sqlite3.connect(home / "mlflow" / "mlflow.db")) as database:
        database.executescript(
            "CREATE TABLE experiments (name); CREATE TABLE _alembic_tmp_runs (name)"
        )
    ids = {runs.record(Home(home), "first", runs.Run("run", {}, {})) for _ in range(2)}
    assert logged(home) == ids


def test_a_run_holds_what_an_engineer_compares_and_a_model_that_others_can_use(
    home, tmp_path, monkeypatch
):
    tables = {"holdout": write_table(tmp_path / "held.csv", gemm_rows(50, seed=1))}
    began = time.time()
    first, second = (
        train(
            "gemm",
            hardware=CHIP.name,
            data=write_table(tmp_path / "rows.csv", gemm_rows(count)),
            trials=1,
            force=True,
            **tables,
        )
        for count in (40, 80)
    )
    client = server.client(Home(home))
    run = client.get_run(second.mlflow_run)
    assert (
        run.info.run_name.startswith(f"{second.mape_pct:.1f}%")
        and began < run.info.start_time / 1000
    )
    assert run.info.end_time - run.info.start_time > 100
    assert {each.dataset.name for each in run.inputs.dataset_inputs} == {
        "training, 80 shapes",
        "held-out, 50 shapes",
    }
    assert sorted(
        each.step for each in client.get_metric_history(second.mlflow_run, "mape_by_shapes_pct")
    ) == [
        10,
        20,
        40,
        80,
    ]
    assert {"shapes.json", "images", "sweeps.png"} <= {
        each.path for each in client.list_artifacts(second.mlflow_run)
    }
    assert "comparison" not in first.links and all(
        each.mlflow_run in second.links["comparison"] for each in (first, second)
    )
    assert finding.experiment_links(Home(home), 5000) == {"opperf-ml gemm": second.links}

    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.home_uri(Home(home)))
    shapes = pd.DataFrame({"m": [3, 700], "n": 4096, "k": 1024})
    answers = (
        import_module("mlflow.pyfunc")
        .load_model(f"runs:/{second.mlflow_run}/model")
        .predict(shapes)
    )
    assert (
        answers.predicted_us.tolist()
        == Predictor(CHIP.name).estimate_many("gemm", shapes).predicted_us.tolist()
    )
    assert not [path for path in home.rglob("*") if path.suffix in (".pkl", ".pickle")]
    restore(run=second.mlflow_run, home=tmp_path / "colleague")
    assert (
        Predictor(home=tmp_path / "colleague").predict("gemm", (3, 4096, 1024))
        == answers.predicted_us[0]
    )
    assert 0.9 < compare("gemm", first.mlflow_run, second.mlflow_run).ratio < 1.1
    with pytest.raises(UsageError, match="cannot read the run"):
        restore(run="0" * 32)
