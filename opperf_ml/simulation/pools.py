"""A pool of replicas as a user gives it, and its settings once their defaults are settled."""

from dataclasses import dataclass, replace
from typing import TypeVar

from opperf_ml.core import arguments
from opperf_ml.core.constants import documented
from opperf_ml.core.errors import UsageError
from opperf_ml.core.rounding import ceil_div
from opperf_ml.llm.backends.memory_rules import StepLimits
from opperf_ml.llm.memory import Memory, shortfall
from opperf_ml.llm.memory.start_up import default_limits_of, memory_rules_of
from opperf_ml.simulation.fleet import Servers
from opperf_ml.simulation.schedulers import scheduler_of
from opperf_ml.simulation.schedulers.base import BatchingRules, Role
from opperf_ml.simulation.traffic import Traffic
from opperf_ml.step.step_model import StepModel

DEFAULT_MAX_REQUESTS = documented(
    256, "vLLM's server has this max_num_seqs by default on devices smaller than an H100."
)
DEFAULT_MAX_BATCH_TOKENS = documented(
    8192, "vLLM's server has this max_num_batched_tokens by default on an H100 or H200."
)
_MOST_REPLICAS = 4096

Setting = TypeVar("Setting")


@dataclass(frozen=True)
class Pool:
    """Like replicas of one deployment, such as those that `simulate` takes as `prefill`.

    A setting that is None comes from the deployment's launch line, or else is the default.

    Attributes:
        step: The deployment.
        replicas: How many there are, counting every data-parallel rank. By default, `step.dp`.
        max_batch_tokens: The most new tokens in one replica's step. By default, 8,192.
        max_requests: The most requests that one replica runs at once. By default, 256.
        memory_share: The share of a device's memory that the engine takes.
        chunked_prefill: Whether a prompt may be cut over several steps. By default it may, except
            under TensorRT-LLM while every prompt fits in a step.
        prefix_caching: Whether a prompt's start is looked up in the cache. By default it is.
        async_scheduling: Whether each batch is chosen while the one before it runs. By default it
            is, if the deployment has an engine.
    """

    step: StepModel
    replicas: int | None = None
    max_batch_tokens: int | None = None
    max_requests: int | None = None
    memory_share: float | None = None
    chunked_prefill: bool | None = None
    prefix_caching: bool | None = None
    async_scheduling: bool | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.step, StepModel):
            raise UsageError(f"step is {self.step!r:.60}; it must be a StepModel")
        for name in ("chunked_prefill", "prefix_caching", "async_scheduling"):
            if getattr(self, name) not in (None, True, False):
                raise UsageError(
                    f"`{name}=` is {getattr(self, name)!r:.60}; it must be true or false"
                )


def servers_of(
    pool: Pool,
    traffic: Traffic,
    role: Role,
    *,
    is_one_replica: bool = False,
    accept_length: float = 1.0,
    memory: Memory | None = None,
) -> Servers:
    """Settle a pool's settings for this traffic, and check that it can serve every request."""
    replicas = 1 if is_one_replica else _replicas(pool)
    server = server_of(pool, memory, concurrency=ceil_div(traffic.concurrency, replicas))
    _check_request_fits(server.rules.memory, traffic, role)
    rules = replace(
        server.rules,
        role=role,
        accept_length=accept_length,
        chunked_prefill=_chunks_prompts(
            pool, has_to=traffic.input_tokens.max() > server.rules.max_batch_tokens
        ),
        prefix_caching=role is not Role.DECODE and any(traffic.prefixes),
    )
    return replace(server, rules=rules, replicas=replicas)


def server_of(pool: Pool, memory: Memory | None = None, concurrency: int = 0) -> Servers:
    """Settle one replica's settings as far as no traffic is needed, and check that it starts."""
    step = pool.step
    usual = _usual_limits(step, concurrency)
    max_batch_tokens = arguments.whole(
        "max_batch_tokens",
        _first(pool.max_batch_tokens, step.limits.max_batch_tokens, usual.max_batch_tokens),
    )
    max_requests = arguments.whole(
        "max_requests", _first(pool.max_requests, step.limits.max_requests, usual.max_requests)
    )
    memory = memory or step.memory(
        memory_share=pool.memory_share, max_batch_tokens=max_batch_tokens, max_requests=max_requests
    )
    _check_model_fits(memory, step.hardware)
    rules = BatchingRules(
        max_batch_tokens=max_batch_tokens,
        max_requests=max_requests,
        memory=memory,
        decode_tokens=1 + step.speculative_tokens,
        chunked_prefill=_chunks_prompts(pool, has_to=False),
        block_tokens=_block_tokens(step, memory),
    )
    chooses_ahead = _first(pool.async_scheduling, step.limits.async_scheduling, bool(step.engine))
    return Servers(step, rules, chooses_ahead=bool(chooses_ahead))


def caches_prefixes(pool: Pool) -> bool:
    return bool(_first(pool.prefix_caching, pool.step.limits.prefix_caching, True))


def _first(given: Setting | None, launched: Setting | None, default: Setting) -> Setting:
    if given is not None:
        return given
    return default if launched is None else launched


def _usual_limits(step: StepModel, concurrency: int) -> StepLimits:
    """A server that was launched without a limit has its engine's default on that chip."""
    if step.limits.has_line:
        return default_limits_of(step._deployment)
    return StepLimits(DEFAULT_MAX_BATCH_TOKENS, max(DEFAULT_MAX_REQUESTS, concurrency))


def _replicas(pool: Pool) -> int:
    step = pool.step
    replicas = step.dp if pool.replicas is None else pool.replicas
    replicas = arguments.whole("replicas", replicas, most=_MOST_REPLICAS)
    if replicas % step.replicas:
        raise UsageError(
            f"`replicas=` is {replicas}; it counts every data-parallel rank, so it must be a"
            f" multiple of the {step.replicas} that share experts"
        )
    return replicas


def _chunks_prompts(pool: Pool, has_to: bool) -> bool:
    usually = scheduler_of(pool.step.engine).chunks_by_default or has_to
    return bool(_first(pool.chunked_prefill, pool.step.limits.chunked_prefill, usually))


def _block_tokens(step: StepModel, memory: Memory) -> int:
    if memory.pages:
        return memory.pages.block_tokens
    return step.limits.block_tokens or memory_rules_of(step._deployment).block_tokens


def _check_model_fits(memory: Memory, hardware: str) -> None:
    if not memory.fits:
        raise UsageError(
            f"{shortfall(memory, hardware)}; raise `tp=` or `ep=`, or take a narrower `dtype=`"
        )


def _check_request_fits(memory: Memory, traffic: Traffic, role: Role) -> None:
    answers = 0 if role is Role.PREFILL else traffic.output_tokens
    longest = int((traffic.input_tokens + answers).max())
    if memory.request_bytes(longest) > memory.kv_bytes:
        raise UsageError(
            f"a request of {longest:,} tokens is over the KV capacity of"
            f" {memory.kv_capacity_tokens:,}"
        )
