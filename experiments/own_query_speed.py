"""A query of a defined op beside one of the built-in GEMM, as ratios within one run.

    python experiments/own_query_speed.py [--rounds 9] [--trials 8]

Both are trained on the example's CPU timings of GEMM. The defined op has tiles and 12 variants,
which are dealt to those rows at random, so only its speed means anything. It exits with 1 if a
ratio is above 5.
"""

import statistics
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

EXAMPLES = Path(__file__).parents[1] / "examples"
DEFINITION = read_toml(EXAMPLES / "own-op" / "blocked.toml")
OP = DEFINITION["name"]
CALLS = 5000
MOST_RATIO = 5


def with_variants(table: pd.DataFrame, rng: np.random.Generator) -> pd.DataFrame:
    variants = DEFINITION["variants"].items()
    return table.assign(**{name: rng.choice(values, len(table)) for name, values in variants})


def per_shape_us(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return 1e6 * (time.perf_counter() - started) / CALLS


def query_times_us(predictor: Predictor, op: str, shapes: pd.DataFrame) -> dict[str, float]:
    dicts = shapes.to_dict("records")
    tuples = [tuple(shape.values()) for shape in dicts]
    columns = {name: column.to_numpy() for name, column in shapes.items()}
    bound = predictor.bind(op, **{name: size for name, size in dicts[0].items() if name != "m"})
    queries = {
        "`predict`, a tuple": lambda: [predictor.predict(op, shape) for shape in tuples],
        "`predict`, a dict": lambda: [predictor.predict(op, shape) for shape in dicts],
        "`estimate`": lambda: [predictor.estimate(op, shape) for shape in dicts],
        "A bound call": lambda: [bound(shape[0]) for shape in tuples],
        "`predict_many`, for each shape": lambda: predictor.predict_many(op, columns),
    }
    return {name: per_shape_us(query) for name, query in queries.items()}


def main() -> int:
    parser = parser_for(__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--trials", type=int, default=8)
    args = parser.parse_args()
    rng = np.random.default_rng(0)
    rows = pd.read_csv(EXAMPLES / "cpu-gemm.csv")
    with tempfile.TemporaryDirectory() as home:
        workflows.define(DEFINITION, home=home)
        for op, table in (("gemm", rows), (OP, with_variants(rows, rng))):
            workflows.train(op, data=table, hardware="cpu", trials=args.trials, home=home)
        predictor = Predictor("cpu", home=home)

    own = []
    built_in = []
    for _ in range(args.rounds):
        ranges = DEFINITION["fields"].items()
        shapes = pd.DataFrame({name: rng.integers(*ends, CALLS) for name, ends in ranges})
        built_in.append(query_times_us(predictor, "gemm", shapes))
        own.append(query_times_us(predictor, OP, with_variants(shapes, rng)))
    own_us = pd.DataFrame(own)
    built_in_us = pd.DataFrame(built_in)
    ratios = (own_us / built_in_us).median()

    print(table_head("Query", "Defined op", "Built-in GEMM", "Ratio"))
    for name, ratio in ratios.items():
        times = [f"{table[name].median():.2f} µs" for table in (own_us, built_in_us)]
        print(table_row(name, *times, f"{ratio:.2f}"))
    problems = shapes.to_dict("records")
    ranking_us = statistics.median(
        per_shape_us(lambda: [predictor.best_variants(OP, shape, top=3) for shape in problems])
        for _ in range(3)
    )
    print(f"\n`best_variants` takes {ranking_us:.0f} µs to rank 12 variants.")
    return int(ratios.max() > MOST_RATIO)


if __name__ == "__main__":
    sys.exit(main())
