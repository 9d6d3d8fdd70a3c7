"""A pool of like replicas, and what its engine has to be told."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from opperf_ml.core import arguments
from opperf_ml.core.errors import UsageError
from opperf_ml.llm.backends import Dispatch, ExpertSplit
from opperf_ml.llm.backends.launcher import Launch, Layout, Routing
from opperf_ml.llm.commands.checkpoint import checkpoint_of
from opperf_ml.llm.commands.options import covering_sizes
from opperf_ml.llm.config import ModelConfig
from opperf_ml.llm.deployment import Deployment
from opperf_ml.llm.memory import Memory, memory_of


@dataclass(frozen=True)
class PoolLaunch:
    """One pool of like replicas.

    Attributes:
        deployment: That of the `StepModel` that was priced. Each server has its `dp` ranks.
        replicas: Every data-parallel rank of every server.
        max_batch_tokens: The most new tokens in one replica's step.
        max_requests: The most requests that one replica runs at once.
        max_request_tokens: The longest request, with its output.
        memory_share: The share of a device's memory that the engine takes.
        scheduler_settings: If given, vLLM runs `engines.vllm.Scheduler` with these.
    """

    deployment: Deployment
    replicas: int
    max_batch_tokens: int
    max_requests: int
    max_request_tokens: int
    memory_share: float
    scheduler_settings: Mapping[str, float] | None = None

    def __post_init__(self) -> None:
        for name in ("replicas", "max_batch_tokens", "max_requests", "max_request_tokens"):
            object.__setattr__(self, name, arguments.whole(name, getattr(self, name)))
        share = arguments.positive("memory_share", self.memory_share, most=1)
        object.__setattr__(self, "memory_share", share)
        if self.replicas % self.deployment.dp:
            raise UsageError(
                f"`replicas=` is {self.replicas}; it must be a multiple of the"
                f" {self.deployment.dp} data-parallel ranks of one server"
            )
        if self.full_batch_tokens > self.max_batch_tokens:
            raise UsageError(
                f"`max_batch_tokens=` is {self.max_batch_tokens}; it must hold the"
                f" {self.full_batch_tokens} tokens of {self.max_requests} decodes"
            )

    @property
    def servers(self) -> int:
        return self.replicas // self.deployment.dp

    @property
    def full_batch_tokens(self) -> int:
        return self.max_requests * self.deployment.decode_tokens

    @cached_property
    def memory(self) -> Memory:
        return memory_of(
            self.deployment,
            memory_share=self.memory_share,
            max_batch_tokens=self.max_batch_tokens,
            max_requests=self.max_requests,
        )


def launch_of(config: ModelConfig, pool: PoolLaunch) -> Launch:
    deployment = pool.deployment
    limits = replace(
        deployment.limits,
        memory_share=pool.memory_share,
        max_batch_tokens=pool.max_batch_tokens,
        max_requests=pool.max_requests,
        max_request_tokens=pool.max_request_tokens,
    )
    return Launch(
        layout=layout_of(deployment),
        checkpoint=checkpoint_of(config, deployment),
        limits=limits,
        capture_sizes=_capture_sizes(pool),
        resident_share=_resident_share(pool),
        scheduler_settings=pool.scheduler_settings,
    )


def layout_of(deployment: Deployment) -> Layout:
    return Layout(
        hardware=deployment.hardware,
        tp=deployment.tp,
        ep=deployment.ep,
        dp=deployment.dp,
        pp=deployment.pp,
        dcp=deployment.dcp,
        pcp=deployment.pcp,
        pp_layers=deployment.options.pp_layers,
        routing=_routing(deployment),
        speculative_tokens=deployment.speculative_tokens,
        draft=deployment.draft,
        graph_mode=deployment.graph_mode if deployment.backend.has_graphs else None,
    )


def _routing(deployment: Deployment) -> Routing | None:
    experts = deployment.model.experts
    if not experts:
        return None
    split = ExpertSplit(
        deployment.hardware, experts.count, deployment.tp, deployment.ep, deployment.most_captured
    )
    method = deployment.backend.kernels.dispatch_rule(split).within_capacity
    sends_rows = method is not Dispatch.GATHER
    return Routing(experts.count, experts.topk, deployment.model.hidden, sends_rows)


def _capture_sizes(pool: PoolLaunch) -> tuple[int, ...]:
    """Default sizes are priced as if they reached the batch, so they are made to reach it."""
    deployment = pool.deployment
    sizes = deployment.capture_sizes
    if not (sizes and deployment.backend.has_graphs):
        return ()
    if deployment.options.capture_sizes is None:
        sizes = covering_sizes(sizes, pool.max_requests, deployment.decode_tokens)
    # vLLM drops a size that is over its budget, so the budget itself stands in for those.
    most_tokens = pool.max_batch_tokens // deployment.decode_tokens * deployment.decode_tokens
    return tuple(sorted({min(size, most_tokens) for size in sizes}))


def _resident_share(pool: PoolLaunch) -> float:
    memory = pool.memory
    taken_bytes = sum(part.size_bytes for part in memory.parts if part.kind != "unusable")
    return round(pool.memory_share * (memory.weights_bytes + memory.kv_bytes) / taken_bytes, 3)
