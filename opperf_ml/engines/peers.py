"""Telling a rank's own time from that of the ranks which share its experts, its *peers*.

Such ranks step together, so each step lasts as long as the slowest rank's. A scheduler sees none of
its peers' batches. If it learned every step, it would come to believe that a few decodes take as
long as a peer's prompt, and would give its target up.
"""

import math
from collections import deque

from opperf_ml.core.constants import assumed
from opperf_ml.step.step_model import StepModel

_TOLERANCE = assumed(1.25, "A step that is slower than expected by more than this was held up.")
_FULL_SHARE = assumed(0.8, "A step that is sized to this share of the target has no slower peer.")
_DECODE_RUN = assumed(512, "Peers seldom have a prompt in so many steps on end.")
_PROMPT_RUN = assumed(16, "Peers seldom have the larger prompt so many times on end.")


class PeerFilter:
    """Picks the steps whose time was this rank's own."""

    def __init__(self, step: StepModel, target_us: float, quantile: float) -> None:
        self._step = step
        self._target_us = target_us
        self._quantile = quantile
        # Measured over predicted, in the latest steps of each kind.
        self._decode_ratios = deque[float](maxlen=_DECODE_RUN)
        self._prompt_ratios = deque[float](maxlen=_PROMPT_RUN)

    def is_own(self, batch: list[tuple[int, int]], predicted_us: float, measured_us: float) -> bool:
        ratio = measured_us / predicted_us
        if ratio <= _TOLERANCE:
            self._ratios_of_kind(batch).append(ratio)
            return True
        if self._fills_the_target(batch):
            return True
        if measured_us <= _TOLERANCE * self._target_us < math.inf:
            return False  # A peer that fills the same target accounts for it.
        # If even the quickest of a long run is slow, it is the prediction that is wrong.
        ratios = self._ratios_of_kind(batch)
        ratios.append(ratio)
        return len(ratios) == ratios.maxlen and ratio <= _TOLERANCE * min(ratios)

    def _fills_the_target(self, batch: list[tuple[int, int]]) -> bool:
        share = self._step.predict(batch, quantile=self._quantile) / self._target_us
        return _FULL_SHARE <= share <= 1 / _FULL_SHARE

    def _ratios_of_kind(self, batch: list[tuple[int, int]]) -> deque[float]:
        most_new_tokens, _ = max(batch)
        has_prompt = most_new_tokens > 1 + self._step.speculative_tokens
        return self._prompt_ratios if has_prompt else self._decode_ratios
