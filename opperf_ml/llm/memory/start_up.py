"""Sharing out a device's memory, and deciding whether the engine would start."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from opperf_ml.core import arguments
from opperf_ml.core.constants import documented
from opperf_ml.core.fields import LARGEST_SIZE
from opperf_ml.hardware.profile import GIB
from opperf_ml.llm.backends import find_backend
from opperf_ml.llm.backends.memory_rules import MemoryRules, StepLimits
from opperf_ml.llm.deployment import Deployment
from opperf_ml.llm.forward import operators
from opperf_ml.llm.memory.caches import caches_of, hybrid_pages
from opperf_ml.llm.memory.result import Memory, MemoryPart, Source
from opperf_ml.llm.memory.trial_step import TrialStep
from opperf_ml.llm.memory.weights import weight_parts
from opperf_ml.llm.stages import Stage

MEMORY_SHARE = documented(0.9, "vLLM's long-standing default for gpu_memory_utilization.")


def memory_of(
    deployment: Deployment,
    *,
    memory_share: float | None = None,
    reserve_bytes: int | None = None,
    max_batch_tokens: int | None = None,
    max_requests: int | None = None,
) -> Memory:
    """The memory of the fullest device. The keywords are those of `StepModel.memory`."""
    launched = deployment.limits
    rules = memory_rules_of(deployment)
    defaults = default_limits_of(deployment)
    fixed_kv_bytes = None
    if memory_share is None:
        memory_share = launched.memory_share or MEMORY_SHARE
        fixed_kv_bytes = launched.kv_bytes
    if reserve_bytes is not None:
        reserve_bytes = arguments.whole("reserve_bytes", reserve_bytes, least=0)
    if max_batch_tokens is None:
        max_batch_tokens = launched.max_batch_tokens or defaults.max_batch_tokens
    if max_requests is None:
        max_requests = launched.max_requests or defaults.max_requests
    start_up = _StartUp(
        deployment=deployment,
        rules=rules,
        limits=StepLimits(
            arguments.whole("max_batch_tokens", max_batch_tokens, most=LARGEST_SIZE),
            arguments.whole("max_requests", max_requests),
        ),
        memory_share=arguments.positive("memory_share", memory_share, most=1),
        reserve_bytes=reserve_bytes,
        fixed_kv_bytes=fixed_kv_bytes,
    )
    # Every stage gets as many blocks as the one that has room for the fewest.
    return min(
        map(start_up.memory, deployment.stages),
        key=lambda memory: (memory.fits, memory.kv_capacity_tokens, memory.kv_bytes),
    )


def default_limits_of(deployment: Deployment) -> StepLimits:
    """The limits that the engine takes where its launch line gives none."""
    launched = deployment.limits
    defaults = memory_rules_of(deployment).default_limits(deployment.hardware)
    budget = defaults.max_batch_tokens
    if longest := _longest_request_tokens(deployment):
        if launched.chunked_prefill is False:  # A whole prompt must then fit in one step.
            budget = max(budget, longest)
        most_held_tokens = longest * (launched.max_requests or defaults.max_requests)
        budget = min(budget, most_held_tokens, LARGEST_SIZE)
    return StepLimits(budget, min(defaults.max_requests, launched.max_batch_tokens or budget))


def memory_rules_of(deployment: Deployment) -> MemoryRules:
    """The backend's own rules, or else those of vLLM on the same chip."""
    backend = deployment.backend
    if backend.memory_rules:
        return backend.memory_rules
    rules = find_backend("vllm", deployment.hardware).memory_rules
    assert rules, "vLLM states its use of memory on every vendor's chips"
    if backend.engine:
        borrowing = f"{backend.engine} is taken to use no more memory than vLLM does by default"
    else:
        borrowing = "no engine is named, so memory is worked out as vLLM would use it"
    return replace(
        rules,
        is_fitted=False,
        tries_its_limits=not backend.engine,
        assumptions=(borrowing, *rules.assumptions),
    )


@dataclass(frozen=True)
class _StartUp:
    """The settled arguments of `memory_of`, and the account that follows for each stage."""

    deployment: Deployment
    rules: MemoryRules
    limits: StepLimits
    memory_share: float
    reserve_bytes: int | None  # If given, it stands for all but the weights and the cache.
    fixed_kv_bytes: int | None  # If given, the share is ignored.

    def memory(self, stage: Stage) -> Memory:
        held = self._held_parts(stage)
        held_bytes = _total_bytes(held)
        kv_bytes = self.fixed_kv_bytes or int(self._visible_bytes * self.memory_share) - held_bytes
        cache = MemoryPart("KV cache", "cache", kv_bytes, "computed")
        caches = caches_of(self.deployment, stage)
        memory = Memory(
            weights_bytes=_total_bytes(part for part in held if part.kind == "weights"),
            kv_bytes_per_token=sum(cache.token_bytes for cache in caches),
            kv_capacity_tokens=0,
            kv_bytes=kv_bytes,
            state_bytes_per_request=sum(cache.state_bytes for cache in caches),
            windows=tuple((cache.window, cache.token_bytes) for cache in caches if cache.window),
            pages=hybrid_pages(self.deployment, stage, self.rules),
            parts=(*held, cache, *self._unusable_parts(held_bytes + kv_bytes)),
            memory_share=self.memory_share,
            max_batch_tokens=self.limits.max_batch_tokens,
            max_requests=self.limits.max_requests,
            stage=stage.number,
            stages=self.deployment.pp,
        )
        memory = replace(memory, kv_capacity_tokens=_capacity_tokens(memory))
        return replace(
            memory,
            failure=self._failure(memory, held_bytes),
            assumptions=tuple(self._assumptions(memory)),
        )

    @property
    def _rated_bytes(self) -> int:
        return int(self.deployment.hardware.memory_gib * GIB)

    @property
    def _visible_bytes(self) -> int:
        if self.reserve_bytes is not None:
            return self._rated_bytes
        logged_bytes = self.deployment.hardware.visible_memory_gib * GIB
        return int(logged_bytes or self._rated_bytes * self.rules.visible_share)

    def _held_parts(self, stage: Stage) -> list[MemoryPart]:
        """All that the engine holds before it makes the cache."""
        deployment = self.deployment
        listed = operators(deployment, stage)
        weights = weight_parts(deployment, stage, listed, self.rules, self.limits.max_batch_tokens)
        if self.reserve_bytes is not None:
            return [*weights, MemoryPart("reserve", "reserve", self.reserve_bytes, "assumed")]
        limits = self.limits
        if not self.rules.tries_its_limits:
            limits = StepLimits(*map(min, limits, self.rules.default_limits(deployment.hardware)))
        return weights + TrialStep(deployment, stage, listed, self.rules, limits).parts()

    def _unusable_parts(self, taken_bytes: int) -> Iterator[MemoryPart]:
        if spare_bytes := self._visible_bytes - taken_bytes:
            yield MemoryPart("outside the engine's share", "unusable", spare_bytes, "computed")
        if hidden_bytes := self._rated_bytes - self._visible_bytes:
            source: Source = "fitted" if self.deployment.hardware.visible_memory_gib else "assumed"
            yield MemoryPart("hidden by the driver", "unusable", hidden_bytes, source)

    def _failure(self, memory: Memory, held_bytes: int) -> str | None:
        holding = (
            f"each device's weights take {memory.weights_bytes / GIB:,.1f} GiB and the engine"
            f" needs {(held_bytes - memory.weights_bytes) / GIB:,.1f} more"
        )
        if held_bytes + memory.kv_bytes > self._visible_bytes:
            return (
                f"{holding}, which with the launch line's cache of {memory.kv_bytes / GIB:,.1f} is"
                f" over the {self._visible_bytes / GIB:,.1f} that it can see"
            )
        if not memory.kv_capacity_tokens:
            return f"{holding}, of {(held_bytes + memory.kv_bytes) / GIB:,.1f} that are usable"
        longest = _longest_request_tokens(self.deployment)
        if longest and self._peak_bytes(memory, longest) > memory.kv_bytes:
            return (
                f"one request of the longest length (max_model_len is {longest:,}) needs"
                f" {self._peak_bytes(memory, longest) / GIB:,.2f} GiB of cache, and there are"
                f" {memory.kv_bytes / GIB:,.2f}"
            )
        return None

    def _peak_bytes(self, memory: Memory, tokens: int) -> float:
        """The most that one request holds. A step's tokens stay beside a window until it ends."""
        budget = self.limits.max_batch_tokens
        windows = tuple((window + budget, token_bytes) for window, token_bytes in memory.windows)
        return replace(memory, windows=windows).request_bytes(tokens)

    def _assumptions(self, memory: Memory) -> Iterator[str]:
        deployment = self.deployment
        if self.reserve_bytes is None:
            yield from self.rules.assumptions
            if not deployment.hardware.visible_memory_gib and self.rules.visible_share < 1:
                yield (
                    f"the engine is taken to see {self.rules.visible_share:.0%} of the memory of"
                    f" {deployment.hardware.name}, whose profile has no visible_memory_gib"
                )
        yield from _doubted_types(deployment)
        yield from deployment.draft_assumptions
        if deployment.pp > 1 or deployment.context_ranks > 1:
            yield "no start-up log checks the memory of pipeline or context parallelism"
        if memory.pages:
            yield "states are paged as in vLLM 0.23 and its Ascend plugin; later versions differ"
        longest = deployment.model.longest_context
        is_unlimited = _longest_request_tokens(deployment) is None
        if is_unlimited and longest and self._peak_bytes(memory, longest) > memory.kv_bytes > 0:
            yield (
                f"max_model_len is taken to be below the model's own {longest:,} tokens, which the"
                " cache cannot hold; otherwise vLLM does not start"
            )


def _doubted_types(deployment: Deployment) -> Iterator[str]:
    """Types that may keep the engine from starting on this chip, however well they fit."""
    hardware = deployment.hardware
    precision = deployment.precision
    if precision.activations == "bf16" and not hardware.capabilities.has_bf16:
        yield f"{hardware.name} has no bf16, so the server is taken to be launched in float16"
    if precision.cache == "fp8" and hardware.fp16_tflops and not hardware.fp8_tflops:
        yield f"the engine is taken to accept an fp8 cache, though {hardware.name} has no fp8"


def _longest_request_tokens(deployment: Deployment) -> int | None:
    """vLLM insists on room for one such request. Only a launch line says what it is."""
    if deployment.limits.needs_longest_context:
        return deployment.model.longest_context
    return deployment.limits.max_request_tokens


def _capacity_tokens(memory: Memory) -> int:
    room_bytes = int(max(memory.kv_bytes - memory.request_bytes(0), 0))
    if memory.pages:
        return room_bytes // memory.pages.block_bytes * memory.pages.block_tokens
    return room_bytes // max(memory.kv_bytes_per_token, 1)


def _total_bytes(parts: Iterable[MemoryPart]) -> int:
    return sum(part.size_bytes for part in parts)
