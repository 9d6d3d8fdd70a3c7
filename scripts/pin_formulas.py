"""Record the values of new work terms and features, as tests/fixtures/formulas-NAME.json.gz.

    python -m scripts.pin_formulas NAME

It takes a case for each regime on each vendor that has no record of all its names yet, and one for
each constant whose change the earlier records would miss. An existing record is never written
again. tests/compatibility/pins.py says what a case is.
"""

import dataclasses
import gzip
import json
import sys
from contextlib import suppress

import numpy as np

from opperf_ml import ShapeError
from opperf_ml.core.fields import Size
from opperf_ml.hardware import Hardware, find_profile
from opperf_ml.ops import FAMILIES
from tests.compatibility import pins

DRAWS = 6000
DRAWS_FOR_EACH_REGIME = 150
DRAWS_NEAR_THRESHOLDS = 18000
PROFILES = (
    "ascend-910b2",
    "ascend-910b4",
    "ascend-910-9392",
    "ascend-950pr-9579",
    "ascend-310p3",
    "h100-sxm",
    "l40s",
    "mi300x",
)
CHIPS = [
    *map(find_profile, PROFILES),
    Hardware("cpu", vendor="cpu", cores=8, l1_kib=1024, l2_mib=32, bandwidth_tb_s=0.1),
    Hardware("unknown", profiled=False),
]


def draw_value(field, rng):
    """Draw any option, or a size that is tiny, small or large, and is often aligned."""
    least, most = field.codes
    if not isinstance(field, Size):
        return field.decode(rng.integers(least, most + 1))
    most_bits = 17 if most < 2**30 else 32
    size = 2 ** rng.uniform(0, rng.choice((6, 10, 17, most_bits)))
    power_of_two = 2 ** int(np.log2(size))
    step = rng.choice((1, 16, 128, power_of_two, power_of_two))
    return int(max(size // step, 1) * step)


def make_case(family, chip, shape):
    values = pins.values(family, chip, shape)
    return {"op": family.name, "chip": chip, "shape": shape, "values": values}


def draw_cases(family, rng):
    """Draw shapes of the theory grid, with some of their fields changed at random."""
    count = max(DRAWS, DRAWS_FOR_EACH_REGIME * len(family.regimes))
    columns = family.grid(rng, count)
    for row in range(count):
        shape = {name: column[row].item() for name, column in columns.items()}
        chip = CHIPS[rng.integers(len(CHIPS))]
        changed_share = rng.choice((0.2, 0.5, 0.9))
        for field in family.fields:
            chance = changed_share if field.required else changed_share / 2
            if field.name == "dtype" or rng.random() < chance:
                shape[field.name] = draw_value(field, rng)
        with suppress(ShapeError):
            yield make_case(family, chip, shape)


def draw_near_thresholds(module, families, pool, rng):
    """Draw cases whose sizes are near the module's own constants, where its rarer branches lie."""
    numbers = {float(constant.value) for constant in pins.constants(module)}
    thresholds = sorted(number for number in numbers if 1 <= number < 2**20)
    starts = [case for case in pool if case["op"] in families and case["chip"].vendor == "ascend"]
    for _ in range(DRAWS_NEAR_THRESHOLDS):
        start = starts[rng.integers(len(starts))]
        family = FAMILIES[start["op"]]
        shape = dict(start["shape"])
        for field in family.fields:
            if field.required and isinstance(field, Size) and rng.random() < 0.8:
                shape[field.name] = int(rng.choice(thresholds) * rng.choice((1, 1, 1.5, 2)))
            elif field.codes == (0, 1):  # A flag, or a choice of two.
                shape[field.name] = draw_value(field, rng)
        with suppress(ShapeError):
            yield make_case(family, start["chip"], shape)


def coverage(case):
    """What a case vouches for: these names, in this regime, on this vendor."""
    return case["op"], case["chip"].vendor, case["values"]["regime"], frozenset(case["values"])


def cases_for_new_names(pool, known):
    covered = set(map(coverage, known))
    by_coverage = {coverage(case): case for case in pool if coverage(case) not in covered}
    return list(by_coverage.values())


def cases_for_constants(module, pool, known, rng):
    """Find a case for each constant of the module whose change no known case shows."""
    cases = []
    near_thresholds = []
    for constant in pins.constants(module):
        families = pins.mutated_families(module, constant)
        if pins.first_difference(families, known + cases):
            continue
        if not near_thresholds:
            near_thresholds = list(draw_near_thresholds(module, families, pool, rng))
        case = pins.first_difference(families, near_thresholds + pool)
        if case:
            cases.append(case)
        else:
            print(f"no case depends on {module} {constant}", flush=True)
    return cases


def write(path, cases):
    chips = {chip.name: dataclasses.asdict(chip) for chip in CHIPS}
    stored = [case | {"chip": case["chip"].name} for case in cases]
    with gzip.open(path, "xt") as file:
        json.dump({"chips": chips, "cases": stored}, file)


def main():
    path = pins.FIXTURES / f"formulas-{sys.argv[1]}.json.gz"
    rng = np.random.default_rng(0)
    earlier = pins.recorded()
    pool = [case for family in FAMILIES.values() for case in draw_cases(family, rng)]
    cases = cases_for_new_names(pool, earlier)
    for module in pins.SOURCES:
        cases += cases_for_constants(module, pool, earlier + cases, rng)
    write(path, cases)
    print(f"{len(cases)} cases in {path}")


if __name__ == "__main__":
    main()
