"""The report of a plan for traffic: one HTML file that fetches nothing."""

import io
import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from opperf_ml.core import arguments, extras
from opperf_ml.core.errors import UsageError, counted
from opperf_ml.core.files import PathOrName, replacing
from opperf_ml.hardware.profile import GIB
from opperf_ml.llm.memory import MemoryPart
from opperf_ml.llm.options import DeploymentOptions
from opperf_ml.simulation.fleet import Servers
from opperf_ml.simulation.metrics import StepLog
from opperf_ml.simulation.routing import HARM_ROUTER
from opperf_ml.simulation.schedulers.base import Role
from opperf_ml.step.breakdown import UNMEASURED_SOURCES
from opperf_ml.version import __version__
from opperf_ml.workflows._plan import wording
from opperf_ml.workflows._plan.fleet import Answer
from opperf_ml.workflows._plan.measuring import measurements
from opperf_ml.workflows._plan.page import Page
from opperf_ml.workflows._plan.proposal import Proposal
from opperf_ml.workflows._plan.question import Question
from opperf_ml.workflows._plan.results import FleetCandidate

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LEAST_SHOWN_SHARE = 0.01
_TERMS = (
    "TTFT is the time from a request's arrival to its first token, and TPOT is its mean time for"
    " each later token. A replica is one copy of the model: tp is its devices in tensor parallel,"
    " ep the devices that share out the experts, and pp its pipeline stages."
)
_SOURCES_IN_WORDS = {
    "computed": "follows from the model's sizes and the engine's rules",
    "fitted": "was fitted to start-up logs of this engine",
    "model": "rests on measurements of like shapes on this chip",
    "extrapolated": "rests on measurements on this chip, but of unlike shapes",
    "transferred": "is rescaled from another chip, or from a kernel that does like work",
    "analytical": "follows from the chip's specifications alone",
    "engine": "is the engine's time on the host, fitted to published runs",
    "observed": "was learned from measured steps or runs",
    "assumed": "rests on an assumed constant",
}
_ROUTERS_IN_WORDS = {
    "fewest_requests": "the replica with the fewest requests",
    "round_robin": "the next replica in turn",
    "prefix": "the replica that was last sent most of its prefix, unless that one is much busier",
    HARM_ROUTER: "the replica where it is forecast to cause and to suffer the least delay",
}


class _Pool(NamedTuple):
    name: str
    servers: Servers
    steps: StepLog


class _Part(NamedTuple):
    name: str
    source: str


def checked_report(report: PathOrName | None) -> Path | None:
    """Check that a report can be written to this path. Call it first, so that no work is lost."""
    if report is None:
        return None
    extras.require("train", "`report=`", "matplotlib")
    path = arguments.path("report", report)
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise UsageError(f"`report=` is {str(path)!r}; it must name a file that ends in .html")
    folder = next(parent for parent in path.resolve().parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise UsageError(f"`report=` is {str(path)!r}, but nothing can be written in {folder}")
    return path


def write_report(answer: Answer, figure: "Figure | None", path: Path) -> None:
    question = answer.question
    page = Page(f"Capacity plan for {question.subject.name or 'a model'}")
    page.lead(wording.verdict(answer.plan))
    if remarks := wording.remarks(answer.plan):
        page.paragraph(" ".join(remarks))
    _add_question(page, question)
    if leader := answer.leader:
        if figure:
            _add_curves(page, figure)
        _add_candidates(page, answer)
        _add_launch_lines(page, answer.plan.best)
        _add_memory_and_time(page, leader)
        _add_assumptions(page, answer, leader)
        _add_measurements(page, question, leader)
    page.paragraph(f"Written by opperf-ml {__version__}.")
    with replacing(path) as scratch:
        scratch.write_bytes(page.as_bytes())


def _add_question(page: Page, question: Question) -> None:
    page.heading("The question")
    page.bullets(_question_sentences(question))
    page.paragraph(_TERMS)


def _question_sentences(question: Question) -> Iterator[str]:
    chips = " or ".join(offer.chip.name for offer in question.offers)
    if question.seeks_highest_rate:
        yield f"What is the highest rate that {question.devices} x {chips} can serve?"
    else:
        at_most = f", of at most {question.devices}," if question.devices else ""
        yield f"How many devices of {chips}{at_most} does this traffic need?"
    yield from _traffic_sentences(question)
    targets = question.demand.targets
    limits = [
        f"a {name.removesuffix('_ms').upper()} within {target_ms:,g} ms"
        for name, target_ms in targets.settings_ms.items()
    ]
    if limits:
        yield f"{targets.percentile:g}% of the requests must have {', and as many '.join(limits)}."
    else:
        yield "There is no target for latency, so the fleet only has to keep up."
    for offer in question.offers:
        if offer.price:
            yield f"One {offer.chip.name} has a price of {offer.price:,.10g}."
    yield from _setting_sentences(question)


def _setting_sentences(question: Question) -> Iterator[str]:
    """What else the answer depends on, which a reader who did not ask the question cannot know."""
    defaults = asdict(DeploymentOptions())
    options = asdict(question.options)
    settings = {name: value for name, value in options.items() if value != defaults[name]}
    settings |= question.scope.fixed_degrees
    settings["memory_share"] = question.subject.memory_share
    if question.scope.max_batch_tokens:
        settings["max_batch_tokens"] = question.scope.max_batch_tokens
    if question.demand.speculative_tokens:
        settings["accept_length"] = question.demand.accept_length
    words = [f"{name.replace('_', ' ')} {value}" for name, value in settings.items()]
    yield f"These were held, and not searched: {', '.join(words)}."
    if question.scope.one_pool is Role.DECODE:
        yield "Prompts arrive already cached, so only the decode side is counted."
    if question.scope.two_pools:
        verb = "may" if question.scope.one_pool else "must"
        yield f"Prefill and decode {verb} have pools of their own."
    if question.deadlines:
        yield "The servers run opperf-ml's scheduler, which schedules by deadlines."
    if correction := question.subject.correction:
        yield f"Times are corrected by {Path(correction).name}."


def _traffic_sentences(question: Question) -> Iterator[str]:
    sample = question.demand.sample
    log = question.demand.load.arrivals
    if isinstance(log, str | os.PathLike):
        yield f"The requests are the {len(sample):,} of the log {Path(log).name}."
    for name, tokens in (("A prompt", sample.input_tokens), ("An answer", sample.output_tokens)):
        median = f"{np.median(tokens):,.0f}"
        spread = f" in the median, and at most {tokens.max():,}" if np.ptp(tokens) else ""
        yield f"{name} has {median} tokens{spread}."
    if question.rate:
        yield f"They arrive at random, {question.rate:g} a second."
    else:
        yield "They arrive at random." if question.devices else "They arrive at their logged times."


def _add_curves(page: Page, figure: "Figure") -> None:
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None})
    page.heading("Latency against rate")
    page.picture(svg.getvalue(), "The leader's TTFT and TPOT against the rate, with the targets")
    page.paragraph(
        "This is the leading fleet under the same requests, sent faster and slower. The dotted"
        " lines are the same fleet with every step at either end of its interval."
    )


def _add_candidates(page: Page, answer: Answer) -> None:
    page.heading("The leader and the runners-up")
    page.table(wording.table_rows(answer.plan))
    page.paragraph(wording.legend(answer.plan))


def _add_launch_lines(page: Page, best: list[FleetCandidate]) -> None:
    page.heading("Launch lines")
    page.bullets(best[0].launch_notes)
    if best[0].commands:
        page.code(wording.launch_script(best[0], is_whole=False))
    for place, candidate in enumerate(best, 1):
        if candidate.commands:
            summary = f"Candidate {place}, in full: {counted(len(candidate.commands), 'line')}"
            page.folded_code(summary, wording.launch_script(candidate, is_whole=True))


def _pools(leader: Proposal) -> list[_Pool]:
    fleet = leader.trial.fleet
    served = leader.trial.served
    if not (fleet.prefill and served.prefill_steps):
        return [_Pool("replica", fleet.servers, served.steps)]
    return [
        _Pool("prefill replica", fleet.prefill, served.prefill_steps),
        _Pool("decode replica", fleet.servers, served.steps),
    ]


def _add_memory_and_time(page: Page, leader: Proposal) -> None:
    page.heading("Where memory and time go")
    sources: set[str] = set()
    for pool in _pools(leader):
        memory = pool.servers.rules.memory
        sources.update(part.source for part in memory.parts)
        page.heading(f"Memory on one device of a {pool.name}", level=3)
        page.table([_memory_row(part) for part in memory.parts])
        page.paragraph(
            f"The cache holds {memory.kv_capacity_tokens:,} tokens. Running requests took"
            f" {pool.steps.mean_kv_share:.0%} of it on average, and {pool.steps.peak_kv_share:.0%}"
            " at most."
        )
        if shares := _time_shares(pool):
            page.heading(f"Time in a {pool.name}'s typical steps", level=3)
            rows = _time_rows(shares)
            page.table(rows)
            sources.update(row["source"] for row in rows)
    page.heading("What the sources mean", level=3)
    page.bullets(
        f"{source}: the figure {meaning}."
        for source, meaning in _SOURCES_IN_WORDS.items()
        if source in sources
    )


def _memory_row(part: MemoryPart) -> dict[str, str]:
    size = f"{part.size_bytes / GIB:.2f}"
    return {"kind": part.kind, "part": part.name, "GiB": size, "source": part.source}


def _time_shares(pool: _Pool) -> dict[_Part, float]:
    """Each part's share of the pool's busy time, the largest first."""
    busy_us = sum(kind.time_us for kind in pool.steps.kinds)
    shares: dict[_Part, float] = defaultdict(float)
    for kind in pool.steps.kinds:
        for part in pool.servers.step.breakdown(kind.typical_step):
            shares[_Part(part.name, part.source)] += part.share * kind.time_us / busy_us
    return dict(sorted(shares.items(), key=lambda item: -item[1]))


def _time_rows(shares: dict[_Part, float]) -> list[dict[str, str]]:
    shown = {part: share for part, share in shares.items() if abs(share) >= _LEAST_SHOWN_SHARE}
    rest = 1 - sum(shown.values())
    if abs(rest) >= _LEAST_SHOWN_SHARE:
        shown[_Part("all smaller parts", "")] = rest
    return [
        {"part": part.name, "share": f"{share:.0%}", "source": part.source}
        for part, share in shown.items()
    ]


def _add_assumptions(page: Page, answer: Answer, leader: Proposal) -> None:
    router = answer.question.router
    replica = _ROUTERS_IN_WORDS.get(router, f"the replica that the router {router} chooses")
    notes = [f"each request goes to {replica}, and no machine is kept spare"]
    notes += answer.plan.warnings
    unmeasured: dict[str, None] = {}
    for pool in _pools(leader):
        notes += [*pool.servers.step.assumptions, *pool.servers.rules.memory.assumptions]
        parts = _time_shares(pool)
        unmeasured |= {part.name: None for part in parts if part.source in UNMEASURED_SOURCES}
    page.heading("What is assumed or unmeasured")
    page.paragraph("No figure here was measured on this deployment: each comes from a simulation.")
    if unmeasured:
        page.paragraph(
            f"{leader.candidate.unmeasured_share:.0%} of the time is in parts that rest on no"
            f" measurement of {leader.candidate.hardware}: {', '.join(unmeasured)}."
        )
    page.bullets(_as_sentence(note) for note in dict.fromkeys(notes))


def _as_sentence(note: str) -> str:
    return note[0].upper() + note[1:].rstrip(".") + "."


def _add_measurements(page: Page, question: Question, leader: Proposal) -> None:
    page.heading("How to measure it")
    for measurement in measurements(question, leader):
        page.paragraph(measurement.purpose)
        page.code("\n".join(measurement.commands))
