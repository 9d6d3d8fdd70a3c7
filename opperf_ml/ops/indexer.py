"""The lightning indexer, which scores every key for every query and keeps the best `topk`.

A row is one head of one new token, and a task is a block of rows.
"""

from typing import NamedTuple

import numpy as np

from opperf_ml.compiled.dtypes import weight_bytes
from opperf_ml.compiled.jit import jitable
from opperf_ml.core.constants import assumed, documented, fitted
from opperf_ml.core.fields import DTYPE, Size
from opperf_ml.hardware.profile import ASCEND, Chip, matrix_rate
from opperf_ml.ops import axes, deepseek
from opperf_ml.ops.family import Columns, Family, Prior, Stage, Weight
from opperf_ml.ops.requests import LENGTH_RULE, PHASES, REQUEST_FIELDS, broken_length_rule, phase
from opperf_ml.tiling.attention import visible_pairs
from opperf_ml.tiling.rounding import cdiv, round_up

_SCORE_BYTES = 4  # fp32
_INDEX_BYTES = 4  # int32
_OPERATIONS_PER_SCORE = 3  # The ReLU, the head's weight, and the sum over heads.
_HEADS = (8, 16, 32, 64)


class _Block(NamedTuple):
    rows: float
    keys: float


_ASCEND_BLOCK = documented(
    _Block(rows=512.0, keys=512.0), "sgl-kernel-npu's csrc/lightning_indexer works in such blocks."
)
_GPU_BLOCK = assumed(_Block(rows=128.0, keys=256.0), "A GPU's core holds a smaller block.")
_STEP_CYCLES = assumed(500.0, "A round cost of starting a task, or a step of its keys.")
_SELECTION_OPERATIONS = assumed(16, "A rough count of a top-k's operations on each spare key.")


class Indexer(NamedTuple):
    batch: float
    q_len: float
    kv_len: float
    heads: float
    dtype: float
    head_dim: float
    topk: float


class Terms(NamedTuple):
    cube_us: float  # Queries times keys, in whole steps of keys.
    memory_us: float  # Keys and queries read once, and the chosen indices written.
    vector_us: float  # The weighted sum over heads.
    key_steps_us: float  # The fixed cost of each step, if a task walks all of its keys.
    shared_steps_us: float  # The same, where the kernel splits the keys among cores too.
    tasks_us: float  # The fixed cost of each task.
    scores_us: float  # Writing every token's scores to memory.
    batch_scores_us: float  # Empirical: as if one score matrix spanned every request's keys.
    selection_us: float  # The top-k, over the keys that it must drop.


class Features(NamedTuple):
    keys_over_l2: float
    batch: float
    q_len: float
    kv_len: float
    heads: float
    head_dim: float
    tokens: float  # The new tokens of the whole batch.
    keys_seen: float  # By the average query.
    past_topk: float  # 2 if there are more keys than are kept, and otherwise 1.
    core_use: float  # The share of the waves' places that hold a task.


@jitable
def _key_bytes(shape: Indexer) -> float:
    return shape.batch * shape.kv_len * shape.head_dim * weight_bytes(shape.dtype)


@jitable
def _pairs(shape: Indexer) -> float:
    """Count the query-key pairs of one request."""
    return visible_pairs(shape.q_len, shape.kv_len, shape.kv_len)


@jitable
def work(shape: Indexer) -> tuple[float, float]:
    tokens = shape.batch * shape.q_len
    query_bytes = shape.heads * (shape.head_dim + 1) * weight_bytes(shape.dtype)  # With a weight.
    output_bytes = _INDEX_BYTES * min(shape.topk, shape.kv_len)
    flops = 2 * shape.batch * _pairs(shape) * shape.heads * shape.head_dim
    return flops, _key_bytes(shape) + tokens * (query_bytes + output_bytes)


@jitable
def _terms(shape: Indexer, chip: Chip, block: _Block, tasks: float) -> Terms:
    _, moved = work(shape)
    tokens = shape.batch * shape.q_len
    keys_seen = _pairs(shape) / shape.q_len
    padded_scores = tokens * round_up(keys_seen, block.keys)
    kept_keys = shape.batch * visible_pairs(shape.q_len, shape.kv_len, shape.topk)
    # A block of rows walks the keys of every request that has a row in it.
    requests_in_block = min(max(block.rows / (shape.heads * shape.q_len), 1.0), shape.batch)
    task_steps = cdiv(requests_in_block * keys_seen, block.keys)
    waves = cdiv(tasks, chip.cores)
    step_us = _STEP_CYCLES / chip.clock_mhz
    return Terms(
        cube_us=2 * padded_scores * shape.heads * shape.head_dim / matrix_rate(chip, shape.dtype),
        memory_us=moved / chip.memory_rate,
        vector_us=_OPERATIONS_PER_SCORE * tokens * keys_seen * shape.heads / chip.vector_rate,
        key_steps_us=waves * task_steps * step_us,
        shared_steps_us=cdiv(tasks * task_steps, chip.cores) * step_us,
        tasks_us=waves * step_us,
        scores_us=_SCORE_BYTES * tokens * shape.kv_len / chip.memory_rate,
        batch_scores_us=_SCORE_BYTES * tokens * shape.batch * shape.kv_len / chip.memory_rate,
        selection_us=_SELECTION_OPERATIONS * (tokens * keys_seen - kept_keys) / chip.vector_rate,
    )


@jitable
def describe(shape: Indexer, chip: Chip) -> tuple[Terms, Features]:
    block = _ASCEND_BLOCK if chip.vendor == ASCEND else _GPU_BLOCK
    tokens = shape.batch * shape.q_len
    tasks = cdiv(tokens * shape.heads, block.rows)
    features = Features(
        keys_over_l2=_key_bytes(shape) / chip.l2_bytes,
        batch=shape.batch,
        q_len=shape.q_len,
        kv_len=shape.kv_len,
        heads=shape.heads,
        head_dim=shape.head_dim,
        tokens=tokens,
        keys_seen=_pairs(shape) / shape.q_len,
        past_topk=2.0 if shape.kv_len > shape.topk else 1.0,
        core_use=tasks / round_up(tasks, chip.cores),
    )
    return _terms(shape, chip, block, tasks), features


def stages(shape: Indexer) -> list[Stage]:
    """The indexer's projections, and then its scoring."""
    cube_flops, _ = work(shape)
    vector_flops = _OPERATIONS_PER_SCORE * shape.batch * _pairs(shape) * shape.heads
    scoring = Stage("lightning indexer", flops=cube_flops + vector_flops, bytes=_key_bytes(shape))
    return [deepseek.indexer_projections(shape), scoring]


def _grid(rng: np.random.Generator, count: int) -> Columns:
    return axes.draw_requests(rng, count, heads=_HEADS)


_WEIGHTS = assumed(
    {
        "cube_us": Weight(1, limit="compute"),
        "memory_us": Weight(1, limit="memory"),
        "vector_us": Weight(1),
        "key_steps_us": Weight(0),
        "shared_steps_us": Weight(1, empirical=True),
        "tasks_us": Weight(0, serial=1),
        "scores_us": Weight(0),
        "batch_scores_us": Weight(0, empirical=True),
        "selection_us": Weight(0, serial=0.5),
    },
    "Until it is measured, the indexer overlaps its products, sums and traffic, and then selects.",
)
_PRIORS = fitted(
    {"ascend": {"": Prior(launch_us=38)}},
    "It comes from two shapes in one profile of a GLM-5 server on an A3.",
)

FAMILY = Family(
    name="indexer",
    fields=(
        *REQUEST_FIELDS,
        DTYPE,
        Size("head_dim", deepseek.INDEX_DIM),
        Size("topk", deepseek.INDEX_TOPK),
    ),
    record=Indexer,
    work=work,
    describe=describe,
    all_terms=Terms._fields,
    all_features=Features._fields,
    weights=_WEIGHTS,
    grid=_grid,
    sweep="kv_len",
    sweep_values=axes.LENGTHS,
    rules=(LENGTH_RULE,),
    broken_rule=broken_length_rule,
    presets=deepseek.presets(heads=deepseek.INDEX_HEADS),
    variants=PHASES,
    variant=phase,
    alike=(PHASES,),
    priors=_PRIORS,
    tokens=("kv_len", "q_len"),
    stages=stages,
)
