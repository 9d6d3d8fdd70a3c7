"""A plan for traffic in words and table cells, for both the command and the report."""

from itertools import groupby

from opperf_ml.core.errors import counted
from opperf_ml.simulation.sizing.choices import Split
from opperf_ml.workflows._plan.results import Candidate, FleetCandidate, FleetPlan, PrefillPool

_FIRST_LINES = 2


def verdict(plan: FleetPlan) -> str:
    """The answer, in one sentence."""
    if not plan.best:
        return f"Nothing qualifies. {plan.failure}."
    leader = plan.best[0]
    fleet = f"{leader.devices:,} x {leader.hardware} in {counted(leader.machines, 'machine')}"
    if plan.goal == "highest_rate":
        claim = "The highest rate for the price" if leader.price else "The highest rate"
        return f"{claim} is {leader.rate:g} requests a second, on {fleet}."
    rate = f"{leader.rate:,.0f}" if leader.rate >= 100 else f"{leader.rate:.3g}"
    traffic = f"{rate} requests a second" if leader.rate else "this burst"
    return f"The {'cheapest' if leader.price else 'smallest'} fleet for {traffic} is {fleet}."


def remarks(plan: FleetPlan) -> list[str]:
    """What goes with the verdict: its interval, its rivals, and what the scheduler gains."""
    if not plan.best:
        return []
    sentences = [_interval(plan), _idle(plan), _ties(plan), _gain(plan)]
    return [sentence for sentence in sentences if sentence]


def table_rows(plan: FleetPlan) -> list[dict[str, str]]:
    """Each candidate's cells, by their headings. A prefill pool gets a row below its fleet's."""
    rows = []
    for place, candidate in enumerate(plan.best, 1):
        row = {"": str(place), **_fleet_cells(plan, candidate)}
        if candidate.prefill:
            rows.append(row | _pool_cells(candidate.prefill, "prefill: "))
            rows.append(dict.fromkeys(row, "") | _pool_cells(candidate, "decode: "))
        else:
            rows.append(row | _pool_cells(candidate))
    return rows


def legend(plan: FleetPlan) -> str:
    return (
        "Devices, machines, rates and latencies are the whole fleet's, and the budget (tokens in a"
        " step) and the limit (running requests) are one replica's. The figures are simulated, on"
        f" {counted(plan.requests, 'request')}."
    )


def launch_script(candidate: Candidate, is_whole: bool) -> str:
    """Its lines, each under a comment that says where it runs. A part has each pool's first few."""
    blocks = []
    lines = zip(
        candidate.command_roles, candidate.command_machines, candidate.commands, strict=True
    )
    for role, of_role in groupby(lines, key=lambda line: line[0]):
        pool = list(of_role)
        shown = pool if is_whole else pool[:_FIRST_LINES]
        pool_name = "" if role == "whole" else f", {role}"
        blocks += [f"# machine {machine}{pool_name}\n{command}" for _, machine, command in shown]
        if left_out := len(pool) - len(shown):
            blocks.append(f"# and {counted(left_out, 'more line')}, for other devices{pool_name}")
    return "\n".join(blocks)


def _interval(plan: FleetPlan) -> str:
    leader = plan.best[0]
    opening = "At the slow end of the 90% interval of its steps,"
    if leader.slow_devices is None:
        return f"{opening} no fleet with this split and budget meets the targets."
    if plan.goal == "highest_rate":
        return (
            f"{opening} it serves {leader.slow_rate:g}, and at the fast end {leader.fast_rate:g}."
        )
    return (
        f"{opening} it takes {leader.slow_devices:,}, and at the fast end {leader.fast_devices:,}."
    )


def _idle(plan: FleetPlan) -> str:
    idle = plan.devices - plan.best[0].devices
    return f"It leaves {counted(idle, 'device')} idle." if idle else ""


def _ties(plan: FleetPlan) -> str:
    if plan.tied < 2:
        return ""
    return (
        f"The first {plan.tied} cannot be told apart within that interval: measure before choosing."
    )


def _gain(plan: FleetPlan) -> str:
    stock = plan.stock
    if not stock:
        return ""
    opening = "Under the engine's own scheduler,"
    if plan.saved_devices is None:
        return f"{opening} the highest rate is {stock.rate:g}."
    saving = counted(plan.saved_devices, "device") if plan.saved_devices > 0 else "nothing"
    return f"{opening} it takes {stock.devices:,}, so scheduling by deadlines saves {saving}."


def _fleet_cells(plan: FleetPlan, candidate: FleetCandidate) -> dict[str, str]:
    cells = {}
    if len({other.hardware for other in plan.best}) > 1:
        cells["chip"] = candidate.hardware
    if candidate.price:
        cells["price"] = f"{candidate.price:,.10g}"
    if plan.goal == "highest_rate":
        cells["requests/s"] = f"{candidate.rate:g}"
        cells["90% interval"] = f"{candidate.slow_rate or 0:g} to {candidate.fast_rate:g}"
        cells["devices"] = f"{candidate.devices:,}"
    else:
        cells["devices"] = f"{candidate.devices:,}"
        cells["90% interval"] = f"{candidate.fast_devices:,} {_slow_end(candidate)}"
    return cells | {
        "machines": f"{candidate.machines:,}",
        f"p{plan.percentile:g} TTFT ms": f"{candidate.ttft_us / 1000:,.0f}",
        f"p{plan.percentile:g} TPOT ms": f"{candidate.tpot_us / 1000:,.1f}",
        "unmeasured": f"{candidate.unmeasured_share:.0%}",
    }


def _slow_end(candidate: FleetCandidate) -> str:
    return f"to {candidate.slow_devices:,}" if candidate.slow_devices else "or more"


def _pool_cells(pool: FleetCandidate | PrefillPool, role: str = "") -> dict[str, str]:
    return {
        "replicas": f"{role}{pool.replicas} x {Split(pool.tp, pool.ep, pool.pp)}",
        "budget": f"{pool.max_batch_tokens:,}",
        "limit": f"{pool.max_requests:,}",
    }
