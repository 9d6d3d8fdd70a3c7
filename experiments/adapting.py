"""Whether an adapted model's own report holds, on shapes that neither it nor its base has seen.

    python experiments/adapting.py [--seeds 0 1 2] [--shapes 40]

The base is trained on 60% of a 910B2 table. It is adapted on shapes of those rows, or of another 10%, and the
remaining 30% give the truth.
"""

import argparse

import numpy as np
from public_data import split, table

from opperf_ml.ops import FAMILIES
from opperf_ml.query.scores import load_alone, score
from opperf_ml.train import train


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--shapes", type=int, default=40)
    args = parser.parse_args()
    for op in ("gemm", "attention"):
        family, (hardware, rows) = FAMILIES[op], table("ascend-910b2", op)
        found: dict[str, list[tuple[float, ...]]] = {"seen by the base": [], "new to the base": []}
        for seed in args.seeds:
            pool, test = split(rows, 0.3, seed)
            known, new = split(pool, 1 / 7, seed)
            base = train(family, hardware, known, trials=1, baselines=False).bundle
            for figures, source in zip(found.values(), (known, new), strict=True):
                few = split(source, args.shapes / len(source), seed)[1]
                adapted = train(family, hardware, few, base=base, trials=1, baselines=False)
                truth = score(load_alone(adapted.bundle), test, "held-out").figures()
                figures.append(
                    (adapted.scores.figures()["mape_pct"], truth["mape_pct"], truth["coverage_pct"])
                )
        for name, figures in found.items():
            reported, true, covered = np.mean(figures, axis=0)
            print(
                f"{op:10}{name:18} reported {reported:4.1f}%  true {true:4.1f}%  in interval {covered:.0f}%"
            )


if __name__ == "__main__":
    main()
