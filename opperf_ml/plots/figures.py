"""What the plots share: making and saving a figure, and labelling it with a user's text."""

from pathlib import Path

from matplotlib.figure import Figure

from opperf_ml.core.files import replacing

DOTS_PER_INCH = 100
MOST_POINTS = 5000  # More would only hide each other.
GRID_OPACITY = 0.25


def new_figure(inches: tuple[float, float] = (9, 5.5)) -> Figure:
    return Figure(figsize=inches, layout="constrained")


def save(figure: Figure, path: Path) -> None:
    """Write the figure whole or not at all, in the format that the path's suffix names."""
    file_format = path.suffix.lower().removeprefix(".")
    with replacing(path) as scratch:
        figure.savefig(scratch, dpi=DOTS_PER_INCH, format=file_format)


def as_text(label: str) -> str:
    """Escape dollar signs, because matplotlib reads what lies between two as mathematics."""
    return label.replace("$", r"\$")
