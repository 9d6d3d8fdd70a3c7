"""Arithmetic as a list of steps, and the one interpreter that runs any such list.

Step number i leaves its result in register i, and may read any earlier register. A program has no
jump and no loop, so it always ends, and every result is finite.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from opperf_ml.compiled.jit import CFunction, compile_now, jitable
from opperf_ml.compiled.pointers import C_FUNCTION, doubles, load, stack_doubles
from opperf_ml.hardware.profile import Chip

MOST_STEPS = 400
LARGEST = 1e30  # Results are cut off here, which single precision still holds.
NO_FIELD = -1

# These take `left` as a number: a place in the shape, a place in the chip, or the value itself.
FIELD, CHIP, CONSTANT = range(3)
LOOKUP = 3  # The entry, by register `left`, of the table that starts at place `right`.
# The rest take two registers.
ADD, SUBTRACT, MULTIPLY, DIVIDE, FLOOR_DIVIDE, CEIL_DIVIDE, REMAINDER = range(4, 11)
POWER, LOGARITHM, LEAST, GREATEST, BELOW, EQUAL, ALIGNMENT = range(11, 18)

_CHIP_FIGURES = len(Chip._fields)


class Step(NamedTuple):
    operation: float
    left: float
    right: float


class _Header(NamedTuple):
    """The start of a packed program. The outputs' registers follow, then steps, then tables."""

    output_count: float
    step_count: float
    regime_field: float  # The field whose code is a shape's regime, or NO_FIELD.


_HEADER_SIZE = len(_Header._fields)
_STEP_SIZE = len(Step._fields)


@jitable
def _apply(operation: int, left: Any, right: Any) -> Any:
    """Apply an operation to two numbers, or in plain Python to two arrays."""
    if operation == MULTIPLY:
        return left * right
    if operation == ADD:
        return left + right
    if operation == SUBTRACT:
        return left - right
    if operation == DIVIDE:
        return left / right
    if operation == GREATEST:
        return np.maximum(left, right)
    if operation == LEAST:
        return np.minimum(left, right)
    if operation == CEIL_DIVIDE:
        return np.ceil(left / right)
    if operation == FLOOR_DIVIDE:
        return np.floor(left / right)
    if operation == REMAINDER:
        return left - right * np.floor(left / right)
    if operation == BELOW:
        return 1.0 * (left < right)
    if operation == EQUAL:
        return 1.0 * (left == right)
    if operation == POWER:
        return left**right
    if operation == LOGARITHM:
        return np.log2(left) / np.log2(right)
    bits = np.int64(left) | np.int64(right)
    return 1.0 * (bits & -bits)  # The largest power of two, up to `right`, that divides `left`.


@jitable
def _finite(value: Any) -> Any:
    """Cut a value off at `LARGEST`. NaN becomes the most negative value."""
    return np.fmin(np.fmax(value, -LARGEST), LARGEST)


@dataclass(frozen=True)
class Program:
    """Steps, the registers that hold their outputs, and the tables that they look values up in."""

    steps: tuple[Step, ...]
    outputs: tuple[int, ...]
    tables: tuple[float, ...]

    def run(self, codes: Any, chip: Sequence[float] = ()) -> list[Any]:
        """Return the outputs for one shape's codes, or an array of each for rows of codes."""
        by_field = np.asarray(codes, np.float64).T
        zero = 0 * by_field[0]  # Adding it gives a constant the dimensions of the others.
        registers: list[Any] = []
        with np.errstate(all="ignore"):
            for operation, left, right in self.steps:
                if operation == FIELD:
                    value = by_field[int(left)]
                elif operation == CHIP:
                    value = zero + chip[int(left)]
                elif operation == CONSTANT:
                    value = zero + left
                elif operation == LOOKUP:
                    value = np.take(self.tables, np.int64(registers[int(left)] + right))
                else:
                    operands = (registers[int(left)], registers[int(right)])
                    value = _finite(_apply(int(operation), *operands))
                registers.append(value)
        return [registers[output] for output in self.outputs]

    def packed(self, regime_field: int) -> tuple[float, ...]:
        """Lay the program out as the compiled interpreter reads it."""
        header = _Header(len(self.outputs), len(self.steps), regime_field)
        return tuple(map(float, (*header, *self.outputs, *np.ravel(self.steps), *self.tables)))


class Builder:
    """Collects steps. Each method returns a register, and the same step is never added twice."""

    def __init__(self) -> None:
        self._registers: dict[Step, int] = {}
        self._tables: list[float] = []

    def step(self, operation: int, left: float, right: float = 0) -> int:
        return self._registers.setdefault(Step(operation, left, right), len(self._registers))

    def constant(self, value: float) -> int:
        return self.step(CONSTANT, float(value))

    def lookup(self, index: int, table: Sequence[float]) -> int:
        """The entry of `table` that the register `index` names."""
        start = len(self._tables)
        self._tables += map(float, table)
        return self.step(LOOKUP, index, start)

    def program(self, outputs: Sequence[int]) -> Program:
        """Make a program of only those steps that the outputs need."""
        steps = list(self._registers)
        needed = set(outputs)
        for register in reversed(range(len(steps))):
            if register in needed:
                needed.update(_registers_read(steps[register]).values())
        new_places = {register: place for place, register in enumerate(sorted(needed))}
        kept = []
        for register in new_places:
            read = _registers_read(steps[register])
            moved = {side: new_places[operand] for side, operand in read.items()}
            kept.append(steps[register]._replace(**moved))
        moved_outputs = tuple(new_places[output] for output in outputs)
        return Program(tuple(kept), moved_outputs, tuple(self._tables))


def _registers_read(step: Step) -> dict[str, int]:
    if step.operation < LOOKUP:
        return {}
    if step.operation == LOOKUP:
        return {"left": int(step.left)}
    return {"left": int(step.left), "right": int(step.right)}


def _interpret(codes: Any, figures: Any, output: Any) -> int:
    """Do as `Program.run`, for the packed program that follows the chip's figures."""
    header = load(_Header, doubles(figures, _CHIP_FIGURES), 0)
    outputs = doubles(figures, _CHIP_FIGURES + _HEADER_SIZE)
    steps = doubles(outputs, int(header.output_count))
    tables = doubles(steps, int(header.step_count) * _STEP_SIZE)
    registers = stack_doubles(MOST_STEPS)
    for register in range(int(header.step_count)):
        step = load(Step, steps, register)
        operation = int(step.operation)
        if operation > LOOKUP:
            left = registers[int(step.left)]
            value = _finite(_apply(operation, left, registers[int(step.right)]))
        elif operation == CONSTANT:
            value = step.left
        elif operation == FIELD:
            value = codes[int(step.left)]
        elif operation == CHIP:
            value = figures[int(step.left)]
        else:
            value = tables[int(registers[int(step.left)] + step.right)]
        registers[register] = value
    for index in range(int(header.output_count)):
        output[index] = registers[int(outputs[index])]
    return 0 if header.regime_field == NO_FIELD else int(codes[int(header.regime_field)])


@cache
def interpreter() -> CFunction:
    """Compile the interpreter, as a C function that stands in for a family's `features.kernel`."""
    return compile_now(_interpret, C_FUNCTION, as_c=True)
