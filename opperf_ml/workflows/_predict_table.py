"""Answering a table of shapes of any length."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from opperf_ml.bundle.timing import MEASURED
from opperf_ml.core.files import PathOrName
from opperf_ml.core.home import Home
from opperf_ml.data.tables.sheet import Table
from opperf_ml.data.tables.write import Out, check_out
from opperf_ml.importers.shapes import AnsweredTable, shape_batches
from opperf_ml.ops import get_family
from opperf_ml.predict import OnDemand
from opperf_ml.query.catalogue import Catalogue


@dataclass(frozen=True)
class Answered:
    rows: int
    sources: dict[str, int]
    records: Callable[[], Iterator[dict[str, Any]]] = field(
        repr=False
    )  # Each complete shape with its answers.


def predict_table(
    op: str,
    shapes: Table,
    *,
    hardware: PathOrName | None = None,
    out: Out | None = None,
    quantile: float | None = None,
    strict: bool = False,
    timing: str = MEASURED,
    home: PathOrName | None = None,
) -> Answered:
    """`out`, a path or a text stream, gets the table's own rows followed by their answers."""
    family, profile = get_family(op), Catalogue(Home.find(home)).hardware(hardware)
    if out is not None:
        check_out(out)
    table, sources, predictor = AnsweredTable(), Counter[str](), None
    for batch in shape_batches(shapes, family, profile):
        # Loaded only now, so that a bad table is refused sooner.
        predictor = predictor or OnDemand(hardware, home=home, strict=strict, timing=timing)
        answers = {**vars(predictor.estimate_many(family.name, batch.shapes))}
        if quantile is not None:
            answers["quantile_us"] = predictor.predict_many(
                family.name, batch.shapes, quantile=quantile
            )
        table.add(batch, answers)
        sources.update(answers["source"])
    if out is not None:
        table.write(out)
    return Answered(sources.total(), dict(sources), table.records)
