"""Record the values of new work terms and features, as tests/fixtures/formulas-NAME.json.gz.

    python -m scripts.pin_formulas NAME

It takes each regime on each vendor that has no record of all its names yet, and a case for each constant whose
change the earlier records would miss. An existing record is never written again.
"""

import dataclasses
import gzip
import json
import sys
from contextlib import suppress

import numpy as np

from opperf_ml import ShapeError
from opperf_ml.hardware import Hardware, find_profile
from opperf_ml.ops import FAMILIES
from tests.compatibility import pins

DRAWS = 6000
DRAWS_FOR_EACH_REGIME = 150
CHIPS = [
    *map(
        find_profile,
        ("ascend-910b2", "ascend-910b4", "ascend-910-9392", "ascend-950pr-9579", "ascend-310p3"),
    ),
    *map(find_profile, ("h100-sxm", "l40s", "mi300x")),
    Hardware("cpu", vendor="cpu", cores=8, l1_kib=1024, l2_mib=32, bandwidth_tb_s=0.1),
    Hardware("unknown", profiled=False),
]


def draw_value(field, rng):
    least, most = field.codes
    if most < 100:
        return field.decode(rng.integers(least, most + 1))
    size = 2 ** rng.uniform(0, rng.choice((6, 10, 17, 17 if most < 2**30 else 32)))
    step = rng.choice((1, 16, 128, 2 ** int(np.log2(size)), 2 ** int(np.log2(size))))
    return int(max(size // step, 1) * step)


def draw_cases(family, rng):
    count = max(DRAWS, DRAWS_FOR_EACH_REGIME * len(family.regimes))
    columns = family.grid(rng, count)
    for row in range(count):
        shape, chip = (
            {name: column[row].item() for name, column in columns.items()},
            CHIPS[rng.integers(len(CHIPS))],
        )
        share = rng.choice((0.2, 0.5, 0.9))
        for field in family.fields:
            if field.name == "dtype" or rng.random() < share * (1 if field.required else 0.5):
                shape[field.name] = draw_value(field, rng)
        with suppress(ShapeError):
            yield {
                "op": family.name,
                "chip": chip,
                "shape": shape,
                "values": pins.values(family, chip, shape),
            }


def near_thresholds(module, families, pool, rng):
    """Cases whose sizes are close to the module's own constants, where its rarer branches lie."""
    numbers = [float(name.split()[1]) for name, _ in pins.constants(module)]
    numbers = sorted({number for number in numbers if 1 <= number < 2**20})
    starts = [case for case in pool if case["op"] in families and case["chip"].vendor == "ascend"]
    for _ in range(3 * DRAWS):
        start = starts[rng.integers(len(starts))]
        family, shape = FAMILIES[start["op"]], dict(start["shape"])
        for field in family.fields:
            if field.required and field.codes[1] > 100 and rng.random() < 0.8:
                shape[field.name] = int(rng.choice(numbers) * rng.choice((1, 1, 1.5, 2)))
            elif field.codes[1] == 1:
                shape[field.name] = draw_value(field, rng)
        with suppress(ShapeError):
            yield {**start, "shape": shape, "values": pins.values(family, start["chip"], shape)}


def coverage(case):
    return case["op"], case["chip"].vendor, case["values"]["regime"], *sorted(case["values"])


def main():
    path = pins.FIXTURES / f"formulas-{sys.argv[1]}.json.gz"
    rng, earlier = np.random.default_rng(0), pins.recorded()
    pool = [case for family in FAMILIES.values() for case in draw_cases(family, rng)]
    covered = set(map(coverage, earlier))
    cases = list({coverage(case): case for case in pool if coverage(case) not in covered}.values())
    for module in pins.SOURCES:
        near = []
        for name, place in pins.constants(module):
            families = pins.mutated_families(module, place)
            if pins.first_difference(families, earlier + cases):
                continue
            near = near or list(near_thresholds(module, families, pool, rng))
            if case := pins.first_difference(families, near + pool):
                cases.append(case)
            else:
                print(f"no case depends on {module} {name}", flush=True)
    chips = {chip.name: dataclasses.asdict(chip) for chip in CHIPS}
    cases = [{**case, "chip": case["chip"].name} for case in cases]
    with gzip.open(path, "xt") as file:
        json.dump({"chips": chips, "cases": cases}, file)
    print(f"{len(cases)} cases in {path}")


if __name__ == "__main__":
    main()
