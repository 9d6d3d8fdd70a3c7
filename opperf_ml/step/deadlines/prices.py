"""What steps and prompts cost, going by a step model that may be learning."""

from opperf_ml.step.step_model import StepModel

TokenCounts = list[tuple[int, int]]  # The new tokens and the cached tokens of each request.

_CHUNK_SIZES = (64, 128, 256, 512, 768, 1024, 1536, 2048, 3072, 4096, 6144, 8192, 16384)
_LONG_CONTEXT = 16384
_NEARLY_CHEAPEST = 1.05
_MOST_STALE_STEPS = 64


class Prices:
    """Prices a step exactly, and a waiting prompt by two rates, so that a long queue is cheap.

    A prompt's *work* is the time that it adds to the steps that carry it, in efficient chunks.

    Attributes:
        lone_decode_us: The time of the quickest step.
        efficient_tokens: The smallest chunk that costs nearly as little for each token as any.
        efficient_step_us: The time of a step with that chunk alone.
    """

    def __init__(self, step: StepModel, slowdown: float) -> None:
        self._step = step
        self._slowdown = slowdown
        self._read_rates()

    def refresh(self) -> None:
        """Take up what the model has learned: often at first, and then now and then."""
        if self._step.observations >= self._stale_at_observations:
            self._read_rates()

    def step_us(self, batch: TokenCounts, quantile: float | None = None) -> float:
        return self._slowdown * self._step.predict(batch, quantile=quantile)

    def largest_chunk(
        self,
        budget_us: float,
        batch: TokenCounts,
        chunk: tuple[int, int],
        align: int,
        quantile: float | None,
    ) -> int:
        """How many of the chunk's tokens fit beside the batch."""
        tokens, cached = chunk
        return self._step.max_tokens_within(
            budget_us / self._slowdown,
            batch,
            limit=tokens,
            cached=cached,
            align=align,
            quantile=quantile,
        )

    def work_us(self, tokens: int, cached_tokens: int) -> float:
        mean_context = cached_tokens + (tokens - self.efficient_tokens) / 2
        if mean_context < cached_tokens:
            mean_context = cached_tokens
        return tokens * (self._token_us + self._context_us * mean_context)

    def _read_rates(self) -> None:
        observations = self._step.observations
        self._stale_at_observations = observations + min(1 + observations // 8, _MOST_STALE_STEPS)
        self.lone_decode_us = self.step_us([(1 + self._step.speculative_tokens, 1)])
        times_us = {size: self.step_us([(size, 0)]) for size in _CHUNK_SIZES}
        cheap_us = _NEARLY_CHEAPEST * min(time_us / size for size, time_us in times_us.items())
        tokens = next(size for size, time_us in times_us.items() if time_us / size <= cheap_us)
        step_us = times_us[tokens]
        self.efficient_tokens = tokens
        self.efficient_step_us = step_us
        self._token_us = max(step_us - self.lone_decode_us, step_us / 2) / tokens
        attention_us = self.step_us([(tokens, _LONG_CONTEXT)]) - step_us
        self._context_us = max(attention_us, 0.0) / (tokens * _LONG_CONTEXT)
