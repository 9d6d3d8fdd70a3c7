"""The gated delta rule, without its convolution, projections or output norm.

One new token updates each value head's state in place (the recurrent kernel). A prompt goes in
chunks: most of a chunk's work is independent of the others, and a scan then carries the state from
each to the next. A sequence is one value head of one request, and a task is one chunk of it.
"""

from typing import NamedTuple

import numpy as np

from opperf_ml.compiled.dtypes import result_bytes
from opperf_ml.compiled.jit import jitable
from opperf_ml.core.constants import assumed
from opperf_ml.core.fields import DTYPE, Size, sizes
from opperf_ml.hardware.profile import Chip, matrix_rate
from opperf_ml.ops import axes
from opperf_ml.ops.family import NO_RULE_BROKEN, Columns, Family, Prior, Rule, Weight
from opperf_ml.ops.requests import PHASES, phase
from opperf_ml.tiling.rounding import cdiv

CHUNK = assumed(64.0, "Kernels of the chunked delta rule commonly take this many tokens at once.")
_STATE_BYTES = assumed(4.0, "Servers commonly keep the state in fp32, whatever the dtype.")
_STEP_CYCLES = assumed(2000.0, "A round cost of starting a task, or a step of the scan.")
_OPERATIONS_PER_ELEMENT = assumed(8, "A rough count of the gates' and updates' vector operations.")
_CORE_START_US = assumed(10, "A round cost of starting every core; a model fits its weight.")
_KERNELS_PER_CALL = assumed(
    6, "megagdn-pto times six Triton kernels for a prompt. A decode is taken to launch as many."
)

_BATCHES = (*axes.BATCHES, 256, 512)
_PROMPT_LENGTHS = tuple(tokens for tokens in axes.TOKENS if tokens > 1)
_KEY_HEADS = (1, 2, 4, 8, 16)
_VALUE_HEADS_PER_KEY_HEAD = (1, 2, 3, 4)
_DECODE_SHARE = 0.4  # Of the grid's shapes.


class LinearAttention(NamedTuple):
    batch: float
    q_len: float
    key_heads: float
    value_heads: float
    key_dim: float
    value_dim: float
    dtype: float


class Terms(NamedTuple):
    cube_us: float  # The products, in whole chunks.
    memory_us: float  # Queries, keys, values, output and state.
    vector_us: float  # The gates and updates, in whole waves.
    state_us: float  # The state, read once and written once.
    chunk_states_us: float  # What a prompt's kernels hand to each other through memory.
    scan_us: float  # The scan, in which a sequence's chunks wait for each other.
    tasks_us: float  # The fixed cost of each task.
    key_tasks_us: float  # The same, for kernels that take a key head at a time.
    spill_us: float  # All the traffic, once it no longer fits L2.
    core_start_us: float  # Empirical: each core in use adds to a short call.


class Features(NamedTuple):
    bytes_over_l2: float
    batch: float
    q_len: float
    value_heads: float
    group: float  # The value heads for each key head.
    state_size: float  # The elements of one sequence's state.
    sequences: float
    tasks: float
    core_use: float  # The share of the waves' places that hold a task.
    chunk_fill: float  # The share of the chunks' rows that is not padding.


class _Kernel(NamedTuple):
    """What differs between the recurrent kernel and the chunked ones."""

    cores: float
    chunk_rows: float
    task_elements: float  # What one task's vector work covers.
    flops: float
    chunk_state_bytes: float


@jitable
def broken_rule(shape: LinearAttention) -> int:
    return 0 if shape.value_heads % shape.key_heads else NO_RULE_BROKEN


@jitable
def _state_bytes(shape: LinearAttention) -> float:
    """The whole batch's state, read once and written once."""
    return 2 * shape.batch * shape.value_heads * shape.key_dim * shape.value_dim * _STATE_BYTES


@jitable
def work(shape: LinearAttention) -> tuple[float, float]:
    tokens = shape.batch * shape.q_len
    # Each token reads the state with its key and with its query, and adds an outer product to it.
    flops = 6 * tokens * shape.value_heads * shape.key_dim * shape.value_dim
    # Queries are as large as keys, and the output is as large as the values.
    width = shape.key_heads * shape.key_dim + shape.value_heads * shape.value_dim
    token_bytes = 2 * tokens * width * result_bytes(shape.dtype)
    # The least traffic has half of the state's: torch_npu's own kernels keep it in 16 bits.
    return flops, token_bytes + _state_bytes(shape) / 2


@jitable
def _kernel(shape: LinearAttention, chip: Chip, tasks: float) -> _Kernel:
    state_size = shape.key_dim * shape.value_dim
    if shape.q_len == 1:
        flops, _ = work(shape)
        return _Kernel(
            cores=chip.vector_cores,
            chunk_rows=1.0,
            task_elements=state_size,
            flops=flops,
            chunk_state_bytes=0.0,
        )
    task_elements = CHUNK * (CHUNK + shape.key_dim + shape.value_dim)
    # Scores, the triangular solve's two products and the output, all within a chunk.
    within_chunk = CHUNK * (6 * shape.key_dim + 4 * shape.value_dim)
    return _Kernel(
        cores=chip.cores,
        chunk_rows=CHUNK,
        task_elements=task_elements,
        flops=tasks * CHUNK * (6 * state_size + within_chunk),
        chunk_state_bytes=2 * tasks * (state_size + task_elements) * result_bytes(shape.dtype),
    )


@jitable
def describe(shape: LinearAttention, chip: Chip) -> tuple[Terms, Features]:
    _, least_moved = work(shape)
    moved = least_moved + _state_bytes(shape) / 2
    sequences = shape.batch * shape.value_heads
    chunks = cdiv(shape.q_len, CHUNK)
    tasks = sequences * chunks
    kernel = _kernel(shape, chip, tasks)
    waves = cdiv(tasks, kernel.cores)
    operations = _OPERATIONS_PER_ELEMENT * waves * kernel.cores * kernel.task_elements
    step_us = _STEP_CYCLES / chip.clock_mhz
    terms = Terms(
        cube_us=kernel.flops / matrix_rate(chip, shape.dtype),
        memory_us=moved / chip.memory_rate,
        vector_us=operations / chip.vector_rate,
        state_us=_state_bytes(shape) / chip.memory_rate,
        chunk_states_us=kernel.chunk_state_bytes / chip.memory_rate,
        scan_us=cdiv(sequences, kernel.cores) * chunks * step_us,
        tasks_us=waves * step_us,
        key_tasks_us=cdiv(shape.batch * shape.key_heads * chunks, kernel.cores) * step_us,
        spill_us=(moved + kernel.chunk_state_bytes) / chip.memory_rate,
        core_start_us=_CORE_START_US * min(tasks / kernel.cores, 1.0),
    )
    features = Features(
        bytes_over_l2=(moved + kernel.chunk_state_bytes) / chip.l2_bytes,
        batch=shape.batch,
        q_len=shape.q_len,
        value_heads=shape.value_heads,
        group=shape.value_heads / shape.key_heads,
        state_size=shape.key_dim * shape.value_dim,
        sequences=sequences,
        tasks=tasks,
        core_use=tasks / (waves * kernel.cores),
        chunk_fill=shape.q_len / (chunks * kernel.chunk_rows),
    )
    return terms, features


def _grid(rng: np.random.Generator, count: int) -> Columns:
    columns = axes.draw(rng, count, batch=_BATCHES, q_len=_PROMPT_LENGTHS, key_heads=_KEY_HEADS)
    columns["q_len"] = np.where(rng.random(count) < _DECODE_SHARE, 1, columns["q_len"])
    columns["value_heads"] = columns["key_heads"] * rng.choice(_VALUE_HEADS_PER_KEY_HEAD, count)
    return columns


_WEIGHTS = assumed(
    {
        "cube_us": Weight(1, limit="compute"),
        "memory_us": Weight(1, limit="memory"),
        "vector_us": Weight(1),
        "state_us": Weight(0),
        "chunk_states_us": Weight(0, serial=1, limit="memory"),
        "scan_us": Weight(0.5),
        "tasks_us": Weight(0),
        "key_tasks_us": Weight(0),
        "spill_us": Weight(1, past_cliff=True),
        "core_start_us": Weight(0, empirical=True),
    },
    "Until it is measured, the delta rule overlaps its arithmetic, scan and traffic, but not what"
    " its kernels hand to each other.",
)
_PRIORS = assumed(
    {"ascend": {"prefill": Prior(launch_us=30)}}, "A prompt runs six kernels, at 5 us each."
)

FAMILY = Family(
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
    weights=_WEIGHTS,
    grid=_grid,
    sweep="batch",
    sweep_values=_BATCHES,
    rules=(Rule("key_heads", "a divisor of value_heads ({value_heads})"),),
    broken_rule=broken_rule,
    variants=PHASES,
    variant=phase,
    priors=_PRIORS,
    tokens=("batch", "q_len"),
    streams_cold=True,
    streamed=("state_us",),
    kernels_per_call=_KERNELS_PER_CALL,
)
