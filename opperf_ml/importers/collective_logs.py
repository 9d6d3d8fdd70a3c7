"""The logs that `hccl_test` and `nccl-tests` print.

A size is that of the full buffer. Of nccl-tests' two times, we take the out-of-place one.
A file may hold several *runs*. Each is a table of results, with whatever is printed above it.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from opperf_ml.core.errors import DataError
from opperf_ml.core.rounding import ceil_div
from opperf_ml.data.tables.numerals import positive_time
from opperf_ml.data.tables.sheet import NumberedRows, Row, Sheet
from opperf_ml.importers.launch_lines import LaunchLine, read_launch_line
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
_SAME_RANKS = "several runs in one file all had the devices that `ranks=` gives"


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
    assumed: str  # What had to be assumed of its ranks, if anything.


@dataclass
class _Run:
    """What a log says of one run. Nothing carries over to the next."""

    launch: LaunchLine = field(default_factory=LaunchLine)
    test: str = ""
    host_by_rank: dict[int, str] = field(default_factory=dict)
    tool: str = ""  # It is known once the table's header is read.
    has_root_column: bool = False
    header_line: int = 0

    @property
    def ranks(self) -> int:
        return len(self.host_by_rank) or self.launch.ranks

    @property
    def nodes(self) -> int:
        return len(set(self.host_by_rank.values())) or self.launch.nodes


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
        return Case("collective", fields, method=result.tool, assumed=result.assumed or assumed)

    def latency_us(self, row: Row) -> float:
        return positive_time(_Result(*row).time_us, mark=".", name="time")


class _Parser:
    """Follows a log, which may hold several runs and any other output between their lines."""

    def __init__(self, path: Path, group: Group) -> None:
        self._path = path
        self._group = group
        self._run = _Run()
        self._runs_without_ranks = 0
        self._node_counts: set[int] = set()
        self._dtype_by_shape: dict[tuple[str, str, int, int], str] = {}

    def results(self, lines: Iterable[str]) -> NumberedRows:
        for number, line in _whole_lines(lines):
            if tool := _tool_of_header(line):
                self._begin_table(tool, line, number)
            elif rank_line := _RANK_LINE.search(line):
                self._add_rank(int(rank_line["rank"]), rank_line["host"])
            elif test_line := _TEST_LINE.search(line):
                self._coming_run(is_new=bool(self._run.test)).test = test_line["test"]
            elif launch := read_launch_line(line):
                self._run = _Run(launch)
            elif result := self._result(_cells(line)):
                yield number, result

    def _coming_run(self, is_new: bool = False) -> _Run:
        """Return the run that a line above a table describes. After a table, that is a new one."""
        if is_new or self._run.tool:
            self._run = _Run()
        return self._run

    def _add_rank(self, rank: int, host: str) -> None:
        is_new = rank in self._run.host_by_rank  # The last run stopped before its table.
        self._coming_run(is_new).host_by_rank[rank] = host

    def _begin_table(self, tool: str, header: str, number: int) -> None:
        run = self._coming_run()
        run.tool = tool
        run.has_root_column = "root" in header.lower()
        run.header_line = number
        if not run.ranks:
            self._runs_without_ranks += 1
        if run.nodes:
            self._node_counts.add(run.nodes)

    def _result(self, cells: list[str]) -> _Result | None:
        """Read a line of results, which starts with two numbers. Any other line gives None."""
        run = self._run
        if not run.tool or len(cells) < _FEWEST_CELLS[run.tool]:
            return None
        size, next_cell = cells[:2]
        if not (size.isdecimal() and next_cell[0].isdecimal()):
            return None
        if run.tool == _HCCL:
            time_us, fault = _hccl_time(cells)
            dtype = run.launch.dtype
        else:
            time_us, fault = _nccl_time(cells, run.has_root_column)
            dtype = cells[2].lower()
        test = run.test or run.launch.test
        result = _Result(
            tool=run.tool,
            kind=self._kind_from_test(test) if test else self._kind_from_file_name(),
            size=size,
            ranks=self._ranks(),
            nodes=self._nodes(),
            time_us=time_us,
            fault=fault,
            assumed=_SAME_RANKS if self._runs_without_ranks > 1 else "",
        )
        if not fault and int(size):
            self._check_one_dtype(result, dtype)
        return result

    def _check_one_dtype(self, result: _Result, dtype: str) -> None:
        """A collective's shape has no data type, so two types would be taken for repeats."""
        shape = (result.kind, result.size, result.ranks, result.nodes)
        first_dtype = self._dtype_by_shape.setdefault(shape, dtype)
        if dtype != first_dtype:
            named = " and ".join(name or "the default type" for name in (first_dtype, dtype))
            raise DataError(
                f"{self._path} times the same {result.kind} in {named:.60}, which one model cannot"
                " tell apart; keep only the runs in the type that you serve in"
            )

    def _kind_from_test(self, test: str) -> str:
        kinds = _kinds_named_in(test)
        kind = kinds[0] if kinds else test
        if self._group.kind not in (None, kind):
            raise DataError(f"`kind=` is {self._group.kind}, but {self._path} has a run of {test}")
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
        listed = self._run.ranks
        stated = self._group.ranks
        where = f"the run at line {self._run.header_line} of {self._path}"
        if listed and stated not in (None, listed):
            raise DataError(f"`ranks=` is {stated}, but {where} lists {listed}")
        ranks = listed or stated
        if not ranks:
            raise DataError(f"{where} does not say how many devices took part; give `ranks=`")
        return ranks

    def _nodes(self) -> int:
        """The user may know better than one run's host names, but cannot make two runs alike."""
        stated = self._group.nodes
        if stated and len(self._node_counts) > 1:
            counts = " and ".join(map(str, sorted(self._node_counts)))
            raise DataError(f"`nodes=` is {stated}, but {self._path} has runs on {counts} machines")
        return stated or self._run.nodes


def _whole_lines(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Number the lines, and join those that a backslash continues, as in a long command."""
    begun = ""
    for number, line in enumerate(lines, 1):
        text = begun + line.rstrip()
        if text.endswith("\\"):
            begun = text.removesuffix("\\") + " "
        else:
            begun = ""
            yield number, text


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
