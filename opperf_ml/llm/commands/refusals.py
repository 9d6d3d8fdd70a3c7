"""Why an engine would refuse to start a deployment that the step model can price."""

from collections.abc import Iterator
from itertools import chain

from opperf_ml.core.constants import documented
from opperf_ml.core.rounding import next_multiple
from opperf_ml.llm.commands.pool import layout_of
from opperf_ml.llm.deployment import Deployment
from opperf_ml.llm.graphs import Replay
from opperf_ml.llm.memory import Memory

_VOCABULARY_MULTIPLE = documented(
    64, "vLLM and SGLang pad a vocabulary to this, and then split it."
)


def refusal_of(deployment: Deployment) -> str | None:
    """Say why the engine would not start a server.

    Args:
        deployment: The server. Whether it fits in memory is `memory_of`'s to say.

    Returns:
        The first reason, or None if there is none, or if no line is written for the engine.
    """
    launcher = deployment.backend.launcher
    if not launcher:
        return None
    return next(chain(_model_refusals(deployment), launcher.refusals(layout_of(deployment))), None)


def handoff_refusal_of(prefill: Deployment, decode: Deployment) -> str | None:
    """Say why caches could not pass between two pools.

    Args:
        prefill: A server of the pool that computes prompts.
        decode: A server of the pool that takes their caches.

    Returns:
        The first reason, or None if there is none.
    """
    if prefill.backend.name != decode.backend.name:
        return f"the pools run {prefill.backend.name} and {decode.backend.name}, not one engine"
    if prefill.precision.cache != decode.precision.cache:
        return f"the pools' caches are in {prefill.precision.cache} and {decode.precision.cache}"
    launcher = decode.backend.launcher
    if not launcher:
        return None
    return next(launcher.handoff_refusals(layout_of(prefill), layout_of(decode)), None)


def memory_refusal_of(deployment: Deployment, memory: Memory) -> str | None:
    """Say why vLLM would not capture the graphs of a hybrid model that fits.

    Args:
        deployment: The server.
        memory: Its memory, at the limit on requests that it will be launched with.

    Returns:
        The reason, or None if there is none.
    """
    has_whole_graphs = deployment.replays.decodes is Replay.WHOLE
    if not (memory.pages and has_whole_graphs and deployment.backend.engine == "vllm"):
        return None
    blocks = max(memory.kv_bytes, 0) // memory.pages.block_bytes
    if (memory.max_requests or 0) <= blocks:
        return None
    return (
        f"a whole graph needs a block of the cache for each of the {memory.max_requests:,} requests"
        f" that may run, and there are about {blocks:,}"
    )


def _model_refusals(deployment: Deployment) -> Iterator[str]:
    """The step model rounds an uneven share up, but engines split only evenly."""
    model = deployment.model
    for layer in model.layer_counts:
        for width in layer.mlp.split_widths(deployment):
            if width.whole and width.whole % width.local:
                yield (
                    f"tp {deployment.tp} and ep {deployment.ep} do not split the {width.whole}"
                    f" columns of {width.what} evenly"
                )
    vocabulary = next_multiple(model.vocabulary, _VOCABULARY_MULTIPLE)
    if vocabulary % deployment.tp:
        yield f"tp is {deployment.tp}; it must divide the padded vocabulary of {vocabulary:,}"
    if deployment.draft == "mtp" and not model.has_mtp:
        yield "the draft is mtp, but the model has no multi-token prediction layer"
