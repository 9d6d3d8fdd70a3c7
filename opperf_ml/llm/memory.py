"""What a deployment holds in one device's memory."""

from dataclasses import dataclass

from opperf_ml.core.constants import assumed, documented
from opperf_ml.core.dtypes import DTYPES
from opperf_ml.hardware.profile import GIB
from opperf_ml.llm.deployment import Deployment
from opperf_ml.llm.forward import draft_layer, operators
from opperf_ml.llm.layers.base import Cache

MEMORY_SHARE = documented(0.9, "vLLM's long-standing default for gpu_memory_utilization.")
RESERVE_BYTES = assumed(3 * GIB, "Room for activations, graphs and communication buffers.")


@dataclass(frozen=True)
class Memory:
    """One device's weights, and its room for the KV cache.

    Attributes:
        weights_bytes: The model's weights on the device.
        kv_bytes_per_token: What a token takes in all the layers, while no window has passed it.
        kv_capacity_tokens: How many such tokens fit, or 0 if the weights do not.
        kv_bytes: What is left for caches and states. It is negative if the weights do not fit.
        state_bytes_per_request: What linear attention keeps for a request of any length.
        windows: Each sliding window's length, and its layers' part of `kv_bytes_per_token`.
    """

    weights_bytes: int
    kv_bytes_per_token: int
    kv_capacity_tokens: int
    kv_bytes: int
    state_bytes_per_request: int
    windows: tuple[tuple[int, int], ...]

    @property
    def fits(self) -> bool:
        """Whether the weights leave any room for the cache."""
        return self.kv_capacity_tokens > 0

    def request_bytes(self, *lengths: float) -> float:
        """Add up the cache that some requests hold.

        Args:
            *lengths: Each request's tokens.

        Returns:
            Their bytes on the device.
        """
        held: float = len(lengths) * self.state_bytes_per_request
        held += sum(lengths) * self.kv_bytes_per_token
        for window, token_bytes in self.windows:
            passed_tokens = sum([length - window for length in lengths if length > window])
            held -= token_bytes * passed_tokens
        return held


def memory_of(
    deployment: Deployment, memory_share: float = MEMORY_SHARE, reserve_bytes: float = RESERVE_BYTES
) -> Memory:
    weights_bytes = _embedding_bytes(deployment) + _matrix_bytes(deployment)
    usable_bytes = int(deployment.hardware.memory_gib * GIB * memory_share - reserve_bytes)
    kv_bytes = usable_bytes - weights_bytes
    caches = _caches(deployment)
    token_bytes = sum(cache.token_bytes for cache in caches)
    state_bytes = sum(cache.state_bytes for cache in caches)
    return Memory(
        weights_bytes=weights_bytes,
        kv_bytes_per_token=token_bytes,
        kv_capacity_tokens=max(kv_bytes - state_bytes, 0) // max(token_bytes, 1),
        kv_bytes=kv_bytes,
        state_bytes_per_request=state_bytes,
        windows=tuple((cache.window, cache.token_bytes) for cache in caches if cache.window),
    )


def shortfall(memory: Memory, hardware: str) -> str:
    """Why a model does not fit, in words."""
    weights_gib = memory.weights_bytes / GIB
    usable_gib = (memory.weights_bytes + memory.kv_bytes) / GIB
    return (
        f"the model does not fit on {hardware}: each device's weights take {weights_gib:,.1f} GiB,"
        f" of {usable_gib:,.1f} that are usable"
    )


def _embedding_bytes(deployment: Deployment) -> int:
    model = deployment.model
    if model.tied_embeddings:  # They are the LM head's weights.
        return 0
    element_bytes = DTYPES[deployment.precision.activations].weight_bits // 8
    return deployment.share(model.vocabulary) * model.hidden * element_bytes


def _matrix_bytes(deployment: Deployment) -> int:
    return sum(operator.weight_bytes for operator in operators(deployment))


def _caches(deployment: Deployment) -> list[Cache]:
    """One for each distinct layer, with the bytes of all that are like it."""
    layer_counts = list(deployment.model.layer_counts.items())
    if draft := draft_layer(deployment):
        layer_counts.append((draft, 1))
    caches = []
    for layer, count in layer_counts:
        cache = layer.mixer.cache(deployment)
        caches.append(Cache(count * cache.token_bytes, cache.window, count * cache.state_bytes))
    return caches
