"""Each workload's example shapes, completed for a chip."""

from opperf_ml.hardware import find_profile
from opperf_ml.measure.workloads import workload_for
from opperf_ml.ops import FAMILIES

NPU_ABILITIES = frozenset(
    {"nnal", "dsa", "nsa", "recurrent_delta", "chunk_delta", "qkv_norm", "scatter_cache", "cann9"}
)
ONE_DEVICE_OPS = [name for name in FAMILIES if name != "collective"]


def complete(op, fields, hardware="ascend-910b2"):
    return FAMILIES[op].shape(fields, find_profile(hardware))


def npu_examples():
    """Every (op, shape) among the examples that one NPU can run."""
    examples = []
    for op in ONE_DEVICE_OPS:
        shapes = [complete(op, fields) for fields in workload_for(op).examples]
        examples += [(op, shape) for shape in shapes if shape["dtype"] != "fp8"]
    return examples


def relative_error(result, expected):
    assert result.shape == expected.shape
    return float((result.double() - expected.double()).norm() / expected.double().norm())
