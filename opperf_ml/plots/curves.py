"""Plots that a user asks for by name: a sweep along one field, and a comparison of two sides."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes

from opperf_ml.plots.figures import GRID_OPACITY, as_text, new_figure, save

_WIDEST_LINEAR_RANGE = 20  # The greatest size over the least.
_TIMING_MARKERS = "ox+^sv"


def draw_sweep(
    field: str,
    table: Mapping[str, np.ndarray],
    measured: Mapping[str, np.ndarray],
    title: str,
    path: Path,
) -> None:
    """Draw predicted times and their intervals along one field, with any measurements.

    Args:
        field: The name of the swept field.
        table: The columns `field`, `predicted_us`, `low_us`, `high_us` and `source`.
        measured: For each timing, its sizes and its times, as [2, shapes].
        title: The plot's title.
        path: Where to write it.
    """
    sizes = table[field]
    is_wide = sizes.min() > 0 and sizes.max() > _WIDEST_LINEAR_RANGE * sizes.min()
    scale = "log" if is_wide else "linear"
    figure = new_figure()
    axes = figure.add_subplot(
        xscale=scale, yscale=scale, xlabel=field, ylabel="us", title=as_text(title)
    )
    _draw_predictions(axes, sizes, table)
    for (timing, points), marker in zip(measured.items(), _TIMING_MARKERS, strict=False):
        measured_sizes, measured_us = points
        label = as_text(f"measured: {timing:.60}")
        axes.plot(measured_sizes, measured_us, marker, color="black", markersize=4, label=label)
    axes.grid(alpha=GRID_OPACITY)
    axes.legend(loc="upper left", fontsize="small")
    save(figure, path)


def _draw_predictions(axes: Axes, sizes: np.ndarray, table: Mapping[str, np.ndarray]) -> None:
    """Each source gets a colour. A dotted line bridges the gaps where the source changes."""
    axes.fill_between(
        sizes, table["low_us"], table["high_us"], alpha=0.2, linewidth=0, label="90% interval"
    )
    axes.plot(sizes, table["predicted_us"], color="C0", linestyle=":", linewidth=1)
    for number, source in enumerate(dict.fromkeys(table["source"].tolist())):
        times_us = np.where(table["source"] == source, table["predicted_us"], np.nan)
        label = f"predicted ({source})"
        axes.plot(sizes, times_us, ".-", markersize=2, color=f"C{number}", label=label)


def draw_comparison(
    names: tuple[str, str],
    a_us: np.ndarray,
    b_us: np.ndarray,
    regimes: np.ndarray,
    changed: np.ndarray,
    path: Path,
) -> None:
    """Draw each shape's time on side B over that on side A.

    Args:
        names: The names of the two sides.
        a_us: Each shape's time on side A.
        b_us: Each shape's time on side B.
        regimes: The name of each shape's regime.
        changed: A mask of the shapes that differ by more than their noise, which get a ring.
        path: Where to write it.
    """
    a_name, b_name = (as_text(f"{name:.40}") for name in names)
    figure = new_figure()
    axes = figure.add_subplot(
        xscale="log", yscale="log", xlabel=f"{a_name} (us)", ylabel=f"{b_name} / {a_name}"
    )
    axes.axhline(1, color="black", linewidth=0.8)
    ratios = b_us / a_us
    for regime in np.unique(regimes):
        rows = regimes == regime
        axes.scatter(a_us[rows], ratios[rows], s=12, alpha=0.6, linewidths=0, label=regime or "all")
    axes.scatter(
        a_us[changed],
        ratios[changed],
        s=40,
        facecolors="none",
        edgecolors="red",
        linewidths=0.7,
        label="beyond noise",
    )
    axes.grid(alpha=GRID_OPACITY, which="both")
    axes.legend(fontsize="small")
    save(figure, path)
