"""How the shipped recipe does on measurements that it never saw.

    python experiments/other_sources.py

First the error on a fifth of each table, for models trained without it. Then how often the 90% interval holds a
source's rows, with that source left out of the training and its team left out of the fit of the widening.
"""

import tempfile
from collections.abc import Callable, Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

import numpy as np
import recipe
from fit_widening import evidence, fit
from left_out import without_each_range, without_each_source
from recipe import A2, A3, PR, RECIPES

from opperf_ml.bundle.directory import BundleDirectory
from opperf_ml.data.store import Measurement
from opperf_ml.query import entry_points as calls
from opperf_ml.query import widening
from opperf_ml.query.loaded_family import LoadedFamily
from opperf_ml.query.scores import errors_pct

SEED = 0


class Selection(NamedTuple):
    label: str
    tables: tuple[str, ...]  # Patterns.
    takes: Callable[[Measurement], bool] = lambda row: True


SELECTIONS = [
    Selection("910B2 `mla`", (f"{A2} mla*",)),
    Selection("910B2 `attention.xiaowan*`", (f"{A2} attention.xiaowan*",)),
    Selection("910B2 `gemm.xiaowan*`", (f"{A2} gemm.xiaowan*",)),
    Selection(
        "910B2 `gemm.glm5-sweep`, above 100 us",
        (f"{A2} gemm.glm5*",),
        lambda row: row.latency_us > 100,
    ),
    Selection(
        "910B2 `moe`, from 32 tokens", (f"{A2} moe*",), lambda row: row.shape["tokens"] >= 32
    ),
    Selection("910B2 `linear_attention`, decode", (f"{A2} linear_attention*-decode",)),
    Selection("910B2 `linear_attention`, prefill", (f"{A2} linear_attention*-prefill",)),
    Selection(
        "HCCL on an A2, from 1 MiB", (f"{A2} collective*",), lambda row: row.shape["bytes"] >= 2**20
    ),
    Selection("HCCL on an A3", (f"{A3} collective*",)),
    Selection(
        "A3 profile, serving timing: `gemm` and `grouped_gemm`",
        (f"{A3} gemm*", f"{A3} grouped_gemm*"),
    ),
    Selection("A3 profile, serving timing: `elementwise`", (f"{A3} elementwise*",)),
    Selection("950PR, all ops", (f"{PR} *",)),
]


def answers(served: LoadedFamily, rows: list[Measurement]) -> np.ndarray:
    """[rows, 4]: measured, predicted, low and high."""
    found = served.estimate_codes(served.family.encode(row.shape for row in rows))
    return np.column_stack(
        [[row.latency_us for row in rows], found[:, [calls.TIME, calls.LOW, calls.HIGH]]]
    )


def line(label: str, answered: np.ndarray) -> str:
    """Rows, MAPE, the share covered, and the median of the interval's high end over its low end."""
    measured, predicted, low, high = answered.T
    figures = (
        errors_pct(predicted, measured).mean(),
        100 * ((low <= measured) & (measured <= high)).mean(),
    )
    return f"| {label} | {len(measured):,} | {figures[0]:.1f} | {figures[1]:.0f} | {np.median(high / low):.2f} |"


def held_out_lines(without_fifths: BundleDirectory) -> Iterator[str]:
    held = {table: rows for each in RECIPES for table, rows in recipe.fifths(*each, SEED).items()}
    for label, patterns, takes in SELECTIONS:
        tables = [
            table for table in held if any(fnmatch(str(table), pattern) for pattern in patterns)
        ]
        found = [
            answers(recipe.serve(without_fifths, table), list(filter(takes, held[table])))
            for table in tables
        ]
        yield line(label, np.vstack(found))


def left_out_lines(scratch: Path) -> Iterator[str]:
    sources = list(without_each_source(recipe.build_all(scratch / "whole"), scratch))
    known = [(case.team, evidence(case)) for case in (*sources, *without_each_range())]
    answered = {}
    for case in sources:
        amounts = fit([each for team, each in known if team != case.team])
        found = case.serve({**amounts, **widening.ASSUMED}).estimate_codes(case.rows.codes)
        answered[case.name] = np.column_stack(
            [case.rows.latency_us, found[:, [calls.TIME, calls.LOW, calls.HIGH]]]
        )
        yield line(case.name, answered[case.name])
    yield line(
        "**Ascend, pooled**",
        np.vstack([each for name, each in answered.items() if name.startswith("ascend")]),
    )
    yield line("**All, pooled**", np.vstack(list(answered.values())))


def main() -> None:
    head = "| Rows | MAPE | Covered | High / low |\n|---|---|---|---|---|"
    with tempfile.TemporaryDirectory() as scratch:
        lines = held_out_lines(recipe.build_all(Path(scratch) / "fifths", SEED))
        print(f"| Held-out fifth of {head}", *lines, sep="\n", flush=True)
        print(f"\n| Source left out {head}", *left_out_lines(Path(scratch)), sep="\n")


if __name__ == "__main__":
    main()
