"""A blocked matrix product on one CPU core, which `blocked.toml` defines as an op.

Like an accelerator's kernel, it works in whole tiles. Large tiles run at a higher rate, and small
ones waste less on padding, so the best block sizes depend on the shape.
"""

import numpy as np
from threadpoolctl import threadpool_limits

threadpool_limits(1)

CACHE_LINE_BYTES = 64


def aligned(values):
    """Copy an array to the start of a cache line. Left to chance, that can halve the speed."""
    memory = np.empty(values.nbytes + CACHE_LINE_BYTES, np.uint8)
    start = -memory.ctypes.data % CACHE_LINE_BYTES
    copy = np.ndarray(values.shape, values.dtype, memory, start)
    copy[...] = values
    return copy


def in_blocks(matrix, rows):
    """Pad a matrix with zeros, and cut it into blocks of this many rows."""
    padded = np.pad(matrix, ((0, -len(matrix) % rows), (0, 0)))
    return padded.reshape(-1, rows, matrix.shape[1])


def blocked_product(a, b, block_m, block_n):
    """Return a call that gives a @ b as tiles: [tile row, tile column, block_m, block_n]."""
    a_blocks = aligned(in_blocks(a, block_m)[:, None])
    b_blocks = aligned(in_blocks(b.T, block_n).transpose(0, 2, 1))
    tiles = aligned(np.zeros((len(a_blocks), len(b_blocks), block_m, block_n), a.dtype))
    return lambda: np.matmul(a_blocks, b_blocks, out=tiles)


def make(device, m, n, k, block_m, block_n):
    """Set one shape up, which is not timed, and return the call to time."""
    rng = np.random.default_rng(0)
    a = rng.random((m, k), np.float32)
    b = rng.random((k, n), np.float32)
    return blocked_product(a, b, block_m, block_n)
