"""The shipped models: which tables each is trained on, and how to train them again.

A *table* is one file of measurements, of one op on one chip. Its *source* is the last part of the
file's name, and its *method* says how it was timed.
"""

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
from public_data import LLM_TRAIN_PROFILE, data_folder

from opperf_ml.bundle.bundle import Bundle
from opperf_ml.bundle.directory import BundleDirectory
from opperf_ml.bundle.file import read_bundle, write_bundle
from opperf_ml.bundle.timing import MEASURED, SERVING
from opperf_ml.core.home import Home
from opperf_ml.data.rows import Rows, timing
from opperf_ml.data.store import Measurement
from opperf_ml.hardware import profile_or_placeholder
from opperf_ml.importers import read_measurements
from opperf_ml.ops import FAMILIES
from opperf_ml.query.catalogue import Catalogue
from opperf_ml.query.loaded_family import LoadedFamily
from opperf_ml.train import DEFAULT_TRIALS, train

ROOT = Path(__file__).parents[1]

A2 = "ascend-910b2"
A3 = "ascend-910-9392"
ASCEND_950PR = "ascend-950pr-9579"
H100 = "h100-sxm"

MAIN = ""  # The source of a table in tables/. The others are in sources/.
# These rows are in no table, so they are picked out of a raw file. Their source is their dtype.
_RAW_FILES = {
    (H100, "moe", "w4a16"): "raw/aiconfigurator/moe_perf.parquet",
    (H100, "mla", "fp8"): "raw/aiconfigurator/generation_mla_perf.parquet",
}

# A method's first word says what its times include (see `Timing.named`). What follows "source="
# keeps different teams' rows apart.
_AICONFIGURATOR = "aiconfigurator source=main"
_AICONFIGURATOR_NPU = "events source=aiconfigurator-npu"
_CANN_BENCH = "profiler-cold source=cann-bench"
_GLM5_PROFILE = "profiler source=glm5"
_XIAOWAN = "events source=xiaowan"

# For each model, the method of each of its sources. The preferred source comes first.
RECIPES = {
    (A2, "gemm"): {
        MAIN: _AICONFIGURATOR_NPU,
        "xiaowan": _XIAOWAN,
        "xiaowan-bmm": "events source=xiaowan-bmm",
        "glm5-sweep": "events source=glm5",
    },
    (A2, "attention"): {
        MAIN: _AICONFIGURATOR_NPU,
        "xiaowan-256-decode": "events source=xiaowan-256",
        "xiaowan-256-prefill": "events source=xiaowan-256",
        "xiaowan-mla-prefill": "events source=xiaowan-mla",
    },
    (A2, "moe"): {
        MAIN: _AICONFIGURATOR_NPU,
        "xiaowan-bf16": _XIAOWAN,
        "xiaowan-w8a8": _XIAOWAN,
        "xiaowan-few-tokens": _XIAOWAN,
    },
    (A2, "mla"): {"xiaowan": _XIAOWAN},
    (A2, "linear_attention"): {
        "xiaowan-decode": _XIAOWAN,
        "xiaowan-prefill": _XIAOWAN,
        "xiaowan-prefill-hostbound": _XIAOWAN,
        "megagdn-triton": "events source=megagdn",
    },
    (A2, "collective"): {"hccl-test": "eager source=hccl-test"},
    (A3, "gemm"): {"glm5-profile": _GLM5_PROFILE},
    (A3, "grouped_gemm"): {"glm5-profile": _GLM5_PROFILE},
    (A3, "elementwise"): {"glm5-profile": _GLM5_PROFILE},
    (A3, "collective"): {"msmodeling": "msmodeling", "msmodeling-padded": "msmodeling"},
    (ASCEND_950PR, "gemm"): {"cann-bench": _CANN_BENCH},
    (ASCEND_950PR, "grouped_gemm"): {"cann-bench": _CANN_BENCH},
    (ASCEND_950PR, "attention"): {"cann-bench": _CANN_BENCH},
    (ASCEND_950PR, "mla"): {"cann-bench": _CANN_BENCH},
    (ASCEND_950PR, "elementwise"): {"cann-bench": _CANN_BENCH},
    (H100, "gemm"): {MAIN: _AICONFIGURATOR, "fp8": _AICONFIGURATOR},
    (H100, "attention"): {MAIN: _AICONFIGURATOR, "windows-fp8": "aiconfigurator source=windows"},
    (H100, "moe"): {MAIN: _AICONFIGURATOR, "fp8": _AICONFIGURATOR, "w4a16": _AICONFIGURATOR},
    (H100, "mla"): {MAIN: _AICONFIGURATOR, "fp8": _AICONFIGURATOR},
    (H100, "indexer"): {MAIN: _AICONFIGURATOR},
    (H100, "sparse_attention"): {MAIN: _AICONFIGURATOR},
    (H100, "linear_attention"): {"aiconfigurator": _AICONFIGURATOR},
    (H100, "elementwise"): {MAIN: "profiler-warm source=vidur"},
    (H100, "collective"): {MAIN: _AICONFIGURATOR, "vllm-graph": "graph-cold source=vllm"},
}
# No row of these is under 55 us, whatever its size: the host's launches are in them.
_METHODS_BY_DTYPE = {(H100, "gemm"): {"fp8_block": "eager source=main"}}
# A profile holds the few layers of one model, so the rest comes from the same cores on an A2.
BASES = {(A3, "gemm"): (A2, "gemm")}

_LEAST_ROWS = 4
_HELD_OUT_SHARE = 0.2
_MODEL_CACHE = ROOT / ".cache" / "models"
# The modules that decide what training gives, under opperf_ml/.
_FITTING_CODE = (
    "train.py",
    "features.py",
    "fitting/*.py",
    "bundle/*.py",
    "ops/*.py",
    "tiling/*.py",
    "hardware/profile.py",
)


class Table(NamedTuple):
    hardware: str
    op: str
    source: str

    @property
    def path(self) -> Path:
        if self.source == "llm-train-profile":
            return data_folder() / LLM_TRAIN_PROFILE
        if self in _RAW_FILES:
            return data_folder() / _RAW_FILES[self]
        if self.source == MAIN:
            return data_folder() / f"tables/{self.hardware}/{self.op}.csv"
        return data_folder() / f"sources/{self.hardware}/{self.op}.{self.source}.csv"

    @property
    def source_stem(self) -> str:
        """The first word of the source, which related tables share."""
        return self.source.partition("-")[0]

    @property
    def team(self) -> str:
        """Who measured it."""
        if not self.hardware.startswith("ascend"):
            return f"{self.hardware} {self.op}"  # Each op has a collector of its own.
        if self.source == MAIN:
            return "glm5"  # One author made the GLM-5 tables and the main ones.
        return self.source_stem

    @property
    def timing(self) -> str:
        """The timing to ask for when predicting its rows."""
        return SERVING if self.source.endswith("profile") else MEASURED

    def __str__(self) -> str:
        if self.source == MAIN:
            return f"{self.hardware} {self.op}"
        return f"{self.hardware} {self.op}.{self.source}"


def tables(hardware: str, op: str) -> list[Table]:
    """List a shipped model's tables, the preferred one first."""
    return [Table(hardware, op, source) for source in RECIPES[hardware, op]]


@cache
def measurements(table: Table) -> list[Measurement]:
    """Read a table, in the order that `Rows` keeps, and give each row its method.

    Every call returns the same objects, which is how `build` knows the rows to leave out.
    """
    rows = read_measurements([table.path], profile_or_placeholder(table.hardware), table.op).rows
    if table in _RAW_FILES:
        rows = [row for row in rows if row.shape["dtype"] == table.source]
    rows.sort(key=lambda row: FAMILIES[table.op].as_record(row.shape))
    return [dataclasses.replace(row, method=_method(table, row)) for row in rows]


def _method(table: Table, row: Measurement) -> str:
    model = (table.hardware, table.op)
    by_dtype = _METHODS_BY_DTYPE.get(model, {})
    dtype = row.shape.get("dtype")
    if dtype in by_dtype:
        return by_dtype[dtype]
    return RECIPES.get(model, {}).get(table.source, _GLM5_PROFILE)


def rows_of(op: str, measured: Iterable[Measurement]) -> Rows:
    """Gather measurements as `Rows`, whose timings are preferred in the order that they come."""
    measured = list(measured)
    rows = Rows.of(FAMILIES[op], measured)
    preferred = list(dict.fromkeys(timing(row) for row in measured))
    new_numbers = np.array([preferred.index(name) for name in rows.timing], np.intp)
    return dataclasses.replace(rows, timing=tuple(preferred), timed_by=new_numbers[rows.timed_by])


def fifths(hardware: str, op: str, seed: int) -> dict[Table, list[Measurement]]:
    """Choose a random fifth of each of a model's tables.

    A shape that several tables have is held out of all of them, or of none.
    """
    key = FAMILIES[op].key
    is_held: dict[object, bool] = {}
    held_rows = {}
    for table in tables(hardware, op):
        rows = measurements(table)
        undecided = [row for row in rows if key(row.shape) not in is_held]
        shuffled = np.random.default_rng(seed).permutation(len(undecided))
        chosen = set(shuffled[: round(_HELD_OUT_SHARE * len(undecided))].tolist())
        for number, row in enumerate(undecided):
            is_held[key(row.shape)] = number in chosen
        held_rows[table] = [row for row in rows if is_held[key(row.shape)]]
    return held_rows


def build_all(folder: Path, held_out_seed: int | None = None) -> BundleDirectory:
    """Train every model into a folder. With a seed, each lacks that seed's `fifths`."""
    directory = BundleDirectory(folder)
    for hardware, op in RECIPES:
        left_out: Iterable[Measurement] = ()
        if held_out_seed is not None:
            left_out = chain.from_iterable(fifths(hardware, op, held_out_seed).values())
        build(hardware, op, directory, left_out)
    return directory


def build(
    hardware: str,
    op: str,
    directory: BundleDirectory,
    left_out: Iterable[Measurement] = (),
    trials: int = DEFAULT_TRIALS,
) -> None:
    """Train a model on all of its rows but `left_out`, and save it in `directory`.

    Its base, if it has one, must be there already. With too few rows, no model is left there.
    """
    left_out_ids = {id(row) for row in left_out}
    every_row = chain.from_iterable(measurements(table) for table in tables(hardware, op))
    rows = rows_of(op, (row for row in every_row if id(row) not in left_out_ids))
    path = directory.path(hardware, op)
    path.unlink(missing_ok=True)
    if len(rows) < _LEAST_ROWS:
        return
    base = directory.load(*BASES[hardware, op]) if (hardware, op) in BASES else None
    write_bundle(trained(hardware, op, rows, base, trials), path)


def trained(
    hardware: str, op: str, rows: Rows, base: Bundle | None = None, trials: int = 1
) -> Bundle:
    """Train a model, or read it from .cache, since the experiments share many models."""
    path = _cache_path(hardware, op, rows, base, trials)
    if not path.exists():
        print(f"training {hardware} {op} on {len(rows):,} rows", file=sys.stderr, flush=True)
        training = train(
            FAMILIES[op],
            profile_or_placeholder(hardware),
            rows,
            base=base,
            trials=trials,
            baselines=False,
            least_rows=_LEAST_ROWS,
        )
        write_bundle(training.bundle, path)
    return read_bundle(path)


def _cache_path(hardware: str, op: str, rows: Rows, base: Bundle | None, trials: int) -> Path:
    """Name a model by a digest of all that goes into it, the fitting code included."""
    base_rows = [model.card["rows_digest"] for model in base.regimes.values()] if base else None
    timed_rows = (rows.digest(), rows.timing, rows.timed_by.tolist())
    digest = _digest((hardware, op, timed_rows, base_rows, trials, _fitting_code_digest()))
    return _MODEL_CACHE / f"{digest[:20]}.npz"


@cache
def _fitting_code_digest() -> str:
    """Digest the chips' profiles and the code's syntax trees, which layout does not change."""
    package = ROOT / "opperf_ml"
    texts = [path.read_text() for path in sorted(package.glob("hardware/*.json"))]
    for pattern in _FITTING_CODE:
        paths = sorted(package.glob(pattern))
        if not paths:  # Stale models would be reused in silence.
            raise FileNotFoundError(f"_FITTING_CODE names {pattern}, which is not in {package}")
        texts += [ast.dump(ast.parse(path.read_bytes())) for path in paths]
    return _digest(texts)


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()


def load_as_installed(directory: BundleDirectory, table: Table) -> LoadedFamily:
    """Load what would answer for a table's rows, if the wheel shipped this directory's models."""
    catalogue = Catalogue(Home(directory.folder / "no home"), directory)
    family = FAMILIES[table.op]
    hardware = catalogue.hardware(table.hardware)
    return LoadedFamily(family, hardware, catalogue.resolve(family, hardware), table.timing)
