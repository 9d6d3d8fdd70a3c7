"""Our own tables of measurements: a column per field, and `latency_us`."""

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from opperf_ml.core.errors import DataError
from opperf_ml.core.fields import Choice, column_key, is_blank
from opperf_ml.data.store import Measurement
from opperf_ml.data.tables.numerals import plain_number, positive_time
from opperf_ml.data.tables.sheet import Row, Sheet
from opperf_ml.data.tables.write import Column, from_text
from opperf_ml.importers.tally import Case, Layout, Skipped
from opperf_ml.ops import FAMILIES, Family

METHOD = "table"  # For rows that do not say how they were timed.
MICROSECONDS = {"latency_us": 1.0, "latency_ms": 1e3, "latency_s": 1e6, "latency_ns": 1e-3}
COLUMNS = {
    *MICROSECONDS,
    "latency",
    "op",
    *(name for family in FAMILIES.values() for name in family.names),
}

# Rows that differ in one of these timed different kernels, whatever their shapes.
KERNEL_COLUMNS = (
    "kernel",
    "kernel_source",
    "backend",
    "implementation",
    "attn_dtype",
    "mla_dtype",
    "distribution",
)

_HELD_OUT = ("holdout", "hold-out", "held-out", "held out", "test")


class FieldCells:
    """Picks a family's fields out of a row."""

    def __init__(self, sheet: Sheet, family: Family, mark: str | None) -> None:
        if missing := [name for name in family.required if not sheet.has(name)]:
            raise DataError(
                f"{sheet.path} has no column {', '.join(missing)}; {family.name} needs {', '.join(family.required)},"
                f" and its columns are {', '.join(sheet.header):.200}"
            )
        self._mark = mark
        self._positions = sheet.positions(family.names)
        self._words = {each.name for each in family.fields if isinstance(each, Choice)}

    def __call__(self, row: Row) -> dict[str, Any]:
        return {
            name: row[position]
            if name in self._words
            else plain_number(row[position], self._mark, name)
            for name, position in self._positions.items()
        }


def layout(sheet: Sheet, op: str | None) -> Layout:
    """The last format tried, so its errors describe a file that fits none."""
    families = [family for family in FAMILIES.values() if sheet.has(*family.required)]
    if not families:
        if op:
            FieldCells(sheet, FAMILIES[op], None)
        raise DataError(
            f"{sheet.path} is in no known format: its columns are {', '.join(sheet.header):.200}."
            " A table needs a column for each field of its op, such as m, n and k, and latency_us"
        )
    unit, time_column = _time_column(sheet)
    mark = sheet.decimal_mark([time_column])
    readers = {family.name: FieldCells(sheet, family, mark) for family in families}
    extra = sheet.positions(("op", "method", "software", "role", *KERNEL_COLUMNS))

    def text(row: Row, key: str) -> str:
        return (
            from_text(str(row[extra[key]]).strip())
            if key in extra and not is_blank(row[extra[key]])
            else ""
        )

    whole_file = None if "op" in extra else _family_name(sheet, families, op)

    def op_of(row: Row) -> str:
        # Users also label rows with their own names, such as `qkv_proj`, in a column called op.
        named = whole_file or column_key(text(row, "op"))
        return named if named in FAMILIES else _family_name(sheet, families, op)

    def case(row: Row) -> Case:
        name = op_of(row)
        if op not in (None, name):
            raise Skipped(f"not {op}")
        if name not in readers:
            raise DataError(
                f"op is {name}, which needs the columns {', '.join(FAMILIES[name].required)}"
            )
        role = "holdout" if text(row, "role").lower() in _HELD_OUT else "train"
        method, software = text(row, "method") or METHOD, _software(text(row, "software"))
        kernel = " ".join(
            f"{key}={text(row, key).lower()}" for key in KERNEL_COLUMNS if key in extra
        )
        return Case(name, readers[name](row), method, software, role, kernel=kernel)

    return Layout(
        op_of, case, lambda row: in_microseconds(positive_time(row[time_column], mark, unit), unit)
    )


def in_microseconds(time: float, unit: str) -> float:
    """Rounded, so that 0.0052 ms is 5.2 us and not 5.199999999999999."""
    return time if unit == "latency_us" else float(f"{time * MICROSECONDS[unit]:.12g}")


def measurement_columns(family: Family, rows: Sequence[Measurement]) -> list[Column]:
    """Rows with their method, software and role, which `read_measurements` reads back."""
    columns: list[Column] = [(name, [row.shape[name] for row in rows]) for name in family.names]
    columns += [
        ("latency_us", [row.latency_us for row in rows]),
        ("op", [family.name] * len(rows)),
        ("method", [row.method for row in rows]),
        (
            "software",
            [
                json.dumps(dict(row.software), sort_keys=True) if row.software else ""
                for row in rows
            ],
        ),
        ("role", [row.role for row in rows]),
    ]
    return columns


def _time_column(sheet: Sheet) -> tuple[str, int]:
    if sheet.has("low_us", "high_us", "source") and not sheet.has("predicted_us"):
        raise DataError(
            f"{sheet.path} has the columns low_us, high_us and source: it holds predictions"
        )
    for unit, position in sheet.positions(MICROSECONDS).items():
        return unit, position
    if sheet.has("latency"):
        raise DataError(
            f"{sheet.path}: the column latency is ambiguous; rename it latency_us or latency_ms"
        )
    if sheet.has("predicted_us"):
        raise DataError(
            f"{sheet.path} holds predictions (predicted_us), and no measured latency_us"
        )
    raise DataError(
        f"{sheet.path} has no column latency_us or latency_ms; it has {', '.join(sheet.header):.200}"
    )


def _family_name(sheet: Sheet, families: list[Family], op: str | None) -> str:
    """Go by the columns, then by a file named after an op, then by the op asked for."""
    # An attention table that lacks kv_heads must not pass for the indexer's just because it has head_dim.
    matches = {
        family.name: len({*family.names} & {*sheet.keys} - {"head_dim"}) for family in families
    }
    best = [name for name, count in matches.items() if count == max(matches.values())]
    stem = column_key(sheet.path.stem)
    in_name = [name for name in best if f"_{name}_" in f"_{stem}_"]
    for choice in (
        best,
        [name for name in best if name == stem],
        [name for name in best if name == op],
        in_name,
    ):
        if len(choice) == 1:
            return choice[0]
    if op:
        FieldCells(sheet, FAMILIES[op], None)
    raise DataError(
        f"{sheet.path} could hold {' or '.join(best)}; say which with `op=`, or add a column op"
    )


@lru_cache(maxsize=256)
def _software(text: str) -> Mapping[str, str]:
    """A JSON object of versions as we write it, or a user's own words."""
    try:
        versions = json.loads(text)
    except (ValueError, RecursionError):
        versions = None
    if isinstance(versions, dict):
        return {name: str(version) for name, version in versions.items()}
    return {"software": text} if text else {}
