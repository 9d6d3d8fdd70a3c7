"""What requests keep on one device of a pipeline stage, and how a hybrid model pages it."""

from collections import Counter

from opperf_ml.core.constants import documented
from opperf_ml.core.rounding import ceil_div
from opperf_ml.llm.architecture import Layer
from opperf_ml.llm.backends.memory_rules import MemoryRules
from opperf_ml.llm.deployment import Deployment
from opperf_ml.llm.forward import draft_layer
from opperf_ml.llm.layers.base import Cache
from opperf_ml.llm.memory.result import CachePages
from opperf_ml.llm.stages import Stage

_NEARLY_AS_MANY = documented(
    1.5, "Within this ratio, vLLM pads the rarer kind of layer to as many as the commoner."
)


def layers_of(deployment: Deployment, stage: Stage) -> Counter[Layer]:
    """How many the stage has of each distinct layer, the draft's included."""
    layers = stage.layer_counts(deployment.model)
    draft = draft_layer(deployment)
    if draft and stage.is_last:
        layers[draft] += 1
    return layers


def caches_of(deployment: Deployment, stage: Stage) -> list[Cache]:
    """One for each distinct layer, with the bytes of all that are like it."""
    caches = []
    for layer, count in layers_of(deployment, stage).items():
        cache = layer.mixer.cache(deployment)
        caches.append(Cache(count * cache.token_bytes, cache.window, count * cache.state_bytes))
    return caches


def hybrid_pages(deployment: Deployment, stage: Stage, rules: MemoryRules) -> CachePages | None:
    """vLLM serves attention and states from one pool of equal pages. None without both.

    It puts layers of one kind into groups of equal size, and gives a group one page in each of its
    layers at a time. A request has a state for each token of a decode, and one more to resume from
    under prefix caching.
    """
    attending: list[Cache] = []
    recurrent: list[Cache] = []
    for layer in layers_of(deployment, stage).elements():
        caches = recurrent if layer.mixer.is_recurrent else attending
        caches.append(layer.mixer.cache(deployment))
    if not (attending and recurrent):
        return None

    token_bytes = max(cache.token_bytes for cache in attending)
    largest = max(recurrent, key=lambda cache: cache.state_bytes)
    state_bytes = largest.state_bytes // deployment.decode_tokens
    page = rules.hybrid_page(token_bytes, state_bytes, largest.convolution_bytes)
    block_tokens = max(page.tokens, deployment.limits.block_tokens or 0)

    group_layers = _group_layers(len(attending), len(recurrent))
    group_bytes = group_layers * (block_tokens * token_bytes + page.extra_bytes)
    states = deployment.decode_tokens + (1 if deployment.limits.prefix_caching else 0)
    return CachePages(
        block_tokens=block_tokens,
        block_bytes=ceil_div(len(attending), group_layers) * group_bytes,
        state_bytes=ceil_div(len(recurrent), group_layers) * group_bytes * states,
    )


def _group_layers(attending: int, recurrent: int) -> int:
    fewer, more = sorted((attending, recurrent))
    return more if more < _NEARLY_AS_MANY * fewer else fewer
