"""The plots of a run: predicted against measured, sweeps, and where the errors are."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from opperf_ml.core.fields import Size
from opperf_ml.ops import Family
from opperf_ml.plots.figures import DOTS_PER_INCH, GRID_OPACITY, MOST_POINTS
from opperf_ml.query.scores import Scores

_MOST_SWEEPS = 4
_SWEPT = -1  # Stands for the code of a field that a sweep moves.
_COLOURED_QUANTILE = 0.95  # Larger errors all get the strongest colour.


def draw_all(scores: Scores, folder: Path) -> None:
    """Write each of the three plots into the folder, as a PNG."""
    drawings = {
        "predicted_vs_measured": _draw_agreement,
        "sweeps": _draw_sweeps,
        "error_map": _draw_error_map,
    }
    for name, draw in drawings.items():
        figure = Figure(figsize=(8, 5.5))
        axes = figure.add_subplot(xscale="log", yscale="log")
        draw(axes, scores)
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.grid(alpha=GRID_OPACITY)
        figure.savefig(folder / f"{name}.png", dpi=DOTS_PER_INCH)


def _shown_rows(scores: Scores) -> np.ndarray:
    return np.random.default_rng(0).permutation(len(scores.rows))[:MOST_POINTS]


def _draw_agreement(axes: Axes, scores: Scores) -> None:
    measured_us = scores.rows.latency_us
    diagonal = [measured_us.min(), measured_us.max()]
    axes.plot(diagonal, diagonal, color="black", linewidth=0.8)
    shown = _shown_rows(scores)
    for regime, figures in scores.by_regime().items():
        rows = shown[scores.regimes[shown] == regime]
        label = f"{regime}: MAPE {figures['mape_pct']:.1f}%"
        axes.scatter(
            measured_us[rows], scores.predicted_us[rows], s=10, alpha=0.6, linewidths=0, label=label
        )
    axes.set(
        xlabel="measured (us)",
        ylabel="predicted (us)",
        title=f"{scores.family.name}, {scores.basis}",
    )
    axes.legend(loc="upper left")


def _draw_sweeps(axes: Axes, scores: Scores) -> None:
    """Draw the longest sweeps: sets of rows that differ only along the swept field."""
    family = scores.family
    sizes = scores.rows.codes[:, family.names.index(family.sweep)]
    unswept = _without_swept_fields(family, scores.rows.codes)
    for rows in _longest_sweeps(unswept):
        rows = rows[np.argsort(sizes[rows])]
        label = _sweep_label(family, scores.rows.codes[rows[0]], unswept[rows[0]])
        (line,) = axes.plot(sizes[rows], scores.predicted_us[rows], "_-", label=label)
        axes.fill_between(
            sizes[rows],
            scores.low_us[rows],
            scores.high_us[rows],
            color=line.get_color(),
            alpha=0.2,
            linewidth=0,
        )
        axes.scatter(sizes[rows], scores.rows.latency_us[rows], s=12, color=line.get_color())
    axes.set(
        xlabel=family.sweep,
        ylabel="us",
        title="dots measured, lines predicted, bands 90% intervals",
    )
    axes.legend(loc="upper left", fontsize="small")


def _without_swept_fields(family: Family, codes: np.ndarray) -> np.ndarray:
    """The codes, with the swept field blanked, and any count of tokens that moves with it."""
    swept_column = family.names.index(family.sweep)
    sizes = codes[:, swept_column]
    unswept = codes.copy()
    unswept[:, swept_column] = _SWEPT
    for column in map(family.names.index, family.tokens):
        moves_along = (codes[:, column] == sizes) & (sizes > 1)
        unswept[moves_along, column] = _SWEPT
    return unswept


def _longest_sweeps(unswept: np.ndarray) -> list[np.ndarray]:
    """The rows of each of the longest few sweeps. Of many that tie, it takes a spaced few."""
    _, sweep_of, lengths = np.unique(unswept, axis=0, return_inverse=True, return_counts=True)
    ties = int((lengths == lengths.max()).sum())
    longest = np.argsort(-lengths, kind="stable")[: max(_MOST_SWEEPS, ties)]
    spaced = np.unique(np.linspace(0, len(longest) - 1, _MOST_SWEEPS).astype(int))
    return [np.flatnonzero(sweep_of.ravel() == sweep) for sweep in longest[spaced]]


def _sweep_label(family: Family, codes: np.ndarray, unswept: np.ndarray) -> str:
    """The required fields that stay fixed along a row's sweep, and its dtype."""
    shape = family.decode(codes)
    fixed = [name for name in family.required if unswept[family.names.index(name)] != _SWEPT]
    words = [f"{name}={shape[name]}" for name in fixed]
    return " ".join([*words, shape.get("dtype", "")])


def _draw_error_map(axes: Axes, scores: Scores) -> None:
    """Colour each shape by its error, against the swept size and the product of the others."""
    family = scores.family
    errors_pct = 100 * (scores.predicted_us / scores.rows.latency_us - 1)
    shown = _shown_rows(scores)
    shown = shown[np.argsort(np.abs(errors_pct[shown]))]  # The worst are drawn last, on top.
    codes = scores.rows.codes[shown]
    others = _other_sizes(family)
    strongest_pct = max(np.quantile(np.abs(errors_pct[shown]), _COLOURED_QUANTILE), 1)
    points = axes.scatter(
        codes[:, family.names.index(family.sweep)],
        np.prod(codes[:, [family.names.index(name) for name in others]], axis=1),
        c=errors_pct[shown],
        cmap="coolwarm",
        vmin=-strongest_pct,
        vmax=strongest_pct,
        s=28,
        edgecolors="grey",
        linewidths=0.3,
    )
    axes.figure.colorbar(points, label="predicted over measured (%)", extend="both")
    axes.set(
        xlabel=family.sweep, ylabel=" x ".join(others), title=f"error by shape, {scores.basis}"
    )


def _other_sizes(family: Family) -> list[str]:
    """The names of the required sizes, apart from the swept one."""
    sizes = [field.name for field in family.fields if field.required and isinstance(field, Size)]
    return [name for name in sizes if name != family.sweep]
