"""Write docs/reference/names.md, which defines every name that `explain` prints.

python -m scripts.list_names
"""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from opperf_ml.hardware import Hardware
from opperf_ml.ops import FAMILIES, Family
from opperf_ml.workflows._explain import names

PAGE = Path(__file__).parents[1] / "docs" / "reference" / "names.md"

_INTRODUCTION = """\
# The names in an explanation

This page defines the names that [`explain`](../guides/explain.md) prints. `explain --full` shows
the same meanings beside one shape's values, and also those of an operator that you defined.

"Cube" is Ascend's word for the matrix units, and stands for a GPU's tensor cores too. L2 is the
cache that all cores share, and L1 is one core's own buffer. ND is the row-major layout of a matrix,
and NZ is the cube's blocked one. Flash decode shares one request's keys among several cores. A
*task* is the piece of work that a core takes at a time, such as one tile of a product, and a *wave*
is one round of a task on each core. PpMatmul is the matrix kernel of sgl-kernel-npu.

A term that was found by fitting describes no documented mechanism, and its meaning is only a likely
cause. Such a term is marked with * here.

`python -m scripts.list_names` writes this page from the code."""


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    lines.insert(1, "|---" * len(header) + "|")
    return "\n".join(lines)


def glossary(title: str, meanings: Mapping[str, str]) -> str:
    return table([title, "Meaning"], ([f"`{name}`", text] for name, text in meanings.items()))


def family_meanings(family: Family) -> tuple[dict[str, str], dict[str, str]]:
    """Return the meanings of the family's terms, and those of its features."""
    chip = Hardware("any")
    drawn = family.grid(np.random.default_rng(0), 64)
    shape = {name: values[0] for name, values in drawn.items()}
    record = family.as_record(family.defaults(shape, chip) | shape)
    terms, features = family.describe(record, chip.chip())
    return (
        names.meanings_of(family, family.all_terms, type(terms)),
        names.meanings_of(family, family.all_features, type(features)),
    )


def family_sections() -> Iterable[str]:
    alike: dict[tuple[str, ...], list[Family]] = {}
    for family in FAMILIES.values():
        alike.setdefault(family.all_terms + family.all_features, []).append(family)
    for families in alike.values():
        terms, features = family_meanings(families[0])
        weights = families[0].weights
        empirical = {names.shown_name(term) for term in weights if weights[term].empirical}
        rows = (
            [f"`{name}`{'*' * (name in empirical)}", names.kind_of(name), text]
            for name, text in terms.items()
        )
        yield "## " + " and ".join(family.name for family in families)
        yield table(["Work term", "Kind of cost", "Meaning"], rows)
        yield glossary("Feature", features)


def page_text() -> str:
    sections = [
        _INTRODUCTION,
        "## Kinds of cost",
        table(["Kind", "Meaning"], names.KINDS.items()),
        "## Costs and corrections of every op",
        glossary("Name", names.FIXED_COSTS | names.CORRECTIONS),
        "## Tilings",
        glossary("Name", names.TILING),
        *family_sections(),
    ]
    return "\n\n".join(sections) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page_text(), encoding="utf-8")
