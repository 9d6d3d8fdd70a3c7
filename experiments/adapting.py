"""Whether an adapted model's own report holds, on shapes that neither it nor its base has seen.

    python experiments/adapting.py [--seeds 0 1 2] [--shapes 40]

The base is trained on 60% of a 910B2 table. It is adapted on a few shapes of those rows, or of
another 10%. The remaining 30% give the truth.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
from command_line import parser_for
from public_data import TEST_SHARE, main_table, split

from opperf_ml.ops import FAMILIES
from opperf_ml.query.scores import load_alone, score
from opperf_ml.train import train

NEW_SHARE_OF_POOL = 1 / 7  # The pool is 70% of the table, so this is 10% of it.


class Outcome(NamedTuple):
    reported_mape: float
    true_mape: float
    coverage_pct: float


def adapt_both_ways(op: str, shape_count: int, seed: int) -> dict[str, Outcome]:
    """Adapt a base on shapes that it has seen, and on new ones."""
    family = FAMILIES[op]
    hardware, rows = main_table("ascend-910b2", op)
    pool, test = split(rows, TEST_SHARE, seed)
    seen, new = split(pool, NEW_SHARE_OF_POOL, seed)
    base = train(family, hardware, seen, trials=1, baselines=False).bundle
    outcomes = {}
    for label, candidates in (("seen by the base", seen), ("new to the base", new)):
        _, few = split(candidates, shape_count / len(candidates), seed)
        adapted = train(family, hardware, few, base=base, trials=1, baselines=False)
        truth = score(load_alone(adapted.bundle), test, "held-out").figures()
        outcomes[label] = Outcome(
            reported_mape=adapted.scores.figures()["mape_pct"],
            true_mape=truth["mape_pct"],
            coverage_pct=truth["coverage_pct"],
        )
    return outcomes


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--shapes", type=int, default=40, help="how many to adapt on")
    args = parser.parse_args()
    for op in ("gemm", "attention"):
        by_label = defaultdict(list)
        for seed in args.seeds:
            for label, outcome in adapt_both_ways(op, args.shapes, seed).items():
                by_label[label].append(outcome)
        for label, outcomes in by_label.items():
            mean = Outcome(*np.mean(outcomes, axis=0))
            print(
                f"{op:10}{label:18} reported {mean.reported_mape:4.1f}%"
                f"  true {mean.true_mape:4.1f}%  in interval {mean.coverage_pct:.0f}%"
            )


if __name__ == "__main__":
    main()
