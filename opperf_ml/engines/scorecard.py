"""Each request's targets, and the count of requests that met them, for the log and Prometheus."""

import logging
import math
from collections import Counter
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

from opperf_ml.core import arguments
from opperf_ml.core.errors import UsageError
from opperf_ml.engines.settings import AdapterSettings

log = logging.getLogger(__name__)

WITHIN = "within_targets"
LATE_TTFT = "late_ttft"  # Whatever its TPOT.
LATE_TPOT = "late_tpot"


class Targets(NamedTuple):
    """Either is infinite where there is no target."""

    ttft_us: float
    tpot_us: float


class Scorecard:
    """Reads requests' targets, and counts how they fared."""

    def __init__(self, settings: AdapterSettings, rank: int) -> None:
        self._settings = settings
        self._has_warned = False
        self._outcomes = Counter[str]()  # Since the last report.
        self._counters = {
            outcome: _requests_counter().labels(engine=str(rank), outcome=outcome)
            for outcome in (WITHIN, LATE_TTFT, LATE_TPOT)
        }

    def targets_of(self, own: Mapping[str, Any]) -> Targets:
        """Return a request's targets: those among its `own` arguments, or else the server's."""
        return Targets(
            ttft_us=self._target_us("ttft_ms", own.get("ttft_ms"), self._settings.ttft_ms),
            tpot_us=self._target_us("tpot_ms", own.get("tpot_ms"), self._settings.tpot_ms),
        )

    def count(self, targets: Targets, ttft_us: float, tpot_us: float) -> None:
        if ttft_us > targets.ttft_us:
            outcome = LATE_TTFT
        elif tpot_us > targets.tpot_us:
            outcome = LATE_TPOT
        else:
            outcome = WITHIN
        self._outcomes[outcome] += 1
        self._counters[outcome].inc()

    def report(self) -> None:
        requests = self._outcomes.total()
        if not requests:
            return
        log.info(
            "%d requests: %.1f%% within their targets, %d late in TTFT and %d more in TPOT",
            requests,
            100 * self._outcomes[WITHIN] / requests,
            self._outcomes[LATE_TTFT],
            self._outcomes[LATE_TPOT],
        )
        self._outcomes.clear()

    def _target_us(self, name: str, own_ms: Any, servers_ms: float | None) -> float:
        """One client's mistake must not turn the scheduler off for all, nor flood the log."""
        if own_ms is not None:
            try:
                return 1000 * arguments.positive(name, _as_number(own_ms))
            except (UsageError, ValueError, OverflowError):
                self._warn_once(name, own_ms)
        return 1000 * (servers_ms or math.inf)

    def _warn_once(self, name: str, value: Any) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "a request's %s is %.60r, which is not a positive number."
                " Such requests get the server's target",
                name,
                value,
            )


def _as_number(value: Any) -> Any:
    """Some clients can send only text."""
    return float(value) if isinstance(value, str) else value


@cache
def _requests_counter() -> Any:
    """Another process's /metrics shows this where PROMETHEUS_MULTIPROC_DIR is set."""
    import prometheus_client  # The engine brings it.

    return prometheus_client.Counter(
        "opperf_ml_requests",
        "Finished requests, by whether they met their TTFT and TPOT targets.",
        ["engine", "outcome"],
    )
