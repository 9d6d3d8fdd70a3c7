"""The shipped models: which tables each is trained on, how those were timed, and how to hold out a fifth."""

import ast
import dataclasses
import hashlib
import sys
from collections.abc import Iterable
from functools import cache
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
from public_data import data_folder

from opperf_ml import importers as formats
from opperf_ml.bundle.bundle import Bundle
from opperf_ml.bundle.directory import BundleDirectory
from opperf_ml.bundle.file import read_bundle, write_bundle
from opperf_ml.bundle.timing import MEASURED, SERVING
from opperf_ml.core.home import Home
from opperf_ml.data.rows import Rows, timing
from opperf_ml.data.store import Measurement
from opperf_ml.hardware import profile_or_placeholder
from opperf_ml.ops import FAMILIES
from opperf_ml.query.catalogue import Catalogue
from opperf_ml.query.loaded_family import LoadedFamily
from opperf_ml.train import DEFAULT_TRIALS, train

ROOT = Path(__file__).parents[1]
A2, A3, PR, H100 = "ascend-910b2", "ascend-910-9392", "ascend-950pr-9579", "h100-sxm"
# The method says what a timing includes (see `Timing.named`). The rest keeps the sources apart.
_NPU, _XIAOWAN = "events source=aiconfigurator-npu", "events source=xiaowan"
_GLM5, _CANN_BENCH, _AIC = (
    "profiler source=glm5",
    "profiler-cold source=cann-bench",
    "aiconfigurator source=main",
)
RECIPES = {  # The tables of each model, by source, the preferred first; "" is the one in tables/.
    (A2, "gemm"): {
        "": _NPU,
        "xiaowan": _XIAOWAN,
        "xiaowan-bmm": f"{_XIAOWAN}-bmm",
        "glm5-sweep": "events source=glm5",
    },
    (A2, "attention"): {
        "": _NPU,
        "xiaowan-256-decode": f"{_XIAOWAN}-256",
        "xiaowan-256-prefill": f"{_XIAOWAN}-256",
        "xiaowan-mla-prefill": f"{_XIAOWAN}-mla",
    },
    (A2, "moe"): {
        "": _NPU,
        **dict.fromkeys(("xiaowan-bf16", "xiaowan-w8a8", "xiaowan-few-tokens"), _XIAOWAN),
    },
    (A2, "mla"): {"xiaowan": _XIAOWAN},
    (A2, "linear_attention"): {
        **dict.fromkeys(
            ("xiaowan-decode", "xiaowan-prefill", "xiaowan-prefill-hostbound"), _XIAOWAN
        ),
        "megagdn-triton": "events source=megagdn",
    },
    (A2, "collective"): {"hccl-test": "eager source=hccl-test"},
    (A3, "gemm"): {"glm5-profile": _GLM5},
    (A3, "grouped_gemm"): {"glm5-profile": _GLM5},
    (A3, "elementwise"): {"glm5-profile": _GLM5},
    (A3, "collective"): dict.fromkeys(("msmodeling", "msmodeling-padded"), "msmodeling"),
    **{
        (PR, op): {"cann-bench": _CANN_BENCH}
        for op in ("gemm", "grouped_gemm", "attention", "mla", "elementwise")
    },
    (H100, "gemm"): {"": _AIC, "fp8": _AIC},
    (H100, "attention"): {"": _AIC, "windows-fp8": "aiconfigurator source=windows"},
    (H100, "moe"): {"": _AIC, "fp8": _AIC},
    **{(H100, op): {"": _AIC} for op in ("mla", "indexer", "sparse_attention")},
    (H100, "linear_attention"): {"aiconfigurator": _AIC},
    (H100, "elementwise"): {"": "profiler-warm source=vidur"},
    (H100, "collective"): {"": _AIC, "vllm-graph": "graph-cold source=vllm"},
}
# No row of these is under 55 us, whatever its size: the host's launches are in them.
_BY_DTYPE = {(H100, "gemm"): {"fp8_block": "eager source=main"}}
# A profile holds the few layers of one model, so the rest comes from the same cores on an A2.
BASES = {(A3, "gemm"): (A2, "gemm")}
_LEAST_ROWS = 4


class Table(NamedTuple):
    hardware: str
    op: str
    source: str

    @property
    def path(self) -> Path:
        if self.source == "llm-train-profile":
            return data_folder() / "raw/profiler/llm-train"
        if self.source:
            return data_folder() / f"sources/{self.hardware}/{self.op}.{self.source}.csv"
        return data_folder() / f"tables/{self.hardware}/{self.op}.csv"

    @property
    def team(self) -> str:
        if not self.hardware.startswith("ascend"):
            return f"{self.hardware} {self.op}"  # Each op has a collector of its own.
        return (
            self.source.split("-")[0] or "glm5"
        )  # One author made the GLM-5 tables and the main ones.

    def __str__(self) -> str:
        return f"{self.hardware} {self.op}.{self.source}".rstrip(".")


def tables(hardware: str, op: str) -> list[Table]:
    return [Table(hardware, op, source) for source in RECIPES[hardware, op]]


@cache
def measurements(table: Table) -> list[Measurement]:
    """In the order of `Rows`."""
    rows = formats.read_measurements(
        table.path, profile_or_placeholder(table.hardware), table.op
    ).rows
    method = RECIPES.get((table.hardware, table.op), {}).get(table.source, _GLM5)
    rows.sort(key=lambda row: FAMILIES[table.op].as_record(row.shape))
    by_dtype = _BY_DTYPE.get((table.hardware, table.op), {})
    return [
        dataclasses.replace(row, method=by_dtype.get(row.shape.get("dtype"), method))
        for row in rows
    ]


def rows_of(op: str, found: Iterable[Measurement]) -> Rows:
    """The timings are preferred in the order in which they come."""
    found = list(found)
    rows, order = Rows.of(FAMILIES[op], found), list(dict.fromkeys(map(timing, found)))
    places = np.array([order.index(name) for name in rows.timing], np.intp)
    return dataclasses.replace(rows, timing=tuple(order), timed_by=places[rows.timed_by])


def fifths(hardware: str, op: str, seed: int) -> dict[Table, list[Measurement]]:
    """A random fifth of each table. A shape that several tables have is held out of all of them, or of none."""
    held, decided, key = {}, {}, FAMILIES[op].key
    for table in tables(hardware, op):
        new = [row for row in measurements(table) if key(row.shape) not in decided]
        chosen = set(
            np.random.default_rng(seed).permutation(len(new))[: round(0.2 * len(new))].tolist()
        )
        decided |= {key(row.shape): place in chosen for place, row in enumerate(new)}
        held[table] = [row for row in measurements(table) if decided[key(row.shape)]]
    return held


def build(
    hardware: str,
    op: str,
    directory: BundleDirectory,
    left_out: Iterable[Measurement] = (),
    trials: int = DEFAULT_TRIALS,
) -> None:
    """Train on all rows but `left_out`, and save the model in `directory`, where its base must be already."""
    dropped, path = set(map(id, left_out)), directory.path(hardware, op)
    rows = rows_of(
        op,
        (
            row
            for table in tables(hardware, op)
            for row in measurements(table)
            if id(row) not in dropped
        ),
    )
    path.unlink(missing_ok=True)
    if len(rows) >= _LEAST_ROWS:
        base = directory.load(*BASES[hardware, op]) if (hardware, op) in BASES else None
        write_bundle(trained(hardware, op, rows, base, trials), path)


def trained(
    hardware: str, op: str, rows: Rows, base: Bundle | None = None, trials: int = 1
) -> Bundle:
    """Kept in .cache under a digest of the rows and of the code that fits them, since the experiments share models."""
    origin = [model.card["rows_digest"] for model in base.regimes.values()] if base else None
    key = repr(
        (
            hardware,
            op,
            rows.digest(),
            rows.timing,
            rows.timed_by.tolist(),
            origin,
            trials,
            _fitting_code(),
        )
    )
    path = ROOT / ".cache" / "models" / f"{hashlib.sha256(key.encode()).hexdigest()[:20]}.npz"
    if not path.exists():
        print(f"training {hardware} {op} on {len(rows):,} rows", file=sys.stderr, flush=True)
        options = {"base": base, "trials": trials, "baselines": False, "least_rows": _LEAST_ROWS}
        write_bundle(
            train(FAMILIES[op], profile_or_placeholder(hardware), rows, **options).bundle, path
        )
    return read_bundle(path)


def build_all(folder: Path, seed: int | None = None) -> BundleDirectory:
    """Every model; with a seed, without that split's fifth of each table."""
    directory = BundleDirectory(folder)
    for hardware, op in RECIPES:
        held = fifths(hardware, op, seed).values() if seed is not None else ()
        build(hardware, op, directory, chain(*held))
    return directory


def timing_of(table: Table) -> str:
    return SERVING if table.source.endswith("profile") else MEASURED


def serve(directory: BundleDirectory, table: Table) -> LoadedFamily:
    """As an installed wheel with these models would answer."""
    catalogue = Catalogue(Home(directory.folder / "no home"), directory)
    family, hardware = FAMILIES[table.op], catalogue.hardware(table.hardware)
    return LoadedFamily(family, hardware, catalogue.resolve(family, hardware), timing_of(table))


@cache
def _fitting_code() -> str:
    package = ROOT / "opperf_ml"
    patterns = (
        "train.py",
        "features.py",
        "fitting/*.py",
        "model/*.py",
        "ops/*.py",
        "tiling/*.py",
        "hardware/p*.py",
    )
    trees = [
        ast.dump(ast.parse(path.read_bytes()))
        for pattern in patterns
        for path in sorted(package.glob(pattern))
    ]
    profiles = [path.read_text() for path in sorted(package.glob("hardware/*.json"))]
    return hashlib.sha256(repr((trees, profiles)).encode()).hexdigest()
