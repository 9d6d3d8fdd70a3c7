"""A compile cache that is read-only, damaged or empty, or that meets a changed Numba."""

import ctypes
import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numba
import pytest
from numba.core import ccallback, compiler, dispatcher
from numba.core.registry import cpu_target

import opperf_ml
from opperf_ml.compiled import jit, machine_code

PACKAGE = Path(opperf_ml.__file__).parent
SIGNATURE = "float64(float64)"
BLOCK = 4096


def halve(size):
    return size / 2


def double(size):
    return size * 2


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The folder of an empty cache."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    jit._warn_once.cache_clear()
    return tmp_path / "opperf_ml"


@pytest.fixture(params=[False, True], ids=["python", "c"])
def start(request, folder, monkeypatch):
    """A call that gets `halve` as a new process would, and returns how often it compiled."""
    compiles = []
    compile_extra = compiler.compile_extra

    def counted(*arguments, **keywords):
        compiles.append(1)
        return compile_extra(*arguments, **keywords)

    def start():
        compiles.clear()
        compiled = jit.compile_now(halve, SIGNATURE, as_c=request.param)
        call = compiled
        if request.param:
            call = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(compiled.address)
        assert call(9.0) == 4.5
        return len(compiles)

    monkeypatch.setattr(compiler, "compile_extra", counted)
    return start


def test_a_damaged_or_empty_file_is_compiled_once_and_replaced(start, folder, caplog):
    assert [start(), start()] == [1, 0]
    [path] = folder.glob("halve*.nbc")
    jit.compile_now(double, SIGNATURE)
    [other] = folder.glob("double*.nbc")
    sound = path.read_bytes()
    damaged = [b"", sound[:10], sound[:-1], other.read_bytes()]
    damaged.append(sound[:1000] + bytes([sound[1000] ^ 1]) + sound[1001:])
    for offset in range(0, len(sound), BLOCK):
        damaged.append((sound[:offset] + bytes(BLOCK) + sound[offset + BLOCK :])[: len(sound)])
    for contents in damaged:
        path.write_bytes(contents)
        assert [start(), start()] == [1, 0]
    assert not caplog.messages


def test_code_for_another_cpu_or_numba_is_not_loaded(start, folder, monkeypatch):
    assert start() == 1
    codegen = cpu_target.target_context.codegen()
    monkeypatch.setattr(codegen, "_get_host_cpu_name", lambda: "another")
    assert start() == 1
    monkeypatch.setattr(numba, "__version__", "0.1")
    assert start() == 1
    assert len(list(folder.glob("*.nbc"))) == 3


def test_a_full_disk_is_told_once_and_costs_no_second_compile(start, folder, monkeypatch, caplog):
    def refuse(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", refuse)
    assert [start(), start()] == [1, 1]
    [warning] = caplog.messages
    assert f"{folder}: No space left" in warning
    assert {path.suffix for path in folder.iterdir()} <= {".lock"}


def lose_saving(monkeypatch):
    monkeypatch.delattr(compiler.CompileResult, "_reduce")


def change_loading(monkeypatch):
    monkeypatch.setattr(compiler.CompileResult, "_rebuild", lambda: None)


def move_a_module(monkeypatch):
    monkeypatch.setitem(sys.modules, "numba.core.serialize", None)


def change_the_calls(monkeypatch):
    monkeypatch.setattr(machine_code._CacheStandIn, "load_overload", lambda _: None)


def ignore_our_stand_in(monkeypatch):
    unused = property(lambda _: dispatcher.NullCache(), lambda *_: None)
    for compiled_type in (dispatcher.Dispatcher, ccallback.CFunc):
        monkeypatch.setattr(compiled_type, "_cache", unused, raising=False)


@pytest.mark.parametrize(
    "change", [lose_saving, change_loading, move_a_module, change_the_calls, ignore_our_stand_in]
)
def test_a_numba_with_other_private_parts_compiles_and_says_so(change, start, monkeypatch, caplog):
    change(monkeypatch)
    assert [start(), start()] == [1, 1]
    [warning] = caplog.messages
    assert f"Numba {numba.__version__}" in warning


def test_an_untested_numba_is_set_up_in_full_before_loading(start, monkeypatch):
    assert start() == 1
    refreshes = []
    monkeypatch.setattr(machine_code, "_NEWEST_TESTED", (0, 1))
    monkeypatch.setattr(cpu_target.target_context, "refresh", lambda: refreshes.append(1))
    assert start() == 0
    assert refreshes


def test_a_mistake_in_the_function_is_not_blamed_on_the_cache(folder, caplog):
    with pytest.raises(numba.TypingError):
        jit.compile_now(halve, "float64(none)")
    assert not caplog.messages


PROGRAM = """
from numba.core import event

from opperf_ml.compiled.jit import compile_now


def halve(size):
    return size / 2


with event.install_recorder("numba:compile") as recorder:
    assert compile_now(halve, "float64(float64)")(9.0) == 4.5
print(sum(record.is_start for _, record in recorder.buffer))
"""


class Image:
    """A copy of the package's lowest layers and a user's home, as in a container image."""

    def __init__(self, root):
        self.root = root
        self.home = root / "home"
        self.home.mkdir(parents=True)
        caches = shutil.ignore_patterns("__pycache__")
        for layer in ("core", "compiled"):
            shutil.copytree(PACKAGE / layer, root / "opperf_ml" / layer, ignore=caches)
        (root / "opperf_ml" / "__init__.py").touch()
        (root / "program.py").write_text(PROGRAM)

    def set_writable(self, is_writable):
        subprocess.run(["chmod", "-R", "u+w" if is_writable else "a-w", self.root], check=True)

    def start(self, **variables):
        """Run the program in a new process. Return how often it compiled, and its warnings."""
        inherited = os.environ | {"HOME": str(self.home)}
        for name in ("NUMBA_CACHE_DIR", "XDG_CACHE_HOME"):
            inherited.pop(name, None)
        process = subprocess.run(
            [*bound_by_permissions(), sys.executable, "-B", self.root / "program.py"],
            env=inherited | variables,
            capture_output=True,
            text=True,
        )
        assert process.returncode == 0, process.stderr
        return int(process.stdout), process.stderr


def bound_by_permissions():
    """The words that start a program without root's right to write where no one may."""
    if os.geteuid() != 0:
        return []
    return ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"]


@pytest.fixture
def image(tmp_path):
    image = Image(tmp_path / "image")
    yield image
    image.set_writable(True)


def test_a_read_only_cache_is_loaded(image):
    chosen = str(image.root / "chosen")
    assert image.start(NUMBA_CACHE_DIR=chosen) == (1, "")
    image.set_writable(False)
    assert image.start(NUMBA_CACHE_DIR=chosen) == (0, "")


def test_a_read_only_package_is_loaded_until_it_is_damaged_and_then_the_home_is_used(image):
    assert image.start() == (1, "")
    image.set_writable(False)
    assert image.start() == (0, "")

    [path] = image.root.rglob("*.nbc")
    path.chmod(0o644)
    path.write_bytes(bytes(BLOCK) + path.read_bytes()[BLOCK:])
    compiles, warnings = image.start()
    assert compiles == 1
    [warning] = warnings.splitlines()
    assert "Set NUMBA_CACHE_DIR" in warning

    image.home.chmod(0o755)
    assert [image.start(), image.start()] == [(1, ""), (0, "")]
    assert list(image.home.rglob("*.nbc"))
