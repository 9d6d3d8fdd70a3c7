"""Rebuild the shipped models, and the tables in their card.

    python experiments/build_models.py

Each is first trained without a random fifth of each table and scored on that fifth; the shipped one takes every row.
"""

import re
import tempfile
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

import recipe
from other_sources import SEED, held_out_lines

from opperf_ml.bundle.bundle import Bundle
from opperf_ml.bundle.directory import BundleDirectory
from opperf_ml.bundle.file import write_bundle
from opperf_ml.core.fields import Size
from opperf_ml.query.scores import load_alone, score

MODELS = recipe.ROOT / "models"
FIGURES = ("mape_pct", "p90_pct", "coverage_pct")


def card_lines(bundle: Bundle, without_fifth: Bundle) -> Iterator[str]:
    """Also writes each regime's held-out error into the bundle."""
    hardware, op = bundle.hardware.name, bundle.family.name
    held = recipe.rows_of(op, chain(*recipe.fifths(hardware, op, SEED).values()))
    scores = score(load_alone(without_fifth), held, "held-out")
    for name, model in bundle.regimes.items():
        if name in scores.regimes and name in without_fifth.regimes:
            model.card["error"] = {
                "basis": scores.basis,
                "digest": held.digest(),
                **scores.figures(name),
            }
        for each in model.by_timing:
            own = scores[
                (scores.regimes == name) & (held.timed_by == _place(held.timing, each.timing.name))
            ]
            figures = [f"{own.figures()[key]:.1f}" if len(own.rows) else "" for key in FIGURES]
            ranges = [
                f"{field.name} {least:,.0f}" + (f" to {most:,.0f}" if most > least else "")
                for field, least, most in zip(
                    bundle.family.fields, *each.measured_range, strict=True
                )
                if isinstance(field, Size) and (field.required or most > least)
            ]
            source = each.timing.name.rpartition("=")[2]
            yield f"| {' | '.join([hardware, op, name, source, str(len(own.rows)), *figures, '; '.join(ranges)])} |"


def _place(timings: tuple[str, ...], name: str) -> int:
    return timings.index(name) if name in timings else -1


def replace_table(text: str, last_heading: str, lines: Iterable[str]) -> str:
    return re.sub(
        rf"(\| {last_heading} \|\n.*\n)(\|.*\n)*",
        lambda head: head[1] + "\n".join(lines) + "\n",
        text,
    )


def main() -> None:
    shipped, lines, card = BundleDirectory(MODELS), [], MODELS / "README.md"
    with tempfile.TemporaryDirectory() as scratch:
        whole, partial = (
            recipe.build_all(Path(scratch) / "whole"),
            recipe.build_all(Path(scratch) / "fifths", SEED),
        )
        for hardware, op in recipe.RECIPES:
            bundle = whole.load(hardware, op)
            lines += card_lines(bundle, partial.load(hardware, op))
            write_bundle(bundle, shipped.path(hardware, op))
        text = replace_table(card.read_text(), "High / low", held_out_lines(partial))
    card.write_text(replace_table(text, "Measured range", lines))


if __name__ == "__main__":
    main()
