"""Row-wise vector ops on [tokens, hidden]."""

from typing import NamedTuple

import numpy as np

from opperf_ml.compiled.dtypes import result_bytes
from opperf_ml.compiled.jit import jitable
from opperf_ml.core.fields import DTYPE, Choice, sizes
from opperf_ml.hardware.profile import Chip
from opperf_ml.ops import axes
from opperf_ml.ops.family import Family, Prior, Weight
from opperf_ml.tiling.rounding import alignment, cdiv, round_up

GRID_KINDS = ("add", "mul", "rms_norm", "add_rms_norm", "swiglu", "rope", "softmax", "quant", "pad")
# Kernels that vLLM-Ascend runs, which are measured at a model's own sizes.
MODEL_KINDS = ("static_quant", "qk_norm_rope", "kv_norm_rope", "gating", "routing")
KINDS = GRID_KINDS + MODEL_KINDS
# By kind: tensors of [tokens, hidden] read or written, and vector operations per element.
_TENSORS = (3.0, 3.0, 2.0, 4.0, 3.0, 2.0, 2.0, 1.5, 2.0, 1.5, 2.0, 2.0, 1.0, 2.0)
_OPERATIONS = (1.0, 1.0, 5.0, 6.0, 7.0, 4.0, 8.0, 5.0, 1.0, 2.0, 9.0, 5.0, 16.0, 1.0)
# Two real profiles (experiments/vector_efficiency.py). A kind that they lack takes the figures of a like one.
_ASCEND_EFFICIENCY = {
    **dict.fromkeys(("add", "mul", "pad", "static_quant", "routing"), 0.05),
    **dict.fromkeys(
        ("rms_norm", "add_rms_norm", "softmax", "quant", "qk_norm_rope", "kv_norm_rope", "gating"),
        0.13,
    ),
    "rope": 0.09,
    "swiglu": 0.22,
}
_ASCEND = {
    kind: Prior(14 if kind == "pad" else 3, efficiency, {"core_start_us": Weight(0, 2.2)})
    for kind, efficiency in _ASCEND_EFFICIENCY.items()
}
_PAD = KINDS.index("pad")


class Elementwise(NamedTuple):
    kind: float
    tokens: float
    hidden: float
    dtype: float


class Terms(NamedTuple):
    vector_us: float
    memory_us: float
    spill_us: float
    row_us: float
    waves_us: float
    paired_waves_us: float
    paired_rows_us: float
    core_start_us: float


class Features(NamedTuple):
    bytes_over_l2: float
    tokens: float
    hidden: float
    waves: float
    paired_waves: float
    core_use: float
    row_fill: float
    hidden_alignment: float


@jitable
def variant(s: Elementwise) -> int:
    return int(s.kind)


@jitable
def work(s: Elementwise) -> tuple[float, float]:
    rows = (s.tokens + round_up(s.tokens, 16)) / 2 if s.kind == _PAD else s.tokens
    return 0.0, _TENSORS[int(s.kind)] * rows * s.hidden * result_bytes(s.dtype)


@jitable
def describe(s: Elementwise, chip: Chip) -> tuple[Terms, Features]:
    moved = work(s)[1]
    waves = cdiv(s.tokens, chip.vector_cores)
    paired_waves = cdiv(waves, 2.0)  # Empirical: as if each core had two rows in flight.
    row_us = s.hidden * _OPERATIONS[int(s.kind)] * chip.vector_cores / chip.vector_rate
    terms = Terms(
        vector_us=waves * row_us,
        memory_us=moved / chip.memory_rate,
        spill_us=moved / chip.memory_rate,
        row_us=row_us,
        waves_us=waves * 100 / chip.clock_mhz,
        paired_waves_us=paired_waves * 1000 / chip.clock_mhz,
        paired_rows_us=paired_waves * row_us,
        core_start_us=0.1
        * min(s.tokens, chip.vector_cores),  # Empirical: each core in use adds to a short call.
    )
    features = Features(
        tokens=s.tokens,
        hidden=s.hidden,
        bytes_over_l2=moved / chip.l2_bytes,
        waves=waves,
        paired_waves=paired_waves,
        core_use=s.tokens / (2 * paired_waves * chip.vector_cores),
        row_fill=s.hidden / round_up(s.hidden, 1024),
        hidden_alignment=alignment(s.hidden, 4096),
    )
    return terms, features


def _grid(rng: np.random.Generator, count: int) -> dict[str, np.ndarray]:
    columns = axes.draw(rng, count, kind=GRID_KINDS, tokens=axes.TOKENS, hidden=axes.WIDTHS)
    columns["tokens"] = np.where(
        columns["kind"] == "pad", rng.choice(axes.PAD_TOKENS, count), columns["tokens"]
    )
    return columns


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
    weights={
        "vector_us": Weight(1, limit="vector"),
        "memory_us": Weight(0.5),  # Activations that fit the cache are still in it.
        "spill_us": Weight(1, limit="memory", past_cliff=True),
        "row_us": Weight(0),
        "waves_us": Weight(0, empirical=True),
        "paired_waves_us": Weight(0, empirical=True),
        "paired_rows_us": Weight(0, empirical=True),
        "core_start_us": Weight(0, empirical=True),
    },
    grid=_grid,
    sweep="tokens",
    sweep_values=axes.TOKENS,
    tokens=("tokens",),
    variants=KINDS,
    variant=variant,
    on_vector_units=True,
    alike=(("add", "mul", "pad"), ("rms_norm", "add_rms_norm", "softmax", "quant")),
    priors={"ascend": _ASCEND},
)
