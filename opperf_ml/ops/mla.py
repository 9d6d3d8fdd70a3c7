"""Multi-head latent attention in absorbed form, without its projections."""

from typing import Any, NamedTuple

import numpy as np

from opperf_ml.compiled.dtypes import result_bytes, weight_bytes
from opperf_ml.compiled.jit import jitable
from opperf_ml.core.fields import DTYPE, Size
from opperf_ml.hardware.profile import ASCEND_950, Chip, matrix_rate
from opperf_ml.ops import axes, deepseek
from opperf_ml.ops.family import Family, Prior, Stage, Weight
from opperf_ml.ops.requests import (
    LENGTH_RULE,
    PHASES,
    REQUEST_FIELDS,
    broken_length_rule,
    paged_phase,
)
from opperf_ml.tiling.attention import divide_latent, visible_pairs
from opperf_ml.tiling.rounding import cdiv, round_up

_STEP_CYCLES = 1000.0


class Mla(NamedTuple):
    batch: float
    q_len: float
    kv_len: float
    heads: float
    dtype: float
    kv_lora_rank: float
    rope_dim: float


class Terms(NamedTuple):
    cube_us: float
    memory_us: float
    ideal_cube_us: float
    cache_reload_us: float
    key_steps_us: float
    tasks_us: float
    query_output_us: float
    merge_us: float
    spill_us: float


class Features(NamedTuple):
    cache_over_l2: float
    batch: float
    q_len: float
    kv_len: float
    heads: float
    width: float
    query_rows: float
    tasks: float
    kv_splits: float
    core_use: float
    key_tile_fill: float


@jitable
def _bytes(s: Mla) -> tuple[float, float]:
    """The cache, read once because values are a slice of the keys; and queries plus output."""
    cache = s.batch * s.kv_len * (s.kv_lora_rank + s.rope_dim) * weight_bytes(s.dtype)
    return cache, s.batch * s.q_len * s.heads * (2 * s.kv_lora_rank + s.rope_dim) * result_bytes(
        s.dtype
    )


@jitable
def work(s: Mla) -> tuple[float, float]:
    cache, queries = _bytes(s)
    pairs = s.batch * s.heads * visible_pairs(s.q_len, s.kv_len, s.kv_len)
    return 2 * pairs * (2 * s.kv_lora_rank + s.rope_dim), cache + queries


@jitable
def describe(s: Mla, chip: Chip) -> tuple[Terms, Features]:
    rate = matrix_rate(chip, s.dtype)
    cache, queries = _bytes(s)
    keys = visible_pairs(s.q_len, s.kv_len, s.kv_len) / s.q_len
    split = divide_latent(chip, s.batch, s.q_len, keys, s.heads)
    task_keys = round_up(keys / split.kv_splits, 64)
    terms = Terms(
        cube_us=2
        * split.waves
        * chip.cores
        * split.rows
        * task_keys
        * (2 * s.kv_lora_rank + s.rope_dim)
        / rate,
        memory_us=(cache + queries) / chip.memory_rate,
        ideal_cube_us=work(s)[0] / rate,
        cache_reload_us=cache * split.tasks / s.batch / chip.memory_rate,
        key_steps_us=split.waves * cdiv(task_keys, split.key_step) * _STEP_CYCLES / chip.clock_mhz,
        tasks_us=split.waves * _STEP_CYCLES / chip.clock_mhz,
        query_output_us=queries / chip.memory_rate,
        merge_us=(split.kv_splits > 1) * (1 + 2 * queries * split.kv_splits / chip.memory_rate),
        spill_us=cache / chip.memory_rate,
    )
    features = Features(
        batch=s.batch,
        q_len=s.q_len,
        kv_len=s.kv_len,
        heads=s.heads,
        width=s.kv_lora_rank + s.rope_dim,
        cache_over_l2=cache / chip.l2_bytes,
        query_rows=s.batch * s.q_len * s.heads,
        tasks=split.tasks,
        kv_splits=split.kv_splits,
        core_use=split.tasks * split.kv_splits / (split.waves * chip.cores),
        key_tile_fill=1 + s.kv_len / round_up(s.kv_len, 64),
    )
    return terms, features


def _stages(s: Mla) -> list[Stage]:
    attention = Stage("latent attention", work(s)[0], _bytes(s)[0])
    return [
        deepseek.prolog(s, s.kv_lora_rank, s.rope_dim),
        attention,
        deepseek.output_projection(s, s.kv_lora_rank),
    ]


def _tiling(s: Mla, chip: Chip) -> dict[str, Any]:
    keys = visible_pairs(s.q_len, s.kv_len, s.kv_len) / s.q_len
    return {"tasks": divide_latent(chip, s.batch, s.q_len, keys, s.heads)._asdict()}


def _grid(rng: np.random.Generator, count: int) -> dict[str, np.ndarray]:
    return axes.draw_requests(rng, count, heads=axes.LATENT_HEADS)


FAMILY = Family(
    name="mla",
    fields=(
        *REQUEST_FIELDS,
        DTYPE,
        Size("kv_lora_rank", deepseek.KV_RANK),
        Size("rope_dim", deepseek.ROPE_DIM),
    ),
    record=Mla,
    work=work,
    describe=describe,
    all_terms=Terms._fields,
    all_features=Features._fields,
    weights={
        "cube_us": Weight(1.2, limit="compute"),
        "memory_us": Weight(1, limit="memory"),
        "ideal_cube_us": Weight(0),
        "cache_reload_us": Weight(0),
        "key_steps_us": Weight(1),
        "tasks_us": Weight(0, 1),
        "query_output_us": Weight(0),
        "merge_us": Weight(0, 1),
        "spill_us": Weight(0, past_cliff=True),
    },
    grid=_grid,
    sweep="kv_len",
    sweep_values=axes.LENGTHS,
    tokens=("kv_len", "q_len"),
    rules=(LENGTH_RULE,),
    broken_rule=broken_length_rule,
    variants=PHASES,
    variant=paged_phase,
    streams_cold=True,
    streamed=("spill_us",),
    chunked=True,
    alike=(PHASES,),
    priors={"ascend": {"": Prior(launch_us=15)}, ASCEND_950: {}},
    presets=deepseek.presets(),
    stages=_stages,
    tiling=_tiling,
)
