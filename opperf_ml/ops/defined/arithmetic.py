"""Parsing a formula into the steps of a program. No formula is ever executed as Python."""

import ast
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial, reduce

from opperf_ml.core.errors import DataError, ShapeError, nearest_name
from opperf_ml.core.fields import Field
from opperf_ml.ops.defined import program
from opperf_ml.ops.defined.program import Builder

MOST_CHARACTERS = 1000
MOST_PARTS = 200  # Names, numbers and operations, in one formula.

_OPERATIONS: dict[type, int] = {
    ast.Add: program.ADD,
    ast.Sub: program.SUBTRACT,
    ast.Mult: program.MULTIPLY,
    ast.Div: program.DIVIDE,
    ast.FloorDiv: program.FLOOR_DIVIDE,
    ast.Mod: program.REMAINDER,
    ast.Pow: program.POWER,
}
_FOLDS = {"min": program.LEAST, "max": program.GREATEST}
# A function of one value is an operation with a fixed second operand.
_UNARY = {
    "ceil": (program.CEIL_DIVIDE, 1),
    "floor": (program.FLOOR_DIVIDE, 1),
    "sqrt": (program.POWER, 0.5),
    "log2": (program.LOGARITHM, 2),
}
FUNCTIONS = ("cdiv", *_FOLDS, *_UNARY)
_ALLOWED = (
    "a formula has numbers, fields, + - * / // % **, comparisons, and, or, not, if and else,"
    f" and the functions {', '.join(FUNCTIONS)}"
)


def parse(text: str) -> ast.expr:
    """Return a formula's syntax tree, or raise a `DataError` if it is too large or has none."""
    if len(text) > MOST_CHARACTERS:
        raise DataError(f"it has {len(text):,} characters, and the limit is {MOST_CHARACTERS:,}")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python's advice is about code that will run.
            tree = ast.parse(" ".join(text.split()), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise DataError(f"{text!r:.80} is not arithmetic; {_ALLOWED}") from None
    parts = sum(isinstance(node, ast.expr) for node in ast.walk(tree))
    if parts > MOST_PARTS:
        raise DataError(
            f"it has {parts} names, numbers and operations, and the limit is {MOST_PARTS}"
        )
    return tree


def is_condition(tree: ast.expr) -> bool:
    """Say whether a formula is true or false, rather than a number."""
    is_negation = isinstance(tree, ast.UnaryOp) and isinstance(tree.op, ast.Not)
    return is_negation or isinstance(tree, ast.Compare | ast.BoolOp)


def addends(tree: ast.expr) -> list[ast.expr]:
    """Split a formula into parts that add up to it: `2 * (a + b)` gives `2 * a` and `2 * b`."""
    match tree:
        case ast.BinOp(left, ast.Add(), right):
            return addends(left) + addends(right)
        case ast.BinOp(left, ast.Mult() | ast.Div() as operator, right):
            left_parts = addends(left)
            if len(left_parts) > 1 or isinstance(operator, ast.Div):
                return [ast.BinOp(part, operator, right) for part in left_parts]
            return [ast.BinOp(left, operator, part) for part in addends(right)]
    return [tree]


def rounded_divisions(tree: ast.expr) -> list[tuple[ast.expr, ast.expr]]:
    """Return the size and the step of each `cdiv` that is a factor of the formula."""
    match tree:
        case ast.BinOp(left, ast.Mult(), right):
            return rounded_divisions(left) + rounded_divisions(right)
        case ast.Call(ast.Name("cdiv"), [size, step]):
            return [(size, step)]
    return []


@dataclass
class Scope:
    """The names that formulas may use, and the program that they add their steps to.

    Attributes:
        builder: Collects the steps.
        numbers: The register of each name that stands for a number.
        words: Each field whose values are words, with the register of its code.
    """

    builder: Builder
    numbers: dict[str, int] = field(default_factory=dict)
    words: dict[str, tuple[Field, int]] = field(default_factory=dict)

    def with_numbers(self, numbers: Mapping[str, int]) -> "Scope":
        """Return a scope of only these names, which adds to the same program."""
        return Scope(self.builder, dict(numbers))

    def register(self, tree: ast.expr) -> int:
        """Add a formula's steps, and return the register of its value. True is 1, and false 0."""
        step = self.builder.step
        match tree:
            case ast.Constant(int() | float() as value) if abs(value) <= program.LARGEST:
                return self.builder.constant(value)
            case ast.Name(name):
                return self._number(name)
            case ast.BinOp(left, operator, right) if type(operator) in _OPERATIONS:
                return step(_OPERATIONS[type(operator)], self.register(left), self.register(right))
            case ast.UnaryOp(ast.USub(), operand):
                return step(program.SUBTRACT, self.builder.constant(0), self.register(operand))
            case ast.UnaryOp(ast.Not(), operand):
                return self._negation(self.register(operand))
            case ast.BoolOp(operator, operands):
                return self._joined(operator, operands)
            case ast.Compare(left, operators, others):
                links = map(self._comparison, [left, *others], operators, others)
                return reduce(partial(step, program.LEAST), links)
            case ast.IfExp(condition, if_true, if_false):
                return self._choice(condition, if_true, if_false)
            case ast.Call(ast.Name(name), arguments, []) if name in FUNCTIONS:
                return self._call(name, arguments)
        raise DataError(f"{ast.unparse(tree)!r:.80} is not allowed; {_ALLOWED}")

    def _number(self, name: str) -> int:
        if name in self.numbers:
            return self.numbers[name]
        if name in self.words:
            word_field, _ = self.words[name]
            example = f'{name} == "{word_field.decode(0)}"'
            raise DataError(f"{name} is a word, so it can only be compared, as in {example}")
        known = [*self.numbers, *self.words]
        raise DataError(
            f"{name!r:.60} is no field (nearest: {nearest_name(name, known)});"
            f" the names are {', '.join(known)}"
        )

    def _negation(self, register: int) -> int:
        return self.builder.step(program.EQUAL, register, self.builder.constant(0))

    def _joined(self, operator: ast.boolop, operands: list[ast.expr]) -> int:
        """`and` is false if any operand is false, and `or` only if all are."""
        fold = program.GREATEST if isinstance(operator, ast.And) else program.LEAST
        are_false = [self._negation(self.register(operand)) for operand in operands]
        return self._negation(reduce(partial(self.builder.step, fold), are_false))

    def _choice(self, condition: ast.expr, if_true: ast.expr, if_false: ast.expr) -> int:
        """Both sides are worked out, and the other is multiplied by 0. It is finite, as all are."""
        step = self.builder.step
        is_false = self._negation(self.register(condition))
        return step(
            program.ADD,
            step(program.MULTIPLY, self._negation(is_false), self.register(if_true)),
            step(program.MULTIPLY, is_false, self.register(if_false)),
        )

    def _comparison(self, left: ast.expr, operator: ast.cmpop, right: ast.expr) -> int:
        step = self.builder.step
        match operator:
            case ast.Eq():
                return step(program.EQUAL, *self._equality_operands(left, right))
            case ast.NotEq():
                return self._negation(self._comparison(left, ast.Eq(), right))
            case ast.Lt():
                return step(program.BELOW, self.register(left), self.register(right))
            case ast.Gt():
                return self._comparison(right, ast.Lt(), left)
            case ast.LtE():
                return self._negation(self._comparison(right, ast.Lt(), left))
            case ast.GtE():
                return self._negation(self._comparison(left, ast.Lt(), right))
        raise DataError("the comparisons are == != < <= > and >=")

    def _equality_operands(self, left: ast.expr, right: ast.expr) -> tuple[int, int]:
        """A word is compared by its code."""
        match left, right:
            case (ast.Name(name), ast.Constant(str(word))) | (
                ast.Constant(str(word)),
                ast.Name(name),
            ) if name in self.words:
                word_field, register = self.words[name]
                try:
                    return register, self.builder.constant(word_field.encode(word))
                except ShapeError as error:
                    raise DataError(str(error)) from None
        return self.register(left), self.register(right)

    def _call(self, name: str, arguments: list[ast.expr]) -> int:
        step = self.builder.step
        registers = [self.register(argument) for argument in arguments]
        if name in _UNARY and len(registers) == 1:
            operation, operand = _UNARY[name]
            return step(operation, registers[0], self.builder.constant(operand))
        if name == "cdiv" and len(registers) == 2:
            return step(program.CEIL_DIVIDE, *registers)
        if name in _FOLDS and len(registers) >= 2:
            return reduce(partial(step, _FOLDS[name]), registers)
        wanted = "one value" if name in _UNARY else "two values"
        raise DataError(f"{name} takes {wanted}, and has {len(registers)}")
