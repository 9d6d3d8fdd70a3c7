"""The best variant for each range of shapes, as a table that a kernel's dispatcher can read.

It starts from one range that holds all of the definition's sizes. It keeps cutting in two the range
whose cut saves most regret: how much slower a range's one variant is than each shape's best. A
range is judged at its *probes*: its corners, and shapes drawn from inside it.
"""

import itertools
import logging
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from opperf_ml.core.errors import DataError, UsageError
from opperf_ml.core.fields import DTYPE
from opperf_ml.query.loaded_family import LoadedFamily
from opperf_ml.query.variants import can_run, with_variants

log = logging.getLogger(__name__)

MOST_SETTINGS = 256  # Of the fields that are neither sizes nor variants. Each has its own ranges.
_MOST_RANGES = 64  # For one setting.
_DRAWN_PROBES = 256
_MOST_CORNERS = 64
_LEAST_SAVING = 0.0005  # Of the mean regret over all shapes. A cut that saves less is not made.
_SAVING_DIGITS = 5  # Beyond these, rounding errors would decide between equal cuts.
_CANNOT_RUN = 1e6  # Stands for the regret of a variant that cannot run a shape.


class VariantTable(NamedTuple):
    """The table by column, its predicted mean regret, and its least trusted source and regime."""

    columns: dict[str, list[Any]]
    regret_pct: float
    least_trusted_code: int
    least_trusted_regime: str


class _Cut(NamedTuple):
    saving: float
    size: int  # Its place among the sizes.
    last: int  # The greatest value in the lower part.
    lower_share: float


@dataclass(frozen=True)
class _Range:
    """A range of shapes.

    Attributes:
        bounds: The least and the greatest value of each size, as [2, sizes].
        share: About how much of all shapes it holds.
        probes: The codes of those of its probes that some variant can run.
        regrets: Each variant's regret there, as [probes, variants].
        least_trusted_code: Of the answers' sources.
        least_trusted_regime: The regime that has that source.
    """

    bounds: np.ndarray
    share: float
    probes: np.ndarray
    regrets: np.ndarray
    least_trusted_code: int
    least_trusted_regime: str

    @property
    def variant(self) -> int:
        return int(self.regrets.sum(axis=0).argmin())

    @property
    def always_runs(self) -> bool:
        return bool((self.regrets[:, self.variant] < _CANNOT_RUN).all())

    @property
    def regret(self) -> float:
        regrets = self.regrets[:, self.variant]
        return float(regrets[regrets < _CANNOT_RUN].mean())


def variant_table(loaded: LoadedFamily, dtype: str | None) -> VariantTable:
    """Make the table: for every dtype of the op's definition, or only for `dtype`."""
    family = with_variants(loaded.family)
    ranges = []
    for setting in _settings(loaded, dtype):
        ranges += _Cutter(loaded, setting).ranges()
    if not ranges:
        raise DataError(f"no variant of {family.name} is expected to run any shape")
    if doubtful := sum(not part.always_runs for part in ranges):
        log.warning(
            "warning: in %d of %d ranges no one variant runs every shape, so the dispatcher must"
            " check its constraints there",
            doubtful,
            len(ranges),
        )
    rows = [_row(loaded, part) for part in ranges]
    shares = [part.share for part in ranges]
    least_trusted = max(ranges, key=lambda part: part.least_trusted_code)
    return VariantTable(
        columns={name: [row[name] for row in rows] for name in rows[0]},
        regret_pct=round(100 * np.average([part.regret for part in ranges], weights=shares), 3),
        least_trusted_code=least_trusted.least_trusted_code,
        least_trusted_regime=least_trusted.least_trusted_regime,
    )


def _settings(loaded: LoadedFamily, dtype: str | None) -> list[tuple[int, ...]]:
    """The codes of the fields after the sizes, in each combination. Those of the variant are 0."""
    domain = with_variants(loaded.family).domain
    definition = domain.definition
    axes = [domain.axes[name] for name in definition.choices] + [(0,)] * len(definition.variants)
    if definition.dtypes:
        axes.append(tuple(map(DTYPE.encode, [dtype] if dtype else definition.dtypes)))
    count = math.prod(map(len, axes))
    if count > MOST_SETTINGS:
        raise UsageError(
            f"the listed fields of {definition.name} make {count:,} combinations, and a table"
            f" holds up to {MOST_SETTINGS}"
        )
    return list(itertools.product(*axes))


def _row(loaded: LoadedFamily, part: _Range) -> dict[str, Any]:
    family = with_variants(loaded.family)
    domain = family.domain
    row: dict[str, Any] = {}
    for name, (least, most) in zip(domain.definition.sizes, part.bounds.T.tolist(), strict=True):
        row[f"{name}_min"] = least
        row[f"{name}_max"] = most
    (codes,) = domain.with_variants(part.probes[:1], domain.variants[[part.variant]])
    shape = family.decode(codes)
    others = [name for name in shape if name not in (*domain.definition.sizes, *family.tunable)]
    row |= {name: shape[name] for name in (*others, *family.tunable)}
    return row | {"regret_pct": round(100 * part.regret, 2)}


class _Cutter:
    """Finds the ranges for one setting of the fields that are neither sizes nor variants."""

    def __init__(self, loaded: LoadedFamily, setting: tuple[int, ...]) -> None:
        self._loaded = loaded
        self._setting = setting
        self._domain = with_variants(loaded.family).domain
        self._sizes = list(self._domain.definition.sizes.values())
        self._axes = [np.array(self._domain.axes[name]) for name in self._domain.definition.sizes]
        self._rng = np.random.default_rng(0)

    def ranges(self) -> list[_Range]:
        """The ranges in rising order, without any in which no variant runs."""
        whole = self._range(np.array([axis[[0, -1]] for axis in self._axes]).T, share=1.0)
        parts = [(whole, self._best_cut(whole))]
        while len(parts) < _MOST_RANGES:
            place = max(range(len(parts)), key=lambda index: parts[index][1].saving)
            part, cut = parts[place]
            if cut.saving < _LEAST_SAVING:
                break
            halves = self._halves(part, cut)
            parts[place : place + 1] = [(half, self._best_cut(half)) for half in halves]
        runnable = [part for part, _ in parts if len(part.probes)]
        return sorted(runnable, key=lambda part: part.bounds[0].tolist())

    def _halves(self, part: _Range, cut: _Cut) -> list[_Range]:
        lower = part.bounds.copy()
        lower[1, cut.size] = cut.last
        upper = part.bounds.copy()
        upper[0, cut.size] = cut.last + 1
        return [
            self._range(lower, part.share * cut.lower_share),
            self._range(upper, part.share * (1 - cut.lower_share)),
        ]

    def _best_cut(self, part: _Range) -> _Cut:
        """Try a cut on either side of each value of the grid, where tiles and constraints end."""
        cuts = [
            (size, int(last))
            for size, axis in enumerate(self._axes)
            for last in np.union1d(axis, axis - 1)[::-1]
            if 0 < np.sum(part.probes[:, size] <= last) < len(part.probes)
        ]
        if not cuts:
            return _Cut(0.0, 0, 0, 0.0)
        is_lower = np.array([part.probes[:, size] <= last for size, last in cuts])
        weight = part.share / len(part.probes)
        savings = weight * _saved_by_one_cut(part.regrets, is_lower)
        if savings.max() < _LEAST_SAVING < part.share * part.regret:
            savings = weight * _saved_by_two_cuts(part.regrets, is_lower) / 2
        best = int(savings.argmax())
        size, last = cuts[best]
        return _Cut(float(savings[best]), size, last, float(is_lower[best].mean()))

    def _range(self, bounds: np.ndarray, share: float) -> _Range:
        probes = self._probes(bounds)
        codes = self._domain.with_variants(probes)
        answers = self._loaded.answers(codes)
        runs = can_run(self._loaded, codes).reshape(len(probes), -1)
        times_us = np.where(runs, answers.predicted_us.reshape(runs.shape), np.inf)
        is_kept = runs.any(axis=1)
        regrets = times_us[is_kept] / times_us[is_kept].min(axis=1, keepdims=True) - 1
        return _Range(
            bounds=bounds,
            share=share,
            probes=probes[is_kept],
            regrets=np.minimum(regrets, _CANNOT_RUN),
            least_trusted_code=answers.least_trusted_code,
            least_trusted_regime=self._loaded.least_trusted_regime(answers),
        )

    def _probes(self, bounds: np.ndarray) -> np.ndarray:
        drawn = [self._draw(size, least, most) for size, (least, most) in enumerate(bounds.T)]
        ends = [(values.min(), values.max()) for values in drawn]
        corners = self._rng.permutation(list(itertools.product(*ends)))[:_MOST_CORNERS]
        sizes = np.vstack([corners, np.column_stack(drawn)])
        return np.hstack([sizes, np.tile(self._setting, (len(sizes), 1))]).astype(np.float64)

    def _draw(self, size: int, least: int, most: int) -> np.ndarray:
        """Draw values of a size. Half are on the grid, and in a range half are anywhere."""
        axis = self._axes[size]
        on_grid = axis[(least <= axis) & (axis <= most)]
        if not self._sizes[size].is_range:
            return self._rng.permutation(np.resize(on_grid, _DRAWN_PROBES))
        half = _DRAWN_PROBES // 2
        anywhere = np.rint(np.geomspace(least + 1, most + 1, half)) - 1
        aligned = np.resize(on_grid if len(on_grid) else anywhere, half)
        return self._rng.permutation(np.concatenate([anywhere, aligned]))


def _saved_by_one_cut(regrets: np.ndarray, is_lower: np.ndarray) -> np.ndarray:
    """Sum the regret that each cut saves. `is_lower` is [cuts, probes]."""
    totals = regrets.sum(axis=0)
    lower = is_lower @ regrets
    saved = totals.min() - lower.min(axis=1) - (totals - lower).min(axis=1)
    return saved.round(_SAVING_DIGITS)


def _saved_by_two_cuts(regrets: np.ndarray, is_lower: np.ndarray) -> np.ndarray:
    """Sum the regret that each cut saves together with the best cut of one of its halves.

    A variant that wins only in a corner, such as at a large n and a small k, gains from no one cut.
    """
    contenders = np.union1d(regrets.argmin(axis=1), regrets.sum(axis=0).argmin())
    regrets = regrets[:, contenders]
    saved_next = [
        max(_saved_by_one_cut(regrets[half], is_lower[:, half]).max() for half in (lower, ~lower))
        for lower in is_lower
    ]
    return _saved_by_one_cut(regrets, is_lower) + saved_next
