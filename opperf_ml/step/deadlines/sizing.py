"""How much of the most pressing prompts a step should carry, and when."""

from bisect import bisect_left
from collections.abc import Iterator
from typing import NamedTuple

from opperf_ml.step.deadlines.prices import Prices, TokenCounts
from opperf_ml.step.deadlines.queue import Prompt, Supply
from opperf_ml.step.deadlines.slack import Slack
from opperf_ml.step.prefill_budget import LEAST_CHUNK

Chunks = list[tuple[Prompt, int]]  # Prompts in order, each with its tokens in the step.


class Option(NamedTuple):
    """Some chunks that a step could carry. Of two options, the greater is the better.

    Attributes:
        is_in_time: Whether the first prompt can then still meet its deadline.
        efficiency: Their work, over the time that they add to the step.
        idle_steps: The steps that must first bank slack for them.
    """

    is_in_time: bool
    efficiency: float
    idle_steps: float
    chunks: Chunks


class Sizer:
    """Cuts chunks to go beside one step's decodes."""

    def __init__(self, prices: Prices, decodes: TokenCounts, align: int) -> None:
        self._prices = prices
        self._decodes = decodes
        self._align = align
        self._time_with = prices.beside(decodes)
        self.decode_us = self._time_with([])

    def best(
        self, wanted: Chunks, longest_us: float, deadline_us: float, slack: Slack, supply: Supply
    ) -> Option:
        """Find the most efficient step that lets the first prompt meet this deadline, if any does.

        It takes no longer than `longest_us`, if any chunk fits in that.
        """
        best = None
        for chunks in self._sizes(wanted):
            step_us = self._step_us(chunks)
            if step_us > longest_us and (shorter := self.within(longest_us, chunks)):
                option = self._rated(shorter, self._step_us(shorter), deadline_us, slack, supply)
            else:
                option = self._rated(chunks, step_us, deadline_us, slack, supply)
            if best is None or option[:2] > best[:2]:
                best = option
        assert best
        return best

    def within(self, budget_us: float, chunks: Chunks, quantile: float | None = None) -> Chunks:
        """The most of these chunks, from the front, that a step of this time can carry.

        A chunk that may be cut only at a block's end gets one block, if a part of one would fit.
        """
        counts = _counts(chunks)

        def is_too_many(count: int) -> bool:
            return self._prices.step_us(self._decodes + counts[:count], quantile) > budget_us

        if not is_too_many(len(chunks)):
            return chunks
        whole = bisect_left(range(1, len(chunks)), True, key=is_too_many)
        batch = self._decodes + counts[:whole]
        tokens = self._prices.largest_chunk(budget_us, batch, counts[whole], quantile)
        if tokens < LEAST_CHUNK:
            return chunks[:whole]
        return self._cut(chunks, _tokens(chunks[:whole]) + tokens)

    def _sizes(self, wanted: Chunks) -> Iterator[Chunks]:
        """The steps that are worth comparing. Those between them only cost more for each token."""
        prices = self._prices
        tokens = _tokens(wanted)
        if tokens < most_tokens(prices, self._align):
            yield wanted
        else:
            yield self._cut(wanted, prices.efficient_tokens)
        graph_tokens = prices.graph_tokens - len(self._decodes) * prices.decode_tokens
        if max(LEAST_CHUNK, self._align) <= graph_tokens < tokens:
            yield self._cut(wanted, graph_tokens)
        if len(wanted) > 1:
            yield wanted[:1]

    def _rated(
        self, chunks: Chunks, step_us: float, deadline_us: float, slack: Slack, supply: Supply
    ) -> Option:
        work_us = 0.0
        for prompt, tokens in chunks:
            work_us += self._prices.work_us(tokens, prompt.cached_tokens)
        efficiency = work_us / max(step_us - self.decode_us, 1.0)
        idle_steps = slack.steps_until(step_us, self.decode_us)
        spare_us = deadline_us - supply.now_us - idle_steps * self.decode_us - step_us
        first, tokens = chunks[0]
        rest_us = first.work_us * (1 - tokens / first.tokens_to_go)
        is_in_time = spare_us >= 0 and rest_us <= spare_us * max(supply.paced_share, 0.0)
        return Option(is_in_time, efficiency, idle_steps, chunks)

    def _cut(self, chunks: Chunks, most: int) -> Chunks:
        """The first so many tokens, in whole blocks, and at least one block."""
        kept: Chunks = []
        for prompt, tokens in chunks:
            if tokens > most:
                part = most // self._align * self._align
                if part or not kept:
                    kept.append((prompt, part or min(tokens, self._align)))
                break
            kept.append((prompt, tokens))
            most -= tokens
        return kept

    def _step_us(self, chunks: Chunks) -> float:
        return self._time_with(_counts(chunks))


def most_tokens(prices: Prices, align: int) -> int:
    """A step takes up to half as much again as is efficient, rather than leave a small rest."""
    return max(3 * prices.efficient_tokens // 2, align)


def _counts(chunks: Chunks) -> TokenCounts:
    return [(tokens, prompt.cached_tokens) for prompt, tokens in chunks]


def _tokens(chunks: Chunks) -> int:
    return sum([tokens for _, tokens in chunks])
