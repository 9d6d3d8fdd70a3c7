"""`opperf-ml simulate`."""

import argparse

from opperf_ml.cli.parsing import keywords, natural_int, positive_float, positive_int
from opperf_ml.cli.printing import columns, paragraphs, report
from opperf_ml.cli.step_options import add_chip_arguments, add_step_arguments, step_model_of
from opperf_ml.llm.memory import MEMORY_SHARE
from opperf_ml.simulation.result import Simulation
from opperf_ml.simulation.run import simulate
from opperf_ml.workflows._arguments import STEP_OPTIONS

# The attribute of a `Simulation` that each row of times shows.
_TIME_ROWS = {
    "mean TTFT": "mean_ttft_us",
    "median TTFT": "median_ttft_us",
    "p99 TTFT": "p99_ttft_us",
    "mean TPOT": "mean_tpot_us",
    "median TPOT": "median_tpot_us",
    "p99 TPOT": "p99_tpot_us",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_step_arguments(parser)
    add_chip_arguments(parser)
    add_serving_arguments(parser)
    _add_load_arguments(parser)
    _add_scheduling_arguments(parser)
    parser.add_argument("--seed", type=natural_int)


def _add_load_arguments(parser: argparse.ArgumentParser) -> None:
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


def _add_scheduling_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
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
        help=f"of each device, for the engine (default: {MEMORY_SHARE})",
    )
    parser.set_defaults(engine="vllm")


def run(args: argparse.Namespace) -> None:
    step = step_model_of(args)
    load = keywords(args, *STEP_OPTIONS, "model", "hardware", "home")
    simulation = simulate(step, **load)
    title = f"{simulation.requests:,} requests on one replica of {step!r}"
    report(args, simulation, paragraphs(title, _table(simulation), _notes(simulation)))


def _table(simulation: Simulation) -> str:
    rows = [("", "predicted", "90% interval")]
    for label, attribute in _TIME_ROWS.items():
        time_ms = getattr(simulation, attribute) / 1000
        fast_ms = getattr(simulation.fast, attribute) / 1000
        slow_ms = getattr(simulation.slow, attribute) / 1000
        rows.append((label, f"{time_ms:,.1f} ms", f"{fast_ms:,.1f} to {slow_ms:,.1f}"))
    rate = simulation.output_tokens_per_s
    low = simulation.slow.output_tokens_per_s
    high = simulation.fast.output_tokens_per_s
    rows.append(("output tokens", f"{rate:,.0f} a second", f"{low:,.0f} to {high:,.0f}"))
    return columns(rows)


def _notes(simulation: Simulation) -> str:
    notes = [f"{simulation.steps:,} steps and {simulation.preemptions:,} preemptions."]
    if simulation.late_share:
        notes.append(f"{simulation.late_share:.1%} of the steps miss the target.")
    notes.append(
        f"{simulation.unmeasured_share:.0%} of the time is in operators not measured on this chip."
    )
    return " ".join(notes)
