"""A recorded table standing in for the device."""

import dataclasses
import logging
from collections.abc import Sequence

from opperf_ml.bundle.bundle import Bundle
from opperf_ml.core.errors import DataError
from opperf_ml.data.store import Measurement, Store
from opperf_ml.hardware import Hardware
from opperf_ml.measure.run.chooser import Chooser
from opperf_ml.measure.run.options import DEFAULT_BUDGET, Options
from opperf_ml.ops import Family
from opperf_ml.sampler import Sampler

log = logging.getLogger(__name__)


def replay(
    table: Sequence[Measurement],
    family: Family,
    hardware: Hardware,
    store: Store,
    options: Options,
    base: Bundle | None,
) -> tuple[list[Measurement], int]:
    """The rows chosen, in this run or an earlier one, and how many are new. The sampler sees only their latencies."""
    usable = [
        row
        for row in table
        if row.role == "train" and options.dtype in (None, row.shape.get("dtype"))
    ]
    if not usable:
        raise DataError(
            f"the table has no {options.dtype or 'training'} rows of {family.name} to replay"
        )
    if len(methods := {(row.method, *sorted(row.software.items())) for row in usable}) > 1:
        names = ", ".join(sorted({row.method for row in usable}))
        raise DataError(
            f"the table mixes {len(methods)} timing methods or software versions ({names}); replay one"
        )
    # The mark keeps an import of the same table from counting as budget spent.
    rows = {
        family.key(row.shape): dataclasses.replace(row, origin=f"replay:{row.origin}")
        for row in usable
    }
    budget = options.budget or DEFAULT_BUDGET
    stored = store.measurements(hardware.name, family.name)
    chosen = [row for row in stored if _same(row, rows.get(family.key(row.shape)))][:budget]
    earlier = len(chosen)

    shapes = [row.shape for row in rows.values()]
    seen = base.has_seen(family.encode(shapes), through_base=True) if base else None
    sampler = Sampler(
        family,
        hardware,
        shapes,
        budget=budget,
        seed=options.seed,
        strategy=options.sampling,
        last_resort=seen,
    )
    chooser = Chooser(
        sampler, budget, options.target_error, ((row.shape, row.latency_us) for row in chosen)
    )
    while asked := chooser.take(1 if options.target_error else budget):
        batch = [rows[family.key(shape)] for shape in asked]
        store.add(hardware.name, batch)
        for row in batch:
            chooser.tell(row.shape, row.latency_us)
        chosen += batch
    if len(chosen) == len(rows) < budget:
        log.info("the table has only %d shapes", len(rows))
    return chosen, len(chosen) - earlier


def _same(stored: Measurement, row: Measurement | None) -> bool:
    return row is not None and (stored.origin, stored.method, stored.software) == (
        row.origin,
        row.method,
        row.software,
    )
