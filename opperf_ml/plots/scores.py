"""The plots of a run: predicted against measured, sweeps, and where the errors are."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from opperf_ml.core.fields import Size
from opperf_ml.query.scores import Scores

_MOST_POINTS = 5000
_MOST_SWEEPS = 4


def draw_all(scores: Scores, folder: Path) -> None:
    drawings = {"predicted_vs_measured": _agreement, "sweeps": _sweeps, "error_map": _error_map}
    for name, draw in drawings.items():
        figure = Figure(figsize=(8, 5.5))
        axes = figure.add_subplot(xscale="log", yscale="log")
        draw(axes, scores)
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.grid(alpha=0.25)
        figure.savefig(folder / f"{name}.png", dpi=100)


def _shown(scores: Scores) -> np.ndarray:
    return np.random.default_rng(0).permutation(len(scores.rows))[:_MOST_POINTS]


def _agreement(axes: Any, scores: Scores) -> None:
    measured, shown = scores.rows.latency_us, _shown(scores)
    ends = [measured.min(), measured.max()]
    axes.plot(ends, ends, color="black", linewidth=0.8)
    for regime, figures in scores.by_regime().items():
        own = shown[scores.regimes[shown] == regime]
        label = f"{regime}: MAPE {figures['mape_pct']:.1f}%"
        axes.scatter(
            measured[own], scores.predicted_us[own], s=10, alpha=0.6, linewidths=0, label=label
        )
    axes.set(
        xlabel="measured (us)",
        ylabel="predicted (us)",
        title=f"{scores.family.name}, {scores.basis}",
    )
    axes.legend(loc="upper left")


def _sweeps(axes: Any, scores: Scores) -> None:
    """The longest runs of rows that differ only along the swept field."""
    family, codes = scores.family, scores.rows.codes
    along = family.names.index(family.sweep)
    others = codes.copy()
    for index in map(family.names.index, {family.sweep, *family.tokens}):
        others[
            (codes[:, index] == codes[:, along]) & ((codes[:, index] > 1) | (index == along)), index
        ] = -1
    _, groups, counts = np.unique(others, axis=0, return_inverse=True, return_counts=True)
    longest = np.argsort(-counts, kind="stable")[
        : max(_MOST_SWEEPS, int((counts == counts.max()).sum()))
    ]
    for group in longest[np.unique(np.linspace(0, len(longest) - 1, _MOST_SWEEPS).astype(int))]:
        rows = np.flatnonzero(groups.ravel() == group)
        rows = rows[np.argsort(codes[rows, along])]
        shape, sizes = family.decode(codes[rows[0]]), codes[rows, along]
        fixed = [name for name in family.required if others[rows[0], family.names.index(name)] >= 0]
        label = " ".join([*(f"{name}={shape[name]}" for name in fixed), shape.get("dtype", "")])
        (line,) = axes.plot(sizes, scores.predicted_us[rows], "_-", label=label)
        axes.fill_between(
            sizes,
            scores.low_us[rows],
            scores.high_us[rows],
            color=line.get_color(),
            alpha=0.2,
            linewidth=0,
        )
        axes.scatter(sizes, scores.rows.latency_us[rows], s=12, color=line.get_color())
    axes.set(
        xlabel=family.sweep,
        ylabel="us",
        title="dots measured, lines predicted, bands 90% intervals",
    )
    axes.legend(loc="upper left", fontsize="small")


def _error_map(axes: Any, scores: Scores) -> None:
    family, shown = scores.family, _shown(scores)
    codes = scores.rows.codes[shown]
    rest = [
        each.name
        for each in family.fields
        if each.required and isinstance(each, Size) and each.name != family.sweep
    ]
    size = np.prod(codes[:, [family.names.index(name) for name in rest]], axis=1)
    errors = 100 * (scores.predicted_us / scores.rows.latency_us - 1)[shown]
    reach, order = max(np.quantile(np.abs(errors), 0.95), 1), np.argsort(np.abs(errors))
    points = axes.scatter(
        codes[order, family.names.index(family.sweep)], size[order], c=errors[order],
        cmap="coolwarm", vmin=-reach, vmax=reach, s=28, edgecolors="grey", linewidths=0.3,
    )  # fmt: skip
    axes.figure.colorbar(points, label="predicted over measured (%)", extend="both")
    axes.set(xlabel=family.sweep, ylabel=" x ".join(rest), title=f"error by shape, {scores.basis}")
