"""Conventions that keep the code readable, and that ruff has no rule for."""

import ast
from pathlib import Path

from scripts import list_constants

ROOT = Path(__file__).parents[1]
FOLDERS = ("opperf_ml", "experiments", "examples", "scripts", "tests")
TREES = {
    path.relative_to(ROOT).as_posix(): ast.parse(path.read_text())
    for folder in FOLDERS
    for path in (ROOT / folder).rglob("*.py")
    if not path.name.startswith("released_program")  # Those are frozen.
}


def only_saves_lines(node):
    """True for `a, b = x, y`, unless a later value reads an earlier target, as in a swap."""
    match node:
        case ast.Assign(targets=[ast.Tuple(targets)], value=ast.Tuple(values)):
            assigned = set()
            for target, value in zip(targets, values, strict=False):
                if assigned & {ast.unparse(part) for part in ast.walk(value)}:
                    return False
                assigned.add(ast.unparse(target))
            return True
    return False


def test_the_rule_tells_packed_lines_from_swaps_and_unpacking():
    statements = ast.parse("a, b = 1, 2\na, b = b, a\na, b = pair()").body
    assert list(map(only_saves_lines, statements)) == [True, False, False]


def test_no_tuple_assignment_only_saves_lines():
    packed = [
        f"{file}:{node.lineno}"
        for file, tree in TREES.items()
        for node in ast.walk(tree)
        if only_saves_lines(node)
    ]
    assert packed == []


def test_every_declared_constant_is_where_the_list_finds_it():
    for file, tree in TREES.items():
        calls = [node for node in ast.walk(tree) if list_constants.is_declaration(node)]
        if file.startswith("opperf_ml/"):
            assert len(calls) == len(list(list_constants.declarations(tree))), file


def test_the_page_of_constants_is_current():
    advice = "run: python -m scripts.list_constants"
    assert list_constants.PAGE.read_text(encoding="utf-8") == list_constants.page_text(), advice
