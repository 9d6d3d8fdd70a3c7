"""How well variants of the example's blocked kernel are chosen, by real timings on this CPU.

    python experiments/own_variants.py [--budget 600] [--shapes 60] [--strategy contenders]

The product samples the kernel and trains, in an empty home. The script then draws shapes that no
stored row has, mostly off the grid, and times every variant of each with a timer of its own. It
does so twice, in two separate passes. Choosing by one pass and scoring by the other gives the
regret of timing every variant, which is what noise alone costs. Run it on a quiet machine.

It exits with 1 unless the model's choice is within 3% of the best, and ahead of any fixed variant.
"""

import itertools
import runpy
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from command_line import parser_for
from markdown_tables import table_head, table_row

from opperf_ml import Predictor, workflows
from opperf_ml.ops.defined.definition import read_toml

EXAMPLE = Path(__file__).parents[1] / "examples" / "own-op"
DEFINITION = read_toml(EXAMPLE / "blocked.toml")
OP = DEFINITION["name"]
SIZES = list(DEFINITION["fields"])
VARIANTS = [
    dict(zip(DEFINITION["variants"], values, strict=True))
    for values in itertools.product(*DEFINITION["variants"].values())
]
STEPS = {"m": 1, "n": 16, "k": 16}  # A model's widths are aligned, and its count of tokens is not.
ROUNDS = 15
SAMPLE_S = 0.002
TARGET_PCT = 3.0


def fresh_shapes(count: int, measured: pd.DataFrame, seed: int) -> list[dict[str, int]]:
    """Draw shapes evenly in logarithms, without any that was measured in any variant."""
    rng = np.random.default_rng(seed)
    taken = set(measured[SIZES].itertuples(index=False, name=None))
    shapes = []
    while len(shapes) < count:
        shape = {
            name: STEPS[name] * round(np.exp(rng.uniform(*np.log(ends))) / STEPS[name])
            for name, ends in DEFINITION["fields"].items()
        }
        if tuple(shape.values()) not in taken:
            taken.add(tuple(shape.values()))
            shapes.append(shape)
    return shapes


def seconds_per_call(call: Callable[[], object], calls: int) -> float:
    call()  # Brings its data back into the cache.
    started = time.perf_counter()
    for _ in range(calls):
        call()
    return (time.perf_counter() - started) / calls


def time_variants(make: Callable[..., Callable[[], object]], shape: dict[str, int]) -> np.ndarray:
    """Time the variants in turns, so that a change of the machine's speed hits them all alike."""
    calls = [make("cpu", **shape, **variant) for variant in VARIANTS]
    counts = [int(SAMPLE_S / seconds_per_call(call, 1)) + 1 for call in calls]
    rounds = [list(map(seconds_per_call, calls, counts)) for _ in range(ROUNDS)]
    return np.median(rounds, axis=0)


def regrets_pct(times: np.ndarray, chosen: np.ndarray | int) -> np.ndarray:
    return 100 * (times[np.arange(len(times)), chosen] / times.min(axis=1) - 1)


def dispatched(table: pd.DataFrame, shape: dict[str, int]) -> int:
    """The number of the variant that the exported table gives a shape."""
    inside = " and ".join(f"{name}_min <= {size} <= {name}_max" for name, size in shape.items())
    (variant,) = table.query(inside)[list(DEFINITION["variants"])].to_dict("records")
    return VARIANTS.index(variant)


def show(title: str, by_pass: list[np.ndarray]) -> float:
    """Print a row of regrets, and return their mean over both passes."""
    means = [f"{regrets.mean():.1f}%" for regrets in by_pass]
    print(table_row(title, *means, f"{np.mean(by_pass, axis=0).max():.0f}%"))
    return float(np.mean(by_pass))


def main() -> int:
    parser = parser_for(__doc__)
    parser.add_argument("--budget", type=int, default=600)
    parser.add_argument("--shapes", type=int, default=60, help="how many to score on")
    parser.add_argument("--strategy", default="contenders")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--home", help="a new folder in which to keep the rows and the model")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        home = args.home or scratch
        defined = workflows.define(DEFINITION, home=home)
        sampled = workflows.sample(
            OP,
            kernel=f"{EXAMPLE / 'blocked.py'}:make",
            device="cpu",
            budget=args.budget,
            strategy=args.strategy,
            seed=args.seed,
            holdout_sweeps=True,
            home=home,
        )
        workflows.train(OP, hardware=sampled.hardware, seed=args.seed, home=home)
        shapes = fresh_shapes(args.shapes, pd.DataFrame(sampled.table), args.seed)
        predictor = Predictor(sampled.hardware, home=home)
        rankings = [predictor.best_variants(OP, shape, top=3) for shape in shapes]
        exported = workflows.export(OP, format="variants", hardware=sampled.hardware, home=home)

    make = runpy.run_path(str(EXAMPLE / "blocked.py"))["make"]
    passes = [np.array([time_variants(make, shape) for shape in shapes]) for _ in range(2)]
    top = np.array([[VARIANTS.index(entry.variant) for entry in ranked] for ranked in rankings])
    by_table = np.array([dispatched(pd.DataFrame(exported.table), shape) for shape in shapes])
    fixed = min(range(len(VARIANTS)), key=lambda one: regrets_pct(sum(passes), one).mean())
    # Each pass is scored on a choice that the other pass made.
    best_of_all = [times.argmin(axis=1) for times in reversed(passes)]
    best_of_top = [
        top[np.arange(len(top)), np.take_along_axis(times, top, axis=1).argmin(axis=1)]
        for times in reversed(passes)
    ]

    share = sampled.measured / defined.grid_shapes
    print(f"Measured {sampled.measured} of {defined.grid_shapes:,} shapes ({share:.1%}).")
    repeat_pct = 100 * np.median(np.abs(passes[0] / passes[1] - 1))
    print(f"Two passes over {len(shapes)} fresh shapes differ by a median of {repeat_pct:.1f}%.\n")
    print(table_head("Choice", "Regret, first pass", "Second pass", "Worst shape"))
    model_pct = show("The model's first", [regrets_pct(times, top[:, 0]) for times in passes])
    show(f"Its table of {exported.rows} ranges", [regrets_pct(times, by_table) for times in passes])
    show("Timing its first three", list(map(regrets_pct, passes, best_of_top)))
    show("Timing every variant", list(map(regrets_pct, passes, best_of_all)))
    title = f"The best fixed variant, {' x '.join(map(str, VARIANTS[fixed].values()))}"
    fixed_pct = show(title, [regrets_pct(times, fixed) for times in passes])
    return 0 if model_pct <= TARGET_PCT and model_pct < fixed_pct else 1


if __name__ == "__main__":
    sys.exit(main())
