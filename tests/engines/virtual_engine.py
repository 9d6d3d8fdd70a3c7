"""vLLM's real scheduler on a virtual clock. It runs under the Python of .cache/vllm/env."""

import json
import tempfile
import time
from collections import deque
from dataclasses import dataclass, field, fields
from inspect import signature
from pathlib import Path

import torch
import vllm.platforms
from vllm.platforms import CpuArchEnum
from vllm.platforms.cpu import CpuPlatform

CpuPlatform.get_cpu_architecture = classmethod(
    lambda _: CpuArchEnum.OTHER
)  # x86 would need Triton, for kernels.
vllm.platforms.current_platform = CpuPlatform()  # This wheel is built for GPUs, and finds none.

from vllm import ModelRegistry, SamplingParams  # noqa: E402
from vllm import config as configs  # noqa: E402
from vllm.utils.hashing import sha256  # noqa: E402
from vllm.v1 import kv_cache_interface as caches  # noqa: E402
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash  # noqa: E402
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager  # noqa: E402
from vllm.v1.outputs import ModelRunnerOutput  # noqa: E402
from vllm.v1.request import Request  # noqa: E402
from vllm.v1.structured_output import StructuredOutputManager  # noqa: E402

BLOCK = 16
ADAPTER = "opperf_ml.engines.vllm.Scheduler"


class Unbuilt(torch.nn.Module):
    """Looks enough like a generative model to spare vLLM from inspecting the real one."""

    supports_pp = True

    def __init__(self, vllm_config, prefix=""): ...
    def embed_input_ids(self, input_ids): ...
    def forward(self, input_ids, positions, intermediate_tensors=None): ...
    def compute_logits(self, hidden_states): ...
    def make_empty_intermediate_tensors(self, batch_size, dtype, device): ...


@dataclass
class Served:
    arrival_us: float
    prompt: list
    output_tokens: int
    token_times_us: list = field(default_factory=list)


def full_attention_group():
    sizes = {"block_size": BLOCK, "num_kv_heads": 1, "head_size": 1, "dtype": torch.bfloat16}
    if hasattr(caches, "FullAttentionSpec"):  # The older releases.
        return caches.KVCacheGroupSpec(["layer"], caches.FullAttentionSpec(**sizes))
    return caches.KVCacheGroup(
        {"layer": caches.AttentionSpec(**sizes)}, FullAttentionManager.config(), BLOCK
    )


def make_scheduler(
    model, settings=None, *, is_async=False, kv_tokens=2**20, parallel=None, more=None, **limits
):
    """The stock one, unless there are `settings`."""
    folder = Path(tempfile.mkdtemp())
    (folder / "config.json").write_text(json.dumps({**model, "max_position_embeddings": 65_536}))
    for name, contents in (more or {}).items():
        (folder / name).write_text(json.dumps(contents))
    ModelRegistry.register_model(model["architectures"][0], Unbuilt)
    limits = {
        "max_num_batched_tokens": 8192,
        "max_num_seqs": 256,
        "enable_chunked_prefill": True,
        **limits,
    }
    config = configs.VllmConfig(
        model_config=configs.ModelConfig(
            str(folder), skip_tokenizer_init=True, dtype="bfloat16", enforce_eager=True
        ),
        cache_config=configs.CacheConfig(block_size=BLOCK, enable_prefix_caching=True),
        scheduler_config=configs.SchedulerConfig(
            max_model_len=65_536, is_encoder_decoder=False, **limits
        ),
        parallel_config=configs.ParallelConfig(
            distributed_executor_backend="mp", **(parallel or {})
        ),
        device_config=configs.DeviceConfig("cpu"),
        additional_config={} if settings is None else {"opperf_ml": settings},
    )
    config.scheduler_config.async_scheduling = is_async  # The CPU platform would turn it off.
    config.scheduler_config.scheduler_cls = None if settings is None else ADAPTER
    config.cache_config.num_gpu_blocks = blocks = kv_tokens // BLOCK + 1
    cache = caches.KVCacheConfig(blocks, [], [full_attention_group()])
    init_none_hash(sha256)
    return config.scheduler_config.get_scheduler_cls()(
        vllm_config=config,
        kv_cache_config=cache,
        structured_output_manager=StructuredOutputManager(config),
        block_size=BLOCK,
    )


def add(scheduler, name, prompt, output_tokens):
    sampling = SamplingParams(max_tokens=output_tokens, ignore_eos=True)
    older = {"eos_token_id": None} if "eos_token_id" in signature(Request).parameters else {}
    scheduler.add_request(
        Request(
            name,
            prompt,
            sampling,
            None,
            block_hasher=get_request_block_hasher(BLOCK, sha256),
            **older,
        )
    )


def batch_of(output):
    known = output.scheduled_cached_reqs
    cached = dict(zip(known.req_ids, known.num_computed_tokens, strict=True))
    cached |= {each.req_id: each.num_computed_tokens for each in output.scheduled_new_reqs}
    return {name: (new, cached[name]) for name, new in output.num_scheduled_tokens.items()}


def sampled(scheduler, batch):
    """One token for each request whose prompt is done."""
    tokens = [
        [7] if sum(batch[name]) >= scheduler.requests[name].num_tokens else [] for name in batch
    ]
    given = {
        "req_ids": list(batch),
        "req_id_to_index": {name: place for place, name in enumerate(batch)},
    }
    given |= {
        "sampled_token_ids": tokens,
        "logprobs": None,
        "prompt_logprobs_dict": {},
        "pooler_output": None,
    }
    return ModelRunnerOutput(
        **{each.name: given[each.name] for each in fields(ModelRunnerOutput) if each.name in given}
    )


def serve(scheduler, requests, step_us, concurrency=None):
    """Every step as (batch, microseconds). With `concurrency`, a request arrives when another ends."""
    real_clock, now_us, device_free_us = time.perf_counter, 0.0, 0.0
    time.perf_counter = lambda: now_us / 1e6
    coming, in_flight, steps = deque(enumerate(requests)), deque(), []
    depth = 2 if scheduler.scheduler_config.async_scheduling else 1
    try:
        while coming or in_flight or scheduler.has_unfinished_requests():
            if not (concurrency or in_flight or scheduler.has_unfinished_requests()):
                now_us = max(now_us, coming[0][1].arrival_us)
            while coming and (
                scheduler.get_num_unfinished_requests() < concurrency
                if concurrency
                else coming[0][1].arrival_us <= now_us
            ):
                number, request = coming.popleft()
                request.arrival_us = now_us if concurrency else request.arrival_us
                add(scheduler, str(number), request.prompt, request.output_tokens)
            output = scheduler.schedule()
            if batch := batch_of(output):
                steps.append((list(batch.values()), step_us(list(batch.values()))))
                device_free_us = max(device_free_us, now_us) + steps[-1][1]
            in_flight.append((output, sampled(scheduler, batch), device_free_us))
            assert len(steps) < 100_000, "stalled"
            while len(in_flight) >= (depth if batch else 1):
                output, result, done_us = in_flight.popleft()
                now_us = max(now_us, done_us)
                for outputs in scheduler.update_from_output(output, result).values():
                    for each in outputs.outputs:
                        requests[int(each.request_id)].token_times_us += [now_us] * len(
                            each.new_token_ids
                        )
        scheduler.shutdown()
    finally:
        time.perf_counter = real_clock
    return steps
