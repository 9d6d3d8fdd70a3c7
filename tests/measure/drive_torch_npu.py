"""Run the worker's Ascend path against the real `import torch_npu`, with no device.

Only the functions that would reach a device are replaced, each by a mock with the real signature.
"""

import json
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from opperf_ml.measure.device import backends, child, profiling
from opperf_ml.measure.workloads import Bench
from tests.measure.examples import npu_examples
from tests.measure.meta_ops import MetaOps

PROPERTIES = {"name": "Ascend910B2", "cube_core_num": 24, "L2_cache_size": 2**20}
CALLS_PER_CASE = 30


def without_a_device(stack, torch_npu):
    npu, mocks = torch_npu.npu, {}
    assert all(hasattr(torch_npu._C._NPUDeviceProperties, name) for name in PROPERTIES)
    answers = {
        (npu, "device_count"): 1,
        (npu, "get_soc_version"): 221,
        (npu, "get_device_properties"): SimpleNamespace(**PROPERTIES),
        (npu, "mem_get_info"): (2**35, 2**36),
        (npu.Event, "elapsed_time"): 0.25,
        **dict.fromkeys(
            [(npu, "set_device"), (npu, "synchronize"), (npu, "empty_cache"), (npu.Event, "record")]
        ),
    }
    for (owner, name), answer in answers.items():
        mocks[name] = stack.enter_context(
            mock.patch.object(owner, name, autospec=True, return_value=answer)
        )
    for name in ("NPUGraph", "graph"):
        mocks[name] = stack.enter_context(mock.patch.object(npu, name, autospec=True))
    mocks["graph"].return_value.__exit__.return_value = False
    stack.enter_context(
        mock.patch.object(backends, "Bench", lambda _, ops, held: Bench("meta", MetaOps(ops), held))
    )
    return mocks


def recording(cases):
    """Builds the real profiler settings, and leaves the file that a device would."""
    real = profiling.new_profile

    @contextmanager
    def new_profile(profiler, folder):
        with mock.patch.object(
            profiler, "profile", autospec=True
        ):  # Making one initialises the device.
            real(profiler, folder)
        yield
        output = Path(folder) / "host_1_ascend_pt" / "ASCEND_PROFILER_OUTPUT"
        output.mkdir(parents=True)
        kinds = ["Cosh"] + ["Sinh", "MatMulV2", "Cosh"] * cases * CALLS_PER_CASE
        rows = "".join(f"{kind},{start}\t,7.5,24\n" for start, kind in enumerate(kinds))
        (output / "kernel_details.csv").write_text(
            "Type,Start Time(us),Duration(us),Block Num\n" + rows
        )

    return mock.patch.object(profiling, "new_profile", new_profile)


def main():
    handler, report = child.Handler(), {}
    sizes = {"cache": "cold", "moved_bytes": 2**20, "memory_bytes": 2**20}
    jobs = [{"op": op, "shape": shape, **sizes} for op, shape in npu_examples()]

    def measure(timer, jobs):
        return handler({"do": "measure", "jobs": [{**job, "timer": timer} for job in jobs]})

    with ExitStack() as stack:
        mocks = without_a_device(stack, backends.import_torch_npu())
        stack.enter_context(mock.patch("opperf_ml.measure.device.timers._WARM_UPS", 1))
        stack.enter_context(mock.patch("opperf_ml.measure.device.timers._MOST_CALLS", 2))
        report["info"] = handler({"do": "open", "device": "auto"})
        report["abilities"] = sorted(handler._backend.bench.abilities)
        report["graph"], report["eager"] = measure("graph", jobs), measure("eager", jobs[:1])
        report["graphs"] = [
            mocks["NPUGraph"].call_count,
            mocks["NPUGraph"].return_value.reset.call_count,
        ]
        report["no msprof"] = measure("profiler", jobs[:1])
        stack.enter_context(mock.patch("shutil.which"))
        with recording(2):
            report["profiler"] = measure("profiler", jobs[:2])
        with mock.patch.object(profiling, "new_profile"):
            report["no profile"] = measure("profiler", jobs[:1])
        mocks["graph"].return_value.__exit__.side_effect = RuntimeError("207008")
        report["capture"] = measure("graph", jobs[:1])
    print(json.dumps(report))


if __name__ == "__main__":
    main()
