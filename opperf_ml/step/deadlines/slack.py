"""Banked slack: how long a step may take before some decoding request falls behind its TPOT.

A request that has made n tokens is on pace if its next comes by its first token's time plus n times
its TPOT target. Steps of decodes alone are quicker than the target, so each adds to the slack.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

from opperf_ml.core.constants import assumed
from opperf_ml.step.deadlines.recent import Recent

# A decoding request's first token's time, the tokens that it has made, and its TPOT target.
Pace = tuple[float, float, float]

_FEWEST_ANSWERS = 20
_USUAL_ANSWER_TOKENS = assumed(128, "The length of an answer, until some have been seen to end.")
_CREDITED_SHARE = assumed(
    0.5,
    "A request may borrow the slack of this share of a short answer (the lower quartile). It was"
    " chosen on simulated loads, with other seeds than those that are reported.",
)


class AnswerLengths:
    """What the latest answers suggest. No request's own length is known before it ends.

    Attributes:
        credited_tokens: Few answers end before they have this many tokens, so a new request need
            not be on pace until then.
        usual_tokens: The median.
    """

    def __init__(self) -> None:
        self.credited_tokens = 0.0
        self.usual_tokens: float = _USUAL_ANSWER_TOKENS
        self._lengths = Recent()

    def add(self, tokens: int) -> None:
        self._lengths.add(tokens)
        if len(self._lengths) >= _FEWEST_ANSWERS:
            self.credited_tokens = _CREDITED_SHARE * self._lengths.quantile(0.25)
            self.usual_tokens = self._lengths.quantile(0.5)


class Slack(NamedTuple):
    """The slack of the request that has least.

    Attributes:
        time_us: The longest that the next step may take.
        credit_us: The part of that which it has still to bank.
        step_allowance_us: What its target allows for each step.
    """

    time_us: float
    credit_us: float
    step_allowance_us: float

    def steps_until(self, step_us: float, decode_us: float) -> float:
        """How many steps of decodes alone must pass before a step may take so long."""
        if step_us <= self.time_us:
            return 0
        gain_us = self.step_allowance_us - decode_us
        if gain_us <= 0:
            return math.inf
        return math.ceil((step_us - self.time_us + self.credit_us) / gain_us)


def least_slack(
    now_us: float,
    paces: Iterable[Pace],
    answers: AnswerLengths,
    *,
    decode_us: float,
    lone_decode_us: float,
    accept_length: float,
) -> Slack:
    """Find the least slack among the requests that can still meet their targets."""
    token_us = decode_us / accept_length
    quickest_token_us = lone_decode_us / accept_length
    credited_tokens = answers.credited_tokens
    least_us = math.inf
    its_credit_us = 0.0
    its_tpot_us = math.inf
    for first_token_us, tokens_made, tpot_us in paces:
        banked_us = first_token_us + tokens_made * tpot_us - now_us
        if banked_us >= least_us:
            continue
        most_gain_us = tpot_us - quickest_token_us
        if most_gain_us <= 0 or -banked_us > answers.usual_tokens * most_gain_us:
            continue  # It is late whatever is done, so nobody waits for it.
        credit_us = 0.0
        if tokens_made < credited_tokens and tpot_us > token_us:
            credit_us = (credited_tokens - tokens_made) * (tpot_us - token_us)
        if banked_us + credit_us < least_us:
            least_us = banked_us + credit_us
            its_credit_us = credit_us
            its_tpot_us = tpot_us
    return Slack(least_us, its_credit_us, its_tpot_us * accept_length)
