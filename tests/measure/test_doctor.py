"""`doctor` on real workers, and the settings that it warns of."""

import json

import pytest
import torch

from opperf_ml.measure.device.settings import findings
from opperf_ml.measure.run import worker
from opperf_ml.ops import FAMILIES

HEALTHY = {"torch": "2.9.0+cpu", "torch-npu": "2.9.0", "cann": "8.5.1"}


def devices_to_use(kind):
    """How many devices of a kind to test on: two if there are that many. With none, skip."""
    if kind == "cpu":
        return 2  # A CPU can be two ranks.
    count = getattr(torch, kind).device_count() if hasattr(torch, kind) else 0
    if not count:
        pytest.skip(f"torch sees no {kind} device")
    return min(count, 2)


@pytest.mark.parametrize(
    "kind",
    [
        "cpu",
        pytest.param("npu", marks=pytest.mark.npu),
        pytest.param("cuda", marks=pytest.mark.cuda),
    ],
)
def test_every_workload_agrees_with_the_cpu(run, kind):
    count = devices_to_use(kind)
    result = run("doctor", "--devices", f"{kind}:0-{count - 1}", "--json")
    assert result.status == 0, result.out
    checks = [check for check in json.loads(result.out)["checks"] if check["status"] != "skipped"]
    runnable = {op for op, family in FAMILIES.items() if count > 1 or not family.across_devices}
    assert {check["op"] for check in checks} == runnable
    assert all(check["latency_us"] > 0 for check in checks)


@pytest.mark.npu
def test_the_profiler_on_an_npu(run, shapes_file):
    devices_to_use("npu")
    shapes = shapes_file(1, 64, 999)
    result = run("sample", "--op", "gemm", "--timer", "profiler", "--shapes", shapes, "--json").json
    assert result["train_shapes"] == 3
    assert result["failures"] == []


@pytest.fixture
def cann(tmp_path):
    """The environment of a sound CANN install."""
    (tmp_path / "msprof").touch(mode=0o755)
    return {"ASCEND_HOME_PATH": str(tmp_path), "PATH": str(tmp_path)}


@pytest.mark.parametrize(
    ("environment", "versions", "is_problem", "words"),
    [
        ({"TASK_QUEUE_ENABLE": "2"}, {}, False, "graph capture"),
        ({"ASCEND_LAUNCH_BLOCKING": "1"}, {}, False, "synchronous"),
        ({"ASCEND_RT_VISIBLE_DEVICES": "0, 1"}, {}, True, "no spaces"),
        ({"ASCEND_RT_VISIBLE_DEVICES": "3,1"}, {}, True, "rising"),
        ({"ASCEND_RT_VISIBLE_DEVICES": ""}, {}, True, "hides"),
        ({"PATH": "/nowhere"}, {}, False, "msprof"),
        ({}, {"torch": "2.10.0"}, True, "torch is 2.10.0"),
        ({}, {"cann": "9.0.0"}, False, "built for CANN 8.5"),
    ],
)
def test_known_bad_settings(cann, environment, versions, is_problem, words):
    assert findings({**cann, "ASCEND_RT_VISIBLE_DEVICES": "0,1"}, HEALTHY) == []
    (finding,) = findings({**cann, **environment}, {**HEALTHY, **versions})
    assert finding.is_problem == is_problem
    assert words in finding.text


def test_workers_override_the_settings_that_spoil_timing(monkeypatch):
    monkeypatch.setenv("TASK_QUEUE_ENABLE", "2")
    monkeypatch.setenv("ASCEND_LAUNCH_BLOCKING", "1")
    # A worker that refuses to open, and gives the two settings as its reason.
    statements = [
        "import json, os",
        "input()",
        "reason = os.environ['TASK_QUEUE_ENABLE'] + os.environ['ASCEND_LAUNCH_BLOCKING']",
        "print(json.dumps({'failure': {'kind': '', 'reason': reason}}))",
    ]
    monkeypatch.setattr(worker, "ENTRY", "; ".join(statements))
    with pytest.raises(worker.WorkerLost, match=r"npu:0: 10$"):
        worker.Worker("npu:0").open()
