"""vLLM's engine on one CPU core, under a closed loop of requests or timed arrivals.

install_cpu_engine.sh installs it. vLLM is imported late, since it reads the environment then.
"""

import os
import random
import sys
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from scripts.fetch_vllm import OFFLINE

if TYPE_CHECKING:
    from vllm import LLM
    from vllm.v1.core.sched.output import SchedulerOutput

Batch = list[tuple[int, int]]  # Each request's new tokens and cached tokens.

MODEL = Path(sys.prefix, "SmolLM2-135M")
CONCURRENCY = 6
_ORDINARY_TOKENS = range(100, 40_000)
_ENVIRONMENT = OFFLINE | {
    "OMP_NUM_THREADS": "1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_LOGGING_LEVEL": "WARNING",
}


class Request(NamedTuple):
    prompt_tokens: int
    output_tokens: int
    arrival_s: float = 0.0  # From the start of the run. A closed loop takes no notice of it.
    targets: Mapping[str, float] | None = None  # Its own ttft_ms and tpot_ms.


class Step(NamedTuple):
    batch: Batch
    time_s: float
    ttfts_s: list[float]  # Of the requests that got their first token in it.


def start(**options: Any) -> "LLM":
    """Start an engine, and warm it up as a server is by the time that it takes requests."""
    os.environ.update(_ENVIRONMENT)
    from vllm import LLM

    llm = LLM(
        str(MODEL),
        dtype="float32",  # Many CPUs only emulate bf16.
        max_model_len=6144,
        enable_prefix_caching=False,
        enforce_eager=True,
        async_scheduling=False,
        distributed_executor_backend="uni",
        **options,
    )
    list(serve(llm, [Request(prompt_tokens=64, output_tokens=2)]))
    return llm


def serve(llm: "LLM", requests: Sequence[Request]) -> Iterator[Step]:
    """Serve the requests and yield each step, timed from outside, whatever the scheduler is."""
    engine = llm.llm_engine
    latest_output = _record_outputs(engine.engine_core.engine_core.scheduler)
    waiting = deque(enumerate(requests))
    arrived_at = {}  # Of the requests that have no token yet.
    while waiting or engine.has_unfinished_requests():
        while waiting and engine.get_num_unfinished_requests() < CONCURRENCY:
            number, request = waiting.popleft()
            _submit(llm, number, request)
            arrived_at[str(number)] = time.perf_counter()

        began_at = time.perf_counter()
        replies = engine.step()
        ended_at = time.perf_counter()

        ttfts_s = []
        for reply in replies:
            if reply.request_id in arrived_at:
                ttfts_s.append(ended_at - arrived_at.pop(reply.request_id))
        batch = _batch_of(latest_output.pop()) if latest_output else []
        if batch:
            yield Step(batch, ended_at - began_at, ttfts_s)


def serve_arrivals(llm: "LLM", requests: Sequence[Request]) -> list[list[float]]:
    """Serve each request when it arrives, and return its tokens' times from the run's start."""
    engine = llm.llm_engine
    coming = deque(enumerate(requests))
    token_times_s: list[list[float]] = [[] for _ in requests]
    began_at = time.time()
    while coming or engine.has_unfinished_requests():
        if not engine.has_unfinished_requests():
            _, next_request = coming[0]
            time.sleep(max(began_at + next_request.arrival_s - time.time(), 0))
        while coming and began_at + coming[0][1].arrival_s <= time.time():
            number, request = coming.popleft()
            _submit(llm, number, request, arrival_time=began_at + request.arrival_s)
        for reply in engine.step():
            times_s = token_times_s[int(reply.request_id)]
            new_tokens = len(reply.outputs[0].token_ids) - len(times_s)
            times_s += [time.time() - began_at] * new_tokens
    return token_times_s


def _submit(llm: "LLM", number: int, request: Request, arrival_time: float | None = None) -> None:
    from vllm import SamplingParams

    tokens = random.Random(number).choices(_ORDINARY_TOKENS, k=request.prompt_tokens)
    sampling = SamplingParams(
        max_tokens=request.output_tokens,
        ignore_eos=True,
        temperature=0,
        detokenize=False,
        extra_args=request.targets,
    )
    llm.llm_engine.add_request(
        str(number), {"prompt_token_ids": tokens}, sampling, arrival_time=arrival_time
    )


def _record_outputs(scheduler: Any) -> deque["SchedulerOutput"]:
    """Make the scheduler leave its latest output in the queue that is returned."""
    latest_output: deque[SchedulerOutput] = deque(maxlen=1)

    def schedule(*arguments: Any) -> "SchedulerOutput":
        # It calls the class's method, so that serving again does not wrap this wrapper.
        output = type(scheduler).schedule(scheduler, *arguments)
        latest_output.append(output)
        return output

    scheduler.schedule = schedule
    return latest_output


def _batch_of(output: "SchedulerOutput") -> Batch:
    running = output.scheduled_cached_reqs
    cached_tokens = dict(zip(running.req_ids, running.num_computed_tokens, strict=True))
    for request in output.scheduled_new_reqs:
        cached_tokens[request.req_id] = request.num_computed_tokens
    return [(new, cached_tokens[name]) for name, new in output.num_scheduled_tokens.items()]
