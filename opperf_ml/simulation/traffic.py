"""The requests that a simulation serves, and the client that sends them.

In a *closed loop*, a fixed number of requests are in flight, and each that ends is replaced at
once. Otherwise requests arrive at their own times, however the server is doing.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from opperf_ml.core import arguments
from opperf_ml.core.constants import assumed
from opperf_ml.core.errors import UsageError
from opperf_ml.core.fields import LARGEST_SIZE
from opperf_ml.simulation.batch import Request
from opperf_ml.simulation.events import EventLoop

GivenTable = Any  # A path or a DataFrame. Prediction does not import pandas.

MOST_REQUESTS = 1_000_000
MOST_CONCURRENCY = 10_000
_MOST_TOKENS = LARGEST_SIZE // 2  # Of a prompt or an answer, so that their sum is a valid size.
_SPREAD_STREAM = 1  # Keeps the draws of answers' lengths apart from those of arrivals.

CLOSED_LOOP_ROUNDS = assumed(
    4, "A closed loop sends this many requests for each one in flight, as a short benchmark might."
)
_POISSON_REQUESTS = assumed(1000, "This many Poisson arrivals leave ten beyond the p99.")


@dataclass(frozen=True)
class Traffic:
    """A load. Each array has an entry for each request, in the order of arrival."""

    arrival_us: np.ndarray  # In a closed loop, infinite for those that wait for another to end.
    input_tokens: np.ndarray
    output_tokens: np.ndarray
    concurrency: int = 0  # Of a closed loop; otherwise 0.

    @classmethod
    def of(
        cls,
        *,
        concurrency: int | None = None,
        rate: float | None = None,
        arrivals: GivenTable | None = None,
        input_tokens: int | None = None,
        output_tokens: int | None = None,
        requests: int | None = None,
        seed: int = 0,
    ) -> "Traffic":
        """Check `simulate`'s keywords of these names, and make the load that they describe."""
        loads = [load for load in (concurrency, rate, arrivals) if load is not None]
        if len(loads) != 1:
            raise UsageError(
                "give the load as exactly one of `concurrency=`, `rate=` and `arrivals=`"
            )
        if arrivals is not None:
            if any(value is not None for value in (input_tokens, output_tokens, requests)):
                raise UsageError(
                    "`arrivals=` holds the requests, so it takes no lengths and no `requests=`"
                )
            return cls._from_table(arrivals)
        if concurrency is not None:
            in_flight = arguments.whole("concurrency", concurrency, most=MOST_CONCURRENCY)
            count = CLOSED_LOOP_ROUNDS * in_flight if requests is None else requests
            inputs, outputs = _equal_lengths(count, input_tokens, output_tokens)
            arrival_us = np.where(np.arange(count) < in_flight, 0.0, np.inf)
            return cls(arrival_us, inputs, outputs, in_flight)
        count = _POISSON_REQUESTS if requests is None else requests
        inputs, outputs = _equal_lengths(count, input_tokens, output_tokens)
        rng = np.random.default_rng(_checked_seed(seed))
        gaps_us = rng.exponential(1e6 / arguments.positive("rate", rate), count)
        return cls(gaps_us.cumsum(), inputs, outputs)

    @classmethod
    def _from_table(cls, table: GivenTable) -> "Traffic":
        # Imported here, because prediction alone imports no file readers.
        from opperf_ml.data.tables.arrivals import read_arrivals

        log = read_arrivals(table, MOST_REQUESTS)
        return cls(log.arrival_us, log.input_tokens, log.output_tokens)

    def __len__(self) -> int:
        return len(self.arrival_us)

    @property
    def is_in_step(self) -> bool:
        """Whether replicas that each serve such a load take the same steps at the same time."""
        return bool(self.concurrency) and not np.ptp(self.output_tokens)

    def with_outputs_spread(self, spread: float, seed: int) -> "Traffic":
        """Make each answer longer or shorter, by up to the share `spread` of its length.

        Answers of one length end together, and a closed loop then sends their successors in bursts.
        """
        if not spread:
            return self
        rng = np.random.default_rng([_checked_seed(seed), _SPREAD_STREAM])
        spread = arguments.positive("output_spread", spread, most=1)
        changes = spread * rng.uniform(-1, 1, len(self))
        lengths = np.rint(self.output_tokens * (1 + changes)).clip(1)
        return replace(self, output_tokens=lengths.astype(np.int64))

    def as_backlog(self, count: int) -> "Traffic":
        """Return `count` requests of these lengths, repeated if need be, that all arrive at 0."""
        return Traffic(
            arrival_us=np.zeros(count),
            input_tokens=np.resize(self.input_tokens, count),
            output_tokens=np.resize(self.output_tokens, count),
        )


def _equal_lengths(
    count: int, input_tokens: int | None, output_tokens: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the lengths of the prompts and of the answers of `count` like requests."""
    if input_tokens is None or output_tokens is None:
        raise UsageError("give each request's `input_tokens=` and `output_tokens=`")
    count = arguments.whole("requests", count, most=MOST_REQUESTS)
    inputs = np.full(count, arguments.whole("input_tokens", input_tokens, most=_MOST_TOKENS))
    outputs = np.full(count, arguments.whole("output_tokens", output_tokens, most=_MOST_TOKENS))
    return inputs, outputs


def _checked_seed(seed: int) -> int:
    return arguments.whole("seed", seed, least=0, most=arguments.LARGEST_SEED)


class Client:
    """Sends the traffic's requests to `receive`, each at its time."""

    def __init__(
        self, loop: EventLoop, traffic: Traffic, receive: Callable[[Request], None]
    ) -> None:
        self._loop = loop
        self._traffic = traffic
        self._receive = receive
        self._numbers = iter(range(len(traffic)))  # Of the requests that have no event yet.

    def start(self) -> None:
        # An open loop keeps one arrival on the event loop, and each arrival adds the next.
        for _ in range(self._traffic.concurrency or 1):
            self._schedule_next()

    def on_finish(self, request: Request) -> None:
        if self._traffic.concurrency:
            self._schedule_next()

    def _schedule_next(self) -> None:
        number = next(self._numbers, None)
        if number is None:
            return
        traffic = self._traffic
        time_us = self._loop.now_us if traffic.concurrency else float(traffic.arrival_us[number])
        self._loop.call_at(time_us, partial(self._send, number))

    def _send(self, number: int) -> None:
        traffic = self._traffic
        prompt_tokens = int(traffic.input_tokens[number])
        final_tokens = prompt_tokens + int(traffic.output_tokens[number]) - 1
        self._receive(Request(number, self._loop.now_us, prompt_tokens, final_tokens))
        if not traffic.concurrency:
            self._schedule_next()
