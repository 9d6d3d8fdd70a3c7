"""The Ascend profiler's SQLite database, read as a `kernel_details.csv` with collectives added."""

import json
import sqlite3
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

from opperf_ml.core.errors import DataError
from opperf_ml.core.fields import column_keys
from opperf_ml.data.tables.sheet import Row, Sheet
from opperf_ml.importers.cann import tensors

SIGNATURE = b"SQLite format 3\0"

_REQUIRED_TABLES = {"COMPUTE_TASK_INFO", "TASK", "STRING_IDS"}
_TENSOR_COLUMNS = (  # In the order of `tensors.TITLES`.
    "inputShapes",
    "inputDataTypes",
    "inputFormats",
    "outputShapes",
    "outputDataTypes",
    "outputFormats",
)
_KERNELS = """
    SELECT info.*, endNs - startNs AS ns
    FROM TASK JOIN COMPUTE_TASK_INFO AS info USING (globalTaskId)
    WHERE ns IS NOT NULL"""
_COLLECTIVES = "SELECT * FROM COMMUNICATION_OP WHERE endNs - startNs IS NOT NULL"
_BYTES_BY_BITS = {"8": 1, "16": 2, "32": 4, "64": 8, "128": 16}
_NO_RANK = 2**32 - 1
_NO_STRING = -1
_NS_PER_US = 1000

_HEADER = [
    "Type",
    *tensors.TITLES,
    "Duration(us)",
    "Block Dim",
    "HF32 Eligible",
    "Message Bytes",
    "Ranks",
]
_NO_TENSORS = (None,) * len(tensors.TITLES)


def _row(
    kernel: str | None,
    duration_ns: int,
    tensor_cells: Sequence[str | None] = _NO_TENSORS,
    cores: int | None = None,
    hf32: str | None = None,
    message_bytes: int | None = None,
    ranks: int | None = None,
) -> Row:
    """Put cells in the order of `_HEADER`."""
    return [kernel, *tensor_cells, duration_ns / _NS_PER_US, cores, hf32, message_bytes, ranks]


@contextmanager
def open_sheet(path: Path, ranks: int | None = None) -> Iterator[Sheet]:
    """Open a profile as a sheet. `ranks` is the size of any group that the profile leaves open."""
    try:
        with closing(_connect(path)) as database:
            profile = _Profile(path, database)
            rows = chain(profile.kernels(), profile.collectives(ranks))
            yield Sheet(path, _HEADER, enumerate(rows, 1), column_keys(_HEADER, known=()))
    except (sqlite3.Error, IndexError, TypeError) as error:
        raise DataError(f"cannot read the profile {path}: {error}") from error


def _connect(path: Path) -> sqlite3.Connection:
    """Open a database so that nothing is written, not even a journal beside the file."""
    has_journal = path.with_name(f"{path.name}-wal").exists()
    mode = "mode=ro" if has_journal else "immutable=1"
    database = sqlite3.connect(f"{path.resolve().as_uri()}?{mode}", uri=True)
    database.row_factory = sqlite3.Row
    return database


class _Profile:
    """An open profile. Its tables hold each string as an id, and differ between CANN's versions."""

    def __init__(self, path: Path, database: sqlite3.Connection) -> None:
        self._database = database
        tables = database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
        self._tables = {table["name"] for table in tables}
        if missing := _REQUIRED_TABLES - self._tables:
            raise DataError(
                f"{path} is a database, but not an Ascend profile: it has no {min(missing)} table"
            )
        self._strings = self._mapping("SELECT id, value FROM STRING_IDS")

    def kernels(self) -> Iterator[Row]:
        string = self._strings.get
        for task in map(dict, self._database.execute(_KERNELS)):
            yield _row(
                kernel=string(task.get("opType", _NO_STRING)),
                duration_ns=task["ns"],
                tensor_cells=[string(task.get(name, _NO_STRING)) for name in _TENSOR_COLUMNS],
                cores=task.get("blockNum", task.get("blockDim")),
                hf32=string(task.get("hf32Eligible", _NO_STRING)),
            )

    def collectives(self, default_ranks: int | None) -> Iterator[Row]:
        if not {"COMMUNICATION_OP", "ENUM_HCCL_DATA_TYPE"} <= self._tables:
            return
        type_names = self._mapping("SELECT id, name FROM ENUM_HCCL_DATA_TYPE")
        listed_sizes = self._listed_group_sizes()
        mesh_sizes = self._mesh_sizes()
        for call in map(dict, self._database.execute(_COLLECTIVES)):
            group = call["groupName"]
            ranks = call.get("rankSize") or listed_sizes.get(self._strings.get(group, ""))
            if not ranks and self._strings.get(call["algType"], "").upper().startswith("MESH"):
                ranks = mesh_sizes.get(group)
            element_bytes = _element_bytes(type_names.get(call["dataType"], ""))
            yield _row(
                kernel=self._strings.get(call["opType"]),
                duration_ns=call["endNs"] - call["startNs"],
                message_bytes=element_bytes * call["count"] if element_bytes else None,
                ranks=ranks or default_ranks,
            )

    def _mapping(self, query: str) -> dict[Any, str]:
        return dict(self._database.execute(query).fetchall())

    def _listed_group_sizes(self) -> dict[str, int]:
        """Return the size of each group by its name, if a training framework listed its ranks."""
        if "META_DATA" not in self._tables:
            return {}
        query = "SELECT value FROM META_DATA WHERE name = 'parallel_group_info'"
        listing = self._database.execute(query).fetchone()
        if listing is None:
            return {}
        try:
            groups = json.loads(listing["value"])
            return {name: len(group["global_ranks"]) for name, group in groups.items()}
        except (ValueError, KeyError, AttributeError):
            return {}

    def _mesh_sizes(self) -> dict[int, int]:
        """Return the size that each group has if it is a mesh, by the id of its name.

        In a mesh a rank talks to every other. So if it deals with ranks 0 to n - 1, there are n.
        """
        if "COMMUNICATION_TASK_INFO" not in self._tables:
            return {}
        peers: dict[int, set[int]] = defaultdict(set)
        query = "SELECT DISTINCT groupName, srcRank, dstRank FROM COMMUNICATION_TASK_INFO"
        for group, *ends in self._database.execute(query):
            peers[group] |= {rank for rank in ends if 0 <= rank < _NO_RANK}
        return {
            group: len(ranks)
            for group, ranks in peers.items()
            if len(ranks) >= 2 and ranks == set(range(len(ranks)))
        }


def _element_bytes(type_name: str) -> int | None:
    """Return the size of an element from the bits in its type's name, such as FP16."""
    bits = "".join(filter(str.isdigit, type_name))
    return _BYTES_BY_BITS.get(bits)
