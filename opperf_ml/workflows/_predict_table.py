"""Answering a table of shapes of any length."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opperf_ml.bundle.timing import MEASURED
from opperf_ml.core.files import PathOrName
from opperf_ml.core.home import Home
from opperf_ml.data.tables.sheet import Table
from opperf_ml.data.tables.write import Out, check_out
from opperf_ml.importers.shapes import AnsweredTable, shape_batches
from opperf_ml.predict import OnDemand, Predictor
from opperf_ml.query.catalogue import Catalogue


@dataclass(frozen=True)
class Answered:
    """The result of `predict_table`.

    Attributes:
        rows: How many shapes were answered.
        sources: How many answers came from each source, such as "model" or "transferred".
        records: Call it to go through the rows. Each is a dict of a complete shape's fields,
            the fields of its `Estimate`, and `quantile_us` if a quantile was asked for.
    """

    rows: int
    sources: dict[str, int]
    records: Callable[[], Iterator[dict[str, Any]]] = field(repr=False)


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
    """Predict every shape in a table.

    Args:
        op: The op's name, such as "gemm".
        shapes: A CSV or Parquet file, or a DataFrame, with a column for each required field.
        hardware: A chip's name or a profile's path. The default is `Predictor`'s.
        out: A path or a text stream. It gets the table's own columns, followed by the answers.
        quantile: Also give the time at this quantile, such as 0.9, as `quantile_us`.
        strict: Refuse transferred and analytical answers.
        timing: "measured", as the measurements behind the model would be, or "serving", as
            inside a running model.
        home: The folder of measurements and models. The default is `Predictor`'s.

    Returns:
        The answers, and a count of them by source.

    Example:
        >>> from opperf_ml import workflows
        >>> answered = workflows.predict_table("gemm", "examples/shapes.csv", out="answers.csv")
        >>> answered.rows
        4
        >>> first = next(answered.records())
        >>> first["low_us"] < first["predicted_us"] < first["high_us"]
        True
    """
    catalogue = Catalogue(Home.find(home))
    family = catalogue.family(op)
    profile = catalogue.hardware(hardware)
    if out is not None:
        check_out(out)

    table = AnsweredTable()
    sources: Counter[str] = Counter()
    predictor = None
    for batch in shape_batches(shapes, family, profile):
        if predictor is None:  # Loaded only now, so that a bad table is refused sooner.
            predictor = OnDemand(hardware, home=home, strict=strict, timing=timing)
        answers = answer_columns(predictor, family.name, batch.shapes, quantile)
        table.add(batch, answers)
        sources.update(answers["source"])

    if out is not None:
        table.write(out)
    return Answered(rows=sources.total(), sources=dict(sources), records=table.records)


def answer_columns(
    predictor: Predictor, op: str, shapes: dict[str, Any], quantile: float | None
) -> dict[str, np.ndarray]:
    """Predict shapes that are given by column, and return the columns that a table gains."""
    answers = dict(vars(predictor.estimate_many(op, shapes)))
    if quantile is not None:
        answers["quantile_us"] = predictor.predict_many(op, shapes, quantile=quantile)
    return answers
