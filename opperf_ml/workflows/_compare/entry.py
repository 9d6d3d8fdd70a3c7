"""`compare` and its result: each shape's change from side A to side B, and which are not noise."""

import math
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypedDict

import numpy as np

from opperf_ml.core import arguments
from opperf_ml.core.fields import DTYPE
from opperf_ml.core.files import PathOrName
from opperf_ml.core.home import Home
from opperf_ml.ops import Family, Shape
from opperf_ml.query.catalogue import Catalogue
from opperf_ml.workflows._arguments import checked_picture
from opperf_ml.workflows._compare.shapes import common_shapes
from opperf_ml.workflows._compare.sides import MeasuredSide, Side, find_side

# Noise is in logarithms of a ratio.
_LEAST_NOISE = np.log(1.05)
_MOST_SCATTER = np.log(1.25)
_SHAPES_FOR_SCATTER = 20
_NOISE_IN_DEVIATIONS = 3
_NEAREST_QUARTER = 0.319  # A quarter of a normal distribution lies within this many deviations.

_SIZE_EDGES_US = (30, 300, 3000)
_SIZE_CLASSES = (
    *(f"under {edge:,} us" for edge in _SIZE_EDGES_US),
    f"from {_SIZE_EDGES_US[-1]:,} us",
)


class ComparedGroup(TypedDict):
    """The comparison over some of the shapes.

    Attributes:
        shapes: How many shapes the group has.
        ratio: The geometric mean of B's time over A's.
        changed: How many of the shapes changed beyond noise.
    """

    shapes: int
    ratio: float
    changed: int


class ChangedShape(TypedDict):
    """A shape whose time changed beyond noise.

    Attributes:
        shape: Its fields, without those that are at their default.
        a_us: A's time.
        b_us: B's time.
        ratio: B's time over A's.
    """

    shape: Shape
    a_us: float
    b_us: float
    ratio: float


@dataclass(frozen=True)
class Compared:
    """The result of `compare`.

    Attributes:
        op: The op's name.
        a: What side A was taken to be, in words.
        b: The same for side B.
        shapes: How many shapes were compared.
        ratio: The geometric mean of B's time over A's.
        by_regime: The same for each group of shapes that run one kernel, such as "bf16".
        by_size: The same for each class of A's time, such as "under 30 us".
        changed: The shapes that changed beyond noise, the greatest change first.
        passed: False if the whole, or a changed shape, is slower by more than `max_slowdown`.
    """

    op: str
    a: str
    b: str
    shapes: int
    ratio: float
    by_regime: dict[str, ComparedGroup]
    by_size: dict[str, ComparedGroup]
    changed: list[ChangedShape] = field(repr=False)
    passed: bool = True


def compare(
    op: str,
    a: PathOrName,
    b: PathOrName,
    *,
    hardware: PathOrName | None = None,
    dtype: str | None = None,
    max_slowdown: float | None = None,
    plot: PathOrName | None = None,
    home: PathOrName | None = None,
) -> Compared:
    """Compare an op's times between two chips, labels, bundles or MLflow runs.

    A label is compared on the shapes that it measured. Two models are compared on the shapes
    that both know best.

    Args:
        op: The op's name, such as "gemm".
        a: A chip, a label of stored measurements, a bundle's path, or an MLflow run's id.
        b: Another, of any of these kinds.
        hardware: The chip whose labels are meant, if several have them.
        dtype: Compare only this data type.
        max_slowdown: The result has not `passed` if B is more than this many percent slower, as
            a whole or on a shape that changed beyond noise.
        plot: A PNG, SVG or PDF file for a plot of each shape's ratio.
        home: The folder of measurements and models. The default is `Predictor`'s.

    Returns:
        B's time over A's: overall, by regime, by size, and for the shapes that changed.

    Raises:
        DataError: Two labels have no shape in common.

    Example:
        >>> from opperf_ml import workflows
        >>> compared = workflows.compare("gemm", "ascend-910b2", "ascend-910b4", dtype="bf16")
        >>> compared.b
        'ascend-910b4, predicted'
        >>> compared.ratio > 1
        True
    """
    home_folder = Home.find(home)
    family = Catalogue(home_folder).family(op)
    picture = checked_picture(plot)
    allowed_ratio = math.inf
    if max_slowdown is not None:
        allowed_ratio = 1 + arguments.positive("max_slowdown", max_slowdown) / 100

    side_a = find_side(a, family, hardware, home_folder)
    side_b = find_side(b, family, hardware, home_folder)
    changes = _Changes.between(family, side_a, side_b, dtype and DTYPE.canonical(dtype))
    if picture:
        changes.draw((os.path.basename(a), os.path.basename(b)), picture)
    return Compared(
        op=family.name,
        a=side_a.description,
        b=side_b.description,
        shapes=len(changes.shapes),
        ratio=changes.ratio(),
        by_regime=changes.by_regime(),
        by_size=changes.by_size(),
        changed=changes.beyond_noise(),
        passed=changes.worst_ratio() <= allowed_ratio,
    )


@dataclass(frozen=True)
class _Changes:
    """How each shape's time changed. Every attribute has one entry for each shape."""

    shapes: list[Shape]  # Without the fields that are at their default.
    regimes: np.ndarray
    a_us: np.ndarray
    b_us: np.ndarray
    log_ratios: np.ndarray
    is_changed: np.ndarray

    @classmethod
    def between(cls, family: Family, a: Side, b: Side, dtype: str | None) -> "_Changes":
        shapes = common_shapes(family, a, b, dtype)
        a_us, a_doubt = a.times(shapes)
        b_us, b_doubt = b.times(shapes)
        log_ratios = np.log(b_us / a_us)
        both_measured = isinstance(a, MeasuredSide) and isinstance(b, MeasuredSide)
        least_noise = _scatter(log_ratios) if both_measured else _LEAST_NOISE
        noise = np.maximum(np.hypot(a_doubt, b_doubt), least_noise)
        return cls(
            shapes=[family.brief(shape, a.hardware) for shape in shapes],
            regimes=np.array([family.regime(family.shape(shape, a.hardware)) for shape in shapes]),
            a_us=a_us,
            b_us=b_us,
            log_ratios=log_ratios,
            is_changed=np.abs(log_ratios) > noise,
        )

    def ratio(self) -> float:
        return _geometric_mean(self.log_ratios)

    def worst_ratio(self) -> float:
        """Return the greatest slowdown, of the whole or of a shape that changed beyond noise."""
        of_changed_shapes = np.exp(self.log_ratios[self.is_changed])
        return float(of_changed_shapes.max(initial=self.ratio()))

    def by_regime(self) -> dict[str, ComparedGroup]:
        names = np.unique(self.regimes).tolist()
        return {name: self._group(self.regimes == name) for name in names}

    def by_size(self) -> dict[str, ComparedGroup]:
        classes = np.searchsorted(_SIZE_EDGES_US, self.a_us, side="right")
        return {_SIZE_CLASSES[index]: self._group(classes == index) for index in np.unique(classes)}

    def _group(self, is_member: np.ndarray) -> ComparedGroup:
        return ComparedGroup(
            shapes=int(is_member.sum()),
            ratio=_geometric_mean(self.log_ratios[is_member]),
            changed=int(self.is_changed[is_member].sum()),
        )

    def beyond_noise(self) -> list[ChangedShape]:
        greatest_first = np.argsort(-np.abs(self.log_ratios), kind="stable")
        return [
            ChangedShape(
                shape=self.shapes[index],
                a_us=self.a_us[index].item(),
                b_us=self.b_us[index].item(),
                ratio=float(np.exp(self.log_ratios[index])),
            )
            for index in greatest_first
            if self.is_changed[index]
        ]

    def draw(self, names: tuple[str, str], path: Path) -> None:
        from opperf_ml.plots.curves import draw_comparison

        draw_comparison(names, self.a_us, self.b_us, self.regimes, self.is_changed, path)


def _geometric_mean(log_ratios: np.ndarray) -> float:
    return float(np.exp(log_ratios.mean()))


def _scatter(log_ratios: np.ndarray) -> float:
    """Estimate the noise between two sets of measurements from the shapes that moved together.

    Many shapes may really have changed, so the deviation is taken from the quarter that lies
    nearest to no change, or to the median change if that is the tighter group.
    """
    if len(log_ratios) < _SHAPES_FOR_SCATTER:
        return _LEAST_NOISE
    centres = (0, np.median(log_ratios))
    quarter_reach = min(np.quantile(np.abs(log_ratios - centre), 0.25) for centre in centres)
    deviation = quarter_reach / _NEAREST_QUARTER
    return float(np.clip(_NOISE_IN_DEVIATIONS * deviation, _LEAST_NOISE, _MOST_SCATTER))
