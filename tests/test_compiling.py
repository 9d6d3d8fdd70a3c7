"""The first compile, in processes with an empty cache."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import opperf_ml

ASK = "from opperf_ml import predict; print(predict('collective', ('all_reduce', 4096, 8)))"
COUNTED = (
    "from numba.core import event\n"
    "with event.install_recorder('numba:compile') as seen:\n"
    "    {}\n"
    "print(sum(e.is_start and e.data['dispatcher'].py_func.__name__ == '_predict_one' for _, e in seen.buffer))"
)


def start(code, cache, *before):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(cache)}
    return subprocess.Popen(
        [sys.executable, *before, code], env=environment, stdout=subprocess.PIPE, text=True
    )


def test_processes_that_start_together_share_the_work_and_compile_only_what_is_asked(tmp_path):
    started = [start(COUNTED.format(ASK), tmp_path, "-c") for _ in range(2)]
    answers, compiles = zip(*(each.communicate()[0].split() for each in started), strict=True)
    assert len(set(answers)) == 1 and sum(map(int, compiles)) <= 1
    cached = " ".join(path.name for path in tmp_path.rglob("*.nbi"))
    assert "collective" in cached and "gemm" not in cached and "predict_rows" not in cached


def test_after_warmup_nothing_is_left_to_compile(run, tmp_path):
    assert run("warmup").status == 0
    load = "import opperf_ml as o; o.Predictor(); o.StepModel('examples/small-model'); o.predict('mla', (1, 1, 9, 8))"
    code = f"from numba.core import event\nwith event.install_recorder('numba:compile') as seen: {load}\n"
    done = subprocess.run(
        [sys.executable, "-c", code + "print(len(seen.buffer))"], capture_output=True, text=True
    )
    assert done.stdout.split() == ["0"], done.stderr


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


def test_a_change_two_imports_away_is_compiled_again(tmp_path):
    """Neither file is known to the package, so no list of files could have named them."""
    package = tmp_path / "opperf_ml"
    caches = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(opperf_ml.__file__).parent, package, ignore=caches)
    (package / "caller.py").write_text(COMPILED_CALLER)
    (package / "core/tile_count.py").write_text(TILE_COUNT)

    def compiled_answer(tile):
        (package / "core/tile_size.py").write_text(f"TILE = {tile}\n")
        command = [sys.executable, "-B", "-c", "import opperf_ml.caller"]
        return float(subprocess.check_output(command, cwd=tmp_path))

    assert compiled_answer(tile=10) == 10
    assert compiled_answer(tile=25) == 4
    assert compiled_answer(tile=10) == 10
    assert len(list(tmp_path.rglob("*.nbc"))) == 2, "the third answer must come from the cache"
