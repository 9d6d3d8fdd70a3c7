"""What is recorded of a run, and the figures that sum it up."""

import math
from dataclasses import dataclass, field

import numpy as np

from opperf_ml.simulation.batch import Request, Stretch, TokenCounts
from opperf_ml.simulation.traffic import Traffic


@dataclass(frozen=True)
class Figures:
    """The latency and throughput of a run.

    TTFT is the time from a request's arrival to its first token. TPOT is its mean time for each
    later token. Statistics are over requests. Answers of one token have no TPOT, and if there are
    no others, TPOT is given as 0.

    Attributes:
        mean_ttft_us: The mean TTFT.
        median_ttft_us: The median TTFT.
        p99_ttft_us: The TTFT that 99% of the requests are within.
        mean_tpot_us: The mean TPOT.
        median_tpot_us: The median TPOT.
        p99_tpot_us: The TPOT that 99% of the requests are within.
        output_tokens_per_s: Tokens generated a second, from the first arrival to the last token.
        requests_per_s: Requests finished a second, over the same time.
    """

    mean_ttft_us: float
    median_ttft_us: float
    p99_ttft_us: float
    mean_tpot_us: float
    median_tpot_us: float
    p99_tpot_us: float
    output_tokens_per_s: float
    requests_per_s: float


def best_and_worst(*runs: Figures) -> tuple[Figures, Figures]:
    """Return each figure's best value among the runs, and its worst."""
    best = {}
    worst = {}
    for name in vars(runs[0]):
        values = [getattr(figures, name) for figures in runs]
        more_is_better = name.endswith("_per_s")
        best[name] = max(values) if more_is_better else min(values)
        worst[name] = min(values) if more_is_better else max(values)
    return Figures(**best), Figures(**worst)


class RequestLog:
    """Each request's times. `record` listens for finished requests."""

    def __init__(self, traffic: Traffic) -> None:
        self.arrival_us = np.full(len(traffic), np.nan)
        self.first_token_us = np.full(len(traffic), np.nan)
        self.last_token_us = np.full(len(traffic), np.nan)
        self.preemptions = 0
        self._output_tokens = traffic.output_tokens

    def record(self, request: Request) -> None:
        self.arrival_us[request.number] = request.arrival_us
        self.first_token_us[request.number] = request.first_token_us
        self.last_token_us[request.number] = request.last_token_us
        self.preemptions += request.preemptions

    @property
    def duration_us(self) -> float:
        """The time from the first arrival to the last token."""
        return float(self.last_token_us.max() - self.arrival_us[0])

    def figures(self, slowdown: float = 1.0) -> Figures:
        """Sum up the run, with every time multiplied by `slowdown`."""
        ttft_us = slowdown * (self.first_token_us - self.arrival_us)
        tpot_us = self._tpot_us(slowdown)
        seconds = max(slowdown * self.duration_us, 1.0) / 1e6
        return Figures(
            mean_ttft_us=float(np.mean(ttft_us)),
            median_ttft_us=float(np.median(ttft_us)),
            p99_ttft_us=float(np.quantile(ttft_us, 0.99)),
            mean_tpot_us=float(np.mean(tpot_us)),
            median_tpot_us=float(np.median(tpot_us)),
            p99_tpot_us=float(np.quantile(tpot_us, 0.99)),
            output_tokens_per_s=float(self._output_tokens.sum() / seconds),
            requests_per_s=len(ttft_us) / seconds,
        )

    def _tpot_us(self, slowdown: float) -> np.ndarray:
        """Return the TPOT of each request that has one, or a single 0 if none has."""
        has_tpot = self._output_tokens > 1
        if not has_tpot.any():
            return np.zeros(1)
        decoding_us = slowdown * (self.last_token_us - self.first_token_us)[has_tpot]
        return decoding_us / (self._output_tokens[has_tpot] - 1)


@dataclass
class StepKind:
    """The time spent in one kind of step. The first step of its longest stretch stands for all."""

    time_us: float = 0.0
    longest_stretch_us: float = 0.0
    typical_step: TokenCounts = field(default_factory=list)

    def add(self, stretch: Stretch) -> None:
        self.time_us += stretch.time_us
        if stretch.time_us > self.longest_stretch_us:
            self.longest_stretch_us = stretch.time_us
            self.typical_step = stretch.first_step


class StepLog:
    """Totals over a run's steps. `record` listens for stretches."""

    def __init__(self, target_us: float | None) -> None:
        self.steps = 0
        self._late_steps = 0
        self._target_us = target_us or math.inf
        self._decoding = StepKind()
        self._prefilling = StepKind()

    def record(self, stretch: Stretch) -> None:
        self.steps += stretch.steps
        if stretch.time_us / stretch.steps > self._target_us:
            self._late_steps += stretch.steps
        kind = self._prefilling if stretch.batch.chunks else self._decoding
        kind.add(stretch)

    @property
    def late_share(self) -> float:
        """The share of the steps that took longer than the target."""
        return self._late_steps / max(self.steps, 1)

    @property
    def kinds(self) -> list[StepKind]:
        """The steps of decodes alone and those with prompts, where the run had any."""
        return [kind for kind in (self._decoding, self._prefilling) if kind.typical_step]
