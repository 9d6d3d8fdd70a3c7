"""`opperf-ml plan`."""

import argparse

from opperf_ml.cli.parsing import keywords, positive_float, positive_int
from opperf_ml.cli.printing import columns, paragraphs, report
from opperf_ml.cli.simulate_command import add_serving_arguments
from opperf_ml.cli.step_options import add_chip_arguments, add_model_arguments
from opperf_ml.workflows._plan import Candidate, Plan, plan

_MOST_SHOWN = 5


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
    # The lengths are passed even when they are missing, so that `plan` asks for them in one line.
    result = plan(
        input_tokens=args.input_tokens,
        output_tokens=args.output_tokens,
        **keywords(args, "input_tokens", "output_tokens"),
    )
    if not result.best:
        report(args, result, f"Nothing qualifies. {result.failure}.")
        return 1
    report(args, result, _text(result))
    return 0


def _text(result: Plan) -> str:
    rows = []
    commands = []
    for place, candidate in enumerate(result.best[:_MOST_SHOWN], 1):
        rows.append(_row(place, candidate))
        commands.append(f"{place}  {candidate.servers} x vllm serve MODEL {candidate.flags}")
    headings = list(rows[0])
    table = columns([headings, *(list(row.values()) for row in rows)])
    return paragraphs(table, "\n".join(commands), _notes(result))


def _row(place: int, candidate: Candidate) -> dict[str, object]:
    """Return a candidate's cells, by their headings."""
    low = candidate.low_tokens_per_s_per_device
    high = candidate.high_tokens_per_s_per_device
    return {
        "": place,
        "tp": candidate.tp,
        "ep": candidate.ep,
        "replicas": candidate.replicas,
        "concurrency": candidate.concurrency,
        "tokens/s/device": f"{candidate.tokens_per_s_per_device:,.1f}",
        "90% interval": f"{low:,.0f} to {high:,.0f}",
        "TTFT ms": f"{candidate.ttft_us / 1000:,.0f}",
        "TPOT ms": f"{candidate.tpot_us / 1000:,.1f}",
        "unmeasured": f"{candidate.unmeasured_share:.0%}",
    }


def _notes(result: Plan) -> str:
    notes = []
    if result.tied > 1:
        notes.append(
            f"The first {result.tied} are within each other's intervals: measure before choosing."
        )
    if result.do_not_fit:
        notes.append(f"Splits that do not fit in memory: {len(result.do_not_fit)}.")
    return " ".join(notes)
