"""The gated delta rule, without its convolution, projections or output norm.

One new token updates each value head's state in place (the recurrent kernel). A prompt goes in chunks: most of a
chunk's work is independent of the others, and a scan then carries the state from each to the next.
"""

from typing import NamedTuple

import numpy as np

from opperf_ml.compiled.dtypes import result_bytes
from opperf_ml.compiled.jit import jitable
from opperf_ml.core.constants import assumed
from opperf_ml.core.fields import DTYPE, Size, sizes
from opperf_ml.hardware.profile import Chip, matrix_rate
from opperf_ml.ops import axes
from opperf_ml.ops.family import Family, Prior, Rule, Weight
from opperf_ml.ops.requests import PHASES, phase
from opperf_ml.tiling.rounding import cdiv

CHUNK = 64.0
_STATE_BYTES = 4.0  # Servers keep the state in fp32, whatever the dtype.
_STEP_CYCLES = 2000.0
_BATCHES = (*axes.BATCHES, 256, 512)


class LinearAttention(NamedTuple):
    batch: float
    q_len: float
    key_heads: float
    value_heads: float
    key_dim: float
    value_dim: float
    dtype: float


class Terms(NamedTuple):
    cube_us: float
    memory_us: float
    vector_us: float
    state_us: float
    chunk_states_us: float
    scan_us: float
    tasks_us: float
    key_tasks_us: float
    spill_us: float
    core_start_us: float


class Features(NamedTuple):
    bytes_over_l2: float
    batch: float
    q_len: float
    value_heads: float
    group: float
    state_size: float
    sequences: float
    tasks: float
    core_use: float
    chunk_fill: float


@jitable
def broken_rule(s: LinearAttention) -> int:
    return 0 if s.value_heads % s.key_heads else -1


@jitable
def _state_bytes(s: LinearAttention) -> float:
    """Read once and written once."""
    return 2 * s.batch * s.value_heads * s.key_dim * s.value_dim * _STATE_BYTES


@jitable
def work(s: LinearAttention) -> tuple[float, float]:
    tokens = s.batch * s.q_len
    moved = (
        2 * tokens * (s.key_heads * s.key_dim + s.value_heads * s.value_dim) * result_bytes(s.dtype)
    )
    # Each token reads the state with its key and with its query, and adds an outer product to it.
    flops = 6 * tokens * s.value_heads * s.key_dim * s.value_dim
    return flops, moved + _state_bytes(
        s
    ) / 2  # At the least: torch_npu's own kernels keep it in 16 bits.


@jitable
def describe(s: LinearAttention, chip: Chip) -> tuple[Terms, Features]:
    flops, least_moved = work(s)
    moved = least_moved + _state_bytes(s) / 2
    sequences, state = s.batch * s.value_heads, s.key_dim * s.value_dim
    chunks = cdiv(s.q_len, CHUNK)
    tasks, step_us = sequences * chunks, _STEP_CYCLES / chip.clock_mhz
    if s.q_len == 1:
        cores, rows, elements, chunk_states = chip.vector_cores, 1.0, state, 0.0
    else:
        cores, rows, elements = chip.cores, CHUNK, CHUNK * (CHUNK + s.key_dim + s.value_dim)
        # Scores, the triangular solve's two products and the output, all within a chunk.
        flops = tasks * CHUNK * (6 * state + CHUNK * (6 * s.key_dim + 4 * s.value_dim))
        chunk_states = (
            2 * tasks * (state + elements) * result_bytes(s.dtype)
        )  # Between kernels, through memory.
    waves = cdiv(tasks, cores)
    terms = Terms(
        cube_us=flops / matrix_rate(chip, s.dtype),
        memory_us=moved / chip.memory_rate,
        vector_us=8 * waves * cores * elements / chip.vector_rate,
        state_us=_state_bytes(s) / chip.memory_rate,
        chunk_states_us=chunk_states / chip.memory_rate,
        scan_us=cdiv(sequences, cores) * chunks * step_us,
        tasks_us=waves * step_us,
        key_tasks_us=cdiv(s.batch * s.key_heads * chunks, cores) * step_us,
        spill_us=(moved + chunk_states) / chip.memory_rate,
        core_start_us=10 * min(tasks / cores, 1.0),
    )
    features = Features(
        bytes_over_l2=(moved + chunk_states) / chip.l2_bytes,
        batch=s.batch,
        q_len=s.q_len,
        value_heads=s.value_heads,
        group=s.value_heads / s.key_heads,
        state_size=state,
        sequences=sequences,
        tasks=tasks,
        core_use=tasks / (waves * cores),
        chunk_fill=s.q_len / (chunks * rows),
    )
    return terms, features


def _grid(rng: np.random.Generator, count: int) -> dict[str, np.ndarray]:
    columns = axes.draw(
        rng, count, batch=_BATCHES, q_len=axes.TOKENS[1:], key_heads=(1, 2, 4, 8, 16)
    )
    columns["q_len"] = np.where(rng.random(count) < 0.4, 1, columns["q_len"])
    columns["value_heads"] = columns["key_heads"] * rng.choice((1, 2, 3, 4), count)
    return columns


_KERNELS_PER_CALL = assumed(6, "As many as the chunked Triton kernels that megagdn-pto times.")

FAMILY = Family(
    kernels_per_call=_KERNELS_PER_CALL,
    name="linear_attention",
    fields=(
        *sizes("batch", "q_len", "key_heads", "value_heads"),
        Size("key_dim", 128),
        Size("value_dim", 128),
        DTYPE,
    ),
    record=LinearAttention,
    work=work,
    describe=describe,
    all_terms=Terms._fields,
    all_features=Features._fields,
    weights={
        "cube_us": Weight(1, limit="compute"),
        "memory_us": Weight(1, limit="memory"),
        "vector_us": Weight(1),
        "state_us": Weight(0),
        "chunk_states_us": Weight(0, 1, "memory"),
        "scan_us": Weight(0.5),
        "tasks_us": Weight(0),
        "key_tasks_us": Weight(0),
        "spill_us": Weight(1, past_cliff=True),
        "core_start_us": Weight(0, empirical=True),
    },
    grid=_grid,
    sweep="batch",
    sweep_values=_BATCHES,
    tokens=("batch", "q_len"),
    rules=(Rule("key_heads", "a divisor of value_heads ({value_heads})"),),
    broken_rule=broken_rule,
    variants=PHASES,
    variant=phase,
    streams_cold=True,
    streamed=("state_us",),
    priors={"ascend": {"prefill": Prior(launch_us=30)}},  # Six kernels.
)
