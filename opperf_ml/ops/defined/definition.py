"""A user's definition of an op: reading its file, checking it, and the JSON that we keep of it."""

import ast
import json
import keyword
import math
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from opperf_ml.core.errors import DataError, ShapeError, nearest_name
from opperf_ml.core.fields import DTYPE, LARGEST_SIZE
from opperf_ml.ops import FAMILIES
from opperf_ml.ops.defined import arithmetic
from opperf_ml.ops.defined.listed import Value, value_key
from opperf_ml.ops.defined.program import LARGEST

MOST_FIELDS = 13  # Variants included. Compiled code has room for the largest built-in family.
MOST_VALUES = 64  # Of one list.
MOST_VARIANTS = 4096
MOST_CONSTRAINTS = 16
MOST_FILE_BYTES = 65_536

NAME = re.compile(r"(?=.{1,48}$)[a-z][a-z0-9]*(_[a-z0-9]+)*", re.ASCII)
_WORD = re.compile(r"[A-Za-z0-9][\w.+-]{0,39}", re.ASCII)
_KEYS = ("name", "flops", "bytes", "tiles", "constraints", "fields", "variants")
_REQUIRED_KEYS = ("name", "flops", "bytes", "fields")
# With a dtype, formulas may use the width in bytes of one element of each of these.
WIDTHS = ("weight_bytes", "activation_bytes", "result_bytes")
# Columns of our tables, keywords that stand beside a shape's fields, and names that we derive.
_RESERVED = {
    *("op", "method", "software", "role", "source", "device", "quantile", "regret_pct"),
    *("latency", "latency_us", "latency_ms", "latency_s", "latency_ns", "error_pct"),
    *("predicted_us", "low_us", "high_us", "quantile_us", "expected_us", "memory_mib"),
    *("bytes_over_l2", "intensity", "waves", "core_use", "tail_fill", "roofline", "fixed_share"),
    "tile_flops",
    *WIDTHS,
    *arithmetic.FUNCTIONS,
    *keyword.kwlist,
}


class Sizes(NamedTuple):
    """The values at which a size is measured: any in a range, or only those of a list."""

    values: tuple[int, ...]  # The two ends of a range.
    is_range: bool


@dataclass(frozen=True)
class Definition:
    """A definition whose form has been checked. `family.family_of` checks its formulas.

    Attributes:
        name: The op's name.
        sizes: The fields that are whole numbers.
        choices: The other fields of the problem, such as a layout, with their values.
        dtypes: The element types that the kernel takes, the default first. It may have none.
        variants: The fields among whose values a caller is free to choose.
        flops: The formula of the least arithmetic.
        bytes: The formula of the least traffic to memory.
        tiles: The formula of the count of tasks that the cores share, or "".
        constraints: The conditions that a shape and a variant must meet for the kernel to run.
    """

    name: str
    sizes: dict[str, Sizes]
    choices: dict[str, tuple[Value, ...]]
    dtypes: tuple[str, ...]
    variants: dict[str, tuple[Value, ...]]
    flops: str
    bytes: str
    tiles: str
    constraints: tuple[str, ...]

    @classmethod
    def from_mapping(cls, given: Mapping[str, Any]) -> "Definition":
        """Check the contents of a definition's file. A fault raises `DataError`."""
        _check_keys(given)
        fields = _table(given, "fields")
        variants = _table(given, "variants")
        _check_field_names(fields, variants)
        dtypes = _dtypes(fields.pop("dtype")) if "dtype" in fields else ()
        sizes = {name: _sizes(name, value) for name, value in fields.items() if _is_size(value)}
        if not sizes:
            raise DataError("[fields] needs at least one size, as in m = [1, 8192]")
        return cls(
            name=_op_name(given["name"]),
            sizes=sizes,
            choices={name: _values(name, fields[name]) for name in fields if name not in sizes},
            dtypes=dtypes,
            variants=_variants(variants),
            flops=_formula("flops", given["flops"]),
            bytes=_formula("bytes", given["bytes"]),
            tiles=_formula("tiles", given["tiles"]) if "tiles" in given else "",
            constraints=_constraints(given.get("constraints", [])),
        )

    def as_mapping(self) -> dict[str, Any]:
        """Return contents that give this definition again, whatever its file's spacing was."""
        fields: dict[str, Any] = {
            name: sizes.values if sizes.is_range else {"values": sizes.values}
            for name, sizes in self.sizes.items()
        }
        fields |= self.choices
        if self.dtypes:
            fields["dtype"] = self.dtypes
        contents = {key: getattr(self, key) for key in _KEYS if key != "fields"}
        return {key: value for key, value in contents.items() if value} | {"fields": fields}

    def as_json(self) -> str:
        """Return the text that stands for the definition. Stored rows are filed by its digest."""
        return json.dumps(self.as_mapping())


def read_toml(path: Path) -> dict[str, Any]:
    """Return the contents of a definition's file."""
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    try:
        with path.open("rb") as file:
            contents = file.read(MOST_FILE_BYTES + 1)
    except OSError as error:
        raise DataError(f"cannot read it ({error.strerror})") from error
    if len(contents) > MOST_FILE_BYTES:
        raise DataError(f"it is larger than the limit of {MOST_FILE_BYTES:,} bytes")
    try:
        return tomllib.loads(contents.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise DataError("it is not UTF-8 text; save it as that") from None
    except (ValueError, RecursionError) as error:
        raise DataError(f"it is not valid TOML: {error!s:.200}") from None


@contextmanager
def faults_of(subject: object) -> Iterator[None]:
    """Say what a `DataError` of the block is about."""
    try:
        yield
    except DataError as error:
        raise DataError(f"{subject}: {error}") from None


def _check_keys(given: Mapping[str, Any]) -> None:
    for key in given:
        if key not in _KEYS:
            raise DataError(
                f"there is no key {key!r:.60} (nearest: {nearest_name(str(key), _KEYS)});"
                f" the keys are {', '.join(_KEYS)}"
            )
    for table in ("fields", "variants"):
        for key in _table(given, table):
            if key in _KEYS:
                raise DataError(f"{key} stands under [{table}]; move it above the first table")
    for key in _REQUIRED_KEYS:
        if key not in given:
            raise DataError(f"{key} is missing; a definition needs {', '.join(_REQUIRED_KEYS)}")


def _table(given: Mapping[str, Any], key: str) -> dict[str, Any]:
    table = given.get(key, {})
    if not isinstance(table, Mapping):
        raise DataError(f"{key} is {table!r:.60}; it must be a table, under [{key}]")
    return dict(table)


def _checked_name(what: str, name: object) -> str:
    if not (isinstance(name, str) and NAME.fullmatch(name)):
        raise DataError(
            f"{what} {name!r:.60} must be up to 48 lower-case letters and digits, starting with a"
            " letter, with single underscores between words"
        )
    return name


def _op_name(given: object) -> str:
    name = _checked_name("the name", given)
    if name in FAMILIES or name == "all":
        raise DataError(f"the name {name} is built in; choose another, such as my_{name}")
    return name


def _check_field_names(fields: Mapping[str, Any], variants: Mapping[str, Any]) -> None:
    names = [*fields, *variants]
    if len(names) > MOST_FIELDS:
        raise DataError(f"it has {len(names)} fields and variants, and the limit is {MOST_FIELDS}")
    if "dtype" in variants:
        raise DataError("dtype belongs under [fields]")
    by_letters: dict[str, str] = {}
    for name in names:
        if _checked_name("the field", name) in _RESERVED:
            raise DataError(f"the name {name} has another use here; call the field something else")
        letters = name.replace("_", "")  # A table's titles are matched without their word breaks.
        if letters in by_letters:
            raise DataError(f"the fields {by_letters[letters]} and {name} need distinct names")
        by_letters[letters] = name


def _is_list(value: object) -> bool:
    return isinstance(value, list | tuple)


def _is_size(value: Any) -> bool:
    """Anything but a list of words or of truth values is meant as a size."""
    return not (_is_list(value) and value and all(isinstance(item, str | bool) for item in value))


def _sizes(name: str, given: Any) -> Sizes:
    is_range = not (isinstance(given, Mapping) and list(given) == ["values"])
    values = given if is_range else given["values"]
    is_valid = (
        _is_list(values)
        and 1 <= len(values) <= MOST_VALUES
        and all(type(value) is int and 0 <= value <= LARGEST_SIZE for value in values)
    )
    if not is_valid or (is_range and not (len(values) == 2 and values[0] <= values[1])):
        raise DataError(
            f"{name} is {given!r:.60}; a size is [least, greatest], or {{ values = [...] }} with up"
            f" to {MOST_VALUES}, in whole numbers from 0 to {LARGEST_SIZE:,}"
        )
    return Sizes(tuple(values if is_range else sorted(set(values))), is_range)


def _kind(value: object) -> str | None:
    if isinstance(value, bool):
        return "truth value"
    if isinstance(value, int | float):
        return "number" if abs(value) <= LARGEST else None
    return "word" if isinstance(value, str) and _WORD.fullmatch(value) else None


def _values(name: str, given: Any) -> tuple[Value, ...]:
    """Check a list of values, and sort it, so that its order in the file changes nothing."""
    kinds = set(map(_kind, given)) if _is_list(given) else set()
    if len(kinds) != 1 or None in kinds or len(given) > MOST_VALUES:
        raise DataError(
            f"{name} is {given!r:.60}; it must list 1 to {MOST_VALUES} values: all numbers, all"
            " true or false, or all short words of letters, digits and . _ + -"
        )
    if len(set(map(value_key, given))) < len(given):
        raise DataError(f"{name} lists a value twice")
    return tuple(sorted(given))


def _variants(given: Mapping[str, Any]) -> dict[str, tuple[Value, ...]]:
    variants = {name: _values(name, values) for name, values in given.items()}
    count = math.prod(map(len, variants.values()))
    if count > MOST_VARIANTS:
        raise DataError(f"it has {count:,} variants, and the limit is {MOST_VARIANTS:,}")
    return variants


def _dtypes(given: Any) -> tuple[str, ...]:
    names = given if _is_list(given) and given else [given]
    try:
        return tuple(dict.fromkeys(map(DTYPE.canonical, names)))
    except ShapeError as error:
        raise DataError(str(error)) from None


def _formula(subject: str, given: object) -> str:
    """Check a formula's size and syntax, and return it with standard spacing."""
    if not isinstance(given, str) and _kind(given) != "number":
        raise DataError(f'{subject} is {given!r:.60}; it must be a formula, such as "2 * m * n"')
    with faults_of(subject):
        text = ast.unparse(arithmetic.parse(str(given)))
        arithmetic.parse(text)  # The text that is kept must be within the limits too.
    return text


def _constraints(given: Any) -> tuple[str, ...]:
    texts = [given] if isinstance(given, str) else given
    if not _is_list(texts) or len(texts) > MOST_CONSTRAINTS:
        raise DataError(
            f"constraints must be a list of up to {MOST_CONSTRAINTS} conditions, above the first"
            ' table, as in constraints = ["block_n <= n"]'
        )
    constraints = tuple(_formula("a constraint", text) for text in texts)
    for text in constraints:
        if not arithmetic.is_condition(arithmetic.parse(text)):
            raise DataError(f'the constraint "{text:.60}" must be a comparison, such as m <= 64')
    return constraints
