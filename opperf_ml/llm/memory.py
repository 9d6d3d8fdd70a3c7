"""What a deployment holds in one device's memory."""

from dataclasses import dataclass

from opperf_ml.core.dtypes import DTYPES
from opperf_ml.hardware.profile import GIB
from opperf_ml.llm.architectures.parts import GroupedAttention, LatentAttention, LinearAttention
from opperf_ml.llm.deployment import Deployment
from opperf_ml.llm.operators import Operator, draft_block, operators
from opperf_ml.llm.operators.mixers import indexer_type

MEMORY_SHARE = 0.9  # As vLLM's `gpu_memory_utilization`.
RESERVE_BYTES = 3 * GIB  # Assumed, for activations, graphs and communication buffers.
_STATE_BYTES = 4


@dataclass(frozen=True)
class Memory:
    """For one device."""

    weights_bytes: int
    kv_bytes_per_token: int  # In every layer, as for a request that is shorter than any window.
    kv_capacity_tokens: int  # 0 if the weights do not fit.
    kv_bytes: int  # What is left for caches and states. Negative if the weights do not fit.
    state_bytes_per_request: int  # Of linear attention.
    windows: tuple[
        tuple[int, int], ...
    ]  # Each window's length, and its layers' part of `kv_bytes_per_token`.

    @property
    def fits(self) -> bool:
        return self.kv_capacity_tokens > 0

    def request_bytes(self, *lengths: float) -> float:
        """What requests of these lengths hold."""
        held = len(lengths) * self.state_bytes_per_request + sum(lengths) * self.kv_bytes_per_token
        for window, token_bytes in self.windows:
            held -= token_bytes * sum([length - window for length in lengths if length > window])
        return held


def memory_of(
    on: Deployment, memory_share: float = MEMORY_SHARE, reserve_bytes: float = RESERVE_BYTES
) -> Memory:
    model, precision = on.model, on.precision
    activation_bytes, cache_bytes = (
        DTYPES[each].weight_bits // 8 for each in (precision.activations, precision.cache)
    )
    embedding = (
        0 if model.tied_embeddings else on.share(model.vocabulary) * model.hidden * activation_bytes
    )
    weights = embedding + sum(
        _weight_bytes(each, precision.scale_bits) for each in operators(on) if each.owns_weights
    )
    per_token, state, windows = 0, 0, []
    for block in filter(None, (*model.blocks, draft_block(on))):
        match mixer := block.mixer:
            case GroupedAttention():
                own = block.count * 2 * on.share(mixer.kv_heads) * mixer.head_dim * cache_bytes
                per_token += own
                windows += [(mixer.window, own)] if mixer.window else []
            case LatentAttention():  # Every TP rank holds all of it.
                per_token += block.count * (mixer.kv_rank + mixer.rope_dim) * cache_bytes
                if mixer.indexer:
                    per_token += (
                        block.count
                        * mixer.indexer.head_dim
                        * DTYPES[indexer_type(on)].weight_bits
                        // 8
                    )
            case LinearAttention():  # With draft tokens, one state is kept for each.
                recurrent = on.share(mixer.heads) * mixer.key_dim * mixer.value_dim * _STATE_BYTES
                convolution = on.share(mixer.channels) * (mixer.convolution - 1) * activation_bytes
                state += block.count * (recurrent + convolution) * on.decode_tokens
    left = int(on.hardware.memory_gib * GIB * memory_share - reserve_bytes) - weights
    return Memory(
        weights, per_token, max(left - state, 0) // max(per_token, 1), left, state, tuple(windows)
    )


def shortfall(memory: Memory, hardware: str) -> str:
    return (
        f"the model does not fit on {hardware}: each device's weights take {memory.weights_bytes / GIB:,.1f} GiB,"
        f" of {(memory.weights_bytes + memory.kv_bytes) / GIB:,.1f} that are usable"
    )


def _weight_bytes(operator: Operator, scale_bits: float) -> int:
    s = operator.shape
    if operator.family.name == "gemm":
        count = s["batch"] * s["n"] * s["k"]
    elif operator.family.name == "moe":
        count = 3 * -(-s["experts"] // s["ep"]) * s["hidden"] * s["intermediate"]
    else:
        return 0
    dtype = DTYPES[s["dtype"]]
    return int(operator.calls * count * (dtype.weight_bits + scale_bits * dtype.quantised) / 8)
