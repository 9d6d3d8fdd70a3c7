"""What steps and prompts cost, going by a step model that may be learning."""

from collections.abc import Callable

from opperf_ml.core.constants import assumed
from opperf_ml.step.batch import packed_batch
from opperf_ml.step.step_model import StepModel

TokenCounts = list[tuple[int, int]]  # The new tokens and the cached tokens of each request.

_NEARLY_CHEAPEST = assumed(
    1.05, "A chunk is efficient if a token of it costs at most this many times the least."
)
_CHUNK_SIZES = (64, 128, 256, 512, 768, 1024, 1536, 2048, 3072, 4096, 6144, 8192, 16384)
_LONG_CONTEXT = 16384
_MOST_STALE_STEPS = 64


class Prices:
    """Prices a step exactly, and a waiting prompt by two rates, so that a long queue is cheap.

    A prompt's *work* is the time that it adds to the steps that carry it, in efficient chunks.

    Attributes:
        decode_tokens: The new tokens of a decode.
        graph_tokens: The most tokens in a step that carries a prompt and still replays a graph.
        lone_decode_us: The time of the quickest step.
        efficient_tokens: The smallest chunk that costs nearly as little for each token as any.
        efficient_step_us: The time of a step with that chunk alone.
    """

    def __init__(self, step: StepModel, slowdown: float) -> None:
        self._step = step
        self._slowdown = slowdown
        self.decode_tokens = 1 + step.speculative_tokens
        self.graph_tokens = 0
        if step.graph_mode != "full_decode_only":
            self.graph_tokens = max(step._deployment.capture_sizes, default=0)
        self.read_rates()

    @property
    def are_stale(self) -> bool:
        """Whether the model has learned enough more: soon at first, and then now and then."""
        return self._step.observations >= self._stale_at_observations

    def read_rates(self) -> None:
        observations = self._step.observations
        self._stale_at_observations = observations + min(1 + observations // 8, _MOST_STALE_STEPS)
        self.lone_decode_us = self.step_us([(self.decode_tokens, 1)])
        times_us = {size: self.step_us([(size, 0)]) for size in _CHUNK_SIZES}
        cheap_us = _NEARLY_CHEAPEST * min(time_us / size for size, time_us in times_us.items())
        tokens = next(size for size, time_us in times_us.items() if time_us / size <= cheap_us)
        step_us = times_us[tokens]
        self.efficient_tokens = tokens
        self.efficient_step_us = step_us
        self._token_us = max(step_us - self.lone_decode_us, step_us / 2) / tokens
        attention_us = self.step_us([(tokens, _LONG_CONTEXT)]) - step_us
        self._context_us = max(attention_us, 0.0) / (tokens * _LONG_CONTEXT)

    def step_us(self, batch: TokenCounts, quantile: float | None = None) -> float:
        return self._slowdown * self._step.predict(batch, quantile=quantile)

    def beside(self, decodes: TokenCounts) -> Callable[[TokenCounts], float]:
        """Make a function from some chunks to the step's time. It packs the decodes only once."""
        packed = packed_batch(decodes)
        return lambda chunks: (
            self._slowdown * self._step._predict_packed(packed + packed_batch(chunks))
        )

    def largest_chunk(
        self, budget_us: float, batch: TokenCounts, chunk: tuple[int, int], quantile: float | None
    ) -> int:
        """How many of the chunk's tokens fit beside the batch."""
        tokens, cached = chunk
        return self._step.max_tokens_within(
            budget_us / self._slowdown, batch, limit=tokens, cached=cached, quantile=quantile
        )

    def work_us(self, tokens: int, cached_tokens: int) -> float:
        mean_context: float = cached_tokens
        if tokens > self.efficient_tokens:
            mean_context += (tokens - self.efficient_tokens) / 2
        return tokens * (self._token_us + self._context_us * mean_context)
