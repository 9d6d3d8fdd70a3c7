"""Limits in a launch line that contradict one another, or the model.

They are named and not refused, since the config may only stand in for the line's model.
"""

from collections.abc import Iterator

from opperf_ml.llm.architectures.settings import longest_context
from opperf_ml.llm.config import ModelConfig
from opperf_ml.llm.launch.flags import Flags
from opperf_ml.llm.limits import ServerLimits

_ALLOWS_LONGER = "VLLM_ALLOW_LONG_MAX_MODEL_LEN"


def conflicts(flags: Flags, limits: ServerLimits, config: ModelConfig) -> Iterator[str]:
    """Each reason why vLLM would not start, whatever its memory."""
    model_tokens = longest_context(config)
    request_tokens = limits.max_request_tokens or 0
    if model_tokens and request_tokens > model_tokens and not flags.switch(_ALLOWS_LONGER):
        yield (
            f"--max-model-len is over the model's own {model_tokens:,} tokens, which vLLM refuses"
            f" unless {_ALLOWS_LONGER} is set"
        )
    budget = limits.max_batch_tokens
    if budget is None:
        return
    if budget < (limits.max_requests or 0):
        yield "--max-num-batched-tokens is below --max-num-seqs, which vLLM refuses"
    longest = model_tokens if limits.needs_longest_context else request_tokens
    if limits.chunked_prefill is False and budget < (longest or 0):
        yield (
            "--max-num-batched-tokens is below the longest request, which vLLM refuses without"
            " chunked prefill"
        )
