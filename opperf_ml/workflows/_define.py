"""Defining an op of one's own.

The store files an op's rows under the digest of its definition, and a bundle holds the definition
that it was trained with. So a changed definition starts with no row and no model, while those of
the earlier one stay where they are.
"""

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from opperf_ml.bundle.directory import BundleDirectory
from opperf_ml.core import arguments
from opperf_ml.core.errors import DataError, ShapeError, UsageError, counted
from opperf_ml.core.files import PathOrName
from opperf_ml.core.home import Home
from opperf_ml.core.locks import locked
from opperf_ml.data.store import Failure, Measurement, Store
from opperf_ml.ops import Family
from opperf_ml.ops.defined import saved
from opperf_ml.ops.defined.definition import faults_of, read_toml
from opperf_ml.ops.defined.family import DefinedFamily, family_of
from opperf_ml.query.catalogue import Catalogue

log = logging.getLogger(__name__)

_Row = TypeVar("_Row", Measurement, Failure)


@dataclass(frozen=True)
class Defined:
    """The result of `define`.

    Attributes:
        op: The op's name.
        fields: The fields that a shape must give, in the order of a shape tuple.
        variants: How many variants it has. An op that lists none has 1.
        grid_shapes: How many shapes its grid has, counting each variant, before any constraint.
        path: The file in the home that keeps the definition.
        changed: The keys, such as "flops", in which it differs from the definition it replaced.
        rows_aside: How many rows of that earlier definition this one does not use.
        rows_kept: How many rows `keep_rows` carried over from it.
        notes: What became of the earlier rows and models, in words.
    """

    op: str
    fields: list[str]
    variants: int
    grid_shapes: int
    path: str
    changed: list[str]
    rows_aside: int
    rows_kept: int
    notes: list[str] = field(repr=False)


def define(
    definition: PathOrName | Mapping[str, Any],
    *,
    keep_rows: bool = False,
    home: PathOrName | None = None,
) -> Defined:
    """Define an op of your own, so that every call that takes an op takes its name.

    A changed definition sets the earlier one's rows and models aside, and deletes none.

    Args:
        definition: A TOML file, or its contents as a dict. It gives `name`, `fields`, and the
            formulas `flops` and `bytes`. It may give `tiles`, `variants` and `constraints`.
        keep_rows: Carry over the rows of the definition that this one replaced. It is right where
            they still time the same kernel, as after widening a range or mending a formula.
        home: The folder of measurements and models. The default is `Predictor`'s.

    Returns:
        What was defined, and what became of any earlier rows.

    Raises:
        DataError: The definition is not valid. The home is then left as it was.
        UsageError: `keep_rows` is set, and there is no earlier definition with the same fields.

    Example:
        >>> from opperf_ml import workflows
        >>> contents = {"name": "scale", "flops": "n", "bytes": "4 * n", "fields": {"n": [1, 4096]}}
        >>> workflows.define(contents).fields
        ['n']
    """
    family = _checked_family(definition)
    home_folder = Home.find(home)
    with locked(home_folder.definitions / ".lock"):
        current = _current_family(home_folder, family.name)
        replaced = current if current is not family else None
        earlier = replaced
        if keep_rows:
            earlier = replaced or saved.load_definition(home_folder, family.name, saved.PREVIOUS)
            _check_rows_can_be_kept(earlier, family)
        earlier_rows = _count_rows(home_folder, earlier) if earlier else 0
        rows_kept = _carry_over(home_folder, earlier, family) if earlier and keep_rows else 0
        if replaced:
            saved.save_definition(home_folder, replaced, saved.PREVIOUS)
        saved.save_definition(home_folder, family)

    defined = Defined(
        op=family.name,
        fields=list(family.required),
        variants=len(family.domain.variants),
        grid_shapes=family.domain.grid_size,
        path=str(saved.definition_path(home_folder, family.name)),
        changed=_changed_keys(replaced, family) if replaced else [],
        rows_aside=earlier_rows - rows_kept,
        rows_kept=rows_kept,
        notes=[],
    )
    return replace(defined, notes=_notes(defined, home_folder, keep_rows))


def _checked_family(definition: PathOrName | Mapping[str, Any]) -> DefinedFamily:
    with faults_of("the definition" if isinstance(definition, Mapping) else definition):
        if not isinstance(definition, Mapping):
            definition = read_toml(arguments.path("definition", definition))
        family = family_of(definition)
        family.check_on_grid()
    return family


def _current_family(home: Home, op: str) -> DefinedFamily | None:
    try:
        return Catalogue(home).defined_family(op)
    except DataError as error:
        log.warning("warning: %s. It is replaced", error)
        return None


def _changed_keys(earlier: DefinedFamily, family: DefinedFamily) -> list[str]:
    before = earlier.domain.definition.as_mapping()
    after = family.domain.definition.as_mapping()
    # As text, since the order of the fields counts too.
    return [key for key in before | after if repr(before.get(key)) != repr(after.get(key))]


def _check_rows_can_be_kept(earlier: Family | None, family: Family) -> None:
    if earlier is None:
        raise UsageError(f"`keep_rows=True` needs an earlier, different {family.name} in the home")
    if different := set(earlier.names) ^ set(family.names):
        raise UsageError(
            f"`keep_rows=True` needs the same fields, and only one of the two definitions has"
            f" {', '.join(sorted(different))}. Export the rows, mend the columns, and import them"
        )


def _count_rows(home: Home, family: Family) -> int:
    tallies = Store(home.store, [family]).tallies()
    return sum(tally.rows for tally in tallies if tally.op == family.name)


def _carry_over(home: Home, earlier: Family, family: Family) -> int:
    """Copy the rows and the failures whose shapes are still valid, and return how many they are."""
    source = Store(home.store, [earlier])
    target = Store(home.store, [family])
    kept = 0
    for hardware, op in source.contents():
        if op != family.name:
            continue
        failures = list(_still_valid(source.failures(hardware, op), family))
        rows = list(_still_valid(source.measurements(hardware, op), family))
        target.add(hardware, rows, failures)
        kept += len(rows) + len(failures)
    return kept


def _still_valid(rows: Iterable[_Row], family: Family) -> Iterator[_Row]:
    for row in rows:
        with suppress(ShapeError):  # Such as a variant that is no longer listed.
            yield replace(row, shape=family.canonical(row.shape))


def _notes(defined: Defined, home: Home, keep_rows: bool) -> list[str]:
    notes = []
    if defined.changed:
        notes.append(f"It replaces a definition that differs in {', '.join(defined.changed)}.")
    if keep_rows:
        notes.append(f"Carried over {counted(defined.rows_kept, 'row')}.")
    if defined.rows_aside:
        remedy = "" if keep_rows else " If they still time this kernel, pass `keep_rows=True`."
        rows = counted(defined.rows_aside, "row")
        notes.append(f"Set aside {rows} of the earlier definition; none is deleted.{remedy}")
    trained_ops = BundleDirectory(home.models).contents().values()
    if defined.changed and any(defined.op in ops for ops in trained_ops):
        notes.append("A model answers only under the definition that it was trained with.")
    return notes
