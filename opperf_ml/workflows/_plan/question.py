"""The question of a plan for traffic, with every argument checked."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from opperf_ml.core import arguments
from opperf_ml.core.errors import UsageError, counted
from opperf_ml.core.files import PathOrName
from opperf_ml.hardware import Hardware
from opperf_ml.llm.options import DeploymentOptions
from opperf_ml.simulation.routing import DEFAULT_ROUTER, ROUTERS
from opperf_ml.simulation.scenario import checked_accept_length
from opperf_ml.simulation.schedulers.base import Role
from opperf_ml.simulation.sizing.choices import MOST_DEVICES, Scope
from opperf_ml.simulation.sizing.demand import Demand
from opperf_ml.simulation.sizing.targets import Targets
from opperf_ml.workflows._plan.keywords import Keywords
from opperf_ml.workflows._plan.subject import Subject

_DEFAULT_PERCENTILE = 99
_PERCENTILES = (50, 99.9)  # Beyond that, a search would need over 10,000 requests for each trial.
_SEARCHED_DEGREES = ("tp", "ep", "pp")


class Offer(NamedTuple):
    """A chip to consider."""

    given: PathOrName | None
    chip: Hardware
    price: float | None  # Of one device.


@dataclass(frozen=True)
class Question:
    subject: Subject
    options: DeploymentOptions  # The subject's, with any degree that is held and not searched.
    offers: list[Offer]
    demand: Demand
    scope: Scope
    rate: float | None  # None for a log's own times, and where the highest rate is sought.
    devices: int | None
    deadlines: bool
    router: str

    @property
    def seeks_highest_rate(self) -> bool:
        return self.rate is None and self.devices is not None


def question_of(subject: Subject, given: Keywords) -> Question:
    devices = given.checked_devices
    if given.rate is None and given.arrivals is None and devices is None:
        raise UsageError("`percentile=` needs `rate=`, `arrivals=` or `devices=`")
    drafts = subject.options.speculative_tokens
    demand = _demand(given, drafts)
    degrees = _checked_degrees(subject)
    scope = Scope(
        most_devices=devices or MOST_DEVICES,
        fixed_degrees={name: degrees[name] for name in _SEARCHED_DEGREES if name in degrees},
        max_batch_tokens=_checked_budget(given.max_batch_tokens, drafts),
    )
    question = Question(
        subject=subject,
        options=replace(subject.options, dcp=degrees.get("dcp", 1)),
        offers=_offers(subject, given),
        demand=demand,
        scope=_with_pools(scope, demand, given.split, given.decode_only),
        rate=None if given.rate is None else arguments.positive("rate", given.rate),
        devices=devices,
        deadlines=bool(given.deadlines),
        router=arguments.one_of("router", given.router or DEFAULT_ROUTER, list(ROUTERS)),
    )
    if question.deadlines:
        _check_deadlines(question)
    return question


def _demand(given: Keywords, drafts: int) -> Demand:
    load = given.load
    if given.rate is None and given.devices is not None:
        load = replace(load, rate=1.0)  # The highest is sought, and any will do to read lengths.
    return Demand(
        load=load,
        targets=Targets(given.ttft_us, given.tpot_us, _checked_percentile(given.percentile)),
        speculative_tokens=drafts,
        accept_length=checked_accept_length(given.accept_length, drafts),
    )


def _checked_percentile(percentile: float | None) -> float:
    if percentile is None:
        return _DEFAULT_PERCENTILE
    least, most = _PERCENTILES
    if not least <= arguments.positive("percentile", percentile) <= most:
        raise UsageError(f"`percentile=` is {percentile:g}; it must be from {least} to {most}")
    return float(percentile)


def _checked_degrees(subject: Subject) -> dict[str, int]:
    checked = DeploymentOptions.from_keywords(subject.given_degrees)
    for name in subject.given_degrees:
        if name not in (*_SEARCHED_DEGREES, "dcp"):
            raise UsageError(f"a plan takes no `{name}=`; it can hold only tp, ep, pp and dcp")
    return {name: getattr(checked, name) for name in subject.given_degrees}


def _checked_budget(max_batch_tokens: int | None, drafts: int) -> int | None:
    if max_batch_tokens is None:
        return None
    return arguments.whole("max_batch_tokens", max_batch_tokens, least=1 + drafts)


def _offers(subject: Subject, given: Keywords) -> list[Offer]:
    chips = given.chips
    prices: list[float | None] = [None] * len(chips)
    if given.price is not None:
        amounts = given.price if isinstance(given.price, list | tuple) else [given.price]
        prices = [arguments.positive("price", amount) for amount in amounts]
    if len(prices) != len(chips):
        raise UsageError(
            f"`price=` has {counted(len(prices), 'amount')} for {counted(len(chips), 'chip')};"
            " give one for each `hardware=`, in the same order"
        )
    if len(chips) > 1 and subject.correction:
        raise UsageError("a `correction=` is for one chip, so it takes only one `hardware=`")
    offers = zip(chips, prices, strict=True)
    return [Offer(chip, subject.chip(chip), amount) for chip, amount in offers]


def _with_pools(scope: Scope, demand: Demand, split: str | None, decode_only: bool) -> Scope:
    split = arguments.one_of("split", "no" if split is None else split, ("no", "yes", "both"))
    has_decodes = bool(demand.sample.decode_steps.any())
    if decode_only and split != "no":
        raise UsageError("`decode_only=` sizes one pool of two, so it takes no `split=`")
    if split == "yes" and not has_decodes:
        raise UsageError("every answer is of one token, so `split=` leaves a pool with no work")
    one_pool = Role.DECODE if decode_only else Role.WHOLE
    return replace(
        scope,
        one_pool=None if split == "yes" else one_pool,
        two_pools=split != "no" and has_decodes,
    )


def _check_deadlines(question: Question) -> None:
    if not question.demand.targets.settings_ms:
        raise UsageError("`deadlines=` needs a target: `ttft_ms=`, `tpot_ms=` or both")
    if question.scope.one_pool is not Role.WHOLE:
        raise UsageError(
            "`deadlines=` cuts prompts to fit beside decodes, so it needs both in one pool"
        )
    if question.options.engine != "vllm":
        raise UsageError(
            f"`deadlines=` runs inside vLLM, and `engine=` is {question.options.engine}"
        )
