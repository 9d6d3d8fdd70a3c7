"""Attention in plain torch where every query has keys of its own."""

import torch
from torch import Tensor

from opperf_ml.core.fields import Shape

_KEYS_AT_ONCE = 2**17
_WIDEST_KEY = 576


def attend_to_chosen(query: Tensor, cache: Tensor, chosen: Tensor, value_width: int) -> Tensor:
    """Query [batch, queries, heads, width], cache [batch, length, width], chosen [batch, queries, slots].

    A negative index is an empty slot. Values are the first columns of the keys.
    """
    batch, length, width = cache.shape
    starts = torch.arange(0, batch * length, length, device=cache.device).view(-1, 1, 1)
    keys = (
        cache.view(-1, width)
        .index_select(0, (chosen.clamp_min(0) + starts).flatten())
        .view(*chosen.shape, width)
    )
    scores = (query @ keys.mT).mul_(width**-0.5).masked_fill_(chosen.unsqueeze(2) < 0, -torch.inf)
    return scores.softmax(-1) @ keys[..., :value_width]


def query_blocks(shape: Shape, slots: int) -> list[slice]:
    step = _queries_at_once(shape, slots)
    return [slice(first, first + step) for first in range(0, shape["q_len"], step)]


def gathered_elements(shape: Shape, slots: int) -> int:
    return int(
        shape["batch"] * _queries_at_once(shape, slots) * slots * 2 * (_WIDEST_KEY + shape["heads"])
    )


def _queries_at_once(shape: Shape, slots: int) -> int:
    return int(min(max(_KEYS_AT_ONCE // (shape["batch"] * slots), 1), shape["q_len"]))
