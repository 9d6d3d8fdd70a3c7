"""Whatever the command does, as Python calls.

Keywords are named as the flags are, with `base` for the chip to start from. Wherever a table is taken, it may be a
path or a DataFrame. Progress goes to the `opperf_ml` logger.
"""

from opperf_ml.workflows._audit import audit
from opperf_ml.workflows._compare import compare
from opperf_ml.workflows._doctor import doctor
from opperf_ml.workflows._evaluate import evaluate
from opperf_ml.workflows._explain import explain
from opperf_ml.workflows._export import export
from opperf_ml.workflows._import import import_files
from opperf_ml.workflows._plan import plan
from opperf_ml.workflows._predict_table import predict_table
from opperf_ml.workflows._sample import sample
from opperf_ml.workflows._status import restore, status
from opperf_ml.workflows._sweep import sweep
from opperf_ml.workflows._train.entry import train
from opperf_ml.workflows._warmup import warmup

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
