"""Each workload's example shapes, completed for a chip."""

from opperf_ml.hardware import find_profile
from opperf_ml.measure.workloads import workload_for
from opperf_ml.ops import FAMILIES

NPU_ABILITIES = frozenset(
    {"nnal", "dsa", "nsa", "recurrent_delta", "chunk_delta", "qkv_norm", "scatter_cache", "cann9"}
)
ONE_DEVICE = [name for name in FAMILIES if name != "collective"]


def complete(op, given, hardware="ascend-910b2"):
    return FAMILIES[op].shape(given, find_profile(hardware))


def npu_examples():
    shapes = [
        (op, complete(op, example)) for op in ONE_DEVICE for example in workload_for(op).examples
    ]
    return [(op, shape) for op, shape in shapes if shape["dtype"] != "fp8"]


def result_of(case):
    return case.result(case.call(*case.operands()))


def distance(got, wanted):
    assert got.shape == wanted.shape
    return float((got.double() - wanted.double()).norm() / wanted.double().norm())
