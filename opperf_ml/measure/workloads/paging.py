"""A batch of equal requests over a paged cache, as the Ascend attention ops take it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from opperf_ml.measure.workloads.bench import Bench

PAGE = 128
MOST_SEQUENCES = 4096  # In the packed (TND) layout.
LATENT_HEADS = (1, 2, 4, 8, 16, 32, 64, 128)


@dataclass(frozen=True)
class Pages:
    """Every request has consecutive pages of its own: shared ones would inflate cache hits."""

    bench: Bench
    batch: int
    length: int

    @property
    def per_request(self) -> int:
        return -(-self.length // PAGE)

    @property
    def lengths(self) -> list[int]:
        return [self.length] * self.batch

    def table(self) -> Tensor:
        return self.bench.integers(torch.arange(self.batch * self.per_request).view(self.batch, -1))

    def pool(self, name: str, token: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """[pages, PAGE, *token]"""
        return self.bench.normal(name, (self.batch * self.per_request, PAGE, *token), dtype)

    def unpaged(self, name: str, token: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """The values of `pool`, as [batch, length, *token]."""
        return self.pool(name, token, dtype).view(self.batch, -1, *token)[:, : self.length]


def running_sums(batch: int, length: int) -> list[int]:
    return list(range(length, length * batch + 1, length))


def causal_mask(bench: Bench) -> Tensor:
    """The kernels take this one mask whatever the lengths."""
    return bench.integers(torch.ones(2048, 2048, dtype=torch.int8).triu(1), torch.int8)


def paged_length(length: int) -> int:
    return -(-length // PAGE) * PAGE
