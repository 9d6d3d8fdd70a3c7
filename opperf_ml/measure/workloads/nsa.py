"""Native sparse attention (NSA): three branches of attention, and their gated sum.

The compressed branch attends to summaries, each of which stands for `compress_block` keys. The
selected branch attends to the `topk` blocks of keys whose summaries scored highest. The window
branch attends to the most recent keys.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from opperf_ml.core.fields import Shape
from opperf_ml.core.rounding import ceil_div
from opperf_ml.measure.workloads.bench import Bench
from opperf_ml.measure.workloads.dtypes import activation_type
from opperf_ml.measure.workloads.gathering import attend_to_chosen, query_blocks
from opperf_ml.measure.workloads.paging import NO_MASK, PAGE_TOKENS, Pages, running_sums
from opperf_ml.measure.workloads.workload import Case, Operands


class Widths(NamedTuple):
    """The width of a key, and of a value, which is the key's first columns."""

    key: int
    value: int


LATENT_WIDTHS = Widths(key=576, value=512)
NPU_WIDTHS = Widths(key=192, value=128)  # All that torch_npu's NSA ops take.

# The branches, in the order of their gates.
_BRANCHES = 3
_COMPRESSED, _SELECTED, _WINDOW = range(_BRANCHES)


def npu(bench: Bench, shape: Shape) -> Case:
    """Decode through torch_npu's ops, one for each branch."""
    nsa = _NpuNsa(bench, shape)
    return Case(nsa.call, nsa.operands, result=lambda output: output.flatten(0, 1))


def portable(bench: Bench, shape: Shape, widths: Widths = LATENT_WIDTHS) -> Case:
    """Any number of new tokens, in plain torch."""
    nsa = _PortableNsa(bench, shape, widths)
    return Case(nsa.call, nsa.operands)


def npu_objection(bench: Bench, shape: Shape) -> str:
    """Why torch_npu's NSA ops cannot run a shape, or "" if they can."""
    compress_block = shape["compress_block"]
    stride = shape["compress_stride"]
    select_block = shape["select_block"]
    summaries = _summary_count(shape)
    blocks = ((summaries - 1) * stride + compress_block) / select_block
    if "nsa" not in bench.abilities:
        return "the NSA ops are documented for A2 chips only"
    if shape["q_len"] != 1:
        return "the NSA ops take q_len 1"
    if shape["batch"] > 20:
        return "the NSA ops take batch up to 20"
    if shape["heads"] not in (1, 2, 4, 8, 16):
        return "the NSA ops take 1, 2, 4, 8 or 16 heads"
    if not 128 <= summaries <= 4096:
        return "the NSA ops take 128 to 4096 compressed keys"
    if any(size % 16 for size in (compress_block, select_block, stride)):
        return "the NSA ops take blocks and strides that are multiples of 16"
    if not compress_block <= select_block <= 128:
        return "the NSA ops take compress_block <= select_block <= 128"
    if stride > 64 or select_block % stride:
        return "the NSA ops take a compress_stride up to 64 that divides select_block"
    if not shape["topk"] <= blocks <= 4096:
        return "the NSA ops take a context of topk to 4096 blocks"
    return ""


def keys_per_query(shape: Shape) -> int:
    """The most keys that any one branch reads for a query."""
    selected = shape["topk"] * shape["select_block"]
    widest_branch = max(selected, shape["window"], _summary_count(shape))
    return min(widest_branch, shape["kv_len"] + shape["select_block"])


def _summary_count(shape: Shape) -> int:
    return max((shape["kv_len"] - shape["compress_block"]) // shape["compress_stride"] + 1, 0)


def _query_and_gates(bench: Bench, shape: Shape, key_width: int) -> tuple[Tensor, Tensor]:
    """Queries [batch, q_len, heads, key_width], and gates [branch, batch, q_len, heads, 1]."""
    size = (shape["batch"], shape["q_len"], shape["heads"])
    dtype = activation_type(shape)
    query = bench.normal("query", (*size, key_width), dtype)
    gates = bench.normal("gates", (_BRANCHES, *size, 1), dtype).sigmoid()
    return query, gates


class _NpuNsa:
    """One shape's inputs and calls on Ascend."""

    def __init__(self, bench: Bench, shape: Shape) -> None:
        self._ops = bench.ops
        self._shape = shape
        self._query, self._gates = _query_and_gates(bench, shape, NPU_WIDTHS.key)
        self._pages = Pages(bench, shape["batch"], shape["kv_len"])
        self._summary_pages = Pages(bench, shape["batch"], _summary_count(shape))
        self._table = self._pages.table()
        self._summary_table = self._summary_pages.table()
        self._window = min(shape["window"], shape["kv_len"])
        self._scale = NPU_WIDTHS.key**-0.5
        kv_heads = 1
        # Both NSA ops take these by position.
        self._selection = (
            self._scale,
            shape["heads"],
            kv_heads,
            shape["select_block"],
            shape["topk"],
            PAGE_TOKENS,
        )

    def operands(self) -> Operands:
        """The keys of each branch, then the values of each."""
        width = NPU_WIDTHS.key
        dtype = self._query.dtype
        summary_keys = self._summary_pages.pool("compressed", (width,), dtype)
        paged_keys = self._pages.pool("key", (1, width), dtype)
        recent_keys = self._pages.unpaged("key", (1, width), dtype)[:, -self._window :]
        recent_keys = recent_keys.flatten(0, 1).contiguous()
        keys = (summary_keys, paged_keys, recent_keys)
        values = (branch_keys[..., : NPU_WIDTHS.value].contiguous() for branch_keys in keys)
        return (*keys, *values)

    def call(self, *operands: Tensor) -> Tensor:
        summary_keys, keys, recent_keys, summary_values, values, recent_values = operands
        compressed, best_blocks = self._compressed(summary_keys, summary_values)
        selected = self._selected(keys, values, best_blocks)
        recent, _ = self._recent(recent_keys, recent_values)
        return (
            self._gates[_COMPRESSED] * compressed.unsqueeze(1)
            + self._gates[_SELECTED] * selected
            + self._gates[_WINDOW] * recent.unsqueeze(1)
        )

    def _compressed(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        return self._ops.npu_nsa_compress_attention_infer(
            self._query[:, 0],
            keys,
            values,
            *self._selection,
            self._shape["compress_block"],
            self._shape["compress_stride"],
            block_table=self._summary_table,
            actual_cmp_seq_kvlen=self._summary_pages.lengths,
        )

    def _selected(self, keys: Tensor, values: Tensor, best_blocks: Tensor) -> Tensor:
        return self._ops.npu_nsa_select_attention_infer(
            self._query,
            keys,
            values,
            best_blocks,
            *self._selection,
            layout="BSND",
            block_table=self._table,
            actual_seq_kvlen=self._pages.lengths,
        )

    def _recent(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        return self._ops.npu_fused_infer_attention_score(
            query=self._query[:, 0],
            key=keys,
            value=values,
            input_layout="TND",
            scale=self._scale,
            sparse_mode=NO_MASK,
            actual_seq_lengths=running_sums(self._shape["batch"], 1),
            actual_seq_lengths_kv=running_sums(self._shape["batch"], self._window),
            num_heads=self._shape["heads"],
            num_key_value_heads=1,
        )


class _PortableNsa:
    """One shape's inputs and calls in plain torch."""

    def __init__(self, bench: Bench, shape: Shape, widths: Widths) -> None:
        def count_to(stop: int) -> Tensor:
            return torch.arange(stop, device=bench.device)

        q_len = shape["q_len"]
        kv_len = shape["kv_len"]
        summaries = max(_summary_count(shape), 1)
        self._shape = shape
        self._widths = widths
        self._query, self._gates = _query_and_gates(bench, shape, widths.key)
        self._pages = Pages(bench, shape["batch"], kv_len)
        self._summary_pages = Pages(bench, shape["batch"], summaries)
        self._block_count = ceil_div(kv_len, shape["select_block"])
        self._positions = count_to(q_len).unsqueeze(1) + kv_len - q_len
        self._summary_starts = count_to(summaries) * shape["compress_stride"]
        self._block_numbers = count_to(self._block_count)
        self._offsets_in_block = count_to(shape["select_block"])
        self._steps_back = count_to(min(shape["window"], kv_len))
        self._query_blocks = query_blocks(shape, keys_per_query(shape))

    def operands(self) -> Operands:
        """The summaries and the keys."""
        token_size = (self._widths.key,)
        return (
            self._summary_pages.unpaged("compressed", token_size, self._query.dtype),
            self._pages.unpaged("key", token_size, self._query.dtype).contiguous(),
        )

    def call(self, summaries: Tensor, keys: Tensor) -> Tensor:
        outputs = [self._attend(rows, summaries, keys) for rows in self._query_blocks]
        return torch.cat(outputs, dim=1).flatten(0, 1)

    def _attend(self, rows: slice, summaries: Tensor, keys: Tensor) -> Tensor:
        """Run the three branches for some of each request's queries."""
        queries = self._query[:, rows]
        positions = self._positions[rows]
        shares = self._summary_shares(queries, positions, summaries)
        compressed = shares.flatten(1, 2) @ summaries[..., : self._widths.value]
        compressed = compressed.unflatten(1, (len(positions), -1))

        selected_keys = self._keys_of_best_blocks(shares, positions)
        selected = attend_to_chosen(queries, keys, selected_keys, self._widths.value)

        recent_keys = (positions - self._steps_back).expand(self._shape["batch"], -1, -1)
        recent = attend_to_chosen(queries, keys, recent_keys, self._widths.value)
        return (
            self._gates[_COMPRESSED, :, rows] * compressed
            + self._gates[_SELECTED, :, rows] * selected
            + self._gates[_WINDOW, :, rows] * recent
        )

    def _summary_shares(self, queries: Tensor, positions: Tensor, summaries: Tensor) -> Tensor:
        """Each summary's share of the attention, as [batch, queries, heads, summaries]."""
        last_summarised = self._summary_starts + self._shape["compress_block"] - 1
        unfinished = (last_summarised > positions).unsqueeze(1)
        scores = (queries.flatten(1, 2) @ summaries.mT).unflatten(1, (len(positions), -1))
        scores.mul_(self._widths.key**-0.5).masked_fill_(unfinished, -torch.inf)
        # The first queries of a prompt see no summary at all, and get zeros.
        return scores.softmax(-1).masked_fill_(unfinished, 0)

    def _keys_of_best_blocks(self, shares: Tensor, positions: Tensor) -> Tensor:
        """The keys of each query's selected blocks, with -1 for those that are ahead of it.

        The first `front` blocks and the `near` nearest are always selected.
        """
        shape = self._shape
        block_size = shape["select_block"]
        merit = shares.new_zeros(shape["batch"], len(positions), self._block_count)
        merit.index_add_(2, self._summary_starts // block_size, shares.sum(2))

        current_block = positions // block_size
        is_front = self._block_numbers < shape["front"]
        is_near = self._block_numbers > current_block - shape["near"]
        merit.masked_fill_(is_front | is_near, torch.inf)
        merit.masked_fill_(self._block_numbers > current_block, -torch.inf)

        best_blocks = merit.topk(min(shape["topk"], self._block_count)).indices
        keys = (best_blocks.unsqueeze(-1) * block_size + self._offsets_in_block).flatten(2)
        return keys.masked_fill_(keys > positions, -1)
