"""What is timed for each op family.

To make a family measurable, add a module of the family's name here, and give it a `WORKLOAD`.
Nothing else has to list it. `Workload` says what it must provide, and has an example. The modules
that are named after no family hold parts of workloads.
"""

import importlib
from importlib.util import find_spec

from opperf_ml.core.errors import DeviceError
from opperf_ml.measure.workloads.bench import Bench
from opperf_ml.measure.workloads.workload import Case, Workload

__all__ = ["Bench", "Case", "Workload", "workload_for"]


def workload_for(op: str) -> Workload:
    """Find the workload of an op family.

    Args:
        op: The family's name.

    Returns:
        The `WORKLOAD` of the module of that name.

    Raises:
        DeviceError: If the family has no workload.
    """
    module_name = f"{__name__}.{op}"
    module = importlib.import_module(module_name) if find_spec(module_name) else None
    workload = getattr(module, "WORKLOAD", None)
    if not isinstance(workload, Workload):
        raise DeviceError(
            f"{op} has no workload, so it cannot be measured. "
            f"Define WORKLOAD = Workload(...) in opperf_ml/measure/workloads/{op}.py"
        )
    return workload
