"""A scheduler's batch, as compiled code reads it."""

import struct
from array import array
from collections.abc import Iterable, Sequence
from itertools import starmap
from typing import Any

from opperf_ml.core.errors import ShapeError, UsageError
from opperf_ml.core.fields import LARGEST_SIZE, Size

Batch = Iterable[Sequence[int]]

_NEW, _CACHED = Size("new tokens"), Size("cached tokens", least=0)
_PAIR = struct.Struct("2i")


def packed_batch(batch: Batch) -> "array[int]":
    """Each request's new and cached tokens. Their range is checked faster by compiled code."""
    requests = _listed(batch)
    try:
        return array("i", b"".join(starmap(_PAIR.pack, requests)))
    except (TypeError, struct.error):
        return array("i", b"".join(starmap(_PAIR.pack, checked_batch(requests))))


def refusal(packed: "array[int]") -> ShapeError:
    """The error for a batch that compiled code turned down."""
    try:
        checked_batch(_PAIR.iter_unpack(packed))
    except ShapeError as error:
        return error
    return ShapeError("the batch gives an operator a shape that it does not allow")


def checked_batch(batch: Iterable[Any]) -> list[tuple[int, int]]:
    pairs = []
    for index, request in enumerate(_listed(batch)):
        try:
            new, cached = (
                [request] if isinstance(request, str) else request
            )  # "12" is not the pair (1, 2).
        except (TypeError, ValueError):
            raise ShapeError(
                f"request {index} is {request!r:.60}; it must be a pair (new tokens, cached tokens)"
            ) from None
        try:
            pairs.append((_NEW.encode(new), _CACHED.encode(cached)))
        except ShapeError as error:
            raise ShapeError(f"request {index}: {error}") from None
        if sum(pairs[-1]) > LARGEST_SIZE:
            raise ShapeError(
                f"request {index} has {sum(pairs[-1]):,} tokens; it may have at most {LARGEST_SIZE:,}"
            )
    return pairs


def checked_others(others: Any, replicas: int) -> list[Batch]:
    if others is not None and not isinstance(others, Iterable):
        raise UsageError(
            f"others is {others!r:.60}; it must be a list of batches, one for each other rank"
        )
    batches = [] if others is None else list(others)
    if len(batches) >= replicas:
        raise UsageError(
            f"others has {len(batches)} batches, but ep / tp leaves {replicas - 1} other ranks"
        )
    return batches


def _listed(batch: Any) -> list[Any]:
    if batch.__class__ is list:
        return batch
    if not isinstance(batch, Iterable):
        raise ShapeError(
            f"the batch is {batch!r:.60}; it must be a list of (new tokens, cached tokens) pairs"
        )
    return batch.tolist() if hasattr(batch, "tolist") else list(batch)
