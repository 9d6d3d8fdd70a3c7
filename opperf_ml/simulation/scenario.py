"""A scenario: a fleet and its traffic, made from `simulate`'s keywords and checked."""

import math
from dataclasses import dataclass, replace

from opperf_ml.core import arguments
from opperf_ml.core.errors import UsageError
from opperf_ml.llm.memory import Memory
from opperf_ml.query.checks import checked_quantile
from opperf_ml.simulation.delays import front_end_delay, hand_over_delay
from opperf_ml.simulation.fleet import Fleet, Servers
from opperf_ml.simulation.loads import GivenLoad, GivenTable
from opperf_ml.simulation.pools import Pool, caches_prefixes, servers_of
from opperf_ml.simulation.routing import DEFAULT_ROUTER, HARM_ROUTER, ROUTERS
from opperf_ml.simulation.schedulers.base import Role
from opperf_ml.simulation.traffic import Traffic
from opperf_ml.step.deadlines import DEFAULT_MAX_WAIT_MS
from opperf_ml.step.prefill_budget import DEFAULT_QUANTILE
from opperf_ml.step.step_model import StepModel

IN_THE_PREFILL_POOL = "in the prefill pool, "  # The keywords that follow are that pool's own.
_NEEDS_TARGETS = (
    "needs targets: `ttft_ms=`, `tpot_ms=`, or the columns ttft_target_ms and tpot_target_ms in"
    " `arrivals=`"
)


@dataclass(frozen=True)
class Scenario:
    """Its fields are `simulate`'s parameters, which that function documents."""

    step: StepModel
    concurrency: int | None = None
    rate: float | None = None
    arrivals: GivenTable | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    requests: int | None = None
    output_spread: float = 0.0
    warmup_requests: int = 0
    replicas: int | None = None
    router: str = DEFAULT_ROUTER
    prefill: Pool | None = None
    max_batch_tokens: int | None = None
    max_requests: int | None = None
    chunked_prefill: bool | None = None
    prefix_caching: bool | None = None
    async_scheduling: bool | None = None
    accept_length: float | None = None
    decode_only: bool = False
    ttft_ms: float | None = None
    tpot_ms: float | None = None
    deadlines: bool | None = None
    max_wait_ms: float | None = None
    target_ms: float | None = None
    quantile: float = DEFAULT_QUANTILE
    memory_share: float | None = None
    memory: Memory | None = None
    seed: int = 0

    @property
    def is_one_replica(self) -> bool:
        return self.replicas is None and self.prefill is None

    @property
    def has_targets(self) -> bool:
        return self.ttft_ms is not None or self.tpot_ms is not None

    @property
    def uses_deadlines(self) -> bool:
        return self.has_targets if self.deadlines is None else self.deadlines

    def build(self, traffic: Traffic | None = None) -> tuple[Fleet, Traffic]:
        """`traffic` stands for the load's keywords, where one load is tried on many fleets."""
        pool = self._pool()
        self._check_what_goes_together()
        traffic = self._as_served(traffic or self._traffic(), pool)
        arguments.whole("warmup_requests", self.warmup_requests, least=0, most=len(traffic) - 1)
        fleet = Fleet(
            servers=self._servers(pool, traffic),
            router=self._router(),
            is_one_replicas_load=self.is_one_replica,
        )
        if self.prefill:
            fleet = replace(
                fleet,
                prefill=_prefill_servers(self.prefill, traffic),
                front_end=front_end_delay(self.prefill.step),
                hand_over=hand_over_delay(self.prefill.step, self.step),
            )
        elif not self.decode_only:
            fleet = replace(fleet, front_end=front_end_delay(self.step))
        return fleet, traffic

    def _pool(self) -> Pool:
        return Pool(
            self.step,
            replicas=self.replicas,
            max_batch_tokens=self.max_batch_tokens,
            max_requests=self.max_requests,
            memory_share=self.memory_share,
            # A target is held by cutting prompts, whatever the engine's habit.
            chunked_prefill=True if self.target_ms or self.uses_deadlines else self.chunked_prefill,
            prefix_caching=self.prefix_caching,
            async_scheduling=self.async_scheduling,
        )

    def _router(self) -> str:
        return arguments.one_of("router", self.router, list(ROUTERS))

    def _check_what_goes_together(self) -> None:
        if not isinstance(self.memory, Memory | None):
            raise UsageError(
                f"`memory=` is {self.memory!r:.60}; it must be what `StepModel.memory` returns. A"
                " share of the device is `memory_share=`"
            )
        if self.memory is not None and self.memory_share is not None:
            raise UsageError("`memory=` is the cache's whole size, so it takes no `memory_share=`")
        if self.target_ms and self.chunked_prefill is False:
            raise UsageError("`target_ms=` cuts prompts, so it needs `chunked_prefill=True`")
        self._check_deadlines()
        if self.prefill is None:
            return
        if not isinstance(self.prefill, Pool):
            raise UsageError(f"`prefill=` is {self.prefill!r:.60}; it must be a Pool")
        if self.decode_only or self.target_ms:
            raise UsageError("a prefill pool goes with neither `decode_only=` nor `target_ms=`")
        if self.prefill.step._deployment.model.layers != self.step._deployment.model.layers:
            raise UsageError("the prefill pool must serve the same model as the decode side")

    def _check_deadlines(self) -> None:
        if self.deadlines not in (None, True, False):
            raise UsageError(f"`deadlines=` is {self.deadlines!r:.60}; it must be true or false")
        if not self.uses_deadlines:
            if self.max_wait_ms is not None:
                raise UsageError(
                    "`max_wait_ms=` is a setting of scheduling by deadlines, which `ttft_ms=` or"
                    " `tpot_ms=` turns on"
                )
            return
        if self.chunked_prefill is False or self.decode_only or self.prefill:
            raise UsageError(
                "scheduling by deadlines cuts prompts to fit beside decodes, so it goes with none"
                " of `chunked_prefill=False`, `decode_only=` and a prefill pool; with"
                " `deadlines=False` the targets are only counted"
            )

    def _accept_length(self) -> float:
        return checked_accept_length(self.accept_length, self.step.speculative_tokens)

    def _traffic(self) -> Traffic:
        load = GivenLoad(
            concurrency=self.concurrency,
            rate=self.rate,
            arrivals=self.arrivals,
            input_tokens=self.input_tokens,
            output_tokens=self.output_tokens,
            requests=self.requests,
            output_spread=self.output_spread,
            seed=self.seed,
        )
        return load.traffic(self.step.speculative_tokens, self._accept_length())

    def _as_served(self, traffic: Traffic, pool: Pool) -> Traffic:
        if self.decode_only and traffic.output_tokens.max() < 2:
            raise UsageError(
                "`decode_only=` needs answers of two tokens or more, since the first comes with the"
                " prompt"
            )
        if self.has_targets:
            ttft_us = _time_us("ttft_ms", self.ttft_ms)
            tpot_us = _time_us("tpot_ms", self.tpot_ms)
            traffic = traffic.with_targets(ttft_us, tpot_us)
        if self.deadlines and traffic.targets_us is None:
            raise UsageError(f"`deadlines=` {_NEEDS_TARGETS}")
        if self._router() == HARM_ROUTER and traffic.targets_us is None:
            raise UsageError(f"routing by harm {_NEEDS_TARGETS}")
        return traffic if caches_prefixes(self.prefill or pool) else traffic.without_prefixes()

    def _servers(self, pool: Pool, traffic: Traffic) -> Servers:
        servers = servers_of(
            pool,
            traffic,
            Role.DECODE if self.decode_only or self.prefill else Role.WHOLE,
            is_one_replica=self.is_one_replica,
            accept_length=self._accept_length(),
            memory=self.memory,
        )
        servers = replace(servers, quantile=checked_quantile(self.quantile))
        if self.target_ms is not None:
            servers = replace(servers, target_us=_time_us("target_ms", self.target_ms))
        if self.uses_deadlines:
            max_wait_ms = DEFAULT_MAX_WAIT_MS if self.max_wait_ms is None else self.max_wait_ms
            servers = replace(servers, max_wait_us=_time_us("max_wait_ms", max_wait_ms))
        return servers


def _prefill_servers(pool: Pool, traffic: Traffic) -> Servers:
    try:
        return servers_of(pool, traffic, Role.PREFILL)
    except UsageError as error:
        raise UsageError(f"{IN_THE_PREFILL_POOL}{error}") from None


def checked_accept_length(accept_length: float | None, drafts: int) -> float:
    if accept_length is None:
        return 1.0
    if not 1 <= arguments.positive("accept_length", accept_length) <= 1 + drafts:
        raise UsageError(
            f"`accept_length=` is {accept_length}; with {drafts} `speculative_tokens=` it must be"
            f" from 1 to {1 + drafts}"
        )
    return float(accept_length)


def _time_us(keyword: str, time_ms: float | None) -> float:
    """A time that is not given is infinite."""
    return math.inf if time_ms is None else 1000 * arguments.positive(keyword, time_ms)
