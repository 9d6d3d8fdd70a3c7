import numpy as np
import pytest

from opperf_ml.core.dtypes import DTYPES
from opperf_ml.hardware import find_profile
from opperf_ml.measure.workloads import workload_for
from opperf_ml.ops import FAMILIES
from tests.measure.test_npu_workloads import NPU

NARROW = [name for name, dtype in DTYPES.items() if dtype.matrix_format]


@pytest.mark.parametrize("op", [op for op, family in FAMILIES.items() if "dtype" in family.names])
def test_a_workload_says_that_it_cannot_run_a_narrow_type(op):
    family = FAMILIES[op]
    columns = family.grid(np.random.default_rng(0), 1)
    sizes = {name: column[0].item() for name, column in columns.items()}
    for dtype in NARROW:
        shape = family.shape(sizes | {"dtype": dtype}, find_profile("ascend-910b2"))
        assert "this device runs the op in" in workload_for(op).objection(NPU, shape)
