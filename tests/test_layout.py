"""Imports go one way, the command only parses and prints, and the library names no flag."""

import ast
import graphlib
import re
from functools import cache
from pathlib import Path

import opperf_ml
from opperf_ml.compiled.sources import reachable_files

PACKAGE = Path(opperf_ml.__file__).parent
# From the top down. A module belongs to the first line that matches it, and may import from that
# line and those below.
ORDER = [
    "__main__ __init__",
    "cli",
    "workflows",
    "measure.run",
    "measure",
    "sampler",
    "sampling",
    "train",
    "fitting",
    "engines",
    "simulation",
    "exporters",
    "step",
    "tracking",
    "plots",
    "predict",
    "query",
    "bundle",
    "importers",
    "data",
    "llm",
    "features",
    "ops",
    "tiling",
    "hardware",
    "compiled",
    "core version",
]
# These read or write the command lines of other programs.
KNOW_OTHERS_FLAGS = (
    "tracking.server",
    "engines.vllm",
    "llm.backends",
    "llm.launch",
    "importers.launch_lines",
)
# These write whole commands of ours, which are the same to a caller in Python.
WRITES_OUR_COMMAND = ("query.unmeasured", "workflows._plan.measuring")
# Of Ray, msModeling, hf and vLLM.
OTHERS_FLAGS = {"--head", "--profiling-database-path", "--include", "--save-detailed"}


def module_name(path):
    return ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__")


TREES = {module_name(path): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}


def imported_names(tree):
    """Wherever they stand: in a function, or under TYPE_CHECKING."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "the compile cache follows only absolute imports"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@cache
def imports(module):
    modules = set()
    for full_name in imported_names(TREES[module]):
        package, _, name = full_name.partition(".")
        if package == "opperf_ml" and name:
            parent, _, _ = name.rpartition(".")
            modules.add(name if name in TREES else parent or "__init__")
    return modules


def is_within(module, packages):
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


def rank(module):
    return next(place for place, line in enumerate(ORDER) if is_within(module, line.split()))


def test_imports_go_down_the_order():
    edges = [(module, imported) for module in TREES for imported in imports(module)]
    assert [(module, imported) for module, imported in edges if rank(imported) < rank(module)] == []


def test_imports_form_no_cycle():
    graph = {module: imports(module) for module in TREES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(TREES)
    assert "query.bound_call" in graph["predict"]


def test_the_compile_cache_follows_every_import():
    modules = [module for module in TREES if rank(module) >= rank("step")]  # None above compiles.
    for module in modules:
        files = reachable_files([f"opperf_ml.{module}"])
        followed = {module_name(path) for path in files if path.suffix == ".py"}
        assert imports(module) <= followed, module


def test_the_command_touches_no_store_model_or_device():
    forbidden = re.compile(
        r"data|importers|fitting|train$|bundle\.(?!calibration|timing)|measure.*(fleet|open)"
    )
    used = set().union(*(imports(module) for module in TREES if is_within(module, ["cli"])))
    assert list(filter(forbidden.match, used)) == []


def test_only_the_command_knows_of_flags():
    for module, tree in TREES.items():
        if not module.startswith(("cli", *WRITES_OUR_COMMAND, *KNOW_OTHERS_FLAGS)):
            source = re.sub(r"(>>>|\.\.\.) .*", "", ast.unparse(tree))  # Less its examples.
            assert "argparse" not in source, module
            assert set(re.findall(r"--[a-z][a-z-]+", source)) <= OTHERS_FLAGS, module


def test_the_compile_cache_of_a_query_depends_on_no_module_above_it():
    files = reachable_files(["opperf_ml.query.entry_points"])
    modules = [module_name(path) for path in files if path.suffix == ".py"]
    assert min(map(rank, modules)) == rank("query")
