"""Recorded values of every work term and feature, and mutants that show what those records cover.

A case is an op, a chip, a shape and the values that it gave. A mutant is a copy of the families'
code with one constant changed.
"""

import ast
import builtins
import gzip
import json
import math
import types
from functools import cache
from pathlib import Path
from typing import NamedTuple

import opperf_ml
from opperf_ml.hardware import Hardware

PACKAGE = Path(opperf_ml.__file__).parent
FIXTURES = Path(__file__).parents[1] / "fixtures"


def _read_sources():
    sources = {}
    for folder in ("ops", "tiling"):
        for path in sorted((PACKAGE / folder).glob("*.py")):
            if path.stem not in ("__init__", "family"):
                sources[f"opperf_ml.{folder}.{path.stem}"] = path.read_text()
    return sources


SOURCES = _read_sources()  # By module.


class Constant(NamedTuple):
    owner: str  # The function or global that holds it.
    value: float
    place: int  # In `ast.walk` of its module.

    def __str__(self):
        return f"{self.owner}: {self.value}"


@cache
def recorded():
    """Every recorded case."""
    cases = []
    for path in sorted(FIXTURES.glob("formulas-*.json.gz")):
        contents = json.loads(gzip.decompress(path.read_bytes()))
        chips = {
            name: Hardware.from_mapping(figures, name)
            for name, figures in contents["chips"].items()
        }
        cases += [case | {"chip": chips[case["chip"]]} for case in contents["cases"]]
    return cases


def values(family, chip, shape):
    """The regime, least work, terms and features that today's code gives, by name."""
    record = family.as_record(family.shape(shape, chip))
    terms, features = family.describe(record, chip.chip())
    flops, moved = family.work(record)
    numbers = {"flops": flops, "bytes": moved} | terms._asdict() | features._asdict()
    regime = family.regime(family.decode(record))
    return {"regime": regime} | {name: float(number) for name, number in numbers.items()}


def differences(family, case):
    """The recorded and the present value of each name of a case that has changed."""
    present = values(family, case["chip"], case["shape"])
    return {
        name: (value, present.get(name))
        for name, value in case["values"].items()
        if not _agree(value, present.get(name))
    }


def _agree(value, present):
    if isinstance(present, float):
        return math.isclose(present, value)
    return present == value


def first_difference(families, cases):
    """The first case on which these families give other values or fail, if there is one."""
    for case in cases:
        try:
            if case["op"] in families and differences(families[case["op"]], case):
                return case
        except (ArithmeticError, IndexError, TypeError, ValueError):
            return case
    return None


def constants(module):
    """The numbers in a module's compiled functions, and in the globals that compiled code reads."""
    tree = ast.parse(SOURCES[module])
    places = {node: place for place, node in enumerate(ast.walk(tree))}
    numbers = []
    for owner, statement in _compiled_statements(tree).items():
        for node in ast.walk(statement):
            if isinstance(node, ast.Constant) and type(node.value) in (int, float):
                numbers.append(Constant(owner, node.value, places[node]))
    return numbers


def _compiled_statements(tree):
    """By name, the compiled functions and the globals that they depend on, however indirectly."""
    statements = {}
    read = _names_in_compiled_code()
    for node in tree.body:
        # A broken rule gives no values to record.
        if _is_compiled(node) and "broken" not in node.name:
            statements[node.name] = node
    read_here = set().union(*map(_names_in, statements.values()))
    for node in reversed(tree.body):  # A global can depend only on earlier ones.
        if not isinstance(node, ast.Assign):
            continue
        name = node.targets[0].id
        if name in read_here or (name in read and not name.startswith("_")):
            statements[name] = node
            read_here |= _names_in(node)
    return statements


@cache
def _names_in_compiled_code():
    names = set()
    for source in SOURCES.values():
        for function in filter(_is_compiled, ast.parse(source).body):
            names |= _names_in(function)
    return names


def _is_compiled(node):
    return isinstance(node, ast.FunctionDef) and bool(node.decorator_list)


def _names_in(statement):
    return {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}


def mutated_families(module, constant):
    """By name, the families that import `module`, built afresh with that constant changed."""
    tree = ast.parse(SOURCES[module])
    node = list(ast.walk(tree))[constant.place]
    node.value = 2 * node.value or 1
    mutant = _Mutant(module, compile(tree, module, "exec"))
    users = [name for name in SOURCES if mutant.affects(name) and "\nFAMILY = " in SOURCES[name]]
    families = [mutant.load(name).FAMILY for name in users]
    return {family.name: family for family in families}


class _Mutant:
    """Private copies of a changed module and of all that import it. Nothing in them is compiled."""

    def __init__(self, module, code):
        self._module = module
        self._code = code
        self._loaded = {}

    def affects(self, name):
        return name in SOURCES and self._module in _imported(name)

    def load(self, name):
        if name not in self._loaded:
            self._loaded[name] = types.ModuleType(name)
            namespace = vars(self._loaded[name])
            namespace["__builtins__"] = vars(builtins) | {"__import__": self._import}
            exec(self._code if name == self._module else _code(name), namespace)
        return self._loaded[name]

    def _import(self, name, _globals=None, _locals=None, names=(), level=0):
        if name.endswith(".jit"):
            return types.SimpleNamespace(jitable=lambda function: function)
        if self.affects(name):
            return self.load(name)
        if name == "opperf_ml.ops":
            modules = {child: self._import(f"{name}.{child}", names=["*"]) for child in names}
            return types.SimpleNamespace(**modules)
        return __import__(name, fromlist=names)


@cache
def _code(module):
    return compile(SOURCES[module], module, "exec")


@cache
def _imported(module):
    """The module itself, and every tiler and family that it imports, however indirectly."""
    direct = set()
    for node in ast.walk(ast.parse(SOURCES[module])):
        if isinstance(node, ast.ImportFrom):
            direct.add(node.module)
            direct.update(f"{node.module}.{alias.name}" for alias in node.names)
    return {module}.union(*map(_imported, direct & SOURCES.keys()))
