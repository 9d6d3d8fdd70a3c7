"""The lightning indexer, which scores every key for every query and keeps the best `topk`."""

from typing import NamedTuple

import numpy as np

from opperf_ml.compiled.dtypes import weight_bytes
from opperf_ml.compiled.jit import jitable
from opperf_ml.core.fields import DTYPE, Size
from opperf_ml.hardware.profile import ASCEND, Chip, matrix_rate
from opperf_ml.ops import axes, deepseek
from opperf_ml.ops.family import Family, Prior, Stage, Weight
from opperf_ml.ops.requests import LENGTH_RULE, PHASES, REQUEST_FIELDS, broken_length_rule, phase
from opperf_ml.tiling.attention import visible_pairs
from opperf_ml.tiling.rounding import cdiv, round_up

_STEP_CYCLES = 500.0


class Indexer(NamedTuple):
    batch: float
    q_len: float
    kv_len: float
    heads: float
    dtype: float
    head_dim: float
    topk: float


class Terms(NamedTuple):
    cube_us: float
    memory_us: float
    vector_us: float
    key_steps_us: float
    shared_steps_us: float
    tasks_us: float
    scores_us: float
    batch_scores_us: float
    selection_us: float


class Features(NamedTuple):
    keys_over_l2: float
    batch: float
    q_len: float
    kv_len: float
    heads: float
    head_dim: float
    tokens: float
    keys_seen: float
    past_topk: float
    core_use: float


@jitable
def _key_bytes(s: Indexer) -> float:
    return s.batch * s.kv_len * s.head_dim * weight_bytes(s.dtype)


@jitable
def work(s: Indexer) -> tuple[float, float]:
    tokens = s.batch * s.q_len
    moved = _key_bytes(s) + tokens * (
        s.heads * (s.head_dim + 1) * weight_bytes(s.dtype) + 4 * min(s.topk, s.kv_len)
    )
    return 2 * s.batch * visible_pairs(s.q_len, s.kv_len, s.kv_len) * s.heads * s.head_dim, moved


@jitable
def describe(s: Indexer, chip: Chip) -> tuple[Terms, Features]:
    tokens = s.batch * s.q_len
    keys = visible_pairs(s.q_len, s.kv_len, s.kv_len) / s.q_len
    block_rows, key_step = (512.0, 512.0) if chip.vendor == ASCEND else (128.0, 256.0)
    tasks = cdiv(tokens * s.heads, block_rows)
    waves = cdiv(tasks, chip.cores)
    # A block of rows walks the keys of every request that has a row in it.
    requests_in_block = min(max(block_rows / (s.heads * s.q_len), 1.0), s.batch)
    block_steps = cdiv(requests_in_block * keys, key_step)
    step_us = _STEP_CYCLES / chip.clock_mhz
    scores = tokens * round_up(keys, key_step)
    beyond_topk = tokens * keys - s.batch * visible_pairs(s.q_len, s.kv_len, s.topk)
    terms = Terms(
        cube_us=2 * scores * s.heads * s.head_dim / matrix_rate(chip, s.dtype),
        memory_us=work(s)[1] / chip.memory_rate,
        vector_us=3 * tokens * keys * s.heads / chip.vector_rate,
        key_steps_us=waves * block_steps * step_us,
        shared_steps_us=cdiv(tasks * block_steps, chip.cores)
        * step_us,  # Where the kernel splits the keys too.
        tasks_us=waves * step_us,
        scores_us=4 * tokens * s.kv_len / chip.memory_rate,
        # Empirical: as if ragged kernels filled one score matrix over every request's keys.
        batch_scores_us=4 * tokens * s.batch * s.kv_len / chip.memory_rate,
        selection_us=16 * beyond_topk / chip.vector_rate,
    )
    features = Features(
        batch=s.batch,
        q_len=s.q_len,
        kv_len=s.kv_len,
        heads=s.heads,
        head_dim=s.head_dim,
        tokens=tokens,
        keys_over_l2=_key_bytes(s) / chip.l2_bytes,
        keys_seen=keys,
        past_topk=2.0 if s.kv_len > s.topk else 1.0,
        core_use=tasks / (waves * chip.cores),
    )
    return terms, features


def scoring_stage(s: Indexer) -> Stage:
    vector_flops = 3 * s.batch * visible_pairs(s.q_len, s.kv_len, s.kv_len) * s.heads
    return Stage("lightning indexer", work(s)[0] + vector_flops, _key_bytes(s))


def _grid(rng: np.random.Generator, count: int) -> dict[str, np.ndarray]:
    return axes.draw_requests(rng, count, heads=(8, 16, 32, 64))


FAMILY = Family(
    name="indexer",
    fields=(*REQUEST_FIELDS, DTYPE, Size("head_dim", deepseek.INDEX_DIM), Size("topk", 2048)),
    record=Indexer,
    work=work,
    describe=describe,
    all_terms=Terms._fields,
    all_features=Features._fields,
    weights={
        "cube_us": Weight(1, limit="compute"),
        "memory_us": Weight(1, limit="memory"),
        "vector_us": Weight(1),
        "key_steps_us": Weight(0),
        "shared_steps_us": Weight(1, empirical=True),
        "tasks_us": Weight(0, 1),
        "scores_us": Weight(0),
        "batch_scores_us": Weight(0, empirical=True),
        "selection_us": Weight(0, 0.5),
    },
    grid=_grid,
    sweep="kv_len",
    sweep_values=axes.LENGTHS,
    tokens=("kv_len", "q_len"),
    rules=(LENGTH_RULE,),
    broken_rule=broken_length_rule,
    variants=PHASES,
    variant=phase,
    alike=(PHASES,),
    priors={
        "ascend": {"": Prior(launch_us=38)}
    },  # From two shapes in a profile of a GLM-5 server on an A3.
    presets=deepseek.presets(heads=deepseek.INDEX_HEADS),
    stages=lambda s: [deepseek.indexer_projections(s), scoring_stage(s)],
)
