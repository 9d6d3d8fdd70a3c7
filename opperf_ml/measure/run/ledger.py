"""One op's rows in the store, for one chip, timing method and software."""

import hashlib
import json
import logging
from collections import Counter
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

from opperf_ml.core.locks import locked
from opperf_ml.data.rows import AGAIN_US
from opperf_ml.data.store import Failure, Measurement, Store
from opperf_ml.hardware import Hardware
from opperf_ml.measure.device.protocol import DeviceInfo, Message
from opperf_ml.measure.run.jobs import Job
from opperf_ml.ops import Family, Shape

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Ledger:
    store: Store
    family: Family
    hardware: Hardware
    method: str
    device: DeviceInfo

    def rows(self) -> list[Measurement]:
        """Measured here, not imported. Flagged and held-out rows are included."""
        rows = self.store.measurements(self.hardware.name, self.family.name)
        return [row for row in rows if self._is_own(row) and not row.origin]

    def failures(self) -> list[Failure]:
        return [
            row
            for row in self.store.failures(self.hardware.name, self.family.name)
            if self._is_own(row)
        ]

    def record(self, job: Job, reply: Message, device: str) -> Measurement | Failure:
        """A shape that has an `earlier` row keeps that if it fails now, or is only timed for the noise."""
        op, software = self.family.name, self._software(job.shape)
        if "failure" in reply:
            failure = Failure(
                op, job.shape, self.method, **reply["failure"], software=software, role=job.role
            )
            if not job.earlier:
                self.store.add_failure(self.hardware.name, failure)
            return failure
        fastest_us = self.family.fastest_possible_us(job.shape, self.hardware)
        flag = f"faster than the peak of {self.hardware.name} allows ({fastest_us:.4g} us)"
        row = Measurement(
            op, job.shape, method=self.method, device=device, software=software, role=job.role,
            flag=flag if reply["latency_us"] < fastest_us else "", **reply,
        )  # fmt: skip
        if job.earlier and job.for_noise:
            row = replace(job.earlier, details={**job.earlier.details, AGAIN_US: row.latency_us})
        if job.earlier:
            self.store.revise(self.hardware.name, row)
        else:
            self.store.add(self.hardware.name, [row])
        return row

    def probes(self) -> Message:
        return self.store.probes(
            self.hardware.name, self.family.name, self.method, self._software({})
        )

    def keep_probes(self, figures: Message) -> None:
        self.store.add_probes(
            self.hardware.name, self.family.name, self.method, self._software({}), figures
        )

    def mention_others(self) -> None:
        rows = self.store.measurements(self.hardware.name, self.family.name)
        others = Counter(
            (row.method, row.origin != "") for row in rows if row.origin or not self._is_own(row)
        )
        for (method, imported), count in others.items():
            why = (
                "come from a file"
                if imported
                else "have other software, or timed another call"
                if method == self.method
                else ""
            )
            log.info(
                "this run leaves aside %d stored rows (%s), which %s",
                count,
                method,
                why or "have another method",
            )

    def exclusive(self, dtype: str) -> AbstractContextManager[None]:
        """Two processes with the same job take turns, and the second finds it done."""
        job = json.dumps(
            [self.hardware.name, self.family.name, self.method, self._software({}), dtype],
            sort_keys=True,
        )
        path = self.store.path.with_name("locks") / hashlib.sha256(job.encode()).hexdigest()[:16]
        return locked(
            path,
            f"another process is measuring the same {self.family.name} shapes in this home; waiting",
        )

    def _is_own(self, row: Measurement | Failure) -> bool:
        return row.method == self.method and row.software == self._software(row.shape)

    def _software(self, shape: Shape) -> Mapping[str, str]:
        return self.device.software_for(self.family.name, shape.get("dtype"))
