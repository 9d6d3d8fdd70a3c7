"""`opperf-ml plan`."""

import argparse
import logging

from opperf_ml.cli.flags import with_flags
from opperf_ml.cli.parsing import keywords, natural_int, positive_float, positive_int
from opperf_ml.cli.printing import columns, paragraphs, report
from opperf_ml.cli.simulate_command import add_serving_arguments
from opperf_ml.cli.step_options import add_model_arguments, add_options
from opperf_ml.workflows._plan import wording
from opperf_ml.workflows._plan.entry import plan
from opperf_ml.workflows._plan.results import Candidate, FleetPlan, Plan

log = logging.getLogger(__name__)

_MOST_SHOWN = 5
_NOTHING_QUALIFIES = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_options(parser, ["dtype"])
    add_serving_arguments(parser)
    add = parser.add_argument
    add(
        "--hardware",
        nargs="+",
        action="extend",
        help="a chip's name or profile (default: as in `predict`). For traffic, one or several",
    )
    add("--devices", type=positive_int, help="how many there are; on an A3, dies")
    add("--ttft-ms", type=positive_float, help="the target for the time to the first token")
    add("--tpot-ms", type=positive_float, help="the target for the mean time of each later token")
    add("--correction", metavar="FILE", help="a saved correction, such as `fit-runs` writes")
    add(
        "--plot",
        metavar="FILE",
        help="draw latency against rate, or a closed loop's throughput against each user's speed",
    )
    _add_traffic_arguments(parser)
    parser.epilog = "It exits with 1 if nothing meets the targets."


def _add_traffic_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "traffic",
        "With --rate, --arrivals or --percentile, it finds the fewest devices, or with --devices"
        " and no --rate, the highest rate. With none of the three, it ranks closed loops on"
        " --devices, by median TTFT and mean TPOT. --tp, --ep and --pp are searched unless given.",
    )
    add = group.add_argument
    add("--rate", type=positive_float, help="Poisson arrivals a second, for the whole fleet")
    add(
        "--arrivals",
        metavar="FILE",
        help="a request log. With --rate or --devices, its times are not used",
    )
    add(
        "--percentile",
        type=positive_float,
        metavar="P",
        help="of the requests that must meet each target (default: 99)",
    )
    add(
        "--split",
        metavar="no|yes|both",
        help="whether prefill and decode get pools of their own (default: no)",
    )
    add(
        "--price",
        type=positive_float,
        nargs="+",
        action="extend",
        help="of one device, for each --hardware in turn",
    )
    add(
        "--deadlines",
        action="store_true",
        default=None,
        help="size for opperf-ml's scheduler, and say what it saves",
    )
    add("--router", metavar="NAME", help="what chooses a request's replica, as in `simulate`")
    add(
        "--requests",
        type=positive_int,
        metavar="N",
        help="to simulate (default: the whole log, or enough to settle)",
    )
    add("--seed", type=natural_int, help="of all that is drawn at random (default: 0)")
    add("--report", metavar="FILE", help="write the answer and all that it rests on, as HTML")
    add_options(group, ["tp", "ep", "pp", "dcp"])


def run(args: argparse.Namespace) -> int:
    result = plan(hardware=_chips(args), **keywords(args, "hardware"))
    if not result.best:
        report(args, result, with_flags(f"Nothing qualifies. {result.failure}."))
        return _NOTHING_QUALIFIES
    text = _fleet_text(result) if isinstance(result, FleetPlan) else _closed_loop_text(result)
    report(args, result, text)
    return 0


def _chips(args: argparse.Namespace) -> list[str]:
    """For a closed loop, a flag that is given again replaces the earlier one, as released."""
    chips: list[str] = args.hardware or []
    if len(chips) < 2 or args.rate or args.arrivals or args.percentile:
        return chips
    log.warning("warning: a closed loop is planned for one chip, so only %s is used", chips[-1])
    return chips[-1:]


def _fleet_text(result: FleetPlan) -> str:
    answer = "\n".join([wording.verdict(result), *wording.remarks(result)])
    table = _table(wording.table_rows(result))
    return paragraphs(answer, table, wording.legend(result), _launch_text(result.best[0]))


def _closed_loop_text(result: Plan) -> str:
    shown = enumerate(result.best[:_MOST_SHOWN], 1)
    table = _table([_closed_loop_row(place, candidate) for place, candidate in shown])
    return paragraphs(table, _closed_loop_notes(result), _launch_text(result.best[0]))


def _table(rows: list[dict[str, str]]) -> str:
    return columns([list(rows[0]), *(list(row.values()) for row in rows)])


def _launch_text(leader: Candidate) -> str:
    script = wording.launch_script(leader, is_whole=False)
    heading = "To start the first (--json has every line of each):" if script else ""
    return paragraphs(heading, script, "\n".join(leader.launch_notes))


def _closed_loop_row(place: int, candidate: Candidate) -> dict[str, str]:
    """Return a candidate's cells, by their headings."""
    low = candidate.low_tokens_per_s_per_device
    high = candidate.high_tokens_per_s_per_device
    return {
        "": str(place),
        "tp": str(candidate.tp),
        "ep": str(candidate.ep),
        "replicas": str(candidate.replicas),
        "concurrency/replica": str(candidate.concurrency),
        "tokens/s/device": f"{candidate.tokens_per_s_per_device:,.1f}",
        "90% interval": f"{low:,.0f} to {high:,.0f}",
        "median TTFT ms": f"{candidate.ttft_us / 1000:,.0f}",
        "mean TPOT ms": f"{candidate.tpot_us / 1000:,.1f}",
        "unmeasured": f"{candidate.unmeasured_share:.0%}",
    }


def _closed_loop_notes(result: Plan) -> str:
    notes = [
        "These are closed loops. Requests that come at random wait far longer at the same rate: to"
        " plan for them, add --percentile 99."
    ]
    if idle := result.devices - result.best[0].devices:
        notes.append(f"The first leaves {idle} of the devices idle, and its figures count them.")
    if result.tied > 1:
        notes.append(
            f"The first {result.tied} are within each other's intervals: measure before choosing."
        )
    if result.do_not_fit:
        notes.append(f"Splits that do not fit in memory: {len(result.do_not_fit)}.")
    return "\n".join(notes)
