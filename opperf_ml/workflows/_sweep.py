"""One field's curve."""

from collections import defaultdict
from collections.abc import Mapping, Sized
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from opperf_ml.bundle.timing import MEASURED
from opperf_ml.core.errors import UsageError
from opperf_ml.core.fields import Size
from opperf_ml.core.files import PathOrName
from opperf_ml.core.home import Home
from opperf_ml.data.rows import timing as timing_of
from opperf_ml.data.store import Measurement, Store
from opperf_ml.data.tables.write import Out, check_out, write_columns
from opperf_ml.ops import get_family
from opperf_ml.predict import OnDemand
from opperf_ml.query.catalogue import Catalogue
from opperf_ml.workflows._arguments import checked_picture

MOST_POINTS = 200_000


@dataclass(frozen=True)
class Swept:
    op: str
    hardware: str
    shape: dict[str, Any]  # The fields that stay as they are.
    measured: int  # Stored measurements that lie on the curve.
    table: dict[str, Any] = field(repr=False)  # The swept fields and their answers, by column.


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
    """One size of `shape` is a range or a list. Two may be the same one, as a whole prompt's q_len and kv_len are."""
    family, folder, picture = get_family(op), Home.find(home), checked_picture(plot)
    profile, given = Catalogue(folder).hardware(hardware), family.named(shape)
    swept = {
        name: each
        for name, each in given.items()
        if isinstance(each, Sized) and not isinstance(each, str)
    }
    values = _values(swept)
    if not all(isinstance(family.fields[family.names.index(name)], Size) for name in swept):
        raise UsageError("only a size can be swept")
    if out is not None:
        check_out(out)
    complete = family.shape({**given, **dict.fromkeys(swept, values[-1].item())}, profile)
    fixed = {name: value for name, value in complete.items() if name not in swept}
    predictor, columns = (
        OnDemand(hardware, home=home, strict=strict, timing=timing),
        dict.fromkeys(swept, values),
    )
    table = {**columns, **vars(predictor.estimate_many(family.name, fixed | columns))}
    if quantile is not None:
        table["quantile_us"] = predictor.predict_many(
            family.name, fixed | columns, quantile=quantile
        )
    first = next(iter(swept))
    stored = [
        row
        for row in Store(folder.store).measurements(profile.name, family.name)
        if row.shape == fixed | dict.fromkeys(swept, row.shape[first])
        and values[0] <= row.shape[first] <= values[-1]
    ]
    if picture:
        brief = " ".join(
            f"{name}={value}"
            for name, value in family.brief(complete, profile).items()
            if name in fixed
        )
        _draw(first, table, stored, f"{family.name} on {profile.name}: {brief}", picture)
    if out is not None:
        write_columns(out, list(table.items()))
    return Swept(family.name, profile.name, fixed, len(stored), table)


def _values(swept: Mapping[str, Any]) -> np.ndarray:
    if not swept:
        raise UsageError("a sweep needs a range for one size, as in m=1:4096")
    for name, each in swept.items():
        if not 1 <= len(each) <= MOST_POINTS:
            raise UsageError(
                f"{name} has {len(each):,} values; a sweep takes 1 to {MOST_POINTS:,}, so give it a step"
            )
    first, *others = (np.unique(list(each)) for each in swept.values())
    if not all(np.array_equal(first, each) for each in others):
        raise UsageError(
            f"{' and '.join(swept)} have different ranges; sweep one size, or give both the same"
        )
    return first


def _draw(
    name: str, table: dict[str, Any], stored: list[Measurement], title: str, path: Path
) -> None:
    from opperf_ml.plots.curves import draw_sweep

    points = defaultdict(list)
    for row in stored:
        points[timing_of(row)].append((row.shape[name], row.latency_us))
    draw_sweep(
        name, table, {timing: np.transpose(own) for timing, own in points.items()}, title, path
    )
