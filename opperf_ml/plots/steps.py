"""Plots of whole steps and of serving."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from opperf_ml.plots.curves import save

_MOST_POINTS = 5000


def draw_trace(
    measured_us: np.ndarray,
    predicted_us: Mapping[str, np.ndarray],
    kinds: Mapping[str, np.ndarray],
    path: Path,
) -> None:
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    agreement, over_time = figure.subplots(1, 2)
    shown, ends = (
        slice(None, None, len(measured_us) // _MOST_POINTS + 1),
        [measured_us.min(), measured_us.max()],
    )
    agreement.loglog(np.divide(ends, 1000), np.divide(ends, 1000), color="black", linewidth=0.8)
    for number, (name, times_us) in enumerate(predicted_us.items()):
        for (kind, own), marker in zip(kinds.items(), ".x", strict=False):
            places = np.flatnonzero(own)[shown]
            style = {
                "color": f"C{number}",
                "marker": marker,
                "s": 14,
                "alpha": 0.6,
                "linewidths": 0.8,
            }
            agreement.scatter(
                measured_us[places] / 1000,
                times_us[places] / 1000,
                label=f"{name}, {kind}",
                **style,
            )
            over_time.scatter(places, times_us[places] / measured_us[places], **style)
    over_time.axhline(1, color="black", linewidth=0.8)
    agreement.set(xlabel="measured (ms)", ylabel="predicted (ms)")
    over_time.set(xlabel="step", ylabel="predicted / measured", yscale="log")
    agreement.legend(loc="upper left")
    figure.savefig(path, dpi=100)


def draw_frontier(
    curves: Mapping[str, Sequence[tuple[float, float, bool]]], title: str, path: Path
) -> None:
    """Each split's points: tokens a second for one user, for one device, and whether they meet the limits."""
    figure = Figure(figsize=(9, 5.5), layout="constrained")
    axes = figure.add_subplot(
        xlabel="tokens a second for each user", ylabel="tokens a second for each device"
    )
    for name, points in curves.items():
        per_user, per_device, qualifies = np.transpose(points)
        (line,) = axes.plot(
            per_user, per_device, "o-", markerfacecolor="white", markersize=5, label=name
        )
        axes.plot(
            per_user[qualifies > 0],
            per_device[qualifies > 0],
            "o",
            color=line.get_color(),
            markersize=5,
        )
    axes.set_title(f"{title}; filled points meet the limits", parse_math=False)
    axes.grid(alpha=0.25)
    axes.legend(fontsize="small")
    save(figure, path)
