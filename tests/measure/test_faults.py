"""Recovery from faults in the real worker process."""

import subprocess
import sys
import time

import psutil
import pytest

from opperf_ml.data.store import Store
from opperf_ml.measure.device import protocol
from opperf_ml.measure.device.child import diagnose
from opperf_ml.measure.run import worker
from tests.measure import faulty


@pytest.fixture
def pids(tmp_path, monkeypatch, small_grid):
    """The process that last built each m."""
    monkeypatch.setattr(worker, "ENTRY", faulty.ENTRY)
    monkeypatch.setenv("FAULTS_FOLDER", str(tmp_path))
    (tmp_path / "pids").touch()
    return lambda: [
        tuple(map(int, line.split())) for line in (tmp_path / "pids").read_text().splitlines()
    ]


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
    run, home, pids, shapes_file, tmp_path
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
    assert "Segmentation fault" in reasons[faulty.CRASH] and "507015" in reasons[faulty.FAULT]
    built = pids()
    for (m, pid), (_, next_pid) in zip(built, built[1:], strict=False):  # noqa: RUF007
        assert (pid != next_pid) == (m in kinds and m != faulty.NO_MEMORY), m
    assert all(has_ended(pid, 5) for _, pid in built)

    (tmp_path / "mended").touch()
    retried = run(*command, "--retry-failed").json
    assert (retried["train_shapes"], retried["failures"]) == (16, [])
    assert sorted(m for m, _ in pids()[len(built) :]) == sorted(kinds)


@pytest.mark.parametrize(("fault", "timeout_s"), [(faulty.HANG, 600), (faulty.SPIN, 1)])
def test_a_stuck_worker_does_not_outlive_a_killed_sampler(pids, fault, timeout_s):
    shape = {"m": fault, "n": 64, "k": 64}
    sampler = subprocess.Popen(
        [
            sys.executable,
            "-c",
            f"from opperf_ml.measure.run import worker; import sys; sys.path[:] = {sys.path!r};"
            f"worker.ENTRY = {faulty.ENTRY!r}; worker.Worker('cpu').request("
            f"{{'do': 'measure', 'jobs': [{{'op': 'gemm', 'timer': 'eager', 'shape': {shape}}}]}}, {timeout_s})",
        ]
    )
    while not pids() and sampler.poll() is None:
        time.sleep(0.01)
    sampler.kill()
    sampler.wait()
    assert has_ended(pids()[0][1], 30)


def test_doctor_fails_a_wrong_result(run, pids, tmp_path):
    (tmp_path / "wrong").touch()
    outcome = run("doctor", "--device", "cpu")
    failed = [line for line in outcome.out.splitlines() if line.startswith("failed")]
    assert outcome.status == 1 and "1 problem found" in outcome.out
    assert len(failed) == 1 and "gemm" in failed[0] and "from the CPU's" in failed[0]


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
        "The Inner error is reported as above. The process exits for this inner error, and the current working operator"
        " name is aclnnMatmul.\nSince the operator is called asynchronously, the stacktrace may be inaccurate. If you"
        " want to get the accurate stacktrace, please set the environment variable ASCEND_LAUNCH_BLOCKING=1.\nNote:"
        " ASCEND_LAUNCH_BLOCKING=1 will force ops to run in synchronous mode, resulting in performance degradation."
        f" Please unset ASCEND_LAUNCH_BLOCKING in time after debugging.\n[ERROR] {'x' * 150}\nEZ1001: k is not aligned"
    )
    found = diagnose(RuntimeError(message))["failure"]
    assert found["kind"] == protocol.POISONED and "aclnnMatmul" in found["reason"]
    assert 0 < found["reason"].index("k is not aligned") < 300
