"""A home's MLflow database survives whatever happens while it is being made."""

import os
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

from opperf_ml.core.home import Home
from opperf_ml.tracking import runs

RECORD = """
from opperf_ml.core.home import Home
from opperf_ml.tracking import runs
print(runs.record(Home.find(), "first", runs.Run("run", {}, {"error": 1.0})))
"""


def start():
    return subprocess.Popen([sys.executable, "-c", RECORD], stdout=subprocess.PIPE, text=True)


def logged(home):
    with closing(sqlite3.connect(home / "mlflow" / "mlflow.db")) as database:
        return {run_id for (run_id,) in database.execute("SELECT run_uuid FROM runs WHERE status = 'FINISHED'")}


def test_a_kill_and_then_two_first_runs_at_once(home):
    with start() as victim:
        while victim.poll() is None and not any(path.stat().st_size > 50_000 for path in home.rglob("*.db")):
            time.sleep(0.002)
        os.kill(victim.pid, signal.SIGKILL)
    ids = {process.communicate(timeout=120)[0].strip() for process in [start(), start()]}
    assert len(ids) == 2 and logged(home) == ids
    assert not (home / "mlflow" / "being-made").exists()


def test_a_half_made_database_is_made_again(home):
    (home / "mlflow").mkdir(parents=True)
    with closing(sqlite3.connect(home / "mlflow" / "mlflow.db")) as database:
        database.executescript("CREATE TABLE experiments (name); CREATE TABLE _alembic_tmp_runs (name)")
    ids = {runs.record(Home(home), "first", runs.Run("run", {}, {})) for _ in range(2)}
    assert logged(home) == ids
