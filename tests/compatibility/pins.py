"""Recorded values of every work term and feature, and copies of their code with one constant changed."""

import ast
import builtins
import gzip
import json
import math
import types
from functools import cache
from pathlib import Path

import opperf_ml
from opperf_ml.hardware import Hardware

PACKAGE = Path(opperf_ml.__file__).parent
FIXTURES = Path(__file__).parents[1] / "fixtures"
SOURCES = {
    f"opperf_ml.{path.parent.name}.{path.stem}": path.read_text()
    for folder in ("ops", "tiling")
    for path in sorted((PACKAGE / folder).glob("*.py"))
    if path.stem not in ("__init__", "family")
}


@cache
def recorded():
    """Each case is an op, a chip, a shape and the values that it gave."""
    cases = []
    for path in sorted(FIXTURES.glob("formulas-*.json.gz")):
        contents = json.loads(gzip.decompress(path.read_bytes()))
        chips = {
            name: Hardware.from_mapping(figures, name)
            for name, figures in contents["chips"].items()
        }
        cases += [{**case, "chip": chips[case["chip"]]} for case in contents["cases"]]
    return cases


def values(family, chip, shape):
    record = family.as_record(family.shape(shape, chip))
    terms, features = family.describe(record, chip.chip())
    flops, moved = family.work(record)
    named = {"flops": flops, "bytes": moved, **terms._asdict(), **features._asdict()}
    return {
        "regime": family.regime(family.decode(record)),
        **{name: float(v) for name, v in named.items()},
    }


def differences(family, case):
    now = values(family, case["chip"], case["shape"])
    return {
        name: (then, now.get(name))
        for name, then in case["values"].items()
        if not (
            now.get(name) == then
            or (name in now and name != "regime" and math.isclose(now[name], then))
        )
    }


def constants(module):
    """The numbers in a module's compiled functions, and in the globals that they read: (owner, place in the walk)."""
    tree = ast.parse(SOURCES[module])
    compiled = [
        node for node in tree.body if isinstance(node, ast.FunctionDef) and node.decorator_list
    ]
    read = {each.id for node in compiled for each in ast.walk(node) if isinstance(each, ast.Name)}
    owners = {node: node.name for node in compiled if "broken" not in node.name}
    for node in tree.body:
        if isinstance(node, ast.Assign) and getattr(node.targets[0], "id", None) in read:
            owners[node] = node.targets[0].id
    places = {node: place for place, node in enumerate(ast.walk(tree))}
    return [
        (f"{name}: {each.value}", places[each])
        for node, name in owners.items()
        for each in ast.walk(node)
        if isinstance(each, ast.Constant) and type(each.value) in (int, float)
    ]


def mutated_families(module, place):
    """By name, the families that import `module`, built afresh with one of its constants changed."""
    tree = ast.parse(SOURCES[module])
    constant = list(ast.walk(tree))[place]
    constant.value = 2 * constant.value or 1
    mutant, loaded = compile(tree, module, "exec"), {}

    def load(name):
        if name not in loaded:
            loaded[name] = types.ModuleType(name)
            vars(loaded[name])["__builtins__"] = {**vars(builtins), "__import__": import_mutant}
            exec(mutant if name == module else _code(name), vars(loaded[name]))
        return loaded[name]

    def import_mutant(name, _globals=None, _locals=None, names=(), level=0):
        if name.endswith(".jit"):
            return types.SimpleNamespace(jitable=lambda function: function)
        if name in SOURCES and module in _imported(name):
            return load(name)
        if name == "opperf_ml.ops":
            return types.SimpleNamespace(
                **{each: import_mutant(f"{name}.{each}", names=["*"]) for each in names}
            )
        return __import__(name, fromlist=names)

    users = [
        load(name)
        for name in SOURCES
        if module in _imported(name) and "\nFAMILY = " in SOURCES[name]
    ]
    return {each.FAMILY.name: each.FAMILY for each in users}


def first_difference(families, cases):
    for case in cases:
        try:
            if case["op"] in families and differences(families[case["op"]], case):
                return case
        except (ArithmeticError, IndexError, TypeError, ValueError):
            return case
    return None


@cache
def _code(module):
    return compile(SOURCES[module], module, "exec")


@cache
def _imported(module):
    """The module itself, and every tiler and family that it imports, however indirectly."""
    direct = set()
    for node in ast.walk(ast.parse(SOURCES[module])):
        if isinstance(node, ast.ImportFrom):
            direct |= {node.module, *(f"{node.module}.{each.name}" for each in node.names)}
    return {module}.union(*map(_imported, direct & SOURCES.keys()))
