"""The operators of a layer's MLP or experts, and the communication that each way of sharing out experts needs."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from opperf_ml.core.dtypes import DTYPES
from opperf_ml.llm.architectures.parts import DenseMlp, Experts, Mlp
from opperf_ml.llm.deployment import Deployment
from opperf_ml.llm.drivers import MEAN_TOKENS
from opperf_ml.llm.operators.operator import Load, Maker, Operator
from opperf_ml.llm.quantization import DOWN, EXPERTS, SHARED_DOWN, SHARED_UP, STATIC, UP

# How tokens reach their experts: every device gets them all; or only its own rows, by one fused kernel (MC2) or not.
GATHER, MC2, ALL_TO_ALL = range(3)
_MC2_TOKENS = 512  # Its capacity where no graph sizes are known.
_A2_LEAST_EP, _A2_MOST_EXPERTS = 16, 24
# The least that a profile of GLM-5 on 32 A3 dies shows. The experts are two products and two vector kernels.
_DISPATCH_US, _COMBINE_US, _EXPERTS_US = 47.0, 29.0, 2 * 10.2 + 2 * 3.9
_SECOND_STREAM_TOKENS = (
    256  # Up to this, vLLM on a GPU runs a shared expert beside the routed ones.
)
_BUSIEST_RANK = 1.5  # In standard deviations: the greatest of about ten draws.


def mlp_operators(make: Maker, mlp: Mlp) -> Iterator[Operator]:
    if isinstance(mlp, Experts):
        yield from _experts(make, mlp)
    else:
        yield from _dense(make, "mlp", mlp, UP, DOWN)
        yield make.collective("all-reduce", "all_reduce", make.on.model.hidden, make.on.tp)


def method(on: Deployment, experts: Experts, load: Load) -> np.ndarray:
    """On Ascend, vLLM-Ascend's choice by chip and token count."""
    if on.ep < max(on.tp, 2) or not on.on_ascend:
        return np.full(len(load.requests), ALL_TO_ALL if on.replicas > 1 else GATHER)
    fits = load.tokens <= max(on.engine.capture_sizes, default=_MC2_TOKENS)
    if on.hardware.generation in ("A3", "950"):
        return np.where(fits, MC2, ALL_TO_ALL)
    return np.where(
        fits & (on.ep >= _A2_LEAST_EP and experts.count <= _A2_MOST_EXPERTS * on.ep), MC2, GATHER
    )


def _dense(make: Maker, name: str, mlp: DenseMlp, up: str, down: str) -> Iterator[Operator]:
    width, hidden = make.on.share(mlp.intermediate), make.on.model.hidden
    yield from make.linear(f"{name} gate and up", up, 2 * width, hidden, bias=mlp.bias)
    yield make.vector(f"{name} swiglu", "swiglu", width)
    yield from make.linear(f"{name} down", down, hidden, width, after_norm=False, bias=mlp.bias)


def _experts(make: Maker, experts: Experts) -> Iterator[Operator]:
    on, hidden, on_gpu = make.on, make.on.model.hidden, make.on.hardware.vendor in ("nvidia", "amd")

    def under(operator: Operator, *methods: int) -> Operator:
        return operator.where(lambda load: np.isin(method(on, experts, load), methods))

    yield make.product("router", experts.count, hidden)
    gating = make.vector("gating", "rms_norm", experts.count)  # Short rows, each read twice.
    yield make.kernel(gating, "gating", experts.count)
    for dtype, layers in make.precision.split(EXPERTS, make.layers):
        own, dtype = replace(make, layers=layers), dtype.replace(STATIC, "w8a8")
        bits = DTYPES[dtype].activation_bits  # Tokens are quantised before they are sent.
        spread = {"spanning": on.ep}
        gathered, sent = hidden * on.replicas, hidden * experts.topk / on.tp
        yield under(
            own.collective(
                "token all-gather", "all_gather", gathered, on.replicas, bits=bits, **spread
            ),
            GATHER,
        )
        local_rows = experts.topk * on.replicas / on.ep
        routing = own.kernel(own.copy("routing", hidden, local_rows), "routing", hidden, local_rows)
        # A GPU kernel gathers its own rows.
        yield under(routing, ALL_TO_ALL) if on_gpu else under(routing, GATHER, ALL_TO_ALL)
        yield under(own.collective("dispatch", "all_to_all", sent, on.ep, bits=bits), ALL_TO_ALL)
        yield from (under(each, MC2) for each in _mc2(own, sent, bits))
        yield _routed(own, experts, dtype)
        if on.replicas > 1 and not DTYPES[dtype].quantised:
            others_rows = experts.topk * on.replicas * (1 - 1 / on.ep)
            yield under(
                own.vector("swiglu of others' rows", "swiglu", experts.intermediate, others_rows),
                GATHER,
            )
        yield under(own.collective("combine", "all_to_all", sent, on.ep), ALL_TO_ALL)
        yield under(
            own.collective(
                "token reduce-scatter", "reduce_scatter", gathered, on.replicas, **spread
            ),
            GATHER,
        )
    # Each TP rank sent only its share of the tokens.
    yield under(make.collective("output all-gather", "all_gather", hidden, on.tp), MC2, ALL_TO_ALL)
    reduction = make.collective("output all-reduce", "all_reduce", hidden, on.tp)
    if not experts.shared_intermediate:
        yield under(reduction, GATHER)
        return
    for each in _dense(
        make, "shared expert", DenseMlp(experts.shared_intermediate), SHARED_UP, SHARED_DOWN
    ):
        yield each.where(lambda load: load.tokens > _SECOND_STREAM_TOKENS) if on_gpu else each
    if experts.shared_gate:
        yield make.product("shared expert gate", 1, hidden)
        yield make.vector("shared expert scaling", "mul", hidden)
    yield make.vector("shared expert sum", "add", hidden)
    yield reduction


def _mc2(make: Maker, sent: float, bits: int) -> Iterator[Operator]:
    """The two kernels share their state, so they can be timed only together."""
    ranks, kind = make.on.ep, "mc2" if bits >= 16 else "mc2_quant"
    if kind in make.on.kernels:
        yield make.collective("MC2 dispatch and combine", kind, sent, ranks)
    else:
        yield replace(
            make.collective("MC2 dispatch", "all_to_all", sent, ranks, bits=bits),
            fixed_us=_DISPATCH_US,
        )
        yield replace(
            make.collective("MC2 combine", "all_to_all", sent, ranks), fixed_us=_COMBINE_US
        )


def _routed(make: Maker, experts: Experts, dtype: str) -> Operator:
    on, local = make.on, -(-experts.count // make.on.ep)
    # The H100 table's per-tensor fp8 experts reach a sixth of its bandwidth. Published checkpoints scale by blocks.
    shape = {
        "tokens": 1,
        "hidden": on.model.hidden,
        "dtype": "fp8_block" if dtype == "fp8" else dtype,
    }
    shape["intermediate"] = -(-experts.intermediate // max(on.tp // on.ep, 1))
    fixed_us = _EXPERTS_US if on.on_ascend else 0.0

    def rows(load: Load) -> np.ndarray:
        """All ranks wait for the one that routing gives the most. GPU tables time that rank already."""
        mean = load.tokens * experts.topk * on.replicas / on.ep
        return mean + _BUSIEST_RANK * np.sqrt(mean) if on.on_ascend and on.ep > 1 else mean

    def all_tokens(load: Load) -> dict[str, np.ndarray]:
        return {"tokens": np.rint(rows(load) * on.ep / experts.topk)}

    def own_layer(count: int) -> Operator:
        """The device's rows on `count` experts of its own, so that it pays for no other device's rows."""

        def own_rows(load: Load) -> dict[str, np.ndarray]:
            topk = np.ceil(rows(load)).clip(1, min(experts.topk, count))
            return {"tokens": np.rint(rows(load) / topk), "topk": topk}

        made = make.operator("experts", "moe", own_rows, **shape, experts=count, topk=1)
        return replace(made, driver=MEAN_TOKENS, fixed_us=fixed_us)

    if on.replicas == 1 and method(on, experts, Load.counted(1))[0] == GATHER:
        made = make.operator(
            "experts",
            "moe",
            all_tokens,
            **shape,
            experts=experts.count,
            topk=experts.topk,
            ep=on.ep,
        )
        return replace(made, fixed_us=fixed_us)
    # Nobody measures layers of one or two experts, and the same rows on more experts can only take longer.
    larger = (own_layer(local << doublings) for doublings in range(1, on.ep.bit_length()))
    return replace(own_layer(local), no_slower_than=tuple(larger))
