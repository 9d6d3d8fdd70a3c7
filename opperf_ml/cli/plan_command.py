"""`opperf-ml plan`."""

import argparse
from collections.abc import Sequence

from opperf_ml.cli.shared import columns, keywords, positive_float, positive_int, report
from opperf_ml.cli.simulate_command import add_serving_arguments
from opperf_ml.cli.step_options import add_chip_arguments, add_model_arguments
from opperf_ml.workflows import plan
from opperf_ml.workflows._plan import Plan

_SHOWN = 5
_LENGTHS = ("input_tokens", "output_tokens")
_HEADINGS = (
    *("", "tp", "ep", "replicas", "concurrency"),
    *("tokens/s/device", "90% interval", "TTFT ms", "TPOT ms", "unmeasured"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_chip_arguments(parser)
    add_serving_arguments(parser)
    add = parser.add_argument
    add("--devices", type=positive_int, required=True, help="how many there are; on an A3, dies")
    add("--ttft-ms", type=positive_float, help="the limit on the median time to the first token")
    add("--tpot-ms", type=positive_float, help="the limit on the mean time for each later token")
    add("--plot", metavar="FILE", help="draw throughput against each user's speed")
    parser.epilog = "It exits with 1 if nothing meets the limits."


def run(args: argparse.Namespace) -> int:
    done = plan(
        input_tokens=args.input_tokens,
        output_tokens=args.output_tokens,
        **keywords(args, *_LENGTHS),
    )
    report(args, done, _text(done) if done.best else f"Nothing qualifies. {done.failure}.")
    return 0 if done.best else 1


def _text(done: Plan) -> str:
    rows: list[Sequence[object]] = [_HEADINGS]
    commands = []
    for place, each in enumerate(done.best[:_SHOWN], 1):
        interval = (
            f"{each.low_tokens_per_s_per_device:,.0f} to {each.high_tokens_per_s_per_device:,.0f}"
        )
        times = f"{each.ttft_us / 1000:,.0f}", f"{each.tpot_us / 1000:,.1f}"
        split = each.tp, each.ep, each.replicas, each.concurrency
        rows.append(
            (
                place,
                *split,
                f"{each.tokens_per_s_per_device:,.1f}",
                interval,
                *times,
                f"{each.unmeasured_share:.0%}",
            )
        )
        commands.append(f"{place}  {each.servers} x vllm serve MODEL {each.flags}")
    notes = (
        [f"The first {done.tied} are within each other's intervals: measure before choosing."]
        if done.tied > 1
        else []
    )
    notes += (
        [f"Splits that do not fit in memory: {len(done.do_not_fit)}."] if done.do_not_fit else []
    )
    return "\n\n".join(filter(None, (columns(rows), "\n".join(commands), " ".join(notes))))
