"""From the keywords in which a user gives a load, to its traffic."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from opperf_ml.core import arguments
from opperf_ml.core.constants import assumed
from opperf_ml.core.errors import UsageError
from opperf_ml.core.fields import LARGEST_SIZE
from opperf_ml.simulation.traffic import Traffic

GivenTable = Any  # A path, a DataFrame or a dict of columns. Prediction does not import pandas.

MOST_REQUESTS = 1_000_000
MOST_CONCURRENCY = 100_000
_MOST_TOKENS = LARGEST_SIZE // 2  # Of a prompt or an answer, so that their sum is a valid size.
# A double holds times up to this within a few hundredths of a microsecond. It is about 3 years.
_LONGEST_RUN_US = 1e14
# These keep each kind of draw apart from the arrivals' draws.
_SPREAD_STREAM = 1
_ACCEPTANCE_STREAM = 2

_CLOSED_LOOP_ROUNDS = assumed(
    4, "A closed loop sends this many requests for each one in flight, as a short benchmark might."
)
_POISSON_REQUESTS = assumed(1000, "This many Poisson arrivals leave ten beyond the p99.")


@dataclass(frozen=True)
class GivenLoad:
    """`simulate`'s keywords of these names."""

    concurrency: int | None = None
    rate: float | None = None
    arrivals: GivenTable | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    requests: int | None = None
    output_spread: float = 0.0
    seed: int = 0

    def traffic(self, speculative_tokens: int = 0, accept_length: float = 1.0) -> Traffic:
        seed = arguments.whole("seed", self.seed, least=0, most=arguments.LARGEST_SEED)
        has_a_pace = self.concurrency is not None or self.rate is not None
        has_two_paces = self.concurrency is not None and self.rate is not None
        if has_two_paces or not (has_a_pace or self.arrivals is not None):
            raise UsageError(
                "give the load as exactly one of `concurrency=` and `rate=`, or as `arrivals=`"
                " with their own times"
            )
        traffic = self._equal_requests() if self.arrivals is None else self._logged(has_a_pace)
        traffic = self.paced(replace(traffic, seed=seed))
        output_tokens = _spread(traffic.output_tokens, self.output_spread, seed)
        decode_steps = _decode_steps(output_tokens, speculative_tokens, accept_length, seed)
        return replace(traffic, output_tokens=output_tokens, decode_steps=decode_steps)

    def _in_flight(self) -> int:
        if self.concurrency is None:
            return 0
        return arguments.whole("concurrency", self.concurrency, most=MOST_CONCURRENCY)

    def _equal_requests(self) -> Traffic:
        usual_count = _CLOSED_LOOP_ROUNDS * self._in_flight() or _POISSON_REQUESTS
        if self.input_tokens is None or self.output_tokens is None:
            raise UsageError("give each request's `input_tokens=` and `output_tokens=`")
        count = usual_count if self.requests is None else self.requests
        count = arguments.whole("requests", count, most=MOST_REQUESTS)
        input_tokens = arguments.whole("input_tokens", self.input_tokens, most=_MOST_TOKENS)
        output_tokens = arguments.whole("output_tokens", self.output_tokens, most=_MOST_TOKENS)
        return Traffic(
            arrival_us=np.zeros(count),
            input_tokens=np.full(count, input_tokens),
            output_tokens=np.full(count, output_tokens),
            decode_steps=np.full(count, output_tokens - 1),
            known_hit_tokens=np.zeros(count, np.int64),
            prefixes=[()] * count,
        )

    def _logged(self, has_a_pace: bool) -> Traffic:
        # Imported here, because prediction alone imports no file readers.
        from opperf_ml.data.tables.arrivals import read_arrivals

        if self.input_tokens is not None or self.output_tokens is not None:
            raise UsageError("`arrivals=` holds the requests, so it takes no lengths")
        log = read_arrivals(self.arrivals, MOST_REQUESTS, needs_times=not has_a_pace)
        count = len(log.input_tokens)
        if self.requests is not None:
            count = arguments.whole("requests", self.requests, most=count)
        return Traffic(
            arrival_us=np.zeros(count) if has_a_pace else log.arrival_us[:count],
            input_tokens=log.input_tokens[:count],
            output_tokens=log.output_tokens[:count],
            decode_steps=log.output_tokens[:count] - 1,
            known_hit_tokens=log.cached_tokens[:count],
            prefixes=log.prefixes[:count],
            failed_requests=log.failed,
            targets_us=None if log.targets_us is None else log.targets_us[:count],
        )

    def paced(self, traffic: Traffic) -> Traffic:
        if self.concurrency is not None:
            return replace(traffic, concurrency=self._in_flight())
        if self.rate is None:
            if traffic.arrival_us[-1] > _LONGEST_RUN_US:
                raise UsageError(
                    "`arrivals=` spans over three years; is the unit of its times right?"
                )
            return traffic
        rate = arguments.positive("rate", self.rate)
        if rate * _LONGEST_RUN_US < 1e6 * len(traffic):
            raise UsageError(
                f"`rate=` is {rate:g} a second, at which the requests would take over three years"
            )
        gaps_us = np.random.default_rng(traffic.seed).exponential(1e6 / rate, len(traffic))
        return replace(traffic, arrival_us=gaps_us.cumsum())


def _spread(output_tokens: np.ndarray, spread: float, seed: int) -> np.ndarray:
    """Make each answer longer or shorter, by up to the share `spread` of its length."""
    if not spread:
        return output_tokens
    spread = arguments.positive("output_spread", spread, most=1)
    changes = np.random.default_rng([seed, _SPREAD_STREAM]).uniform(-1, 1, len(output_tokens))
    return np.rint(output_tokens * (1 + spread * changes)).clip(1).astype(np.int64)


def _decode_steps(
    output_tokens: np.ndarray, speculative_tokens: int, accept_length: float, seed: int
) -> np.ndarray:
    """The steps that each answer takes. Acceptance varies, so equal answers end apart."""
    tokens = output_tokens - 1
    mean_steps = tokens / accept_length
    # The steps to reach a total vary as the steps' gains do, over the mean gain squared.
    variance = mean_steps * _gain_variance(speculative_tokens, accept_length) / accept_length**2
    luck = np.random.default_rng([seed, _ACCEPTANCE_STREAM]).standard_normal(len(tokens))
    steps = np.ceil(mean_steps + luck * np.sqrt(variance) - 1e-9)
    return steps.clip(np.ceil(tokens / (1 + speculative_tokens)), tokens).astype(np.int64)


def _gain_variance(speculative_tokens: int, accept_length: float) -> float:
    """The variance of a step's gain, if each draft token in turn is accepted with one chance."""
    chances = np.linspace(0, 1, 201)[:, None]
    gains = np.arange(1, speculative_tokens + 2)
    chance_of_at_least = chances ** (gains - 1)
    means = chance_of_at_least.sum(axis=1)
    mean_squares = chance_of_at_least @ (2 * gains - 1)
    return float(np.interp(accept_length, means, mean_squares - means**2))
