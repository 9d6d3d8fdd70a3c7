"""The real worker, whose GEMM goes wrong in a chosen way for certain values of m."""

import ctypes
import dataclasses
import os
import re
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import torch

from opperf_ml.measure.device import child, timers
from opperf_ml.measure.workloads import gemm

ENTRY = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import main; main()"
CRASH, HANG, NO_MEMORY, FAULT, POISON, CAPTURE, SPIN = range(101, 108)


def _fail(message):
    raise RuntimeError(message)


def _fail_to_capture():
    @contextmanager
    def graph(_):
        yield
        _fail("Cannot run aclop operators during NPU graph capture")

    backend = SimpleNamespace(runtime=SimpleNamespace(graph=graph), new_graph=object)
    timers.Timer(backend)._by_graph(SimpleNamespace(call_us=1, copies=[()], run=lambda calls: None))


_FAULTS = {
    CRASH: lambda: ctypes.string_at(0),
    HANG: lambda: time.sleep(600),
    NO_MEMORY: lambda: torch.empty(2**55),
    FAULT: lambda: _fail("npuSynchronizeDevice: NPU function error, error code is 507015"),
    POISON: lambda: _fail(
        "The Inner error is reported as above. The process exits for this inner error"
    ),
    CAPTURE: _fail_to_capture,
    SPIN: lambda: re.match(r"(a+)+$", "a" * 60 + "b"),  # Never lets go of the GIL.
}


def main():
    """Serve as a worker. A file "mended" in the folder ends the faults; "wrong" spoils results."""
    folder = Path(os.environ["FAULTS_FOLDER"])
    sound_build = gemm.WORKLOAD.portable

    def build(bench, shape):
        with (folder / "pids").open("a") as pids:
            print(shape["m"], os.getpid(), file=pids)
        is_faulty = shape["m"] in _FAULTS and shape["n"] == shape["k"] == 64
        if is_faulty and not (folder / "mended").exists():
            _FAULTS[shape["m"]]()
        case = sound_build(bench, shape)
        if (folder / "wrong").exists() and shape["dtype"] == "bf16":
            return dataclasses.replace(case, result=lambda output: output.flip(0))
        return case

    gemm.WORKLOAD = dataclasses.replace(gemm.WORKLOAD, portable=build)
    child.main()
