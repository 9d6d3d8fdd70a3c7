"""Plots that a user asks for by name: a sweep, and a comparison."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from opperf_ml.core.files import replacing


def save(figure: Figure, path: Path) -> None:
    with replacing(path) as scratch:
        figure.savefig(scratch, dpi=100, format=path.suffix.lower()[1:])


def _as_text(label: str) -> str:
    """Matplotlib reads what lies between two dollar signs as mathematics."""
    return label.replace("$", r"\$")


def draw_sweep(
    field: str,
    table: Mapping[str, np.ndarray],
    measured: Mapping[str, np.ndarray],
    title: str,
    path: Path,
) -> None:
    """`measured` holds each timing's [2, shapes]: sizes and times."""
    figure, sizes = Figure(figsize=(9, 5.5), layout="constrained"), table[field]
    scale = "log" if sizes.min() > 0 and sizes.max() > 20 * sizes.min() else "linear"
    axes = figure.add_subplot(
        xscale=scale, yscale=scale, xlabel=field, ylabel="us", title=_as_text(title)
    )
    axes.fill_between(
        sizes, table["low_us"], table["high_us"], alpha=0.2, linewidth=0, label="90% interval"
    )
    axes.plot(sizes, table["predicted_us"], color="C0", linestyle=":", linewidth=1)
    for number, source in enumerate(dict.fromkeys(table["source"].tolist())):
        own = np.where(table["source"] == source, table["predicted_us"], np.nan)
        axes.plot(sizes, own, ".-", markersize=2, color=f"C{number}", label=f"predicted ({source})")
    for (name, points), marker in zip(measured.items(), "ox+^sv", strict=False):
        axes.plot(
            *points, marker, color="black", markersize=4, label=_as_text(f"measured: {name:.60}")
        )
    axes.grid(alpha=0.25)
    axes.legend(loc="upper left", fontsize="small")
    save(figure, path)


def draw_comparison(
    names: tuple[str, str],
    a_us: np.ndarray,
    b_us: np.ndarray,
    regimes: np.ndarray,
    changed: np.ndarray,
    path: Path,
) -> None:
    figure = Figure(figsize=(9, 5.5), layout="constrained")
    first, second = (_as_text(f"{name:.40}") for name in names)
    axes = figure.add_subplot(
        xscale="log", yscale="log", xlabel=f"{first} (us)", ylabel=f"{second} / {first}"
    )
    axes.axhline(1, color="black", linewidth=0.8)
    for regime in np.unique(regimes):
        own = regimes == regime
        axes.scatter(
            a_us[own], b_us[own] / a_us[own], s=12, alpha=0.6, linewidths=0, label=regime or "all"
        )
    ring: dict[str, Any] = {"s": 40, "facecolors": "none", "edgecolors": "red", "linewidths": 0.7}
    axes.scatter(a_us[changed], b_us[changed] / a_us[changed], **ring, label="beyond noise")
    axes.grid(alpha=0.25, which="both")
    axes.legend(fontsize="small")
    save(figure, path)
