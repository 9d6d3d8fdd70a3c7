"""GEMM defined by its FLOPs and bytes alone, beside the built-in family and the best peer.

    python experiments/own_gemm.py [--seeds 0 1 2] [--cases 'ascend*'] [--trials 8]

A case of `cases.csv`, which lies beside the data, splits a table into a pool and test rows. Each
op's own sampler picks the case's budget from the pool, and a model is trained on those rows alone.
The peer's error is the one that the case records, as a mean over the seeds 0, 1 and 2.
"""

import fnmatch
from pathlib import Path

import numpy as np
import pandas as pd
from command_line import parser_for
from markdown_tables import table_head, table_row
from public_data import TEST_SHARE, data_folder, replay

from opperf_ml.data.rows import Rows
from opperf_ml.hardware import Hardware, profile_or_placeholder
from opperf_ml.importers import read_measurements
from opperf_ml.importers.detect import Hints
from opperf_ml.ops import FAMILIES, Family
from opperf_ml.ops.defined.definition import read_toml
from opperf_ml.ops.defined.family import family_of
from opperf_ml.train import DEFAULT_TRIALS, train

DEFINITION = Path(__file__).parents[1] / "examples" / "own-op" / "plain_gemm.toml"
MOST_TEST_ROWS = 6000


def split(case, seed: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the pool and the test rows, which the case selects or which are drawn at random."""
    table = pd.read_csv(data_folder() / "tables" / case.hardware / "gemm.csv")
    table = (table.query(case.rows) if case.rows else table).sample(frac=1, random_state=seed)
    is_tested = np.arange(len(table)) < TEST_SHARE * len(table)
    if case.test:
        is_tested = table.eval(case.test).to_numpy()
    return table[~is_tested], table[is_tested].head(MOST_TEST_ROWS)


def as_rows(table: pd.DataFrame, family: Family, hardware: Hardware) -> Rows:
    hints = Hints(families={family.name: family})
    return Rows.of(family, read_measurements(table, hardware, family.name, hints).rows)


def mape_pct(family: Family, case, seed: int, trials: int) -> float:
    hardware = profile_or_placeholder(case.hardware)
    pool, test = (as_rows(table, family, hardware) for table in split(case, seed))
    rows = replay(family, hardware, pool, int(case.budget), seed) if case.budget else pool
    training = train(
        family, hardware, rows, holdout=test, seed=seed, trials=trials, baselines=False
    )
    return training.scores.figures()["mape_pct"]


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--cases", default="*", help="a pattern of their names")
    parser.add_argument("--trials", type=int, default=DEFAULT_TRIALS)
    args = parser.parse_args()
    cases = pd.read_csv(data_folder().parent / "cases.csv", dtype=str, keep_default_na=False)
    families = (family_of(read_toml(DEFINITION)), FAMILIES["gemm"])

    print(table_head("Case", "FLOPs and bytes alone", "Built-in family", "Best peer"))
    wins = []
    for case in cases.query("op == 'gemm'").itertuples():
        if fnmatch.fnmatch(case.name, args.cases):
            own, built_in = (
                np.mean([mape_pct(family, case, seed, args.trials) for seed in args.seeds])
                for family in families
            )
            wins.append(round(own, 1) < float(case.peer))
            print(
                table_row(case.name, f"{own:.1f}%", f"{built_in:.1f}%", f"{case.peer}%"), flush=True
            )
    print(f"\nThe definition beats the best peer in {sum(wins)} of {len(wins)} cases.")


if __name__ == "__main__":
    main()
