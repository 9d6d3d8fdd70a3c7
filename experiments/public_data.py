"""The public measurements, read in place from the folder that OPPERF_ML_SHARED names."""

import os
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from opperf_ml.data.rows import Rows
from opperf_ml.hardware import Hardware, profile_or_placeholder
from opperf_ml.importers import read_measurements
from opperf_ml.ops import FAMILIES, Family
from opperf_ml.sampler import Sampler

LLM_TRAIN_PROFILE = "raw/profiler/llm-train"  # A real profile, of a chip like the 910B4.
TEST_SHARE = 0.3


class Split(NamedTuple):
    pool: Rows  # The rows that a model may learn from.
    test: Rows


def data_folder() -> Path:
    """Return the folder of the measurements, or exit if the environment does not name it."""
    shared = os.environ.get("OPPERF_ML_SHARED")
    if not shared or not (Path(shared) / "data").is_dir():
        sys.exit("set OPPERF_ML_SHARED to the folder that holds data/")
    return Path(shared) / "data"


def read_rows(path: str, hardware: Hardware, op: str) -> Rows:
    """Read one op's rows from a path under the data folder."""
    reading = read_measurements([data_folder() / path], hardware, op)
    return Rows.of(FAMILIES[op], reading.rows)


@cache
def main_table(hardware_name: str, op: str) -> tuple[Hardware, Rows]:
    """Return a chip's profile, and its rows of an op from tables/."""
    hardware = profile_or_placeholder(hardware_name)
    return hardware, read_rows(f"tables/{hardware_name}/{op}.csv", hardware, op)


def split(rows: Rows, test_share: float, seed: int, most_test_rows: int = 6000) -> Split:
    """Hold out a random share of the rows. Those past `most_test_rows` are in neither part."""
    shuffled = np.random.default_rng(seed).permutation(len(rows))
    held_count = round(test_share * len(rows))
    in_pool = shuffled[held_count:]
    in_test = shuffled[: min(held_count, most_test_rows)]
    return Split(pool=rows[np.sort(in_pool)], test=rows[np.sort(in_test)])


def replay(
    family: Family, hardware: Hardware, pool: Rows, budget: int, seed: int, strategy: str = "spread"
) -> Rows:
    """Let the sampler spend a budget with the pool as its device, and return the rows it chose."""
    shapes = [family.decode(codes) for codes in pool.codes]
    row_numbers = {family.key(shape): number for number, shape in enumerate(shapes)}
    sampler = Sampler(family, hardware, shapes, budget=budget, seed=seed, strategy=strategy)
    chosen: list[int] = []
    while asked := sampler.ask(budget - len(chosen)):
        for shape in asked:
            row_number = row_numbers[family.key(shape)]
            chosen.append(row_number)
            sampler.tell(shape, pool.latency_us[row_number])
    return pool[np.sort(chosen)]
