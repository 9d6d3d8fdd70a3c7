"""Recovery from faults in the real worker process."""

import subprocess
import sys
import time
from itertools import pairwise
from typing import NamedTuple

import psutil
import pytest

from opperf_ml.data.store import Store
from opperf_ml.measure.device import protocol
from opperf_ml.measure.device.child import diagnose
from opperf_ml.measure.run import worker
from tests.measure import faulty


class Build(NamedTuple):
    """A GEMM that a worker set up, and that worker's process."""

    m: int
    pid: int


@pytest.fixture
def builds(tmp_path, monkeypatch, small_grid):
    """Make the workers faulty. The fixture is a function that lists their builds so far."""
    monkeypatch.setattr(worker, "ENTRY", faulty.ENTRY)
    monkeypatch.setenv("FAULTS_FOLDER", str(tmp_path))
    log = tmp_path / "pids"
    log.touch()

    def read_log():
        return [Build(*map(int, line.split())) for line in log.read_text().splitlines()]

    return read_log


def has_ended(pid, within_s):
    deadline = time.monotonic() + within_s
    while time.monotonic() < deadline:
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.05)
    return False


def test_each_fault_costs_one_shape_and_retry_takes_only_those(
    run, home, builds, shapes_file, tmp_path
):
    kinds = {
        faulty.CRASH: protocol.CRASH,
        faulty.HANG: protocol.HANG,
        faulty.NO_MEMORY: protocol.OUT_OF_MEMORY,
        faulty.FAULT: protocol.FAULT,
        faulty.POISON: protocol.POISONED,
        faulty.CAPTURE: protocol.CAPTURE,
    }
    command = ("sample", "--op", "gemm", "--device", "cpu", "--json")
    listed = ("--shapes", shapes_file(*range(91, 101), *kinds), "--timeout-s", 3)
    result = run(*command, *listed).json

    assert result["train_shapes"] == 10
    assert {row["shape"]["m"]: row["kind"] for row in result["failures"]} == kinds
    reasons = {
        row.shape["m"]: row.reason
        for row in Store(home / "measurements.sqlite").failures("cpu", "gemm")
    }
    assert "Segmentation fault" in reasons[faulty.CRASH]
    assert "507015" in reasons[faulty.FAULT]
    first_builds = builds()
    ending_the_worker = kinds.keys() - {faulty.NO_MEMORY}
    for build, next_build in pairwise(first_builds):
        assert (build.pid != next_build.pid) == (build.m in ending_the_worker), build.m
    assert all(has_ended(build.pid, within_s=5) for build in first_builds)

    (tmp_path / "mended").touch()
    retried = run(*command, "--retry-failed").json
    assert retried["train_shapes"] == 16
    assert retried["failures"] == []
    assert sorted(build.m for build in builds()[len(first_builds) :]) == sorted(kinds)


@pytest.mark.parametrize(("fault", "timeout_s"), [(faulty.HANG, 600), (faulty.SPIN, 1)])
def test_a_stuck_worker_does_not_outlive_a_killed_sampler(builds, fault, timeout_s):
    job = {"op": "gemm", "timer": "eager", "shape": {"m": fault, "n": 64, "k": 64}}
    request = {"do": "measure", "jobs": [job]}
    statements = [
        "import sys",
        "from opperf_ml.measure.run import worker",
        f"sys.path[:] = {sys.path!r}",
        f"worker.ENTRY = {faulty.ENTRY!r}",
        f"worker.Worker('cpu').request({request}, {timeout_s})",
    ]
    sampler = subprocess.Popen([sys.executable, "-c", "; ".join(statements)])
    while not builds() and sampler.poll() is None:
        time.sleep(0.01)
    sampler.kill()
    sampler.wait()
    assert has_ended(builds()[0].pid, within_s=30)


def test_doctor_fails_a_wrong_result(run, builds, tmp_path):
    (tmp_path / "wrong").touch()
    outcome = run("doctor", "--device", "cpu")
    failed = [line for line in outcome.out.splitlines() if line.startswith("failed")]
    assert outcome.status == 1
    assert "1 problem found" in outcome.out
    assert len(failed) == 1
    assert "gemm" in failed[0]
    assert "from the CPU's" in failed[0]


@pytest.mark.parametrize(
    ("message", "kind"),
    [
        ("NPU out of memory. Tried to allocate 2.00 GiB", protocol.OUT_OF_MEMORY),
        ("CUDA out of memory. Tried to allocate 20.00 MiB", protocol.OUT_OF_MEMORY),
        ("error code is 207001 [Error]: Failed to apply for memory", protocol.FAULT),
        ("EZ9999: Inner Error!", protocol.FAULT),
        ("CUDA error: an illegal memory access was encountered", protocol.FAULT),
        ("call aclnnMatmul failed, detail:EZ1001", protocol.ERROR),
    ],
)
def test_only_the_allocators_own_error_counts_as_out_of_memory(message, kind):
    assert diagnose(RuntimeError(message))["failure"]["kind"] == kind


def test_an_asynchronous_failure_keeps_its_cause():
    message = (
        "The Inner error is reported as above. The process exits for this inner error, and the"
        " current working operator name is aclnnMatmul.\n"
        "Since the operator is called asynchronously, the stacktrace may be inaccurate. If you want"
        " to get the accurate stacktrace, please set the environment variable"
        " ASCEND_LAUNCH_BLOCKING=1.\n"
        "Note: ASCEND_LAUNCH_BLOCKING=1 will force ops to run in synchronous mode, resulting in"
        " performance degradation. Please unset ASCEND_LAUNCH_BLOCKING in time after debugging.\n"
        f"[ERROR] {'x' * 150}\n"
        "EZ1001: k is not aligned"
    )
    failure = diagnose(RuntimeError(message))["failure"]
    assert failure["kind"] == protocol.POISONED
    assert "aclnnMatmul" in failure["reason"]
    assert 0 < failure["reason"].index("k is not aligned") < 300
