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
from opperf_ml.tracking import lookup, runs, server
from opperf_ml.workflows import compare, restore, train
from tests.compatibility.pins import FIXTURES
from tests.made_up import CHIP, gemm_rows, write_table

RECORD_A_RUN = """
from opperf_ml.core.home import Home
from opperf_ml.tracking import runs
print(runs.record(Home.find(), "first", runs.Run("run", {}, {"error": 1.0})))
"""
SHAPES = pd.DataFrame({"m": [3, 700], "n": 4096, "k": 1024}, index=["decode", "prefill"])


def start_recording():
    return subprocess.Popen([sys.executable, "-c", RECORD_A_RUN], stdout=subprocess.PIPE, text=True)


def printed_run_id(process):
    printed, _ = process.communicate(timeout=120)
    return printed.strip()


def has_some_tables(home):
    return any(path.stat().st_size > 50_000 for path in home.rglob("*.db"))


def finished_run_ids(home):
    with closing(sqlite3.connect(home / "mlflow" / "mlflow.db")) as database:
        rows = database.execute("SELECT run_uuid FROM runs WHERE status = 'FINISHED'")
        return {run_id for (run_id,) in rows}


def mlflow_pyfunc():
    server.prepare_environment()
    return import_module("mlflow.pyfunc")


def test_a_kill_and_then_two_first_runs_at_once(home):
    with start_recording() as victim:
        while victim.poll() is None and not has_some_tables(home):
            time.sleep(0.002)
        os.kill(victim.pid, signal.SIGKILL)
    rivals = [start_recording(), start_recording()]
    run_ids = set(map(printed_run_id, rivals))
    assert len(run_ids) == 2
    assert finished_run_ids(home) == run_ids
    assert not (home / "mlflow" / "being-made").exists()


def test_a_half_made_database_is_made_again(home):
    (home / "mlflow").mkdir(parents=True)
    with closing(sqlite3.connect(home / "mlflow" / "mlflow.db")) as database:
        database.execute("CREATE TABLE experiments (name)")
        database.execute("CREATE TABLE _alembic_tmp_runs (name)")
    run_ids = {runs.record(Home(home), "first", runs.Run("run", {}, {})) for _ in range(2)}
    assert finished_run_ids(home) == run_ids


def test_a_run_holds_what_an_engineer_compares_and_a_model_that_others_can_use(
    home, tmp_path, monkeypatch
):
    holdout = write_table(tmp_path / "held.csv", gemm_rows(50, seed=1))

    def train_on(count):
        data = write_table(tmp_path / "rows.csv", gemm_rows(count))
        return train("gemm", hardware=CHIP.name, data=data, holdout=holdout, trials=1, force=True)

    began_at = time.time()
    first = train_on(40)
    second = train_on(80)
    check_the_run_of_80_shapes(home, second, began_at)

    assert "comparison" not in first.links
    assert first.mlflow_run in second.links["comparison"]
    assert second.mlflow_run in second.links["comparison"]
    assert lookup.experiment_links(Home(home), 5000) == {"opperf-ml gemm": second.links}

    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.home_uri(Home(home)))
    check_that_others_can_use_the_model(home, second.mlflow_run, tmp_path / "colleague")
    assert 0.9 < compare("gemm", first.mlflow_run, second.mlflow_run).ratio < 1.1
    with pytest.raises(UsageError, match="cannot read the run"):
        restore(run="0" * 32)


def check_the_run_of_80_shapes(home, trained, began_at):
    client = server.client(Home(home))
    run = client.get_run(trained.mlflow_run)
    assert run.info.run_name.startswith(f"{trained.mape_pct:.1f}%")
    assert began_at < run.info.start_time / 1000
    assert run.info.end_time - run.info.start_time > 100
    datasets = {logged.dataset.name for logged in run.inputs.dataset_inputs}
    assert datasets == {"training, 80 shapes", "held-out, 50 shapes"}
    curve = client.get_metric_history(trained.mlflow_run, "mape_by_shapes_pct")
    assert sorted(point.step for point in curve) == [10, 20, 40, 80]
    artifacts = {artifact.path for artifact in client.list_artifacts(trained.mlflow_run)}
    assert {"shapes.json", "images", "sweeps.png"} <= artifacts


def check_that_others_can_use_the_model(home, run_id, colleagues_home):
    logged_us = mlflow_pyfunc().load_model(f"runs:/{run_id}/model").predict(SHAPES).predicted_us
    installed_us = Predictor(CHIP.name).estimate_many("gemm", SHAPES).predicted_us
    assert logged_us.tolist() == installed_us.tolist()
    assert not [path for path in home.rglob("*") if path.suffix in (".pkl", ".pickle")]

    restore(run=run_id, home=colleagues_home)
    assert Predictor(home=colleagues_home).predict("gemm", (3, 4096, 1024)) == logged_us["decode"]


def test_a_model_that_a_release_logged_still_loads(tmp_path):
    """A release's model is one of its bundles, and the name of the module that loads it."""
    released_bundle = min((FIXTURES / "home-aeba5ca" / "models").glob("*/gemm.npz"))
    folder = str(tmp_path / "model")
    mlflow_pyfunc().save_model(
        folder,
        loader_module="opperf_ml.tracking.pyfunc",
        data_path=str(released_bundle),
        pip_requirements=["opperf-ml"],
    )
    answers = mlflow_pyfunc().load_model(folder).predict(SHAPES)
    assert list(answers.columns) == ["predicted_us", "low_us", "high_us", "source"]
    assert list(answers.index) == list(SHAPES.index)
    assert (answers.low_us < answers.predicted_us).all()
    assert (answers.predicted_us < answers.high_us).all()
