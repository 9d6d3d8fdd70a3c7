"""Learning curves: beside the rivals, for each sampling strategy, and with each part removed.

    python experiments/evidence.py [--seeds 0 1 2] [--out docs/images]

The curves are printed, drawn and logged to MLflow. Each seed holds out a random 30% of a table, and
the budget is spent on the rest. A *design* is a choice of the rows to spend it on.

opperf-ml runs with its default settings and no tuning. Each rival gets the best of three designs at
every budget, and AIConfigurator also gets the better of its two modes.
"""

import shutil
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import ablation
import numpy as np
import rivals
from command_line import parser_for
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from public_data import TEST_SHARE, Split, main_table, replay, split
from threadpoolctl import threadpool_limits

from opperf_ml.core.home import Home
from opperf_ml.hardware import Hardware
from opperf_ml.ops import FAMILIES, Family
from opperf_ml.query.scores import errors_pct
from opperf_ml.sampler import STRATEGIES
from opperf_ml.tracking import runs

Curves = dict[str, list[float]]  # Each method's MAPE at each of the BUDGETS.

TABLES = {  # The hardware, op and dtype, by the panel's title.
    "910B2 GEMM bf16": ("ascend-910b2", "gemm", "bf16"),
    "910B2 GEMM w8a8": ("ascend-910b2", "gemm", "w8a8"),
    "910B2 attention": ("ascend-910b2", "attention", "bf16"),
    "H100 GEMM": ("h100-sxm", "gemm", "bf16"),
}
FIGURES = {  # The methods that each picture shows.
    "learning_curves": (ablation.WHOLE, "AIConfigurator", "utilisation", "interpolation", "forest"),
    "strategies": STRATEGIES,
    "ablation": ablation.VARIANTS,
}
BUDGETS = (25, 50, 100, 200, 400)
DEFAULT_STRATEGY = "spread"
MOST_TEST_ROWS = 1500
MAPE_TICKS = (2, 3, 4, 5, 7, 10, 15, 20, 30, 50, 100)
IMAGES = Path(__file__).parents[1] / "docs" / "images"


def rivals_for(family: Family) -> dict[str, list[rivals.Rival]]:
    """Return each rival's modes. Only AIConfigurator has several, and it is given GEMM alone."""
    modes: dict[str, list[rivals.Rival]] = {
        "utilisation": [rivals.utilisation],
        "interpolation": [rivals.interpolation],
        "forest": [rivals.forest],
    }
    if family.name == "gemm":
        modes["AIConfigurator"] = [
            partial(rivals.aiconfigurator, mode="HYBRID"),
            partial(rivals.aiconfigurator, mode="EMPIRICAL"),
        ]
    return modes


def attempts_us(
    family: Family, hardware: Hardware, rows: Split, budget: int, seed: int
) -> dict[str, list[np.ndarray]]:
    """Predict the test rows. Ours make one attempt each; a rival, one for each mode and design."""
    codes = rows.test.codes
    designs = {name: replay(family, hardware, rows.pool, budget, seed, name) for name in STRATEGIES}
    attempts = defaultdict(list)
    for strategy, known in designs.items():
        is_default = strategy == DEFAULT_STRATEGY
        variants = ablation.VARIANTS if is_default else [ablation.WHOLE]
        times_us = ablation.predict_us(family, hardware, known, codes, variants)
        attempts[strategy] = [times_us[ablation.WHOLE]]
        if is_default:
            attempts.update({variant: [times_us[variant]] for variant in variants})

    rival_designs = [
        designs["random"],
        designs["spread"],
        rivals.whole_curves(family, rows.pool, budget, seed),
    ]
    for name, modes in rivals_for(family).items():
        for rival in modes:
            attempts[name] += [rival(family, hardware, known, codes) for known in rival_designs]
    return attempts


def learning_curves(hardware_name: str, op: str, dtype: str, seeds: list[int]) -> Curves:
    """Score every method at every budget. The attempt that counts is the best over all seeds."""
    family = FAMILIES[op]
    hardware, rows = main_table(hardware_name, op)
    dtype_column = family.names.index("dtype")
    rows = rows[rows.codes[:, dtype_column] == family.fields[dtype_column].encode(dtype)]
    curves = defaultdict(list)
    for budget in BUDGETS:
        mapes = defaultdict(list)  # For each method, [seeds, attempts].
        for seed in seeds:
            parts = split(rows, TEST_SHARE, seed, MOST_TEST_ROWS)
            for method, attempts in attempts_us(family, hardware, parts, budget, seed).items():
                errors = [errors_pct(times_us, parts.test.latency_us) for times_us in attempts]
                mapes[method].append(np.mean(errors, axis=1))
        for method, by_seed in mapes.items():
            curves[method].append(np.mean(by_seed, axis=0).min())
    return curves


def print_curves(title: str, curves: Curves) -> None:
    print(f"{title:22}", *(f"{budget:6}" for budget in BUDGETS))
    for method, mapes in curves.items():
        print(f"  {method:20}", *(f"{mape:6.1f}" for mape in mapes), flush=True)


def draw(by_table: dict[str, Curves], methods: Sequence[str], path: Path) -> None:
    """Draw a panel for each table."""
    figure = Figure(figsize=(12, 3.4), layout="constrained")
    for number, (title, curves) in enumerate(by_table.items(), start=1):
        draw_panel(figure.add_subplot(1, len(by_table), number), title, curves, methods)
    first_panel = figure.axes[0]
    first_panel.set_ylabel("held-out MAPE (%)")
    handles, labels = first_panel.get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside upper center", ncols=len(methods), frameon=False)
    figure.savefig(path, dpi=90)


def draw_panel(axes: Axes, title: str, curves: Curves, methods: Sequence[str]) -> None:
    for number, method in enumerate(methods):
        if method in curves:
            axes.loglog(
                BUDGETS,
                curves[method],
                "o-",
                color=f"C{number}",
                linewidth=2.5 if number == 0 else 1.2,
                markersize=4,
                label=method,
            )
    low, high = axes.get_ylim()
    ticks = [tick for tick in MAPE_TICKS if low <= tick <= high]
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


def log_to_mlflow(by_table: dict[str, Curves], seeds: list[int], images: Path) -> None:
    """Log one run with the pictures, and a run under it for each curve."""
    children = []
    for title, curves in by_table.items():
        for method, mapes in curves.items():
            metrics = {
                f"mape_pct_at_{budget}": mape for budget, mape in zip(BUDGETS, mapes, strict=True)
            }
            parameters = {"table": title, "method": method}
            children.append(runs.Run(f"{title}: {method}", parameters, metrics))
    run = runs.Run(
        name="evidence",
        parameters={"seeds": seeds},
        metrics={},
        write_artifacts=partial(shutil.copytree, images, dirs_exist_ok=True),
        children=children,
    )
    print("MLflow run:", runs.record(Home.find(), "opperf-ml evidence", run))


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=IMAGES, help="the folder for the pictures")
    args = parser.parse_args()
    by_table = {}
    for title, (hardware_name, op, dtype) in TABLES.items():
        with threadpool_limits(1):
            by_table[title] = learning_curves(hardware_name, op, dtype, args.seeds)
        print_curves(title, by_table[title])
    args.out.mkdir(parents=True, exist_ok=True)
    for name, methods in FIGURES.items():
        draw(by_table, methods, args.out / f"{name}.png")
    log_to_mlflow(by_table, args.seeds, args.out)


if __name__ == "__main__":
    main()
