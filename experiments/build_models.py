"""Rebuild the shipped models, and the two tables in their card, models/README.md.

    python experiments/build_models.py

Each model is trained twice. The one that lacks a random fifth of each table is scored on that
fifth. The one that is shipped takes every row.
"""

import re
import tempfile
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

import numpy as np
import recipe
from markdown_tables import table_row
from other_sources import SEED, held_out_lines

from opperf_ml.bundle.bundle import Bundle
from opperf_ml.bundle.directory import BundleDirectory
from opperf_ml.bundle.file import write_bundle
from opperf_ml.bundle.regime import RegimeModel
from opperf_ml.core.fields import Size
from opperf_ml.data.rows import Rows
from opperf_ml.ops import Family
from opperf_ml.query.scores import Scores, load_alone, score

MODELS = recipe.ROOT / "models"
CARD = MODELS / "README.md"
FIGURES = ("mape_pct", "p90_pct", "coverage_pct")


def ship(bundle: Bundle, without_fifth: Bundle) -> list[str]:
    """Write a model to models/ with its held-out errors, and return its lines of the card."""
    hardware = bundle.hardware.name
    op = bundle.family.name
    held_out = recipe.rows_of(op, chain.from_iterable(recipe.fifths(hardware, op, SEED).values()))
    scores = score(load_alone(without_fifth), held_out, "held-out")
    for regime, model in bundle.regimes.items():
        if regime in scores.regimes and regime in without_fifth.regimes:
            model.card["error"] = {
                "basis": scores.basis,
                "digest": held_out.digest(),
                **scores.figures(regime),
            }
    write_bundle(bundle, BundleDirectory(MODELS).path(hardware, op))
    return list(card_lines(bundle, held_out, scores))


def card_lines(bundle: Bundle, held_out: Rows, scores: Scores) -> Iterator[str]:
    """Yield a line for each source of each regime."""
    for regime, regime_model in bundle.regimes.items():
        for model in regime_model.by_timing:
            assert model.timing, "only a model of format 1 has none"
            in_group = (scores.regimes == regime) & is_timed_by(held_out, model.timing.name)
            group_scores = scores[in_group]
            source, *_ = model.timing.name.rpartition("source=")[2].split()  # Versions may follow.
            yield table_row(
                bundle.hardware.name,
                bundle.family.name,
                regime,
                source,
                len(group_scores.rows),
                *figure_cells(group_scores),
                measured_range_cell(bundle.family, model),
            )


def is_timed_by(rows: Rows, timing: str) -> np.ndarray:
    if timing not in rows.timing:
        return np.zeros(len(rows), bool)
    return rows.timed_by == rows.timing.index(timing)


def figure_cells(scores: Scores) -> list[str]:
    if len(scores.rows) == 0:
        return [""] * len(FIGURES)
    figures = scores.figures()
    return [f"{figures[name]:.1f}" for name in FIGURES]


def measured_range_cell(family: Family, model: RegimeModel) -> str:
    """Give the range of each size, but for an optional size that never varied."""
    ranges = []
    for field, least, most in zip(family.fields, *model.measured_range, strict=True):
        if not isinstance(field, Size):
            continue
        if most > least:
            ranges.append(f"{field.name} {least:,.0f} to {most:,.0f}")
        elif field.required:
            ranges.append(f"{field.name} {least:,.0f}")
    return "; ".join(ranges)


def replace_table(text: str, last_title: str, lines: Iterable[str]) -> str:
    """Replace the body of the Markdown table whose last column has this title."""
    table = rf"(?P<head>\| {last_title} \|\n.*\n)(\|.*\n)*"
    body = "\n".join(lines) + "\n"
    return re.sub(table, lambda match: match["head"] + body, text)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        whole = recipe.build_all(Path(scratch) / "whole")
        without_fifths = recipe.build_all(Path(scratch) / "fifths", held_out_seed=SEED)
        lines = []
        for hardware, op in recipe.RECIPES:
            bundle = whole.load(hardware, op)
            without_fifth = without_fifths.load(hardware, op)
            assert bundle and without_fifth, f"{hardware} {op} has too few rows"
            lines += ship(bundle, without_fifth)
        card = replace_table(CARD.read_text(), "High / low", held_out_lines(without_fifths))
    CARD.write_text(replace_table(card, "Measured range", lines))


if __name__ == "__main__":
    main()
