"""From the results that a user gives, to measured runs that can be simulated."""

import logging
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from opperf_ml.core import arguments
from opperf_ml.core.constants import assumed
from opperf_ml.core.errors import DataError, UsageError, counted
from opperf_ml.core.files import PathOrName
from opperf_ml.data.tables.bench_results import (
    BenchResult,
    bench_result,
    is_bench_result,
    read_bench_results,
)
from opperf_ml.simulation.loads import MOST_REQUESTS
from opperf_ml.simulation.scenario import Scenario
from opperf_ml.simulation.sensitivity import Responses, responses
from opperf_ml.step.step_model import StepModel

log = logging.getLogger(__name__)

GivenResult = PathOrName | Mapping[str, Any]

SIMULATE_KEYWORDS = tuple(field.name for field in fields(Scenario) if field.name != "step")
_LATENCIES = ("mean_tpot_ms", "mean_ttft_ms")

_BINDING_SHARE = assumed(
    0.8, "A client whose requests in flight average this share of its limit ran a closed loop."
)
_KEEPING_UP_SHARE = assumed(
    0.7, "A server that began answers at under this share of the requests' rate was overloaded."
)
_MOST_RUNS = 100
_MOST_LATENCY_MS = 1e8
_MOST_BURSTINESS = 1e6  # Gaps are then as good as equal.


@dataclass(frozen=True)
class MeasuredRun:
    name: str
    settings: Mapping[str, Any]  # `simulate`'s keywords.
    tpot_us: float
    ttft_us: float | None
    overload: str = ""  # In words, if it was overloaded.
    assumptions: tuple[str, ...] = ()

    @property
    def fits_ttft(self) -> bool:
        """Whether its TTFT says anything about this deployment's steps."""
        prompts_run_elsewhere = self.settings.get("prefill") or self.settings.get("decode_only")
        return self.ttft_us is not None and not (self.overload or prompts_run_elsewhere)

    def simulated_with(self, step: StepModel) -> Responses:
        with _naming(self.name):
            fleet, traffic = Scenario(step, **self.settings).build()
        return responses(fleet, traffic, self.settings.get("warmup_requests", 0))


def measured_runs(
    step: StepModel, results: GivenResult | Iterable[GivenResult], settings: Mapping[str, Any]
) -> list[MeasuredRun]:
    """`settings` stand for whatever a result does not say."""
    if isinstance(results, str | os.PathLike | Mapping) or not isinstance(results, Iterable):
        results = [results]
    runs = []
    benches: list[BenchResult] = []
    for number, result in enumerate(results, start=1):
        if is_bench_result(result):
            benches.append(bench_result(f"result {number}", result, MOST_REQUESTS))
        elif isinstance(result, Mapping):
            runs.append(_from_keywords(f"result {number}", result, settings))
        elif isinstance(result, str | os.PathLike):
            benches += read_bench_results(arguments.path("results", result), MOST_REQUESTS)
        else:
            raise UsageError(f"result {number} is {result!r:.60}; it must be a path or a dict")
        if len(runs) + len(benches) > _MOST_RUNS:
            raise UsageError(f"there are over {_MOST_RUNS} runs; a few of different loads will do")
    _check_one_model(benches)
    runs += [_from_bench(step, bench, settings) for bench in _distinct(benches)]
    if not runs:
        raise UsageError("there are no results to fit; give at least one")
    return runs


def _check_one_model(benches: Sequence[BenchResult]) -> None:
    named = [bench for bench in benches if bench.model]
    for bench in named:
        if bench.model != named[0].model:
            raise DataError(
                f"{named[0].name} is of {named[0].model!r:.80}, and {bench.name} is of"
                f" {bench.model!r:.80}; a fit is of one deployment"
            )


def _distinct(benches: Sequence[BenchResult]) -> list[BenchResult]:
    """A run that is given twice, as a file and its copy, would narrow the intervals for nothing."""
    by_times: dict[tuple[float, ...], BenchResult] = {}
    for bench in benches:
        first = by_times.setdefault((bench.duration_s, bench.mean_tpot_ms), bench)
        if first is not bench:
            log.warning("warning: %s repeats %s, and is left out", bench.name, first.name)
    return list(by_times.values())


@contextmanager
def _naming(name: str) -> Iterator[None]:
    """Say which result a refusal is about."""
    try:
        yield
    except (UsageError, DataError) as error:
        raise type(error)(f"{name}: {error}") from None


def _from_keywords(
    name: str, result: Mapping[str, Any], settings: Mapping[str, Any]
) -> MeasuredRun:
    with _naming(name):
        arguments.known_keywords(map(str, result), (*SIMULATE_KEYWORDS, *_LATENCIES))
        given = {keyword: value for keyword, value in result.items() if value is not None}
        if "mean_tpot_ms" not in given:
            raise UsageError("it has no `mean_tpot_ms=`, which a fit needs")
        times_us = {
            latency: 1000 * arguments.positive(latency, given.pop(latency), _MOST_LATENCY_MS)
            for latency in _LATENCIES
            if latency in given
        }
    return MeasuredRun(
        name, {**settings, **given}, times_us["mean_tpot_ms"], times_us.get("mean_ttft_ms")
    )


def _from_bench(step: StepModel, bench: BenchResult, settings: Mapping[str, Any]) -> MeasuredRun:
    # The client loads the whole server, and `simulate` would take its load as one replica's.
    keywords: dict[str, Any] = {"replicas": step.dp} if step.dp > 1 else {}
    keywords |= settings
    if bench.accept_length and not step.speculative_tokens:
        raise UsageError(f"{bench.name} was served with draft tokens; give `speculative_tokens=`")
    if bench.accept_length:
        keywords["accept_length"] = bench.accept_length
    run = MeasuredRun(
        name=bench.name,
        settings=keywords,
        tpot_us=1000 * bench.mean_tpot_ms,
        ttft_us=1000 * bench.mean_ttft_ms if bench.mean_ttft_ms else None,
        assumptions=tuple(_assumptions(bench)),
    )
    lengths = {"input_tokens": bench.input_tokens, "output_tokens": bench.output_tokens}
    if concurrency := _concurrency(bench):
        return replace(run, settings=keywords | {"arrivals": lengths, "concurrency": concurrency})
    arrivals = lengths | {"arrival_us": 1e6 * _arrivals_s(bench)}
    return replace(run, settings=keywords | {"arrivals": arrivals}, overload=_overload(bench))


def _concurrency(bench: BenchResult) -> int | None:
    """The requests in flight, if the run was a closed loop."""
    requests = len(bench.input_tokens)
    if bench.start_s is not None and not bench.max_concurrency:
        return None  # Whatever its rate says, the client may have followed a trace's times.
    if bench.rate == math.inf and not bench.ramps_up:
        return min(bench.max_concurrency or requests, requests)
    if not bench.max_concurrency:
        return None
    latency_s = (bench.mean_ttft_ms or 0) / 1000 + _decoding_s(bench)
    mean_in_flight = requests * latency_s / bench.duration_s
    is_binding = mean_in_flight >= _BINDING_SHARE * bench.max_concurrency
    return bench.max_concurrency if is_binding else None


def _decoding_s(bench: BenchResult) -> float:
    """A request's mean time from its first token to its last."""
    return bench.mean_tpot_ms / 1000 * float(bench.output_tokens.mean() - 1)


def _arrivals_s(bench: BenchResult) -> np.ndarray:
    """Where they were not saved, they are drawn as the client draws them."""
    if bench.start_s is not None:
        return bench.start_s
    if bench.ramps_up:
        raise DataError(f"{bench.name} ramps its rate up, so it must be saved in detail")
    requests = len(bench.input_tokens)
    gaps = np.random.default_rng(0).gamma(min(bench.burstiness, _MOST_BURSTINESS), size=requests)
    return gaps.cumsum() / (gaps.sum() or 1) * (requests + bench.failed) / bench.rate


def _overload(bench: BenchResult) -> str:
    """Even a server that keeps up is still decoding after the last request has arrived."""
    if bench.ramps_up or bench.rate == math.inf:
        return ""
    sending_s = (len(bench.input_tokens) + bench.failed) / bench.rate
    if sending_s >= _KEEPING_UP_SHARE * (bench.duration_s - _decoding_s(bench)):
        return ""
    return f"its requests were sent over {sending_s:,.0f} s, and took {bench.duration_s:,.0f} s"


def _assumptions(bench: BenchResult) -> Iterator[str]:
    if not bench.has_each_length:
        yield (
            f"every request has the mean lengths, {bench.input_tokens[0]:,} tokens in and"
            f" {bench.output_tokens[0]:,} out"
        )
    yield "no prompts share a prefix"
    if bench.failed:
        yield f"the {counted(bench.failed, 'failed request')} took none of the server's time"
    if bench.rate == math.inf:
        return
    if _concurrency(bench):
        yield "the limit on concurrency set the pace, and the rate did not"
        return
    if bench.max_concurrency:
        yield "the rate set the pace, and the limit on concurrency did not"
    if bench.start_s is None:
        yield "the times of arrival are drawn at random, at the run's rate"
