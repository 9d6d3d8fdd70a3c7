"""Reading the state of vLLM's scheduler. Nothing here changes it."""

from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request

_SIDE_QUEUES = ("kv_holding_waiting", "skipped_waiting", "async_kv_waiting")  # Releases differ.


def side_queues(scheduler: Scheduler) -> list[Any]:
    """Return the queues of requests that wait for more than their turn, such as for their KV."""
    return [getattr(scheduler, name, ()) for name in _SIDE_QUEUES]


def waiting_queues(scheduler: Scheduler) -> list[Any]:
    """Return all the queues, in the order in which vLLM serves them."""
    return [*side_queues(scheduler), scheduler.waiting]


def free_seats(scheduler: Scheduler) -> int:
    """Return how many more requests may run."""
    seats = getattr(scheduler, "max_num_active_reqs", 0) or scheduler.max_num_running_reqs
    return max(seats - len(scheduler.running), 0)


def has_room_for_lora(scheduler: Scheduler, request: Request) -> bool:
    """Whether a request may start without taking the running requests past `max_loras`.

    vLLM 0.23 counts only those in the step. It would then fail once a paused prompt went on.
    """
    if not (scheduler.lora_config and request.lora_request):
        return True
    requests = [*scheduler.running, request]
    loras = {each.lora_request.lora_int_id for each in requests if each.lora_request}
    return len(loras) <= scheduler.lora_config.max_loras


def running_work(scheduler: Scheduler) -> list[tuple[int, int]]:
    """Return the tokens to go and the cached tokens of each running request, in order.

    A decode whose last token is still in a pipeline has none to go.
    """
    work = [
        (
            request.num_tokens_with_spec
            + request.num_output_placeholders
            - request.num_computed_tokens,
            request.num_computed_tokens,
        )
        for request in scheduler.running
    ]
    if scheduler.use_pp:
        for place, request in enumerate(scheduler.running):
            if is_in_pipeline(scheduler, request):
                work[place] = (0, request.num_computed_tokens)
    return work


def is_in_pipeline(scheduler: Scheduler, request: Request) -> bool:
    """Whether a request must sit the next step out, until its last token leaves the pipeline."""
    if request.next_decode_eligible_step > scheduler.current_step + 1:
        return True
    return request.num_computed_tokens >= request.num_tokens + request.num_output_placeholders


def prompt_work(scheduler: Scheduler, request: Request) -> tuple[int, int]:
    """Return a prompt's tokens to go and its cached tokens, allowing for a prefix-cache hit."""
    cached = request.num_computed_tokens or _prefix_hit_tokens(scheduler, request)
    return max(request.num_tokens - cached, 1), cached


def chunk_alignment(scheduler: Scheduler) -> int:
    """A hybrid model with prefix caching ends its chunks where its large blocks end."""
    return scheduler.cache_config.block_size if scheduler.need_mamba_block_aligned_split else 1


def whole_chunk(scheduler: Scheduler, request: Request, start: int, tokens: int) -> int:
    """Lengthen a chunk that would end within an image which the model must see whole."""
    if request.has_encoder_inputs and scheduler.scheduler_config.disable_chunked_mm_input:
        for feature in request.mm_features:
            image = feature.mm_position
            if tokens and image.offset <= start + tokens < image.offset + image.length:
                tokens = image.offset + image.length - start
    return tokens


def batch_of(output: SchedulerOutput) -> list[tuple[int, int]]:
    """Return the new and the cached tokens of each request in a step."""
    new_tokens = output.num_scheduled_tokens
    continuing = output.scheduled_cached_reqs
    batch = [
        (new_tokens[request_id], cached)
        for request_id, cached in zip(
            continuing.req_ids, continuing.num_computed_tokens, strict=True
        )
    ]
    for request in output.scheduled_new_reqs:
        batch.append((new_tokens[request.req_id], request.num_computed_tokens))
    return batch


def _prefix_hit_tokens(scheduler: Scheduler, request: Request) -> int:
    """Ask the prefix cache directly, so that vLLM's hit rate counts each request once."""
    cache = scheduler.kv_cache_manager
    if hasattr(cache, "get_num_cached_tokens"):  # The newer releases.
        return cache.get_num_cached_tokens(request)
    if not cache.enable_caching or getattr(request, "skip_reading_prefix_cache", False):
        return 0
    _blocks, hit_tokens, *_ = cache.coordinator.find_longest_cache_hit(
        request.block_hashes, request.num_tokens - 1
    )
    return hit_tokens
