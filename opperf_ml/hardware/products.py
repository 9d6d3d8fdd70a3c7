"""Products' names, such as "Atlas 800 A3 560T", which give a line of chips and some figures."""

import re
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from opperf_ml.core.constants import documented
from opperf_ml.hardware.profile import GIB, Hardware
from opperf_ml.hardware.vendor_files import generations

# A rating in TFLOPS or a memory size, as in "64G x 16". The T of an Atlas 800T is for training.
_FIGURE = re.compile(
    r"(?<![a-z\d])(?![89]00 ?t)(\d{2,3}) ?(t(?:flops)?|g(?:i?b)?)(?![a-z\d])(?: ?[x\u00d7*] ?\d+)?"
)
_FILLER = re.compile(r"\b(?:huawei|ascend|die|pcie|server|inference|training)\b|[\s()\uff08\uff09]")
# The chips behind each rating, inferred from msModeling's profiles. An A3's rating is of two dies.
# The 9381 has the same figures as the 9382.
_RATED = {
    ("A2", 376): ("ascend-910b2",),
    ("A2", 313): ("ascend-910b3",),
    ("A2", 280): ("ascend-910b4-1", "ascend-910b4"),
    ("A3", 752): ("ascend-910-9382",),
    ("A3", 560): ("ascend-910-9362",),
    ("950", 425): ("ascend-950pr-957b", "ascend-950pr-957c"),
}
_CARD = re.compile("(?:atlas)?300i(?:(?P<duo>duo)|pro)")
_CARD_CHIP = "ascend-310p3"
_DUO_GB = documented(
    96, "An Atlas 300I Duo is reported with 96 GB for its two chips, and one of them to show 44."
)


class Product(NamedTuple):
    line: str  # A generation of chips.
    chips: list[Hardware]  # Those that the name may mean.


def product_named(name: str, chips: Collection[Hardware]) -> Product | None:
    """None if the name is of no line. If no chip has its figures, it may mean any of the line."""
    words = re.sub(r"[_-]", " ", name.lower())
    figures = {unit[0]: int(number) for number, unit in _FIGURE.findall(words)}
    stem = _FILLER.sub("", _FIGURE.sub("", words))
    if card := _CARD.fullmatch(stem):
        [chip] = [chip for chip in chips if chip.name == _CARD_CHIP]
        if card["duo"]:  # Its chips have more memory than the profile's, which is a 300I Pro's.
            chip_bytes = figures.get("g", _DUO_GB) * 10**9 / 2
            chip = replace(chip, memory_gib=round(chip_bytes / GIB, 1))
        return Product(chip.generation, [chip])
    for line, generation in generations().items():
        if any(re.fullmatch(generation.spellings, spelled) for spelled in (stem, f"atlas{stem}")):
            of_line = [chip for chip in chips if chip.generation == line]
            return Product(line, [chip for chip in of_line if _has(chip, figures)] or of_line)
    return None


def _has(chip: Hardware, figures: dict[str, int]) -> bool:
    """Whether it has a name's rating, "t", and its memory, "g", of one die or of the package."""
    if "t" in figures and chip.name not in _RATED.get((chip.generation, figures["t"]), ()):
        return False
    package_gib = chip.memory_gib * chip.capabilities.dies_per_package
    return "g" not in figures or figures["g"] in (chip.memory_gib, package_gib)
