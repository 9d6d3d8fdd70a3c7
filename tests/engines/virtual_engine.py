"""vLLM's real scheduler on a virtual clock. It runs under the Python of .cache/vllm/env."""

import json
import tempfile
import time
from collections import deque
from dataclasses import dataclass, field, fields
from inspect import signature
from pathlib import Path
from unittest import mock

import torch
import vllm.platforms
from vllm.platforms import CpuArchEnum
from vllm.platforms.cpu import CpuPlatform

# x86 would need Triton, for kernels.
CpuPlatform.get_cpu_architecture = classmethod(lambda _: CpuArchEnum.OTHER)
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

    @property
    def is_complete(self):
        return len(self.token_times_us) == self.output_tokens


def full_attention_group():
    sizes = {"block_size": BLOCK, "num_kv_heads": 1, "head_size": 1, "dtype": torch.bfloat16}
    if hasattr(caches, "FullAttentionSpec"):  # The older releases.
        return caches.KVCacheGroupSpec(["layer"], caches.FullAttentionSpec(**sizes))
    return caches.KVCacheGroup(
        {"layer": caches.AttentionSpec(**sizes)}, FullAttentionManager.config(), BLOCK
    )


def make_scheduler(
    model, settings=None, *, is_async=False, kv_tokens=2**20, parallel=None, files=None, **limits
):
    """Build the adapter with these `settings`, or without any, the stock scheduler."""
    folder = Path(tempfile.mkdtemp())
    (folder / "config.json").write_text(json.dumps({**model, "max_position_embeddings": 65_536}))
    for name, contents in (files or {}).items():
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
    blocks = kv_tokens // BLOCK + 1
    config.cache_config.num_gpu_blocks = blocks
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
    cached |= {new.req_id: new.num_computed_tokens for new in output.scheduled_new_reqs}
    return {name: (new, cached[name]) for name, new in output.num_scheduled_tokens.items()}


def sampled(scheduler, batch):
    """Make the model's output: one token for each request whose prompt is done."""
    tokens = [
        [7] if sum(batch[name]) >= scheduler.requests[name].num_tokens else [] for name in batch
    ]
    values = {
        "req_ids": list(batch),
        "req_id_to_index": {name: place for place, name in enumerate(batch)},
        "sampled_token_ids": tokens,
        "logprobs": None,
        "prompt_logprobs_dict": {},
        "pooler_output": None,
    }
    in_this_release = {output_field.name for output_field in fields(ModelRunnerOutput)}
    return ModelRunnerOutput(**{name: values[name] for name in values.keys() & in_this_release})


def serve(scheduler, requests, step_us, concurrency=None):
    """Serve the requests, and return every step as (batch, microseconds).

    With `concurrency`, a request arrives when another ends.
    """
    engine = VirtualEngine(scheduler, requests, step_us, concurrency)
    with mock.patch.object(time, "perf_counter", lambda: engine.now_us / 1e6):
        engine.run()
    return engine.steps


class VirtualEngine:
    """vLLM's engine loop, with `step_us` in place of a device."""

    def __init__(self, scheduler, requests, step_us, concurrency):
        self.scheduler = scheduler
        self.requests = requests
        self.step_us = step_us
        self.concurrency = concurrency
        self.now_us = 0.0
        self.device_free_us = 0.0
        self.coming = deque(enumerate(requests))
        self.in_flight = deque()
        self.steps = []

    def run(self):
        depth = 2 if self.scheduler.scheduler_config.async_scheduling else 1
        while self.coming or self.is_busy():
            self.admit_arrivals()
            has_work = self.begin_step()
            assert len(self.steps) < 100_000, "stalled"
            while len(self.in_flight) >= (depth if has_work else 1):
                self.end_step()
        self.scheduler.shutdown()

    def is_busy(self):
        return self.in_flight or self.scheduler.has_unfinished_requests()

    def admit_arrivals(self):
        while self.coming:
            number, request = self.coming[0]
            if self.concurrency:
                if self.scheduler.get_num_unfinished_requests() >= self.concurrency:
                    return
                request.arrival_us = self.now_us
            elif not self.is_busy():
                self.now_us = max(self.now_us, request.arrival_us)
            elif request.arrival_us > self.now_us:
                return
            self.coming.popleft()
            add(self.scheduler, str(number), request.prompt, request.output_tokens)

    def begin_step(self):
        """Schedule a step, and return whether it has any work."""
        output = self.scheduler.schedule()
        batch = batch_of(output)
        if batch:
            token_counts = list(batch.values())
            time_us = self.step_us(token_counts)
            self.steps.append((token_counts, time_us))
            self.device_free_us = max(self.device_free_us, self.now_us) + time_us
        self.in_flight.append((output, sampled(self.scheduler, batch), self.device_free_us))
        return bool(batch)

    def end_step(self):
        output, model_output, end_us = self.in_flight.popleft()
        self.now_us = max(self.now_us, end_us)
        for client in self.scheduler.update_from_output(output, model_output).values():
            for update in client.outputs:
                request = self.requests[int(update.request_id)]
                request.token_times_us += [self.now_us] * len(update.new_token_ids)
