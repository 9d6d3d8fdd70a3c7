"""Latent attention over chosen keys, of two kinds.

DeepSeek sparse attention (DSA) attends to the `topk` tokens that the indexer chose. Native sparse
attention (NSA) has three branches: a compressed cache, `topk` selected blocks, and a sliding
window. A slot is room for one selected key, which a short context leaves empty.
"""

from typing import NamedTuple

import numpy as np

from opperf_ml.compiled.dtypes import result_bytes, weight_bytes
from opperf_ml.compiled.jit import jitable
from opperf_ml.core.constants import assumed, documented, fitted
from opperf_ml.core.fields import DTYPE, Choice, Shape, Size
from opperf_ml.hardware.profile import Chip, Hardware, matrix_rate
from opperf_ml.ops import axes, deepseek, indexer
from opperf_ml.ops.family import NO_RULE_BROKEN, Columns, Family, Prior, Rule, Stage, Weight
from opperf_ml.ops.requests import LENGTH_RULE, PHASES, REQUEST_FIELDS, phase
from opperf_ml.tiling.attention import visible_pairs
from opperf_ml.tiling.matmul import BLOCK
from opperf_ml.tiling.rounding import cdiv, round_up

KINDS = ("dsa", "nsa")
_NSA = KINDS.index("nsa")
_VARIANTS_PER_KIND = len(PHASES)

_KEY_WIDTH = deepseek.KV_RANK + deepseek.ROPE_DIM
_PAIR_WIDTH = _KEY_WIDTH + deepseek.KV_RANK  # A key and its value, or a query and its output.
_SCORE_BYTES = 4  # fp32

_TASK_HEADS = assumed(64.0, "A task is taken to hold this many heads of one token.")
_TASK_CYCLES = assumed(2000.0, "A round cost of starting a task, which must first find its keys.")
_NSA_DEFAULTS = documented(
    {
        "topk": 16,
        "compress_block": 32,
        "compress_stride": 16,
        "select_block": 64,
        "window": 512,
        "front": 1,
        "near": 2,
    },
    "NSASimpleParams, in the header for dynamic NSA of CANN's tile framework, gives them.",
)

_TOPK_RULE = Rule(
    "topk", "at least front + near ({front} + {near}), which are among the selected blocks"
)
_STRIDE_RULE = Rule("compress_stride", "at most compress_block ({compress_block})")
_RULES = (LENGTH_RULE, _TOPK_RULE, _STRIDE_RULE)
_TOO_FEW_KEYS = _RULES.index(LENGTH_RULE)
_TOO_FEW_BLOCKS = _RULES.index(_TOPK_RULE)
_STRIDE_TOO_LONG = _RULES.index(_STRIDE_RULE)


class SparseAttention(NamedTuple):
    batch: float
    q_len: float
    kv_len: float
    heads: float
    dtype: float
    kind: float
    topk: float  # Tokens for DSA, and blocks for NSA. Only NSA reads the fields that follow.
    compress_block: float  # The tokens that make one compressed key.
    compress_stride: float  # The tokens from one compressed key to the next.
    select_block: float  # The tokens in a selected block.
    window: float
    front: float  # The first blocks, which are always selected.
    near: float  # The latest blocks, which are too.


class Terms(NamedTuple):
    cube_us: float  # The two products, in whole blocks of heads and whole waves.
    memory_us: float  # The keys in use and the queries read once, and the output written once.
    gather_us: float  # The selected keys, fetched afresh for each token.
    slots_us: float  # Empirical: the products, as if empty slots were walked too.
    tasks_us: float  # The fixed cost of each task.
    query_output_us: float  # Reading the queries and writing the output.
    spill_us: float  # The gather again, once the cache no longer fits L2.
    selection_us: float  # NSA's compressed scores, from which it selects blocks.


class Features(NamedTuple):
    cache_over_l2: float
    batch: float
    q_len: float
    kv_len: float
    heads: float
    tokens: float  # The new tokens of the whole batch.
    keys_seen: float  # By the average query, in all branches.
    topk_fill: float  # From 1 with every slot empty, to 4 with every slot full.
    past_topk: float  # The context over the slots, and at least 1.
    core_use: float  # The share of the waves' places that hold a task.


class _Branches(NamedTuple):
    """The query-key pairs of one request and head, and the keys that are read where they lie."""

    selected_pairs: float
    compressed_pairs: float
    window_pairs: float
    all_pairs: float
    compressed_keys: float
    window_keys: float


@jitable
def broken_rule(shape: SparseAttention) -> int:
    if shape.kv_len < shape.q_len:
        return _TOO_FEW_KEYS
    if shape.kind == _NSA and shape.front + shape.near > shape.topk:
        return _TOO_FEW_BLOCKS
    if shape.kind == _NSA and shape.compress_stride > shape.compress_block:
        return _STRIDE_TOO_LONG
    return NO_RULE_BROKEN


@jitable
def variant(shape: SparseAttention) -> int:
    return _VARIANTS_PER_KIND * int(shape.kind) + phase(shape)


@jitable
def _slots(shape: SparseAttention) -> float:
    """Count the keys that one query may select."""
    return shape.topk * shape.select_block if shape.kind == _NSA else shape.topk


@jitable
def _compressed_keys(shape: SparseAttention, tokens: float) -> float:
    return max(np.floor((tokens - shape.compress_block) / shape.compress_stride) + 1, 0.0)


@jitable
def _branches(shape: SparseAttention) -> _Branches:
    selected_pairs = visible_pairs(shape.q_len, shape.kv_len, _slots(shape))
    compressed_pairs = window_pairs = compressed_keys = window_keys = 0.0
    if shape.kind == _NSA:
        mean_context = shape.kv_len - (shape.q_len - 1) / 2
        compressed_pairs = shape.q_len * _compressed_keys(shape, mean_context)
        window_pairs = visible_pairs(shape.q_len, shape.kv_len, shape.window)
        compressed_keys = _compressed_keys(shape, shape.kv_len)
        window_keys = min(shape.kv_len, shape.window + shape.q_len - 1)
    return _Branches(
        selected_pairs=selected_pairs,
        compressed_pairs=compressed_pairs,
        window_pairs=window_pairs,
        all_pairs=selected_pairs + compressed_pairs + window_pairs,
        compressed_keys=compressed_keys,
        window_keys=window_keys,
    )


@jitable
def work(shape: SparseAttention) -> tuple[float, float]:
    branches = _branches(shape)
    selected_keys = min(branches.selected_pairs, shape.kv_len)
    keys = selected_keys + branches.compressed_keys + branches.window_keys
    key_bytes = keys * _KEY_WIDTH * weight_bytes(shape.dtype)
    query_bytes = shape.q_len * shape.heads * _PAIR_WIDTH * result_bytes(shape.dtype)
    flops = 2 * shape.batch * shape.heads * branches.all_pairs * _PAIR_WIDTH
    return flops, shape.batch * (key_bytes + query_bytes)


@jitable
def _terms(shape: SparseAttention, chip: Chip, branches: _Branches, waves: float) -> Terms:
    _, moved = work(shape)
    padded_rows = waves * chip.cores * min(round_up(shape.heads, BLOCK), _TASK_HEADS)
    us_per_key = 2 * padded_rows * _PAIR_WIDTH / matrix_rate(chip, shape.dtype)
    key_bytes = _KEY_WIDTH * weight_bytes(shape.dtype)
    gather_us = shape.batch * branches.selected_pairs * key_bytes / chip.memory_rate
    query_bytes = shape.batch * shape.q_len * shape.heads * _PAIR_WIDTH * result_bytes(shape.dtype)
    score_bytes = _SCORE_BYTES * shape.batch * shape.heads * branches.compressed_pairs
    return Terms(
        cube_us=us_per_key * (branches.all_pairs / shape.q_len),
        memory_us=moved / chip.memory_rate,
        gather_us=gather_us,
        slots_us=us_per_key * _slots(shape),
        tasks_us=waves * _TASK_CYCLES / chip.clock_mhz,
        query_output_us=query_bytes / chip.memory_rate,
        spill_us=gather_us,
        selection_us=score_bytes / chip.memory_rate,
    )


@jitable
def describe(shape: SparseAttention, chip: Chip) -> tuple[Terms, Features]:
    branches = _branches(shape)
    tokens = shape.batch * shape.q_len
    # Each token has keys of its own, so tokens cannot share a task.
    tasks = tokens * cdiv(shape.heads, _TASK_HEADS)
    waves = cdiv(tasks, chip.cores)
    key_bytes = _KEY_WIDTH * weight_bytes(shape.dtype)
    features = Features(
        cache_over_l2=shape.batch * shape.kv_len * key_bytes / chip.l2_bytes,
        batch=shape.batch,
        q_len=shape.q_len,
        kv_len=shape.kv_len,
        heads=shape.heads,
        tokens=tokens,
        keys_seen=branches.all_pairs / shape.q_len,
        topk_fill=1 + 3 * branches.selected_pairs / (shape.q_len * _slots(shape)),
        past_topk=max(shape.kv_len / _slots(shape), 1.0),
        core_use=tasks / (waves * chip.cores),
    )
    return _terms(shape, chip, branches, waves), features


def _attention_stage(name: str, shape: SparseAttention, pairs: float, keys: float) -> Stage:
    return Stage(
        name,
        flops=2 * shape.batch * shape.heads * pairs * _PAIR_WIDTH,
        bytes=shape.batch * keys * _KEY_WIDTH * weight_bytes(shape.dtype),
    )


def _nsa_stages(shape: SparseAttention) -> list[Stage]:
    branches = _branches(shape)
    tokens = shape.batch * shape.q_len
    element_bytes = weight_bytes(shape.dtype)
    compressed_elements = tokens * _KEY_WIDTH / shape.compress_stride
    scores = shape.batch * shape.heads * branches.compressed_pairs
    outputs = tokens * shape.heads * deepseek.KV_RANK
    selected = branches.selected_pairs  # Each pair gathers its key.
    return [
        Stage(
            "cache compression",
            flops=2 * shape.compress_block * compressed_elements,
            bytes=element_bytes * (shape.compress_block + 1) * compressed_elements,
        ),
        _attention_stage(
            "compressed attention", shape, branches.compressed_pairs, branches.compressed_keys
        ),
        Stage("block selection", flops=scores, bytes=_SCORE_BYTES * scores),
        _attention_stage("selected attention", shape, pairs=selected, keys=selected),
        _attention_stage("sliding window", shape, branches.window_pairs, branches.window_keys),
        # Three branches are read, weighed and added, and their sum is written.
        Stage("gated sum", flops=5 * outputs, bytes=4 * element_bytes * outputs),
    ]


def _dsa_stages(shape: SparseAttention) -> list[Stage]:
    indexer_shape = indexer.Indexer(
        batch=shape.batch,
        q_len=shape.q_len,
        kv_len=shape.kv_len,
        heads=deepseek.INDEX_HEADS,
        dtype=shape.dtype,
        head_dim=deepseek.INDEX_DIM,
        topk=shape.topk,
    )
    selected = _branches(shape).selected_pairs  # Each pair gathers its key.
    attention = _attention_stage("DSA attention", shape, pairs=selected, keys=selected)
    return [*indexer.stages(indexer_shape), attention]


def _stages(shape: SparseAttention) -> list[Stage]:
    attention = _nsa_stages(shape) if shape.kind == _NSA else _dsa_stages(shape)
    return [deepseek.prolog(shape), *attention, deepseek.output_projection(shape)]


def _default_topk(shape: Shape, hardware: Hardware) -> Shape:
    return {"topk": _NSA_DEFAULTS["topk"] if shape["kind"] == "nsa" else deepseek.INDEX_TOPK}


def _grid(rng: np.random.Generator, count: int) -> Columns:
    return axes.draw_requests(rng, count, heads=axes.LATENT_HEADS, kind=KINDS)


_WEIGHTS = assumed(
    {
        "cube_us": Weight(1.2, limit="compute"),
        "memory_us": Weight(1, limit="memory"),
        "gather_us": Weight(0.7),
        "slots_us": Weight(0, empirical=True),
        "tasks_us": Weight(0, serial=1),
        "query_output_us": Weight(0),
        "spill_us": Weight(1, limit="memory", past_cliff=True),
        "selection_us": Weight(0, serial=1),
    },
    "Until it is measured, it costs what MLA does, and gathers its keys from L2 while they fit.",
)
_PRIORS = fitted(
    {"ascend": {"": Prior(launch_us=72)}},
    "Three shapes in one profile of an A3 all take about 90 us.",
)

FAMILY = Family(
    name="sparse_attention",
    fields=(
        *REQUEST_FIELDS,
        DTYPE,
        Choice("kind", "dsa", options=KINDS),
        Size("topk"),
        Size("compress_block", _NSA_DEFAULTS["compress_block"]),
        Size("compress_stride", _NSA_DEFAULTS["compress_stride"]),
        Size("select_block", _NSA_DEFAULTS["select_block"]),
        Size("window", _NSA_DEFAULTS["window"]),
        Size("front", _NSA_DEFAULTS["front"], least=0),
        Size("near", _NSA_DEFAULTS["near"], least=0),
    ),
    record=SparseAttention,
    work=work,
    describe=describe,
    all_terms=Terms._fields,
    all_features=Features._fields,
    weights=_WEIGHTS,
    grid=_grid,
    sweep="kv_len",
    sweep_values=axes.LENGTHS,
    rules=_RULES,
    broken_rule=broken_rule,
    derived_defaults=_default_topk,
    presets=deepseek.presets(),
    variants=("dsa-decode", "dsa-prefill", "nsa-decode", "nsa-prefill"),
    variant=variant,
    alike=(("dsa-decode", "dsa-prefill"), ("nsa-decode", "nsa-prefill")),
    priors=_PRIORS,
    tokens=("kv_len", "q_len"),
    stages=_stages,
)
