"""Our Ascend calls against the real torch-npu wheels. No kernel runs."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from opperf_ml.measure.device import protocol
from tests.measure import documented_ops
from tests.measure.examples import NPU_ABILITIES, npu_examples

ROOT = Path(__file__).parents[2]
EMPTY_LIBRARIES = ("hccl", "acl_op_compiler", "ge_runner", "graph", "acl_tdt_channel", "atb")
TEXT_FUNCTIONS = ("aclGetRecentErrMsg", "aclrtGetSocName")  # These fail by returning NULL.


def run_module(name, *arguments, **environment):
    """Run a module of this folder in a process of its own, and return the report that it prints."""
    command = [sys.executable, "-m", f"tests.measure.{name}", *map(str, arguments)]
    process = subprocess.run(
        command, cwd=ROOT, env={**os.environ, **environment}, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr[-3000:]
    return json.loads(process.stdout.splitlines()[-1])


@pytest.mark.parametrize(
    ("version", "absent"),
    [
        ("2.9.0", {"npu_chunk_gated_delta_rule", "npu_qkv_rms_norm_rope_cache"}),
        ("2.10.0.post4", {"_npu_reshape_and_cache"}),
        ("2.13.0", {"_npu_reshape_and_cache"}),
    ],
)
def test_every_call_binds_to_the_real_schemas_and_shape_functions(torch_npu_wheel, version, absent):
    report = run_module("bind_schemas", torch_npu_wheel(version), torch_npu_wheel("2.9.0"))
    assert report["wrong"] == []
    assert report["bound"] > 150
    documented = {name for name in dir(documented_ops) if "npu" in name}
    mc2 = {"npu_moe_distribute_dispatch_v2", "npu_moe_distribute_combine_v2"}
    assert set(report["called"]) == (documented - absent) | mc2


@pytest.fixture(scope="module")
def importable_wheel(torch_npu_wheel):
    wheel = torch_npu_wheel("2.13.0")
    if not torch.__version__.startswith("2.13."):
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up("importing torch-npu 2.13.0 needs torch 2.13")
    return wheel


def cann_symbols(libraries, nm_filter):
    command = ["nm", "-D", nm_filter, *libraries]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return set(re.findall(r"(?m) [A-Za-z] ((?:acl|rt[A-Z]|Msprof|Hccl|_ZN3atb)\w*)$", listing))


def compile_library(path, source):
    command = ["gcc", "-shared", "-fPIC", "-x", "c", "-", "-o", path]
    subprocess.run(command, input=source, text=True, check=True)


@pytest.fixture(scope="module")
def stand_in_cann(importable_wheel, tmp_path_factory):
    """A folder of libraries that have CANN's symbols, every one of which reports failure."""
    folder = tmp_path_factory.mktemp("cann")
    package = importable_wheel / "torch_npu"
    libraries = [*package.glob("_C*.so"), *package.glob("lib/*.so")]
    needed = cann_symbols(libraries, "--undefined-only") - cann_symbols(libraries, "--defined-only")
    failing_functions = [
        f"long {name}(void) {{ return {0 if name in TEXT_FUNCTIONS else 1}; }}\n" for name in needed
    ]
    compile_library(folder / "libascendcl.so", "".join(failing_functions))
    for name in EMPTY_LIBRARIES:
        compile_library(folder / f"lib{name}.so", "")
    return folder


def test_a_broken_torch_npu_is_an_error_with_the_cure(run, importable_wheel, monkeypatch):
    monkeypatch.syspath_prepend(importable_wheel)
    outcome = run("doctor", "--json")
    assert outcome.status == 1
    (problem,) = json.loads(outcome.out)["problems"]
    assert "libhccl" in problem
    assert "set_env.sh" in problem
    assert "--device cpu" in problem
    on_the_cpu = run("sample", "--op", "gemm", "--device", "cpu", "--timer", "graph")
    assert "cpu takes eager" in on_the_cpu.err


def test_torch_npu_with_no_device_never_moves_to_the_cpu(
    run, importable_wheel, stand_in_cann, monkeypatch, home
):
    monkeypatch.syspath_prepend(importable_wheel)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(stand_in_cann))
    outcome = run("sample", "--op", "gemm")
    assert outcome.status == 2
    assert "torch sees 0 NPUs" in outcome.err
    assert not home.exists()


def test_the_worker_and_timers_against_the_real_package(importable_wheel, stand_in_cann):
    report = run_module(
        "drive_torch_npu",
        PYTHONPATH=str(importable_wheel),
        LD_LIBRARY_PATH=str(stand_in_cann),
        TORCH_DEVICE_BACKEND_AUTOLOAD="0",
        HCCL_OP_EXPANSION_MODE="AIV",
    )
    check_the_open_device(report)
    check_the_event_timers(report)
    check_the_profiler(report)


def check_the_open_device(report):
    info = report["info"]
    assert (info["device"], info["chip"]) == ("npu:0", "Ascend910B2")
    assert info["software"]["torch_npu"] == "2.13.0"
    assert info["variants"]["collective"] == {"HCCL_OP_EXPANSION_MODE": "AIV"}
    assert "scatter" in info["variants"]["attention"]["variant"]
    assert "already in use" in info["notices"][0]
    assert report["abilities"] == sorted(NPU_ABILITIES)


def check_the_event_timers(report):
    assert "timings" in report["graph"], report["graph"]
    timings = report["graph"]["timings"]
    assert len(timings) == len(npu_examples())
    assert report["graphs made"] == report["graphs reset"] == len(timings)
    for timing in timings + report["eager"]["timings"]:  # Every interval was 0.25 ms.
        assert timing["latency_us"] * timing["details"]["calls_per_repeat"] == pytest.approx(250)
    assert report["capture"]["failure"]["kind"] == protocol.CAPTURE


def check_the_profiler(report):
    timings = report["profiler"]["timings"]
    assert len(timings) == 2
    for timing in timings:
        assert timing["latency_us"] == 7.5
        assert timing["details"]["kernels"] == [{"type": "MatMulV2", "blocks": 24}]
    assert "msprof" in report["no msprof"]["failure"]["reason"]
    assert "no kernel_details.csv" in report["no profile"]["failure"]["reason"]
