"""How the shipped recipe does on measurements that it never saw.

    python experiments/other_sources.py

The first table has the errors on a fifth of each table, for models trained without it. The second
has those on each whole source, with that source left out of the training, and its team left out of
the fit of the intervals' widening.
"""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

import fit_widening
import numpy as np
import recipe
from left_out import without_each_range, without_each_source
from markdown_tables import table_head, table_row
from recipe import A2, A3, ASCEND_950PR, RECIPES, Table

from opperf_ml.bundle.directory import BundleDirectory
from opperf_ml.data.store import Measurement
from opperf_ml.query import widening
from opperf_ml.query.answers import Answers
from opperf_ml.query.loaded_family import LoadedFamily
from opperf_ml.query.scores import errors_pct

SEED = 0  # It chooses the held-out fifths.
TITLES = ("Rows", "MAPE", "Covered", "High / low")


class Selection(NamedTuple):
    """The rows behind one line of the first table."""

    label: str
    patterns: list[str]  # Wildcards for the names of tables.
    takes_row: Callable[[Measurement], bool] = lambda row: True

    def takes_table(self, table: Table) -> bool:
        return any(fnmatch(str(table), pattern) for pattern in self.patterns)


SELECTIONS = [
    Selection("910B2 `mla`", [f"{A2} mla*"]),
    Selection("910B2 `attention.xiaowan*`", [f"{A2} attention.xiaowan*"]),
    Selection("910B2 `gemm.xiaowan*`", [f"{A2} gemm.xiaowan*"]),
    Selection(
        "910B2 `gemm.glm5-sweep`, above 100 us",
        [f"{A2} gemm.glm5*"],
        lambda row: row.latency_us > 100,
    ),
    Selection(
        "910B2 `moe`, from 32 tokens",
        [f"{A2} moe*"],
        lambda row: row.shape["tokens"] >= 32,
    ),
    Selection("910B2 `linear_attention`, decode", [f"{A2} linear_attention*-decode"]),
    Selection("910B2 `linear_attention`, prefill", [f"{A2} linear_attention*-prefill"]),
    Selection(
        "HCCL on an A2, from 1 MiB",
        [f"{A2} collective*"],
        lambda row: row.shape["bytes"] >= 2**20,
    ),
    Selection("HCCL on an A3", [f"{A3} collective*"]),
    Selection(
        "A3 profile, serving timing: `gemm` and `grouped_gemm`",
        [f"{A3} gemm*", f"{A3} grouped_gemm*"],
    ),
    Selection("A3 profile, serving timing: `elementwise`", [f"{A3} elementwise*"]),
    Selection("950PR, all ops", [f"{ASCEND_950PR} *"]),
]


class Answered(NamedTuple):
    """Some rows' measured times, beside a model's answers for them."""

    measured_us: np.ndarray
    answers: Answers


def answer(loaded: LoadedFamily, rows: list[Measurement]) -> Answered:
    codes = loaded.family.encode(row.shape for row in rows)
    return Answered(np.array([row.latency_us for row in rows]), loaded.answers(codes))


def line(label: str, parts: Sequence[Answered]) -> str:
    """Pool the parts into one line of a table.

    "Covered" is the share inside the 90% interval. "High / low" is the median ratio of its ends.
    """
    measured_us = np.concatenate([part.measured_us for part in parts])
    predicted_us = np.concatenate([part.answers.predicted_us for part in parts])
    low_us = np.concatenate([part.answers.low_us for part in parts])
    high_us = np.concatenate([part.answers.high_us for part in parts])
    is_covered = (low_us <= measured_us) & (measured_us <= high_us)
    return table_row(
        label,
        f"{len(measured_us):,}",
        f"{errors_pct(predicted_us, measured_us).mean():.1f}",
        f"{100 * is_covered.mean():.0f}",
        f"{np.median(high_us / low_us):.2f}",
    )


def held_out_lines(without_fifths: BundleDirectory) -> Iterator[str]:
    """Yield a line for each selection, from models that lack the fifths of `SEED`."""
    held_out: dict[Table, list[Measurement]] = {}
    for hardware, op in RECIPES:
        held_out |= recipe.fifths(hardware, op, SEED)
    for selection in SELECTIONS:
        parts = []
        for table in filter(selection.takes_table, held_out):
            rows = [row for row in held_out[table] if selection.takes_row(row)]
            parts.append(answer(recipe.load_as_installed(without_fifths, table), rows))
        yield line(selection.label, parts)


def left_out_lines(scratch: Path) -> Iterator[str]:
    """Yield a line for each source, then one for Ascend's together, and one for all."""
    sources = list(without_each_source(recipe.build_all(scratch / "whole"), scratch))
    every_case = [*sources, *without_each_range()]
    team_evidence = [(case.team, fit_widening.evidence(case)) for case in every_case]
    answered = {}
    for case in sources:
        of_other_teams = [evidence for team, evidence in team_evidence if team != case.team]
        loaded = case.widened_by(fit_widening.fit(of_other_teams) | widening.ASSUMED)
        answered[case.name] = Answered(case.rows.latency_us, loaded.answers(case.rows.codes))
        yield line(case.name, [answered[case.name]])
    on_ascend = [part for name, part in answered.items() if name.startswith("ascend")]
    yield line("**Ascend, pooled**", on_ascend)
    yield line("**All, pooled**", list(answered.values()))


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        without_fifths = recipe.build_all(Path(scratch) / "fifths", held_out_seed=SEED)
        print(table_head("Held-out fifth of", *TITLES))
        print("\n".join(held_out_lines(without_fifths)), end="\n\n", flush=True)
        print(table_head("Source left out", *TITLES))
        print("\n".join(left_out_lines(Path(scratch))))


if __name__ == "__main__":
    main()
