"""The servers that a model can run as on one chip, and the fleets that they make."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from opperf_ml.core.constants import assumed, documented
from opperf_ml.core.errors import UsageError
from opperf_ml.hardware import Hardware
from opperf_ml.hardware.profile import GIB
from opperf_ml.llm import commands
from opperf_ml.llm.architectures import read_architecture
from opperf_ml.llm.config import ModelConfig
from opperf_ml.llm.deployment import Deployment
from opperf_ml.llm.memory import Memory, memory_of
from opperf_ml.llm.options import DeploymentOptions
from opperf_ml.llm.refusals import reason_of
from opperf_ml.simulation.delays import hand_over_delay
from opperf_ml.simulation.fleet import Fleet
from opperf_ml.simulation.pools import Pool
from opperf_ml.simulation.routing import DEFAULT_ROUTER
from opperf_ml.simulation.scenario import Scenario
from opperf_ml.simulation.schedulers.base import Role
from opperf_ml.simulation.sizing.choices import FleetChoice, PoolChoice, Scope, Split
from opperf_ml.simulation.sizing.targets import Targets
from opperf_ml.simulation.traffic import Traffic
from opperf_ml.step.step_model import StepModel

_USUAL_GRAPH_TOKENS = documented(
    256, "vLLM-Ascend captures graphs up to its limit on requests, which is this by default."
)
_SPARE_CACHE_BYTES = assumed(
    GIB, "A cache's size is about this far off, so a server with less to spare may not start."
)
_LAUNCH_ROLES: dict[Role, commands.Role] = {
    Role.WHOLE: "whole",
    Role.PREFILL: "prefill",
    Role.DECODE: "decode",
}


@dataclass(frozen=True)
class Workshop:
    """Builds each deployment as its launch line will start it, and keeps its step model."""

    config: ModelConfig
    chip: Hardware
    options: DeploymentOptions  # All but the split.
    scope: Scope
    make_step: Callable[[DeploymentOptions], StepModel]
    memory_share: float
    targets: Targets
    accept_length: float = 1.0
    router: str = DEFAULT_ROUTER
    deadlines: bool = False  # Whether replicas that serve whole requests schedule for the targets.
    _steps: dict[DeploymentOptions, StepModel] = field(default_factory=dict, repr=False)

    @property
    def decode_tokens(self) -> int:
        return 1 + self.options.speculative_tokens

    @property
    def usual_requests(self) -> int:
        return _USUAL_GRAPH_TOKENS // self.decode_tokens

    def splits(self) -> Iterator[Split]:
        model = read_architecture(self.config, self.options.approximate)
        return self.scope.splits(model, int(self.chip.node_devices))

    def budgets(self, role: Role) -> Sequence[int]:
        return self.scope.budgets(role, self.deadlines)

    def deployment(self, split: Split, role: Role, max_requests: int = 1) -> Deployment:
        return Deployment.of(self.config, self.chip, self._options(split, role, max_requests))

    def refusal(self, split: Split, role: Role) -> str | None:
        """Why the model cannot be split so, whatever the memory."""
        try:
            return commands.refusal_of(self.deployment(split, role))
        except UsageError as error:
            return reason_of(error)

    def roomiest_memory(self, split: Split, role: Role) -> Memory:
        """The memory of a server that takes one request. It needs no step model."""
        return memory_of(
            self.deployment(split, role),
            memory_share=self.memory_share,
            max_batch_tokens=min(self.budgets(role)),
            max_requests=1,
        )

    def step(self, split: Split, role: Role, max_requests: int) -> StepModel:
        options = self._options(split, role, max_requests)
        if options not in self._steps:
            self._steps[options] = self.make_step(options)
        return self._steps[options]

    def starts(self, choice: FleetChoice, role: Role, max_request_tokens: int) -> bool:
        """Whether every server starts, when launched for requests of that length."""
        if choice.prefill and not self._starts(choice.prefill, Role.PREFILL, max_request_tokens):
            return False
        return self._starts(choice.servers, role, max_request_tokens)

    def can_hand_over(self, prefill: Split, decode: Split) -> bool:
        sides = (self.deployment(prefill, Role.PREFILL), self.deployment(decode, Role.DECODE))
        return commands.handoff_refusal_of(*sides) is None

    def fleet(self, choice: FleetChoice, role: Role, traffic: Traffic) -> tuple[Fleet, Traffic]:
        """`role` is that of `choice.servers`. A prefill pool alone must get one-token answers."""
        servers = self._pool(choice.servers, role)
        targets_ms = self.targets.settings_ms
        scenario = Scenario(
            servers.step,
            replicas=servers.replicas,
            max_batch_tokens=servers.max_batch_tokens,
            max_requests=servers.max_requests,
            memory_share=self.memory_share,
            prefill=self._pool(choice.prefill, Role.PREFILL) if choice.prefill else None,
            decode_only=role is Role.DECODE and not choice.prefill,
            accept_length=self.accept_length,
            router=self.router,
            ttft_ms=targets_ms.get("ttft_ms"),
            tpot_ms=targets_ms.get("tpot_ms"),
            deadlines=self.deadlines and role is Role.WHOLE,
        )
        fleet, traffic = scenario.build(traffic)
        return _with_hand_over(fleet, traffic) if role is Role.PREFILL else fleet, traffic

    def _starts(self, pool: PoolChoice, role: Role, max_request_tokens: int) -> bool:
        deployment = self.step(pool.split, role, pool.max_requests)._deployment
        limits = replace(deployment.limits, max_request_tokens=max_request_tokens)
        memory = memory_of(
            replace(deployment, limits=limits),
            memory_share=self.memory_share,
            max_batch_tokens=pool.max_batch_tokens,
            max_requests=pool.max_requests,
        )
        is_refused = commands.memory_refusal_of(deployment, memory)
        return has_room_to_spare(memory, max_request_tokens) and not is_refused

    def _pool(self, pool: PoolChoice, role: Role) -> Pool:
        return Pool(
            self.step(pool.split, role, pool.max_requests),
            replicas=pool.replicas,
            max_batch_tokens=pool.max_batch_tokens,
            max_requests=pool.max_requests,
            memory_share=self.memory_share,
        )

    def _options(self, split: Split, role: Role, max_requests: int) -> DeploymentOptions:
        options = replace(self.options, tp=split.tp, ep=split.ep, pp=split.pp)
        if role is Role.WHOLE and options.capture_sizes is None:
            # A step with a short prompt replays these too, however few requests may run.
            options = self._launched(options, role, self.usual_requests)
        return self._launched(options, role, max_requests)

    def _launched(
        self, options: DeploymentOptions, role: Role, max_requests: int
    ) -> DeploymentOptions:
        keywords = commands.launch_options(
            self.config, self.chip, options, max_requests, _LAUNCH_ROLES[role]
        )
        return replace(options, **keywords)


def has_room_to_spare(memory: Memory, request_tokens: int) -> bool:
    spare_bytes = memory.kv_bytes - memory.request_bytes(request_tokens)
    return memory.fits and spare_bytes >= _SPARE_CACHE_BYTES


def _with_hand_over(prefill_alone: Fleet, traffic: Traffic) -> Fleet:
    """Charge each request for a copy of its cache, which its TTFT will have to include."""
    step = prefill_alone.servers.step
    copy = hand_over_delay(step, step)
    copy_us = copy.request_us + copy.token_us * float(traffic.input_tokens.mean())
    front_end = prefill_alone.front_end
    return replace(
        prefill_alone, front_end=front_end._replace(request_us=front_end.request_us + copy_us)
    )
