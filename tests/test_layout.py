"""Imports go one way, the command only parses and prints, and the library names no flag."""

import ast
import graphlib
import re
from pathlib import Path

import opperf_ml
from opperf_ml.compiled.sources import reachable_files

PACKAGE = Path(opperf_ml.__file__).parent
# From the top down. A module belongs to the first line that matches, and imports from that line and those below.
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


def module_name(path):
    return ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__")


TREES = {module_name(path): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}


def imports(module):
    """Wherever they stand: in a function, or under TYPE_CHECKING."""
    found = set()
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), module
            names = [
                f"{node.module}.{each.name}" if hasattr(node, "module") else each.name
                for each in node.names
            ]
            for name in (
                name.removeprefix("opperf_ml.") for name in names if name.startswith("opperf_ml.")
            ):
                found.add(name if name in TREES else name.rpartition(".")[0] or "__init__")
    return found


def rank(module):
    return next(
        place
        for place, line in enumerate(ORDER)
        if any(f"{module}.".startswith(f"{each}.") for each in line.split())
    )


def test_imports_go_down_the_order():
    assert [
        (module, other)
        for module in TREES
        for other in imports(module)
        if rank(other) < rank(module)
    ] == []


def test_imports_form_no_cycle():
    graph = {module: imports(module) for module in TREES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(TREES)
    assert "query.bound_call" in graph["predict"]


def test_the_compile_cache_follows_every_import():
    for module in TREES.keys() - {"__init__"}:
        files = reachable_files([f"opperf_ml.{module}"])
        followed = {module_name(path) for path in files if path.suffix == ".py"}
        assert imports(module) <= followed, module


def test_the_command_touches_no_store_model_or_device():
    used = set().union(*(imports(module) for module in TREES if module.startswith("cli")))
    assert {
        name
        for name in used
        if re.match(
            r"data|importers|fitting|train$|bundle\.(?!calibration|timing)|measure.*(fleet|open)",
            name,
        )
    } == set()


def test_only_the_command_knows_of_flags():
    others = {"--head", "--profiling-database-path"}  # Ray's and msModeling's.
    for module, tree in TREES.items():
        if not module.startswith("cli") and module not in (
            "tracking.server",
            "engines.vllm",
            "engines.vllm_flags",
        ):
            source = ast.unparse(tree)
            assert (
                "argparse" not in source and set(re.findall(r"--[a-z][a-z-]+", source)) <= others
            ), module
