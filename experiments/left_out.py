"""Rows that a model has no kin of: whole sources, and whole values and ranges of one size."""

import shutil
from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
import recipe
from recipe import A2, A3, H100, RECIPES, Table

from opperf_ml.bundle.directory import BundleDirectory
from opperf_ml.core.fields import Size
from opperf_ml.data.rows import Rows
from opperf_ml.ops import FAMILIES
from opperf_ml.query.donors import resolve
from opperf_ml.query.loaded_family import LoadedFamily
from opperf_ml.query.scores import regime_names
from opperf_ml.query.widening import Widening

NEVER_TRAINED_ON = [
    Table(A3, "indexer", "glm5-profile"),
    Table(A3, "sparse_attention", "glm5-profile"),
    Table(A3, "sparse_attention", "tilelang"),
    Table(A3, "collective", "deepep"),
    *(Table("ascend-910b4", op, "llm-train-profile") for op in ("gemm", "elementwise")),
    *(Table(hardware, "gemm", "") for hardware in ("h200-sxm", "a100-sxm", "mi355x")),
]
_TRAINING_ROWS, _MOST_SCORED = 300, 2000


class Case(NamedTuple):
    name: str
    team: str  # Who measured it.
    op: str
    rows: Rows
    serve: Callable[[Widening | None], LoadedFamily]


def without_each_source(whole: BundleDirectory, scratch: Path) -> Iterator[Case]:
    """A source is all of one team's tables of an op on a chip. The models are trained again without it, untuned."""
    for hardware, op in RECIPES:
        for source, grouped in groupby(
            recipe.tables(hardware, op), lambda table: table.source.split("-")[0]
        ):
            tables = list(grouped)
            rows = [row for table in tables for row in recipe.measurements(table)]
            directory = BundleDirectory(
                shutil.copytree(whole.folder, scratch / f"{hardware} {op} {source}")
            )
            recipe.build(hardware, op, directory, rows, trials=1)
            name = f"{Table(hardware, op, source)}*" if len(tables) > 1 else str(tables[0])
            yield Case(
                name, tables[0].team, op, recipe.rows_of(op, rows), _serving(directory, tables[0])
            )
    for table in NEVER_TRAINED_ON:
        rows = recipe.rows_of(table.op, recipe.measurements(table))
        yield Case(str(table), table.team, table.op, rows, _serving(whole, table))


def without_each_range() -> Iterator[Case]:
    """Small models, each scored on what it lacks: one dtype, the outer values of one size, or every other value of
    the sweep."""
    for hardware, op in (each for each in RECIPES if each[0] in (A2, H100)):
        family, table = FAMILIES[op], recipe.tables(hardware, op)[0]
        rows = recipe.rows_of(op, recipe.measurements(table))
        for field, column in zip(family.fields, rows.codes.T, strict=True):
            values = np.unique(column)
            for value in values if field.name == "dtype" and len(values) > 1 else ():
                yield from _case(
                    table, f"{field.decode(value)} unseen", rows, column != value, same_regime=False
                )
            if not isinstance(field, Size) or len(values) < 3:
                continue
            edge = max(len(values) // 4, 1)
            yield from _case(
                table, f"{field.name} outside", rows, np.isin(column, values[edge:-edge])
            )
            if field.name == family.sweep and len(values) <= 40:
                yield from _case(
                    table,
                    f"{field.name} between",
                    rows,
                    np.isin(column, [*values[::2], values[-1]]),
                )


def _case(
    table: Table, what: str, rows: Rows, known: np.ndarray, same_regime: bool = True
) -> Iterator[Case]:
    if known.sum() < 40:
        return
    rng, family = np.random.default_rng(0), FAMILIES[table.op]
    bundle = recipe.trained(
        table.hardware,
        table.op,
        rows[np.sort(rng.permutation(np.flatnonzero(known))[:_TRAINING_ROWS])],
    )
    unknown = rows[rng.permutation(np.flatnonzero(~known))[:_MOST_SCORED]]
    if same_regime:  # A size may also choose the regime, and a missing regime is another matter.
        unknown = unknown[
            np.isin(regime_names(family, bundle.hardware, unknown), list(bundle.regimes))
        ]
    serve = partial(
        LoadedFamily,
        family,
        bundle.hardware,
        resolve(family, bundle.hardware, bundle, []),
        "measured",
    )
    yield Case(f"{table}: {what}", table.team, table.op, unknown, serve)


def _serving(directory: BundleDirectory, table: Table) -> Callable[[Widening | None], LoadedFamily]:
    served = recipe.serve(directory, table)
    return partial(
        LoadedFamily, served.family, served.hardware, served.resolved, recipe.timing_of(table)
    )
