"""The options that follow from a server's limits and its chip, which the user need not choose."""

from collections.abc import Iterable
from typing import Any

from opperf_ml.core.rounding import next_multiple
from opperf_ml.hardware import Hardware
from opperf_ml.llm.architectures import read_architecture
from opperf_ml.llm.backends import Backend, ExpertSplit, find_backend
from opperf_ml.llm.backends.launcher import Role
from opperf_ml.llm.commands.checkpoint import is_plain
from opperf_ml.llm.config import ModelConfig
from opperf_ml.llm.options import MOST_CAPTURED_TOKENS, DeploymentOptions

_GRAPH_MODES_OF_ROLES = {"prefill": "none", "decode": "full_decode_only"}
# vLLM's own sizes up to 512. Each graph takes memory, so beyond it there are 8 to a doubling.
_USUAL_SIZES = (
    *(1, 2, 4),
    *range(8, 256, 8),
    *range(256, 512, 16),
    *range(512, 1024, 64),
    *range(1024, 2048, 128),
    *range(2048, MOST_CAPTURED_TOKENS, 256),
)


def launch_options(
    config: ModelConfig,
    hardware: Hardware,
    options: DeploymentOptions,
    max_requests: int,
    role: Role = "whole",
) -> dict[str, Any]:
    """The keywords of `StepModel` that a launch line will carry, beyond `options`.

    Where spare graphs cost nothing, the capture sizes are the engine's defaults and the full
    batch, so that many limits on requests share one step model.

    Args:
        config: The model's config, as `read_config` gives it.
        hardware: The chip.
        options: The split, and what the user chose. A graph mode, a type or sizes are kept.
        max_requests: The most requests that one replica runs at once.
        role: Which part of a request the server computes.

    Returns:
        Any of `graph_mode`, `capture_sizes` and `dtype`, to replace those of `options`.
    """
    backend = find_backend(options.engine, hardware)
    keywords: dict[str, Any] = {}
    only_dtype = backend.launcher and backend.launcher.only_dtype(hardware)
    if only_dtype and options.dtype in (None, "auto") and is_plain(config):
        keywords["dtype"] = only_dtype
    if not backend.has_graphs or options.capture_sizes == ():
        return keywords
    graph_mode = options.graph_mode or _GRAPH_MODES_OF_ROLES.get(role)
    if graph_mode:
        keywords["graph_mode"] = graph_mode
    if graph_mode != "none":
        decode_tokens = 1 + options.speculative_tokens
        chosen: Iterable[int] = options.capture_sizes or ()
        if not (chosen or _graphs_size_a_buffer(config, hardware, options, backend)):
            chosen = backend.capture_sizes(decode_tokens)
        keywords["capture_sizes"] = covering_sizes(chosen, max_requests, decode_tokens)
    return keywords


def covering_sizes(chosen: Iterable[int], max_requests: int, decode_tokens: int) -> tuple[int, ...]:
    """The chosen sizes in whole decodes, and the usual ones from there up to a full batch.

    The full batch is itself among them, since vLLM captures no larger graph of decodes.
    """
    most_tokens = MOST_CAPTURED_TOKENS // decode_tokens * decode_tokens
    full_batch = min(max_requests * decode_tokens, most_tokens)
    sizes = {min(next_multiple(size, decode_tokens), most_tokens) for size in chosen}
    largest = max(sizes, default=0)
    usual = (next_multiple(size, decode_tokens) for size in _USUAL_SIZES)
    sizes |= {size for size in usual if largest < size < full_batch}
    return tuple(sorted({*sizes, full_batch}))


def _graphs_size_a_buffer(
    config: ModelConfig, hardware: Hardware, options: DeploymentOptions, backend: Backend
) -> bool:
    """Whether the buffer for sending tokens to experts grows with the largest graph."""
    experts = options.ep > 1 and read_architecture(config, options.approximate).experts
    if not experts:
        return False
    split = ExpertSplit(hardware, experts.count, options.tp, options.ep, most_captured=0)
    return bool(backend.kernels.dispatch_rule(split).capacity_tokens)
