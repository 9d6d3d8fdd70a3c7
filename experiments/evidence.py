"""Learning curves beside the peers, the sampling strategies, and an ablation: drawn, printed and logged to MLflow.

    python experiments/evidence.py [--seeds 0 1 2] [--out docs/images]

Each seed holds out a random 30% of a table; the budget is spent on the rest. opperf-ml runs with its default
settings and no tuning. Each rival gets the best of three designs at every budget, and AIConfigurator its better mode.
"""

import argparse
import shutil
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import rivals
from matplotlib.figure import Figure
from public_data import replay, split, table
from threadpoolctl import threadpool_limits

from opperf_ml.bundle.roofline import DERIVED_FEATURES
from opperf_ml.core.home import Home
from opperf_ml.data.rows import Rows
from opperf_ml.features import describe
from opperf_ml.fitting.smooth import Start, fit_smooth
from opperf_ml.fitting.trees import boost
from opperf_ml.fitting.trend import fit_trend
from opperf_ml.fitting.tuning import DEFAULTS
from opperf_ml.hardware import Hardware
from opperf_ml.ops import FAMILIES, Family
from opperf_ml.query.scores import errors_pct
from opperf_ml.sampler import STRATEGIES
from opperf_ml.tracking import runs

TABLES = {
    "910B2 GEMM bf16": ("ascend-910b2", "gemm", "bf16"),
    "910B2 GEMM w8a8": ("ascend-910b2", "gemm", "w8a8"),
    "910B2 attention": ("ascend-910b2", "attention", "bf16"),
    "H100 GEMM": ("h100-sxm", "gemm", "bf16"),
}
BUDGETS = (25, 50, 100, 200, 400)
PARTS = ("tiling features", "roofline", "trend", "trees")
FIGURES = {
    "learning_curves": ("opperf-ml", "AIConfigurator", "utilisation", "interpolation", "forest"),
    "strategies": STRATEGIES,
    "ablation": ("opperf-ml", *(f"no {part}" for part in PARTS)),
}


def ours(
    family: Family, hardware: Hardware, known: Rows, codes: np.ndarray, without: tuple[str, ...]
) -> dict[str, np.ndarray]:
    """Predictions with each part of `without` removed in turn; "" removes nothing."""
    shapes, asked = describe(family, hardware, known.codes), describe(family, hardware, codes)
    answers = {part: np.full(len(codes), np.median(known.latency_us)) for part in without}
    for (number, _), smooth in fit_smooth(
        Start(family, hardware), shapes, known.latency_us, known.timed_by
    ).items():
        own, wanted = shapes.regimes == number, asked.regimes == number
        for part in without:
            inputs, new = smooth.inputs, smooth.roofline.inputs(asked[wanted])
            residuals, base, fitted = (
                smooth.residuals,
                np.log(smooth.roofline.time_us(asked[wanted])),
                smooth.fitted,
            )
            if part == "tiling features":
                kept = [name in family.names for name in family.features] + [True] * len(
                    DERIVED_FEATURES
                )
                inputs, new = inputs * np.float32(kept), new * np.float32(kept)
            if part == "roofline":
                kept = [True] * len(family.features) + [False] * len(DERIVED_FEATURES)
                inputs, new, base = (
                    inputs * np.float32(kept),
                    new * np.float32(kept),
                    np.log(known.latency_us[own]).mean(),
                )
                residuals = np.log(known.latency_us[own]) - base
            if part in ("tiling features", "roofline"):
                fitted = fit_trend(inputs, residuals, [])
            # Without the trees or the roofline, the trend has to carry its whole load.
            share = {"trend": 0.0, "trees": 1.0, "roofline": 1.0}.get(part, DEFAULTS["trend_share"])
            log_us = base + share * fitted.trend.predict(new)
            if part != "trees":
                log_us += boost(
                    inputs, residuals - share * fitted.left_out, DEFAULTS, 0
                ).inplace_predict(new)
            answers[part][wanted] = np.exp(log_us)
    return answers


def one_budget(
    family: Family, hardware: Hardware, pool: Rows, test: Rows, budget: int, seed: int
) -> dict[tuple[str, str], float]:
    """MAPE by (method, its design and mode)."""
    designs = {
        strategy: replay(family, hardware, pool, budget, seed, strategy) for strategy in STRATEGIES
    }
    answers = {}
    for strategy, known in designs.items():
        found = ours(
            family, hardware, known, test.codes, ("", *PARTS) if strategy == "spread" else ("",)
        )
        answers |= {(f"no {part}" if part else strategy, ""): us for part, us in found.items()}
    answers["opperf-ml", ""] = answers["spread", ""]
    methods = {
        (name, ""): getattr(rivals, name) for name in ("utilisation", "interpolation", "forest")
    }
    if family.name == "gemm":
        methods |= {
            ("AIConfigurator", mode): partial(rivals.aiconfigurator, mode=mode)
            for mode in ("HYBRID", "EMPIRICAL")
        }
    theirs = {
        "random": designs["random"],
        "spread": designs["spread"],
        "curves": rivals.whole_curves(family, pool, budget, seed),
    }
    for (name, mode), method in methods.items():
        answers |= {
            (name, design + mode): method(family, hardware, known, test.codes)
            for design, known in theirs.items()
        }
    return {key: errors_pct(us, test.latency_us).mean() for key, us in answers.items()}


def curves(hardware_name: str, op: str, dtype: str, seeds: list[int]) -> dict[str, list[float]]:
    family, (hardware, rows) = FAMILIES[op], table(hardware_name, op)
    column = family.names.index("dtype")
    rows = rows[rows.codes[:, column] == family.fields[column].encode(dtype)]
    found = defaultdict(list)
    for budget in BUDGETS:
        trials = [
            one_budget(family, hardware, *split(rows, 0.3, seed, 1500), budget, seed)
            for seed in seeds
        ]
        means = {key: np.mean([trial[key] for trial in trials]) for key in trials[0]}
        for method in dict.fromkeys(method for method, _ in means):
            found[method].append(min(mape for (name, _), mape in means.items() if name == method))
    return found


def draw(results: dict[str, dict[str, list[float]]], methods: tuple[str, ...], path: Path) -> None:
    figure = Figure(figsize=(12, 3.4), layout="constrained")
    for axes, (title, found) in zip(figure.subplots(1, len(results)), results.items(), strict=True):
        for number, method in enumerate(methods):
            if method in found:
                axes.loglog(
                    BUDGETS,
                    found[method],
                    "o-",
                    color=f"C{number}",
                    lw=1.2 + 1.3 * (number == 0),
                    ms=4,
                    label=method,
                )
        low, high = axes.get_ylim()
        ticks = [tick for tick in (2, 3, 4, 5, 7, 10, 15, 20, 30, 50, 100) if low <= tick <= high]
        axes.set(
            title=title,
            xlabel="measured shapes",
            xticks=BUDGETS,
            xticklabels=BUDGETS,
            yticks=ticks,
            yticklabels=ticks,
        )
        axes.minorticks_off()
        axes.grid(alpha=0.25)
    figure.axes[0].set_ylabel("held-out MAPE (%)")
    figure.legend(
        *figure.axes[0].get_legend_handles_labels(),
        loc="outside upper center",
        ncols=len(methods),
        frameon=False,
    )
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "docs" / "images")
    args, results, children = parser.parse_args(), {}, []
    for title, which in TABLES.items():
        with threadpool_limits(1):
            results[title] = curves(*which, args.seeds)
        print(f"{title:22}", *(f"{budget:6}" for budget in BUDGETS))
        for method, errors in results[title].items():
            print(f"  {method:20}", *(f"{error:6.1f}" for error in errors), flush=True)
            metrics = {
                f"mape_pct_at_{budget}": error
                for budget, error in zip(BUDGETS, errors, strict=True)
            }
            children.append(
                runs.Run(f"{title}: {method}", {"table": title, "method": method}, metrics)
            )
    args.out.mkdir(parents=True, exist_ok=True)
    for name, methods in FIGURES.items():
        draw(results, methods, args.out / f"{name}.png")
    attach = partial(shutil.copytree, args.out, dirs_exist_ok=True)
    print(
        "MLflow run:",
        runs.record(
            Home.find(),
            "opperf-ml evidence",
            runs.Run("evidence", {"seeds": args.seeds}, {}, attach, children),
        ),
    )


if __name__ == "__main__":
    main()
