"""Native sparse attention: the compressed, selected and window branches, and their gated sum."""

import torch
from torch import Tensor

from opperf_ml.core.fields import Shape
from opperf_ml.measure.workloads.bench import Bench, Case, activation_type
from opperf_ml.measure.workloads.gathering import attend_to_chosen, query_blocks
from opperf_ml.measure.workloads.paging import PAGE, Pages, running_sums

LATENT_WIDTHS = (576, 512)  # Of a key and of a value.
NPU_WIDTHS = (192, 128)  # All that torch_npu's NSA ops take.


def _compressed_length(shape: Shape) -> int:
    return int(max((shape["kv_len"] - shape["compress_block"]) // shape["compress_stride"] + 1, 0))


def keys_per_query(shape: Shape) -> int:
    reach = max(shape["topk"] * shape["select_block"], shape["window"], _compressed_length(shape))
    return int(min(reach, shape["kv_len"] + shape["select_block"]))


def _query_and_gates(bench: Bench, shape: Shape, key_width: int) -> tuple[Tensor, Tensor]:
    size, dtype = (shape["batch"], shape["q_len"], shape["heads"]), activation_type(shape)
    return bench.normal("query", (*size, key_width), dtype), bench.normal(
        "gates", (3, *size, 1), dtype
    ).sigmoid()


def on_npu(bench: Bench, shape: Shape) -> Case:
    batch, heads, (key_width, value_width) = shape["batch"], shape["heads"], NPU_WIDTHS
    query, gates = _query_and_gates(bench, shape, key_width)
    pages, summaries = (
        Pages(bench, batch, shape["kv_len"]),
        Pages(bench, batch, _compressed_length(shape)),
    )
    table, summary_table, window = (
        pages.table(),
        summaries.table(),
        min(shape["window"], shape["kv_len"]),
    )
    scale = key_width**-0.5
    selection = (scale, heads, 1, shape["select_block"], shape["topk"], PAGE)

    def operands() -> tuple[Tensor, ...]:
        keys = (
            summaries.pool("compressed", (key_width,), query.dtype),
            pages.pool("key", (1, key_width), query.dtype),
            pages.unpaged("key", (1, key_width), query.dtype)[:, -window:]
            .flatten(0, 1)
            .contiguous(),
        )
        return (*keys, *(each[..., :value_width].contiguous() for each in keys))

    def call(*caches: Tensor) -> Tensor:
        summary_keys, keys, recent_keys, summary_values, values, recent_values = caches
        compressed, blocks = bench.ops.npu_nsa_compress_attention_infer(
            query[:, 0], summary_keys, summary_values, *selection, shape["compress_block"], shape["compress_stride"],
            block_table=summary_table, actual_cmp_seq_kvlen=summaries.lengths,
        )  # fmt: skip
        selected = bench.ops.npu_nsa_select_attention_infer(
            query,
            keys,
            values,
            blocks,
            *selection,
            layout="BSND",
            block_table=table,
            actual_seq_kvlen=pages.lengths,
        )
        recent, _ = bench.ops.npu_fused_infer_attention_score(
            query=query[:, 0], key=recent_keys, value=recent_values, input_layout="TND", scale=scale, sparse_mode=0,
            actual_seq_lengths=running_sums(batch, 1), actual_seq_lengths_kv=running_sums(batch, window),
            num_heads=heads, num_key_value_heads=1,
        )  # fmt: skip
        return (
            gates[0] * compressed.unsqueeze(1)
            + gates[1] * selected
            + gates[2] * recent.unsqueeze(1)
        )

    return Case(call, operands, lambda output: output.flatten(0, 1))


def npu_limits(bench: Bench, shape: Shape) -> dict[str, bool]:
    compress, stride, select = (
        shape["compress_block"],
        shape["compress_stride"],
        shape["select_block"],
    )
    summaries = _compressed_length(shape)
    blocks = ((summaries - 1) * stride + compress) / select
    return {
        "the NSA ops are documented for A2 chips only": "nsa" in bench.abilities,
        "the NSA ops take q_len 1": shape["q_len"] == 1,
        "the NSA ops take batch up to 20": shape["batch"] <= 20,
        "the NSA ops take 1, 2, 4, 8 or 16 heads": 16 % shape["heads"] == 0,
        "the NSA ops take 128 to 4096 compressed keys": 128 <= summaries <= 4096,
        "the NSA ops take blocks and strides that are multiples of 16": compress % 16
        == select % 16
        == stride % 16
        == 0,
        "the NSA ops take compress_block <= select_block <= 128": compress <= select <= 128,
        "the NSA ops take a compress_stride up to 64 that divides select_block": stride <= 64
        and select % stride == 0,
        "the NSA ops take a context of topk to 4096 blocks": shape["topk"] <= blocks <= 4096,
    }


def portable(bench: Bench, shape: Shape, widths: tuple[int, int] = LATENT_WIDTHS) -> Case:
    batch, kv_len, select, (key_width, value_width) = (
        shape["batch"],
        shape["kv_len"],
        shape["select_block"],
        widths,
    )
    query, gates = _query_and_gates(bench, shape, key_width)
    summaries, blocks = max(_compressed_length(shape), 1), -(-kv_len // select)
    pages, summary_pages = Pages(bench, batch, kv_len), Pages(bench, batch, summaries)

    def count(stop: int) -> Tensor:
        return torch.arange(stop, device=bench.device)

    positions = count(shape["q_len"]).unsqueeze(1) + kv_len - shape["q_len"]
    summary_starts, block_numbers, in_block = (
        count(summaries) * shape["compress_stride"],
        count(blocks),
        count(select),
    )
    steps_back = count(min(shape["window"], kv_len))

    def attend(rows: slice, summary_keys: Tensor, keys: Tensor) -> Tensor:
        queries, position = query[:, rows], positions[rows]
        unfinished = (summary_starts + shape["compress_block"] - 1 > position).unsqueeze(1)
        scores = (
            (queries.flatten(1, 2) @ summary_keys.mT)
            .unflatten(1, (len(position), -1))
            .mul_(key_width**-0.5)
        )
        # The first queries of a prompt see no summary at all, and get zeros.
        shares = scores.masked_fill_(unfinished, -torch.inf).softmax(-1).masked_fill_(unfinished, 0)
        compressed = (shares.flatten(1, 2) @ summary_keys[..., :value_width]).unflatten(
            1, (len(position), -1)
        )

        merit = shares.new_zeros(batch, len(position), blocks).index_add_(
            2, summary_starts // select, shares.sum(2)
        )
        own = position // select
        always = (block_numbers < shape["front"]) | (block_numbers > own - shape["near"])
        merit.masked_fill_(always, torch.inf).masked_fill_(block_numbers > own, -torch.inf)
        chosen = (
            merit.topk(min(shape["topk"], blocks)).indices.unsqueeze(-1) * select + in_block
        ).flatten(2)
        selected = attend_to_chosen(
            queries, keys, chosen.masked_fill_(chosen > position, -1), value_width
        )

        recent = attend_to_chosen(
            queries, keys, (position - steps_back).expand(batch, -1, -1), value_width
        )
        return (
            gates[0, :, rows] * compressed
            + gates[1, :, rows] * selected
            + gates[2, :, rows] * recent
        )

    parts = query_blocks(shape, keys_per_query(shape))
    return Case(
        lambda *caches: torch.cat([attend(rows, *caches) for rows in parts], dim=1).flatten(0, 1),
        lambda: (
            summary_pages.unpaged("compressed", (key_width,), query.dtype),
            pages.unpaged("key", (key_width,), query.dtype).contiguous(),
        ),
    )
