"""Sizing a step's prefill to a latency target. The vLLM adapter and `simulate` share this."""

from collections.abc import Iterable

from opperf_ml.step.step_model import StepModel

DEFAULT_QUANTILE = 0.95
# Below this, a prompt would hardly move while every step still paid to read the weights.
LEAST_CHUNK = 16


def prompt_budget(
    step: StepModel,
    target_us: float,
    quantile: float | None,
    running: list[tuple[int, int]],
    prompts: Iterable[tuple[int, int]],
    most_tokens: int,
    align: int = 1,
) -> int | None:
    """How many prompt tokens fit beside `running`, or None if too few do to be of use.

    `prompts` are (tokens to go, cached tokens), in the order in which the scheduler serves them.
    They are read only as far as needed.
    """
    batch = list(running)
    budget = 0
    for remaining, cached in prompts:
        limit = min(remaining, most_tokens - budget)
        chunk = step.max_tokens_within(
            target_us, batch, limit=limit, cached=cached, align=align, quantile=quantile
        )
        if not budget and chunk < min(limit, LEAST_CHUNK):
            return None
        budget += chunk
        if chunk < remaining or budget == most_tokens:
            break
        batch.append((chunk, cached))
    return budget
