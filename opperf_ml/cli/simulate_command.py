"""`opperf-ml simulate`."""

import argparse
from typing import Any

from opperf_ml.cli.shared import (
    columns,
    keywords,
    natural_int,
    positive_float,
    positive_int,
    report,
)
from opperf_ml.cli.step_options import add_chip_arguments, add_step_arguments, step_model_of
from opperf_ml.llm.memory import MEMORY_SHARE
from opperf_ml.simulation.run import Simulation, simulate
from opperf_ml.workflows._arguments import STEP_OPTIONS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_step_arguments(parser)
    add_chip_arguments(parser)
    add_serving_arguments(parser)
    add = parser.add_argument
    add(
        "--concurrency",
        type=positive_int,
        help="a closed loop of this many requests, for one replica",
    )
    add("--rate", type=positive_float, help="Poisson arrivals, this many a second")
    add("--arrivals", metavar="FILE", help="a table of arrival_s, input_tokens and output_tokens")
    add(
        "--requests", type=positive_int, help="in all (default: 4 for each one in flight, or 1,000)"
    )
    add(
        "--max-requests",
        type=positive_int,
        help="the most that run at once (default: 256, or the concurrency)",
    )
    add(
        "--target-ms",
        type=positive_float,
        help="size prefill to this step time, as the vLLM adapter does",
    )
    add(
        "--quantile",
        type=float,
        help="the share of steps that are to meet the target (default: 0.95)",
    )
    add("--seed", type=natural_int)


def add_serving_arguments(parser: argparse.ArgumentParser) -> None:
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
        help=f"of each device, for the engine (default: {MEMORY_SHARE})",
    )
    parser.set_defaults(engine="vllm")


def run(args: argparse.Namespace) -> None:
    step = step_model_of(args)
    load: dict[str, Any] = keywords(
        args, *STEP_OPTIONS, "model", "hardware", "home", "memory_share"
    )
    done = simulate(
        step, memory=step.memory(memory_share=args.memory_share or MEMORY_SHARE), **load
    )
    report(args, done, f"{done.requests:,} requests on one replica of {step!r}\n\n{_text(done)}")


def _text(done: Simulation) -> str:
    rows = [("", "predicted", "90% interval")]
    for time in ("ttft", "tpot"):
        for figure in ("mean", "median", "p99"):
            fast, own, slow = (
                getattr(each, f"{figure}_{time}_us") / 1000 for each in (done.fast, done, done.slow)
            )
            rows.append(
                (f"{figure} {time.upper()}", f"{own:,.1f} ms", f"{fast:,.1f} to {slow:,.1f}")
            )
    low, own, high = (each.output_tokens_per_s for each in (done.slow, done, done.fast))
    rows.append(("output tokens", f"{own:,.0f} a second", f"{low:,.0f} to {high:,.0f}"))
    notes = f"{done.steps:,} steps and {done.preemptions:,} preemptions."
    notes += f" {done.late_share:.1%} of the steps miss the target." if done.late_share else ""
    return f"{columns(rows)}\n\n{notes} {done.unmeasured_share:.0%} of the time is in operators not measured on this chip."
