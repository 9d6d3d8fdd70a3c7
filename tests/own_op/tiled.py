"""A made-up op with twelve variants, and made-up times for it."""

import itertools

import numpy as np
import pandas as pd

CHIP = "ascend-910b3"
BLOCKS = {"block_m": [16, 32, 64, 128], "block_n": [64, 128, 256]}
VARIANTS = [dict(zip(BLOCKS, pair, strict=True)) for pair in itertools.product(*BLOCKS.values())]
TILED = {
    "name": "tiled",
    "flops": "2 * m * n * 512",
    "bytes": "2 * (m * 512 + 512 * n + m * n)",
    "tiles": "cdiv(m, block_m) * cdiv(n, block_n)",
    "fields": {"m": [1, 4096], "n": [256, 8192]},
    "variants": BLOCKS,
}


def true_us(m, n, block_m, block_n):
    """Waves over 20 cores, in which small tiles run at a lower rate."""
    waves = np.ceil(np.ceil(m / block_m) * np.ceil(n / block_n) / 20)
    return 8 + waves * (block_m + 24) * (block_n + 48) * 1024 / 5e6


def regret_pct(shape):
    least_us = min(true_us(**shape | other) for other in VARIANTS)
    return 100 * (true_us(**shape) / least_us - 1)


def problems(count, seed):
    rng = np.random.default_rng(seed)
    m_values = np.exp(rng.uniform(0, np.log(4096), count)).astype(int).tolist()
    n_values = rng.choice([256, 512, 1024, 2048, 4096, 8192], count).tolist()
    return [{"m": m, "n": n} for m, n in zip(m_values, n_values, strict=True)]


def table(count, seed=0, **more):
    """Some problems, each in every variant. Each keyword adds a column."""
    shapes = [problem | variant for problem in problems(count, seed) for variant in VARIANTS]
    rows = pd.DataFrame(shapes).drop_duplicates()
    return rows.assign(latency_us=true_us(**rows), **more)
