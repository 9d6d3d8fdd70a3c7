"""The rate that a server would hold if requests came evenly. Real traffic gets less.

It tells a search where to begin, and which splits cannot win.
"""

import math
from typing import NamedTuple

from opperf_ml.llm.memory import Memory
from opperf_ml.simulation.schedulers.base import Role
from opperf_ml.simulation.sizing.choices import REQUEST_LIMITS
from opperf_ml.simulation.traffic import Traffic
from opperf_ml.step.step_model import StepModel

_PREFILL_STEP_TOKENS = 8192


class Ideal(NamedTuple):
    rate: float  # Requests a second, for one group of replicas.
    lacks_cache: bool  # Whether it is the cache, and not the target, that ends the batch's growth.


def ideal_of(
    step: StepModel,
    memory: Memory,
    role: Role,
    traffic: Traffic,
    tpot_us: float,
    accept_length: float,
) -> Ideal:
    request = _MeanRequest(step, role, traffic, accept_length)
    cache_holds = memory.kv_bytes / memory.request_bytes(request.context)
    least_us = request.device_us(decodes=1)
    for decodes in REQUEST_LIMITS[1:]:
        least_us = min(least_us, request.device_us(decodes))
        # The last batch that is counted is too large, so that the rate errs on the high side.
        is_too_slow = request.decode_step_us(decodes) > tpot_us * accept_length
        lacks_cache = not is_too_slow and decodes * step.pp > cache_holds
        if is_too_slow or lacks_cache:
            break
    return Ideal(1e6 * step.replicas * step.pp / max(least_us, 1.0), lacks_cache)


class _MeanRequest:
    def __init__(self, step: StepModel, role: Role, traffic: Traffic, accept_length: float) -> None:
        self._step = step
        self._decode_steps = float(traffic.output_tokens.mean() - 1) / accept_length
        self._prompt_tokens = 0 if role is Role.DECODE else _uncached_tokens(traffic)
        self.context = int(traffic.input_tokens.mean() + traffic.output_tokens.mean() / 2)

    def decode_step_us(self, decodes: int) -> float:
        return self._step.predict(self._decodes(decodes))

    def device_us(self, decodes: int) -> float:
        """Its share of the steps, with prompts either in steps of their own or spread over all."""
        if not self._decode_steps:
            return self._prefill_us()
        steps_for_each = self._decode_steps / decodes
        apart_us = self._prefill_us() + steps_for_each * self.decode_step_us(decodes)
        mixed = self._decodes(decodes) + self._prompts(int(self._prompt_tokens / steps_for_each))
        return min(apart_us, steps_for_each * self._step.predict(mixed))

    def _prefill_us(self) -> float:
        step_us = self._step.predict(self._prompts(_PREFILL_STEP_TOKENS))
        return step_us * self._prompt_tokens / _PREFILL_STEP_TOKENS

    def _decodes(self, count: int) -> list[tuple[int, int]]:
        return [(1 + self._step.speculative_tokens, self.context)] * count

    def _prompts(self, tokens: int) -> list[tuple[int, int]]:
        """Prompts of the mean length, as many as make up so many tokens."""
        if not (tokens and self._prompt_tokens):
            return []
        count = math.ceil(tokens / self._prompt_tokens)
        return [(tokens // count, 0)] * count


def _uncached_tokens(traffic: Traffic) -> int:
    """The mean of a prompt, if every prefix that is sent twice is then in the cache."""
    segments = [segment for prefix in traffic.prefixes for segment in prefix]
    repeated_tokens = sum(tokens for _, tokens in segments) - sum(dict(segments).values())
    cached_tokens = max(repeated_tokens, int(traffic.known_hit_tokens.sum()))
    return max((int(traffic.input_tokens.sum()) - cached_tokens) // len(traffic), 1)
