"""Replay: sampling from a recorded table, which stands in for the device."""

import dataclasses
import logging
from collections.abc import Sequence

from opperf_ml.bundle.bundle import Bundle
from opperf_ml.core.errors import DataError
from opperf_ml.data.store import Measurement, Store
from opperf_ml.hardware import Hardware
from opperf_ml.measure.run.budget import BudgetedSampler
from opperf_ml.measure.run.options import DEFAULT_BUDGET, MeasuringOptions
from opperf_ml.measure.run.session import Collected
from opperf_ml.ops import Family, Shape
from opperf_ml.sampler import Sampler

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Replayer:
    """Chooses rows of a table as a session would choose shapes, and stores them.

    The sampler learns the latency of a row only once it has chosen it. Shapes that the `base`
    model was trained on are chosen last.
    """

    family: Family
    hardware: Hardware
    store: Store
    options: MeasuringOptions
    base: Bundle | None

    def replay(self, table: Sequence[Measurement]) -> Collected:
        """Return the rows that are chosen, in this run or in an earlier one of the same table."""
        key = self.family.key
        offered = {key(row.shape): row for row in self._replayable(table)}
        budget = self.options.budget or DEFAULT_BUDGET
        stored = self.store.measurements(self.hardware.name, self.family.name)
        earlier = [row for row in stored if _is_copy_of(row, offered.get(key(row.shape)))][:budget]

        sampler = self._sampler([row.shape for row in offered.values()], budget)
        for row in earlier:
            sampler.tell_stored(row.shape, row.latency_us)
        chosen = list(earlier)
        while shapes := sampler.take(1 if self.options.target_error else budget):
            rows = [offered[key(shape)] for shape in shapes]
            self.store.add(self.hardware.name, rows)
            for row in rows:
                sampler.tell(row.shape, row.latency_us)
            chosen += rows

        if len(chosen) == len(offered) < budget:
            log.info("the table has only %d shapes", len(offered))
        return Collected(self.hardware, chosen, holdout=[], measured=len(chosen) - len(earlier))

    def _replayable(self, table: Sequence[Measurement]) -> list[Measurement]:
        """The table's training rows of the chosen dtype, marked as replayed.

        The mark keeps an import of the same table from counting as budget that is spent.
        """
        dtype = self.options.dtype
        rows = [
            row for row in table if row.role == "train" and dtype in (None, row.shape.get("dtype"))
        ]
        if not rows:
            raise DataError(
                f"the table has no {dtype or 'training'} rows of {self.family.name} to replay"
            )
        timings = {(row.method, frozenset(row.software.items())) for row in rows}
        if len(timings) > 1:
            methods = ", ".join(sorted({row.method for row in rows}))
            raise DataError(
                f"the table mixes {len(timings)} timing methods or software versions ({methods});"
                " replay one"
            )
        return [dataclasses.replace(row, origin=f"replay:{row.origin}") for row in rows]

    def _sampler(self, shapes: list[Shape], budget: int) -> BudgetedSampler:
        seen_by_base = None
        if self.base:
            seen_by_base = self.base.has_seen(self.family.encode(shapes), through_base=True)
        sampler = Sampler(
            self.family,
            self.hardware,
            shapes,
            budget=budget,
            seed=self.options.seed,
            strategy=self.options.sampling_strategy(self.family),
            last_resort=seen_by_base,
        )
        return BudgetedSampler(sampler, budget, self.options.target_error)


def _is_copy_of(stored: Measurement, offered: Measurement | None) -> bool:
    """Whether a stored row is what an earlier replay made of the table's row of its shape."""
    return (
        offered is not None
        and stored.origin == offered.origin
        and stored.method == offered.method
        and stored.software == offered.software
    )
