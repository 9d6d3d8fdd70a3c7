"""Fit the delays outside the steps, and the widths of a run's intervals, to published runs.

    python experiments/fit_serving.py [--write]

Each run is simulated once, with the shipped delays. Its TTFT is then taken to move one for one with
a delay, which holds near the shipped ones: after a large change, run this again. Fit the engines'
host costs first. With --write, the result goes into opperf_ml/simulation/serving_fit.json.

A deployment is a model, a chip and a split. The errors that are printed as left out, and every
cover, come from host costs, delays and widths that were fitted without the run's deployment.
"""

import argparse
import json
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from fit_engines import log_errors
from markdown_tables import table_head, table_row
from public_data import data_folder
from published import CLOSED_TPOT, CLOSED_TTFT, Published, deployment_of, published
from published_runs import Row, arguments_of, read_runs
from scipy.optimize import least_squares

from opperf_ml.simulation.intervals import steps_width, unmeasured_share
from opperf_ml.simulation.scenario import Scenario
from opperf_ml.simulation.serving_fit import FITTED_SERVING, serving_fit

VENDORS = ("ascend", "nvidia")
METRICS = ("ttft", "tpot")
# Round guesses, at which each delay stays where no run bears on it.
GUESSES_US = pd.Series(
    {
        "ascend request_us": 20_000.0,
        "ascend token_us": 5.0,
        "nvidia request_us": 5000.0,
        "nvidia token_us": 5.0,
        "hand_over_us": 100_000.0,
    }
)
GUESS_WEIGHT = 0.05  # What a delay pays, as a log error, for being e times its guess.
NOISE = 0.1  # Larger log errors count linearly.
COVER = 0.9


def host_cost_factors(measurements: Sequence[Published]) -> dict[Hashable, float]:
    """How each figure in the fit of host costs changes when its deployment is left out of that."""
    factors: dict[Hashable, float] = {}
    errors = log_errors(measurements, leaving_out=deployment_of)
    for measurement, error in zip(measurements, errors, strict=True):
        left_out_us = measurement.measured_us * math.exp(error)
        shipped_us = measurement.predicted_us(measurement.backend.host_costs)
        factors[(measurement.kind, *measurement.row.items())] = left_out_us / shipped_us
    return factors


def simulated(row: Row, factors: Mapping[Hashable, float]) -> dict[str, Any]:
    """One run's predictions, and how far its TTFT moves with each delay."""
    fleet, traffic = Scenario(**arguments_of(row)).build()
    served = fleet.serve(traffic)
    figures = served.requests.figures()
    hardware = fleet.servers.step._deployment.hardware
    slopes = dict.fromkeys(GUESSES_US.index, 0.0)
    if "engine" in row:
        slopes[f"{hardware.vendor} request_us"] = 1.0
        slopes[f"{hardware.vendor} token_us"] = traffic.input_tokens.mean()
        slopes["hand_over_us"] = float(row["kind"] == "split")
    return slopes | {
        "deployment": str(deployment_of(row)),
        "kind": row["kind"],
        "engine": row.get("engine"),
        "vendor": hardware.vendor,
        "generation": hardware.generation,
        "class": "two_pools" if fleet.prefill else hardware.vendor,
        "ttft_us": figures.mean_ttft_us,
        "tpot_us": figures.mean_tpot_us,
        "ttft_factor": factors.get((CLOSED_TTFT, *row.items()), 1.0),
        "tpot_factor": factors.get((CLOSED_TPOT, *row.items()), 1.0),
        "measured_ttft_us": 1000 * row["ttft_ms"] if row["ttft_reliable"] else math.nan,
        "measured_tpot_us": 1000 * row["tpot_ms"],
        "steps_width": steps_width(fleet, served, unmeasured_share(fleet, served)),
    }


def shipped_delays_us() -> pd.Series:
    fit = serving_fit()
    delays_us = {"hand_over_us": fit.hand_over_us}
    for vendor, front_end in fit.front_ends.items():
        delays_us |= {f"{vendor} {name}": delay_us for name, delay_us in front_end.items()}
    return pd.Series(delays_us)[GUESSES_US.index]


def ttft_ratios(runs: pd.DataFrame, delays_us: pd.Series) -> pd.Series:
    """Predicted over measured, with these delays."""
    added_us = runs[GUESSES_US.index] @ (delays_us - shipped_delays_us())
    return (runs.ttft_us + added_us) / runs.measured_ttft_us


def fit_delays(runs: pd.DataFrame) -> pd.Series:
    runs = runs.dropna(subset="measured_ttft_us")
    measured_us = runs.measured_ttft_us.to_numpy()
    ratios_with_no_delay = ttft_ratios(runs, 0 * GUESSES_US).to_numpy()
    shares_of_guesses = (runs[GUESSES_US.index] * GUESSES_US).to_numpy() / measured_us[:, None]

    def residuals(log_multiples: np.ndarray) -> np.ndarray:
        ratios = ratios_with_no_delay + shares_of_guesses @ np.exp(log_multiples)
        return np.append(np.log(ratios), GUESS_WEIGHT * log_multiples)

    start = np.zeros(len(GUESSES_US))
    return GUESSES_US * np.exp(least_squares(residuals, start, loss="huber", f_scale=NOISE).x)


def with_errors(runs: pd.DataFrame) -> pd.DataFrame:
    """Add each run's ratios with its deployment left out, and the width that they lack."""
    left_out = [
        ttft_ratios(held, fit_delays(runs.drop(held.index)))
        for _, held in runs.groupby("deployment")
    ]
    runs = runs.assign(
        ttft_ratio=runs.ttft_factor * pd.concat(left_out),
        tpot_ratio=runs.tpot_factor * runs.tpot_us / runs.measured_tpot_us,
    )
    for metric in METRICS:
        excess = np.log(runs[f"{metric}_ratio"]) ** 2 - runs.steps_width**2
        runs[f"{metric}_lacks"] = np.sqrt(excess.clip(lower=0))
    return runs


def fit_widths(runs: pd.DataFrame) -> dict[str, dict[str, float]]:
    """For each class of runs, the least added widths that hold `COVER` of them."""
    return {
        str(name): {
            metric: like_runs[f"{metric}_lacks"].quantile(COVER, interpolation="higher")
            for metric in METRICS
        }
        for name, like_runs in runs.groupby("class")
    }


def with_cover(runs: pd.DataFrame) -> pd.DataFrame:
    """Add whether each run is inside widths that were fitted without its deployment.

    An open loop's real interval is wider than this, by what its reruns add.
    """
    for _, held in runs.groupby("deployment"):
        widths = fit_widths(runs.drop(held.index))
        classes = {held["class"].iloc[0], held.vendor.iloc[0]}
        for metric in METRICS:
            lacks = held[f"{metric}_lacks"].dropna()
            width = max(widths[name][metric] for name in classes)
            runs.loc[lacks.index, f"{metric}_covered"] = (lacks <= width).astype(float)
    return runs


def report(runs: pd.DataFrame, delays_us: pd.Series) -> None:
    runs = runs.assign(
        fitted_ttft_ratio=ttft_ratios(runs, delays_us),
        fitted_tpot_ratio=runs.tpot_us / runs.measured_tpot_us,
    )
    titles = ("Runs", "Count", "Deployments", "TTFT", "TTFT, left out", "TPOT", "TPOT, left out")
    print(table_head(*titles, "TTFT's cover", "TPOT's cover"))
    groups = [(" on ".join(key), group) for key, group in runs.groupby(["kind", "vendor"])]
    for name, group in [*groups, ("all", runs)]:
        ratios = group[["fitted_ttft_ratio", "ttft_ratio", "fitted_tpot_ratio", "tpot_ratio"]]
        errors = [f"{100 * error:.1f}" for error in (ratios - 1).abs().mean()]
        covers = [f"{100 * group[f'{metric}_covered'].mean():.0f}" for metric in METRICS]
        print(table_row(name, len(group), group.deployment.nunique(), *errors, *covers))


def contents_of(runs: pd.DataFrame, delays_us: pd.Series) -> dict[str, Any]:
    def rounded(value: float) -> float:
        return float(f"{value:.3g}")

    widths = {
        name: {metric: rounded(width) for metric, width in by_metric.items()}
        for name, by_metric in fit_widths(runs).items()
    }
    return {
        "front_ends": {
            vendor: {
                name: rounded(delays_us[f"{vendor} {name}"]) for name in ("request_us", "token_us")
            }
            for vendor in VENDORS
        },
        "hand_over_us": rounded(delays_us["hand_over_us"]),
        "one_pool": {vendor: widths[vendor] for vendor in VENDORS},
        "two_pools": widths["two_pools"],
        "generations": sorted(set(runs.generation)),
        "two_pool_engines": sorted(set(runs.engine[runs.kind == "split"])),
    }


def fit_and_report(runs: pd.DataFrame, write: bool) -> None:
    delays_us = fit_delays(runs)
    runs = with_cover(with_errors(runs))
    report(runs, delays_us)
    text = json.dumps(contents_of(runs, delays_us), indent=2) + "\n"
    print(text)
    if write:
        FITTED_SERVING.write_text(text)


def main() -> None:
    parser = argparse.ArgumentParser(description="Fit the simulator to published serving runs.")
    parser.add_argument("--write", action="store_true", help="replace the shipped figures")
    write = parser.parse_args().write
    factors = host_cost_factors(published())
    runs = [simulated(row, factors) for row in read_runs(data_folder())]
    fit_and_report(pd.DataFrame(runs), write)


if __name__ == "__main__":
    main()
