"""Banked slack: how long a step may take before some decoding request falls behind its TPOT.

A request that has made n tokens is on pace if its next comes by its first token's time plus n times
its TPOT target. Steps of decodes alone are quicker than the target, so each adds to the slack.
"""

import math
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

# A decoding request's first token's time, the tokens that it has made, and its TPOT target.
Pace = tuple[float, float, float]

_REMEMBERED_ANSWERS = 512
_FEWEST_ANSWERS = 20
_SHORT_ANSWER_SHARE = 0.02
_CREDIT = 0.5
_USUAL_ANSWER_TOKENS = 128


class AnswerLengths:
    """The lengths of the latest answers. No request's own length is known before it ends.

    Attributes:
        short_tokens: Hardly any answer ends before it has this many tokens.
        usual_tokens: The median.
    """

    def __init__(self) -> None:
        self.short_tokens = 0.0
        self.usual_tokens = _USUAL_ANSWER_TOKENS
        self._by_age: deque[int] = deque()
        self._by_length: list[int] = []

    def add(self, tokens: int) -> None:
        lengths = self._by_length
        self._by_age.append(tokens)
        insort(lengths, tokens)
        if len(lengths) > _REMEMBERED_ANSWERS:
            del lengths[bisect_left(lengths, self._by_age.popleft())]
        if len(lengths) >= _FEWEST_ANSWERS:
            self.short_tokens = _CREDIT * lengths[int(_SHORT_ANSWER_SHARE * len(lengths))]
            self.usual_tokens = lengths[len(lengths) // 2]


class Slack(NamedTuple):
    """The slack of the request that has least.

    Attributes:
        time_us: The longest that the next step may take.
        step_allowance_us: What its target allows for each step.
    """

    time_us: float = math.inf
    step_allowance_us: float = math.inf


def least_slack(
    now_us: float,
    paces: Iterable[Pace],
    answers: AnswerLengths,
    *,
    token_us: float,
    quickest_token_us: float,
    accept_length: float,
) -> Slack:
    """Find the least slack among the requests that can still meet their targets."""
    least_us = math.inf
    its_tpot_us = math.inf
    short_tokens = answers.short_tokens
    for first_token_us, tokens_made, tpot_us in paces:
        slack_us = first_token_us + tokens_made * tpot_us - now_us
        if slack_us >= least_us:
            continue
        most_gain_us = tpot_us - quickest_token_us
        if most_gain_us <= 0 or -slack_us > answers.usual_tokens * most_gain_us:
            continue  # It is late whatever is done, so nobody waits for it.
        if tokens_made < short_tokens and tpot_us > token_us:
            slack_us += (short_tokens - tokens_made) * (tpot_us - token_us)
        if slack_us < least_us:
            least_us = slack_us
            its_tpot_us = tpot_us
    return Slack(least_us, its_tpot_us * accept_length)
