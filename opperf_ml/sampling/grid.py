"""Shapes to measure: candidates from the theory grid, and dense held-out sweeps."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from opperf_ml.core.errors import ShapeError
from opperf_ml.hardware import Hardware
from opperf_ml.ops import Family, Shape

UNALIGNED_SHARE = 0.25
DRAWS = 6000


def candidates(
    family: Family,
    hardware: Hardware,
    seed: int,
    fixed: Mapping[str, Any] | None = None,
    draws: int = DRAWS,
) -> list[Shape]:
    """Distinct valid shapes of the grid, with `fixed` fields (a dtype, say) set. A quarter are unaligned neighbours."""
    rng = np.random.default_rng(seed)
    columns = family.grid(rng, draws)
    moved = rng.random(draws) < UNALIGNED_SHARE
    factors = _neighbour_factors(
        rng, draws
    )  # One factor a shape, so that lengths that were equal stay equal.
    for name in family.tokens:
        columns[name] = np.where(moved, _neighbours(columns[name], factors), columns[name])
    return _distinct(family, _valid_shapes(family, hardware, columns, fixed or {}))


def holdout_sweeps(
    family: Family,
    hardware: Hardware,
    allowed: Callable[[Sequence[Shape]], Sequence[bool]],
    fixed: Mapping[str, Any] | None = None,
    sweeps: int = 4,
    anchors: Sequence[Shape] = (),
) -> list[Shape]:
    """Whole sweeps along `family.sweep`, unaligned values included, at several settings of the other fields.

    They depend on no seed, so runs are scored on the same shapes. The caller must keep them out of training.
    `allowed` says which shapes of a batch the device can run. `anchors` are the settings to choose from, the preferred
    first; by default they are drawn from the grid.
    """
    rng = np.random.default_rng(2**31 - 1)
    values = np.array(family.sweep_values)
    if family.sweep in family.tokens:
        values = np.union1d(values, _neighbours(values, _neighbour_factors(rng, len(values))))
    else:
        values = (
            values * 3 // 2
        )  # Between the grid's own values, of which training could spare no whole line.

    def runnable(anchors: Sequence[Shape], points: np.ndarray) -> list[list[Shape]]:
        lines = [_line(family, hardware, anchor, points) for anchor in anchors]
        verdicts = iter(allowed([shape for line in lines for shape in line]))
        return [[shape for shape in line if next(verdicts)] for line in lines]

    by_line = {
        family.key({**shape, **dict.fromkeys(_tied(family, shape), 0)}): shape for shape in anchors
    }
    anchors = list(by_line.values())[:400] or list(
        _valid_shapes(family, hardware, family.grid(rng, 400), fixed or {})
    )
    lengths: dict[str, list[tuple[Shape, int]]] = {}
    for anchor, outline in zip(
        anchors, runnable(anchors, values[:: max(len(values) // 8, 1)]), strict=True
    ):
        if outline:
            lengths.setdefault(family.regime(outline[-1]), []).append((anchor, len(outline)))
    turns = -(-sweeps // max(len(lengths), 1))
    chosen = [anchor for group in lengths.values() for anchor in _far_reaching(group)[:turns]]
    return _distinct(family, (shape for line in runnable(chosen, values) for shape in line))


def _tied(family: Family, anchor: Shape) -> list[str]:
    """The fields that a sweep moves. A prompt's query grows with its context."""
    return [
        family.sweep,
        *(name for name in family.tokens if anchor[name] == anchor[family.sweep] > 1),
    ]


def _line(family: Family, hardware: Hardware, anchor: Shape, values: np.ndarray) -> list[Shape]:
    columns = dict.fromkeys(_tied(family, anchor), values)
    rest = {name: value for name, value in anchor.items() if name not in columns}
    return list(_valid_shapes(family, hardware, columns, rest))


def _far_reaching(lengths: list[tuple[Shape, int]]) -> list[Shape]:
    """Those that the device can run most of, in the order drawn: the very longest would all be tiny shapes."""
    longest = max(length for _, length in lengths)
    return [anchor for anchor, length in lengths if length >= 0.7 * longest]


def _neighbour_factors(rng: np.random.Generator, count: int) -> np.ndarray:
    return np.exp(rng.uniform(-0.35, 0.35, count))


def _neighbours(values: np.ndarray, factors: np.ndarray) -> np.ndarray:
    return np.maximum(np.rint(values * factors), 1).astype(np.int64)


def _valid_shapes(
    family: Family, hardware: Hardware, columns: Mapping[str, np.ndarray], fixed: Mapping[str, Any]
) -> Iterator[Shape]:
    for name, value in family.named(fixed).items():
        family.fields[family.names.index(name)].encode(
            value
        )  # A bad fixed value is an error, not an empty grid.
    for values in dict.fromkeys(
        zip(*(column.tolist() for column in columns.values()), strict=True)
    ):
        try:
            yield family.shape({**dict(zip(columns, values, strict=True)), **fixed}, hardware)
        except ShapeError:
            continue  # The product of the axes holds invalid shapes, such as heads that do not divide.


def _distinct(family: Family, shapes: Iterator[Shape]) -> list[Shape]:
    return list({family.key(shape): shape for shape in shapes}.values())
