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


def run_module(name, *words, **environment):
    command = [sys.executable, "-m", f"tests.measure.{name}", *map(str, words)]
    done = subprocess.run(
        command, cwd=ROOT, env={**os.environ, **environment}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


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
    assert report["wrong"] == [] and report["bound"] > 150
    mc2 = {"npu_moe_distribute_dispatch_v2", "npu_moe_distribute_combine_v2"}
    assert (
        set(report["called"])
        == {name for name in dir(documented_ops) if "npu" in name} - absent | mc2
    )


@pytest.fixture(scope="module")
def importable_wheel(torch_npu_wheel):
    wheel = torch_npu_wheel("2.13.0")
    if not torch.__version__.startswith("2.13."):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            "importing torch-npu 2.13.0 needs torch 2.13"
        )
    return wheel


@pytest.fixture(scope="module")
def stand_in_cann(importable_wheel, tmp_path_factory):
    """A folder of libraries that have CANN's symbols, every one of which reports failure."""
    folder, package = tmp_path_factory.mktemp("cann"), importable_wheel / "torch_npu"
    libraries = [*package.glob("_C*.so"), *package.glob("lib/*.so")]

    def symbols(which):
        listing = subprocess.run(
            ["nm", "-D", which, *libraries], capture_output=True, text=True, check=True
        ).stdout
        return set(re.findall(r"(?m) [A-Za-z] ((?:acl|rt[A-Z]|Msprof|Hccl|_ZN3atb)\w*)$", listing))

    missing = symbols("--undefined-only") - symbols("--defined-only")
    failing = "".join(
        f"long {name}(void) {{ return {int(name not in ('aclGetRecentErrMsg', 'aclrtGetSocName'))}; }}\n"
        for name in missing
    )
    for name, source in {"ascendcl": failing, **dict.fromkeys(EMPTY_LIBRARIES, "")}.items():
        command = ["gcc", "-shared", "-fPIC", "-x", "c", "-", "-o", folder / f"lib{name}.so"]
        subprocess.run(command, input=source, text=True, check=True)
    return folder


def test_a_broken_torch_npu_is_an_error_with_the_cure(run, importable_wheel, monkeypatch):
    monkeypatch.syspath_prepend(importable_wheel)
    outcome = run("doctor", "--json")
    (problem,) = json.loads(outcome.out)["problems"]
    assert (
        outcome.status == 1
        and "libhccl" in problem
        and "set_env.sh" in problem
        and "--device cpu" in problem
    )
    assert (
        "cpu takes eager"
        in run("sample", "--op", "gemm", "--device", "cpu", "--timer", "graph").err
    )


def test_torch_npu_with_no_device_never_moves_to_the_cpu(
    run, importable_wheel, stand_in_cann, monkeypatch, home
):
    monkeypatch.syspath_prepend(importable_wheel)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(stand_in_cann))
    outcome = run("sample", "--op", "gemm")
    assert outcome.status == 2 and "torch sees 0 NPUs" in outcome.err and not home.exists()


def test_the_worker_and_timers_against_the_real_package(importable_wheel, stand_in_cann):
    report = run_module(
        "drive_torch_npu",
        PYTHONPATH=str(importable_wheel),
        LD_LIBRARY_PATH=str(stand_in_cann),
        TORCH_DEVICE_BACKEND_AUTOLOAD="0",
        HCCL_OP_EXPANSION_MODE="AIV",
    )
    info = report["info"]
    assert (info["device"], info["chip"], info["software"]["torch_npu"]) == (
        "npu:0",
        "Ascend910B2",
        "2.13.0",
    )
    assert info["variants"]["collective"] == {"HCCL_OP_EXPANSION_MODE": "AIV"}
    assert "scatter" in info["variants"]["attention"]["variant"]
    assert "already in use" in info["notices"][0] and report["abilities"] == sorted(NPU_ABILITIES)
    timings = report["graph"].get("timings", report["graph"])
    assert len(timings) == len(npu_examples()) and report["graphs"] == [len(timings)] * 2, timings
    for timing in timings + report["eager"]["timings"]:  # Every interval was 0.25 ms.
        assert timing["latency_us"] * timing["details"]["calls_per_repeat"] == pytest.approx(250)
    profiled = [
        (each["latency_us"], each["details"]["kernels"]) for each in report["profiler"]["timings"]
    ]
    assert profiled == [(7.5, [{"type": "MatMulV2", "blocks": 24}])] * 2
    assert "msprof" in report["no msprof"]["failure"]["reason"]
    assert "no kernel_details.csv" in report["no profile"]["failure"]["reason"]
    assert report["capture"]["failure"]["kind"] == protocol.CAPTURE
