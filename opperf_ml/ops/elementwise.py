"""Row-wise vector ops on [tokens, hidden]. A vector core takes one row at a time."""

from typing import NamedTuple

import numpy as np

from opperf_ml.compiled.dtypes import result_bytes
from opperf_ml.compiled.jit import jitable
from opperf_ml.core.constants import assumed, fitted
from opperf_ml.core.fields import DTYPE, Choice, sizes
from opperf_ml.hardware.profile import Chip
from opperf_ml.ops import axes
from opperf_ml.ops.family import Columns, Family, Prior, Weight
from opperf_ml.tiling.matmul import BLOCK
from opperf_ml.tiling.rounding import alignment, cdiv, round_up

GRID_KINDS = ("add", "mul", "rms_norm", "add_rms_norm", "swiglu", "rope", "softmax", "quant", "pad")
# Kernels that vLLM-Ascend runs, which are measured only at a model's own sizes.
MODEL_KINDS = ("static_quant", "qk_norm_rope", "kv_norm_rope", "gating", "routing")
KINDS = GRID_KINDS + MODEL_KINDS
_PAD = KINDS.index("pad")


class _Cost(NamedTuple):
    tensors: float  # Of [tokens, hidden], read or written. One of int8 counts as a half.
    operations: float  # On the vector units, for each element.


_COSTS = assumed(
    {
        "add": _Cost(tensors=3.0, operations=1.0),
        "mul": _Cost(tensors=3.0, operations=1.0),
        "rms_norm": _Cost(tensors=2.0, operations=5.0),
        "add_rms_norm": _Cost(tensors=4.0, operations=6.0),
        "swiglu": _Cost(tensors=3.0, operations=7.0),
        "rope": _Cost(tensors=2.0, operations=4.0),
        "softmax": _Cost(tensors=2.0, operations=8.0),
        "quant": _Cost(tensors=1.5, operations=5.0),
        "pad": _Cost(tensors=2.0, operations=1.0),
        "static_quant": _Cost(tensors=1.5, operations=2.0),
        "qk_norm_rope": _Cost(tensors=2.0, operations=9.0),
        "kv_norm_rope": _Cost(tensors=2.0, operations=5.0),
        "gating": _Cost(tensors=1.0, operations=16.0),
        "routing": _Cost(tensors=2.0, operations=1.0),
    },
    "The tensors follow from what each op computes, and the operations are a rough count.",
)
# Compiled code looks these up by a kind's code.
_TENSORS = tuple(_COSTS[kind].tensors for kind in KINDS)
_OPERATIONS = tuple(_COSTS[kind].operations for kind in KINDS)

_WAVE_CYCLES = assumed(100, "A round cost of one row on each core; a model fits its weight.")
_PAIRED_WAVE_CYCLES = assumed(1000, "A round cost of two rows at once; a model fits its weight.")
_CORE_START_US = assumed(0.1, "A round cost of starting one core; a model fits its weight.")


class Elementwise(NamedTuple):
    kind: float
    tokens: float
    hidden: float
    dtype: float


class Terms(NamedTuple):
    vector_us: float  # The arithmetic, in whole waves of rows.
    memory_us: float  # Every tensor read or written once.
    spill_us: float  # The same again, once the tensors no longer fit L2.
    row_us: float  # One row's arithmetic on one core.
    # The rest were found by fitting, and each comment gives only a likely cause.
    waves_us: float  # A fixed cost for each wave.
    paired_waves_us: float  # The same, as if each core had two rows in flight.
    paired_rows_us: float  # The arithmetic, in such waves.
    core_start_us: float  # Each core in use adds to a short call.


class Features(NamedTuple):
    bytes_over_l2: float
    tokens: float
    hidden: float
    waves: float  # Of one row on each core.
    paired_waves: float  # Of two rows on each core.
    core_use: float  # The share of the paired waves' places that hold a row.
    row_fill: float  # The share of a row's pieces of 1024 elements that is not padding.
    hidden_alignment: float  # The power of two that divides a row's length.


@jitable
def variant(shape: Elementwise) -> int:
    return int(shape.kind)


@jitable
def work(shape: Elementwise) -> tuple[float, float]:
    rows = shape.tokens
    if shape.kind == _PAD:  # It writes more rows than it reads.
        rows = (shape.tokens + round_up(shape.tokens, BLOCK)) / 2
    return 0.0, _TENSORS[int(shape.kind)] * rows * shape.hidden * result_bytes(shape.dtype)


@jitable
def describe(shape: Elementwise, chip: Chip) -> tuple[Terms, Features]:
    _, moved = work(shape)
    waves = cdiv(shape.tokens, chip.vector_cores)
    paired_waves = cdiv(waves, 2.0)
    row_us = shape.hidden * _OPERATIONS[int(shape.kind)] * chip.vector_cores / chip.vector_rate
    terms = Terms(
        vector_us=waves * row_us,
        memory_us=moved / chip.memory_rate,
        spill_us=moved / chip.memory_rate,
        row_us=row_us,
        waves_us=waves * _WAVE_CYCLES / chip.clock_mhz,
        paired_waves_us=paired_waves * _PAIRED_WAVE_CYCLES / chip.clock_mhz,
        paired_rows_us=paired_waves * row_us,
        core_start_us=_CORE_START_US * min(shape.tokens, chip.vector_cores),
    )
    features = Features(
        bytes_over_l2=moved / chip.l2_bytes,
        tokens=shape.tokens,
        hidden=shape.hidden,
        waves=waves,
        paired_waves=paired_waves,
        core_use=shape.tokens / (2 * paired_waves * chip.vector_cores),
        row_fill=shape.hidden / round_up(shape.hidden, 1024),
        hidden_alignment=alignment(shape.hidden, 4096),
    )
    return terms, features


def _grid(rng: np.random.Generator, count: int) -> Columns:
    columns = axes.draw(rng, count, kind=GRID_KINDS, tokens=axes.TOKENS, hidden=axes.WIDTHS)
    pad_tokens = rng.choice(axes.PAD_TOKENS, count)
    columns["tokens"] = np.where(columns["kind"] == "pad", pad_tokens, columns["tokens"])
    return columns


_WEIGHTS = assumed(
    {
        "vector_us": Weight(1, limit="vector"),
        "memory_us": Weight(0.5),
        "spill_us": Weight(1, limit="memory", past_cliff=True),
        "row_us": Weight(0),
        "waves_us": Weight(0, empirical=True),
        "paired_waves_us": Weight(0, empirical=True),
        "paired_rows_us": Weight(0, empirical=True),
        "core_start_us": Weight(0, empirical=True),
    },
    "Until it is measured, a vector op takes the longer of its arithmetic and its traffic, and"
    " activations that fit the cache are still in it.",
)
_ON_ASCEND = fitted(
    {
        "add": Prior(launch_us=3, vector_efficiency=0.05),
        "mul": Prior(launch_us=3, vector_efficiency=0.05),
        "rms_norm": Prior(launch_us=3, vector_efficiency=0.13),
        "add_rms_norm": Prior(launch_us=3, vector_efficiency=0.13),
        "swiglu": Prior(launch_us=3, vector_efficiency=0.22),
        "rope": Prior(launch_us=3, vector_efficiency=0.09),
        "softmax": Prior(launch_us=3, vector_efficiency=0.13),
        "quant": Prior(launch_us=3, vector_efficiency=0.13),
        "pad": Prior(launch_us=14, vector_efficiency=0.05),
        "static_quant": Prior(launch_us=3, vector_efficiency=0.05),
        "qk_norm_rope": Prior(launch_us=3, vector_efficiency=0.13),
        "kv_norm_rope": Prior(launch_us=3, vector_efficiency=0.13),
        "gating": Prior(launch_us=3, vector_efficiency=0.13),
        "routing": Prior(launch_us=3, vector_efficiency=0.05),
    },
    "They were set from two profiles, of a chip like the 910B4 (experiments/vector_efficiency.py)"
    " and of an A3. A kind that those lack takes the figures of a like one.",
)
_ASCEND_WEIGHTS = fitted(
    {"core_start_us": Weight(0, serial=2.2)},
    "It was set with two profiles in view, of a chip like the 910B4 and of an A3.",
)
_ASCEND_PRIORS = {
    kind: prior._replace(weights=_ASCEND_WEIGHTS) for kind, prior in _ON_ASCEND.items()
}

FAMILY = Family(
    name="elementwise",
    fields=(
        Choice(
            "kind",
            required=True,
            options=KINDS,
            spellings={"rmsnorm": "rms_norm", "addrmsnorm": "add_rms_norm"},
        ),
        *sizes("tokens", "hidden"),
        DTYPE,
    ),
    record=Elementwise,
    work=work,
    describe=describe,
    all_terms=Terms._fields,
    all_features=Features._fields,
    weights=_WEIGHTS,
    grid=_grid,
    sweep="tokens",
    sweep_values=axes.TOKENS,
    variants=KINDS,
    variant=variant,
    alike=(("add", "mul", "pad"), ("rms_norm", "add_rms_norm", "softmax", "quant")),
    priors={"ascend": _ASCEND_PRIORS},
    tokens=("tokens",),
    on_vector_units=True,
)
