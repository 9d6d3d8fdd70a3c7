"""Run the worker's Ascend path against the real `import torch_npu`, and print a report.

There is no device. Only the functions that would reach one are replaced, each by a mock with the
real signature.
"""

import json
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from opperf_ml.measure.device import child, profiling, timers, torch_devices
from opperf_ml.measure.workloads import Bench
from tests.measure.examples import npu_examples
from tests.measure.meta_ops import MetaOps

PROPERTIES = {"name": "Ascend910B2", "cube_core_num": 24, "L2_cache_size": 2**20}
CALLS_PER_CASE = 30


def mock_the_device(stack, torch_npu):
    npu = torch_npu.npu
    assert all(hasattr(torch_npu._C._NPUDeviceProperties, name) for name in PROPERTIES)
    answers = {
        (npu, "device_count"): 1,
        (npu, "get_soc_version"): 221,
        (npu, "get_device_properties"): SimpleNamespace(**PROPERTIES),
        (npu, "mem_get_info"): (2**35, 2**36),
        (npu, "set_device"): None,
        (npu, "synchronize"): None,
        (npu, "empty_cache"): None,
        (npu.Event, "elapsed_time"): 0.25,
        (npu.Event, "record"): None,
    }
    for (owner, name), answer in answers.items():
        stack.enter_context(mock.patch.object(owner, name, autospec=True, return_value=answer))
    for name in ("NPUGraph", "graph"):
        stack.enter_context(mock.patch.object(npu, name, autospec=True))
    npu.graph.return_value.__exit__.return_value = False

    def meta_bench(device, ops, abilities):
        return Bench("meta", MetaOps(ops), abilities)

    stack.enter_context(mock.patch.object(torch_devices, "Bench", meta_bench))


def mock_a_profile(case_count):
    """Build the real profiler settings, and leave the file that a device would."""
    real_new_profile = profiling.new_profile

    @contextmanager
    def new_profile(profiler, folder):
        # Making a real profile would initialise the device.
        with mock.patch.object(profiler, "profile", autospec=True):
            real_new_profile(profiler, folder)
        yield
        output = Path(folder) / "host_1_ascend_pt" / "ASCEND_PROFILER_OUTPUT"
        output.mkdir(parents=True)
        kernels = ["Cosh"] + ["Sinh", "MatMulV2", "Cosh"] * case_count * CALLS_PER_CASE
        header = "Type,Start Time(us),Duration(us),Block Num\n"
        rows = "".join(f"{kernel},{start}\t,7.5,24\n" for start, kernel in enumerate(kernels))
        (output / "kernel_details.csv").write_text(header + rows)

    return mock.patch.object(profiling, "new_profile", new_profile)


def measure(handler, timer, examples):
    method = {"timer": timer, "cache": "cold", "moved_bytes": 2**20, "memory_bytes": 2**20}
    jobs = [{"op": op, "shape": shape, **method} for op, shape in examples]
    return handler({"do": "measure", "jobs": jobs})


def drive(npu):
    """Put the worker through each timer, and each way that a timer fails."""
    handler = child.Handler()
    examples = npu_examples()
    report = {}
    report["info"] = handler({"do": "open", "device": "auto"})
    report["abilities"] = sorted(handler._device.bench.abilities)
    report["graph"] = measure(handler, "graph", examples)
    report["eager"] = measure(handler, "eager", examples[:1])
    report["graphs made"] = npu.NPUGraph.call_count
    report["graphs reset"] = npu.NPUGraph.return_value.reset.call_count
    report["no msprof"] = measure(handler, "profiler", examples[:1])
    with mock.patch("shutil.which"):
        with mock_a_profile(case_count=2):
            report["profiler"] = measure(handler, "profiler", examples[:2])
        with mock.patch.object(profiling, "new_profile"):
            report["no profile"] = measure(handler, "profiler", examples[:1])
    npu.graph.return_value.__exit__.side_effect = RuntimeError("207008")
    report["capture"] = measure(handler, "graph", examples[:1])
    return report


def main():
    torch_npu = torch_devices.import_torch_npu()
    with ExitStack() as stack:
        mock_the_device(stack, torch_npu)
        stack.enter_context(mock.patch.object(timers, "_MOST_WARM_UPS", 1))
        stack.enter_context(mock.patch.object(timers, "_MOST_CALLS", 2))
        report = drive(torch_npu.npu)
    print(json.dumps(report))


if __name__ == "__main__":
    main()
