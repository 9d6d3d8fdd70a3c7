"""Measuring and training all that one deployment runs, and saying what is still unmeasured."""

import dataclasses
import logging
import os
import time
import warnings
from dataclasses import dataclass, field
from typing import Any

from opperf_ml.core.errors import DataError, NewerBundleError, UnmeasuredWarning, UsageError
from opperf_ml.data.store import Store
from opperf_ml.hardware.host import host_profile
from opperf_ml.llm.config import read_config
from opperf_ml.llm.deployment import Deployment
from opperf_ml.llm.options import DeploymentOptions
from opperf_ml.measure.run.deployment import measure_deployment
from opperf_ml.measure.run.fleet import identify
from opperf_ml.measure.run.open import open_devices
from opperf_ml.measure.run.options import Options
from opperf_ml.ops import FAMILIES
from opperf_ml.step.breakdown import StepPart
from opperf_ml.step.step_model import StepModel
from opperf_ml.tracking import runs
from opperf_ml.tracking.lookup import run_links
from opperf_ml.workflows._arguments import base_bundle
from opperf_ml.workflows._train.one_op import Fitter, Trained
from opperf_ml.workflows._train.rows import TrainingSet

log = logging.getLogger(__name__)

DEFAULT_MINUTES = 20.0
DECODES, CONTEXT, PROMPT = 32, 1024, 1024  # The two steps that are reported.
_FOR_ONE_OP = ("budget", "target_error", "retry_failed")


@dataclass(frozen=True)
class DeploymentOp:
    op: str
    decode_share: float  # Of the step's time on the device.
    prefill_share: float
    unmeasured: list[
        dict[str, str]
    ]  # Each operator of those steps that this run's models do not answer, and why.
    trained: Trained | None


@dataclass(frozen=True)
class TrainedDeployment:
    hardware: str
    decode_us: float
    prefill_us: float
    ops: list[DeploymentOp]
    mlflow_run: str | None
    links: dict[str, str] = field(repr=False)


def train_deployment(
    hardware: str | None, options: Options, fit: Fitter, others: list[str]
) -> TrainedDeployment:
    """`others` names what else the caller gave."""
    if stray := [*others, *(name for name in _FOR_ONE_OP if getattr(options, name))]:
        raise UsageError(
            f"`{stray[0]}=` needs `op=`. A whole deployment is measured for `minutes=`"
        )
    if len(options.tp) > 1:
        raise UsageError("a deployment has one `tp=`; for several, name an `op=`")
    settings, began_at = read_config(options.model or {}), time.time()
    # A wrong config or split is refused before any device is opened.
    Deployment.of(
        settings,
        host_profile(),
        DeploymentOptions(options.tp[0], **{**options.step_options, "dtype": "bf16"}),
    )
    options = dataclasses.replace(options, minutes=options.minutes or DEFAULT_MINUTES)
    with open_devices(FAMILIES["gemm"], options) as fleet:
        profile, store = identify(fleet.info, hardware, fit.home), Store(fit.home.store)
        found = measure_deployment(
            fleet,
            profile,
            store,
            options,
            lambda each: base_bundle(fit.base, fit.home, each, False),
        )
    trained, children = {}, []
    for op, got in found.collected.items():
        try:
            rows = TrainingSet(FAMILIES[op], profile, got.train + got.holdout, "device")
            trained[op], run = fit(rows, time.time() - got.device_s)
            children.append(run)
        except (DataError, NewerBundleError) as error:
            found.reasons.setdefault((op, ""), str(error))
    if not trained:
        raise DataError(
            f"no op got enough shapes to train on; raise `minutes=`. {next(iter(found.reasons.values()))}"
        )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UnmeasuredWarning)  # The result says more.
        step = StepModel(
            settings,
            hardware or profile.name,
            options.tp[0],
            **options.step_options,
            home=fit.home.root,
        )
    batches = [(1 + step.speculative_tokens, CONTEXT)] * DECODES, [(PROMPT, 0)]
    steps = [[part for part in step.breakdown(batch) if part.op] for batch in batches]
    used = [
        op
        for op in FAMILIES
        if op in trained or any(part.op == op for parts in steps for part in parts)
    ]
    ops = [_account(op, steps, trained.get(op), found.reasons) for op in used]
    ops.sort(key=lambda each: -each.decode_share - each.prefill_share)
    run_id = runs.record(
        fit.home, "opperf-ml deployments", _as_run(options, profile.name, ops, children, began_at)
    )
    decode_us, prefill_us = (sum(part.time_us for part in parts) for parts in steps)
    return TrainedDeployment(
        profile.name, decode_us, prefill_us, ops, run_id, run_links(fit.home, run_id)
    )


def _account(
    op: str,
    steps: list[list[StepPart]],
    trained: Trained | None,
    reasons: dict[tuple[str, str], str],
) -> DeploymentOp:
    shares = [
        sum(p.time_us for p in parts if p.op == op) / sum(p.time_us for p in parts)
        for parts in steps
    ]
    unmeasured = {}
    for part in (part for parts in steps for part in parts if part.op == op):
        if not trained or part.source != "model":
            outside = (
                "its sizes are beyond those measured in the time"
                if part.source == "extrapolated"
                else ""
            )
            regime = FAMILIES[op].regime(part.shapes[0])
            why = (
                reasons.get((op, ""))
                or reasons.get((op, regime))
                or outside
                or _stand_in(op, reasons)
            )
            unmeasured[part.name] = {"operator": part.name, "source": part.source, "why": why}
    return DeploymentOp(op, shares[0], shares[1], list(unmeasured.values()), trained)


def _stand_in(op: str, reasons: dict[tuple[str, str], str]) -> str:
    """A like op is priced in place of a kernel that could not be measured, so the reason is under another regime."""
    return next(
        (why for (other, _), why in reasons.items() if other == op),
        "the time ran out before its turn",
    )


def _as_run(
    options: Options,
    hardware: str,
    ops: list[DeploymentOp],
    children: list[runs.Run],
    began_at: float,
) -> runs.Run:
    errors = {each.op: each.trained.mape_pct for each in ops if each.trained}
    weights = {each.op: each.decode_share + each.prefill_share for each in ops if each.trained}
    overall = sum(errors[op] * weight for op, weight in weights.items()) / (
        sum(weights.values()) or 1
    )
    model = os.fspath(options.model) if isinstance(options.model, str | os.PathLike) else "a dict"
    table: dict[str, list[Any]] = {
        **{
            name: [getattr(each, name) for each in ops]
            for name in ("op", "decode_share", "prefill_share")
        },
        "mape_pct": [errors.get(each.op) for each in ops],
        "unmeasured": [
            "; ".join("{operator}: {why}".format(**one) for one in each.unmeasured) for each in ops
        ],
    }
    return runs.Run(
        name=f"{overall:.1f}% {os.path.basename(model.rstrip('/'))} on {hardware}",
        parameters={
            "model": model,
            "hardware": hardware,
            "tp": options.tp[0],
            "minutes": options.minutes,
        }
        | options.step_options,
        metrics={"mape_pct": overall, **{f"{op}/mape_pct": error for op, error in errors.items()}},
        children=children,
        began_at=began_at,
        table=table,
    )
