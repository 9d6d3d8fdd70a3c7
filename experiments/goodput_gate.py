"""A rival to the deadline policy that banks slack too, but uses no predictor and must be tuned.

It holds a fixed chunk back until the decodes have banked a share of what the last full chunk took.
It has the interface of `DeadlinePolicy`, so the adapter and the simulator can both carry it.
"""

import math
from collections.abc import Callable, Iterable
from itertools import product
from typing import Any, NamedTuple

from opperf_ml.step.deadlines import Choice, Pace, Progress

# As shares of the longest wait: a prompt then goes first, and then no longer waits for slack.
PRESSED_AT = 0.75
OVERDUE_AT = 0.9
MOST_IDLE_STEPS = 16


class GateSettings(NamedTuple):
    chunk_tokens: int
    order: str  # "deadline", with those that have missed theirs last, or "shortest".
    bank_share: float

    def __str__(self) -> str:
        return f"{self.chunk_tokens} tokens, by {self.order}, banks {self.bank_share:g}"


GATE_SETTINGS = [
    GateSettings(*values)
    for values in product((2048, 1536, 4096, 448), ("shortest", "deadline"), (0.5, 1.0, 0.0))
]


class _Waiting(NamedTuple):
    arrival_us: float
    deadline_us: float
    tokens_to_go: int


class Gate:
    def __init__(
        self,
        settings: GateSettings,
        _step: object,
        progress_of: Callable[[Any], Progress],
        *,
        max_wait_us: float,
        **_others: object,
    ) -> None:
        self._settings = settings
        self._progress_of = progress_of
        self._max_wait_us = max_wait_us
        self._waiting: dict[Any, _Waiting] = {}
        self._full_chunk_us = 0.0
        self._full_chunk_began_us: float | None = None

    def __len__(self) -> int:
        return len(self._waiting)

    def __contains__(self, key: Any) -> bool:
        return key in self._waiting

    def add(self, key: Any, arrival_us: float, ttft_us: float) -> None:
        tokens_to_go, _, _ = self._progress_of(key)
        self._waiting[key] = _Waiting(arrival_us, arrival_us + ttft_us, tokens_to_go)

    def resume(self, key: Any) -> None:
        self.add(key, -math.inf, 0.0)

    def remove(self, key: Any) -> None:
        self._waiting.pop(key, None)

    def note_answer(self, output_tokens: int) -> None:
        pass

    def choose(
        self,
        now_us: float,
        decodes: list[tuple[int, int]],
        paces: Iterable[Pace],
        *,
        tokens: int,
        seats: int,
        can_start: Callable[[Any], bool],
    ) -> Choice:
        if self._full_chunk_began_us is not None:
            self._full_chunk_us = now_us - self._full_chunk_began_us
            self._full_chunk_began_us = None
        waited_us = now_us - min(waiting.arrival_us for waiting in self._waiting.values())
        if waited_us < OVERDUE_AT * self._max_wait_us and (steps := self._held_for(now_us, paces)):
            return Choice(idle_steps=steps)
        return Choice(
            self._fill(now_us, min(tokens, self._settings.chunk_tokens), seats, can_start)
        )

    def _held_for(self, now_us: float, paces: Iterable[Pace]) -> int:
        """The fewest steps that can bank enough. None banks more than a TPOT target."""
        due_us = now_us + self._settings.bank_share * self._full_chunk_us
        steps = [(due_us - first_us) / tpot_us - made for first_us, made, tpot_us in paces]
        return min(math.ceil(max([0, *steps])), MOST_IDLE_STEPS)

    def _fill(
        self, now_us: float, tokens: int, seats: int, can_start: Callable[[Any], bool]
    ) -> list[tuple[Any, int]]:
        chunks = []
        for key in sorted(self._waiting, key=lambda key: self._rank(self._waiting[key], now_us)):
            tokens_to_go, _, has_seat = self._progress_of(key)
            if not has_seat:
                if seats <= 0 or not can_start(key):
                    seats = 0
                    continue
                seats -= 1
            chunk = min(tokens_to_go, tokens)
            chunks.append((key, chunk))
            self._waiting[key] = self._waiting[key]._replace(tokens_to_go=tokens_to_go - chunk)
            tokens -= chunk
            if chunk < tokens_to_go:  # So it is asked again as soon as this step ends.
                self._full_chunk_began_us = now_us
            if not tokens:
                break
        return chunks

    def _rank(self, waiting: _Waiting, now_us: float) -> tuple[int, float]:
        if now_us - waiting.arrival_us >= PRESSED_AT * self._max_wait_us:
            return 0, waiting.arrival_us
        if now_us > waiting.deadline_us:
            return 2, waiting.arrival_us
        by_deadline = self._settings.order == "deadline"
        return 1, waiting.deadline_us if by_deadline else waiting.tokens_to_go
