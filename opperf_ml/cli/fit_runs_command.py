"""`opperf-ml fit-runs`."""

import argparse

from opperf_ml.cli.flags import with_flags
from opperf_ml.cli.parsing import keywords, positive_float, positive_int
from opperf_ml.cli.printing import columns, paragraphs, report
from opperf_ml.cli.step_options import add_chip_arguments, add_deployment_arguments, step_model_of
from opperf_ml.workflows._fit_runs.entry import SERVER_SETTINGS, fit_and_report
from opperf_ml.workflows._fit_runs.report import FittedLatency


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "results", nargs="+", metavar="FILE", help="what `vllm bench serve` saved or printed"
    )
    parser.add_argument("--out", metavar="FILE", help="save the correction, for --correction")
    add_deployment_arguments(parser)
    add_chip_arguments(parser)
    _add_server_arguments(parser)
    parser.set_defaults(engine="vllm", correction=None)


def _add_server_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "the server that was measured",
        "These are as in `simulate`. What is not given comes from --command, or is the default.",
    ).add_argument
    switch = argparse.BooleanOptionalAction
    add("--replicas", type=positive_int, metavar="N", help="counting every data-parallel rank")
    add("--router", metavar="NAME", help="what chose a request's replica")
    add("--max-batch-tokens", type=positive_int, metavar="N", help="a step's token budget")
    add("--max-requests", type=positive_int, metavar="N", help="that one replica ran at once")
    add("--memory-share", type=positive_float, help="of each device, for the engine")
    add("--chunked-prefill", action=switch, help="prompts were cut over several steps")
    add("--prefix-caching", action=switch, help="a prompt's start was looked up in the cache")
    add("--async-scheduling", action=switch, help="each batch was chosen ahead")
    add(
        "--accept-length",
        type=positive_float,
        help="the tokens that a request gained in a step, where a result does not say",
    )


def run(args: argparse.Namespace) -> None:
    settings = {name: value for name, value in keywords(args).items() if name in SERVER_SETTINGS}
    fitted = fit_and_report(step_model_of(args), args.results, args.out, settings)
    result = {
        "latencies": fitted.latencies,
        "assumptions": fitted.assumptions,
        "warnings": [with_flags(warning) for warning in fitted.warnings],
        "out": args.out,
    }
    table = columns(
        [("run", "mean", "measured ms", "before the fit", "after"), *map(_row, fitted.latencies)]
    )
    assumptions = "\n".join(f"Assumed: {assumption}." for assumption in fitted.assumptions)
    saved = f"Saved {args.out}." if args.out else "Nothing was saved, since there is no --out."
    report(args, result, paragraphs(table, assumptions, saved))


def _row(latency: FittedLatency) -> tuple[str, ...]:
    return (
        latency.run,
        latency.latency if latency.is_fitted else f"{latency.latency} (not fitted)",
        f"{latency.measured_us / 1000:,.1f}",
        _against(latency.before_us, latency.measured_us),
        _against(latency.after_us, latency.measured_us),
    )


def _against(simulated_us: float, measured_us: float) -> str:
    return f"{simulated_us / 1000:,.1f} ({round(100 * (simulated_us / measured_us - 1)):+}%)"
