"""Cases in which a model is asked for rows unlike any that it was trained on.

What is left out of the training is a whole source, a whole dtype, or whole values of one size.
`fit_widening` fits the intervals to these cases, and `other_sources` reports the errors on them.
"""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
import recipe
from recipe import A2, A3, H100, MAIN, RECIPES, Table

from opperf_ml.bundle.directory import BundleDirectory
from opperf_ml.bundle.timing import MEASURED
from opperf_ml.core.fields import Size
from opperf_ml.data.rows import Rows
from opperf_ml.ops import FAMILIES, Family
from opperf_ml.query.donors import resolve
from opperf_ml.query.loaded_family import LoadedFamily
from opperf_ml.query.scores import regime_names
from opperf_ml.query.widening import Widening

NEVER_TRAINED_ON = [
    Table(A3, "indexer", "glm5-profile"),
    Table(A3, "sparse_attention", "glm5-profile"),
    Table(A3, "sparse_attention", "tilelang"),
    Table(A3, "collective", "deepep"),
    Table("ascend-910b4", "gemm", "llm-train-profile"),
    Table("ascend-910b4", "elementwise", "llm-train-profile"),
    Table("h200-sxm", "gemm", MAIN),
    Table("a100-sxm", "gemm", MAIN),
    Table("mi355x", "gemm", MAIN),
]
_LEAST_TRAINING_ROWS = 40
_MOST_TRAINING_ROWS = 300
_MOST_SCORED_ROWS = 2000
_LEAST_VALUES_TO_TRIM = 3
_MOST_VALUES_TO_THIN = 40


@dataclass(frozen=True)
class Case:
    """Some rows, and the models that lack them.

    Attributes:
        name: What was left out.
        team: Who measured the rows.
        rows: The rows that were left out.
        loaded: The models.
        timing: The timing in which the rows are predicted.
    """

    name: str
    team: str
    rows: Rows
    loaded: LoadedFamily
    timing: str

    @property
    def family(self) -> Family:
        return self.loaded.family

    def widened_by(self, amounts: Widening) -> LoadedFamily:
        """Load the same models, with these amounts in place of the shipped widening."""
        loaded = self.loaded
        return LoadedFamily(loaded.family, loaded.hardware, loaded.resolved, self.timing, amounts)


class _Omission(NamedTuple):
    """A way to leave part of a table out."""

    label: str
    is_kept: np.ndarray
    # A size may also choose the regime, and a missing regime is another matter than a missing size.
    scores_missing_regimes: bool = False


def without_each_source(whole: BundleDirectory, scratch: Path) -> Iterator[Case]:
    """Yield a case for each source, which here is all of one team's tables of an op on a chip.

    Args:
        whole: The models that were trained on every row.
        scratch: A folder for copies of those, in each of which one is trained again, untuned.
    """
    for hardware, op in RECIPES:
        for _, tables in groupby(recipe.tables(hardware, op), lambda table: table.source_stem):
            yield _without_tables(list(tables), whole, scratch)
    for table in NEVER_TRAINED_ON:
        rows = recipe.rows_of(table.op, recipe.measurements(table))
        loaded = recipe.load_as_installed(whole, table)
        yield Case(str(table), table.team, rows, loaded, table.timing)


def _without_tables(tables: list[Table], whole: BundleDirectory, scratch: Path) -> Case:
    first = tables[0]
    left_out = list(chain.from_iterable(recipe.measurements(table) for table in tables))
    folder = scratch / f"{first.hardware} {first.op} {first.source_stem}"
    shutil.copytree(whole.folder, folder)
    directory = BundleDirectory(folder)
    recipe.build(first.hardware, first.op, directory, left_out, trials=1)
    name = str(first)
    if len(tables) > 1:
        name = f"{first._replace(source=first.source_stem)}*"
    return Case(
        name=name,
        team=first.team,
        rows=recipe.rows_of(first.op, left_out),
        loaded=recipe.load_as_installed(directory, first),
        timing=first.timing,
    )


def without_each_range() -> Iterator[Case]:
    """Yield cases of small models, each trained on a part of a 910B2 or H100 table."""
    for hardware, op in RECIPES:
        if hardware not in (A2, H100):
            continue
        table = recipe.tables(hardware, op)[0]
        rows = recipe.rows_of(op, recipe.measurements(table))
        for omission in _omissions(FAMILIES[op], rows):
            if omission.is_kept.sum() >= _LEAST_TRAINING_ROWS:
                yield _with_omission(table, rows, omission)


def _omissions(family: Family, rows: Rows) -> Iterator[_Omission]:
    """Omit in turn each dtype, each size's outer values, and every other value of the sweep."""
    for field, column in zip(family.fields, rows.codes.T, strict=True):
        values = np.unique(column)
        if field.name == "dtype" and len(values) > 1:
            for value in values:
                label = f"{field.decode(value)} unseen"
                yield _Omission(label, column != value, scores_missing_regimes=True)
        if not isinstance(field, Size) or len(values) < _LEAST_VALUES_TO_TRIM:
            continue
        quarter = max(len(values) // 4, 1)
        yield _Omission(f"{field.name} outside", np.isin(column, values[quarter:-quarter]))
        if field.name == family.sweep and len(values) <= _MOST_VALUES_TO_THIN:
            every_other = [*values[::2], values[-1]]
            yield _Omission(f"{field.name} between", np.isin(column, every_other))


def _with_omission(table: Table, rows: Rows, omission: _Omission) -> Case:
    family = FAMILIES[table.op]
    rng = np.random.default_rng(0)
    training = rng.permutation(np.flatnonzero(omission.is_kept))[:_MOST_TRAINING_ROWS]
    bundle = recipe.trained(table.hardware, table.op, rows[np.sort(training)])
    hardware = bundle.hardware

    scored = rows[rng.permutation(np.flatnonzero(~omission.is_kept))[:_MOST_SCORED_ROWS]]
    if not omission.scores_missing_regimes:
        scored = scored[np.isin(regime_names(family, hardware, scored), list(bundle.regimes))]
    return Case(
        name=f"{table}: {omission.label}",
        team=table.team,
        rows=scored,
        loaded=LoadedFamily(family, hardware, resolve(family, hardware, bundle, [])),
        timing=MEASURED,
    )
