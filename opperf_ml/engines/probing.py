"""Finding out whether a latency target that looks out of reach can be met after all.

Only a small chunk can show that small chunks are quicker than predicted. So before the target is
given up, one is tried: a *probe*. Each probe that is late makes the next one rarer.
"""

_NO_LIMIT = 2**30
_BACKOFF = 4  # How many times longer the wait for a probe gets, after one that was late.
_LONGEST_WAIT_STEPS = 256


class Prober:
    """Decides when to probe, and limits the chunks that follow a probe."""

    def __init__(self, decode_tokens: int) -> None:
        self._decode_tokens = decode_tokens
        self._probe_tokens = 0  # Of the probe under way, or 0 if there is none.
        self._wait_steps = 1  # Between probes, counting only the steps that give the target up.
        self._steps_to_next_probe = 0
        # Small chunks say little of large ones, so after a probe this only doubles with each step.
        self._chunk_limit = _NO_LIMIT

    def limit(self, budget: int) -> int:
        """Return how much to use of a budget that is predicted to meet the target."""
        self._probe_tokens = 0
        self._chunk_limit = min(2 * self._chunk_limit, _NO_LIMIT)
        return min(budget, self._chunk_limit)

    def try_probe(self, tokens: int) -> bool:
        """For a step that is predicted to miss the target, begin a probe if one is due."""
        if self._steps_to_next_probe > 0:
            self._steps_to_next_probe -= 1
            self._probe_tokens = 0
            return False
        self._probe_tokens = tokens
        self._chunk_limit = tokens
        return True

    def note_late_step(self, batch: list[tuple[int, int]]) -> None:
        """Back off, if the step that missed the target was the probe."""
        if not self._is_probe(batch):
            return
        self._wait_steps = min(_BACKOFF * self._wait_steps, _LONGEST_WAIT_STEPS)
        self._steps_to_next_probe = self._wait_steps
        self._probe_tokens = 0
        self._chunk_limit = _NO_LIMIT

    def _is_probe(self, batch: list[tuple[int, int]]) -> bool:
        # Under async scheduling, the step that ends during a probe may be an earlier, larger one.
        if not self._probe_tokens:
            return False
        most_new_tokens = max(new for new, _ in batch)
        return most_new_tokens <= max(self._probe_tokens, self._decode_tokens)
