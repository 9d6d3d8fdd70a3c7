"""The first compile, in processes with an empty cache."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import opperf_ml
from opperf_ml.ops import FAMILIES

ONE_PREDICTION = """
from numba.core import event

with event.install_recorder("numba:compile") as recorder:
    from opperf_ml import predict

    print(predict("collective", ("all_reduce", 4096, 8)))
starts = [record for _, record in recorder.buffer if record.is_start]
print([start.data["dispatcher"].py_func.__name__ for start in starts].count("_predict_one"))
"""
EVERY_KIND_OF_CALL = """
from numba.core import event

with event.install_recorder("numba:compile") as recorder:
    import opperf_ml

    opperf_ml.Predictor()
    opperf_ml.StepModel("examples/small-model")
    opperf_ml.predict("mla", (1, 1, 9, 8))
print(len(recorder.buffer))
"""


def start(code, cache):
    return subprocess.Popen(
        [sys.executable, "-c", code],
        env=os.environ | {"NUMBA_CACHE_DIR": str(cache)},
        stdout=subprocess.PIPE,
        text=True,
    )


def test_processes_that_start_together_share_the_work_and_compile_only_what_is_asked(tmp_path):
    processes = [start(ONE_PREDICTION, tmp_path) for _ in range(2)]
    outputs = [process.communicate()[0].split() for process in processes]
    assert len({answer for answer, _ in outputs}) == 1
    assert sum(int(compiles) for _, compiles in outputs) <= 1
    cached = " ".join(path.name for path in tmp_path.rglob("*.nbc"))
    assert "collective" in cached
    assert "gemm" not in cached
    assert "predict_rows" not in cached


def test_after_warmup_nothing_is_left_to_compile(run):
    assert run("warmup").status == 0
    command = [sys.executable, "-c", EVERY_KIND_OF_CALL]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.stdout.split() == ["0"], process.stderr


@pytest.fixture
def package(tmp_path):
    """A copy of the package, with nothing compiled."""
    caches = shutil.ignore_patterns("__pycache__")
    source = Path(opperf_ml.__file__).parent
    return Path(shutil.copytree(source, tmp_path / "opperf_ml", ignore=caches))


def output_of(code, package):
    """Run code against a copy of the package. Its files change too quickly for bytecode caches."""
    return subprocess.check_output([sys.executable, "-B", "-c", code], cwd=package.parent)


COMPILED_CALLER = """
from opperf_ml.compiled.jit import compile_now
from opperf_ml.core import tile_count


def tiles(size):
    return tile_count.tiles_of(size)


print(compile_now(tiles, "float64(float64)")(100.0))
"""
TILE_COUNT = """
from opperf_ml.compiled.jit import jitable
from opperf_ml.core.tile_size import TILE


@jitable
def tiles_of(size):
    return size / TILE
"""


def test_a_change_two_imports_away_is_compiled_again(package):
    """Neither file is known to the package, so no list of files could have named them."""
    (package / "caller.py").write_text(COMPILED_CALLER)
    (package / "core/tile_count.py").write_text(TILE_COUNT)

    def compiled_answer(tile):
        (package / "core/tile_size.py").write_text(f"TILE = {tile}\n")
        return float(output_of("import opperf_ml.caller", package))

    assert compiled_answer(tile=10) == 10
    assert compiled_answer(tile=25) == 4
    assert compiled_answer(tile=10) == 10
    assert len(list(package.rglob("*.nbc"))) == 2, "the third answer must come from the cache"


NEW_FAMILY = """
from collections import namedtuple

from opperf_ml.compiled.jit import jitable
from opperf_ml.core.fields import sizes
from opperf_ml.core.tile_size import TILE
from opperf_ml.ops import axes
from opperf_ml.ops.family import Family, Weight

Copy = namedtuple("Copy", "rows")
Terms = namedtuple("Terms", "cube_us memory_us")
Features = namedtuple("Features", "rows")


@jitable
def work(shape):
    return 0.0, {passes} * shape.rows * TILE


@jitable
def describe(shape, chip):
    return Terms(0.0, work(shape)[1] / chip.memory_rate), Features(shape.rows)


FAMILY = Family(
    name="a_trial",
    fields=sizes("rows"),
    record=Copy,
    work=work,
    describe=describe,
    all_terms=Terms._fields,
    all_features=Features._fields,
    weights=dict(cube_us=Weight(0), memory_us=Weight(1)),
    grid=lambda rng, count: axes.draw(rng, count, rows=axes.TOKENS),
    sweep="rows",
    sweep_values=axes.TOKENS,
)
"""
DESCRIBE_NEW_FAMILY = """
import json

from opperf_ml.compiled.sources import reachable_files
from opperf_ml.features import describe
from opperf_ml.hardware import find_profile
from opperf_ml.ops import FAMILIES

description = describe(FAMILIES["a_trial"], find_profile("h100-sxm"), [[1]])
report = {"ops": list(FAMILIES), "bytes": description.bytes[0]}
report["query's files"] = [path.name for path in reachable_files(["opperf_ml.query.records"])]
print(json.dumps(report))
"""


def test_one_new_file_is_a_family_and_is_compiled_again_when_it_or_its_imports_change(package):
    def report(passes, tile):
        (package / "ops/a_trial.py").write_text(NEW_FAMILY.format(passes=passes))
        (package / "core/tile_size.py").write_text(f"TILE = {tile}\n")
        return json.loads(output_of(DESCRIBE_NEW_FAMILY, package))

    first = report(passes=2, tile=10)
    assert set(first["ops"]) == {*FAMILIES, "a_trial"}
    assert first["ops"].index("a_trial") > first["ops"].index("collective")
    assert first["bytes"] == 20
    assert "a_trial.py" in first["query's files"], "its scratch space is sized for every family"
    assert report(passes=3, tile=10)["bytes"] == 30
    assert report(passes=3, tile=100)["bytes"] == 300
