"""What `hccl_test` and `nccl-tests` print. A size is the full buffer, and nccl-tests' time is the out-of-place one."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from opperf_ml.core.errors import DataError
from opperf_ml.data.tables.numerals import positive_time
from opperf_ml.data.tables.sheet import Row, Sheet
from opperf_ml.importers.tally import Case, Layout, Skipped
from opperf_ml.ops.collective import GRID_KINDS

_HCCL, _NCCL = "hccl_test", "nccl-tests"
_HEADERS = {
    _HCCL: re.compile(r"data_size\W*bytes\W+ave?g_time", re.IGNORECASE),
    _NCCL: re.compile(r"\bsize\W+count\W+type\b.*\balgbw\b", re.IGNORECASE),
}
_MPI_TAG = re.compile(r"^\[[\d,]+\]<std\w+>:")
_RANK = re.compile(r"\bRank\s+(\d+)\b.*\bon\s+(\S+)\s+device", re.IGNORECASE)
_TEST = re.compile(r"Collective test starting:\s*(\w+)", re.IGNORECASE)
_WRONG, _CUT_SHORT = "the tool found the result wrong", "the line is cut short"
_TITLES = ["tool", "kind", "bytes", "ranks", "nodes", "time", "wrong"]


@dataclass(frozen=True)
class Group:
    """What the user says of a log. `node_devices` is the chip's."""

    kind: str | None = None
    ranks: int | None = None
    nodes: int | None = None
    node_devices: int = 8


def is_log(start: str) -> bool:
    return any(header.search(start) for header in _HEADERS.values())


def log_sheet(path: Path, lines: Iterable[str], given: Group) -> tuple[Sheet, Layout]:
    def case(row: Row) -> Case:
        tool, kind, size, ranks, nodes, _, wrong = row
        if wrong or not int(size):
            raise Skipped(wrong or "an empty message")
        if kind not in GRID_KINDS:
            raise Skipped("no op of ours matches")
        filled = -(-ranks // given.node_devices)
        assumed = (
            "the ranks fill whole machines; `nodes=` says otherwise"
            if not nodes and filled > 1
            else ""
        )
        return Case(
            "collective",
            {"kind": kind, "bytes": size, "ranks": ranks, "nodes": nodes or filled},
            tool,
            assumed=assumed,
        )

    layout = Layout(lambda row: row[1], case, lambda row: positive_time(row[5], ".", "time"))
    return Sheet(path, _TITLES, _rows(path, lines, given), _TITLES, delimiter=" "), layout


def _rows(path: Path, lines: Iterable[str], given: Group) -> Iterator[tuple[int, Row]]:
    """A file may hold several runs, and any other output between their lines."""
    tool, test, has_root, hosts = "", "", False, dict[int, str]()
    for number, line in enumerate(lines, 1):
        cells = _cells(line)
        if found := next((name for name, header in _HEADERS.items() if header.search(line)), None):
            tool, has_root = found, "root" in line.lower()
        elif rank := _RANK.search(line):
            hosts = {**(hosts if int(rank[1]) else {}), int(rank[1]): rank[2]}
        elif named := _TEST.search(line):
            test = named[1]
        elif (
            tool
            and len(cells) >= (2 if tool == _HCCL else 7)
            and cells[0].isdecimal()
            and cells[1][0].isdecimal()
        ):
            result = _hccl_result(cells) if tool == _HCCL else _nccl_result(cells, has_root)
            yield (
                number,
                [tool, _kind(path, test, given), cells[0], *_size(path, hosts, given), *result],
            )


def _hccl_result(cells: list[str]) -> tuple[str, str]:
    """The time, and what is wrong with it. A time is whole only if the bandwidth follows it."""
    return cells[1], _CUT_SHORT if len(cells) < 3 else _WRONG if cells[-1].lower().startswith(
        "fail"
    ) else ""


def _nccl_result(cells: list[str], has_root: bool) -> tuple[str, str]:
    figures = [cell for cell in cells[3:] if not cell.isalpha()][has_root:]
    if len(figures) < 4:
        return "", _CUT_SHORT
    # Older releases print the largest error there, with a negative exponent.
    return figures[0], _WRONG if re.fullmatch(r"[1-9][\d.]*(e\+\d+)?", figures[3].lower()) else ""


def _cells(line: str) -> list[str]:
    """A spreadsheet that parts cells with semicolons writes decimal commas."""
    line = _MPI_TAG.sub("", line.strip()).replace('"', "")
    line = line.replace(",", ".") if re.search(r"[;|\t]", line) else line.replace(",", " ")
    return re.sub(r"[;|]", " ", line).split()


def _kind(path: Path, test: str, given: Group) -> str:
    def named_in(text: str) -> list[str]:
        return [
            kind
            for kind in GRID_KINDS
            if kind.replace("_", "") in re.sub(r"[\W_]", "", text.lower())
        ]

    if test:
        own = (named_in(test) or [test])[0]
        if given.kind not in (None, own):
            raise DataError(f"`kind=` is {given.kind}, but {path} is a run of {test}")
        return own
    named = named_in(path.name)
    if given.kind and named and given.kind not in named:
        raise DataError(f"`kind=` is {given.kind}, but the name of {path} says {named[0]}")
    if not given.kind and len(named) != 1:
        raise DataError(
            f"{path} does not say which collective it timed; give `kind=`, such as all_reduce"
        )
    return given.kind or named[0]


def _size(path: Path, hosts: dict[int, str], given: Group) -> tuple[int, int | None]:
    if hosts and given.ranks not in (None, len(hosts)):
        raise DataError(f"`ranks=` is {given.ranks}, but {path} lists {len(hosts)}")
    if not (ranks := len(hosts) or given.ranks):
        raise DataError(f"{path} does not say how many devices took part; give `ranks=`")
    return ranks, given.nodes or len(set(hosts.values()))
