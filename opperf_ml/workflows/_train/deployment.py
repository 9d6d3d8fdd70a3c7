"""Measuring and training all that one deployment runs, and saying what is still unmeasured.

The result describes two typical steps, a decode and a prefill, as the new models predict them.
"""

import dataclasses
import os
import time
import warnings
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from opperf_ml.core.errors import DataError, NewerBundleError, UnmeasuredWarning, UsageError
from opperf_ml.hardware.host import host_profile
from opperf_ml.llm.config import read_config
from opperf_ml.measure.run.deployment import (
    EVERY_REGIME,
    DeploymentRows,
    Reasons,
    measure_deployment,
)
from opperf_ml.measure.run.opening import open_setup
from opperf_ml.measure.run.options import MeasuringOptions
from opperf_ml.ops import FAMILIES
from opperf_ml.step.breakdown import StepPart
from opperf_ml.step.step_model import StepModel
from opperf_ml.tracking import runs
from opperf_ml.tracking.lookup import run_links
from opperf_ml.workflows._arguments import base_bundle
from opperf_ml.workflows._train.one_op import Trained, Trainer
from opperf_ml.workflows._train.rows import TrainingSet

DEFAULT_MINUTES = 20.0
# The two typical steps: this many decodes at this context, and one prompt of this many tokens.
DECODE_REQUESTS = 32
DECODE_CONTEXT = 1024
PROMPT_TOKENS = 1024


@dataclass(frozen=True)
class DeploymentOp:
    """One op's part in a trained deployment.

    Attributes:
        op: The op's name.
        decode_share: Its share of the device's time in the typical decode step.
        prefill_share: Its share of the device's time in the typical prefill step.
        unmeasured: Its operators in those steps that this run's models do not answer for. Each
            has the `operator`'s name, the `source` of its time, and `why` it is unmeasured.
        trained: Its new model, or None if it got none.
    """

    op: str
    decode_share: float
    prefill_share: float
    unmeasured: list[dict[str, str]]
    trained: Trained | None


@dataclass(frozen=True)
class TrainedDeployment:
    """What `train` made of all the ops that one deployment runs.

    Attributes:
        hardware: The chip's name.
        decode_us: The device's time for a step of 32 decodes at a context of 1,024 tokens.
        prefill_us: The device's time for one prompt of 1,024 tokens.
        ops: Each op that those steps run or that was trained, the weightiest first.
        mlflow_run: The id of the MLflow run, which has a child run for each trained op.
        links: Addresses in MLflow's UI, by name.
    """

    hardware: str
    decode_us: float
    prefill_us: float
    ops: list[DeploymentOp]
    mlflow_run: str | None
    links: dict[str, str] = field(repr=False)


class _TypicalSteps(NamedTuple):
    """The parts of the two typical steps that run on the device."""

    decode: list[StepPart]
    prefill: list[StepPart]


def train_deployment(
    hardware_name: str | None, options: MeasuringOptions, trainer: Trainer
) -> TrainedDeployment:
    """Measure the ops of `options.model`, train each, and log them under one MLflow run."""
    if len(options.tp) > 1:
        raise UsageError("a deployment has one `tp=`; for several, name an `op=`")
    config = read_config(options.model or {})
    began_at = time.time()
    # A wrong config or split is refused before any device is opened, so on a stand-in chip.
    dataclasses.replace(options, dtype="bf16").deployments(host_profile())

    options = dataclasses.replace(options, minutes=options.minutes or DEFAULT_MINUTES)
    base_of = partial(base_bundle, trainer.base, trainer.home, needed=False)
    with open_setup(FAMILIES["gemm"], hardware_name, trainer.home, options) as setup:
        measured = measure_deployment(setup, base_of)
    trained, op_runs = _train_ops(measured, trainer)

    chip = setup.hardware.name
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UnmeasuredWarning)  # The result says more.
        step_model = StepModel(
            config,
            hardware_name or chip,
            tp=options.tp[0],
            home=trainer.home.root,
            **options.step_options,
        )
    steps = _typical_steps(step_model)
    ops = _describe_ops(steps, trained, measured.reasons)
    run = dataclasses.replace(_as_run(options, chip, ops), children=op_runs, began_at=began_at)
    run_id = runs.record(trainer.home, "opperf-ml deployments", run)
    return TrainedDeployment(
        hardware=chip,
        decode_us=_total_us(steps.decode),
        prefill_us=_total_us(steps.prefill),
        ops=ops,
        mlflow_run=run_id,
        links=run_links(trainer.home, run_id),
    )


def _train_ops(
    measured: DeploymentRows, trainer: Trainer
) -> tuple[dict[str, Trained], list[runs.Run]]:
    """Train each measured op. Where that fails, the cause is added to `measured.reasons`."""
    trained = {}
    op_runs = []
    for op, collected in measured.collected.items():
        training_set = TrainingSet.from_device(FAMILIES[op], collected)
        began_at = time.time() - collected.device_s  # Its run's duration includes the measuring.
        try:
            trained[op], run = trainer.train(training_set, began_at)
        except (DataError, NewerBundleError) as error:
            measured.reasons.setdefault((op, EVERY_REGIME), str(error))
        else:
            op_runs.append(run)
    if not trained:
        first_reason = next(iter(measured.reasons.values()))
        raise DataError(f"no op got enough shapes to train on; raise `minutes=`. {first_reason}")
    return trained, op_runs


def _typical_steps(step_model: StepModel) -> _TypicalSteps:
    decodes = [(1 + step_model.speculative_tokens, DECODE_CONTEXT)] * DECODE_REQUESTS
    prompt = [(PROMPT_TOKENS, 0)]
    return _TypicalSteps(
        decode=[part for part in step_model.breakdown(decodes) if part.op],
        prefill=[part for part in step_model.breakdown(prompt) if part.op],
    )


def _describe_ops(
    steps: _TypicalSteps, trained: dict[str, Trained], reasons: Reasons
) -> list[DeploymentOp]:
    ops = []
    for op in FAMILIES:
        in_decode = [part for part in steps.decode if part.op == op]
        in_prefill = [part for part in steps.prefill if part.op == op]
        parts = in_decode + in_prefill
        if op not in trained and not parts:
            continue
        # Any source but "model" is unmeasured, and so is a model that this run did not train.
        unmeasured = [part for part in parts if op not in trained or part.source != "model"]
        description = DeploymentOp(
            op=op,
            decode_share=_total_us(in_decode) / _total_us(steps.decode),
            prefill_share=_total_us(in_prefill) / _total_us(steps.prefill),
            unmeasured=_explain_unmeasured(op, unmeasured, reasons),
            trained=trained.get(op),
        )
        ops.append(description)
    return sorted(ops, key=_weight, reverse=True)


def _explain_unmeasured(op: str, parts: list[StepPart], reasons: Reasons) -> list[dict[str, str]]:
    """One entry for each operator, though it may be in both steps."""
    by_name = {part.name: part for part in parts}
    return [
        {"operator": name, "source": part.source, "why": _why_unmeasured(op, part, reasons)}
        for name, part in by_name.items()
    ]


def _why_unmeasured(op: str, part: StepPart, reasons: Reasons) -> str:
    regime = FAMILIES[op].regime(part.shapes[0])
    recorded = reasons.get((op, EVERY_REGIME)) or reasons.get((op, regime))
    if recorded:
        return recorded
    if part.source == "extrapolated":
        return "its sizes are beyond those measured in the time"
    # A like op is priced in place of a kernel that could not be measured, so the reason may be
    # under another regime.
    for (reason_op, _), reason in reasons.items():
        if reason_op == op:
            return reason
    if part.source == "assumed":
        return "its time rests on an assumed constant"
    return "the time ran out before its turn"


def _as_run(options: MeasuringOptions, chip: str, ops: list[DeploymentOp]) -> runs.Run:
    """The deployment's MLflow run. Its error is the ops' mean, by their shares of the steps."""
    errors_pct = {entry.op: entry.trained.mape_pct for entry in ops if entry.trained}
    weights = {entry.op: _weight(entry) for entry in ops if entry.trained}
    weighted_sum = sum(errors_pct[op] * weight for op, weight in weights.items())
    mape_pct = weighted_sum / (sum(weights.values()) or 1)
    metrics = {"mape_pct": mape_pct}
    for op, error_pct in errors_pct.items():
        metrics[f"{op}/mape_pct"] = error_pct

    model = os.fspath(options.model) if isinstance(options.model, str | os.PathLike) else "a dict"
    return runs.Run(
        name=f"{mape_pct:.1f}% {os.path.basename(model.rstrip('/'))} on {chip}",
        parameters={
            "model": model,
            "hardware": chip,
            "tp": options.tp[0],
            "minutes": options.minutes,
            **options.step_options,
        },
        metrics=metrics,
        table=_as_table(ops),
    )


def _as_table(ops: list[DeploymentOp]) -> dict[str, list[Any]]:
    return {
        "op": [entry.op for entry in ops],
        "decode_share": [entry.decode_share for entry in ops],
        "prefill_share": [entry.prefill_share for entry in ops],
        "mape_pct": [entry.trained.mape_pct if entry.trained else None for entry in ops],
        "unmeasured": [_unmeasured_text(entry) for entry in ops],
    }


def _unmeasured_text(entry: DeploymentOp) -> str:
    return "; ".join(f"{gap['operator']}: {gap['why']}" for gap in entry.unmeasured)


def _weight(entry: DeploymentOp) -> float:
    return entry.decode_share + entry.prefill_share


def _total_us(parts: list[StepPart]) -> float:
    return sum(part.time_us for part in parts)
