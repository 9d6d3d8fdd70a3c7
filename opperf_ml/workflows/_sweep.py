"""The curve of an op's time as one of its sizes grows."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sized
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from opperf_ml.bundle.timing import MEASURED
from opperf_ml.core.errors import UsageError
from opperf_ml.core.fields import Size
from opperf_ml.core.files import PathOrName
from opperf_ml.core.home import Home
from opperf_ml.data import rows
from opperf_ml.data.store import Measurement, Store
from opperf_ml.data.tables.write import Out, check_out, write_columns
from opperf_ml.hardware import Hardware
from opperf_ml.ops import Family, Shape
from opperf_ml.predict import OnDemand
from opperf_ml.query.catalogue import Catalogue
from opperf_ml.workflows._arguments import checked_picture
from opperf_ml.workflows._predict_table import answer_columns

_MOST_POINTS = 200_000


@dataclass(frozen=True)
class Swept:
    """The result of `sweep`.

    Attributes:
        op: The op's name.
        hardware: The chip's name.
        shape: The fields that stay as they are.
        measured: How many stored measurements lie on the curve.
        table: By column: the swept sizes, the fields of `Estimates`, and `quantile_us` if a
            quantile was asked for.
    """

    op: str
    hardware: str
    shape: Shape
    measured: int
    table: dict[str, np.ndarray] = field(repr=False)


def sweep(
    op: str,
    shape: Mapping[str, Any],
    *,
    hardware: PathOrName | None = None,
    plot: PathOrName | None = None,
    out: Out | None = None,
    quantile: float | None = None,
    strict: bool = False,
    timing: str = MEASURED,
    home: PathOrName | None = None,
) -> Swept:
    """Predict an op at many values of one size, and draw the curve if asked.

    Args:
        op: The op's name, such as "gemm".
        shape: The fields, of which one size is a range or a list. Two sizes may have the same
            range and grow together, as a whole prompt's `q_len` and `kv_len` do.
        hardware: A chip's name or a profile's path. The default is `Predictor`'s.
        plot: A PNG, SVG or PDF file for the curve, its interval and the stored measurements on it.
        out: A path or a text stream for the table.
        quantile: Also give the time at this quantile, such as 0.9, as `quantile_us`.
        strict: Refuse transferred and analytical answers.
        timing: "measured", as the measurements behind the model would be, or "serving", as
            inside a running model.
        home: The folder of measurements and models. The default is `Predictor`'s.

    Returns:
        The answers, in rising order of the size.

    Example:
        >>> from opperf_ml import workflows
        >>> swept = workflows.sweep("gemm", {"m": range(1, 513), "n": 4096, "k": 7168})
        >>> list(swept.table)
        ['m', 'predicted_us', 'low_us', 'high_us', 'source']
    """
    home_folder = Home.find(home)
    family = Catalogue(home_folder).family(op)
    picture = checked_picture(plot)
    profile = Catalogue(home_folder).hardware(hardware)
    curve = _Curve.through(family, profile, shape)
    if out is not None:
        check_out(out)

    predictor = OnDemand(hardware, home=home, strict=strict, timing=timing)
    sizes = dict.fromkeys(curve.swept, curve.values)
    table = sizes | answer_columns(predictor, family.name, curve.fixed | sizes, quantile)
    stored = Store(home_folder.store, [family]).measurements(profile.name, family.name)
    measured = [row for row in stored if curve.holds(row.shape)]

    if picture:
        _draw(curve, table, measured, picture)
    if out is not None:
        write_columns(out, list(table.items()))
    return Swept(
        op=family.name,
        hardware=profile.name,
        shape=curve.fixed,
        measured=len(measured),
        table=table,
    )


@dataclass(frozen=True)
class _Curve:
    """The shapes of a sweep: the `swept` sizes take each of `values` together."""

    family: Family
    hardware: Hardware
    swept: tuple[str, ...]
    values: np.ndarray  # Rising.
    fixed: Shape

    @classmethod
    def through(cls, family: Family, hardware: Hardware, shape: Mapping[str, Any]) -> "_Curve":
        fields = family.named(shape)
        ranges = {name: value for name, value in fields.items() if _is_range(value)}
        values = _common_values(ranges)
        sizes = {field.name for field in family.fields if isinstance(field, Size)}
        if not sizes.issuperset(ranges):
            raise UsageError("only a size can be swept")
        largest = family.shape({**fields, **dict.fromkeys(ranges, values[-1].item())}, hardware)
        fixed = {name: value for name, value in largest.items() if name not in ranges}
        return cls(family, hardware, swept=tuple(ranges), values=values, fixed=fixed)

    @property
    def axis(self) -> str:
        return self.swept[0]

    def shape_at(self, value: int) -> Shape:
        return self.fixed | dict.fromkeys(self.swept, value)

    def holds(self, shape: Shape) -> bool:
        """Tell whether a shape lies on the curve, at one of its values or between two."""
        value = shape[self.axis]
        return shape == self.shape_at(value) and self.values[0] <= value <= self.values[-1]

    def title(self) -> str:
        brief = self.family.brief(self.shape_at(self.values[-1].item()), self.hardware)
        fields = [f"{name}={value}" for name, value in brief.items() if name in self.fixed]
        return f"{self.family.name} on {self.hardware.name}: {' '.join(fields)}"


def _is_range(value: object) -> bool:
    return isinstance(value, Sized) and not isinstance(value, str)


def _common_values(ranges: Mapping[str, Collection[int]]) -> np.ndarray:
    """Return the distinct values, in rising order, that all of the ranges must share."""
    if not ranges:
        raise UsageError("a sweep needs a range for one size, as in m=1:4096")
    for name, values in ranges.items():
        if not 1 <= len(values) <= _MOST_POINTS:
            raise UsageError(
                f"{name} has {len(values):,} values;"
                f" a sweep takes 1 to {_MOST_POINTS:,}, so give it a step"
            )
    first, *others = (np.unique(list(values)) for values in ranges.values())
    if not all(np.array_equal(first, other) for other in others):
        raise UsageError(
            f"{' and '.join(ranges)} have different ranges; sweep one size, or give both the same"
        )
    return first


def _draw(
    curve: _Curve, table: dict[str, np.ndarray], measured: list[Measurement], path: Path
) -> None:
    from opperf_ml.plots.curves import draw_sweep

    points_by_timing = defaultdict(list)
    for row in measured:
        points_by_timing[rows.timing(row)].append((row.shape[curve.axis], row.latency_us))
    sizes_and_times = {name: np.transpose(points) for name, points in points_by_timing.items()}
    draw_sweep(curve.axis, table, sizes_and_times, curve.title(), path)
