"""Whatever the command does, as Python calls, and the types of their results.

Keywords are named as the flags are, with `base` for the chip to start from. Wherever a
table is taken, it may be a path or a DataFrame. Progress goes to the `opperf_ml` logger.
"""

from opperf_ml.workflows._audit.entry import audit
from opperf_ml.workflows._audit.results import (
    Audited,
    AuditedKernel,
    ComparedPart,
    ComparedStep,
    KernelTime,
    Padding,
    RangedKernel,
)
from opperf_ml.workflows._compare.entry import ChangedShape, Compared, ComparedGroup, compare
from opperf_ml.workflows._define import Defined, define
from opperf_ml.workflows._doctor import Diagnosis, doctor
from opperf_ml.workflows._evaluate import Evaluated, evaluate
from opperf_ml.workflows._evaluate_steps import EvaluatedSteps
from opperf_ml.workflows._explain.entry import explain
from opperf_ml.workflows._explain.results import (
    Cliff,
    CoreUse,
    ExplainedStage,
    Explanation,
    MeasuredShape,
    Rates,
    WorkTerm,
)
from opperf_ml.workflows._export import (
    ExportedDatabase,
    ExportedRows,
    ExportedSteps,
    ExportedVariants,
    export,
)
from opperf_ml.workflows._fit_runs.entry import fit_runs
from opperf_ml.workflows._import import AssumedRows, Imported, SkippedRows, TakenRows, import_files
from opperf_ml.workflows._memory import memory
from opperf_ml.workflows._plan.entry import plan
from opperf_ml.workflows._plan.results import (
    Candidate,
    FleetCandidate,
    FleetPlan,
    Plan,
    PrefillPool,
)
from opperf_ml.workflows._predict_table import Answered, predict_table
from opperf_ml.workflows._repair import Repaired, repair
from opperf_ml.workflows._restore import Restored, restore
from opperf_ml.workflows._sample import DryRun, Sampled, StoppedEarly, sample
from opperf_ml.workflows._status import Status, StoredModel, StoredRows, status
from opperf_ml.workflows._sweep import Swept, sweep
from opperf_ml.workflows._train.deployment import DeploymentOp, TrainedDeployment
from opperf_ml.workflows._train.entry import train
from opperf_ml.workflows._train.one_op import Trained
from opperf_ml.workflows._warmup import warmup

__all__ = [
    "Answered",
    "AssumedRows",
    "Audited",
    "AuditedKernel",
    "Candidate",
    "ChangedShape",
    "Cliff",
    "Compared",
    "ComparedGroup",
    "ComparedPart",
    "ComparedStep",
    "CoreUse",
    "Defined",
    "DeploymentOp",
    "Diagnosis",
    "DryRun",
    "Evaluated",
    "EvaluatedSteps",
    "ExplainedStage",
    "Explanation",
    "ExportedDatabase",
    "ExportedRows",
    "ExportedSteps",
    "ExportedVariants",
    "FleetCandidate",
    "FleetPlan",
    "Imported",
    "KernelTime",
    "MeasuredShape",
    "Padding",
    "Plan",
    "PrefillPool",
    "RangedKernel",
    "Rates",
    "Repaired",
    "Restored",
    "Sampled",
    "SkippedRows",
    "Status",
    "StoppedEarly",
    "StoredModel",
    "StoredRows",
    "Swept",
    "TakenRows",
    "Trained",
    "TrainedDeployment",
    "WorkTerm",
    "audit",
    "compare",
    "define",
    "doctor",
    "evaluate",
    "explain",
    "export",
    "fit_runs",
    "import_files",
    "memory",
    "plan",
    "predict_table",
    "repair",
    "restore",
    "sample",
    "status",
    "sweep",
    "train",
    "warmup",
]
