"""The prompts that wait, and the order in which to serve them.

A prompt's *deadline* is when its first token is due. Its *limit* is when its longest wait ends.
"""

import heapq
import math
from bisect import bisect_left, insort
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from itertools import count
from operator import attrgetter
from typing import NamedTuple

from opperf_ml.core.constants import assumed

# A prompt's tokens to go, its cached tokens, and whether it is among the running requests.
Progress = tuple[int, int, bool]

_TRUSTED_SHARE = assumed(
    0.8, "Of the time until a prompt's longest wait ends, this share is counted on."
)
_LEAST_LASTING_SHARE = assumed(
    0.25, "Decodes that leave prompts less than this share of the time are taken to end soon."
)
# An order is worked out for this many of the earliest deadlines and limits, however many wait.
_HORIZON = 64

_by_deadline = attrgetter("deadline_us", "number")
_by_limit = attrgetter("limit_us", "number")


@dataclass(slots=True, eq=False)
class Prompt:
    key: Hashable
    number: int  # In the order of arrival.
    deadline_us: float
    limit_us: float  # It is no earlier than the deadline.
    tokens_to_go: int = 0
    cached_tokens: int = 0
    has_seat: bool = False
    work_us: float = 0.0


class Supply(NamedTuple):
    """How much work on prompts can be done from now on.

    Attributes:
        free_share: The share of the time that goes to that work, if every step carries a chunk.
        paced_share: The share, if the decodes are kept on pace.
        banked_us: The work that their slack allows beyond that share.
        step_us: The time of a step that carries a chunk.
    """

    now_us: float
    free_share: float
    paced_share: float
    banked_us: float
    step_us: float

    def work_by(self, time_us: float) -> float:
        span_us = time_us - self.now_us
        return min(span_us * self.free_share, span_us * self.paced_share + self.banked_us)


class Order(NamedTuple):
    """The prompts to serve next.

    Attributes:
        prompts: In order.
        on_time: Those that are then expected to meet their deadlines.
        overdue: How many at the front would pass their limits if they waited for slack.
        spare_us: The time until one is overdue.
    """

    prompts: list[Prompt]
    on_time: set[Prompt]
    overdue: int
    spare_us: float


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

    def front(self) -> set[Prompt]:
        """The prompts that an order looks at."""
        return {*self._everyone[:_HORIZON], *self._before_deadline[:_HORIZON]}

    def order(self, supply: Supply) -> Order:
        """Those near their limits go first, and then as many as can be on time, by deadline."""
        hopeful = self._before_deadline
        if hopeful and hopeful[0].deadline_us < supply.now_us:
            del hopeful[: bisect_left(hopeful, (supply.now_us, 0), key=_by_deadline)]
        hopeful = hopeful[:_HORIZON]
        oldest = self._everyone[:_HORIZON]
        pressed, overdue, spare_us = _pressure(oldest, supply)
        first = oldest[:pressed]
        ahead_us = 0.0
        if first:
            ahead_us = sum([prompt.work_us for prompt in first])
            taken = set(first)
            hopeful = [prompt for prompt in hopeful if prompt not in taken]
        on_time = _most_on_time(hopeful, ahead_us, supply)
        rest = [prompt for prompt in hopeful if prompt in on_time]
        late = [prompt for prompt in oldest[pressed:] if prompt not in on_time]
        is_interleaved = rest and late and late[0].limit_us < rest[-1].deadline_us
        rest += late
        if is_interleaved:
            rest.sort(key=lambda each: each.deadline_us if each in on_time else each.limit_us)
        return Order(first + rest, on_time, overdue, spare_us)


def _pressure(oldest: list[Prompt], supply: Supply) -> tuple[int, int, float]:
    """What it takes to keep each prompt within its limit.

    Returns:
        How many from the front must go before all others, how many of those cannot even wait for
        slack, and the time until that is so of any.
    """
    paced_share = max(supply.paced_share, _LEAST_LASTING_SHARE)
    # Another prompt's step may have just begun, and others may share this one's last.
    start_us = supply.now_us + 2 * supply.step_us
    pressed = 0
    overdue = 0
    least_spare_us = math.inf
    needed_us = 0.0
    for place, prompt in enumerate(oldest, 1):
        needed_us += prompt.work_us / _TRUSTED_SHARE
        span_us = prompt.limit_us - start_us
        if needed_us >= span_us * paced_share:
            pressed = place
        spare_us = span_us - needed_us
        if spare_us <= 0:
            overdue = place
        if spare_us < least_spare_us:
            least_spare_us = spare_us
    return pressed, overdue, least_spare_us


def _most_on_time(prompts: list[Prompt], ahead_us: float, supply: Supply) -> set[Prompt]:
    """Moore and Hodgson's rule: go by deadline, and where one is missed, drop the costliest yet."""
    on_time = set(prompts)
    costliest: list[tuple[float, int, Prompt]] = []
    total_us = ahead_us
    for prompt in prompts:
        total_us += prompt.work_us
        heapq.heappush(costliest, (-prompt.work_us, -prompt.number, prompt))
        if total_us > supply.work_by(prompt.deadline_us):
            _, _, dropped = heapq.heappop(costliest)
            total_us -= dropped.work_us
            on_time.remove(dropped)
    return on_time


def _discard(
    prompts: list[Prompt], prompt: Prompt, key: Callable[[Prompt], tuple[float, int]]
) -> None:
    place = bisect_left(prompts, key(prompt), key=key)
    if place < len(prompts) and prompts[place] is prompt:
        del prompts[place]
