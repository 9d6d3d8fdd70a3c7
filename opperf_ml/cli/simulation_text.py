"""A simulated run as text for people: what was simulated, its figures and its totals."""

import argparse
from collections.abc import Iterator

from opperf_ml.cli.printing import columns, paragraphs
from opperf_ml.core.errors import counted
from opperf_ml.simulation.pools import Pool
from opperf_ml.simulation.result import Simulation
from opperf_ml.simulation.routing import DEFAULT_ROUTER
from opperf_ml.step.step_model import StepModel

_STATISTICS = ("mean", "median", "p99")
_SPLITS = ("ep", "pp", "dcp", "pcp")  # Each is named only where it is above 1.

_Line = tuple[str, str]  # A label, and what is said under it.


def simulation_text(
    args: argparse.Namespace,
    step: StepModel,
    prefill: Pool | None,
    run: Simulation,
    good_share: float | None,
) -> str:
    return paragraphs(
        _overload(run),
        columns(list(_setting(args, step, prefill, run))),
        columns([("", "predicted", "90% interval"), *_latencies(run), *_throughputs(run)]),
        columns([*_targets(args, run, good_share), *_totals(run, prefill)]),
    )


def _overload(run: Simulation) -> str:
    if not (run.overloaded and run.highest_rate):
        return ""
    return (
        f"OVERLOADED: at most {_amount(run.highest_rate)} of these requests a second can be held.\n"
        "The queue grows for as long as the load lasts, and so do the latencies below."
    )


def _setting(
    args: argparse.Namespace, step: StepModel, prefill: Pool | None, run: Simulation
) -> Iterator[_Line]:
    name = args.model or "the launch line's"
    layers = counted(len(step._deployment.model.layers), "layer")
    engine = f", under {step.engine}" if step.engine else ""
    yield "Model", f"{name}, {layers} in {step.dtype}, on {step.hardware}{engine}"
    if prefill:
        prefill_replicas = prefill.replicas or prefill.step.dp
        yield "Prefill", _replicas(prefill.step, prefill_replicas)
        yield "Decode", _replicas(step, run.replicas - prefill_replicas)
    elif args.replicas is None and step.dp > 1:
        yield "Fleet", f"{_replicas(step, 1)}; the load and the figures are this one's of {step.dp}"
    else:
        yield "Fleet", _replicas(step, run.replicas)
    if run.replicas > (2 if prefill else 1):
        yield "Router", args.router or DEFAULT_ROUTER
    yield "Load", f"{counted(run.requests, 'request')}{_pace(args)}"
    yield "Lengths", _lengths(run)
    if run.warmup_requests:
        yield "Warm-up", f"the latencies leave out the first {run.warmup_requests:,}"


def _replicas(step: StepModel, count: int) -> str:
    splits = [f"tp {step.tp}"]
    splits += [f"{name} {getattr(step, name)}" for name in _SPLITS if getattr(step, name) > 1]
    if step.speculative_tokens:
        splits.append(counted(step.speculative_tokens, "draft token"))
    devices = counted(step.devices // step.dp, "device")
    return f"{counted(count, 'replica')} of {devices} ({', '.join(splits)})"


def _pace(args: argparse.Namespace) -> str:
    source = f" from {args.arrivals}" if args.arrivals else ""
    if args.concurrency:
        return f"{source}, {args.concurrency:,} at a time"
    if args.rate:
        return f"{source}, arriving at random, {args.rate:,g} a second"
    return f"{source}, at their logged times"


def _lengths(run: Simulation) -> str:
    inputs = run.per_request["input_tokens"]
    outputs = run.per_request["output_tokens"]
    lengths = f"{counted(round(inputs.mean()), 'token')} in and {outputs.mean():,.0f} out"
    are_equal = inputs.min() == inputs.max() and outputs.min() == outputs.max()
    return lengths if are_equal else f"{lengths}, on average"


def _latencies(run: Simulation) -> Iterator[tuple[str, str, str]]:
    if run.decode_only:
        yield "TTFT", "none", "(prompts arrive cached)"
    else:
        yield from _statistics(run, "TTFT")
    if run.mean_tpot_us:
        yield from _statistics(run, "TPOT")
    else:
        yield "TPOT", "none", "(each answer is one token)"


def _statistics(run: Simulation, latency: str) -> Iterator[tuple[str, str, str]]:
    for statistic in _STATISTICS:
        attribute = f"{statistic}_{latency.lower()}_us"
        time_ms = getattr(run, attribute) / 1000
        fast_ms = getattr(run.fast, attribute) / 1000
        slow_ms = getattr(run.slow, attribute) / 1000
        yield f"{statistic} {latency}", f"{time_ms:,.1f} ms", f"{fast_ms:,.1f} to {slow_ms:,.1f}"


def _throughputs(run: Simulation) -> Iterator[tuple[str, str, str]]:
    attributes = {
        "requests": "requests_per_s",
        "prompt tokens": "input_tokens_per_s",
        "output tokens": "output_tokens_per_s",
    }
    if run.decode_only:
        del attributes["prompt tokens"]
    for label, attribute in attributes.items():
        low = _amount(getattr(run.slow, attribute))
        high = _amount(getattr(run.fast, attribute))
        yield label, f"{_amount(getattr(run, attribute))} a second", f"{low} to {high}"


def _targets(
    args: argparse.Namespace, run: Simulation, good_share: float | None
) -> Iterator[_Line]:
    if good_share is not None:
        targets_ms = {"TTFT": args.good_ttft_ms, "TPOT": args.good_tpot_ms}
        limits = [f"a {name} of {ms:,g} ms" for name, ms in targets_ms.items() if ms]
        met = " and ".join(limits) or "their targets"
        yield "Within targets", f"{good_share:.1%} of the requests meet {met}"
    if args.deadlines or (args.deadlines is None and (args.ttft_ms or args.tpot_ms)):
        longest_s = run.per_request["ttft_us"].max() / 1e6
        yield "Longest wait", f"{_amount(longest_s)} s for a first token, scheduling by deadlines"
    if args.target_ms:
        yield "Late steps", f"{run.late_share:.1%} miss the target of {args.target_ms:,g} ms"


def _totals(run: Simulation, prefill: Pool | None) -> Iterator[_Line]:
    if run.highest_rate:
        yield "Highest rate", f"{_amount(run.highest_rate)} of these requests a second"
    side = ", on the decode side" if prefill else ""
    kv_use = f"{run.mean_kv_share:.1%} in use on average, and {run.peak_kv_share:.1%} at the peak"
    yield "KV cache", kv_use + side
    if not run.decode_only:
        hits = f"{run.hit_share:.1%} of the prompts' tokens" if run.hit_share else "none"
        yield "Prefix hits", hits
    device_rate = _amount(run.output_tokens_per_s / run.devices)
    yield "Devices", f"{run.devices:,}, with {device_rate} output tokens a second for each"
    steps = counted(run.steps, "step")
    preemptions = counted(run.preemptions, "preemption")
    yield "Run", f"{_amount(run.duration_us / 1e6)} s, with {steps} and {preemptions}"
    yield "Unmeasured", f"{run.unmeasured_share:.0%} of the steps' time, on this chip"


def _amount(number: float) -> str:
    """Write at least three significant digits, and no decimals beyond those."""
    return f"{number:,.0f}" if number >= 99.95 else f"{number:#.3g}"
