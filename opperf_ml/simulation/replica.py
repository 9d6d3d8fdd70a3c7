"""vLLM's continuous batching, on a clock that a step model drives."""

import math
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from opperf_ml.llm.memory import Memory
from opperf_ml.simulation.traffic import Traffic
from opperf_ml.step.prefill_budget import prompt_budget
from opperf_ml.step.step_model import StepModel

_GROWTH = (
    0.25  # Decodes are skipped over in runs, in which the contexts grow by at most this share...
)
_LEAST_RUN = 256  # ...or by this many tokens.


@dataclass(frozen=True)
class Rules:
    max_batch_tokens: int
    max_requests: int
    memory: Memory
    accept_length: float
    decode_only: bool
    target_us: float | None
    quantile: float | None


@dataclass(slots=True, eq=False)
class _Request:
    number: int
    prompt: int  # After a preemption, with the tokens that it had generated.
    last: int  # It is done once this many tokens are cached: all but its last.
    cached: float = 0


@dataclass
class Usage:
    """The time spent in one kind of step, and the batch that took the most of it at a stretch."""

    time_us: float = 0.0
    longest_us: float = 0.0
    batch: list[tuple[int, int]] = field(default_factory=list)

    def add(self, time_us: float, batch: list[tuple[int, int]]) -> None:
        self.time_us += time_us
        if time_us > self.longest_us:
            self.longest_us, self.batch = time_us, batch


class Batching:
    """After `run`, each request has its times of arrival, first token and last token."""

    def __init__(
        self, step: StepModel, traffic: Traffic, rules: Rules, slowdown: float = 1.0
    ) -> None:
        self._step, self._traffic, self._rules, self._slowdown = step, traffic, rules, slowdown
        self.arrival_us = traffic.arrival_us.copy()
        self.first_us, self.last_us = np.full((2, len(self.arrival_us)), np.nan)
        self.clock_us, self.steps, self.late_steps, self.preemptions = 0.0, 0, 0, 0
        self.decoding, self.prefilling = Usage(), Usage()
        self._waiting, self._running = deque[_Request](), list[_Request]()
        self._arrived = self._finished = 0
        self._decode_tokens = 1 + step.speculative_tokens
        self._other_ranks = 0 if traffic.is_in_step or rules.decode_only else step.replicas - 1
        self._mean_input, self._mean_output = (
            traffic.input_tokens.mean(),
            traffic.output_tokens.mean(),
        )
        self._room = rules.max_batch_tokens  # For prompts, in the last step that had any.

    def run(self) -> "Batching":
        while self._finished < len(self.arrival_us):
            if not (self._running or self._waiting):
                self.clock_us = max(self.clock_us, self._next_arrival_us())
            while self._next_arrival_us() <= self.clock_us:
                self._arrive()
            self._one_step_or_run()
        return self

    def _next_arrival_us(self) -> float:
        return self.arrival_us[self._arrived] if self._arrived < len(self.arrival_us) else math.inf

    def _arrive(self) -> None:
        number, traffic = self._arrived, self._traffic
        prompt = int(traffic.input_tokens[number])
        self._waiting.append(
            _Request(number, prompt, prompt + int(traffic.output_tokens[number]) - 1)
        )
        self._arrived += 1

    def _one_step_or_run(self) -> None:
        rules = self._rules
        while len(self._running) > 1 and self._held_bytes(1) > rules.memory.kv_bytes:
            self._preempt()
        admissible = self._admissible()
        if rules.decode_only:
            for each in list(admissible):
                self._running.append(self._waiting.popleft())
                each.cached = each.prompt
                self._note_first_token(each)
            self._retire()
        decodes = [each for each in self._running if each.cached >= each.prompt]
        decodes = decodes[: max(rules.max_batch_tokens // self._decode_tokens, 1)]
        room = rules.max_batch_tokens - len(decodes) * self._decode_tokens
        prompts = [each for each in self._running if each.cached < each.prompt]
        wanted = sum(each.prompt - each.cached for each in prompts)
        while wanted < room and (admitted := next(admissible, None)):
            prompts.append(admitted)
            wanted += admitted.prompt
        if prompts and room > 0:
            self._mixed_step(decodes, prompts, room)
        elif decodes:
            self._decode_run(decodes)
        self._retire()

    def _held_bytes(self, steps: int) -> float:
        """After that many more decodes. A prompt holds room for its whole length."""
        gained = steps * self._rules.accept_length
        lengths = [
            each.cached + gained if each.cached >= each.prompt else each.prompt
            for each in self._running
        ]
        return self._rules.memory.request_bytes(*lengths)

    def _admissible(self) -> Iterator[_Request]:
        memory, places = self._rules.memory, self._rules.max_requests - len(self._running)
        free_bytes = memory.kv_bytes - self._held_bytes(1) if self._waiting and places else 0.0
        for each in islice(self._waiting, places):
            free_bytes -= memory.request_bytes(each.prompt)
            if free_bytes < 0:
                return
            yield each

    def _preempt(self) -> None:
        """The newest request gives up its cache, and computes it again later."""
        request = self._running.pop()
        request.prompt, request.cached = max(request.prompt, int(request.cached) + 1), 0
        self._waiting.appendleft(request)
        self.preemptions += 1

    def _batch(self, decodes: list[_Request], gained: float = 0.0) -> list[tuple[int, int]]:
        return [(self._decode_tokens, int(each.cached + gained)) for each in decodes]

    def _mixed_step(self, decodes: list[_Request], prompts: list[_Request], room: int) -> None:
        rules, batch = self._rules, self._batch(decodes)
        if rules.target_us:
            lengths = ((each.prompt - int(each.cached), int(each.cached)) for each in prompts)
            target_us = rules.target_us / self._slowdown
            room = (
                prompt_budget(self._step, target_us, rules.quantile, batch, lengths, room) or room
            )
        served, self._room = [], room
        for each in prompts:
            if not room:
                break
            if not each.cached:
                self._running.append(self._waiting.popleft())
            chunk = min(each.prompt - int(each.cached), room)
            batch.append((chunk, int(each.cached)))
            each.cached, room = each.cached + chunk, room - chunk
            served.append(each)
        self._advance(
            decodes, 1, self._step.predict(batch) * self._slowdown, self.prefilling, batch
        )
        for each in served:
            if each.cached == each.prompt:
                self._note_first_token(each)

    def _decode_run(self, decodes: list[_Request]) -> None:
        """All the steps until a request ends or arrives, or memory runs out. Their time is taken as a straight line."""
        gain, batch = self._rules.accept_length, self._batch(decodes)
        mean_context = sum(cached for _, cached in batch) / len(batch)
        left = min(
            min(each.last - each.cached for each in decodes),
            max(_GROWTH * mean_context, _LEAST_RUN),
        )
        steps = _last_true(
            math.ceil(left / gain - 1e-9),
            lambda n: self._held_bytes(n) <= self._rules.memory.kv_bytes,
        )
        first_us = self._decode_us(batch)
        last_us = (
            self._decode_us(self._batch(decodes, (steps - 1) * gain)) if steps > 1 else first_us
        )
        rise_us, until_us = (
            (last_us - first_us) / max(steps - 1, 1),
            self._next_arrival_us() - self.clock_us,
        )

        def time_us(count: int) -> float:
            return count * (first_us + rise_us * (count - 1) / 2)

        steps = _last_true(steps, lambda count: time_us(count - 1) < until_us)
        self._advance(decodes, steps, time_us(steps), self.decoding, batch)

    def _decode_us(self, batch: list[tuple[int, int]]) -> float:
        """Ranks that share experts all wait whenever one has a prompt. The others get theirs as often as this one."""
        time_us = self._step.predict(batch)
        if self._other_ranks:
            chunk = min(round(self._mean_input), self._room)
            chunks_a_step = (
                len(batch)
                * self._rules.accept_length
                / self._mean_output
                * self._mean_input
                / chunk
            )
            waiting_us = self._step.predict(batch, others=[[*batch, (chunk, 0)]])
            time_us += (1 - math.exp(-self._other_ranks * chunks_a_step)) * max(
                waiting_us - time_us, 0.0
            )
        return time_us * self._slowdown

    def _advance(
        self,
        decodes: list[_Request],
        steps: int,
        time_us: float,
        usage: Usage,
        batch: list[tuple[int, int]],
    ) -> None:
        self.clock_us += time_us
        self.steps += steps
        self.late_steps += steps * (time_us / steps > (self._rules.target_us or math.inf))
        usage.add(time_us, batch)
        for each in decodes:
            each.cached += steps * self._rules.accept_length

    def _note_first_token(self, request: _Request) -> None:
        if math.isnan(self.first_us[request.number]):
            self.first_us[request.number] = self.clock_us

    def _retire(self) -> None:
        done = [each for each in self._running if each.cached >= each.last - 1e-9]
        for each in done:
            self._running.remove(each)
            self.last_us[each.number] = self.clock_us
            following = self._traffic.concurrency + self._finished
            if self._traffic.concurrency and following < len(self.arrival_us):
                self.arrival_us[following] = self.clock_us
            self._finished += 1


def _last_true(most: int, holds: Callable[[int], bool]) -> int:
    """The greatest count from 1 to `most` for which a condition still holds, or 1."""
    if holds(most):
        return most
    return max(bisect_left(range(1, most), True, key=lambda count: not holds(count)), 1)
