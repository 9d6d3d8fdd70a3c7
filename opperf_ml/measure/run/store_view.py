"""The part of the store that one session reads and writes."""

import hashlib
import json
import logging
from collections import Counter
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

from opperf_ml.core.locks import locked
from opperf_ml.data.rows import AGAIN_US
from opperf_ml.data.store import Failure, Measurement, Store
from opperf_ml.hardware import Hardware
from opperf_ml.measure.device.protocol import DeviceInfo, Message
from opperf_ml.measure.run.jobs import Job, TimingMethod
from opperf_ml.ops import Family

log = logging.getLogger(__name__)

Outcome = Measurement | Failure  # What comes of timing one job.

_LOCK_NAME_LENGTH = 16


@dataclass(frozen=True)
class StoreView:
    """The stored rows of one op on one chip, by one timing method and the device's software.

    Rows by another method or software are not comparable, so they are never mixed in.
    """

    store: Store
    family: Family
    hardware: Hardware
    method: TimingMethod
    device: DeviceInfo

    def measurements(self) -> list[Measurement]:
        """The rows that were measured and not imported, flagged and held-out ones included."""
        rows = self.store.measurements(self.hardware.name, self.family.name)
        return [row for row in rows if self._is_in_view(row) and not row.origin]

    def failures(self) -> list[Failure]:
        rows = self.store.failures(self.hardware.name, self.family.name)
        return [row for row in rows if self._is_in_view(row)]

    def outcomes(self) -> list[Outcome]:
        """The measurements, and then the failures."""
        return [*self.measurements(), *self.failures()]

    def record(self, job: Job, result: Message, device_label: str) -> Outcome:
        """Store what a worker answered for a job: a timing or a failure."""
        if "failure" in result:
            return self._record_failure(job, result["failure"])
        row = self._measurement(job, result, device_label)
        if not job.earlier:
            self.store.add(self.hardware.name, [row])
            return row
        if job.for_noise:  # The earlier row stands, and notes the second time.
            row = replace(job.earlier, details={**job.earlier.details, AGAIN_US: row.latency_us})
        self.store.revise(self.hardware.name, row)
        return row

    def probe_results(self) -> dict[str, Any]:
        """What earlier probes found: each regime's slowness, and the control shape."""
        return self.store.probes(
            self.hardware.name, self.family.name, str(self.method), self._software()
        )

    def add_probe_results(self, results: Mapping[str, Any]) -> None:
        self.store.add_probes(
            self.hardware.name, self.family.name, str(self.method), self._software(), results
        )

    def log_rows_left_aside(self) -> None:
        """Tell the user of the op's stored rows that are outside this view, and why they are."""
        counts = Counter(
            (row.method, self._why_left_aside(row))
            for row in self.store.measurements(self.hardware.name, self.family.name)
            if row.origin or not self._is_in_view(row)
        )
        for (method, reason), count in counts.items():
            log.info("this run leaves aside %d stored rows (%s), which %s", count, method, reason)

    def exclusive(self, dtype: str) -> AbstractContextManager[None]:
        """A lock by which two processes with one task take turns, so the second finds it done."""
        task = [self.hardware.name, self.family.name, str(self.method), self._software(), dtype]
        digest = hashlib.sha256(json.dumps(task, sort_keys=True).encode()).hexdigest()
        path = self.store.path.with_name("locks") / digest[:_LOCK_NAME_LENGTH]
        op = self.family.name
        return locked(
            path, f"another process is measuring the same {op} shapes in this home; waiting"
        )

    def _record_failure(self, job: Job, cause: Message) -> Failure:
        failure = Failure(
            op=self.family.name,
            shape=job.shape,
            method=str(self.method),
            kind=cause["kind"],
            reason=cause["reason"],
            software=self._software(job.shape.get("dtype")),
            role=job.role,
        )
        if not job.earlier:  # A shape that has a row keeps it.
            self.store.add_failure(self.hardware.name, failure)
        return failure

    def _measurement(self, job: Job, timing: Message, device_label: str) -> Measurement:
        fastest_us = self.family.fastest_possible_us(job.shape, self.hardware)
        flag = ""
        if timing["latency_us"] < fastest_us:
            flag = f"faster than the peak of {self.hardware.name} allows ({fastest_us:.4g} us)"
        return Measurement(
            op=self.family.name,
            shape=job.shape,
            method=str(self.method),
            device=device_label,
            software=self._software(job.shape.get("dtype")),
            role=job.role,
            flag=flag,
            **timing,
        )

    def _is_in_view(self, row: Outcome) -> bool:
        software = self._software(row.shape.get("dtype"))
        return row.method == str(self.method) and row.software == software

    def _why_left_aside(self, row: Measurement) -> str:
        if row.origin:
            return "come from a file"
        if row.method == str(self.method):
            return "have other software, or timed another call"
        return "have another method"

    def _software(self, dtype: str | None = None) -> Mapping[str, str]:
        return self.device.software_for(self.family.name, dtype)
