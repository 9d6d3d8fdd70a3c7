"""Timing an engine's steps from its scheduler, which sees only when each is sent and comes back.

Steps overlap in three ways:

- With async scheduling a step is sent while the one before it runs, and starts when that one ends.
- In a pipeline, a step enters each stage when the one before it has left that stage.
- Where the worker runs in the scheduler's thread, a step's output is read only once the next step
  has been launched. A long launch *hides* the moment at which the step ended.
"""

from collections import deque
from dataclasses import dataclass

from opperf_ml.core.constants import assumed
from opperf_ml.step.prefill_budget import LEAST_CHUNK
from opperf_ml.step.step_model import StepModel

Batch = list[tuple[int, int]]

_MOST_STEPS_IN_FLIGHT = 16
_HIDDEN_WAIT = assumed(0.2, "A wait under this share of the launch before it is the host's work.")
_LIKE_LAUNCH = assumed(0.5, "A graph's launch takes less than this share of an eager one.")
_TIGHT_BOUNDS = assumed(1.1, "A step's time is known once its bounds are within this factor.")


@dataclass
class _SentStep:
    key: object
    batch: Batch
    sent_us: float
    launch_us: float = 0.0  # For so long the scheduler's thread was busy with sending it.

    @property
    def launched_us(self) -> float:
        return self.sent_us + self.launch_us


class StepTimer:
    """Works out the time that each step would have taken by itself."""

    def __init__(self, step: StepModel) -> None:
        self._step = step
        self._in_flight = deque[_SentStep](maxlen=_MOST_STEPS_IN_FLIGHT)
        self._stages_free_us = [0.0] * step.pp  # After the steps that have ended.
        self._last_read_us = 0.0
        self._was_host_bound = False
        self._is_start_in_doubt = False  # Of the next step, since a long one's end was hidden.

    def sent(self, key: object, batch: Batch, now_us: float) -> None:
        """Note that the scheduler began to make this step at `now_us`."""
        self._in_flight.append(_SentStep(key, batch, now_us))

    def launched(self, key: object, now_us: float) -> None:
        """Note that the worker has taken the step. It counts only if nothing came in between."""
        newest = self._in_flight[-1] if self._in_flight else None
        if newest and newest.key is key and newest.sent_us >= self._last_read_us:
            newest.launch_us = now_us - newest.sent_us

    def next_start_us(self, now_us: float) -> float:
        """Predict when a step that is sent now will start."""
        free_us = self._stages_free_us[0]
        for step in self._in_flight:
            first_stage_us = self._step.predict(step.batch) * self._shares(step)[0]
            free_us = max(free_us, step.sent_us) + first_stage_us
        return max(free_us, now_us) if self._in_flight else now_us

    def ended(self, key: object, now_us: float) -> tuple[Batch, float] | None:
        """Note that a step's output is read. Return its batch and its time, if that is known."""
        if not any(step.key is key for step in self._in_flight):
            return None
        step = self._in_flight.popleft()
        while step.key is not key:
            step = self._in_flight.popleft()

        time_us: float | None
        if self._is_end_hidden(now_us):
            time_us = self._hidden_time_us(step, now_us)
        else:
            time_us = self._seen_time_us(step, now_us)
        self._last_read_us = now_us
        return (step.batch, time_us) if time_us and time_us > 0 else None

    def _is_end_hidden(self, now_us: float) -> bool:
        if not self._in_flight:
            return False
        newest = self._in_flight[-1]
        return now_us - newest.launched_us < _HIDDEN_WAIT * newest.launch_us

    def _seen_time_us(self, step: _SentStep, now_us: float) -> float | None:
        time_us = self._time_to_end_at(step, now_us)
        self._pass_through_stages(step, time_us)
        is_start_known = not self._is_start_in_doubt
        self._was_host_bound = False
        self._is_start_in_doubt = False
        return max(time_us, step.launch_us) if is_start_known else None

    def _hidden_time_us(self, step: _SentStep, now_us: float) -> float | None:
        """The step took at least its own launch, and ended by now. That is not always enough."""
        hiding = self._in_flight[-1]
        least_us = self._time_to_end_at(step, step.launched_us)
        most_us = self._time_to_end_at(step, now_us)
        predicted_us = self._step.predict(step.batch)

        # Where one long launch follows another, the host sets the pace if the device keeps up.
        has_long_launch = step.launch_us >= _LIKE_LAUNCH * hiding.launch_us
        keeps_up = not self._host_bound_us(step) < predicted_us <= most_us
        is_tight = most_us <= _TIGHT_BOUNDS * step.launch_us
        is_known = has_long_launch and (is_tight or (self._was_host_bound and keeps_up))
        self._was_host_bound = has_long_launch and keeps_up
        self._is_start_in_doubt = has_long_launch and not is_known

        if not is_known:
            self._pass_through_stages(step, min(max(predicted_us, least_us), most_us))
            return None
        self._pass_through_stages(step, max(least_us, 0.0))
        between_launches_us = now_us - step.launched_us - hiding.launch_us
        return step.launch_us + between_launches_us

    def _host_bound_us(self, step: _SentStep) -> float:
        """A step that is predicted to take longer than this is thought to wait for the device."""
        return _TIGHT_BOUNDS * max(step.launch_us, self._step.predict([(LEAST_CHUNK, 0)]))

    def _time_to_end_at(self, step: _SentStep, end_us: float) -> float:
        """Find the time that makes a step end then, given when each stage came free."""
        shares = self._shares(step)
        return min(
            (end_us - max(free_us, step.sent_us)) / sum(shares[stage:])
            for stage, free_us in enumerate(self._stages_free_us)
        )

    def _pass_through_stages(self, step: _SentStep, time_us: float) -> None:
        reached_us = step.sent_us
        for stage, share in enumerate(self._shares(step)):
            reached_us = max(reached_us, self._stages_free_us[stage]) + share * time_us
            self._stages_free_us[stage] = reached_us

    def _shares(self, step: _SentStep) -> tuple[float, ...]:
        return self._step._stage_shares(step.batch)
