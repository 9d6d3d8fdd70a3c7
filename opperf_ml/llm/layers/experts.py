"""A mixture of experts: a router sends each token to a few of many MLPs, on whichever device."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from opperf_ml.core.constants import assumed, documented
from opperf_ml.core.dtypes import DTYPES
from opperf_ml.core.errors import UsageError
from opperf_ml.core.fields import Shape
from opperf_ml.core.rounding import ceil_div, next_multiple
from opperf_ml.llm.backends import Dispatch, DispatchRule, ExpertSplit
from opperf_ml.llm.builder import OperatorBuilder
from opperf_ml.llm.drivers import MEAN_TOKENS
from opperf_ml.llm.layers.base import COLUMNS, ROWS, Mlp, SplitWidth
from opperf_ml.llm.layers.dense_mlp import DenseMlp
from opperf_ml.llm.operator import Load, Operator
from opperf_ml.llm.quantization import EXPERTS, SHARED_DOWN, SHARED_UP, STATIC_W8A8
from opperf_ml.llm.quantization.storage import MXFP4_WEIGHTS, Storage
from opperf_ml.llm.setup import Setup

_MC2_DISPATCH_US = assumed(
    47.0,
    "The least time in one profile of GLM-5 on 32 A3 dies. It is taken to hold for any model.",
)
_MC2_COMBINE_US = assumed(
    29.0,
    "The least time in one profile of GLM-5 on 32 A3 dies. It is taken to hold for any model.",
)
_MXFP4_WIDTH_MULTIPLE = documented(128, "vLLM's Marlin kernel pads an MXFP4 expert's width to it.")
_MXFP4_HIDDEN_MULTIPLE = documented(256, "vLLM's Marlin kernel pads an MXFP4 expert's input to it.")
_KERNEL_DTYPES = {
    STATIC_W8A8: "w8a8",  # Experts always scale their inputs as they go.
    # The H100 table's per-tensor fp8 experts reach a sixth of its bandwidth. Published checkpoints
    # scale by blocks.
    "fp8": "fp8_block",
}


@dataclass(frozen=True)
class Experts(Mlp):
    count: int
    topk: int
    intermediate: int
    shared_intermediate: int = 0  # The width of an expert that every token goes through.
    shared_gate: bool = False

    def operators(self, build: OperatorBuilder) -> Iterator[Operator]:
        rule = self._dispatch_rule(build)
        yield build.product("router", self.count, build.hidden)
        two_passes = build.vector("gating", "rms_norm", self.count)  # It reads each row twice.
        yield build.own_kernel("gating", self.count, like=two_passes)
        yield from self._routed(build, rule)
        # Under these two, each tensor-parallel rank sent only its share of the tokens.
        gather = build.collective("output all-gather", "all_gather", build.hidden, build.setup.tp)
        yield _under(gather, rule, Dispatch.MC2, Dispatch.ALL_TO_ALL)
        reduction = build.all_reduce("output all-reduce")
        if self.shared_intermediate:
            yield from self._shared_expert(build)
            yield reduction
        else:
            yield _under(reduction, rule, Dispatch.GATHER)

    def check_split(self, tp: int, ep: int) -> None:
        if ep > self.count:
            raise UsageError(f"ep is {ep}; it must be at most the model's {self.count} experts")

    def split_widths(self, setup: Setup) -> Iterator[SplitWidth]:
        local = self.local_width(setup.expert_devices, setup.ep)
        yield SplitWidth("an expert", EXPERTS, ROWS, self.intermediate, local)
        yield SplitWidth("an expert", EXPERTS, COLUMNS, self.intermediate, local)
        shared = self.shared_intermediate
        yield SplitWidth("the shared expert", SHARED_UP, ROWS, shared, setup.share(shared))
        yield SplitWidth("the shared expert", SHARED_DOWN, COLUMNS, shared, setup.share(shared))

    def describe(self) -> str:
        return f"{self.topk} of {self.count} SwiGLU experts of width {self.intermediate}"

    def local_width(self, devices: int, ep: int) -> int:
        """The devices that are left, once ep has shared out the experts, split each one's width."""
        return ceil_div(self.intermediate, max(devices // ep, 1))

    def _dispatch_rule(self, build: OperatorBuilder) -> DispatchRule:
        setup = build.setup
        split = ExpertSplit(setup.hardware, self.count, setup.tp, setup.ep, setup.most_captured)
        return build.kernels.dispatch_rule(split)

    def _routed(self, build: OperatorBuilder, rule: DispatchRule) -> Iterator[Operator]:
        storage = build.storage(EXPERTS)
        dtype = _KERNEL_DTYPES.get(storage.dtype, storage.dtype)
        exchanges = {method: _EXCHANGES[method](build, self, dtype) for method in rule.methods}
        for method, exchange in exchanges.items():
            yield from (_under(operator, rule, method) for operator in exchange.before_experts)
        if build.setup.token_groups == 1 and rule.within_capacity is Dispatch.GATHER:
            products = self._products_on_all_tokens(build, dtype)
        else:
            products = self._products_on_received_rows(build, dtype)
        yield replace(products, overhead_bits=self._overhead_bits(build, storage))
        for method, exchange in exchanges.items():
            yield from (_under(operator, rule, method) for operator in exchange.after_experts)

    def _overhead_bits(self, build: OperatorBuilder, storage: Storage) -> float:
        """The time needs no such term, since a measured kernel has done its own padding."""
        if storage != MXFP4_WEIGHTS:
            return storage.scale_bits
        width = self.local_width(build.setup.expert_devices, build.setup.ep)
        padded_width = next_multiple(width, _MXFP4_WIDTH_MULTIPLE)
        padded_hidden = next_multiple(build.hidden, _MXFP4_HIDDEN_MULTIPLE)
        growth = padded_width * padded_hidden / (width * build.hidden)
        weight_bits = DTYPES[storage.dtype].weight_bits
        return growth * (weight_bits + storage.scale_bits) - weight_bits

    def _products_on_all_tokens(self, build: OperatorBuilder, dtype: str) -> Operator:
        """Every device has every token, as when the `moe` op is measured."""
        ep = build.setup.ep

        def sizing(load: Load) -> dict[str, np.ndarray]:
            return {"tokens": np.rint(self._busiest_rows(build, load) * ep / self.topk)}

        shape = self._moe_shape(build, dtype) | {"experts": self.count, "topk": self.topk, "ep": ep}
        products = build.operator("experts", "moe", shape, sizing)
        return replace(products, fixed_us=build.kernels.experts_fixed_us)

    def _products_on_received_rows(self, build: OperatorBuilder, dtype: str) -> Operator:
        """A layer of the device's own experts, so that it pays for no other device's rows."""

        def layer_of(experts: int) -> Operator:
            def sizing(load: Load) -> dict[str, np.ndarray]:
                rows = self._busiest_rows(build, load)
                topk = np.ceil(rows).clip(1, min(self.topk, experts))
                return {"tokens": np.rint(rows / topk), "topk": topk}

            shape = self._moe_shape(build, dtype) | {"experts": experts, "topk": 1}
            products = build.operator("experts", "moe", shape, sizing)
            return replace(products, driver=MEAN_TOKENS, fixed_us=build.kernels.experts_fixed_us)

        ep = build.setup.ep
        local_experts = ceil_div(self.count, ep)
        # Nobody measures layers of one or two experts. The same rows on more can only take longer.
        larger = [layer_of(local_experts * 2**power) for power in range(1, ep.bit_length())]
        return replace(layer_of(local_experts), no_slower_than=tuple(larger))

    def _moe_shape(self, build: OperatorBuilder, dtype: str) -> Shape:
        width = self.local_width(build.setup.expert_devices, build.setup.ep)
        return {"tokens": 1, "hidden": build.hidden, "intermediate": width, "dtype": dtype}

    def _busiest_rows(self, build: OperatorBuilder, load: Load) -> np.ndarray:
        """All ranks wait for the one to which routing gives the most rows."""
        setup = build.setup
        mean = load.tokens * self.topk * setup.token_groups / setup.ep
        if setup.ep == 1:
            return mean
        return mean + build.kernels.busiest_rank_deviations * np.sqrt(mean)

    def _shared_expert(self, build: OperatorBuilder) -> Iterator[Operator]:
        expert = DenseMlp(self.shared_intermediate)
        hidden_up_to = build.kernels.shared_expert_overlap_tokens
        products = expert.gated_products(build, "shared expert", up=SHARED_UP, down=SHARED_DOWN)
        for operator in products:
            yield operator.where(lambda load: load.tokens > hidden_up_to)
        if self.shared_gate:
            yield build.product("shared expert gate", 1, build.hidden)
            yield build.vector("shared expert scaling", "mul", build.hidden)
        yield build.vector("shared expert sum", "add", build.hidden)


class _Exchange(NamedTuple):
    """The operators that take tokens to their experts, and those that bring the results back."""

    before_experts: list[Operator]
    after_experts: list[Operator]


def _gather(build: OperatorBuilder, experts: Experts, dtype: str) -> _Exchange:
    """Every device gets every rank's tokens, and picks out the rows for its own experts."""
    ranks = build.setup.token_groups
    ep = build.setup.ep
    span = build.setup.expert_span
    width = build.hidden * ranks
    bits = DTYPES[dtype].activation_bits  # Tokens are quantised before they are sent.
    before = [
        build.collective("token all-gather", "all_gather", width, ranks, spanning=span, bits=bits)
    ]
    if not build.kernels.experts_gather_their_rows:
        before.append(_routing(build, experts))
    after = []
    if ranks > 1 and ep > 1 and not DTYPES[dtype].quantised:
        rows = experts.topk * ranks * (1 - 1 / ep)
        after.append(build.vector("swiglu of others' rows", "swiglu", experts.intermediate, rows))
    after.append(
        build.collective("token reduce-scatter", "reduce_scatter", width, ranks, spanning=span)
    )
    return _Exchange(before, after)


def _all_to_all(build: OperatorBuilder, experts: Experts, dtype: str) -> _Exchange:
    """Rows are sorted by expert, and each device gets only its own."""
    ep = build.setup.ep
    width = _sent_width(build, experts)
    bits = DTYPES[dtype].activation_bits
    span = build.setup.expert_span
    dispatch = build.collective("dispatch", "all_to_all", width, ep, spanning=span, bits=bits)
    combine = build.collective("combine", "all_to_all", width, ep, spanning=span)
    return _Exchange([_routing(build, experts), dispatch], [combine])


def _mc2(build: OperatorBuilder, experts: Experts, dtype: str) -> _Exchange:
    """One fused kernel sorts and sends the rows, and another brings them back.

    The two share their state, so they are timed together and listed together.
    """
    ep = build.setup.ep
    width = _sent_width(build, experts)
    bits = DTYPES[dtype].activation_bits
    kind = "mc2" if bits >= 16 else "mc2_quant"
    span = build.setup.expert_span
    if kind in build.setup.measured_kernels:
        both = build.collective("MC2 dispatch and combine", kind, width, ep, spanning=span)
        return _Exchange([both], [])
    dispatch = build.collective("MC2 dispatch", "all_to_all", width, ep, spanning=span, bits=bits)
    combine = build.collective("MC2 combine", "all_to_all", width, ep, spanning=span)
    dispatch = replace(dispatch, fixed_us=_MC2_DISPATCH_US)
    combine = replace(combine, fixed_us=_MC2_COMBINE_US)
    return _Exchange([dispatch, combine], [])


_EXCHANGES: dict[Dispatch, Callable[[OperatorBuilder, Experts, str], _Exchange]] = {
    Dispatch.GATHER: _gather,
    Dispatch.ALL_TO_ALL: _all_to_all,
    Dispatch.MC2: _mc2,
}


def _routing(build: OperatorBuilder, experts: Experts) -> Operator:
    """Copying each token to the rows of its experts."""
    rows = experts.topk * build.setup.token_groups / build.setup.ep
    copy = build.copy("routing", build.hidden, rows)
    return build.own_kernel("routing", build.hidden, rows, like=copy)


def _sent_width(build: OperatorBuilder, experts: Experts) -> float:
    """The elements that one rank sends for each token of its replica."""
    return build.hidden * experts.topk / build.setup.tp


def _under(operator: Operator, rule: DispatchRule, *methods: Dispatch) -> Operator:
    """The operator, run only in steps that dispatch by one of `methods`."""
    return operator.where(lambda load: rule.chooses(methods, load.tokens))
