"""A real two-node Ray cluster on loopback, with real workers on the CPU."""

import ipaddress
import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from opperf_ml.data.store import Store
from opperf_ml.measure.device.visibility import torch_device
from tests.measure import two_nodes


@contextmanager
def running(environment, *words):
    """On the way out, ends the process and whatever it started."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    command = [sys.executable, "-m", *map(str, words)]
    with subprocess.Popen(
        command, cwd=Path(__file__).parents[2], env=environment, text=True, **pipes
    ) as process:
        try:
            yield process
        finally:
            for each in family_of(process):
                with suppress(psutil.NoSuchProcess):
                    each.kill()


def family_of(process):
    if process.poll() is not None:
        return []
    return [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]


def addresses(*processes):
    found = set()
    for each in (each for process in processes for each in family_of(process)):
        with suppress(psutil.NoSuchProcess):
            found |= {
                ipaddress.ip_address(end.ip)
                for link in each.net_connections()
                for end in link[3:5]
                if end
            }
    return {getattr(address, "ipv4_mapped", None) or address for address in found}


@pytest.mark.parametrize(
    ("kind", "environment", "device"),
    [
        ("npu", {}, "npu:5"),
        ("npu", {"ASCEND_RT_VISIBLE_DEVICES": "5"}, "npu:0"),
        ("cuda", {"CUDA_VISIBLE_DEVICES": "4,5,6"}, "cuda:1"),
    ],
)
def test_rays_device_is_found_whatever_it_hides(kind, environment, device):
    assert torch_device(kind, "5", environment) == device


@pytest.fixture
def cluster():
    pytest.importorskip("ray")
    with tempfile.TemporaryDirectory(
        prefix="ray"
    ) as folder:  # Short, because it holds Unix sockets.
        environment = two_nodes.environment(Path(folder))
        with running(environment, "tests.measure.two_nodes") as process:
            line = process.stdout.readline()
            assert line, process.stderr.read()
            yield process, environment, json.loads(line)


def test_two_nodes_measure_together_and_survive_the_loss_of_one(cluster, home, tmp_path):
    process, environment, facts = cluster
    assert sorted(shown for _, shown in facts["held"]) == ["npu:0", "npu:0", "npu:1"]
    assert len(set(map(tuple, facts["held"]))) == 3
    store = Store(home / "measurements.sqlite")
    sample = (
        "opperf_ml",
        "sample",
        "--ray",
        facts["address"],
        "--device",
        "cpu",
        "--home",
        home,
        "--json",
    )

    (tmp_path / "across.csv").write_text(
        "kind,bytes,ranks,nodes\nall_reduce,4096,2,2\nall_reduce,4096,2,1\n"
    )
    with running(
        environment, *sample, "--op", "collective", "--shapes", tmp_path / "across.csv"
    ) as driver:
        _, err = driver.communicate(timeout=240)
    assert [row.shape["nodes"] for row in store.measurements("cpu", "collective")] == [2], err

    with running(
        environment, *sample, "--op", "gemm", "--budget", 40, "--strategy", "random"
    ) as driver:
        while len(before := store.measurements("cpu", "gemm")) < 8 and driver.poll() is None:
            time.sleep(0.05)
        seen = addresses(process, driver)
        print("kill", file=process.stdin, flush=True)
        out, err = driver.communicate(timeout=240)
    assert seen and all(address.is_loopback for address in seen), seen
    assert driver.returncode == 0 and "going on with 1 other" in err, err
    rows = store.measurements("cpu", "gemm")
    assert len(rows) == json.loads(out)["train_shapes"] == 40
    assert [row.shape for row in rows[: len(before)]] == [row.shape for row in before]
    assert len(Counter(row.device for row in rows)) == 2 and not store.failures("cpu", "gemm")
