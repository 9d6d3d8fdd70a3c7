"""What published serving runs settle: the delays outside the steps, and how far off a run is."""

import json
from functools import cache
from pathlib import Path
from typing import NamedTuple

from opperf_ml.core.constants import fitted

FITTED_SERVING = fitted(
    Path(__file__).with_name("serving_fit.json"),
    "By experiments/fit_serving.py: delays to published runs' TTFT, and widths to their errors.",
)


class Widths(NamedTuple):
    """For each latency, the logarithm of the ratio of an interval's end to the prediction."""

    ttft: float
    tpot: float


class ServingFit(NamedTuple):
    front_ends: dict[str, dict[str, float]]  # The fields of a `Delay`, by the chip's vendor.
    hand_over_us: float
    one_pool: dict[str, Widths]  # By the chip's vendor.
    two_pools: Widths
    generations: list[str]  # Of the chips that the runs were on.
    two_pool_engines: list[str]


@cache
def serving_fit() -> ServingFit:
    stored = json.loads(FITTED_SERVING.read_bytes())
    stored["one_pool"] = {vendor: Widths(**widths) for vendor, widths in stored["one_pool"].items()}
    stored["two_pools"] = Widths(**stored["two_pools"])
    return ServingFit(**stored)
