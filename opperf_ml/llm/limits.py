"""The limits that a server was launched with."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class ServerLimits:
    """What a launch line says of a server's limits. Whatever it does not say is None.

    Attributes:
        memory_share: The share of a device's memory that the engine takes.
        max_batch_tokens: The token budget of one step.
        max_requests: The most requests that one data-parallel rank runs at once.
        max_request_tokens: The longest request, with its output.
        block_tokens: The tokens in one block of the KV cache.
        prefix_caching: Whether requests share the cache of a common prefix.
        chunked_prefill: Whether a prompt may be cut over several steps.
        async_scheduling: Whether the next step is scheduled while this one runs.
        kv_bytes: The KV cache's size on a device, which then does not follow from the share.
        has_line: Whether there was a launch line. If so, the engine's defaults fill its gaps.
        needs_longest_context: Whether the line sets no longest request, so that vLLM insists on
            room for one of the model's own longest context.
    """

    memory_share: float | None = None
    max_batch_tokens: int | None = None
    max_requests: int | None = None
    max_request_tokens: int | None = None
    block_tokens: int | None = None
    prefix_caching: bool | None = None
    chunked_prefill: bool | None = None
    async_scheduling: bool | None = None
    kv_bytes: int | None = None
    has_line: bool = field(default=True, compare=False, repr=False)
    needs_longest_context: bool = False


NO_LIMITS = ServerLimits(has_line=False)
