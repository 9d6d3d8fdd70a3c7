"""What an adapter does whatever its engine: size prefill, learn from each step, and report."""

import logging
import time
from collections.abc import Iterable
from dataclasses import dataclass

from opperf_ml.core.errors import OpperfError
from opperf_ml.engines.settings import Settings
from opperf_ml.step.prefill_budget import LEAST_CHUNK, prompt_budget
from opperf_ml.step.step_model import StepModel
from opperf_ml.step.trace import TraceWriter

log = logging.getLogger(__name__)

REPORT_EVERY_S = 60.0
_NO_RAMP = 2**30
_RAREST_PROBE = 256  # In steps that were given up on.


@dataclass
class _Tally:
    steps: int = 0
    late: int = 0
    predicted_us: float = 0.0
    measured_us: float = 0.0
    errors: float = 0.0


class Governor:
    def __init__(self, step: StepModel, settings: Settings) -> None:
        self.step, self.settings = step, settings
        self._tally, self._reported_at, self._has_given_up = _Tally(), time.perf_counter(), False
        self._probe_tokens, self._steps_to_probe, self._probe_interval = 0, 0, 1
        self._ramp_tokens = (
            _NO_RAMP  # Small chunks say little of large ones, so after a probe they only double.
        )
        self._correction, self._trace = settings.correction, None
        try:
            if self._correction and self._correction.exists():
                step.load_correction(self._correction)
                log.info("resuming from %d steps in %s", step.observations, self._correction)
        except OpperfError as error:
            log.warning("%s. Learning afresh, and leaving that file as it is", error)
            self._correction = None
        try:
            self._trace = TraceWriter(settings.trace) if settings.trace else None
        except OSError as error:
            log.warning("no trace is kept: %s", error)

    def prompt_budget(
        self,
        running: list[tuple[int, int]],
        prompts: Iterable[tuple[int, int]],
        most_tokens: int,
        align: int = 1,
    ) -> int | None:
        """As `policy.prompt_budget`. Only a small chunk can show that small chunks are quicker than predicted, so one
        is tried before giving up, and again ever more rarely."""
        target_ms, quantile = self.settings.target_ms or float("inf"), self.settings.quantile
        budget = prompt_budget(
            self.step, 1000 * target_ms, quantile, running, prompts, most_tokens, align
        )
        self._probe_tokens = 0
        if budget is not None:
            self._ramp_tokens = min(2 * self._ramp_tokens, _NO_RAMP)
            return min(budget, self._ramp_tokens)
        if self._steps_to_probe <= 0:
            self._probe_tokens = self._ramp_tokens = min(max(LEAST_CHUNK, align), most_tokens)
            return self._probe_tokens
        self._steps_to_probe -= 1
        if not self._has_given_up:
            self._has_given_up = True
            log.warning(
                "the target of %g ms cannot be met beside %d running requests, going by %d observed steps."
                " Whenever that is so, prompts are scheduled for throughput",
                *(target_ms, len(running), self.step.observations),
            )
        return None

    def finished(self, batch: list[tuple[int, int]], measured_us: float) -> None:
        tally, predicted_us = self._tally, self.step.predict(batch)
        self.step.observe(batch, measured_us)
        tally.steps += 1
        tally.late += (is_late := measured_us > 1000 * (self.settings.target_ms or float("inf")))
        if is_late and self._is_probe(batch):
            self._steps_to_probe = self._probe_interval = min(
                4 * self._probe_interval, _RAREST_PROBE
            )
            self._probe_tokens, self._ramp_tokens = 0, _NO_RAMP
        tally.predicted_us += predicted_us
        tally.measured_us += measured_us
        tally.errors += abs(predicted_us / measured_us - 1)
        try:
            if self._trace:
                self._trace.write(batch, measured_us)
        except OSError as error:
            log.warning("the trace ends here: %s", error)
            self._trace = None
        if time.perf_counter() - self._reported_at >= REPORT_EVERY_S:
            self._report()

    def _is_probe(self, batch: list[tuple[int, int]]) -> bool:
        """Under async scheduling, the step that ends during a probe may be an earlier and larger one."""
        return bool(self._probe_tokens) and max(batch)[0] <= max(
            self._probe_tokens, 1 + self.step.speculative_tokens
        )

    def close(self) -> None:
        self._report()
        if self._trace:
            self._trace.close()
            self._trace = None

    def _report(self) -> None:
        """Also saves the correction."""
        tally, self._tally, self._reported_at = self._tally, _Tally(), time.perf_counter()
        if not tally.steps:
            return
        late = f", {tally.late / tally.steps:.1%} late" if self.settings.target_ms else ""
        means_ms = (each / tally.steps / 1000 for each in (tally.predicted_us, tally.measured_us))
        message = "%d steps: predicted %.1f ms and measured %.1f ms on average, mean error %.1f%%%s"
        log.info(message, tally.steps, *means_ms, 100 * tally.errors / tally.steps, late)
        try:
            if self._correction:
                self.step.save_correction(self._correction)
        except OpperfError as error:
            log.warning("%s", error)
