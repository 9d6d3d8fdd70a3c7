"""vLLM's real scheduler on a virtual clock. It runs under the Python of .cache/vllm/env.

scheduler = make_scheduler(config, {"hardware": "ascend-910b3"}, is_async=True)
requests = [Served(arrival_us=0, prompt=[1] * 500, output_tokens=200)]
steps = serve(scheduler, requests, true_steps(model, slowdown=1.25, noise=0.1))
print(requests[0].ttft_us, requests[0].tpot_us)
"""

import json
import os
import random
import tempfile
import time
from collections import deque
from dataclasses import dataclass, field, fields
from inspect import signature
from pathlib import Path
from unittest import mock

from scripts.fetch_vllm import OFFLINE

os.environ.update(OFFLINE)  # vLLM reads these as it is imported.

import torch
import vllm.platforms
from vllm.platforms import CpuArchEnum
from vllm.platforms.cpu import CpuPlatform

# x86 would need Triton, for kernels.
CpuPlatform.get_cpu_architecture = classmethod(lambda _: CpuArchEnum.OTHER)
vllm.platforms.current_platform = CpuPlatform()  # This wheel is built for GPUs, and finds none.

from vllm import ModelRegistry, SamplingParams  # noqa: E402
from vllm import config as configs  # noqa: E402
from vllm.multimodal import inputs as media  # noqa: E402
from vllm.utils.hashing import sha256  # noqa: E402
from vllm.v1 import kv_cache_interface as caches  # noqa: E402
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash  # noqa: E402
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager  # noqa: E402
from vllm.v1.outputs import ModelRunnerOutput  # noqa: E402
from vllm.v1.request import Request, RequestStatus  # noqa: E402
from vllm.v1.structured_output import StructuredOutputManager  # noqa: E402

BLOCK = 16
ADAPTER = "opperf_ml.engines.vllm.Scheduler"
MOST_TOKENS = 65_536
# vLLM's grid of captured graphs.
CAPTURE_SIZES = (1, 2, 4, *range(8, 256, 8), *range(256, 513, 16))

_MOST_IDLE_TURNS = 1000
_OUTPUT_FIELDS = {output_field.name for output_field in fields(ModelRunnerOutput)}
_OLDER_KEYWORDS = {"eos_token_id": None} if "eos_token_id" in signature(Request).parameters else {}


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
    """A request, and once it has been served, the time of each of its tokens."""

    arrival_us: float
    prompt: list
    output_tokens: int
    extra_args: dict | None = None  # Of its sampling parameters.
    keywords: dict = field(default_factory=dict)  # Further ones of vLLM's `Request`.
    token_times_us: list = field(default_factory=list)

    @property
    def is_complete(self):
        return len(self.token_times_us) == self.output_tokens

    @property
    def ttft_us(self):
        return self.token_times_us[0] - self.arrival_us

    @property
    def tpot_us(self):
        """The mean gap between its tokens, or 0 if it has only one."""
        return (self.token_times_us[-1] - self.token_times_us[0]) / max(self.output_tokens - 1, 1)

    def meets(self, ttft_ms, tpot_ms):
        return self.ttft_us <= 1000 * ttft_ms and self.tpot_us <= 1000 * tpot_ms


def true_steps(model, slowdown=1.0, noise=0.0, seed=0):
    """Make a `step_us` that takes what a step model says, times a slowdown and lognormal noise."""
    rng = random.Random(seed)
    return lambda batch: model.predict(batch) * slowdown * rng.lognormvariate(0, noise)


def make_config(
    model,
    settings=None,
    *,
    is_async=False,
    executor="mp",
    parallel=None,
    graph_mode="NONE",
    capture_sizes=CAPTURE_SIZES,
    prefix_caching=True,
    block=BLOCK,
    kv_transfer=None,
    **limits,
):
    """Build vLLM's config.

    Args:
        model: The contents of a config.json.
        settings: The adapter's.
        is_async: Schedule a step while the one before it runs.
        executor: "uni" runs the worker in the scheduler's thread, and "mp" in a process.
        parallel: Keywords of `ParallelConfig`.
        graph_mode: The name of a `CUDAGraphMode`.
        capture_sizes: The graphs' token counts, in any mode but "NONE".
        prefix_caching: Without it prompts are not hashed, which is quicker.
        block: The tokens in a block of the cache.
        kv_transfer: Keywords of `KVTransferConfig`.
        **limits: Keywords of `SchedulerConfig`.
    """
    ModelRegistry.register_model(model["architectures"][0], Unbuilt)
    defaults = {"max_num_batched_tokens": 8192, "max_num_seqs": 256, "enable_chunked_prefill": True}
    with tempfile.TemporaryDirectory() as folder:
        contents = {**model, "max_position_embeddings": MOST_TOKENS}
        Path(folder, "config.json").write_text(json.dumps(contents))
        config = configs.VllmConfig(
            model_config=configs.ModelConfig(
                folder, skip_tokenizer_init=True, dtype="bfloat16", enforce_eager=True
            ),
            cache_config=configs.CacheConfig(
                block_size=block, enable_prefix_caching=prefix_caching
            ),
            scheduler_config=configs.SchedulerConfig(
                max_model_len=MOST_TOKENS, is_encoder_decoder=False, **(defaults | limits)
            ),
            parallel_config=configs.ParallelConfig(
                distributed_executor_backend="mp", **(parallel or {})
            ),
            kv_transfer_config=kv_transfer and configs.KVTransferConfig(**kv_transfer),
            device_config=configs.DeviceConfig("cpu"),
            additional_config={} if settings is None else {"opperf_ml": settings},
        )
    # The CPU platform would undo these, so they are set once it has had its say.
    config.scheduler_config.async_scheduling = is_async
    config.scheduler_config.scheduler_cls = None if settings is None else ADAPTER
    config.parallel_config.distributed_executor_backend = executor
    if graph_mode != "NONE":
        config.model_config.enforce_eager = False
        config.compilation_config.cudagraph_mode = configs.CUDAGraphMode[graph_mode]
        config.compilation_config.cudagraph_capture_sizes = list(capture_sizes)
    return config


def make_scheduler(model, settings=None, *, scheduler_cls=None, kv_tokens=2**20, **options):
    """Build the adapter with these `settings`, or without any, the stock scheduler.

    `scheduler_cls` is a class to build in place of either. `options` are those of `make_config`.
    """
    return scheduler_for(make_config(model, settings, **options), scheduler_cls, kv_tokens)


def scheduler_for(config, scheduler_cls=None, kv_tokens=2**20, is_hybrid=False):
    block = config.cache_config.block_size
    blocks = kv_tokens // block + 1
    config.cache_config.num_gpu_blocks = blocks
    init_none_hash(sha256)
    groups = [_full_attention_group(block)]
    if is_hybrid:
        groups.append(_state_group(config))
    return (scheduler_cls or config.scheduler_config.get_scheduler_cls())(
        vllm_config=config,
        kv_cache_config=caches.KVCacheConfig(blocks, [], groups),
        structured_output_manager=StructuredOutputManager(config),
        block_size=block,
    )


def _full_attention_group(block):
    sizes = {"block_size": block, "num_kv_heads": 1, "head_size": 1, "dtype": torch.bfloat16}
    if hasattr(caches, "FullAttentionSpec"):  # The older releases.
        return caches.KVCacheGroupSpec(["layer"], caches.FullAttentionSpec(**sizes))
    return caches.KVCacheGroup(
        {"layer": caches.AttentionSpec(**sizes)}, FullAttentionManager.config(), block
    )


def _state_group(config):
    """A hybrid model's linear-attention layers, whose states are cached where blocks end."""
    block = config.cache_config.block_size
    sizes = {"block_size": block, "shapes": ((2 * block,),), "dtypes": (torch.bfloat16,)}
    if hasattr(caches, "FullAttentionSpec"):
        config.cache_config.mamba_cache_mode = "align"
        spec = caches.MambaSpec(**sizes, mamba_cache_mode="align")
        return caches.KVCacheGroupSpec(["state"], spec)
    manager = MambaManager.config(enable_prefix_caching=True)
    return caches.KVCacheGroup({"state": caches.MambaSpec(**sizes)}, manager, block)


def add(scheduler, name, prompt, output_tokens, extra_args=None, arrival_s=None, **keywords):
    sampling = SamplingParams(max_tokens=output_tokens, ignore_eos=True, extra_args=extra_args)
    cache = scheduler.cache_config
    hasher = get_request_block_hasher(cache.block_size, sha256)
    request = Request(
        name,
        prompt,
        sampling,
        None,
        arrival_time=arrival_s,
        block_hasher=hasher if cache.enable_prefix_caching else None,
        **_OLDER_KEYWORDS,
        **keywords,
    )
    scheduler.add_request(request)


def image(offset, tokens):
    """Make one of a request's `mm_features`."""
    return media.MultiModalFeatureSpec(
        data=media.MultiModalKwargsItem({}),
        modality="image",
        identifier=f"{offset}-{tokens}",
        mm_position=media.PlaceholderRange(offset, tokens),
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
    return ModelRunnerOutput(**{name: values[name] for name in values.keys() & _OUTPUT_FIELDS})


def serve(scheduler, requests, step_us, concurrency=None, **options):
    """Serve the requests, and return every step as (batch, microseconds).

    The arguments are those of `VirtualEngine`.
    """
    engine = VirtualEngine(scheduler, requests, step_us, concurrency, **options)
    with virtual_clock(engine):
        engine.run()
    return engine.steps


def serve_in_lock_step(engines):
    """Run sync engines as ranks that share experts: a step lasts as long as the slowest rank's.

    It stops when the first of them has served its requests.
    """
    with virtual_clock(engines[0]):
        while all(engine.coming or engine.is_busy() for engine in engines):
            for engine in engines:
                engine.admit_arrivals()
                engine.begin_step()
            end_us = max(engine.stages_free_us[-1] for engine in engines)
            for engine in engines:
                engine.now_us = end_us
                engine.end_step()


def virtual_clock(engine):
    """Make a context in which the clocks that a scheduler reads show the engine's time."""

    def now_s():
        return engine.now_us / 1e6

    return mock.patch.multiple(time, perf_counter=now_s, time=now_s)


class VirtualEngine:
    """vLLM's engine loop, with functions of the batch in place of a worker and its devices."""

    def __init__(
        self,
        scheduler,
        requests,
        step_us,
        concurrency=None,
        *,
        launch_us=lambda batch: 0.0,
        loop_us=0.0,
        before_arrival=lambda engine, request: None,
    ):
        """Prepare to serve.

        Args:
            scheduler: From `make_scheduler`.
            requests: `Served`s, in order of arrival. They are given their tokens' times.
            step_us: The devices' time for a batch. A pipeline's stages each take an equal share.
            concurrency: If given, a request arrives when another ends.
            launch_us: The worker's time to launch a batch. The devices start along with it, and
                cannot end before it. Under the executor "uni" the scheduler waits meanwhile.
            loop_us: The scheduler's own time for each step.
            before_arrival: It is called just before the scheduler is given each request.
        """
        self.scheduler = scheduler
        self.requests = requests
        self.step_us = step_us
        self.concurrency = concurrency
        self.launch_us = launch_us
        self.loop_us = loop_us
        self.before_arrival = before_arrival
        self.now_us = 0.0
        self.worker_free_us = 0.0
        self.stages_free_us = [0.0] * scheduler.parallel_config.pipeline_parallel_size
        self.coming = deque(enumerate(requests))
        self.in_flight = deque()
        self.steps = []  # Each with the time that it would take by itself.

    def run(self):
        depth = self.scheduler.vllm_config.max_concurrent_batches
        idle_turns = 0
        while self.coming or self.is_busy():
            self.admit_arrivals()
            has_work = self.begin_step()
            idle_turns = 0 if has_work else idle_turns + 1
            assert idle_turns < _MOST_IDLE_TURNS, "stalled"
            if len(self.in_flight) >= depth or not has_work:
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
            self.before_arrival(self, request)
            add(
                self.scheduler,
                str(number),
                request.prompt,
                request.output_tokens,
                request.extra_args,
                request.arrival_us / 1e6,
                **request.keywords,
            )

    def abort(self, request_ids):
        self.scheduler.finish_requests(request_ids, RequestStatus.FINISHED_ABORTED)

    def begin_step(self):
        """Schedule a step and launch it, and return whether it has any work."""
        if not self.scheduler.has_requests():
            return False
        output = self.scheduler.schedule()
        batch = batch_of(output)
        end_us = self.launch(list(batch.values())) if batch else self.now_us
        self.scheduler.get_grammar_bitmask(output)
        self.in_flight.append((output, sampled(self.scheduler, batch), end_us))
        return bool(batch)

    def launch(self, batch):
        """Hand a batch to the worker, and return when its output will be ready."""
        device_us = self.step_us(batch)
        launch_us = self.launch_us(batch)
        self.steps.append((batch, self.loop_us + max(device_us, launch_us)))
        self.now_us += self.loop_us
        reached_us = max(self.now_us, self.worker_free_us)
        self.worker_free_us = reached_us + launch_us
        if self.scheduler.parallel_config.distributed_executor_backend == "uni":
            self.now_us = self.worker_free_us
        stage_us = device_us / len(self.stages_free_us)
        for stage, free_us in enumerate(self.stages_free_us):
            reached_us = max(max(reached_us, free_us) + stage_us, self.worker_free_us)
            self.stages_free_us[stage] = reached_us
        return reached_us

    def end_step(self):
        output, model_output, end_us = self.in_flight.popleft()
        self.now_us = max(self.now_us, end_us)
        for client in self.scheduler.update_from_output(output, model_output).values():
            for update in client.outputs:
                request = self.requests[int(update.request_id)]
                request.token_times_us += [self.now_us] * len(update.new_token_ids)
