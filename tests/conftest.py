"""Fixtures for every test: an empty home, the command, and the public measurements."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import settings

from opperf_ml import cli
from tests.made_up import CHIP, GEMM, gemm_rows

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """The folder with `data/` and `reference/`, which are not part of the repository."""
    folder = os.environ.get("OPPERF_ML_SHARED")
    if folder and (Path(folder) / "data").is_dir():
        return Path(folder).resolve()
    reason = (
        "needs the public measurements:"
        " set OPPERF_ML_SHARED to the folder that holds data/ and reference/"
    )
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """An empty home, which every test gets."""
    monkeypatch.setenv("OPPERF_ML_HOME", str(tmp_path / "home"))
    for name in ("OPPERF_ML_HARDWARE", "MLFLOW_TRACKING_URI"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path / "home"


@pytest.fixture
def untracked(monkeypatch):
    """Record nothing in MLflow, which is slow to start."""
    monkeypatch.setattr("opperf_ml.tracking.runs.record", lambda *_: None)


@dataclass
class Outcome:
    """A command's exit status, standard output and standard error."""

    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def run(capsys):
    """A function that runs the command in this process, and returns its `Outcome`."""

    def run(*words):
        capsys.readouterr()
        status = cli.main([str(word) for word in words])
        printed = capsys.readouterr()
        return Outcome(status, printed.out, printed.err)

    return run


@pytest.fixture(scope="session")
def training():
    """A GEMM model for the 910B3, from made-up rows."""
    from opperf_ml.train import train

    return train(GEMM, CHIP, gemm_rows(150), holdout=gemm_rows(400, seed=1), trials=1)
