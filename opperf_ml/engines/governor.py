"""What an adapter does whatever its engine: size prefill, learn from each step, and report."""

import logging
import math
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from opperf_ml.engines.correction_file import CorrectionFile
from opperf_ml.engines.peers import PeerFilter
from opperf_ml.engines.probing import Prober
from opperf_ml.engines.scorecard import Scorecard
from opperf_ml.engines.settings import AdapterSettings
from opperf_ml.engines.timing import StepTimer
from opperf_ml.llm.graphs import GRAPH_MODES, Replay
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

    def __init__(
        self, step: StepModel, settings: AdapterSettings, scorecard: Scorecard | None = None
    ) -> None:
        self.step = step
        self.settings = settings
        self.timer = StepTimer(step)
        self.target_us = 1000 * (settings.target_ms or math.inf)
        self._prober = Prober(decode_tokens=1 + step.speculative_tokens)
        self._peers = PeerFilter(step, self.target_us, settings.quantile)
        self._has_warned_of_target = False
        self._totals = _StepTotals()
        self._scorecard = scorecard
        self._reported_at = time.perf_counter()
        self._correction_file = None
        if settings.correction:
            self._correction_file = CorrectionFile(step, settings.correction)
        self._trace = _open_trace(settings.trace)
        self._warn_of_floors()

    def prompt_budget(
        self,
        running: list[tuple[int, int]],
        prompts: Iterable[tuple[int, int]],
        most_tokens: int,
        align: int = 1,
    ) -> int | None:
        """Return the tokens that prompts may have in the next step, or None if too few fit.

        The arguments are those of `step.prefill_budget.prompt_budget`.
        """
        quantile = self.settings.quantile
        return prompt_budget(
            self.step, self.target_us, quantile, running, prompts, most_tokens, align
        )

    def tokens_to_use(
        self, budget: int | None, decodes: int, align: int, splits_blocks: bool = False
    ) -> int | None:
        """Decide what prompts get, given the tokens that are predicted to fit the target.

        Args:
            budget: Those tokens, or None if too few fit to be of use.
            decodes: The requests that the step serves besides.
            align: Chunks are multiples of this, as a hybrid model's are of its large block.
            splits_blocks: The engine takes part of a block all the same.

        Returns:
            The tokens, or None to give the target up and schedule for throughput.
        """
        if budget is not None:
            return self._prober.limit(budget)
        can_probe = splits_blocks or align <= LEAST_CHUNK
        if can_probe and self._prober.try_probe(LEAST_CHUNK):
            return LEAST_CHUNK
        if align > LEAST_CHUNK:  # One block is an efficient chunk, and misses the target least.
            self._warn_once_of_target(decodes, f"get one block of {align} tokens")
            return align
        self._warn_once_of_target(decodes, "are scheduled for throughput")
        return None

    def finished(self, batch: list[tuple[int, int]], measured_us: float) -> None:
        """Learn from a step that has run, and record it."""
        predicted_us = self.step.predict(batch)
        if self.step.replicas == 1 or self._peers.is_own(batch, predicted_us, measured_us):
            self.step.observe(batch, measured_us)
        is_late = measured_us > self.target_us
        if is_late:
            self._prober.note_late_step(batch)
        self._totals.add(predicted_us, measured_us, is_late)
        self._write_trace(batch, measured_us)
        if time.perf_counter() - self._reported_at >= REPORT_EVERY_S:
            self._report_and_save()

    def close(self) -> None:
        self._report_and_save()
        if self._correction_file:
            self._correction_file.close()
        if self._trace:
            self._trace.close()
            self._trace = None

    def _warn_of_floors(self) -> None:
        """Say at once if not even the smallest step is likely to meet a target."""
        settings = self.settings
        prompt_ms = self.step.predict([(LEAST_CHUNK, 0)]) / 1000
        remedy = "Raise the target"
        if GRAPH_MODES[self.step.graph_mode].prompts is Replay.NOTHING:
            remedy = (
                f"In the graph mode {self.step.graph_mode}, such steps are launched eagerly."
                " Raise the target, or capture piecewise graphs"
            )
        for name, target_ms in (("target", settings.target_ms), ("TTFT target", settings.ttft_ms)):
            if target_ms and target_ms < prompt_ms:
                log.warning(
                    "the %s of %g ms is below the %.0f ms that any step with a prompt is predicted"
                    " to take. %s",
                    name,
                    target_ms,
                    prompt_ms,
                    remedy,
                )
        decode_tokens = 1 + self.step.speculative_tokens
        token_ms = self.step.predict([(decode_tokens, 1)]) / decode_tokens / 1000
        if settings.tpot_ms and settings.tpot_ms < token_ms:
            log.warning(
                "the TPOT target of %g ms is below the %.1f ms that a token is predicted to take on"
                " an idle server. A target that cannot be met holds no prompt back",
                settings.tpot_ms,
                token_ms,
            )

    def _warn_once_of_target(self, running_requests: int, fate_of_prompts: str) -> None:
        if self._has_warned_of_target:
            return
        self._has_warned_of_target = True
        log.warning(
            "the target of %g ms cannot be met beside %d running requests, going by %d observed"
            " steps. Whenever that is so, prompts %s",
            self.settings.target_ms,
            running_requests,
            self.step.observations,
            fate_of_prompts,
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
        if self._scorecard:
            self._scorecard.report()
        if not self._totals.steps:
            return
        self._totals.report(has_target=bool(self.settings.target_ms))
        self._totals = _StepTotals()
        if self._correction_file:
            self._correction_file.save()


def _open_trace(path: Path | None) -> TraceWriter | None:
    try:
        return TraceWriter(path) if path else None
    except OSError as error:
        log.warning("no trace is kept: %s", error)
        return None
