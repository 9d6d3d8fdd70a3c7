"""The time that a replica's steps take, from a step model."""

import math
from dataclasses import dataclass

from opperf_ml.core.constants import assumed
from opperf_ml.simulation.batch import Batch, Stretch, TokenCounts, most_steps_while, steps_to_gain
from opperf_ml.step.step_model import StepModel

_STRETCH_GROWTH = assumed(
    0.25, "A decode's time is taken as a straight line while contexts grow by at most this share."
)
_LEAST_STRETCH_TOKENS = assumed(
    256, "However short the contexts, a decode's time is taken as straight over this many tokens."
)


@dataclass
class OtherRanks:
    """A stand-in for the data-parallel ranks that share experts with the one simulated.

    All ranks wait whenever one has a prompt. The others are taken to get theirs as often as this
    one does, at random moments.
    """

    count: int
    mean_input_tokens: float
    mean_output_tokens: float
    prompt_budget: int  # That of the latest step that had prompts.

    @property
    def chunk_tokens(self) -> int:
        return min(round(self.mean_input_tokens), self.prompt_budget)

    def chance_of_a_chunk(self, batch: Batch) -> float:
        """Return the chance that any of them has a chunk, in a step of these decodes."""
        requests_a_step = len(batch.decodes) * batch.accept_length / self.mean_output_tokens
        chunks_a_step = requests_a_step * self.mean_input_tokens / self.chunk_tokens
        return 1 - math.exp(-self.count * chunks_a_step)


class StepPricer:
    """Turns a batch into a stretch of steps. Every step's time is multiplied by `slowdown`."""

    def __init__(
        self, step: StepModel, slowdown: float = 1.0, other_ranks: OtherRanks | None = None
    ) -> None:
        self._step = step
        self._slowdown = slowdown
        self._other_ranks = other_ranks

    def price(self, batch: Batch, horizon_us: float) -> Stretch:
        """Take as many steps as the batch allows and as begin within the horizon, or else one."""
        if not batch.chunks:
            return self._decode_stretch(batch, horizon_us)
        if self._other_ranks:
            self._other_ranks.prompt_budget = batch.prompt_budget
        counts = batch.token_counts()
        return Stretch(batch, counts, steps=1, time_us=self._step.predict(counts) * self._slowdown)

    def _decode_stretch(self, batch: Batch, horizon_us: float) -> Stretch:
        """Price the first step and the last, and take those between as a straight line."""
        first_step = batch.token_counts()
        most_steps = min(batch.most_steps, _straight_steps(first_step, batch.accept_length))
        first_us = self._decode_us(batch, first_step)
        rise_us = 0.0
        if most_steps > 1:
            last_us = self._decode_us(batch, batch.token_counts(after_steps=most_steps - 1))
            rise_us = (last_us - first_us) / (most_steps - 1)

        def time_us(steps: int) -> float:
            return steps * (first_us + rise_us * (steps - 1) / 2)

        steps = most_steps_while(lambda steps: time_us(steps - 1) < horizon_us, most_steps)
        return Stretch(batch, first_step, steps, time_us(steps))

    def _decode_us(self, batch: Batch, counts: TokenCounts) -> float:
        """Return one step's time, with the mean wait for other ranks' prompts."""
        time_us = self._step.predict(counts)
        if ranks := self._other_ranks:
            with_chunk = [*counts, (ranks.chunk_tokens, 0)]
            wait_us = max(self._step.predict(counts, others=[with_chunk]) - time_us, 0.0)
            time_us += ranks.chance_of_a_chunk(batch) * wait_us
        return time_us * self._slowdown


def _straight_steps(decodes: TokenCounts, accept_length: float) -> int:
    """Count the steps over which the time of these decodes can be taken as a straight line."""
    mean_context = sum([cached for _, cached in decodes]) / len(decodes)
    growth_tokens = max(_STRETCH_GROWTH * mean_context, _LEAST_STRETCH_TOKENS)
    return steps_to_gain(growth_tokens, accept_length)
