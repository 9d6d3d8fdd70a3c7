"""A batch of equal requests over a paged cache, as the Ascend attention ops take it.

The ops name a layout by its axes: B is the batch, S a request's tokens, N the heads and D a head's
width. T is the tokens of all the requests, packed end to end.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from opperf_ml.core.rounding import ceil_div, next_multiple
from opperf_ml.measure.workloads.bench import Bench

PAGE_TOKENS = 128
MOST_REQUESTS = 4096  # In the packed (TND) layout.

# The values of the ops' `sparse_mode`.
NO_MASK = 0
CAUSAL = 3
BAND = 4
_MASK_SIDE = 2048


@dataclass(frozen=True)
class Pages:
    """The cache of `batch` requests, each of `length` tokens.

    Every request has consecutive pages of its own, because shared ones would inflate cache hits.
    """

    bench: Bench
    batch: int
    length: int

    @property
    def per_request(self) -> int:
        return ceil_div(self.length, PAGE_TOKENS)

    @property
    def lengths(self) -> list[int]:
        return [self.length] * self.batch

    def table(self) -> Tensor:
        """The block table, which lists the pages of each request."""
        page_numbers = torch.arange(self.batch * self.per_request)
        return self.bench.integers(page_numbers.view(self.batch, -1))

    def last_slots(self) -> Tensor:
        """Where each request's last token lies, counted in tokens from the start of the pool."""
        request_slots = self.per_request * PAGE_TOKENS
        return self.bench.integers(
            [request * request_slots + self.length - 1 for request in range(self.batch)]
        )

    def pool(self, name: str, token_size: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Random values for every page, as [pages, PAGE_TOKENS, *token_size]."""
        size = (self.batch * self.per_request, PAGE_TOKENS, *token_size)
        return self.bench.normal(name, size, dtype)

    def unpaged(self, name: str, token_size: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """The values of `pool`, as [batch, length, *token_size]."""
        by_request = self.pool(name, token_size, dtype).view(self.batch, -1, *token_size)
        return by_request[:, : self.length]


def running_sums(batch: int, length: int) -> list[int]:
    """Where each request ends, when `batch` requests of one length are packed end to end."""
    return list(range(length, length * batch + 1, length))


def causal_mask(bench: Bench) -> Tensor:
    """The one mask that the kernels take, whatever the lengths."""
    hidden = torch.ones(_MASK_SIDE, _MASK_SIDE, dtype=torch.int8).triu(1)
    return bench.integers(hidden, torch.int8)


def paged_length(length: int) -> int:
    """The tokens that a request's pages have room for."""
    return next_multiple(length, PAGE_TOKENS)
