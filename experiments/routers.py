"""The highest rate at which each of `simulate`'s routers keeps 90% of requests within targets.

    python experiments/routers.py [--requests 1000] [--seeds 0 1 2]

All of it is simulated: Qwen3-32B on four replicas of four 910B3s, whose steps take just what the
step model says. That favours routing by harm, whose forecasts use the same model. No router sees an
answer's length. Each figure is the mean over the seeds, in requests a second, with its range.
"""

import math
import statistics
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from command_line import parser_for
from goodput_loads import azure, mixed
from markdown_tables import table_head, table_row
from public_data import data_folder

from opperf_ml import StepModel, UnmeasuredWarning
from opperf_ml.simulation.scenario import Scenario

REPLICAS = 4
ROUTERS = ("round_robin", "fewest_requests", "harm")
LOADS = {"Mixed": mixed, "Azure": azure}
GOOD_SHARE = 0.9
LOWEST_RATE = 1.5
HIGHEST_RATE = 18.0
HALVINGS = 7  # They find the rate to 2%.


def good_share(step: StepModel, **keywords: Any) -> float:
    """One run, without the further ones that `simulate` makes for its intervals."""
    fleet, traffic = Scenario(step, replicas=REPLICAS, **keywords).build()
    times = fleet.serve(traffic).requests.columns()
    times_us = np.column_stack([times["ttft_us"], times["tpot_us"]])
    return float(1 - (times_us > traffic.targets_us).any(axis=1).mean())


def highest_rate(holds: Callable[[float], bool]) -> float:
    low = LOWEST_RATE
    high = HIGHEST_RATE
    for _ in range(HALVINGS):
        rate = math.sqrt(low * high)
        if holds(rate):
            low = rate
        else:
            high = rate
    if low == LOWEST_RATE or high == HIGHEST_RATE:
        raise ValueError(f"the rate is not between {LOWEST_RATE:g} and {HIGHEST_RATE:g}")
    return low


def good_rate(step: StepModel, **keywords: Any) -> float:
    return highest_rate(lambda rate: good_share(step, rate=rate, **keywords) >= GOOD_SHARE)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--requests", type=int, default=1000, help="in each run")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = parser.parse_args()
    warnings.simplefilter("ignore", UnmeasuredWarning)
    config = data_folder() / "steps/configs/Qwen3-32B.json"
    step = StepModel(config, "ascend-910b3", tp=4, engine="vllm")
    print(table_head("Load", "Scheduler", *(f"`{router}`" for router in ROUTERS)))
    for deadlines in (False, True):
        for name, load in LOADS.items():
            cells = []
            for router in ROUTERS:
                settings = {"router": router, "deadlines": deadlines}
                rates = [
                    good_rate(step, arrivals=load(args.requests, seed), seed=seed, **settings)
                    for seed in args.seeds
                ]
                cells.append(f"{statistics.mean(rates):.1f} ({min(rates):.1f} to {max(rates):.1f})")
            print(table_row(name, "Deadlines" if deadlines else "Stock", *cells), flush=True)


if __name__ == "__main__":
    main()
