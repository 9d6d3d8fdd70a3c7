"""The public measurements, read in place from the folder that OPPERF_ML_SHARED names."""

import os
import sys
from functools import cache
from pathlib import Path

import numpy as np

from opperf_ml import importers as formats
from opperf_ml.data.rows import Rows
from opperf_ml.hardware import Hardware, profile_or_placeholder
from opperf_ml.ops import FAMILIES, Family
from opperf_ml.sampler import Sampler


def data_folder() -> Path:
    folder = os.environ.get("OPPERF_ML_SHARED")
    if not folder or not (Path(folder) / "data").is_dir():
        sys.exit("set OPPERF_ML_SHARED to the folder that holds data/")
    return Path(folder) / "data"


def read_rows(path: str, hardware: Hardware, op: str) -> Rows:
    return Rows.of(
        FAMILIES[op], formats.read_measurements([data_folder() / path], hardware, op).rows
    )


@cache
def table(hardware_name: str, op: str) -> tuple[Hardware, Rows]:
    hardware = profile_or_placeholder(hardware_name)
    return hardware, read_rows(f"tables/{hardware_name}/{op}.csv", hardware, op)


def split(
    rows: Rows, test_share: float, seed: int, most_test_rows: int = 6000
) -> tuple[Rows, Rows]:
    """(pool, test), at random."""
    order = np.random.default_rng(seed).permutation(len(rows))
    cut = round(test_share * len(rows))
    return rows[np.sort(order[cut:])], rows[np.sort(order[: min(cut, most_test_rows)])]


def replay(
    family: Family, hardware: Hardware, pool: Rows, budget: int, seed: int, strategy: str = "spread"
) -> Rows:
    """The rows that the sampler spends its budget on."""
    shapes = [family.decode(codes) for codes in pool.codes]
    places = {family.key(shape): place for place, shape in enumerate(shapes)}
    sampler = Sampler(family, hardware, shapes, budget=budget, seed=seed, strategy=strategy)
    chosen: list[int] = []
    while asked := sampler.ask(budget - len(chosen)):
        for shape in asked:
            chosen.append(places[family.key(shape)])
            sampler.tell(shape, pool.latency_us[chosen[-1]])
    return pool[np.sort(chosen)]
