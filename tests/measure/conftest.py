"""Fixtures for the tests of measuring."""

import os
from functools import partial
from pathlib import Path

import pytest

from opperf_ml.measure.run import worker
from opperf_ml.sampler import Sampler
from opperf_ml.sampling import grid
from tests.measure.scripted import SMALL_GRID_DRAWS, Script

WHEELS = Path(__file__).parents[2] / ".cache" / "torch-npu"


@pytest.fixture(scope="session")
def torch_npu_wheel():
    """The folder of an unpacked torch-npu release."""

    def find(version):
        if not (WHEELS / version).is_dir():
            reason = "needs the torch-npu wheels: run scripts/fetch_torch_npu.py"
            if os.environ.get("CI"):
                pytest.fail(reason)
            pytest.skip(reason)
        return WHEELS / version

    return find


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """On a busy machine, torch's threads spend most of a tiny op waiting for each other."""
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def small_grid(monkeypatch):
    monkeypatch.setattr(grid, "candidates", partial(grid.candidates, draws=SMALL_GRID_DRAWS))


@pytest.fixture
def script(tmp_path, monkeypatch, small_grid):
    """Workers are real processes, but answer from this script and load no torch."""
    script = Script(tmp_path)
    monkeypatch.setattr(worker, "ENTRY", script.entry)
    return script


@pytest.fixture
def told(monkeypatch):
    """Each shape and latency that any sampler is told, in order."""
    results = []
    tell = Sampler.tell

    def note_and_tell(sampler, shape, latency_us):
        results.append((shape, latency_us))
        tell(sampler, shape, latency_us)

    monkeypatch.setattr(Sampler, "tell", note_and_tell)
    return results


@pytest.fixture
def shapes_file(tmp_path):
    """Write a table of small GEMMs that differ only in m."""

    def write(*m_values):
        path = tmp_path / "shapes.csv"
        path.write_text("m,n,k\n" + "".join(f"{m},64,64\n" for m in m_values))
        return path

    return write
