"""The harm that a new request would come to on one replica, and would do to the others there.

Harm is its forecast TTFT as a share of its target, plus the number of requests that it is expected
to make late. It is worked out from what a real router has: the lengths and targets of the requests
that it has sent, their tokens as they stream back, and what the prefix caches hold.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

from opperf_ml.simulation.forecasts.replay import Forecaster, Occupancy, Prompt
from opperf_ml.simulation.request import Request
from opperf_ml.simulation.schedulers.base import Role


class Harm(NamedTuple):
    """The less the better. Between equal harms, the sooner first token wins."""

    harm: float
    ttft_us: float


class _Sent(NamedTuple):
    time_us: float
    prompt: Prompt


class SentRequests:
    """A router's record of the requests that one replica has."""

    def __init__(self, forecaster: Forecaster, slowdown: float) -> None:
        self._forecaster = forecaster
        self._slowdown = slowdown
        self._sent: dict[Request, _Sent] = {}  # The oldest first.
        self._prompt_ended_us = 0.0  # The last time that one did, of the requests that have left.

    def add(self, request: Request, prompt: Prompt, now_us: float) -> None:
        self._sent[request] = _Sent(now_us, prompt)

    def remove(self, request: Request, now_us: float) -> int:
        """Forget a request that has left, and return the length of its answer here."""
        self._prompt_ended_us = max(self._prompt_ended_us, request.first_token_us or now_us)
        return request.final_tokens - sum(self._sent.pop(request).prompt) + 1

    def harm_of(
        self,
        request: Request,
        prompt: Prompt,
        contexts: Mapping[Request, int],
        now_us: float,
        answer_tokens: float,
    ) -> Harm:
        """`contexts` has the requests that decode, and `answer_tokens` is an answer's mean."""
        occupancy = self._occupancy(contexts, now_us)
        outlook = self._forecaster.outlook(prompt, occupancy, answer_tokens)
        ttft_us = self._slowdown * outlook.ttft_us
        harm = ttft_us / request.ttft_target_us
        if self._forecaster.rules.role is Role.PREFILL:  # Nothing decodes here.
            return Harm(harm, ttft_us)
        tpot_us = self._slowdown * outlook.tpot_us
        delay_us = self._slowdown * outlook.delay_us
        if tpot_us > request.tpot_target_us:
            harm += 1  # It would be late itself.
        for other in self._sent:
            if tpot_us < other.tpot_target_us < math.inf:
                slack_us = self._slack_us(other, contexts, now_us)
                gain_us = answer_tokens * (other.tpot_target_us - tpot_us)
                harm += _risk(slack_us - delay_us, gain_us) - _risk(slack_us, gain_us)
        return Harm(harm, ttft_us)

    def _occupancy(self, contexts: Mapping[Request, int], now_us: float) -> Occupancy:
        """Nobody tells a router how far a prompt has come, only when the one before it ended."""
        waiting = [sent for request, sent in self._sent.items() if request not in contexts]
        began_us = now_us
        if waiting:
            first_tokens_us = [request.first_token_us or 0.0 for request in contexts]
            began_us = max(waiting[0].time_us, self._prompt_ended_us, *first_tokens_us)
        return Occupancy(
            contexts=list(contexts.values()),
            waiting=[sent.prompt for sent in waiting],
            elapsed_us=(now_us - began_us) / self._slowdown,
        )

    def _slack_us(self, request: Request, contexts: Mapping[Request, int], now_us: float) -> float:
        """How long its next token could take, if that were its last, and still be on time."""
        if request.first_token_us is None or request not in contexts:
            return 0.0
        tokens_made = contexts[request] - sum(self._sent[request].prompt) + 1
        return request.first_token_us + tokens_made * request.tpot_target_us - now_us


def _risk(slack_us: float, gain_us: float) -> float:
    """The chance that an answer ends before it has made up the time that it is behind.

    It gains on its target with each token, and by `gain_us` over an answer of the mean length.
    How long it has still to go is taken as exponential.
    """
    return -math.expm1(min(slack_us, 0.0) / gain_us)
