"""The axes of the theory grid, as Huawei's msModeling lists them for its operator database.

A family's theory grid is the product of its axes: the shapes that are worth measuring.
"""

from collections.abc import Sequence

import numpy as np

from opperf_ml.ops.family import Columns

Axis = Sequence[int] | Sequence[str]

# fmt: off
# The hidden and intermediate sizes of well-known models, split 1 to 32 ways.
WIDTHS = (
    128, 192, 256, 320, 384, 448, 512, 640, 768, 896, 1024, 1280, 1536, 1728, 1792, 2048, 2304,
    2560, 3072, 3456, 3584, 4096, 4608, 5120, 6144, 6912, 7168, 8192, 10240, 12288, 13824, 14336,
    16384, 18432, 27648, 28672, 55296,
)
# Close together for decode, where memory limits, and far apart for prefill.
GEMM_ROWS = (
    1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 24, 28, 32, 36, 40, 48, 56, 64, 80, 96, 112, 128,
    160, 192, 256, 384, 512, 768, 1024, 2048, 4096, 8192, 16384, 32768,
)
# Just off the aligned sizes, where padding happens.
PAD_TOKENS = (
    1, 2, 3, 4, 5, 6, 7, 9, 15, 31, 63, 127, 129, 255, 257, 511, 513, 1023, 1025, 2047, 2049, 4095,
    4097, 8191, 8193,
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

_DRAFT_LENGTHS = (2, 3, 4)
_CHUNK_LENGTHS = tuple(tokens for tokens in TOKENS if 16 <= tokens <= 8192)
_REQUEST_SHARES = {"decode": 0.4, "drafts": 0.1, "prompt": 0.3, "chunk": 0.2}


def draw(rng: np.random.Generator, count: int, **axes: Axis) -> Columns:
    """Draw `count` points of the axes' product."""
    return {name: rng.choice(values, count) for name, values in axes.items()}


def draw_requests(rng: np.random.Generator, count: int, **axes: Axis) -> Columns:
    """Draw attention batches as servers see them: decodes, drafts, whole prompts and chunks."""
    columns = draw(rng, count, batch=BATCHES, kv_len=LENGTHS, **axes)
    q_lens = {
        "decode": np.ones(count, int),
        "drafts": rng.choice(_DRAFT_LENGTHS, count),
        "prompt": columns["kv_len"],
        "chunk": rng.choice(_CHUNK_LENGTHS, count),
    }
    kinds = rng.choice(len(q_lens), count, p=[_REQUEST_SHARES[kind] for kind in q_lens])
    columns["q_len"] = np.minimum(np.choose(kinds, list(q_lens.values())), columns["kv_len"])
    return columns
