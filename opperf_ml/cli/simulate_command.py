"""`opperf-ml simulate`."""

import argparse
from typing import Any

from opperf_ml.cli.flags import with_flags
from opperf_ml.cli.parsing import keywords, natural_int, positive_float, positive_int
from opperf_ml.cli.prefill_options import (
    PREFILL_FLAGS,
    add_prefill_arguments,
    naming_prefill_flags,
    prefill_pool_of,
)
from opperf_ml.cli.printing import report
from opperf_ml.cli.simulation_text import simulation_text
from opperf_ml.cli.step_options import add_chip_arguments, add_step_arguments, step_model_of
from opperf_ml.core.errors import UsageError
from opperf_ml.simulation.result import Simulation
from opperf_ml.simulation.routing import DEFAULT_ROUTER, ROUTERS
from opperf_ml.simulation.run import simulate
from opperf_ml.workflows._arguments import STEP_OPTIONS, check_table_out, checked_picture

_DEPLOYMENT_FLAGS = ("model", "hardware", "home", *STEP_OPTIONS, *PREFILL_FLAGS)
_RESULT_FLAGS = ("good_ttft_ms", "good_tpot_ms", "out", "plot")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_step_arguments(parser)
    add_chip_arguments(parser)
    add_serving_arguments(parser)
    _add_load_arguments(parser)
    _add_fleet_arguments(parser)
    _add_scheduling_arguments(parser)
    _add_target_arguments(parser)
    add_prefill_arguments(parser)
    _add_result_arguments(parser)


def add_serving_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags that `simulate` shares with `plan`."""
    add = parser.add_argument
    add("--input-tokens", type=positive_int, help="of each request")
    add("--output-tokens", type=positive_int)
    add(
        "--output-spread",
        type=float,
        metavar="SHARE",
        help="answers vary by up to this (default: 0; in a plan, 0.2)",
    )
    add("--max-batch-tokens", type=positive_int, help="a step's token budget (default: 8,192)")
    add(
        "--accept-length",
        type=positive_float,
        help="the tokens that a request gains in a step (default: 1)",
    )
    add(
        "--decode-only",
        action="store_true",
        help="prompts arrive cached, as on the decode side of a split",
    )
    add(
        "--memory-share",
        type=positive_float,
        help="of each device, for the engine (default: the engine's)",
    )
    parser.set_defaults(engine="vllm")


def _add_load_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "the load", "It is one replica's, unless --replicas or a prefill pool is given."
    ).add_argument
    add("--concurrency", type=positive_int, metavar="N", help="a closed loop of this many requests")
    add("--rate", type=positive_float, help="Poisson arrivals, this many a second")
    add(
        "--arrivals",
        metavar="FILE",
        help="a request log. With --concurrency or --rate, its times are not used",
    )
    add(
        "--requests",
        type=positive_int,
        metavar="N",
        help="in all (default: the whole log, 4 for each one in flight, or 1,000)",
    )
    add(
        "--warmup-requests",
        type=natural_int,
        metavar="N",
        help="leave the first N out of the latencies",
    )
    add("--seed", type=natural_int, help="of all that is drawn at random (default: 0)")


def _add_fleet_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the fleet").add_argument
    add("--replicas", type=positive_int, metavar="N", help="counting every data-parallel rank")
    add(
        "--router",
        metavar="NAME",
        help=f"what chooses a request's replica: {', '.join(ROUTERS)} (default: {DEFAULT_ROUTER})",
    )


def _add_scheduling_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "scheduling", "What is not given comes from --command, or else is the default."
    ).add_argument
    add(
        "--max-requests",
        type=positive_int,
        metavar="N",
        help="the most that one replica runs at once (default: 256, or its concurrency)",
    )
    add(
        "--chunked-prefill",
        action=argparse.BooleanOptionalAction,
        help="cut prompts over several steps (default: yes; under trtllm, only if one needs it)",
    )
    add(
        "--prefix-caching",
        action=argparse.BooleanOptionalAction,
        help="look a prompt's start up in the cache (default: yes)",
    )
    add(
        "--async-scheduling",
        action=argparse.BooleanOptionalAction,
        help="choose each batch while the one before it runs (default: yes)",
    )


def _add_target_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "scheduling for targets", "These are the settings of the vLLM adapter."
    ).add_argument
    add(
        "--ttft-ms",
        type=positive_float,
        metavar="MS",
        help="each request's target for its first token, unless the log gives it one",
    )
    add(
        "--tpot-ms",
        type=positive_float,
        metavar="MS",
        help="likewise for the mean time of each later token",
    )
    add(
        "--deadlines",
        action=argparse.BooleanOptionalAction,
        help="schedule for the targets, or only count them (default: yes, with either flag above)",
    )
    add(
        "--max-wait-ms",
        type=positive_float,
        metavar="MS",
        help="how long a late prompt gives way to others (default: 60,000)",
    )
    add(
        "--target-ms",
        type=positive_float,
        help="size prefill to this step time, which bounds the gap between tokens",
    )
    add(
        "--quantile",
        type=float,
        help="the share of steps that are to meet the target (default: 0.95)",
    )


def _add_result_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the results").add_argument
    add(
        "--good-ttft-ms",
        type=positive_float,
        metavar="MS",
        help="report the share of the requests that have their first token within this",
    )
    add(
        "--good-tpot-ms",
        type=positive_float,
        metavar="MS",
        help="likewise for the mean time of each later token. With both, a request must meet both",
    )
    add("--out", metavar="FILE", help="write each request's times, as CSV or Parquet")
    add("--plot", metavar="FILE", help="draw each request's TTFT and TPOT, as PNG, SVG or PDF")


def run(args: argparse.Namespace) -> None:
    _check_result_flags(args)
    step = step_model_of(args)
    settings = keywords(args, *_DEPLOYMENT_FLAGS, *_RESULT_FLAGS)
    with naming_prefill_flags():
        prefill = prefill_pool_of(args, step)
        simulation = simulate(step, prefill=prefill, **settings)

    targets = {"ttft_ms": args.good_ttft_ms, "tpot_ms": args.good_tpot_ms}
    has_targets = any(targets.values()) or "ttft_target_us" in simulation.per_request
    good_share = simulation.good_share(**targets) if has_targets else None
    text = simulation_text(args, step, prefill, simulation, good_share)
    report(args, _as_json(simulation, good_share), text)
    if args.out is not None:
        simulation.save_requests(args.out)
    if args.plot is not None:
        ttft_ms = args.good_ttft_ms or args.ttft_ms
        tpot_ms = args.good_tpot_ms or args.tpot_ms
        simulation.plot(args.plot, ttft_ms=ttft_ms, tpot_ms=tpot_ms)


def _check_result_flags(args: argparse.Namespace) -> None:
    """Refuse them before the run, so that no work is lost."""
    checked_picture(args.plot)
    if args.good_ttft_ms and args.decode_only:
        raise UsageError("with `decode_only=` there is no TTFT, so it takes no `good_ttft_ms=`")
    if args.out is not None:
        check_table_out(args.out, source=args.arrivals)


def _as_json(simulation: Simulation, good_share: float | None) -> dict[str, Any]:
    attributes = dict(vars(simulation))
    del attributes["per_request"]
    attributes["warnings"] = [with_flags(warning) for warning in simulation.warnings]
    attributes["good_share"] = good_share
    return attributes
