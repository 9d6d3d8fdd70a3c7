"""Which source files go into a compiled function, so that its cache key can cover them all."""

import hashlib
import re
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any

_CHECKOUT = Path(__file__).parents[2]
_DIGEST_LENGTH = 10
# It imports nearly every module, and has nothing of its own that compiled code could use.
_PACKAGE = "opperf_ml"
# Parsing the files instead would add a tenth to the time of a first answer.
_IMPORT = re.compile(
    r"^ *(?:from|import) (?P<module>opperf_ml[\w.]*)(?: import (?P<names>\([^)]*\)|.*))?",
    re.MULTILINE,
)
# A package that finds its own modules, as `ops` does, imports them with no statement.
_FINDS_ITS_MODULES = "iter_modules(__path__)"


def source_digest(function: Callable[..., Any]) -> str:
    """A hash that changes with any code or constant that `function` can reach.

    Numba copies called functions and global values into the compiled code, but watches only the
    function's own file.
    """
    modules = {function.__module__}
    for cell in function.__closure__ or ():
        if isinstance(cell.cell_contents, FunctionType):
            modules.add(cell.cell_contents.__module__)
    return _digest(frozenset(modules))


def reachable_files(modules: Iterable[str]) -> list[Path]:
    """The modules' files, all of ours that they import in turn, and the data files beside those."""
    waiting = _files_of(modules)
    sources = set[Path]()
    while waiting:
        path = waiting.pop()
        if path not in sources:
            sources.add(path)
            waiting.extend(_imported_files(path))
    folders = {path.parent for path in sources}
    data_files = [path for folder in folders for path in folder.glob("*.json")]
    return sorted([*sources, *data_files])


@cache
def _digest(modules: frozenset[str]) -> str:
    contents = b"".join(map(_contents, reachable_files(modules)))
    return hashlib.sha256(contents).hexdigest()[:_DIGEST_LENGTH]


@cache
def _imported_files(path: Path) -> list[Path]:
    source = _contents(path).decode()
    candidates = []
    for statement in _IMPORT.finditer(source):
        module = statement["module"]
        if module != _PACKAGE:
            candidates.append(module)
        for name in re.findall(r"\w+", statement["names"] or ""):
            candidates.append(f"{module}.{name}")  # An imported name may be a module too.
    files = _files_of(candidates)
    if path.name == "__init__.py" and _FINDS_ITS_MODULES in source:
        files.extend(path.parent.glob("[!.]*.py"))
    return files


def _files_of(modules: Iterable[str]) -> list[Path]:
    """The files of those names that are modules of ours."""
    return [path for path in map(_file_of, modules) if path]


@cache
def _file_of(module: str) -> Path | None:
    stem = _CHECKOUT.joinpath(*module.split("."))
    for path in (stem.with_suffix(".py"), stem / "__init__.py"):
        if path.is_file():
            return path
    return None


@cache
def _contents(path: Path) -> bytes:
    return path.read_bytes()
