"""What an adapter does whatever its engine: size prefill, learn from each step, and report."""

import logging
import math
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from opperf_ml.core.errors import OpperfError
from opperf_ml.engines.probing import Prober
from opperf_ml.engines.settings import AdapterSettings
from opperf_ml.step.prefill_budget import LEAST_CHUNK, prompt_budget
from opperf_ml.step.step_model import StepModel
from opperf_ml.step.trace import TraceWriter

log = logging.getLogger(__name__)

REPORT_EVERY_S = 60.0


@dataclass
class _StepTotals:
    """Sums over the steps since the last report."""

    steps: int = 0
    late_steps: int = 0
    predicted_us: float = 0.0
    measured_us: float = 0.0
    relative_error: float = 0.0

    def add(self, predicted_us: float, measured_us: float, is_late: bool) -> None:
        self.steps += 1
        if is_late:
            self.late_steps += 1
        self.predicted_us += predicted_us
        self.measured_us += measured_us
        self.relative_error += abs(predicted_us / measured_us - 1)

    def report(self, has_target: bool) -> None:
        log.info(
            "%d steps: predicted %.1f ms and measured %.1f ms on average, mean error %.1f%%%s",
            self.steps,
            self.predicted_us / self.steps / 1000,
            self.measured_us / self.steps / 1000,
            100 * self.relative_error / self.steps,
            f", {self.late_steps / self.steps:.1%} late" if has_target else "",
        )


class Governor:
    """Holds an engine's steps to a latency target, with a step model that learns from them.

    A file that cannot be read or written costs a warning, and never stops the engine.
    """

    def __init__(self, step: StepModel, settings: AdapterSettings) -> None:
        self.step = step
        self.settings = settings
        self._target_ms = settings.target_ms or math.inf
        self._prober = Prober(decode_tokens=1 + step.speculative_tokens)
        self._has_warned_of_target = False
        self._totals = _StepTotals()
        self._reported_at = time.perf_counter()
        self._correction_file = _resume(step, settings.correction)
        self._trace = _open_trace(settings.trace)

    def prompt_budget(
        self,
        running: list[tuple[int, int]],
        prompts: Iterable[tuple[int, int]],
        most_tokens: int,
        align: int = 1,
    ) -> int | None:
        """Return the tokens that prompts may have in the next step, or None to give the target up.

        The arguments are those of `step.prefill_budget.prompt_budget`.
        """
        target_us = 1000 * self._target_ms
        budget = prompt_budget(
            self.step, target_us, self.settings.quantile, running, prompts, most_tokens, align
        )
        if budget is not None:
            return self._prober.limit(budget)
        probe_tokens = min(max(LEAST_CHUNK, align), most_tokens)
        if self._prober.try_probe(probe_tokens):
            return probe_tokens
        self._warn_once_of_target(len(running))
        return None

    def finished(self, batch: list[tuple[int, int]], measured_us: float) -> None:
        """Learn from a step that has run, and record it."""
        predicted_us = self.step.predict(batch)
        self.step.observe(batch, measured_us)
        is_late = measured_us > 1000 * self._target_ms
        if is_late:
            self._prober.note_late_step(batch)
        self._totals.add(predicted_us, measured_us, is_late)
        self._write_trace(batch, measured_us)
        if time.perf_counter() - self._reported_at >= REPORT_EVERY_S:
            self._report_and_save()

    def close(self) -> None:
        self._report_and_save()
        if self._trace:
            self._trace.close()
            self._trace = None

    def _warn_once_of_target(self, running_requests: int) -> None:
        if self._has_warned_of_target:
            return
        self._has_warned_of_target = True
        log.warning(
            "the target of %g ms cannot be met beside %d running requests, going by %d observed"
            " steps. Whenever that is so, prompts are scheduled for throughput",
            self._target_ms,
            running_requests,
            self.step.observations,
        )

    def _write_trace(self, batch: list[tuple[int, int]], measured_us: float) -> None:
        if not self._trace:
            return
        try:
            self._trace.write(batch, measured_us)
        except OSError as error:
            log.warning("the trace ends here: %s", error)
            self._trace = None

    def _report_and_save(self) -> None:
        self._reported_at = time.perf_counter()
        if not self._totals.steps:
            return
        self._totals.report(has_target=bool(self.settings.target_ms))
        self._totals = _StepTotals()
        if self._correction_file:
            try:
                self.step.save_correction(self._correction_file)
            except OpperfError as error:
                log.warning("%s", error)


def _resume(step: StepModel, correction_file: Path | None) -> Path | None:
    """Load what was learned before, and return the file if it may be saved to."""
    if correction_file and correction_file.exists():
        try:
            step.load_correction(correction_file)
        except OpperfError as error:
            log.warning("%s. Learning afresh, and leaving that file as it is", error)
            return None
        log.info("resuming from %d steps in %s", step.observations, correction_file)
    return correction_file


def _open_trace(path: Path | None) -> TraceWriter | None:
    try:
        return TraceWriter(path) if path else None
    except OSError as error:
        log.warning("no trace is kept: %s", error)
        return None
