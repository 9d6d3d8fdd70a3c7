"""Fit the prior of `fit_runs` to published closed loops, and score the fit on models left out.

    python experiments/fit_run_prior.py [--write]

A deployment is a model, a chip, an engine and a split. Each is fitted to its lightest and its
heaviest run of the shortest prompts, and scored on its other runs. The prior that it is fitted
under has seen no run of its model. With --write, the prior from all the models goes into
opperf_ml/step/correction/run_prior.json. Fit the delays first, with fit_serving.py.
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import permutations
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd
from markdown_tables import table_head, table_row
from public_data import data_folder
from published_runs import Row, arguments_of, read_runs
from scipy.linalg import block_diag
from scipy.optimize import minimize, minimize_scalar

from opperf_ml import StepModel
from opperf_ml.simulation import fitted_widths
from opperf_ml.simulation.result import Simulation
from opperf_ml.simulation.run import run_scenario
from opperf_ml.simulation.scenario import Scenario
from opperf_ml.step.carry import shrunk
from opperf_ml.step.correction.apply import FIGURES
from opperf_ml.step.correction.run_prior import FITTED_PRIOR, RunPrior
from opperf_ml.step.posteriors import with_posterior
from opperf_ml.workflows._fit_runs import search
from opperf_ml.workflows._fit_runs.results import MeasuredRun
from opperf_ml.workflows._fit_runs.search import TAILS, Evidence

# Where the runs say little, the prior stays within a factor of about two of these round guesses.
GUESS = RunPrior(
    step_us=1000,
    request_us=20,
    prompt_us=10_000,
    common_gain=0.1,
    kind_gain=0.1,
    attention_gain=0.2,
    local_gain=0.08,
    front_end_us=10_000,
    front_end_gain=0.7,
    tpot_noise=0.02,
    ttft_noise=0.12,
    split_share=0.5,
)
GUESS_DOUBT = 0.7
METRICS = ("ttft", "tpot")

Score = dict[str, Any]


class Deployment:
    """One deployment's runs, as they were measured and as they are simulated with no fit."""

    def __init__(self, rows: Sequence[Row]) -> None:
        first = rows[0]
        self.model = first["model"]
        self.server = (first["model"], first["hardware"], first.get("engine"))
        self.is_closed = first["kind"] == "closed"
        chips = "Ascend" if first["hardware"].startswith("ascend") else "GPUs"
        self.group = f"{first['kind'].capitalize()} loops on {chips}"
        self.step = arguments_of(first)["step"]
        self.runs = [measured_run(row) for row in rows]
        self.before = [run.simulated_with(self.step) for run in self.runs]
        shortest = min(row["input_tokens"] for row in rows)
        short_prompts = [place for place, row in enumerate(rows) if row["input_tokens"] == shortest]
        short_prompts.sort(key=lambda place: rows[place].get("concurrency") or rows[place]["rate"])
        self.seen = sorted({short_prompts[0], short_prompts[-1]}, key=short_prompts.index)
        self.others = [place for place in range(len(rows)) if place not in self.seen]

    @cached_property
    def evidence(self) -> Evidence:
        return search.evidence_of(self.runs, self.before)

    @cached_property
    def unfitted(self) -> dict[int, Simulation]:
        return {place: self.simulated(place, self.step) for place in self.others}

    def simulated(self, place: int, step: StepModel) -> Simulation:
        return run_scenario(Scenario(step, **self.runs[place].settings))

    def fitted(self, places: Sequence[int], prior: RunPrior) -> StepModel:
        runs = [self.runs[place] for place in places]
        step, _ = search.fit(self.step, runs, [self.before[place] for place in places], prior)
        return step

    def plain_ratio(self, metric: str) -> float:
        """Measured over simulated, as a geometric mean over the runs that a fit sees."""
        log_ratios = [
            np.log(measured_us / getattr(self.before[place], metric).time_us)
            for place in self.seen
            if (measured_us := getattr(self.runs[place], f"{metric}_us"))
        ]
        return float(np.exp(np.mean(log_ratios))) if log_ratios else 1.0


def measured_run(row: Row) -> MeasuredRun:
    settings = arguments_of(row)
    del settings["step"]
    ttft_us = 1000 * row["ttft_ms"] if row["ttft_reliable"] else None
    return MeasuredRun(row["model"], settings, 1000 * row["tpot_ms"], ttft_us)


def read_deployments() -> list[Deployment]:
    by_deployment = defaultdict(list)
    for row in read_runs(data_folder()):
        # That source tuned its server anew for each run.
        if row["kind"] != "split" and row["source"] != "sglang-npu":
            by_deployment[row["model"], row["hardware"], row.get("engine"), row["tp"]].append(row)
    return [Deployment(rows) for rows in by_deployment.values()]


def surprise(errors: np.ndarray, covariance: np.ndarray) -> float:
    """Twice the negative logarithm of a multivariate Student's t density, less a constant."""
    distance = errors @ np.linalg.solve(covariance, errors)
    return np.linalg.slogdet(covariance)[1] + (TAILS + len(errors)) * np.log1p(distance / TAILS)


def errors_covariance(evidence: Evidence, prior: RunPrior, covariance: np.ndarray) -> np.ndarray:
    rows = evidence.sensitivities
    return rows @ covariance @ rows.T + np.diag(evidence.noise(prior) ** 2)


def likeliest_prior(deployments: Sequence[Deployment]) -> RunPrior:
    def cost(log_factors: np.ndarray) -> float:
        prior = RunPrior(*(GUESS * np.exp(log_factors)))
        covariance = prior.covariance()
        return np.sum((log_factors / GUESS_DOUBT) ** 2) + sum(
            surprise(each.evidence.errors, errors_covariance(each.evidence, prior, covariance))
            for each in deployments
        )

    log_factors = minimize(cost, np.zeros(len(GUESS)), method="L-BFGS-B", tol=1e-6).x
    prior = RunPrior(*(GUESS * np.exp(log_factors)))
    prior = prior._replace(split_share=likeliest_split_share(deployments, prior))
    return RunPrior(*(float(f"{value:.2g}") for value in prior))


def likeliest_split_share(deployments: Sequence[Deployment], prior: RunPrior) -> float:
    by_server = defaultdict(list)
    for deployment in deployments:
        by_server[deployment.server].append(deployment.evidence)

    def cost_of(splits: Sequence[Evidence], share: float) -> float:
        shared = prior.covariance()
        shared[:FIGURES, :FIGURES] *= share
        own = [errors_covariance(split, prior, prior.covariance() - shared) for split in splits]
        rows = np.vstack([split.sensitivities for split in splits])
        errors = np.concatenate([split.errors for split in splits])
        return surprise(errors, rows @ shared @ rows.T + block_diag(*own))

    def cost(share: float) -> float:
        return sum(cost_of(splits, share) for splits in by_server.values())

    return minimize_scalar(cost, bounds=(0, 1)).x


def scores_of(
    deployment: Deployment, group: str, method: str, step: StepModel | None = None
) -> Iterator[Score]:
    for place in deployment.others:
        run = deployment.simulated(place, step) if step else deployment.unfitted[place]
        score: Score = {"group": group, "method": method}
        for metric in METRICS:
            measured_us = getattr(deployment.runs[place], f"{metric}_us")
            if not measured_us:
                continue
            fast_us, mean_us, slow_us = (
                getattr(figures, f"mean_{metric}_us") for figures in (run.fast, run, run.slow)
            )
            if method == "A plain ratio":
                mean_us *= deployment.plain_ratio(metric)
            else:
                score[f"{metric}_cover"] = 100 * (fast_us <= measured_us <= slow_us)
                score[f"{metric}_span"] = slow_us / fast_us
            score[metric] = 100 * abs(mean_us / measured_us - 1)
        yield score


def scores_of_a_model(deployments: Sequence[Deployment], prior: RunPrior) -> Iterator[Score]:
    fitted = {deployment: deployment.fitted(deployment.seen, prior) for deployment in deployments}
    for deployment in deployments:
        group = deployment.group
        yield from scores_of(deployment, group, "No fit")
        yield from scores_of(deployment, group, "A plain ratio")
        yield from scores_of(deployment, group, "The fit", fitted[deployment])
        if deployment.is_closed:
            on_one = deployment.fitted(deployment.seen[-1:], prior)
            yield from scores_of(deployment, group, "The fit, to the heavy run alone", on_one)
    for source, target in permutations(deployments, 2):
        if source.server == target.server:
            posterior = shrunk(fitted[source]._correction, prior.split_share, prior)
            carried = with_posterior(target.step, posterior)
            yield from scores_of(target, "Another tp on GPUs", "No fit")
            yield from scores_of(target, "Another tp on GPUs", "The fit, carried", carried)


def scores_left_out(deployments: Sequence[Deployment]) -> Iterator[Score]:
    for model in dict.fromkeys(deployment.model for deployment in deployments):
        rest = [each for each in deployments if each.is_closed and each.model != model]
        prior = likeliest_prior(rest)
        # The intervals read the prior too, and must not have seen this model either.
        with mock.patch.object(fitted_widths, "run_prior", return_value=prior):
            yield from scores_of_a_model(
                [each for each in deployments if each.model == model], prior
            )


def report(scores: pd.DataFrame) -> None:
    titles = ("Runs", "Method", "Count", "TTFT", "TPOT")
    print(table_head(*titles, "TTFT's cover", "TPOT's cover", "TTFT's span", "TPOT's span"))
    for group, of_group in scores.groupby("group", sort=False):
        for method, runs in of_group.groupby("method", sort=False):
            errors = [f"{runs[metric].mean():.1f}" for metric in METRICS]
            covers = [f"{runs[f'{metric}_cover'].mean():.0f}" for metric in METRICS]
            spans = [f"{runs[f'{metric}_span'].median():.2f}" for metric in METRICS]
            cells = [cell.replace("nan", "") for cell in (*errors, *covers, *spans)]
            print(table_row(group, method, len(runs), *cells))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--write", action="store_true", help="save the prior from all the models")
    args = parser.parse_args()
    deployments = read_deployments()
    closed = [deployment for deployment in deployments if deployment.is_closed]
    prior = likeliest_prior(closed)
    print(f"From the closed loops of {len(closed)} deployments: {prior}\n", flush=True)
    if args.write:
        FITTED_PRIOR.write_text(json.dumps(prior._asdict(), indent=2) + "\n", encoding="utf-8")
    report(pd.DataFrame(scores_left_out(deployments)))


if __name__ == "__main__":
    main()
