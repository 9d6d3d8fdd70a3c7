"""The requests that a simulation serves, and the client that sends them.

In a *closed loop*, a fixed number of requests are in flight, and each that ends is replaced at
once. In an *open loop*, requests arrive at their own times, however the server is doing.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from opperf_ml.simulation.events import EventLoop
from opperf_ml.simulation.request import Prefix, Request

_SHUFFLE_STREAM = 3  # Keeps these draws apart from the others of a seed.


@dataclass(frozen=True)
class Traffic:
    """A load. Each array has an entry for each request, in the order of arrival."""

    arrival_us: np.ndarray  # In a closed loop, zeros that are not used.
    input_tokens: np.ndarray
    output_tokens: np.ndarray
    decode_steps: np.ndarray
    known_hit_tokens: np.ndarray
    prefixes: Sequence[Prefix]
    concurrency: int = 0  # Of a closed loop; otherwise 0.
    seed: int = 0
    failed_requests: int = 0  # Those of a log that were left out.
    # Each request's targets for TTFT and TPOT, as a row. One that it lacks is infinite.
    targets_us: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.arrival_us)

    @property
    def is_in_step(self) -> bool:
        """Whether replicas that each serve such a load take the same steps at the same time."""
        are_alike = not (np.ptp(self.input_tokens) or np.ptp(self.decode_steps))
        return bool(self.concurrency) and are_alike

    @property
    def rate(self) -> float | None:
        """Arrivals a second. A closed loop has none, nor do requests that all come at once."""
        span_us = np.ptp(self.arrival_us)
        return 1e6 * (len(self) - 1) / span_us if span_us else None

    def final_tokens(self, number: int) -> int:
        """The most that a request ever has in the cache: its last token is never fed back."""
        return int(self.input_tokens[number]) + int(self.output_tokens[number]) - 1

    def without_prefixes(self) -> "Traffic":
        no_hits = np.zeros_like(self.known_hit_tokens)
        return replace(self, known_hit_tokens=no_hits, prefixes=[()] * len(self))

    def with_targets(self, ttft_us: float, tpot_us: float) -> "Traffic":
        """Give these targets to the requests that have none of their own."""
        targets_us = np.tile([ttft_us, tpot_us], (len(self), 1))
        if self.targets_us is not None:
            targets_us = np.where(np.isinf(self.targets_us), targets_us, self.targets_us)
        return replace(self, targets_us=targets_us)

    def shuffled(self, stream: int) -> "Traffic":
        """A load like this one: the same requests and gaps between arrivals, in another order."""
        rng = np.random.default_rng([self.seed, _SHUFFLE_STREAM, stream])
        gaps_us = np.diff(self.arrival_us, prepend=0.0)
        reordered = self._taking(rng.permutation(len(self)))
        return replace(reordered, arrival_us=rng.permutation(gaps_us).cumsum())

    def stretch(self, first: int, count: int) -> "Traffic":
        """A run of these requests, with the clock starting at its first."""
        taken = self._taking(np.arange(first, first + count))
        return replace(taken, arrival_us=taken.arrival_us - taken.arrival_us[0])

    def hastened(self, factor: float) -> "Traffic":
        """The same requests, at a rate that is so many times higher."""
        return replace(self, arrival_us=self.arrival_us / factor)

    def prompts_alone(self) -> "Traffic":
        """The same requests as a prefill pool sees them: each ends with its first token."""
        no_steps = np.zeros_like(self.decode_steps)
        return replace(self, output_tokens=no_steps + 1, decode_steps=no_steps)

    def as_backlog(self, first: int, count: int) -> "Traffic":
        """A run of these requests, all at once. It may wrap round; a repeat shares no prefix."""
        backlog = self._taking(np.arange(first, first + count) % len(self))
        prefixes = [
            tuple(((number // len(self), key), tokens) for key, tokens in prefix)
            for number, prefix in enumerate(backlog.prefixes, start=first)
        ]
        return replace(backlog, arrival_us=np.zeros(count), prefixes=prefixes, concurrency=0)

    def _taking(self, numbers: np.ndarray) -> "Traffic":
        return replace(
            self,
            arrival_us=self.arrival_us[numbers],
            input_tokens=self.input_tokens[numbers],
            output_tokens=self.output_tokens[numbers],
            decode_steps=self.decode_steps[numbers],
            known_hit_tokens=self.known_hit_tokens[numbers],
            prefixes=[self.prefixes[number] for number in numbers],
            targets_us=None if self.targets_us is None else self.targets_us[numbers],
        )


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

    def on_finish(self) -> None:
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
        request = Request(
            number=number,
            arrival_us=self._loop.now_us,
            prompt_tokens=int(traffic.input_tokens[number]),
            final_tokens=traffic.final_tokens(number),
            decode_steps=int(traffic.decode_steps[number]),
            prefix=traffic.prefixes[number],
            known_hit_tokens=int(traffic.known_hit_tokens[number]),
        )
        if traffic.targets_us is not None:
            request.ttft_target_us, request.tpot_target_us = traffic.targets_us[number].tolist()
        self._receive(request)
        if not traffic.concurrency:
            self._schedule_next()
