"""Playing a replica's next steps, to see what a new request would get if no other came after it.

The steps are formed as `schedulers/` forms them, but from lengths alone, and in a few microseconds
each: the decodes are packed once, and a run of one prompt's chunks is priced by its middle step.
"""

from array import array
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from opperf_ml.core.constants import assumed
from opperf_ml.core.fields import LARGEST_SIZE
from opperf_ml.simulation.schedulers import scheduler_of
from opperf_ml.simulation.schedulers.base import BatchingRules
from opperf_ml.step.step_model import StepModel

USUAL_ANSWER_TOKENS = assumed(
    256, "The mean length of a chat's answer, from which a forecast tells how soon requests end."
)
_LEAST_STRAIGHT_TOKENS = assumed(
    16_384, "A chunk's time is taken as straight while its context doubles, or grows by this much."
)

Prompt = tuple[int, int]  # Its tokens to go, and its cached tokens.


class Occupancy(NamedTuple):
    """The requests that a replica has."""

    contexts: Sequence[int] = ()  # The cached tokens of each request that decodes.
    begun: Sequence[Prompt] = ()  # These have their seats and their cache.
    waiting: Sequence[Prompt] = ()
    elapsed_us: float = 0.0  # How long ago the prompts were as they are given here.
    kv_share: float | None = None  # The share of the cache in use, if it is known.


class Shortage(Enum):
    """What keeps a request from starting until another ends."""

    SEATS = auto()
    CACHE = auto()


class Outlook(NamedTuple):
    """The new request's times, counted from when the scheduler has it."""

    ttft_us: float
    tpot_us: float
    delay_us: float  # What its prompt adds to the time of each request that decodes meanwhile.
    shortage: Shortage | None  # What it, or a request ahead of it, has to wait for.


class Forecaster:
    """One replica's settings. Nothing here changes, so any thread may use it."""

    def __init__(self, step: StepModel, rules: BatchingRules, chooses_ahead: bool) -> None:
        self.step = step
        self.rules = rules
        self.stages = step.pp
        self.most_running = rules.most_running
        self.decodes_beside_prompts = scheduler_of(step.engine).decodes_beside_prompts
        # On average, half of the step in flight is left. The next may be chosen already.
        self.steps_missed = 1.5 if chooses_ahead and step.pp == 1 else 0.5

    def outlook(self, prompt: Prompt, occupancy: Occupancy, answer_tokens: float) -> Outlook:
        """Requests are taken to end only when their room is needed, by `answer_tokens`."""
        replay = _Replay(self, occupancy, answer_tokens)
        missed_us = self.steps_missed * replay.decode_step_us()
        for begun in occupancy.begun:
            replay.compute(*begun)
        for waiting in occupancy.waiting:
            replay.admit(sum(waiting))
            replay.compute(*waiting)
        replay.pass_time_until(occupancy.elapsed_us)
        replay.admit(sum(prompt))
        delay_us = replay.compute_last(*prompt)
        return Outlook(
            ttft_us=missed_us + replay.done_us - occupancy.elapsed_us,
            tpot_us=replay.decode_step_us() / self.rules.accept_length,
            delay_us=delay_us,
            shortage=replay.shortage,
        )


class _Replay:
    """A replica on a clock of its own. The *open step* is the one that is being given its work."""

    def __init__(self, replica: Forecaster, occupancy: Occupancy, answer_tokens: float) -> None:
        self._replica = replica
        self._rules = rules = replica.rules
        self._predict = replica.step._predict_packed
        self._answer_steps = answer_tokens / rules.accept_length

        self._decodes = _packed_decodes(occupancy.contexts, rules.decode_tokens)
        self._requests = len(occupancy.contexts) + len(occupancy.begun)
        self._held_bytes = _held_bytes(occupancy, rules)
        self.shortage: Shortage | None = None

        self._start_us = 0.0  # Of the open step.
        self.done_us = 0.0  # When the last step ended. In a pipeline, that is after the next began.
        self._steps = 0
        self._work_us = 0.0  # The sum of those steps' times.
        self._steps_since_one_ended = 0.0
        self._full_step_us = 0.0  # A decode step of the replica when it is full.
        self._open_step()

    def decode_step_us(self) -> float:
        return self._predict(self._decodes)

    def admit(self, tokens: int) -> None:
        """Give a request a seat and cache, once enough others have ended."""
        needed_bytes = self._rules.memory.request_bytes(tokens)
        while shortage := self._shortage(needed_bytes):
            self.shortage = shortage
            self._wait_until_one_ends()
        self._requests += 1
        self._held_bytes += needed_bytes

    def compute(self, to_go: int, cached: int) -> None:
        """Run the steps that a prompt fills, and leave its last chunk in the open step."""
        self._find_step_for(to_go)
        while to_go > self._tokens_left and self._rules.chunked_prefill:
            chunk = self._tokens_left
            steps = 1 if self._chunks else _like_steps(to_go, cached, chunk)
            self._chunks.extend((chunk, cached + chunk * (steps - 1) // 2))
            self._run_step(steps)
            to_go -= chunk * steps
            cached += chunk * steps
        self._chunks.extend((to_go, cached))
        self._tokens_left -= to_go
        context = min(to_go + cached, LARGEST_SIZE - self._rules.decode_tokens)
        self._next_decodes.extend((self._rules.decode_tokens, context))

    def compute_last(self, to_go: int, cached: int) -> float:
        """Run a prompt to its first token, and return the time that this costs the decodes."""
        self._find_step_for(to_go)
        has_company = bool(self._decodes or self._chunks)
        first_step_us = self._open_step_us()
        later_step_us = 0.0
        if self._replica.decodes_beside_prompts:
            later_step_us = self._predict(self._decodes + self._next_decodes)
        steps_before = self._steps
        work_before_us = self._work_us
        self.compute(to_go, cached)
        self._run_step()
        if not has_company:
            return 0.0
        steps = self._steps - steps_before
        without_it_us = first_step_us + (steps - 1) * later_step_us
        share_not_overlapped = (1 + (steps - 1) / self._replica.stages) / steps
        return max(self._work_us - work_before_us - without_it_us, 0.0) * share_not_overlapped

    def pass_time_until(self, time_us: float) -> None:
        """A step that began before this time takes no more work."""
        if self._start_us < time_us:
            self._run_any_chunks()
            self._start_us = max(self._start_us, time_us)

    def _shortage(self, needed_bytes: float) -> Shortage | None:
        if self._requests >= self._replica.most_running:
            return Shortage.SEATS
        if self._requests and self._held_bytes + needed_bytes > self._rules.memory.kv_bytes:
            return Shortage.CACHE
        return None

    def _wait_until_one_ends(self) -> None:
        """By Little's law, of n requests that take L steps each, one ends in every L / n steps."""
        self._run_any_chunks()
        self._full_step_us = self._full_step_us or self.decode_step_us()
        self._steps_since_one_ended -= self._answer_steps / self._requests
        if self._steps_since_one_ended < 0:
            self._start_us -= self._steps_since_one_ended * self._full_step_us
            self._steps_since_one_ended = 0.0
        self._held_bytes -= self._held_bytes / self._requests
        self._requests -= 1
        del self._decodes[:2]
        self._open_step()

    def _find_step_for(self, to_go: int) -> None:
        least_tokens = 1 if self._rules.chunked_prefill else to_go
        if self._tokens_left < least_tokens:
            self._run_any_chunks()

    def _run_any_chunks(self) -> None:
        if self._chunks:
            self._run_step()

    def _run_step(self, repeats: int = 1) -> None:
        step_us = self._open_step_us()
        stage_us = step_us / self._replica.stages
        self._start_us += repeats * stage_us
        self.done_us = max(self.done_us + repeats * stage_us, self._start_us + step_us - stage_us)
        self._steps += repeats
        self._work_us += repeats * step_us
        if self._replica.decodes_beside_prompts:
            self._steps_since_one_ended += repeats
        self._decodes += self._next_decodes
        self._open_step()

    def _open_step(self) -> None:
        self._chunks = array("i")
        self._next_decodes = array("i")  # Those whose prompts end in this step.
        decode_tokens = len(self._riders()) // 2 * self._rules.decode_tokens
        # A router's view may be stale, and have more decodes than a step could hold.
        self._tokens_left = max(self._rules.max_batch_tokens - decode_tokens, 1)

    def _open_step_us(self) -> float:
        return self._predict(self._riders() + self._chunks)

    def _riders(self) -> "array[int]":
        """The decodes that share a step with prompts."""
        return self._decodes if self._replica.decodes_beside_prompts else array("i")


def _packed_decodes(contexts: Sequence[int], decode_tokens: int) -> "array[int]":
    longest = LARGEST_SIZE - decode_tokens
    if decode_tokens > 1:  # Drafts must not take a request past the longest that can be priced.
        contexts = [min(context, longest) for context in contexts]
    packed = array("i", [decode_tokens]) * (2 * len(contexts))
    packed[1::2] = array("i", contexts)
    return packed


def _held_bytes(occupancy: Occupancy, rules: BatchingRules) -> float:
    memory = rules.memory
    if occupancy.kv_share is not None:
        return occupancy.kv_share * memory.kv_bytes
    # If they add up to more than the cache, they must be sharing prefixes.
    lengths = map(sum, occupancy.begun)
    return min(memory.request_bytes(*occupancy.contexts, *lengths), memory.kv_bytes)


def _like_steps(to_go: int, cached: int, chunk: int) -> int:
    """Count a prompt's next whole chunks, short of its last, whose times lie on a line."""
    straight_tokens = max(cached, _LEAST_STRAIGHT_TOKENS, chunk)
    return min(to_go - 1, straight_tokens) // chunk
