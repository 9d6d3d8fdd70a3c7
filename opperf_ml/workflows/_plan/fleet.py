"""Sizing a fleet for traffic: a search on each chip, and the ranking of what they find."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from opperf_ml.core.errors import counted
from opperf_ml.llm.deployment import Deployment
from opperf_ml.llm.refusals import Refusal
from opperf_ml.simulation import cautions
from opperf_ml.simulation.schedulers.base import Role
from opperf_ml.simulation.sizing.failure import why_nothing_serves
from opperf_ml.simulation.sizing.fewest_devices import FewestDevices
from opperf_ml.simulation.sizing.highest_rate import HighestRate
from opperf_ml.simulation.sizing.judge import Judges
from opperf_ml.simulation.sizing.prospects import Survey, survey
from opperf_ml.simulation.sizing.search import finalists
from opperf_ml.simulation.sizing.workshop import Workshop
from opperf_ml.workflows._plan.proposal import Proposal, proposal_of
from opperf_ml.workflows._plan.question import Offer, Question
from opperf_ml.workflows._plan.results import FleetCandidate, FleetPlan

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Answer:
    """A plan, with what its report needs."""

    question: Question
    plan: FleetPlan
    leader: Proposal | None


class _ChipSearch:
    """The searches on one chip. Those for the two schedulers share their step models."""

    def __init__(self, question: Question, offer: Offer) -> None:
        self.offer = offer
        self._question = question
        self._role = question.scope.one_pool or Role.DECODE
        self._workshop = _workshop(question, offer)
        self.survey: Survey = survey(self._workshop, question.demand, self._role)

    def proposals(self, deadlines: bool) -> list[Proposal]:
        question = self._question
        workshop = replace(self._workshop, deadlines=deadlines)
        judges = Judges(workshop, question.demand)
        goal = (
            HighestRate(judges)
            if question.seeks_highest_rate
            else FewestDevices(judges, question.rate)
        )
        return [proposal_of(question, self.offer, workshop, found) for found in finalists(goal)]

    def failure(self) -> str:
        judges = Judges(self._workshop, self._question.demand)
        return why_nothing_serves(judges, self._role, self.survey)


def size_fleet(question: Question) -> Answer:
    searches = [_ChipSearch(question, offer) for offer in question.offers]
    found = _ranked(question, searches, question.deadlines)
    best = [proposal for proposal in found if _is_within_devices(question, proposal)]
    leader = best[0] if best else None
    failures = _failures(searches, found, best)
    warnings = [*_warnings(question, leader), *failures] if leader else []
    stock = None
    if leader and question.deadlines:
        stock = _stock(question, searches)
        if not stock:
            warnings.append("under the engine's own scheduler, no fleet meets the targets")
    for warning in warnings:
        log.warning("warning: %s", warning)
    leaders_search = searches[question.offers.index(leader.offer) if leader else 0]
    targets = question.demand.targets
    candidates = [proposal.candidate for proposal in best]
    plan = FleetPlan(
        hardware=leaders_search.offer.chip.name,
        devices=_planned_devices(question, candidates),
        best=candidates,
        tied=_count_tied(question, candidates),
        failure=None if leader else ". ".join(failures),
        do_not_fit=[
            {**split._asdict(), "weights_bytes": memory.weights_bytes}
            for split, memory in leaders_search.survey.too_small.items()
        ],
        candidates=[proposal.candidate for proposal in found],
        goal="highest_rate" if question.seeks_highest_rate else "fewest_devices",
        percentile=targets.percentile,
        ttft_target_us=targets.ttft_us if math.isfinite(targets.ttft_us) else None,
        tpot_target_us=targets.tpot_us if math.isfinite(targets.tpot_us) else None,
        requests=len(leader.traffic) if leader else 0,
        stock=stock,
        saved_devices=_saved_devices(question, candidates, stock),
        warnings=warnings,
    )
    return Answer(question, plan, leader)


def _workshop(question: Question, offer: Offer) -> Workshop:
    subject = question.subject
    try:
        Deployment.of(subject.config, offer.chip, subject.options)
    except Refusal as refusal:
        # One chip of several that cannot run the model is only ruled out. Mistakes are raised.
        if len(question.offers) == 1:
            raise
        log.debug("%s", refusal)
    return Workshop(
        config=subject.config,
        chip=offer.chip,
        options=question.options,
        scope=question.scope,
        make_step=partial(subject.step, offer.given),
        memory_share=subject.memory_share,
        targets=question.demand.targets,
        accept_length=question.demand.accept_length,
        router=question.router,
    )


def _ranked(question: Question, searches: Sequence[_ChipSearch], deadlines: bool) -> list[Proposal]:
    def rank(proposal: Proposal) -> tuple[object, ...]:
        candidate = proposal.candidate
        cost = _cost(question, candidate, candidate.devices, candidate.rate)
        return cost, candidate.devices, candidate.machines, proposal.trial.choice.intricacy

    found = [proposal for search in searches for proposal in search.proposals(deadlines)]
    return sorted(found, key=rank)


def _cost(
    question: Question, candidate: FleetCandidate, devices: int | None, rate: float | None
) -> float:
    """What is made lowest, were the candidate to need these devices for this rate."""
    if devices is None or rate is None:
        return math.inf
    device_price = candidate.price / candidate.devices if candidate.price else 1.0
    return device_price / rate if question.seeks_highest_rate else device_price * devices


def _count_tied(question: Question, best: Sequence[FleetCandidate]) -> int:
    """Those that are no worse than the leader may turn out to be."""
    if not best:
        return 0
    leader = best[0]
    most_cost = _cost(question, leader, leader.slow_devices, leader.slow_rate)
    return sum(
        _cost(question, candidate, candidate.devices, candidate.rate) <= most_cost
        for candidate in best
    )


def _is_within_devices(question: Question, proposal: Proposal) -> bool:
    return proposal.candidate.devices <= question.scope.most_devices


def _planned_devices(question: Question, best: Sequence[FleetCandidate]) -> int:
    if best and not question.seeks_highest_rate:
        return best[0].devices
    return question.devices or 0


def _stock(question: Question, searches: Sequence[_ChipSearch]) -> FleetCandidate | None:
    log.info("the same under the engine's own scheduler, to compare")
    found = _ranked(question, searches, deadlines=False)
    return found[0].candidate if found else None


def _saved_devices(
    question: Question, best: Sequence[FleetCandidate], stock: FleetCandidate | None
) -> int | None:
    return stock.devices - best[0].devices if stock and not question.seeks_highest_rate else None


def _failures(
    searches: Sequence[_ChipSearch], found: Sequence[Proposal], best: Sequence[Proposal]
) -> list[str]:
    """Why each chip that has no candidate has none."""
    failures = []
    for search in searches:
        if any(proposal.offer is search.offer for proposal in best):
            continue
        too_large = next((proposal for proposal in found if proposal.offer is search.offer), None)
        failure = _needs_more_devices(too_large) if too_large else search.failure()
        failures.append(f"{search.offer.chip.name}: {failure}" if len(searches) > 1 else failure)
    return failures


def _needs_more_devices(proposal: Proposal) -> str:
    devices = counted(proposal.candidate.devices, "device")
    return f"This traffic needs {devices}, at {proposal.trial.choice}"


def _warnings(question: Question, leader: Proposal) -> Iterator[str]:
    demand = question.demand
    yield from cautions.of_the_load(leader.trial.fleet, leader.traffic)
    yield from filter(None, map(question.subject.carry_note, leader.steps))
    if demand.speculative_tokens and demand.accept_length == 1:
        yield cautions.drafts_never_accepted(demand.speculative_tokens)
    if demand.has_own_targets:
        yield "the log gives requests targets of their own; a plan holds all to the same ones"
    if len(leader.traffic) < demand.targets.requests_to_settle:
        yield (
            f"it takes {demand.targets.requests_to_settle:,} requests to settle a"
            f" {demand.targets.name}, and this one rests on {len(leader.traffic):,}"
        )
