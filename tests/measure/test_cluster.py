"""A real two-node Ray cluster on loopback, with real workers on the CPU."""

import ipaddress
import json
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from opperf_ml.data.store import Store
from opperf_ml.measure.device.visibility import torch_device
from tests.measure import two_nodes


@contextmanager
def running(environment, *words):
    """Run a Python module. On the way out, end its process and whatever that started."""
    with subprocess.Popen(
        [sys.executable, "-m", *map(str, words)],
        cwd=Path(__file__).parents[2],
        env=environment,
        text=True,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as process:
        try:
            yield process
        finally:
            for member in process_tree(process):
                with suppress(psutil.NoSuchProcess):
                    member.kill()


def process_tree(process):
    if process.poll() is not None:
        return []
    root = psutil.Process(process.pid)
    return [root, *root.children(recursive=True)]


def addresses_in_use(process):
    """The addresses at both ends of every socket of a process and its descendants."""
    connections = []
    for member in process_tree(process):
        with suppress(psutil.NoSuchProcess):
            connections += member.net_connections()
    addresses = set()
    for connection in connections:
        for end in filter(None, (connection.laddr, connection.raddr)):
            address = ipaddress.ip_address(end.ip)
            addresses.add(getattr(address, "ipv4_mapped", None) or address)
    return addresses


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
    # A short path, because it holds Unix sockets.
    with tempfile.TemporaryDirectory(prefix="ray") as folder:
        environment = two_nodes.environment(Path(folder))
        with running(environment, "tests.measure.two_nodes") as process:
            line = process.stdout.readline()
            assert line, process.stderr.read()
            yield process, environment, json.loads(line)


def test_two_nodes_measure_together_and_survive_the_loss_of_one(cluster, home, tmp_path):
    process, environment, facts = cluster
    assert sorted(device for _, device in facts["held"]) == ["npu:0", "npu:0", "npu:1"]
    assert len(set(map(tuple, facts["held"]))) == 3
    store = Store(home / "measurements.sqlite")

    def sampling(*words):
        where = ("--ray", facts["address"], "--device", "cpu", "--home", home)
        return running(environment, "opperf_ml", "sample", *where, "--json", *words)

    shapes = tmp_path / "across.csv"
    shapes.write_text("kind,bytes,ranks,nodes\nall_reduce,4096,2,2\nall_reduce,4096,2,1\n")
    with sampling("--op", "collective", "--shapes", shapes) as driver:
        _, err = driver.communicate(timeout=240)
    assert [row.shape["nodes"] for row in store.measurements("cpu", "collective")] == [2], err

    with sampling("--op", "gemm", "--budget", 40, "--strategy", "random") as driver:
        while len(store.measurements("cpu", "gemm")) < 8 and driver.poll() is None:
            time.sleep(0.05)
        before_loss = store.measurements("cpu", "gemm")
        addresses = addresses_in_use(process) | addresses_in_use(driver)
        print("kill", file=process.stdin, flush=True)
        out, err = driver.communicate(timeout=240)
    assert addresses
    assert all(address.is_loopback for address in addresses), addresses
    assert driver.returncode == 0, err
    assert "going on with 1 other" in err, err
    rows = store.measurements("cpu", "gemm")
    assert len(rows) == json.loads(out)["train_shapes"] == 40
    assert [row.shape for row in rows[: len(before_loss)]] == [row.shape for row in before_loss]
    assert len({row.device for row in rows}) == 2
    assert not store.failures("cpu", "gemm")
