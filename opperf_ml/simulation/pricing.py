"""The time of a stretch: a run of steps of the same batches, which is simulated in one go."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from opperf_ml.core.constants import assumed
from opperf_ml.simulation.batch import Batch, TokenCounts, most_steps_while
from opperf_ml.step.step_model import StepModel

_STRETCH_GROWTH = assumed(
    0.25, "A decode's time is taken as a straight line while contexts grow by at most this share."
)
_LEAST_STRETCH_TOKENS = assumed(
    256, "However short the contexts, a decode's time is taken as straight over this many tokens."
)

# One for each replica of a group that steps together, and None for one that has no work.
Batches = Sequence[Batch | None]


@dataclass(slots=True, eq=False)
class Stretch:
    """Steps whose times lie on a straight line."""

    batches: Batches
    start_us: float
    steps: int
    first_step: TokenCounts  # The largest of the batches.
    first_step_us: float
    rise_us: float = 0.0  # From each step to the next.

    @property
    def time_us(self) -> float:
        return self.time_of(self.steps)

    def time_of(self, steps: int) -> float:
        """The time of its first few steps."""
        return steps * (self.first_step_us + self.rise_us * (steps - 1) / 2)

    def steps_begun_before(self, time_us: float) -> int:
        elapsed_us = time_us - self.start_us
        return most_steps_while(lambda steps: self.time_of(steps - 1) < elapsed_us, self.steps)


class StretchPricer:
    """Prices batches with a step model. Every step's time is multiplied by `slowdown`."""

    def __init__(self, step: StepModel, slowdown: float = 1.0) -> None:
        self._step = step
        self._slowdown = slowdown

    def stretch(self, batches: Batches, start_us: float, most_steps: float) -> Stretch:
        """Price the first step and the last, and take those between as a straight line."""
        usual, decisive = _representatives(batches)
        steps = int(min(most_steps, *map(_straight_steps, filter(None, batches))))
        first_step, first_step_us = self._price(usual, decisive, after_steps=0)
        stretch = Stretch(batches, start_us, steps, first_step, first_step_us)
        if steps > 1:
            _, last_step_us = self._price(usual, decisive, after_steps=steps - 1)
            stretch.rise_us = (last_step_us - first_step_us) / (steps - 1)
        return stretch

    def stage_shares(self, stretch: Stretch) -> Sequence[float]:
        return self._step._stage_shares(stretch.first_step)

    def _price(
        self, usual: Batch | None, decisive: list[Batch], after_steps: int
    ) -> tuple[TokenCounts, float]:
        counts = usual.token_counts(after_steps) if usual else []
        if not decisive:
            return counts, self._step.predict(counts) * self._slowdown
        others = [batch.token_counts(after_steps) for batch in decisive]
        return others[0], self._step.predict(counts, others=others) * self._slowdown


def _representatives(batches: Batches) -> tuple[Batch | None, list[Batch]]:
    """A usual batch, and those that decide how long all the replicas wait, the largest first.

    A step takes as long as its busiest replica in each part, and the experts see the mean. So only
    the batches with prompts, the most requests and the most context need be priced exactly. One
    of the mean size stands for the rest.
    """
    if len(batches) == 1:
        return batches[0], []
    busy = [batch for batch in batches if batch]
    decisive = {id(batch): batch for batch in busy if batch.chunks}
    most_requests = max(busy, key=lambda batch: len(batch.decodes))
    most_context = max(busy, key=lambda batch: batch.decodes.cached_tokens)
    decisive[id(most_requests)] = most_requests
    decisive[id(most_context)] = most_context
    largest_first = sorted(decisive.values(), key=lambda batch: -batch.new_tokens)
    rest = [batch for batch in batches if id(batch) not in decisive]
    if not rest:
        return largest_first[-1], largest_first[:-1]
    sizes = [len(batch.decodes) if batch else 0 for batch in rest]
    mean_size = sum(sizes) / len(sizes)
    nearest_size = min(sizes, key=lambda size: abs(size - mean_size))
    return rest[sizes.index(nearest_size)], largest_first


def _straight_steps(batch: Batch) -> int:
    """Count the batch's steps over which its time can be taken as a straight line."""
    if batch.most_steps == 1:
        return 1
    mean_context = batch.decodes.cached_tokens / len(batch.decodes)
    growth_tokens = max(_STRETCH_GROWTH * mean_context, _LEAST_STRETCH_TOKENS)
    return min(batch.most_steps, math.ceil(growth_tokens / batch.decodes.accept_length))
