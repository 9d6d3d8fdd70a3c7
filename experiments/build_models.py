"""Rebuild the shipped models, and the table in their card.

    python experiments/build_models.py [HARDWARE/OP ...]

Each is first trained without a random fifth of its table and scored on that fifth; the shipped one takes every row.
"""

import argparse
import re
from pathlib import Path

from public_data import split, table

from opperf_ml.core.fields import Size
from opperf_ml.model.bundle import Bundle
from opperf_ml.model.bundle_file import write_bundle
from opperf_ml.model.directory import BundleDirectory
from opperf_ml.ops import FAMILIES
from opperf_ml.train import train

MODELS = Path(__file__).parents[1] / "models"
SHIPPED = {
    "ascend-910b2": ("gemm", "attention", "moe"),
    "h100-sxm": ("gemm", "attention", "moe", "mla", "indexer", "sparse_attention", "elementwise", "collective"),
}


def build(hardware_name: str, op: str) -> Bundle:
    hardware, rows = table(hardware_name, op)
    pool, test = split(rows, 0.2, seed=0, most_test_rows=len(rows))
    scores = train(FAMILIES[op], hardware, pool, holdout=test).scores
    bundle = train(FAMILIES[op], hardware, rows, baselines=False).bundle
    for name, model in bundle.regimes.items():
        model.card["error"] = {"basis": scores.basis, "digest": test.digest(), **scores.figures(name)}
    return bundle


def card_lines(bundle: Bundle) -> list[str]:
    lines = []
    for name, model in bundle.regimes.items():
        error = model.card["error"]
        ranges = [
            f"{field.name} {least:,.0f}" + (f" to {most:,.0f}" if most > least else "")
            for field, least, most in zip(bundle.family.fields, *model.measured_range, strict=False)
            if isinstance(field, Size) and (field.required or most > least)
        ]
        figures = [f"{error[key]:.1f}" for key in ("mape_pct", "p90_pct", "coverage_pct", "interpolation_mape_pct")]
        cells = [bundle.hardware.name, bundle.family.name, name, f"{model.card['rows']:,}", *figures, "; ".join(ranges)]
        lines.append(f"| {' | '.join(cells)} |")
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", metavar="HARDWARE/OP")
    only, directory, lines = parser.parse_args().only, BundleDirectory(MODELS), []
    for hardware, ops in SHIPPED.items():
        for op in ops:
            if not only or f"{hardware}/{op}" in only:
                write_bundle(build(hardware, op), directory.path(hardware, op))
                print(f"built {hardware}/{op}", flush=True)
            lines += card_lines(bundle) if (bundle := directory.load(hardware, op)) else []
    card = MODELS / "README.md"
    card.write_text(
        re.sub(
            r"(\| Measured range \|\n.*\n)(\|.*\n)*", lambda head: head[1] + "\n".join(lines) + "\n", card.read_text()
        )
    )


if __name__ == "__main__":
    main()
