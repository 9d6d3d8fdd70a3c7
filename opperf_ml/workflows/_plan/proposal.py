"""A choice that the search confirmed, as the user is to see and start it."""

from dataclasses import dataclass

from opperf_ml.core.constants import assumed
from opperf_ml.core.rounding import next_multiple
from opperf_ml.llm.commands import PoolLaunch
from opperf_ml.simulation.fleet import Servers
from opperf_ml.simulation.intervals import unmeasured_share
from opperf_ml.simulation.schedulers.base import Role
from opperf_ml.simulation.sizing.choices import PoolChoice
from opperf_ml.simulation.sizing.demand import longest_request_tokens
from opperf_ml.simulation.sizing.judge import Trial
from opperf_ml.simulation.sizing.search import End, Finalist
from opperf_ml.simulation.sizing.workshop import Workshop
from opperf_ml.simulation.traffic import Traffic
from opperf_ml.step.step_model import StepModel
from opperf_ml.workflows._plan.question import Offer, Question
from opperf_ml.workflows._plan.results import FleetCandidate, PrefillPool

_LENGTH_HEADROOM = assumed(
    1.25, "A server takes requests this much longer than any that was seen, if it has the room."
)
_ROUND_LENGTH = 1024


@dataclass(frozen=True)
class Proposal:
    offer: Offer
    trial: Trial
    candidate: FleetCandidate

    @property
    def traffic(self) -> Traffic:
        return self.trial.served.requests.traffic

    @property
    def steps(self) -> list[StepModel]:
        fleet = self.trial.fleet
        return [servers.step for servers in (fleet.prefill, fleet.servers) if servers]


def proposal_of(question: Question, offer: Offer, workshop: Workshop, found: Finalist) -> Proposal:
    trial = found.trial
    choice = trial.choice
    longest = _max_request_tokens(workshop, trial)
    servers = _launch(workshop, trial.fleet.servers, longest)
    prefill = _launch(workshop, trial.fleet.prefill, longest) if trial.fleet.prefill else None
    as_found = End(choice.devices, trial.rate)

    def tokens_per_s_per_device(end: End) -> float:
        tokens_per_s = trial.served.requests.figures().output_tokens_per_s
        if question.seeks_highest_rate:
            return tokens_per_s * end.rate / trial.rate / question.scope.most_devices
        return tokens_per_s / end.devices

    candidate = FleetCandidate(
        **question.subject.launch_fields(servers, prefill),
        hardware=offer.chip.name,
        pp=choice.servers.split.pp,
        prefill=_prefill_pool(choice.prefill) if choice.prefill else None,
        devices=choice.devices,
        rate=trial.rate,
        fast_devices=found.fast.devices,
        slow_devices=found.slow.devices if found.slow else None,
        fast_rate=found.fast.rate,
        slow_rate=found.slow.rate if found.slow else None,
        price=offer.price and offer.price * choice.devices,
        tokens_per_s_per_device=tokens_per_s_per_device(as_found),
        low_tokens_per_s_per_device=tokens_per_s_per_device(found.slow) if found.slow else 0.0,
        high_tokens_per_s_per_device=tokens_per_s_per_device(found.fast),
        ttft_us=trial.latencies.ttft_us,
        tpot_us=trial.latencies.tpot_us,
        unmeasured_share=unmeasured_share(trial.fleet, trial.served),
        qualifies=True,
    )
    return Proposal(offer, trial, candidate)


def _launch(workshop: Workshop, servers: Servers, max_request_tokens: int) -> PoolLaunch:
    has_deadlines = workshop.deadlines and servers.rules.role is Role.WHOLE
    return PoolLaunch(
        deployment=servers.step._deployment,
        replicas=servers.replicas,
        max_batch_tokens=servers.rules.max_batch_tokens,
        max_requests=servers.rules.max_requests,
        max_request_tokens=max_request_tokens,
        memory_share=workshop.memory_share,
        scheduler_settings=workshop.targets.settings_ms if has_deadlines else None,
    )


def _max_request_tokens(workshop: Workshop, trial: Trial) -> int:
    """The longest request that was seen, and as much headroom as the model and the caches allow."""
    seen = longest_request_tokens(trial.served.requests.traffic)
    tokens = next_multiple(int(_LENGTH_HEADROOM * seen), _ROUND_LENGTH)
    context = trial.fleet.servers.step._deployment.model.longest_context
    tokens = max(min(tokens, context or tokens), seen)
    return tokens if workshop.starts(trial.choice, trial.role, tokens) else seen


def _prefill_pool(pool: PoolChoice) -> PrefillPool:
    return PrefillPool(
        **pool.split._asdict(),
        replicas=pool.replicas,
        devices=pool.devices,
        max_batch_tokens=pool.max_batch_tokens,
        max_requests=pool.max_requests,
    )
