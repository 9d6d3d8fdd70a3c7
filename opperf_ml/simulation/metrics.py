"""What is recorded of a run, and the figures that sum it up."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from opperf_ml.simulation.batch import TokenCounts
from opperf_ml.simulation.pricing import Stretch
from opperf_ml.simulation.replica import Replica
from opperf_ml.simulation.request import Request
from opperf_ml.simulation.traffic import Traffic


@dataclass(frozen=True)
class Figures:
    """The latency and throughput of a run.

    TTFT is the time from a request's arrival to its first token. TPOT is its mean time for each
    later token. Statistics are over the requests after any warm-up. Answers of one token have no
    TPOT, and if there are no others, TPOT is given as 0.

    Attributes:
        mean_ttft_us: The mean TTFT.
        median_ttft_us: The median TTFT.
        p99_ttft_us: The TTFT that 99% of the requests are within.
        mean_tpot_us: The mean TPOT.
        median_tpot_us: The median TPOT.
        p99_tpot_us: The TPOT that 99% of the requests are within.
        output_tokens_per_s: Tokens generated a second, from the first arrival to the last token.
        requests_per_s: Requests finished a second, over the same time.
        input_tokens_per_s: Prompt tokens served a second, cached or not, over the same time.
    """

    mean_ttft_us: float
    median_ttft_us: float
    p99_ttft_us: float
    mean_tpot_us: float
    median_tpot_us: float
    p99_tpot_us: float
    output_tokens_per_s: float
    requests_per_s: float
    input_tokens_per_s: float


class RequestLog:
    """Each request's times. `record` listens for finished requests."""

    def __init__(self, traffic: Traffic) -> None:
        self.traffic = traffic
        self.arrival_us = np.full(len(traffic), np.nan)
        self.first_token_us = np.full(len(traffic), np.nan)
        self.last_token_us = np.full(len(traffic), np.nan)
        self.hit_tokens = np.zeros(len(traffic), np.int64)
        self.replica = np.zeros(len(traffic), np.int64)
        self.preemptions = np.zeros(len(traffic), np.int64)

    def record(self, request: Request) -> None:
        number = request.number
        self.arrival_us[number] = request.arrival_us
        self.first_token_us[number] = request.first_token_us
        self.last_token_us[number] = request.last_token_us
        self.hit_tokens[number] = request.hit_tokens
        self.replica[number] = request.replica
        self.preemptions[number] = request.preemptions

    @property
    def duration_us(self) -> float:
        """The time from the first arrival to the last token."""
        return float(self.last_token_us.max() - self.arrival_us[0])

    @property
    def ttft_us(self) -> np.ndarray:
        return self.first_token_us - self.arrival_us

    @property
    def tpot_us(self) -> np.ndarray:
        """It is NaN for an answer of one token."""
        later_tokens = self.traffic.output_tokens - 1
        decoding_us = self.last_token_us - self.first_token_us
        return decoding_us / np.where(later_tokens, later_tokens, np.nan)

    def figures(self, warmup_requests: int = 0, slowdown: float = 1.0) -> Figures:
        """Sum up the run, with every time multiplied by `slowdown`."""
        ttft_us = slowdown * self.ttft_us[warmup_requests:]
        tpot_us = slowdown * self.tpot_us[warmup_requests:]
        tpot_us = tpot_us[~np.isnan(tpot_us)]
        if not len(tpot_us):
            tpot_us = np.zeros(1)
        seconds = max(slowdown * self.duration_us, 1.0) / 1e6
        return Figures(
            mean_ttft_us=float(np.mean(ttft_us)),
            median_ttft_us=float(np.median(ttft_us)),
            p99_ttft_us=float(np.quantile(ttft_us, 0.99)),
            mean_tpot_us=float(np.mean(tpot_us)),
            median_tpot_us=float(np.median(tpot_us)),
            p99_tpot_us=float(np.quantile(tpot_us, 0.99)),
            output_tokens_per_s=float(self.traffic.output_tokens.sum() / seconds),
            requests_per_s=len(self.traffic) / seconds,
            input_tokens_per_s=float(self.traffic.input_tokens.sum() / seconds),
        )

    def columns(self) -> dict[str, np.ndarray]:
        columns = {
            "arrival_us": self.arrival_us,
            "ttft_us": self.ttft_us,
            "tpot_us": self.tpot_us,
            "latency_us": self.last_token_us - self.arrival_us,
            "input_tokens": self.traffic.input_tokens,
            "output_tokens": self.traffic.output_tokens,
            "cached_tokens": self.hit_tokens,
            "replica": self.replica,
            "preemptions": self.preemptions,
        }
        if self.traffic.targets_us is not None:
            targets_us = np.where(
                np.isinf(self.traffic.targets_us), np.nan, self.traffic.targets_us
            )
            columns["ttft_target_us"], columns["tpot_target_us"] = targets_us.T
        return columns


@dataclass
class StepKind:
    """The time spent in one kind of step. The first step of its longest stretch stands for all."""

    time_us: float = 0.0
    longest_stretch_us: float = 0.0
    typical_step: TokenCounts = field(default_factory=list)

    def add(self, time_us: float, first_step: TokenCounts) -> None:
        self.time_us += time_us
        if time_us > self.longest_stretch_us:
            self.longest_stretch_us = time_us
            self.typical_step = first_step


class StepLog:
    """Totals over a pool's steps. `record` listens for stretches."""

    def __init__(self, target_us: float | None) -> None:
        self.steps = 0
        self.peak_kv_share = 0.0
        self._target_us = target_us or math.inf
        self._late_steps = 0
        self._prompt_steps = 0
        self._given_up_steps = 0
        self._stretches = 0
        self._kv_share_us = 0.0
        self._decoding = StepKind()
        self._prefilling = StepKind()

    def record(self, stretch: Stretch, replicas: Sequence[Replica]) -> None:
        time_us = stretch.time_us
        self.steps += stretch.steps
        if time_us / stretch.steps > self._target_us:
            self._late_steps += stretch.steps
        with_prompts = [batch for batch in stretch.batches if batch and batch.chunks]
        if with_prompts:
            self._prompt_steps += 1
            self._given_up_steps += any(batch.gave_target_up for batch in with_prompts)
        kind = self._prefilling if with_prompts else self._decoding
        kind.add(time_us, stretch.first_step)
        self._sample_cache(time_us, replicas)

    @property
    def late_share(self) -> float:
        """The share of the steps that took longer than the target."""
        return self._late_steps / max(self.steps, 1)

    @property
    def given_up_share(self) -> float:
        """The share of the steps with a prompt in which the target was set aside."""
        return self._given_up_steps / max(self._prompt_steps, 1)

    @property
    def mean_kv_share(self) -> float:
        """The mean share of a replica's cache that is in use, over the time that it is busy."""
        return self._kv_share_us / (sum(kind.time_us for kind in self.kinds) or 1)

    @property
    def kinds(self) -> list[StepKind]:
        """The steps of decodes alone and those with prompts, where the run had any."""
        return [kind for kind in (self._decoding, self._prefilling) if kind.typical_step]

    def _sample_cache(self, time_us: float, replicas: Sequence[Replica]) -> None:
        """A group's replicas take turns, so that a wide group costs no more to watch."""
        self._stretches += 1
        kv_share = replicas[self._stretches % len(replicas)].scheduler.kv_share()
        self._kv_share_us += kv_share * time_us
        self.peak_kv_share = max(self.peak_kv_share, kv_share)
