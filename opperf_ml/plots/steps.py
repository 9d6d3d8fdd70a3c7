"""Plots of an LLM's steps against a measured trace, and of the choices of a deployment."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from opperf_ml.plots.figures import DOTS_PER_INCH, GRID_OPACITY, MOST_POINTS, new_figure, save

_US_PER_MS = 1000
_KIND_MARKERS = ".x"


def draw_trace(
    measured_us: np.ndarray,
    predicted_us: Mapping[str, np.ndarray],
    kinds: Mapping[str, np.ndarray],
    path: Path,
) -> None:
    """Draw predicted against measured steps, and beside that their ratio over time.

    Args:
        measured_us: Each step's measured time.
        predicted_us: Each step's predicted time, by the name of the way in which it was predicted.
        kinds: A mask of the steps of each of two kinds, by the kind's name.
        path: Where to write it.
    """
    figure = new_figure(inches=(11, 4.5))
    agreement, over_time = figure.subplots(1, 2)
    measured_ms = measured_us / _US_PER_MS
    diagonal = [measured_ms.min(), measured_ms.max()]
    agreement.loglog(diagonal, diagonal, color="black", linewidth=0.8)
    stride = len(measured_us) // MOST_POINTS + 1
    for number, (name, times_us) in enumerate(predicted_us.items()):
        for (kind, is_of_kind), marker in zip(kinds.items(), _KIND_MARKERS, strict=False):
            steps = np.flatnonzero(is_of_kind)[::stride]
            style = _point_style(f"C{number}", marker)
            agreement.scatter(
                measured_ms[steps], times_us[steps] / _US_PER_MS, label=f"{name}, {kind}", **style
            )
            over_time.scatter(steps, times_us[steps] / measured_us[steps], **style)
    over_time.axhline(1, color="black", linewidth=0.8)
    agreement.set(xlabel="measured (ms)", ylabel="predicted (ms)")
    over_time.set(xlabel="step", ylabel="predicted / measured", yscale="log")
    agreement.legend(loc="upper left")
    figure.savefig(path, dpi=DOTS_PER_INCH)


def _point_style(colour: str, marker: str) -> dict[str, Any]:
    return {"color": colour, "marker": marker, "s": 14, "alpha": 0.6, "linewidths": 0.8}


def draw_frontier(
    curves: Mapping[str, Sequence[tuple[float, float, bool]]], title: str, path: Path
) -> None:
    """Draw what each split of a model over devices trades between speed and throughput.

    Args:
        curves: Each split's points, by its name. A point is the tokens a second for each user,
            those for each device, and whether it meets the limits on latency.
        title: The plot's title.
        path: Where to write it.
    """
    figure = new_figure()
    axes = figure.add_subplot(
        xlabel="tokens a second for each user", ylabel="tokens a second for each device"
    )
    for name, points in curves.items():
        per_user, per_device, meets_limits = np.transpose(points)
        filled = meets_limits.astype(bool)
        (line,) = axes.plot(
            per_user, per_device, "o-", markerfacecolor="white", markersize=5, label=name
        )
        axes.plot(per_user[filled], per_device[filled], "o", color=line.get_color(), markersize=5)
    axes.set_title(f"{title}; filled points meet the limits", parse_math=False)
    axes.grid(alpha=GRID_OPACITY)
    axes.legend(fontsize="small")
    save(figure, path)
