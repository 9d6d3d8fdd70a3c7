"""Latent attention over chosen keys: DSA's top-k tokens, or NSA's compressed, selected and window branches."""

from typing import NamedTuple

import numpy as np

from opperf_ml.compiled.dtypes import result_bytes, weight_bytes
from opperf_ml.compiled.jit import jitable
from opperf_ml.core.fields import DTYPE, Choice, Shape, Size
from opperf_ml.hardware.profile import Chip, Hardware, matrix_rate
from opperf_ml.ops import axes, deepseek, indexer
from opperf_ml.ops.family import Family, Prior, Rule, Stage, Weight
from opperf_ml.ops.requests import LENGTH_RULE, REQUEST_FIELDS, phase
from opperf_ml.tiling.attention import visible_pairs
from opperf_ml.tiling.rounding import cdiv, round_down, round_up

KINDS = ("dsa", "nsa")
_NSA = KINDS.index("nsa")
_KEY_WIDTH = deepseek.KV_RANK + deepseek.ROPE_DIM
_PAIR_WIDTH = 2 * deepseek.KV_RANK + deepseek.ROPE_DIM
_TASK_HEADS = 64.0
_TASK_CYCLES = 2000.0


class SparseAttention(NamedTuple):
    batch: float
    q_len: float
    kv_len: float
    heads: float
    dtype: float
    kind: float
    topk: float
    compress_block: float
    compress_stride: float
    select_block: float
    window: float
    front: float
    near: float


class Branches(NamedTuple):
    """Query-key pairs per request and head, and the keys read in place, by branch."""

    selected: float
    compressed: float
    window: float
    compressed_keys: float
    window_keys: float


class Terms(NamedTuple):
    cube_us: float
    memory_us: float
    gather_us: float
    slots_us: float
    tasks_us: float
    query_output_us: float
    spill_us: float
    selection_us: float


class Features(NamedTuple):
    cache_over_l2: float
    batch: float
    q_len: float
    kv_len: float
    heads: float
    tokens: float
    keys_seen: float
    topk_fill: float
    past_topk: float
    core_use: float


@jitable
def broken_rule(s: SparseAttention) -> int:
    if s.kv_len < s.q_len:
        return 0
    if s.kind == _NSA:
        return 1 if s.front + s.near > s.topk else 2 if s.compress_stride > s.compress_block else -1
    return -1


@jitable
def variant(s: SparseAttention) -> int:
    return 2 * int(s.kind) + phase(s)


@jitable
def _slots(s: SparseAttention) -> float:
    """Keys that one query may select."""
    return s.topk * s.select_block if s.kind == _NSA else s.topk


@jitable
def _compressed_length(s: SparseAttention, length: float) -> float:
    return max(round_down((length - s.compress_block) / s.compress_stride, 1) + 1, 0.0)


@jitable
def _branches(s: SparseAttention) -> Branches:
    selected = visible_pairs(s.q_len, s.kv_len, _slots(s))
    if s.kind != _NSA:
        return Branches(selected, 0.0, 0.0, 0.0, 0.0)
    compressed = s.q_len * _compressed_length(s, s.kv_len - (s.q_len - 1) / 2)
    window = visible_pairs(s.q_len, s.kv_len, s.window)
    return Branches(
        selected,
        compressed,
        window,
        _compressed_length(s, s.kv_len),
        min(s.kv_len, s.window + s.q_len - 1),
    )


@jitable
def work(s: SparseAttention) -> tuple[float, float]:
    b = _branches(s)
    keys = min(b.selected, s.kv_len) + b.compressed_keys + b.window_keys
    moved = keys * _KEY_WIDTH * weight_bytes(
        s.dtype
    ) + s.q_len * s.heads * _PAIR_WIDTH * result_bytes(s.dtype)
    return 2 * s.batch * s.heads * (
        b.selected + b.compressed + b.window
    ) * _PAIR_WIDTH, s.batch * moved


@jitable
def describe(s: SparseAttention, chip: Chip) -> tuple[Terms, Features]:
    b = _branches(s)
    rate = matrix_rate(chip, s.dtype)
    tokens = s.batch * s.q_len
    tasks = tokens * cdiv(
        s.heads, _TASK_HEADS
    )  # Each token has keys of its own, so tokens cannot share a task.
    waves = cdiv(tasks, chip.cores)
    us_per_key = (
        2 * waves * chip.cores * min(round_up(s.heads, 16), _TASK_HEADS) * _PAIR_WIDTH / rate
    )
    keys_seen = (b.selected + b.compressed + b.window) / s.q_len
    key_bytes = _KEY_WIDTH * weight_bytes(s.dtype)
    cache = s.batch * s.kv_len * key_bytes
    gather_us = s.batch * b.selected * key_bytes / chip.memory_rate
    terms = Terms(
        cube_us=us_per_key * keys_seen,
        memory_us=work(s)[1] / chip.memory_rate,
        gather_us=gather_us,
        slots_us=us_per_key * _slots(s),  # Empirical: as if empty slots were walked too.
        tasks_us=waves * _TASK_CYCLES / chip.clock_mhz,
        query_output_us=tokens * s.heads * _PAIR_WIDTH * result_bytes(s.dtype) / chip.memory_rate,
        spill_us=gather_us,
        selection_us=4 * s.batch * s.heads * b.compressed / chip.memory_rate,
    )
    features = Features(
        batch=s.batch,
        q_len=s.q_len,
        kv_len=s.kv_len,
        heads=s.heads,
        tokens=tokens,
        keys_seen=keys_seen,
        topk_fill=1 + 3 * b.selected / (s.q_len * _slots(s)),
        past_topk=max(s.kv_len / _slots(s), 1.0),
        cache_over_l2=cache / chip.l2_bytes,
        core_use=tasks / (waves * chip.cores),
    )
    return terms, features


def _stages(s: SparseAttention) -> list[Stage]:
    b = _branches(s)
    tokens, element = s.batch * s.q_len, weight_bytes(s.dtype)

    def attend(name: str, pairs: float, keys: float) -> Stage:
        return Stage(
            name, 2 * s.batch * s.heads * pairs * _PAIR_WIDTH, s.batch * keys * _KEY_WIDTH * element
        )

    if s.kind == _NSA:
        compressed, scores = (
            tokens * _KEY_WIDTH / s.compress_stride,
            s.batch * s.heads * b.compressed,
        )
        outputs = tokens * s.heads * deepseek.KV_RANK
        middle = [
            Stage(
                "cache compression",
                2 * s.compress_block * compressed,
                element * (s.compress_block + 1) * compressed,
            ),
            attend("compressed attention", b.compressed, b.compressed_keys),
            Stage("block selection", scores, 4 * scores),
            attend("selected attention", b.selected, b.selected),
            attend("sliding window", b.window, b.window_keys),
            Stage("gated sum", 5 * outputs, 4 * element * outputs),
        ]
    else:
        index = indexer.Indexer(
            s.batch, s.q_len, s.kv_len, deepseek.INDEX_HEADS, s.dtype, deepseek.INDEX_DIM, s.topk
        )
        attention = attend("DSA attention", b.selected, b.selected)
        middle = [deepseek.indexer_projections(s), indexer.scoring_stage(index), attention]
    return [deepseek.prolog(s), *middle, deepseek.output_projection(s)]


def _topk(shape: Shape, hardware: Hardware) -> Shape:
    return {"topk": 16 if shape["kind"] == "nsa" else 2048}


def _grid(rng: np.random.Generator, count: int) -> dict[str, np.ndarray]:
    return axes.draw_requests(rng, count, heads=axes.LATENT_HEADS, kind=KINDS)


FAMILY = Family(
    name="sparse_attention",
    fields=(
        *REQUEST_FIELDS,
        DTYPE,
        Choice("kind", "dsa", options=KINDS),
        Size("topk"),
        Size("compress_block", 32),
        Size("compress_stride", 16),
        Size("select_block", 64),
        Size("window", 512),
        Size("front", 1, least=0),
        Size("near", 2, least=0),
    ),
    record=SparseAttention,
    work=work,
    describe=describe,
    all_terms=Terms._fields,
    all_features=Features._fields,
    weights={
        "cube_us": Weight(1.2, limit="compute"),
        "memory_us": Weight(1, limit="memory"),
        "gather_us": Weight(0.7),
        "slots_us": Weight(0, empirical=True),
        "tasks_us": Weight(0, 1),
        "query_output_us": Weight(0),
        "spill_us": Weight(1, limit="memory", past_cliff=True),
        "selection_us": Weight(0, 1),
    },
    grid=_grid,
    sweep="kv_len",
    sweep_values=axes.LENGTHS,
    tokens=("kv_len", "q_len"),
    rules=(
        LENGTH_RULE,
        Rule(
            "topk", "at least front + near ({front} + {near}), which are among the selected blocks"
        ),
        Rule("compress_stride", "at most compress_block ({compress_block})"),
    ),
    broken_rule=broken_rule,
    variants=("dsa-decode", "dsa-prefill", "nsa-decode", "nsa-prefill"),
    variant=variant,
    alike=(("dsa-decode", "dsa-prefill"), ("nsa-decode", "nsa-prefill")),
    priors={"ascend": {"": Prior(launch_us=72)}},  # Three shapes on an A3 all take about 90 us.
    derived_defaults=_topk,
    presets=deepseek.presets(),
    stages=_stages,
)
