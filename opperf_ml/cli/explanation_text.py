"""The part of `opperf-ml explain` that is always shown: the answer, in an engineer's terms."""

import numpy as np

from opperf_ml.cli.printing import columns, shape_text
from opperf_ml.workflows import Cliff, CoreUse, ExplainedStage, Explanation, MeasuredShape

_LEAST_SHOWN_SHARE = 0.0005  # A smaller part would show as 0.0%.
_LEAST_NAMED_SHARE = 0.02
_CLOSE_SHARE = 0.8  # Of the longest kind's time. Fitted weights cannot rank kinds that are closer.
_CORRECTIONS = "corrections"


def summary(explanation: Explanation) -> list[str]:
    """Return the paragraphs of the summary."""
    facts = [_limit(explanation), _rates(explanation)]
    if explanation["core_use"]:
        facts.append(_core_use(explanation["core_use"]))
    facts.append(_cliff(explanation["cliff"]))
    return [
        _heading(explanation),
        "\n".join(facts),
        _parts_table(explanation),
        _nearest_table(explanation),
        _stages_table(explanation["stages"]),
    ]


def _heading(explanation: Explanation) -> str:
    interval = f"90% interval {explanation['low_us']:,.2f} to {explanation['high_us']:,.2f}"
    origin = f"Answered from {explanation['answered_by']}"
    if explanation["timed_by"]:
        origin += f", timed by {explanation['timed_by']}"
    lines = [
        f"{explanation['op']} on {explanation['hardware']} takes"
        f" {explanation['predicted_us']:,.2f} us ({interval}, {explanation['source']})",
        f"  {shape_text(explanation['shape'])}",
        f"  {explanation['unmeasured'] or origin}",
    ]
    if not explanation["should_run"]:
        lines.append(
            "  This variant may not run: it breaks a constraint, or failed near this shape."
        )
    return "\n".join(lines)


def _limit(explanation: Explanation) -> str:
    """Name the longest kind of cost, and any other that is nearly as long."""
    bound = explanation["bound"]
    kinds_us = {kind: sum(terms_us.values()) for kind, terms_us in explanation["parts_us"].items()}
    close = [
        kind
        for kind, time_us in kinds_us.items()
        if kind not in (bound, _CORRECTIONS) and time_us >= _CLOSE_SHARE * kinds_us[bound]
    ]
    if close:
        return f"It is bound by {bound}, with {' and '.join(close)} close behind."
    return f"It is bound by {bound}."


def _rates(explanation: Explanation) -> str:
    rates = explanation["rates"]
    bandwidth = _beside_peak(rates["gb_s"], rates["peak_gb_s"], "GB/s")
    lines = [f"It moves at least {_amount(explanation['bytes'] / 1e6)} MB, at {bandwidth}."]
    if explanation["flops"]:
        arithmetic = _beside_peak(rates["tflops"], rates["peak_tflops"], "TFLOPS")
        lines.append(f"It does {_amount(explanation['flops'] / 1e9)} GFLOP, at {arithmetic}.")
    return "\n".join(lines)


def _beside_peak(rate: float, peak: float | None, unit: str) -> str:
    if peak is None:
        return f"{_amount(rate)} {unit}; the chip's profile lists no peak"
    return f"{_amount(rate)} {unit}: {rate / peak:.0%} of the chip's {_amount(peak)}"


def _amount(value: float) -> str:
    if value >= 100:
        return f"{value:,.0f}"
    return np.format_float_positional(value, precision=3, fractional=False, trim="-")


def _core_use(use: CoreUse) -> str:
    tasks = f"{use['tasks']:,} {'tile' if use['tile'] else 'task'}{'s' * (use['tasks'] != 1)}"
    if use["tile"]:
        tasks += f" of {_value_text('tile', use['tile'])}"
    text = (
        f"Its {use['cores']} cores run {tasks} in {use['waves']:,} wave{'s' * (use['waves'] != 1)},"
        f" and stand idle for {use['idle_share']:.0%} of that."
    )
    if use["padding_share"] >= _LEAST_SHOWN_SHARE:
        text += f" The tiles are {use['padding_share']:.0%} padding."
    return text


def _cliff(cliff: Cliff | None) -> str:
    if cliff is None:
        return "No cliff is predicted near this size."
    field = cliff["field"]
    jump = (
        f"The nearest cliff: {field}={cliff['size'] + 1} takes {cliff['above_us']:,.2f} us,"
        f" {cliff['above_us'] / cliff['below_us'] - 1:.0%} more than {field}={cliff['size']}."
    )
    texts = {
        name.replace("_", " "): [_value_text(name, value) for value in values]
        for name, values in cliff["changes"].items()
    }
    changes = [
        f"{name} {below} -> {above}" for name, (below, above) in texts.items() if below != above
    ]
    if cliff["cause"] == _CORRECTIONS:
        cause = "Most of the jump is learned from the measurements, and no work term explains it."
    else:
        cause = f"The term that grows most is {cliff['cause']}."
    lines = [jump, f"  There: {', '.join(changes)}." if changes else "", f"  {cause}"]
    return "\n".join(filter(None, lines))


def _value_text(name: str, value: object) -> str:
    if isinstance(value, list):
        return " x ".join(map(str, value))
    return f"{value:.0%}" if name.endswith("_share") else f"{value:,}"


def _parts_table(explanation: Explanation) -> str:
    total_us = explanation["predicted_us"]
    meanings = explanation["meanings"]["terms"]

    def row(name: str, time_us: float, note: str = "") -> list[str]:
        return [name, f"{time_us:,.2f}", f"{time_us / total_us:.1%}", note]

    rows = [["where the time goes", "us", "share", ""]]
    for kind, terms_us in explanation["parts_us"].items():
        kind_us = sum(terms_us.values())
        if abs(kind_us) < _LEAST_SHOWN_SHARE * total_us:
            continue
        if kind == _CORRECTIONS:
            rows.append(row(kind, kind_us, "What the work terms miss."))
            continue
        rows.append(row(kind, kind_us, "<- limits" if kind == explanation["bound"] else ""))
        for term, time_us in terms_us.items():
            if time_us >= _LEAST_NAMED_SHARE * total_us:
                rows.append(row(f"  {term}", time_us, meanings[term]))
    return columns([*rows, row("predicted", total_us)])


def _nearest_table(explanation: Explanation) -> str:
    def row(measured: MeasuredShape) -> list[str]:
        differences = measured["shape"].items() - explanation["shape"].items()
        fields = {
            name: value for name, value in measured["shape"].items() if (name, value) in differences
        }
        time_us = measured["measured_us"]
        return [
            shape_text(fields) or "this very shape",
            "not at hand" if time_us is None else f"{time_us:,.2f}",
            f"{measured['predicted_us']:,.2f}",
            measured["timed_by"],
        ]

    nearest = explanation["nearest"]
    if not nearest:
        return "No measured shape was found nearby."
    timed_by = "timed by" if any(measured["timed_by"] for measured in nearest) else ""
    header = ["nearest measured shapes", "measured us", "predicted us", timed_by]
    return columns([header, *map(row, nearest)])


def _stages_table(stages: list[ExplainedStage]) -> str:
    if not stages:
        return ""
    rows = [["stage of a DeepSeek layer", "GFLOP", "MB"]]
    for stage in stages:
        rows.append([stage["name"], f"{stage['flops'] / 1e9:,.2f}", f"{stage['bytes'] / 1e6:,.1f}"])
    return columns(rows)
