"""The Ascend profiler's SQLite database, as the table of a `kernel_details.csv` with its collectives added."""

import json
import sqlite3
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

from opperf_ml.core.errors import DataError
from opperf_ml.core.fields import column_keys
from opperf_ml.data.tables.sheet import Row, Sheet
from opperf_ml.importers.cann.tensors import TITLES

SIGNATURE = b"SQLite format 3\0"

_TEXTS = "opType inputShapes inputDataTypes inputFormats outputShapes outputDataTypes outputFormats".split()  # noqa: SIM905
_HEADER = ["Type", *TITLES, "Duration(us)", "Block Dim", "HF32 Eligible", "Message Bytes", "Ranks"]
_ELEMENT_BYTES = {"8": 1, "16": 2, "32": 4, "64": 8, "128": 16}
_NO_RANK = 2**32 - 1


@contextmanager
def open_sheet(path: Path, ranks: int | None = None) -> Iterator[Sheet]:
    """Nothing is written, not even a journal beside the file. `ranks` is for groups whose size is not recorded."""
    has_journal = path.with_name(f"{path.name}-wal").exists()
    try:
        uri = f"{path.resolve().as_uri()}?{'mode=ro' if has_journal else 'immutable=1'}"
        with closing(sqlite3.connect(uri, uri=True)) as database:
            database.row_factory = sqlite3.Row
            tables = {
                name
                for (name,) in database.execute(
                    "SELECT name FROM sqlite_master WHERE type = 'table'"
                )
            }
            if missing := {"COMPUTE_TASK_INFO", "TASK", "STRING_IDS"} - tables:
                raise DataError(
                    f"{path} is a database, but not an Ascend profile: it has no {min(missing)} table"
                )
            strings = dict(database.execute("SELECT id, value FROM STRING_IDS").fetchall())
            rows = chain(
                _kernels(database, strings), _collectives(database, tables, strings, ranks)
            )
            yield Sheet(path, _HEADER, enumerate(rows, 1), column_keys(_HEADER, ()))
    except (sqlite3.Error, IndexError, TypeError) as error:
        raise DataError(f"cannot read the profile {path}: {error}") from error


def _kernels(database: sqlite3.Connection, strings: dict[int, str]) -> Iterator[Row]:
    query = "SELECT info.*, endNs - startNs AS ns FROM TASK JOIN COMPUTE_TASK_INFO AS info USING (globalTaskId)"
    for row in map(dict, database.execute(f"{query} WHERE ns IS NOT NULL")):
        blocks, hf32 = (
            row.get("blockNum", row.get("blockDim")),
            strings.get(row.get("hf32Eligible", -1)),
        )
        yield [
            *(strings.get(row.get(name, -1)) for name in _TEXTS),
            row["ns"] / 1000,
            blocks,
            hf32,
            None,
            None,
        ]


def _collectives(
    database: sqlite3.Connection, tables: set[str], strings: dict[int, str], given_ranks: int | None
) -> Iterator[Row]:
    if not {"COMMUNICATION_OP", "ENUM_HCCL_DATA_TYPE"} <= tables:
        return
    types = dict(database.execute("SELECT id, name FROM ENUM_HCCL_DATA_TYPE").fetchall())
    listed, meshes = _listed_groups(database, tables), _meshes(database, tables)
    for row in map(
        dict, database.execute("SELECT * FROM COMMUNICATION_OP WHERE endNs - startNs IS NOT NULL")
    ):
        is_mesh = strings.get(row["algType"], "").upper().startswith("MESH")
        ranks = row.get("rankSize") or listed.get(strings.get(row["groupName"], ""))
        ranks = ranks or (meshes.get(row["groupName"]) if is_mesh else None) or given_ranks
        width = _ELEMENT_BYTES.get("".join(filter(str.isdigit, types.get(row["dataType"], ""))))
        time_us, size = (row["endNs"] - row["startNs"]) / 1000, width and width * row["count"]
        yield [strings.get(row["opType"]), *[None] * len(TITLES), time_us, None, None, size, ranks]


def _listed_groups(database: sqlite3.Connection, tables: set[str]) -> dict[str, int]:
    """Training frameworks record each group's ranks."""
    query = "SELECT value FROM META_DATA WHERE name = 'parallel_group_info'"
    found: Any = database.execute(query).fetchone() if "META_DATA" in tables else None
    try:
        return (
            {name: len(group["global_ranks"]) for name, group in json.loads(found[0]).items()}
            if found
            else {}
        )
    except (ValueError, KeyError, AttributeError):
        return {}


def _meshes(database: sqlite3.Connection, tables: set[str]) -> dict[int, int]:
    """In a mesh a rank talks to every other, so where its peers are 0 to n - 1 the group has n."""
    peers = defaultdict[int, set[int]](set)
    query = "SELECT DISTINCT groupName, srcRank, dstRank FROM COMMUNICATION_TASK_INFO"
    for group, *ranks in database.execute(query) if "COMMUNICATION_TASK_INFO" in tables else ():
        peers[group] |= {rank for rank in ranks if 0 <= rank < _NO_RANK}
    return {
        group: len(ranks)
        for group, ranks in peers.items()
        if ranks == set(range(max(len(ranks), 2)))
    }
