"""The tables of `opperf-ml explain --full`, which give every name with its meaning."""

from collections.abc import Mapping
from typing import Any

from opperf_ml.cli.printing import columns
from opperf_ml.workflows import Explanation

_TERMS_LEGEND = """\
at peak: the term's time at the chip's peak rate.
overlapped: its fitted time among the terms that run at once, of which the longest shows most.
serial: its fitted time that is added on top.
part: what it adds to the prediction. Only this column adds up.
*: found by fitting, and not a documented fact of the hardware. Its meaning is a likely cause."""


def tables(explanation: Explanation) -> list[str]:
    """Return a table for each tiling, and those of the features, terms and corrections."""
    meanings = explanation["meanings"]
    tilings = [
        _values_table(f"tiling: {name}", plan, meanings["tiling"])
        for name, plan in explanation["tiling"].items()
    ]
    return [
        *tilings,
        _values_table("feature", explanation["features"], meanings["features"]),
        _terms_table(explanation),
        _corrections_table(explanation),
    ]


def _values_table(title: str, values: Mapping[str, Any], meanings: Mapping[str, str]) -> str:
    rows = [
        [name, f"{value:.4g}" if isinstance(value, float) else value, meanings[name]]
        for name, value in values.items()
    ]
    return columns([[title, "value", "meaning"], *rows])


def _terms_table(explanation: Explanation) -> str:
    parts_us = {name: us for kind in explanation["parts_us"].values() for name, us in kind.items()}

    def row(
        name: str,
        at_peak_us: float | None = None,
        overlapped_us: float | None = None,
        serial_us: float | None = None,
    ) -> list[str]:
        title = f"{name}*" if name in explanation["empirical_terms"] else name
        times_us = (at_peak_us, overlapped_us, serial_us, parts_us[name])
        cells = ["" if time_us is None else f"{time_us:,.2f}" for time_us in times_us]
        return [title, *cells, explanation["meanings"]["terms"].get(name, "")]

    rows = [["work term (us)", "at peak", "overlapped", "serial", "part", "meaning"]]
    rows += [row(name, **term) for name, term in explanation["terms"].items()]
    rows.append(row("launch", serial_us=explanation["launch_us"]))
    rows.append(row("host", overlapped_us=explanation["host_floor_us"]))
    rows.append(row("corrections"))
    rows.append(["predicted", "", "", "", f"{explanation['predicted_us']:,.2f}", ""])
    return f"{columns(rows)}\n{_TERMS_LEGEND}"


def _corrections_table(explanation: Explanation) -> str:
    """Lay out the way from the roofline's time to the prediction."""
    meanings = explanation["meanings"]["corrections"]
    rows = [["roofline", f"{explanation['roofline_us']:,.2f} us", "The time of the work terms."]]
    for name, change_pct in explanation["corrections_pct"].items():
        rows.append([name, f"{change_pct:+.1f}%", meanings[name]])
    rows.append(["predicted", f"{explanation['predicted_us']:,.2f} us", ""])
    return columns(rows)
