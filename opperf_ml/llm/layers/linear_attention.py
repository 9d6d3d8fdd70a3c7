"""Linear attention by the gated delta rule, which keeps a state of one size for each request."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from opperf_ml.core.constants import documented
from opperf_ml.core.dtypes import DTYPES
from opperf_ml.llm.builder import OperatorBuilder
from opperf_ml.llm.drivers import EACH_REQUEST
from opperf_ml.llm.layers.base import COLUMNS, ROWS, Cache, Mixer, SplitWidth, check_heads_divide
from opperf_ml.llm.operator import Load, Operator
from opperf_ml.llm.quantization import LINEAR_IN, LINEAR_OUT
from opperf_ml.llm.setup import Setup

_STATE_ELEMENT_BYTES = documented(4, "Qwen3.5's configs set mamba_ssm_dtype to float32.")


@dataclass(frozen=True)
class LinearAttention(Mixer):
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    convolution: int  # Its length in tokens.

    is_recurrent = True

    @property
    def channels(self) -> int:
        """The convolution runs over queries, keys and values."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    def operators(self, build: OperatorBuilder) -> Iterator[Operator]:
        heads = build.share(self.value_heads)
        channels = build.share(self.channels)
        values = heads * self.value_dim
        yield from build.linear("qkvz projection", LINEAR_IN, channels + values, build.hidden)
        yield build.product("decay projection", 2 * heads, build.hidden)
        yield build.vector("convolution", "swiglu", channels)  # It ends in the same activation.
        yield build.vector("decay", "swiglu", heads)
        yield self._delta_rule(build)
        yield build.vector("gated norm", "add_rms_norm", values)
        yield from build.linear(
            "output projection", LINEAR_OUT, build.hidden, values, after_norm=False
        )
        yield build.all_reduce()

    def cache(self, setup: Setup) -> Cache:
        """With draft tokens, one state is kept for each."""
        recurrent = setup.share(self.value_heads) * self.key_dim * self.value_dim
        convolution = setup.share(self.channels) * (self.convolution - 1)
        activation_bytes = DTYPES[setup.precision.activations].weight_bits // 8
        convolution_bytes = convolution * activation_bytes
        state_bytes = recurrent * _STATE_ELEMENT_BYTES + convolution_bytes
        return Cache(
            state_bytes=state_bytes * setup.decode_tokens, convolution_bytes=convolution_bytes
        )

    def check_split(self, tp: int, ep: int) -> None:
        check_heads_divide(tp, self.value_heads)
        check_heads_divide(tp, self.key_heads, "linear attention key heads")

    def split_widths(self, setup: Setup) -> Iterator[SplitWidth]:
        keys = self.key_heads * self.key_dim
        values = self.value_heads * self.value_dim
        yield SplitWidth("the keys", LINEAR_IN, ROWS, keys, setup.share(keys))
        yield SplitWidth("the values", LINEAR_IN, ROWS, values, setup.share(values))
        yield SplitWidth("attention's output", LINEAR_OUT, COLUMNS, values, setup.share(values))

    def check_context_split(self, tp: int, dcp: int) -> None:
        """It has a state and no cache, so there is nothing to share out."""

    def spread_attention(self, setup: Setup) -> None:
        return None

    def describe(self) -> str:
        return f"linear attention with {self.value_heads} heads of {self.value_dim}"

    def _delta_rule(self, build: OperatorBuilder) -> Operator:
        def sizing(load: Load) -> dict[str, np.ndarray]:
            # A decode with draft tokens reads the state once, and saves it after each token.
            is_decode = build.is_decode(load)
            single_decodes = np.where(is_decode, (1 + load.new) / 2, 1)
            return {
                "batch": load.requests * single_decodes,
                "q_len": np.where(is_decode, 1, load.new),
            }

        shape = {
            "batch": 1,
            "q_len": 1,
            "key_heads": build.share(self.key_heads),
            "value_heads": build.share(self.value_heads),
            "key_dim": self.key_dim,
            "value_dim": self.value_dim,
            "dtype": build.precision.activations,
        }
        operator = build.operator("linear attention", "linear_attention", shape, sizing)
        return replace(operator, driver=EACH_REQUEST)
