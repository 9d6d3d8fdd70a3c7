"""Whatever the command does, as Python calls.

Keywords are named as the flags are, with `base` for the chip to start from. Wherever a table is taken, it may be a
path or a DataFrame. Progress goes to the `opperf_ml` logger.
"""

from opperf_ml.workflows.auditing import audit
from opperf_ml.workflows.checkup import doctor
from opperf_ml.workflows.comparing import compare
from opperf_ml.workflows.evaluating import evaluate
from opperf_ml.workflows.explaining import explain
from opperf_ml.workflows.exporting import export
from opperf_ml.workflows.importing import import_files
from opperf_ml.workflows.inventory import restore, status
from opperf_ml.workflows.measuring import sample
from opperf_ml.workflows.planning import plan
from opperf_ml.workflows.predicting import predict_table
from opperf_ml.workflows.sweeping import sweep
from opperf_ml.workflows.training import train
from opperf_ml.workflows.warming import warmup

__all__ = [
    "audit",
    "compare",
    "doctor",
    "evaluate",
    "explain",
    "export",
    "import_files",
    "plan",
    "predict_table",
    "restore",
    "sample",
    "status",
    "sweep",
    "train",
    "warmup",
]
