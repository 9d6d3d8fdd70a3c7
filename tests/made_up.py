"""Made-up measurements, for tests of mechanics only."""

import csv

import numpy as np

from opperf_ml.data.rows import Rows
from opperf_ml.hardware import find_profile
from opperf_ml.ops import FAMILIES
from opperf_ml.sampling import grid

GEMM = FAMILIES["gemm"]
CHIP = find_profile("ascend-910b3")

LAUNCH_US = 6
FLOPS_PER_US = 2e8
BYTES_PER_US = 1e6


def gemm_us(shape, slowdown=1.0):
    """A roofline, with a bump that no roofline can express."""
    m = shape["m"]
    n = shape["n"]
    k = shape["k"]
    compute_us = 2 * m * n * k / FLOPS_PER_US
    memory_us = 2 * (m * k + n * k + m * n) / BYTES_PER_US
    bump = 1.3 if 16 < m <= 64 else 1.0
    return slowdown * bump * (LAUNCH_US + max(compute_us, memory_us))


def gemm_shapes(count, seed=0, **fixed):
    """Distinct shapes of the theory grid, with the `fixed` fields set."""
    return grid.candidates(GEMM, CHIP, seed, fixed, draws=2 * count)[:count]


def gemm_rows(count, seed=0, slowdown=1.0, noise=0.02, **fixed):
    """Those shapes with their times, scattered by a log-normal `noise`."""
    shapes = gemm_shapes(count, seed, **fixed)
    exact_us = np.array([gemm_us(shape, slowdown) for shape in shapes])
    scatter = np.exp(np.random.default_rng(seed).normal(0, noise, len(shapes)))
    return Rows(GEMM.encode(shapes), exact_us * scatter)


def write_table(path, rows, **more):
    """Write the rows as a CSV file. Each keyword adds a column that holds one value throughout."""
    with open(path, "w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow([*GEMM.names, "latency_us", *more])
        for codes, latency_us in zip(rows.codes, rows.latency_us, strict=True):
            writer.writerow([*GEMM.decode(codes).values(), latency_us, *more.values()])
    return path
