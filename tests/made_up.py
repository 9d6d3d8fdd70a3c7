"""Made-up measurements, for tests of mechanics only."""

import csv

import numpy as np

from opperf_ml.data.rows import Rows
from opperf_ml.hardware import find_profile
from opperf_ml.ops import FAMILIES
from opperf_ml.sampling import grid

GEMM = FAMILIES["gemm"]
CHIP = find_profile("ascend-910b3")


def gemm_us(shape, slowdown=1.0):
    m, n, k = shape["m"], shape["n"], shape["k"]
    bump = 1.3 if 16 < m <= 64 else 1.0  # Something that the roofline cannot express.
    return slowdown * bump * (6 + max(2 * m * n * k / 2e8, 2 * (m * k + n * k + m * n) / 1e6))


def gemm_shapes(count, seed=0, **fixed):
    return grid.candidates(GEMM, CHIP, seed, fixed, draws=2 * count)[:count]


def gemm_rows(count, seed=0, slowdown=1.0, noise=0.02, **fixed):
    shapes = gemm_shapes(count, seed, **fixed)
    scatter = np.exp(np.random.default_rng(seed).normal(0, noise, len(shapes)))
    return Rows(
        GEMM.encode(shapes), np.array([gemm_us(shape, slowdown) for shape in shapes]) * scatter
    )


def write_table(path, rows, **more):
    with open(path, "w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow([*GEMM.names, "latency_us", *more])
        for codes, latency_us in zip(rows.codes, rows.latency_us, strict=True):
            writer.writerow([*GEMM.decode(codes).values(), latency_us, *more.values()])
    return path
