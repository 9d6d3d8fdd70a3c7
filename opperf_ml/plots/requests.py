"""The plot of a simulated run: each request's latencies over time, and their distributions."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullFormatter, PercentFormatter

from opperf_ml.plots.figures import GRID_OPACITY, MOST_POINTS, new_figure, save

_US_PER_MS = 1000
_US_PER_S = 1e6
_LOG_SCALE_RATIO = 30  # Times that span this factor are drawn on a log scale.
_MARKED_QUANTILES = {"median": 0.5, "p99": 0.99}


class Latency(NamedTuple):
    """One row of the plot."""

    name: str
    times_us: np.ndarray  # For each request. It is NaN where the request has none.
    target_ms: float | None


def draw_requests(
    arrival_us: np.ndarray,
    latencies: Sequence[Latency],
    warmup_requests: int,
    title: str,
    path: Path,
) -> None:
    """Draw each latency against the time of arrival, and beside that its distribution."""
    figure = new_figure(inches=(11, 1 + 3 * len(latencies)))
    rows = figure.subplots(
        len(latencies), 2, sharex="col", sharey="row", squeeze=False, width_ratios=(2.2, 1)
    )
    for (over_time, distribution), latency in zip(rows, latencies, strict=True):
        times_ms = latency.times_us / _US_PER_MS
        counted_ms = times_ms[warmup_requests:]
        _draw_over_time(over_time, arrival_us / _US_PER_S, times_ms, warmup_requests)
        _draw_distribution(distribution, counted_ms[~np.isnan(counted_ms)])
        if latency.target_ms:
            _draw_target(over_time, distribution, latency.target_ms, counted_ms)
        _scale_times(over_time, times_ms, latency.target_ms)
        over_time.set_ylabel(f"{latency.name} (ms)")
        distribution.legend(fontsize="small")
    over_time.set_xlabel("arrival (s)")
    distribution.set_xlabel("share of the requests within that time")
    figure.suptitle(title)
    save(figure, path)


def _draw_over_time(
    axes: Axes, arrival_s: np.ndarray, times_ms: np.ndarray, warmup_requests: int
) -> None:
    # Every request is drawn, since the rare slow ones are what a reader looks for.
    is_crowded = len(times_ms) > MOST_POINTS

    def draw(requests: slice, colour: str, label: str) -> None:
        axes.plot(
            arrival_s[requests],
            times_ms[requests],
            ".",
            color=colour,
            label=label,
            markersize=1.5 if is_crowded else 4,
            alpha=0.6,
            rasterized=is_crowded,
        )

    draw(slice(warmup_requests, None), "C0", "counted")
    if warmup_requests:
        draw(slice(warmup_requests), "grey", "warm-up")
        axes.legend(fontsize="small")
    axes.grid(alpha=GRID_OPACITY)


def _draw_distribution(axes: Axes, times_ms: np.ndarray) -> None:
    shares = np.linspace(0, 1, 1001)
    axes.plot(shares, np.quantile(times_ms, shares), color="C0")
    for (name, share), marker in zip(_MARKED_QUANTILES.items(), "os", strict=True):
        time_ms = np.quantile(times_ms, share)
        label = f"{name}: {time_ms:,.1f} ms"
        axes.plot(share, time_ms, marker, color="black", markersize=4, label=label)
    axes.xaxis.set_major_formatter(PercentFormatter(xmax=1))
    axes.grid(alpha=GRID_OPACITY)


def _draw_target(
    over_time: Axes, distribution: Axes, target_ms: float, times_ms: np.ndarray
) -> None:
    label = f"target: {target_ms:,g} ms, met by {np.mean(~(times_ms > target_ms)):.1%}"
    for axes in (over_time, distribution):
        axes.axhline(target_ms, color="C3", linestyle="--", linewidth=1, label=label)


def _scale_times(axes: Axes, times_ms: np.ndarray, target_ms: float | None) -> None:
    shortest_ms = np.nanmin(times_ms)
    longest_ms = max(np.nanmax(times_ms), target_ms or 0)
    if longest_ms > _LOG_SCALE_RATIO * shortest_ms > 0:
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.yaxis.set_minor_formatter(NullFormatter())
    else:
        axes.set_ylim(0, 1.08 * longest_ms or 1)
    axes.yaxis.set_major_formatter("{x:,.10g}")
