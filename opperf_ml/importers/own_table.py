"""Our own tables of measurements, which have a column for each field, and `latency_us`."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache

from opperf_ml.core.errors import DataError
from opperf_ml.core.fields import Choice, column_key, is_blank
from opperf_ml.data.store import Measurement
from opperf_ml.data.tables.numerals import plain_number, positive_time
from opperf_ml.data.tables.sheet import Row, Sheet
from opperf_ml.data.tables.write import Column, unescape_formula
from opperf_ml.importers.row_reader import KERNEL_COLUMNS, Case, Failed, Fields, RowReader, Skipped
from opperf_ml.ops import Family

METHOD = "table"  # For rows that do not say how they were timed.
# The columns that can hold the latency, the preferred one first.
MICROSECONDS_PER_UNIT = {"latency_us": 1.0, "latency_ms": 1e3, "latency_s": 1e6, "latency_ns": 1e-3}
COLUMNS = {"op", "latency", *MICROSECONDS_PER_UNIT}  # Beside the fields of the ops.

_TEXT_COLUMNS = ("op", "method", "software", "role", *KERNEL_COLUMNS)
_HELD_OUT_ROLES = ("holdout", "hold-out", "held-out", "held out", "test")
_FAILED_TIMES = ("inf", "infinity", "failed")  # Triton's autotuner gives such a config inf.


def reader_for(sheet: Sheet, op: str | None, known: Mapping[str, Family]) -> RowReader:
    """Return a reader, or raise. This format is tried last, so its errors speak for all."""
    families = [family for family in known.values() if sheet.has(*family.required)]
    if op and not sheet.has("op"):
        # A defined op may share its fields with any other, so the op that is named decides.
        if known[op].definition:
            families = [known[op]]
        families = [family for family in families if family.name == op or not family.definition]
    if families:
        return _TableReader(sheet, families, op, known)
    if op:
        _require_columns(sheet, known[op])
    raise DataError(
        f"{sheet.path} is in no known format: its columns are {', '.join(sheet.header):.200}."
        " A table needs a column for each field of its op, such as m, n and k, and latency_us"
    )


def measurement_columns(family: Family, rows: Sequence[Measurement]) -> list[Column]:
    """Return rows as a table that `read_measurements` reads back, method and role included."""
    columns: list[Column] = [(name, [row.shape[name] for row in rows]) for name in family.names]
    columns += [
        ("latency_us", [row.latency_us for row in rows]),
        ("op", [family.name] * len(rows)),
        ("method", [row.method for row in rows]),
        ("software", [_software_text(row.software) for row in rows]),
        ("role", [row.role for row in rows]),
    ]
    return columns


def in_microseconds(time: float, column: str) -> float:
    """Convert a time from the unit of a column such as latency_ms."""
    if column == "latency_us":
        return time
    # Rounded, so that 0.0052 ms is 5.2 us and not 5.199999999999999.
    return float(f"{time * MICROSECONDS_PER_UNIT[column]:.12g}")


class FieldCells:
    """Picks the fields of one family out of each row of a sheet."""

    def __init__(self, sheet: Sheet, family: Family, mark: str | None) -> None:
        _require_columns(sheet, family)
        self._mark = mark
        self._positions = sheet.positions(family.names)
        self._word_fields = {field.name for field in family.fields if isinstance(field, Choice)}

    def __call__(self, row: Row) -> Fields:
        fields = {}
        for name, position in self._positions.items():
            if name in self._word_fields:
                fields[name] = row[position]
            else:
                fields[name] = plain_number(row[position], self._mark, name)
        return fields


class _TableReader(RowReader):
    """Reads a table that has the required columns of each of `families`."""

    def __init__(
        self,
        sheet: Sheet,
        families: list[Family],
        wanted_op: str | None,
        known: Mapping[str, Family],
    ) -> None:
        self._sheet = sheet
        self._known = known
        self._families = families
        self._wanted_op = wanted_op
        self._time_key, self._time_position = _time_column(sheet)
        self._mark = sheet.decimal_mark([self._time_position])
        self._fields = {family.name: FieldCells(sheet, family, self._mark) for family in families}
        self._text_positions = sheet.positions(_TEXT_COLUMNS)
        self._op_of_every_row = None if sheet.has("op") else self._inferred_op
        self._kernel_keys = {
            family.name: [
                key for key in KERNEL_COLUMNS if sheet.has(key) and key not in family.names
            ]
            for family in families
        }
        self._ignored = {op: self._ignored_columns(known[op]) for op in self._fields}

    def ignored_columns(self, op: str) -> Mapping[str, int]:
        return self._ignored[op]

    def _ignored_columns(self, family: Family) -> dict[str, int]:
        read = {*family.names, *_TEXT_COLUMNS, self._time_key}
        titles = zip(self._sheet.header, self._sheet.keys, strict=True)
        return {
            title.strip(): position
            for position, (title, key) in enumerate(titles)
            if key not in read and title.strip()
        }

    def label(self, row: Row) -> str:
        op = self._op_of_every_row or column_key(self._text(row, "op"))
        # Users also put names of their own, such as qkv_proj, in a column called op.
        return op if op in self._known else self._inferred_op

    def case(self, row: Row) -> Case:
        op = self.label(row)
        if self._wanted_op not in (None, op):
            raise Skipped(f"not {self._wanted_op}")
        if op not in self._fields:
            required = ", ".join(self._known[op].required)
            raise DataError(f"op is {op}, which needs the columns {required}")
        kernel = [f"{key}={self._text(row, key).lower()}" for key in self._kernel_keys[op]]
        is_held_out = self._text(row, "role").lower() in _HELD_OUT_ROLES
        return Case(
            op=op,
            fields=self._fields[op](row),
            method=self._text(row, "method") or METHOD,
            software=_parse_software(self._text(row, "software")),
            role="holdout" if is_held_out else "train",
            kernel=" ".join(kernel),
        )

    def latency_us(self, row: Row) -> float:
        cell = row[self._time_position]
        try:
            time = positive_time(cell, self._mark, self._time_key)
        except DataError:
            if str(cell).strip().lower() in _FAILED_TIMES and self._known[self.label(row)].tunable:
                raise Failed("no time, so the variant counts as failed there") from None
            raise
        return in_microseconds(time, self._time_key)

    @cached_property
    def _inferred_op(self) -> str:
        return _infer_op(self._sheet, self._families, self._wanted_op, self._known)

    def _text(self, row: Row, key: str) -> str:
        """Return a cell as text, which is empty if the cell is blank or the column is missing."""
        position = self._text_positions.get(key)
        if position is None or is_blank(row[position]):
            return ""
        return unescape_formula(str(row[position]).strip())


def _require_columns(sheet: Sheet, family: Family) -> None:
    if missing := [name for name in family.required if not sheet.has(name)]:
        raise DataError(
            f"{sheet.path} has no column {', '.join(missing)};"
            f" {family.name} needs {', '.join(family.required)},"
            f" and its columns are {', '.join(sheet.header):.200}"
        )


def _time_column(sheet: Sheet) -> tuple[str, int]:
    """Return the key and the position of the column of measured times."""
    if sheet.has("low_us", "high_us", "source") and not sheet.has("predicted_us"):
        raise DataError(
            f"{sheet.path} has the columns low_us, high_us and source: it holds predictions"
        )
    if positions := sheet.positions(MICROSECONDS_PER_UNIT):
        preferred = next(iter(positions))
        return preferred, positions[preferred]
    if sheet.has("latency"):
        raise DataError(
            f"{sheet.path}: the column latency is ambiguous; rename it latency_us or latency_ms"
        )
    if sheet.has("predicted_us"):
        raise DataError(
            f"{sheet.path} holds predictions (predicted_us), and no measured latency_us"
        )
    raise DataError(
        f"{sheet.path} has no column latency_us or latency_ms;"
        f" it has {', '.join(sheet.header):.200}"
    )


def _infer_op(
    sheet: Sheet, families: list[Family], wanted_op: str | None, known: Mapping[str, Family]
) -> str:
    """Work out which op a table holds.

    Its columns decide. Between ops that they fit equally well, a file named after an op decides,
    then the op that was asked for, and then an op that is a part of the file's name.
    """
    candidates = _best_fitting_ops(sheet, families)
    if len(candidates) == 1:
        return candidates[0]
    file_name = column_key(sheet.path.stem)
    if file_name in candidates:
        return file_name
    if wanted_op and wanted_op in candidates:
        return wanted_op
    in_file_name = [op for op in candidates if f"_{op}_" in f"_{file_name}_"]
    if len(in_file_name) == 1:
        return in_file_name[0]
    if wanted_op:
        _require_columns(sheet, known[wanted_op])
    raise DataError(
        f"{sheet.path} could hold {' or '.join(candidates)};"
        " say which with `op=`, or add a column op"
    )


def _best_fitting_ops(sheet: Sheet, families: list[Family]) -> list[str]:
    """Return the ops that have the most fields among the sheet's columns."""
    # An attention table that lacks kv_heads must not pass for the indexer's just for its head_dim.
    telling_keys = set(sheet.keys) - {"head_dim"}
    matches = {family.name: len(telling_keys.intersection(family.names)) for family in families}
    most = max(matches.values())
    return [op for op, count in matches.items() if count == most]


def _software_text(software: Mapping[str, str]) -> str:
    return json.dumps(dict(software), sort_keys=True) if software else ""


@lru_cache(maxsize=256)
def _parse_software(text: str) -> Mapping[str, str]:
    """Read a JSON object of versions, as we write it, or else keep the user's own words."""
    try:
        versions = json.loads(text)
    except (ValueError, RecursionError):
        versions = None
    if isinstance(versions, dict):
        return {name: str(version) for name, version in versions.items()}
    return {"software": text} if text else {}
