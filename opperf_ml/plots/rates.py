"""The plot of a fleet's latencies against the rate of its traffic."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from opperf_ml.plots.figures import GRID_OPACITY, new_figure

_US_PER_MS = 1000
_HEIGHT_OVER_TARGET = 2  # An overload's latencies would flatten all else.


class Curve(NamedTuple):
    name: str
    times_us: np.ndarray  # At each rate.
    target_us: float | None


def rate_figure(
    rates: np.ndarray,
    curves: Sequence[Curve],
    planned_rate: float,
    slowdowns: tuple[float, float],
    title: str,
) -> Figure:
    """Draw each latency in a panel, with its target and with its ends for fast and slow steps."""
    figure = new_figure(inches=(10, 3.8))
    (panels,) = figure.subplots(1, len(curves), squeeze=False)
    for axes, curve in zip(panels, curves, strict=True):
        _draw_curve(axes, rates, curve.times_us / _US_PER_MS, slowdowns)
        axes.axvline(planned_rate, color="black", linewidth=0.8, label="planned rate")
        if curve.target_us:
            axes.axhline(curve.target_us / _US_PER_MS, color="C3", linestyle="--", label="target")
        planned_us = np.interp(planned_rate, rates, curve.times_us)
        top_ms = _HEIGHT_OVER_TARGET * (curve.target_us or planned_us) / _US_PER_MS
        axes.set(xlim=(0, rates[-1]), ylim=(0, top_ms))
        axes.set(xlabel="requests a second, for the whole fleet", ylabel=f"{curve.name} (ms)")
        axes.grid(alpha=GRID_OPACITY)
    panels[0].legend(fontsize="small", loc="upper left")
    figure.suptitle(title, parse_math=False)
    return figure


def _draw_curve(
    axes: Axes, rates: np.ndarray, times_ms: np.ndarray, slowdowns: tuple[float, float]
) -> None:
    """A slower fleet is the same fleet on a slower clock, so its curve needs no runs of its own."""
    axes.plot(rates, times_ms, "o-", color="C0", markersize=4, label="simulated")
    for slowdown, label in zip(slowdowns, ("90% interval", None), strict=True):
        axes.plot(rates / slowdown, times_ms * slowdown, ":", color="C0", label=label)
