"""`plan`'s arguments, and which of its two searches they ask for."""

from collections.abc import Sequence
from typing import Any

from opperf_ml.core import arguments
from opperf_ml.core.files import PathOrName
from opperf_ml.llm.config import GivenConfig
from opperf_ml.simulation.loads import GivenTable
from opperf_ml.workflows._arguments import STEP_OPTIONS, checked_picture
from opperf_ml.workflows._plan.closed_loop import closed_loop_planner, draw_frontier
from opperf_ml.workflows._plan.curves import latency_figure, save_figure
from opperf_ml.workflows._plan.fleet import size_fleet
from opperf_ml.workflows._plan.keywords import Keywords
from opperf_ml.workflows._plan.question import question_of
from opperf_ml.workflows._plan.report import checked_report, write_report
from opperf_ml.workflows._plan.results import FleetPlan, Plan
from opperf_ml.workflows._plan.subject import Subject, subject_of


def plan(
    model: GivenConfig | None = None,
    *,
    devices: int | None = None,
    input_tokens: int | None = None,
    output_tokens: int | None = None,
    rate: float | None = None,
    arrivals: GivenTable | None = None,
    hardware: PathOrName | Sequence[PathOrName] | None = None,
    price: float | Sequence[float] | None = None,
    ttft_ms: float | None = None,
    tpot_ms: float | None = None,
    percentile: float | None = None,
    split: str | None = None,
    deadlines: bool | None = None,
    router: str | None = None,
    requests: int | None = None,
    seed: int | None = None,
    output_spread: float | None = None,
    max_batch_tokens: int | None = None,
    accept_length: float = 1.0,
    decode_only: bool = False,
    memory_share: float | None = None,
    plot: PathOrName | None = None,
    report: PathOrName | None = None,
    home: PathOrName | None = None,
    **step_options: Any,
) -> Plan:
    """Find the fewest devices for some traffic, or the most that given devices can serve.

    With `rate`, `arrivals` or `percentile`, the plan is for *traffic*: requests come at their own
    times, and a percentile of them has to meet the targets. It finds the fewest devices, or, with
    `devices` and no `rate`, the highest rate.

    With none of the three, each split of `devices` is simulated as a closed loop, up to the highest
    concurrency that meets the limits, and ranked by output tokens a second.

    Args:
        model: The model's Hugging Face config: a file, its folder, a cached id, or a dict.
        devices: How many there are. Some may be left idle. On an A3, count dies.
        input_tokens: The length of each prompt, if there is no `arrivals`.
        output_tokens: The mean length of an answer, if there is no `arrivals`.
        rate: Poisson arrivals, this many a second for the whole fleet.
        arrivals: A request log, as for `simulate`. With `rate` or `devices`, its times are not
            used.
        hardware: The chip's name or profile, as for `StepModel`. For traffic, it may be a list.
        price: The price of one device of each chip, in any unit. Fleets are then ranked by it.
        ttft_ms: The target for the time to the first token: its percentile for traffic, and its
            median in a closed loop. By default there is none.
        tpot_ms: The target for a request's mean time for each later token: its percentile for
            traffic, and its mean in a closed loop. By default there is none.
        percentile: The share of the requests, in percent, that has to meet each target. For traffic
            it is 99 by default.
        split: Whether prefill and decode get pools of their own: "no" (the default), "yes", or
            "both" to try each way.
        deadlines: Size for opperf-ml's scheduler, and compare that with the engine's own.
        router: What chooses each request's replica, as for `simulate`.
        requests: How many to simulate. By default all of `arrivals`, or enough to settle.
        seed: Of all that is drawn at random. By default, 0.
        output_spread: Answers are longer or shorter by up to this share of their length. By default
            it is 0.2, or 0 with `arrivals`.
        max_batch_tokens: The most new tokens in a step. For traffic it is searched by default. In a
            closed loop it is the command's, or 8,192.
        accept_length: The tokens that a request gains in a step, with `speculative_tokens`.
        decode_only: Prompts arrive already cached, as on the decode side of a split deployment.
        memory_share: The share of each device's memory that the engine may use. By default the
            command's, or 0.9.
        plot: A .png, .svg or .pdf file. For traffic it shows latency against rate, and for a closed
            loop, throughput against each user's speed.
        report: An .html file to write, with the answer for traffic and all that it rests on.
        home: The folder of stored measurements and models.
        **step_options: `StepModel`'s keywords. `engine` is "vllm" by default. For traffic, any of
            `tp`, `ep`, `pp` and `dcp` is held as given. `command`, a `vllm serve` line, gives the
            model and the options, but not the split or the limits on requests. `correction`, such
            as `fit_runs` saves, is carried to each split.

    Returns:
        The splits that meet the targets, the best first, or the reason why none does. For traffic
        it is a `FleetPlan`.

    Raises:
        UsageError: An argument is invalid.
        ConfigError: The model's config cannot be read, or its architecture is not covered.
        DataError: `arrivals` cannot be read.

    Example:
        >>> from opperf_ml import workflows
        >>> result = workflows.plan(
        ...     "examples/small-model",
        ...     hardware="ascend-910b2",
        ...     rate=2,
        ...     input_tokens=512,
        ...     output_tokens=16,
        ...     tpot_ms=50,
        ...     tp=1,
        ... )
        >>> leader = result.best[0]
        >>> leader.devices, leader.tpot_us <= 50_000
        (1, True)
    """
    arguments.known_keywords(step_options, STEP_OPTIONS, plan)
    subject = subject_of(model, step_options, memory_share, home)
    given = Keywords(
        devices=devices,
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        rate=rate,
        arrivals=arrivals,
        hardware=hardware,
        price=price,
        ttft_ms=ttft_ms,
        tpot_ms=tpot_ms,
        percentile=percentile,
        split=split,
        deadlines=deadlines,
        router=router,
        requests=requests,
        seed=seed,
        output_spread=output_spread,
        max_batch_tokens=max_batch_tokens,
        accept_length=accept_length,
        decode_only=decode_only,
        plot=plot,
        report=report,
    )
    if given.is_for_traffic:
        return _plan_for_traffic(subject, given)
    return _plan_a_closed_loop(subject, given)


def _plan_for_traffic(subject: Subject, given: Keywords) -> FleetPlan:
    picture = checked_picture(given.plot)
    page = checked_report(given.report)
    answer = size_fleet(question_of(subject, given))
    figure = latency_figure(answer) if picture or page else None
    if picture:
        save_figure(figure, picture)
    if page:
        write_report(answer, figure, page)
    return answer.plan


def _plan_a_closed_loop(subject: Subject, given: Keywords) -> Plan:
    picture = checked_picture(given.plot)
    result = closed_loop_planner(subject, given).plan()
    if picture and result.candidates:
        draw_frontier(result, picture)
    return result
