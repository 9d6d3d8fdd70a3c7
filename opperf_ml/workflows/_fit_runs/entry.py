"""`fit_runs`: correct a step model with the results of serving benchmarks."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from opperf_ml.core import arguments
from opperf_ml.core.errors import UsageError
from opperf_ml.core.files import PathOrName
from opperf_ml.step.correction.file import check_replaceable
from opperf_ml.step.correction.kalman import Correction
from opperf_ml.step.correction.run_prior import run_prior
from opperf_ml.step.posteriors import with_correction
from opperf_ml.step.step_model import StepModel
from opperf_ml.workflows._fit_runs import report, search
from opperf_ml.workflows._fit_runs.report import FittedLatency
from opperf_ml.workflows._fit_runs.results import GivenResult, MeasuredRun, measured_runs

log = logging.getLogger(__name__)

# The keywords of `simulate` that describe the server, of which a result file says nothing.
SERVER_SETTINGS = (
    "replicas",
    "router",
    "max_batch_tokens",
    "max_requests",
    "memory_share",
    "chunked_prefill",
    "prefix_caching",
    "async_scheduling",
    "accept_length",
)


@dataclass(frozen=True)
class FittedRuns:
    step: StepModel
    latencies: list[FittedLatency]
    assumptions: list[str]
    warnings: list[str]


def fit_runs(
    step: StepModel,
    results: GivenResult | Iterable[GivenResult],
    *,
    out: PathOrName | None = None,
    **server_settings: Any,
) -> StepModel:
    """Fit a step model to benchmarks of its deployment, so that other loads come out right.

    One run is enough, and a light one and a heavy one are best. What was assumed of the runs, and
    any that the fit cannot explain, is logged.

    Args:
        step: The deployment that was measured. It is not changed, and the fit does not build on
            any correction that it has.
        results: One result or several. Each is the path of a file with what `vllm bench serve`
            saved or printed, or such a result as a dict, or a dict of `simulate`'s keywords with
            `mean_tpot_ms` and, if known, `mean_ttft_ms`.
        out: Also save the correction to this file.
        **server_settings: `simulate`'s keywords for the server, where a result does not give them:
            `replicas`, `router`, `max_batch_tokens`, `max_requests`, `memory_share`,
            `chunked_prefill`, `prefix_caching`, `async_scheduling` and `accept_length`.

    Returns:
        A new step model. Its simulations have the fit's intervals, and its `save_correction`
        keeps what was fitted.

    Raises:
        UsageError: An argument is invalid, or a run cannot be simulated on this deployment.
        DataError: A file cannot be read, or a result cannot be of this deployment.

    Example:
        >>> from opperf_ml import StepModel, simulate, workflows
        >>> step = StepModel("examples/small-model", "ascend-910b2", tp=2, engine="vllm")
        >>> load = dict(concurrency=8, input_tokens=512, output_tokens=128)
        >>> measured_ms = 1.3 * simulate(step, **load).mean_tpot_us / 1000
        >>> fitted = workflows.fit_runs(step, [dict(load, mean_tpot_ms=measured_ms)])
        >>> round(simulate(fitted, **load).mean_tpot_us / 1000 / measured_ms, 1)
        1.0
    """
    arguments.known_keywords(server_settings, SERVER_SETTINGS, fit_runs)
    fitted = fit_and_report(step, results, out, server_settings)
    for assumption in fitted.assumptions:
        log.info("assumed: %s", assumption)
    return fitted.step


def fit_and_report(
    step: StepModel,
    results: GivenResult | Iterable[GivenResult],
    out: PathOrName | None,
    server_settings: Mapping[str, Any],
) -> FittedRuns:
    if not isinstance(step, StepModel):
        raise UsageError(f"`step=` is {step!r:.60}; it must be a StepModel")
    if out is not None:
        check_replaceable(arguments.path("out", out))
    settings = {name: value for name, value in server_settings.items() if value is not None}
    runs = measured_runs(step, results, settings)

    uncorrected = with_correction(step, Correction())
    before = [run.simulated_with(uncorrected) for run in runs]
    for run, responses in zip(runs, before, strict=True):
        report.check_plausible(run, responses)
    fitted, after = search.fit(uncorrected, runs, before, run_prior())
    if out is not None:
        fitted.save_correction(out)

    latencies = list(report.latencies(runs, before, after))
    warnings = [*_cautions_of_the_input(step, runs), *report.cautions(latencies)]
    for warning in warnings:
        log.warning("warning: %s", warning)
    return FittedRuns(fitted, latencies, _assumptions(runs), warnings)


def _cautions_of_the_input(step: StepModel, runs: Sequence[MeasuredRun]) -> Iterator[str]:
    if step._correction.has_learned:
        yield "the step model had a correction already, which the fit leaves out"
    for run in runs:
        if run.overload:
            yield f"{run.name} was overloaded, so its TTFT is not fitted: {run.overload}"
        if step.speculative_tokens and "accept_length" not in run.settings:
            yield (
                f"{run.name} has no `accept_length=`, so drafts are taken as never accepted, and"
                " the fit makes the steps too quick to make up for that"
            )


def _assumptions(runs: Sequence[MeasuredRun]) -> list[str]:
    """Each is said once, with its runs unless it holds for all."""
    names_by_assumption: dict[str, list[str]] = {}
    for run in runs:
        for assumption in run.assumptions:
            names_by_assumption.setdefault(assumption, []).append(run.name)
    return [
        assumption if len(names) == len(runs) else f"in {' and '.join(names)}, {assumption}"
        for assumption, names in names_by_assumption.items()
    ]
