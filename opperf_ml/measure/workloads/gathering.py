"""Attention in plain torch where every query has keys of its own.

Each query's keys are gathered into its `slots`. That copies them, so the queries go in blocks.
"""

import torch
from torch import Tensor

from opperf_ml.core.fields import Shape

_KEYS_AT_ONCE = 2**17
_WIDEST_KEY = 576


def attend_to_chosen(query: Tensor, cache: Tensor, chosen: Tensor, value_width: int) -> Tensor:
    """Attend from each query to the keys that were chosen for it.

    Args:
        query: [batch, queries, heads, width].
        cache: The keys, [batch, length, width].
        chosen: Indices of keys, [batch, queries, slots]. A negative one is an empty slot.
        value_width: A value is this many of its key's first columns.

    Returns:
        [batch, queries, heads, value_width].
    """
    batch, length, width = cache.shape
    request_starts = torch.arange(0, batch * length, length, device=cache.device).view(-1, 1, 1)
    keys = (
        cache.view(-1, width)
        .index_select(0, (chosen.clamp_min(0) + request_starts).flatten())
        .view(*chosen.shape, width)
    )
    scores = (query @ keys.mT).mul_(width**-0.5)
    scores.masked_fill_(chosen.unsqueeze(2) < 0, -torch.inf)
    return scores.softmax(-1) @ keys[..., :value_width]


def query_blocks(shape: Shape, slots: int) -> list[slice]:
    """Split a request's queries into the blocks that are gathered for at once."""
    step = _queries_at_once(shape, slots)
    return [slice(first, first + step) for first in range(0, shape["q_len"], step)]


def gathered_elements(shape: Shape, slots: int) -> int:
    """The elements that one block holds at its peak, allowing for its keys and scores twice."""
    gathered_keys = shape["batch"] * _queries_at_once(shape, slots) * slots
    return gathered_keys * 2 * (_WIDEST_KEY + shape["heads"])


def _queries_at_once(shape: Shape, slots: int) -> int:
    that_fit = _KEYS_AT_ONCE // (shape["batch"] * slots)
    return min(max(that_fit, 1), shape["q_len"])
