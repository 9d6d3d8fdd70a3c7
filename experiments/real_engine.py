"""vLLM's engine on one CPU core, under a closed loop of long and short prompts. See install_cpu_engine.sh."""

import os
import random
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from scripts.fetch_vllm import OFFLINE

MODEL = Path(__file__).parents[1] / ".cache/SmolLM2-135M"
AT_ONCE = 6
_ENVIRONMENT = {
    **OFFLINE,
    **{
        "VLLM_CPU_KVCACHE_SPACE": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "OMP_NUM_THREADS": "1",
    },
    **{"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_LOGGING_LEVEL": "WARNING"},
}


class Step(NamedTuple):
    batch: list[tuple[int, int]]
    time_s: float
    ttfts_s: list[float]  # Of the requests that got their first token in it.


def start(**options: Any) -> Any:
    """Warmed up, as a server is by the time it takes requests. In fp32, since many CPUs only emulate bf16."""
    os.environ.update(_ENVIRONMENT)
    from vllm import LLM

    fixed = {
        "enforce_eager": True,
        "async_scheduling": False,
        "distributed_executor_backend": "uni",
    }
    engine = LLM(
        str(MODEL),
        dtype="float32",
        max_model_len=6144,
        enable_prefix_caching=False,
        **fixed,
        **options,
    )
    list(serve(engine, [(64, 2)]))
    return engine


def serve(llm: Any, requests: list[tuple[int, int]]) -> Iterator[Step]:
    """`requests` are (prompt tokens, output tokens). Steps are timed from outside, whatever the scheduler."""
    from vllm import SamplingParams

    engine, waiting, arrived_at, outputs = llm.llm_engine, list(enumerate(requests)), {}, []
    scheduler = engine.engine_core.engine_core.scheduler
    scheduler.schedule = lambda *args: _kept(outputs, type(scheduler).schedule(scheduler, *args))
    while waiting or engine.has_unfinished_requests():
        while waiting and engine.get_num_unfinished_requests() < AT_ONCE:
            number, (prompt, output) = waiting.pop(0)
            tokens = random.Random(number).choices(range(100, 40_000), k=prompt)
            wanted = SamplingParams(
                max_tokens=output, ignore_eos=True, temperature=0, detokenize=False
            )
            engine.add_request(str(number), {"prompt_token_ids": tokens}, wanted)
            arrived_at[str(number)] = time.perf_counter()
        began_at = time.perf_counter()
        answered, now = engine.step(), time.perf_counter()
        ttfts_s = [
            now - arrived_at.pop(each.request_id)
            for each in answered
            if each.request_id in arrived_at
        ]
        if outputs and (batch := _batch(outputs.pop())):
            yield Step(batch, now - began_at, ttfts_s)


def _kept(outputs: list[Any], output: Any) -> Any:
    outputs[:] = [output]
    return output


def _batch(output: Any) -> list[tuple[int, int]]:
    known = output.scheduled_cached_reqs
    cached = dict(zip(known.req_ids, known.num_computed_tokens, strict=True))
    cached |= {each.req_id: each.num_computed_tokens for each in output.scheduled_new_reqs}
    return [(new, cached[name]) for name, new in output.num_scheduled_tokens.items()]
