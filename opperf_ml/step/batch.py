"""A scheduler's batch, checked and packed as compiled code reads it."""

import struct
from array import array
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import starmap
from typing import Any

from numba import boolean, int64

from opperf_ml.compiled.jit import compile_now
from opperf_ml.compiled.pointers import integers
from opperf_ml.compiled.tuples import OBJECT, int_or_nan, item, tuple_length
from opperf_ml.core.errors import ShapeError, UsageError
from opperf_ml.core.fields import LARGEST_SIZE, Size

Batch = Iterable[Sequence[int]]  # Each request's new and cached tokens.

_NEW = Size("new tokens")
_CACHED = Size("cached tokens", least=0)
_PAIR = struct.Struct("2i")
_BLANK_PAIR = array("i", (0, 0))


def packed_batch(batch: Batch) -> "array[int]":
    """The pairs, one after another. Compiled code checks their range faster than Python could."""
    requests = _as_list(batch)
    snapshot = tuple(requests)  # No other thread can change this while it is read.
    packed = _BLANK_PAIR * len(snapshot)
    packed_at, _ = packed.buffer_info()
    if plain_pairs_packer()(snapshot, packed_at):
        return packed
    try:
        return array("i", b"".join(starmap(_PAIR.pack, requests)))
    except (TypeError, struct.error):
        return array("i", b"".join(starmap(_PAIR.pack, checked_batch(requests))))


def _pack_plain_pairs(requests: object, packed_at: int) -> bool:
    """Pack a tuple of requests, and say whether all were tuples of two plain ints within range."""
    packed = integers(packed_at, 0)
    for index in range(tuple_length(requests)):
        request = item(requests, index)
        if tuple_length(request) != 2:
            return False
        for place in range(2):
            tokens = int_or_nan(item(request, place))
            if not 0 <= tokens <= LARGEST_SIZE:
                return False
            packed[2 * index + place] = int(tokens)
    return True


@cache
def plain_pairs_packer() -> Callable[[object, int], bool]:
    """Compile the packing of the usual batch, or load it from the cache."""
    dispatcher = compile_now(_pack_plain_pairs, boolean(OBJECT, int64))
    return dispatcher.get_overload(dispatcher.signatures[0])


def batch_error(packed: "array[int]") -> ShapeError:
    """The error for a batch that compiled code turned down."""
    try:
        checked_batch(_PAIR.iter_unpack(packed))
    except ShapeError as error:
        return error
    return ShapeError("the batch gives an operator a shape that it does not allow")


def checked_batch(batch: Iterable[Any]) -> list[tuple[int, int]]:
    return [_checked_request(index, request) for index, request in enumerate(_as_list(batch))]


def checked_others(others: Iterable[Batch] | None, replicas: int) -> list[Batch]:
    """The batches of the other data-parallel ranks."""
    if others is None:
        return []
    if not isinstance(others, Iterable):
        raise UsageError(
            f"others is {others!r:.60}; it must be a list of batches, one for each other rank"
        )
    batches = list(others)
    if len(batches) >= replicas:
        raise UsageError(
            f"others has {len(batches)} batches, but ep / tp leaves {replicas - 1} other ranks"
        )
    return batches


def _checked_request(index: int, request: Any) -> tuple[int, int]:
    values = [request] if isinstance(request, str) else request  # "12" is not the pair (1, 2).
    try:
        given_new, given_cached = values
    except (TypeError, ValueError):
        raise ShapeError(
            f"request {index} is {request!r:.60}; it must be a pair (new tokens, cached tokens)"
        ) from None
    try:
        new = _NEW.encode(given_new)
        cached = _CACHED.encode(given_cached)
    except ShapeError as error:
        raise ShapeError(f"request {index}: {error}") from None
    if new + cached > LARGEST_SIZE:
        raise ShapeError(
            f"request {index} has {new + cached:,} tokens; it may have at most {LARGEST_SIZE:,}"
        )
    return new, cached


def _as_list(batch: Any) -> list[Any]:
    if batch.__class__ is list:
        return batch
    if not isinstance(batch, Iterable):
        raise ShapeError(
            f"the batch is {batch!r:.60}; it must be a list of (new tokens, cached tokens) pairs"
        )
    return batch.tolist() if hasattr(batch, "tolist") else list(batch)
