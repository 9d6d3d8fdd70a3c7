"""How well a fit explains its runs, and what to say where it cannot be trusted."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from opperf_ml.core.errors import DataError
from opperf_ml.simulation.sensitivity import Responses
from opperf_ml.workflows._fit_runs.results import MeasuredRun

_ABSURD_FACTOR = 30  # A TPOT that is this far off is in another unit, or of another model.
_SUSPECT_FACTOR = 2
_NOTABLE_MISS = {"TPOT": 1.1, "TTFT": 1.3}


@dataclass(frozen=True)
class FittedLatency:
    """One mean latency of one run."""

    run: str
    latency: str  # TPOT or TTFT.
    measured_us: float
    before_us: float
    after_us: float
    is_fitted: bool


def latencies(
    runs: Sequence[MeasuredRun], before: Sequence[Responses], after: Sequence[Responses]
) -> Iterator[FittedLatency]:
    for run, old, new in zip(runs, before, after, strict=True):
        yield FittedLatency(run.name, "TPOT", run.tpot_us, old.tpot.time_us, new.tpot.time_us, True)
        if run.ttft_us:
            yield FittedLatency(
                run.name, "TTFT", run.ttft_us, old.ttft.time_us, new.ttft.time_us, run.fits_ttft
            )


def check_plausible(run: MeasuredRun, before: Responses) -> None:
    simulated_us = before.tpot.time_us
    if not simulated_us:
        raise DataError(f"{run.name}: its answers have one token each, so there is no TPOT to fit")
    if _factor_between(run.tpot_us, simulated_us) > _ABSURD_FACTOR:
        raise DataError(
            f"{run.name}: its TPOT is {run.tpot_us / 1000:.4g} ms, and {simulated_us / 1000:.4g} is"
            " predicted. Check that it is in milliseconds, and is of this model and chip"
        )


def cautions(fitted: Sequence[FittedLatency]) -> Iterator[str]:
    for latency in fitted:
        measured = f"{latency.run}: its {latency.latency} is {latency.measured_us / 1000:,.1f} ms"
        if _was_far_off(latency):
            yield (
                f"{measured}, and {latency.before_us / 1000:,.1f} was predicted. Check that the"
                " model, chip, split and graph mode are the server's, which no fit makes up for"
            )
        if _is_missed(latency):
            yield (
                f"{measured}, and the fit gives {latency.after_us / 1000:,.1f}. The runs may be of"
                " different servers, or may include a warm-up, or the server's limits may differ"
            )


def _was_far_off(latency: FittedLatency) -> bool:
    factor = _factor_between(latency.measured_us, latency.before_us)
    return latency.latency == "TPOT" and factor > _SUSPECT_FACTOR


def _is_missed(latency: FittedLatency) -> bool:
    factor = _factor_between(latency.measured_us, latency.after_us)
    return latency.is_fitted and factor > _NOTABLE_MISS[latency.latency]


def _factor_between(one_us: float, other_us: float) -> float:
    return max(one_us, other_us) / max(min(one_us, other_us), 1e-9)
