"""The prompts that wait, and the order in which to serve them."""

import heapq
from bisect import bisect_left, insort
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from itertools import count
from operator import attrgetter
from typing import NamedTuple

from opperf_ml.step.deadlines.prices import Prices

# A prompt's tokens to go, its cached tokens, and whether it is among the running requests.
Progress = tuple[int, int, bool]

# An order is worked out for this many of the earliest deadlines, however many prompts wait.
_HORIZON = 64

_by_deadline = attrgetter("deadline_us", "number")
_by_limit = attrgetter("limit_us", "number")


@dataclass(slots=True, eq=False)
class Prompt:
    key: Hashable
    number: int  # In the order of arrival.
    deadline_us: float  # When its first token is due.
    limit_us: float  # When its longest wait ends. That is no earlier than its deadline.
    tokens_to_go: int = 0
    cached_tokens: int = 0
    has_seat: bool = False


class Order(NamedTuple):
    """The prompts to serve next.

    Attributes:
        prompts: In order.
        on_time: Those that are then expected to meet their deadlines.
        overdue: How many at the front have no time left to wait for slack.
    """

    prompts: list[Prompt]
    on_time: set[Prompt]
    overdue: int


class PromptQueue:
    """Keeps prompts sorted as they come and go, so that an order need look only at the front."""

    def __init__(self) -> None:
        self.prompts: dict[Hashable, Prompt] = {}
        self._numbers = count()
        self._before_deadline: list[Prompt] = []  # By deadline.
        self._everyone: list[Prompt] = []  # By limit.

    def add(self, key: Hashable, deadline_us: float, limit_us: float) -> Prompt:
        prompt = Prompt(key, next(self._numbers), deadline_us, limit_us)
        self.prompts[key] = prompt
        insort(self._before_deadline, prompt, key=_by_deadline)
        insort(self._everyone, prompt, key=_by_limit)
        return prompt

    def remove(self, prompt: Prompt) -> None:
        del self.prompts[prompt.key]
        _discard(self._before_deadline, prompt, _by_deadline)
        _discard(self._everyone, prompt, _by_limit)

    def order(self, now_us: float, prices: Prices, work_by: Callable[[float], float]) -> Order:
        """Order the prompts, given how much work can be done by any time."""
        passed = bisect_left(self._before_deadline, (now_us, 0), key=_by_deadline)
        del self._before_deadline[:passed]
        oldest = self._everyone[:_HORIZON]
        hopeful = self._before_deadline[:_HORIZON]
        work_us = {
            prompt: prices.work_us(prompt.tokens_to_go, prompt.cached_tokens)
            for prompt in {*oldest, *hopeful}
        }
        pressed = _count_pressed(oldest, work_us, lambda time_us: _PRESS * (time_us - now_us))
        overdue = _count_pressed(oldest[:pressed], work_us, lambda t: _FORCE * (t - now_us))
        first = oldest[:pressed]
        ahead_us = sum(work_us[prompt] for prompt in first)
        if first:
            taken = set(first)
            hopeful = [prompt for prompt in hopeful if prompt not in taken]
        on_time = _most_on_time(hopeful, work_us, ahead_us, work_by)
        kept = set(on_time)
        late = [prompt for prompt in oldest[pressed:] if prompt not in kept]
        rest = sorted(
            [*on_time, *late],
            key=lambda prompt: prompt.deadline_us if prompt in kept else prompt.limit_us,
        )
        return Order([*first, *rest], kept, overdue)


_PRESS = 0.8
_FORCE = 0.8


def _count_pressed(
    oldest: list[Prompt], work_us: dict[Prompt, float], work_by: Callable[[float], float]
) -> int:
    """How many from the front must go at once, if each is to keep within its longest wait."""
    pressed = 0
    total_us = 0.0
    for place, prompt in enumerate(oldest, 1):
        total_us += work_us[prompt]
        if total_us >= work_by(prompt.limit_us):
            pressed = place
    return pressed


def _most_on_time(
    prompts: list[Prompt],
    work_us: dict[Prompt, float],
    ahead_us: float,
    work_by: Callable[[float], float],
) -> list[Prompt]:
    """Moore and Hodgson's rule: go by deadline, and where one is missed, drop the costliest yet."""
    costliest: list[tuple[float, int, Prompt]] = []
    dropped = set()
    total_us = ahead_us
    for prompt in prompts:
        total_us += work_us[prompt]
        heapq.heappush(costliest, (-work_us[prompt], -prompt.number, prompt))
        if total_us > work_by(prompt.deadline_us):
            *_, worst = heapq.heappop(costliest)
            total_us -= work_us[worst]
            dropped.add(worst)
    return [prompt for prompt in prompts if prompt not in dropped]


def _discard(
    prompts: list[Prompt], prompt: Prompt, key: Callable[[Prompt], tuple[float, int]]
) -> None:
    place = bisect_left(prompts, key(prompt), key=key)
    if place < len(prompts) and prompts[place] is prompt:
        del prompts[place]
