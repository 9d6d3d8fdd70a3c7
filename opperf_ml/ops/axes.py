"""The axes of the theory grid, as Huawei's msModeling lists them for its operator database."""

from collections.abc import Sequence
from typing import Any

import numpy as np

# fmt: off
WIDTHS = (
    128, 192, 256, 320, 384, 448, 512, 640, 768, 896, 1024, 1280, 1536, 1728, 1792, 2048, 2304, 2560, 3072, 3456,
    3584, 4096, 4608, 5120, 6144, 6912, 7168, 8192, 10240, 12288, 13824, 14336, 16384, 18432, 27648, 28672, 55296,
)
GEMM_ROWS = (
    1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 24, 28, 32, 36, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 256,
    384, 512, 768, 1024, 2048, 4096, 8192, 16384, 32768,
)
PAD_TOKENS = (
    1, 2, 3, 4, 5, 6, 7, 9, 15, 31, 63, 127, 129, 255, 257, 511, 513, 1023, 1025, 2047, 2049, 4095, 4097, 8191, 8193,
)
# fmt: on
TOKENS = (1, 4, 16, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768)
LENGTHS = (*TOKENS, 65536, 131072)
BATCHES = (1, 2, 4, 8, 16, 32, 48, 64, 128)
QUERY_HEADS = (1, 2, 3, 4, 5, 8, 10, 12, 16, 20, 24, 32, 40, 48, 64, 128)
KV_HEADS = (1, 2, 4, 8, 16, 32)
HEAD_SIZES = (64, 128, 256)
LATENT_HEADS = (1, 2, 4, 8, 16, 32, 64, 128)
EXPERT_TOKENS = tuple(2**power for power in range(17))


def draw(rng: np.random.Generator, count: int, **axes: Sequence[Any]) -> dict[str, np.ndarray]:
    """`count` points of the axes' product, by column."""
    return {name: rng.choice(values, count) for name, values in axes.items()}


def draw_requests(
    rng: np.random.Generator, count: int, **axes: Sequence[Any]
) -> dict[str, np.ndarray]:
    """Attention batches as servers see them: decode, multi-token prediction, whole prompts and later chunks."""
    columns = draw(rng, count, batch=BATCHES, kv_len=LENGTHS, **axes)
    lengths = columns["kv_len"]
    queries = (
        np.ones(count, int),
        rng.choice((2, 3, 4), count),
        lengths,
        rng.choice(TOKENS[2:-2], count),
    )
    columns["q_len"] = np.minimum(
        np.choose(rng.choice(4, count, p=(0.4, 0.1, 0.3, 0.2)), queries), lengths
    )
    return columns
