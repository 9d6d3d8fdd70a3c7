"""Checking what a router says of a replica and of a new request."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

from opperf_ml.core.errors import ShapeError, UsageError
from opperf_ml.core.fields import LARGEST_SIZE, Size
from opperf_ml.simulation.forecasts.replay import Occupancy, Prompt
from opperf_ml.step.batch import Batch, checked_batch, packed_batch

Waiting = Iterable[int | Sequence[int]]

_PROMPT_TOKENS = Size("prompt_tokens")
_CACHED = Size("cached", least=0)
LONGEST_US = 10**12  # Eleven days. A longer time is a clock's reading, or in another unit.


def checked_prompt(prompt_tokens: int, cached: int) -> Prompt:
    prompt_tokens = _PROMPT_TOKENS.encode(prompt_tokens)
    cached = _CACHED.encode(cached)
    if cached > prompt_tokens:
        raise ShapeError(
            f"`cached=` is {cached:,}; it counts tokens of the prompt, which has {prompt_tokens:,}"
        )
    to_go = max(prompt_tokens - cached, 1)  # The last token is always computed, for its logits.
    return to_go, prompt_tokens - to_go


def checked_occupancy(
    running: Batch, waiting: Waiting, elapsed_us: float, kv_share: float | None, decode_tokens: int
) -> Occupancy:
    news, caches = _columns("running", _listed("running", running))
    contexts: Sequence[int] = caches
    begun = []
    if max(news, default=0) > decode_tokens:
        requests = list(zip(news, caches, strict=True))
        contexts = [cached for new, cached in requests if new <= decode_tokens]
        begun = [(new, cached) for new, cached in requests if new > decode_tokens]
    prompts = [_as_pair(prompt) for prompt in _listed("waiting", waiting)]
    return Occupancy(
        contexts=contexts,
        begun=begun,
        waiting=list(zip(*_columns("waiting", prompts), strict=True)),
        elapsed_us=_within("elapsed_us", elapsed_us, most=LONGEST_US),
        kv_share=None if kv_share is None else _within("kv_share", kv_share, most=1),
    )


def _listed(name: str, requests: Any) -> list[Any]:
    if requests.__class__ is list:
        return requests
    if not isinstance(requests, Iterable) or isinstance(requests, str | bytes | Mapping):
        raise ShapeError(
            f"`{name}=` is {requests!r:.60}; it must be a list with an entry for each request"
        )
    return list(requests)


def _as_pair(prompt: Any) -> Any:
    """A length alone is a prompt of which nothing is cached."""
    is_length = prompt.__class__ is int or isinstance(prompt, Real | str)
    return (prompt, 0) if is_length else prompt


def _columns(name: str, requests: list[Any]) -> tuple[Sequence[int], Sequence[int]]:
    """The new tokens of each request, and the cached tokens of each."""
    try:
        packed = packed_batch(requests)
        news = packed[::2]
        caches = packed[1::2]
        if packed and (min(news) < 1 or min(caches) < 0 or max(news) + max(caches) > LARGEST_SIZE):
            checked_batch(requests)  # It is slow, but names the request that is at fault.
    except ShapeError as error:
        raise ShapeError(f"in `{name}=`, {error}") from None
    return news, caches


def _within(name: str, value: Any, most: int) -> float:
    is_number = value.__class__ is float or isinstance(value, Real)
    if not (is_number and 0 <= value <= most):
        raise UsageError(f"`{name}=` is {value!r:.60}; it must be a number from 0 to {most:,}")
    return float(value)
