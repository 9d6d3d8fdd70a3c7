import json

import pytest
import torch

from opperf_ml.measure.device.settings import findings
from opperf_ml.measure.run import worker
from opperf_ml.ops import FAMILIES

HEALTHY = {"torch": "2.9.0+cpu", "torch-npu": "2.9.0", "cann": "8.5.1"}


@pytest.mark.parametrize(
    "device",
    [
        "cpu:0-1",
        *(pytest.param(kind, marks=getattr(pytest.mark, kind)) for kind in ("npu", "cuda")),
    ],
)
def test_every_workload_agrees_with_the_cpu(run, device):
    if device != "cpu:0-1":
        device = devices_of(device)
    result = run("doctor", "--devices", device, "--json")
    checks = [check for check in json.loads(result.out)["checks"] if check["status"] != "skipped"]
    assert result.status == 0, result.out
    assert {check["op"] for check in checks} == set(FAMILIES) - (
        {"collective"} if device.endswith("0-0") else set()
    )
    assert all(check["latency_us"] > 0 for check in checks)


@pytest.mark.npu
def test_the_profiler_on_an_npu(run, shapes_file):
    devices_of("npu")
    result = run(
        "sample",
        "--op",
        "gemm",
        "--timer",
        "profiler",
        "--shapes",
        shapes_file(1, 64, 999),
        "--json",
    ).json
    assert (result["train_shapes"], result["failures"]) == (3, [])


def devices_of(kind):
    count = getattr(torch, kind).device_count() if hasattr(torch, kind) else 0
    return f"{kind}:0-{min(count, 2) - 1}" if count else pytest.skip(f"torch sees no {kind} device")


@pytest.fixture
def cann(tmp_path):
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
    assert finding.is_problem == is_problem and words in finding.text


def test_workers_override_the_settings_that_spoil_timing(monkeypatch):
    monkeypatch.setenv("TASK_QUEUE_ENABLE", "2")
    monkeypatch.setenv("ASCEND_LAUNCH_BLOCKING", "1")
    reply = (
        "import json, os; input(); print(json.dumps({'failure': {'kind': '', 'reason': REASON}}))"
    )
    reason = "os.environ['TASK_QUEUE_ENABLE'] + os.environ['ASCEND_LAUNCH_BLOCKING']"
    monkeypatch.setattr(worker, "ENTRY", reply.replace("REASON", reason))
    with pytest.raises(worker.WorkerLost, match=r"npu:0: 10$"):
        worker.Worker("npu:0").open()
