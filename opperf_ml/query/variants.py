"""Choosing among the variants of a defined op, and scoring how well a model chooses.

A *problem* is a shape without its variant. The *regret* of a choice is how much longer it takes
than the quickest variant of its problem.
"""

from typing import Any, NamedTuple

import numpy as np

from opperf_ml.bundle import failing
from opperf_ml.core.errors import ShapeError
from opperf_ml.core.fields import Shape
from opperf_ml.features import describe
from opperf_ml.ops import Family
from opperf_ml.ops.defined.family import DefinedFamily
from opperf_ml.ops.family import GivenShape
from opperf_ml.query.answers import Answers
from opperf_ml.query.loaded_family import LoadedFamily

# Regret is scored where this many variants were measured, or half of them if that is fewer.
_ENOUGH_VARIANTS = 8
_LEAST_PROBLEMS = 3


class Ranking(NamedTuple):
    """Variants, the quickest first, with the answer for each."""

    variants: list[Shape]
    answers: Answers


def with_variants(family: Family) -> DefinedFamily:
    """Return the family, or refuse it if it has no variants."""
    if isinstance(family, DefinedFamily) and family.tunable:
        return family
    raise ShapeError(f"{family.name} has no variants; an op that you define lists them")


def rank_variants(loaded: LoadedFamily, problem: GivenShape, top: int | None) -> Ranking:
    """Rank the variants that can run a problem. It may fix some of their fields."""
    family = with_variants(loaded.family)
    given = family.canonical(_named(family, problem))
    any_variant = {
        field.name: field.decode(0) for field in family.fields if field.name in family.tunable
    }
    shape = family.shape(any_variant | given, loaded.hardware)
    first = family.encode([shape])
    codes = family.domain.with_variants(first)
    fixed = [family.names.index(name) for name in given]
    codes = codes[(codes[:, fixed] == first[:, fixed]).all(axis=1) & can_run(loaded, codes)]

    answers = loaded.answers(codes)
    quickest_first = np.argsort(answers.predicted_us, kind="stable")[:top]
    variants = [variant_of(family, codes[row]) for row in quickest_first]
    return Ranking(variants, answers[quickest_first])


def _named(family: Family, problem: GivenShape) -> GivenShape:
    """Name a tuple that leaves the variant out."""
    names = [name for name in family.required if name not in family.tunable]
    if isinstance(problem, tuple | list) and len(problem) == len(names):
        return dict(zip(names, problem, strict=True))
    return problem


def variant_of(family: Family, codes: np.ndarray) -> Shape:
    """Return the variant of one shape's codes."""
    shape = family.decode(codes)
    return {name: shape[name] for name in family.tunable}


def can_run(loaded: LoadedFamily, codes: np.ndarray) -> np.ndarray:
    """Say which shapes meet their op's constraints, and are unlike those at which it failed."""
    family = with_variants(loaded.family)
    is_runnable = family.domain.meets_constraints(codes)
    regimes = describe(family, loaded.hardware, codes).regimes
    for regime in np.unique(regimes):
        boxes = loaded.resolved[regime].model.card.get(failing.CARD_KEY, [])
        is_runnable &= ~((regimes == regime) & failing.is_in_a_box(family, codes, boxes))
    return is_runnable


def regret_figures(
    family: Family, codes: np.ndarray, measured_us: np.ndarray, predicted_us: np.ndarray
) -> dict[str, Any] | None:
    """Score the choices that predictions make among the measured variants of each problem.

    `codes` may have further columns, such as a timing, which then keep problems apart. The best
    fixed variant is chosen with hindsight, among those that ran the most of these problems.

    Returns:
        The figures, or None if too few problems have enough measured variants.
    """
    if not family.tunable:
        return None
    domain = with_variants(family).domain
    _, problem_of = np.unique(
        np.delete(codes, domain.variant_columns, 1), axis=0, return_inverse=True
    )
    _, examples, variant_of_row = np.unique(
        codes[:, domain.variant_columns], axis=0, return_index=True, return_inverse=True
    )
    problem_of = problem_of.ravel()
    variant_of_row = variant_of_row.ravel()
    enough = max(min(len(domain.variants) / 2, _ENOUGH_VARIANTS), 2)
    scored = np.flatnonzero(np.bincount(problem_of) >= enough)
    if len(scored) < _LEAST_PROBLEMS:
        return None

    chosen_pct = []
    sums_pct = np.zeros(len(examples))
    counts = np.zeros(len(examples))
    for problem in scored:
        rows = np.flatnonzero(problem_of == problem)
        regrets_pct = 100 * (measured_us[rows] / measured_us[rows].min() - 1)
        chosen_pct.append(regrets_pct[predicted_us[rows].argmin()])
        sums_pct[variant_of_row[rows]] += regrets_pct
        counts[variant_of_row[rows]] += 1
    fixed = np.where(counts == counts.max(), sums_pct, np.inf).argmin()
    return {
        "shapes": len(scored),
        "regret_pct": round(float(np.mean(chosen_pct)), 3),
        "worst_regret_pct": round(float(np.max(chosen_pct)), 3),
        "fixed_variant": variant_of(family, codes[examples[fixed], : len(family.fields)]),
        "fixed_regret_pct": round(float(sums_pct[fixed] / counts[fixed]), 3),
    }
