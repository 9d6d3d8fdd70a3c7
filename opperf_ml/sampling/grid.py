"""Shapes to measure: candidates from the theory grid, and dense held-out sweeps.

An op's theory grid is the product of the values that its fields take in real models, and of those
at which its kernels are expected to change. It is too large to list, so shapes are drawn from it.

A *problem* is a shape of a defined op without its variant.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from opperf_ml.core.constants import assumed
from opperf_ml.core.errors import ShapeError
from opperf_ml.core.rounding import ceil_div
from opperf_ml.hardware import Hardware
from opperf_ml.ops import Family, Shape
from opperf_ml.ops.defined.family import DefinedFamily

DRAWS = 6000
UNALIGNED_SHARE = assumed(
    0.25, "Schedulers make any count of tokens, so a quarter of the candidates lie off the grid."
)
_NEIGHBOUR_LOG_RANGE = assumed(
    0.35, "A neighbour within a factor of 1.4 either way can reach any size between powers of two."
)
_SWEEP_SEED = 2**31 - 1
_MOST_ANCHORS = 400
_OUTLINE_POINTS = 8
_FAR_REACHING_SHARE = 0.7
_LEAST_PROBLEMS = 300
_MOST_VARIANTS = 64  # Of one problem, among the candidates.
_MOST_HELD_OUT_VARIANTS = 24  # Of one problem.
_LEAST_HELD_OUT_PROBLEMS = 3
_MOST_HELD_OUT_SHAPES = 200
_HELD_OUT_ONE_IN = 4  # Of the problems at most, where the grid is small.

# Says for each shape of a batch whether the device can run it.
Allowed = Callable[[Sequence[Shape]], Sequence[bool]]


class _Reach(NamedTuple):
    """How much of the sweep through an anchor the device can run."""

    anchor: Shape
    points: int


def candidates(
    family: Family,
    hardware: Hardware,
    seed: int,
    fixed: Mapping[str, object] | None = None,
    draws: int = DRAWS,
) -> list[Shape]:
    """Distinct valid shapes of the grid, with the `fixed` fields, such as a dtype, set.

    In a quarter of them, the counts of tokens are moved to unaligned neighbours. A defined op's
    problems come in all of their variants, or in many, so that a sampler can compare those.
    """
    rng = np.random.default_rng(seed)
    if isinstance(family, DefinedFamily):
        count = max(draws // min(len(family.domain.variants), _MOST_VARIANTS), _LEAST_PROBLEMS)
        problems = _draw_problems(family, hardware, rng, fixed or {}, count, _MOST_VARIANTS)
        return list(chain.from_iterable(problems))
    return _draw(family, hardware, rng, fixed or {}, draws)


def _draw(
    family: Family,
    hardware: Hardware,
    rng: np.random.Generator,
    fixed: Mapping[str, object],
    draws: int,
) -> list[Shape]:
    columns = family.grid(rng, draws)
    is_moved = rng.random(draws) < UNALIGNED_SHARE
    # One factor for each shape, so that lengths that were equal stay equal.
    factors = _neighbour_factors(rng, draws)
    for name in family.tokens:
        columns[name] = np.where(is_moved, _neighbours(columns[name], factors), columns[name])
    return _distinct(family, _valid_shapes(family, hardware, columns, fixed))


def _draw_problems(
    family: DefinedFamily,
    hardware: Hardware,
    rng: np.random.Generator,
    fixed: Mapping[str, object],
    draws: int,
    most_variants: int,
) -> list[list[Shape]]:
    """Draw distinct problems, and give for each its shapes in the variants that may run it."""
    drawn = _draw(family, hardware, rng, fixed, draws)
    problems = []
    for shape in {family.problem_key(shape): shape for shape in drawn}.values():
        codes = family.domain.with_variants(family.encode([shape]))
        codes = codes[family.domain.is_samplable(codes)]
        if len(codes):
            problems.append(list(map(family.decode, rng.permutation(codes)[:most_variants])))
    return problems


def holdout_problems(
    family: DefinedFamily,
    hardware: Hardware,
    allowed: Allowed,
    fixed: Mapping[str, object],
    budget: int,
) -> list[Shape]:
    """What a defined op is scored on, in place of sweeps: some problems, each in many variants.

    They come to about half of the training `budget`. Like sweeps, they depend on no seed.
    """
    rng = np.random.default_rng(_SWEEP_SEED)
    drawn = _draw_problems(family, hardware, rng, fixed, _MOST_ANCHORS, _MOST_HELD_OUT_VARIANTS)
    verdicts = iter(allowed(list(chain.from_iterable(drawn))))
    runnable = [[shape for shape in shapes if next(verdicts)] for shapes in drawn]
    problems = list(filter(None, runnable))

    variants = min(len(family.domain.variants), _MOST_HELD_OUT_VARIANTS)
    count = max(min(budget // 2, _MOST_HELD_OUT_SHAPES) // variants, _LEAST_HELD_OUT_PROBLEMS)
    return list(chain.from_iterable(problems[: min(count, len(problems) // _HELD_OUT_ONE_IN)]))


def holdout_sweeps(
    family: Family,
    hardware: Hardware,
    allowed: Allowed,
    fixed: Mapping[str, object] | None = None,
    sweeps: int = 4,
    anchors: Sequence[Shape] = (),
) -> list[Shape]:
    """Whole sweeps along `family.sweep`, unaligned values included, to score a model on.

    They depend on no seed, so that all runs are scored on the same shapes. The caller must keep
    them out of training.

    Args:
        family: The op.
        hardware: The chip.
        allowed: Says which shapes of a batch the device can run.
        fixed: Fields to set in the anchors that are drawn from the grid.
        sweeps: How many sweeps are wanted. Every regime gets an equal number, rounded up.
        anchors: The settings of the other fields to choose from, with the preferred ones first.
            By default they are drawn from the grid.
    """
    rng = np.random.default_rng(_SWEEP_SEED)
    values = _sweep_values(family, rng)
    anchors = _one_per_sweep(family, anchors)[:_MOST_ANCHORS]
    if not anchors:
        columns = family.grid(rng, _MOST_ANCHORS)
        anchors = list(_valid_shapes(family, hardware, columns, fixed or {}))

    # A few of the values are enough to show how far each anchor's sweep can be run.
    stride = max(len(values) // _OUTLINE_POINTS, 1)
    outlines = _runnable_sweeps(family, hardware, allowed, anchors, values[::stride])
    chosen = _choose_anchors(family, anchors, outlines, sweeps)
    shapes = []
    for sweep in _runnable_sweeps(family, hardware, allowed, chosen, values):
        shapes += sweep
    return _distinct(family, shapes)


def _sweep_values(family: Family, rng: np.random.Generator) -> np.ndarray:
    values = np.array(family.sweep_values)
    if family.sweep in family.tokens:
        return np.union1d(values, _neighbours(values, _neighbour_factors(rng, len(values))))
    # These lie between the grid's own values, of which training could spare no whole line.
    return values * 3 // 2


def _one_per_sweep(family: Family, anchors: Sequence[Shape]) -> list[Shape]:
    """The anchors, without those that differ from another only in what a sweep moves."""
    by_sweep = {}
    for anchor in anchors:
        unswept = anchor | dict.fromkeys(_swept_fields(family, anchor), 0)
        by_sweep[family.key(unswept)] = anchor
    return list(by_sweep.values())


def _swept_fields(family: Family, anchor: Shape) -> list[str]:
    """The fields that a sweep moves together. A prompt's query grows with its context."""
    tied = [name for name in family.tokens if anchor[name] == anchor[family.sweep] > 1]
    return [family.sweep, *tied]


def _runnable_sweeps(
    family: Family,
    hardware: Hardware,
    allowed: Allowed,
    anchors: Sequence[Shape],
    values: np.ndarray,
) -> list[list[Shape]]:
    """For each anchor, the shapes of its sweep that the device can run. It is asked only once."""
    sweeps = [_sweep(family, hardware, anchor, values) for anchor in anchors]
    batch = []
    for sweep in sweeps:
        batch += sweep
    verdicts = iter(allowed(batch))
    return [[shape for shape in sweep if next(verdicts)] for sweep in sweeps]


def _sweep(family: Family, hardware: Hardware, anchor: Shape, values: np.ndarray) -> list[Shape]:
    columns = dict.fromkeys(_swept_fields(family, anchor), values)
    fixed = {name: value for name, value in anchor.items() if name not in columns}
    return list(_valid_shapes(family, hardware, columns, fixed))


def _choose_anchors(
    family: Family, anchors: Sequence[Shape], outlines: list[list[Shape]], sweeps: int
) -> list[Shape]:
    """An equal number of far-reaching anchors from each regime."""
    by_regime: dict[str, list[_Reach]] = {}
    for anchor, outline in zip(anchors, outlines, strict=True):
        if outline:
            regime = family.regime(outline[-1])
            by_regime.setdefault(regime, []).append(_Reach(anchor, len(outline)))
    chosen = []
    for reaches in by_regime.values():
        chosen += _far_reaching(reaches)[: ceil_div(sweeps, len(by_regime))]
    return chosen


def _far_reaching(reaches: list[_Reach]) -> list[Shape]:
    """The anchors whose sweeps the device can run most of, in the order in which they were drawn.

    They are not sorted by reach, because the very longest sweeps would all be of tiny shapes.
    """
    longest = max(reach.points for reach in reaches)
    return [reach.anchor for reach in reaches if reach.points >= _FAR_REACHING_SHARE * longest]


def _neighbour_factors(rng: np.random.Generator, count: int) -> np.ndarray:
    return np.exp(rng.uniform(-_NEIGHBOUR_LOG_RANGE, _NEIGHBOUR_LOG_RANGE, count))


def _neighbours(values: np.ndarray, factors: np.ndarray) -> np.ndarray:
    return np.maximum(np.rint(values * factors), 1).astype(np.int64)


def _valid_shapes(
    family: Family,
    hardware: Hardware,
    columns: Mapping[str, np.ndarray],
    fixed: Mapping[str, object],
) -> Iterator[Shape]:
    """A complete shape for each distinct row of the columns that is a valid one."""
    _check_fixed(family, fixed)
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    for row in dict.fromkeys(rows):
        fields = dict(zip(columns, row, strict=True))
        fields.update(fixed)
        try:
            yield family.shape(fields, hardware)
        except ShapeError:
            continue  # The grid holds invalid shapes, such as heads that do not divide.


def _check_fixed(family: Family, fixed: Mapping[str, object]) -> None:
    """Raise a ShapeError for a bad value, which would otherwise give an empty grid."""
    for name, value in family.named(fixed).items():
        family.fields[family.names.index(name)].encode(value)


def _distinct(family: Family, shapes: Iterable[Shape]) -> list[Shape]:
    return list({family.key(shape): shape for shape in shapes}.values())
