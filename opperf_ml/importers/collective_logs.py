"""The logs that `hccl_test` and `nccl-tests` print.

A size is that of the full buffer. Of nccl-tests' two times, we take the out-of-place one.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from opperf_ml.core.errors import DataError
from opperf_ml.core.rounding import ceil_div
from opperf_ml.data.tables.numerals import positive_time
from opperf_ml.data.tables.sheet import NumberedRows, Row, Sheet
from opperf_ml.importers.row_reader import Case, RowReader, Skipped
from opperf_ml.ops.collective import GRID_KINDS

_HCCL = "hccl_test"
_NCCL = "nccl-tests"
_HEADERS = {
    _HCCL: re.compile(r"data_size\W*bytes\W+ave?g_time", re.IGNORECASE),
    _NCCL: re.compile(r"\bsize\W+count\W+type\b.*\balgbw\b", re.IGNORECASE),
}
# A line with fewer cells is not taken for a result, not even for one that was cut short.
_FEWEST_CELLS = {_HCCL: 2, _NCCL: 7}

_MPI_TAG = re.compile(r"^\[[\d,]+\]<std\w+>:")
_RANK_LINE = re.compile(r"\bRank\s+(?P<rank>\d+)\b.*\bon\s+(?P<host>\S+)\s+device", re.IGNORECASE)
_TEST_LINE = re.compile(r"Collective test starting:\s*(?P<test>\w+)", re.IGNORECASE)
# Older releases of nccl-tests print the largest error in that column, with a negative exponent.
_SOME_WRONG_ELEMENTS = re.compile(r"[1-9][\d.]*(e\+\d+)?", re.IGNORECASE)

_WRONG_RESULT = "the tool found the result wrong"
_CUT_SHORT = "the line is cut short"
_WHOLE_MACHINES = "the ranks fill whole machines; `nodes=` says otherwise"


@dataclass(frozen=True)
class Group:
    """What the user says of the collective in a log, and of the devices that took part.

    Attributes:
        kind: The collective, such as all_reduce.
        ranks: The number of devices.
        nodes: The number of machines.
        node_devices: How many devices a machine has, from the chip's profile.
    """

    kind: str | None = None
    ranks: int | None = None
    nodes: int | None = None
    node_devices: int = 8


class _Result(NamedTuple):
    """One line of results, with what the lines above it said. It is a row of the log's sheet."""

    tool: str
    kind: str
    size: str
    ranks: int
    nodes: int  # 0 if it is not known.
    time_us: str
    fault: str  # Why the time cannot be used, if it cannot.


def is_log(start: str) -> bool:
    """Tell from the start of a file whether it is the log of either tool."""
    return any(header.search(start) for header in _HEADERS.values())


def log_sheet(path: Path, lines: Iterable[str], group: Group) -> Sheet:
    """Return the results of a log as a sheet, for `LogReader` to read."""
    titles = list(_Result._fields)
    return Sheet(path, titles, _Parser(path, group).results(lines), titles, delimiter=" ")


class LogReader(RowReader):
    """Reads the rows of a `log_sheet`."""

    def __init__(self, group: Group) -> None:
        self._node_devices = group.node_devices

    def label(self, row: Row) -> str:
        return _Result(*row).kind

    def case(self, row: Row) -> Case:
        result = _Result(*row)
        if result.fault:
            raise Skipped(result.fault)
        if int(result.size) == 0:
            raise Skipped("an empty message")
        if result.kind not in GRID_KINDS:
            raise Skipped("no op of ours matches")
        nodes = result.nodes or ceil_div(result.ranks, self._node_devices)
        fields = {"kind": result.kind, "bytes": result.size, "ranks": result.ranks, "nodes": nodes}
        assumed = _WHOLE_MACHINES if nodes > 1 and not result.nodes else ""
        return Case("collective", fields, method=result.tool, assumed=assumed)

    def latency_us(self, row: Row) -> float:
        return positive_time(_Result(*row).time_us, mark=".", name="time")


class _Parser:
    """Follows a log, which may hold several runs and any other output between their lines."""

    def __init__(self, path: Path, group: Group) -> None:
        self._path = path
        self._group = group
        # What the log has said so far of the current run.
        self._tool = ""
        self._test = ""
        self._has_root_column = False
        self._host_by_rank: dict[int, str] = {}

    def results(self, lines: Iterable[str]) -> NumberedRows:
        for number, line in enumerate(lines, 1):
            if tool := _tool_of_header(line):
                self._tool = tool
                self._has_root_column = "root" in line.lower()
            elif rank_line := _RANK_LINE.search(line):
                self._add_rank(int(rank_line["rank"]), rank_line["host"])
            elif test_line := _TEST_LINE.search(line):
                self._test = test_line["test"]
            elif result := self._result(_cells(line)):
                yield number, result

    def _add_rank(self, rank: int, host: str) -> None:
        if rank == 0:  # A new run has begun.
            self._host_by_rank.clear()
        self._host_by_rank[rank] = host

    def _result(self, cells: list[str]) -> _Result | None:
        """Read a line of results, which starts with two numbers. Any other line gives None."""
        if not self._tool or len(cells) < _FEWEST_CELLS[self._tool]:
            return None
        size, next_cell = cells[:2]
        if not (size.isdecimal() and next_cell[0].isdecimal()):
            return None
        if self._tool == _HCCL:
            time_us, fault = _hccl_time(cells)
        else:
            time_us, fault = _nccl_time(cells, self._has_root_column)
        return _Result(
            tool=self._tool,
            kind=self._kind_from_test() if self._test else self._kind_from_file_name(),
            size=size,
            ranks=self._ranks(),
            nodes=self._group.nodes or len(set(self._host_by_rank.values())),
            time_us=time_us,
            fault=fault,
        )

    def _kind_from_test(self) -> str:
        kinds = _kinds_named_in(self._test)
        kind = kinds[0] if kinds else self._test
        if self._group.kind not in (None, kind):
            raise DataError(
                f"`kind=` is {self._group.kind}, but {self._path} is a run of {self._test}"
            )
        return kind

    def _kind_from_file_name(self) -> str:
        """Return the user's `kind=`, which the name must not contradict, or else the name's."""
        kinds = _kinds_named_in(self._path.name)
        if stated := self._group.kind:
            if kinds and stated not in kinds:
                raise DataError(
                    f"`kind=` is {stated}, but the name of {self._path} says {kinds[0]}"
                )
            return stated
        if len(kinds) != 1:
            raise DataError(
                f"{self._path} does not say which collective it timed;"
                " give `kind=`, such as all_reduce"
            )
        return kinds[0]

    def _ranks(self) -> int:
        listed = len(self._host_by_rank)
        stated = self._group.ranks
        if listed and stated not in (None, listed):
            raise DataError(f"`ranks=` is {stated}, but {self._path} lists {listed}")
        ranks = listed or stated
        if not ranks:
            raise DataError(f"{self._path} does not say how many devices took part; give `ranks=`")
        return ranks


def _tool_of_header(line: str) -> str | None:
    for tool, header in _HEADERS.items():
        if header.search(line):
            return tool
    return None


def _cells(line: str) -> list[str]:
    """Split a line as it was printed, or as a spreadsheet saved it."""
    line = _MPI_TAG.sub("", line.strip()).replace('"', "")
    # Where something else parts the cells, a comma is a decimal mark.
    has_other_delimiter = re.search(r"[;|\t]", line)
    line = line.replace(",", "." if has_other_delimiter else " ")
    return re.sub(r"[;|]", " ", line).split()


def _hccl_time(cells: list[str]) -> tuple[str, str]:
    """Return the time and its fault, from the size, the time, the bandwidth and the check."""
    _size, time_us, *after_time = cells
    if not after_time:  # A time is known to be whole only if the bandwidth follows it.
        return time_us, _CUT_SHORT
    has_failed = after_time[-1].lower().startswith("fail")
    return time_us, _WRONG_RESULT if has_failed else ""


def _nccl_time(cells: list[str], has_root_column: bool) -> tuple[str, str]:
    """Return the out-of-place time and its fault."""
    _size, _count, _type, *after_type = cells
    # Some tests print the name of the reduction next, and some the root's rank.
    figures = [cell for cell in after_type if not cell.isalpha()]
    if has_root_column:
        figures = figures[1:]
    if len(figures) < 4:
        return "", _CUT_SHORT
    time_us, _algorithm_bandwidth, _bus_bandwidth, wrong_elements = figures[:4]
    return time_us, _WRONG_RESULT if _SOME_WRONG_ELEMENTS.fullmatch(wrong_elements) else ""


def _kinds_named_in(text: str) -> list[str]:
    """Return the collectives that a text names, however it joins their words."""
    letters = re.sub(r"[\W_]", "", text.lower())
    return [kind for kind in GRID_KINDS if kind.replace("_", "") in letters]
