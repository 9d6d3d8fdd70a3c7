"""The share of the vector units' rate that Ascend vector ops reach in the llm-train profile.

    python experiments/vector_efficiency.py

`ops/elementwise.py` holds the result, as the defaults for Ascend chips with no measurements of
their own. The profile's tensors all fit in L2, so these are limits of the cores, not of the memory.
"""

import dataclasses

import numpy as np
from public_data import LLM_TRAIN_PROFILE, read_rows

from opperf_ml.features import describe
from opperf_ml.hardware import profile_or_placeholder
from opperf_ml.ops import FAMILIES

PROFILED_CLOCK_MHZ = 1650


def main() -> None:
    family = FAMILIES["elementwise"]
    chip = profile_or_placeholder("ascend-910b4")
    hardware = dataclasses.replace(chip, clock_mhz=PROFILED_CLOCK_MHZ)
    rows = read_rows(LLM_TRAIN_PROFILE, hardware, family.name)
    description = describe(family, hardware, rows.codes)
    at_full_rate_us = description.terms[:, family.formulas.terms.index("vector_us")]
    shares = at_full_rate_us / (rows.latency_us - hardware.vector_launch_us)

    shapes = [family.decode(codes) for codes in rows.codes]
    for row, shape in enumerate(shapes):
        moved_mib = description.bytes[row] / 2**20
        print(f"{shape}: {moved_mib:.1f} MiB in {rows.latency_us[row]:.1f} us, {shares[row]:.2f}")
    kinds = np.array([shape["kind"] for shape in shapes])
    for kind in np.unique(kinds):
        print(f"{kind}: median {np.median(shares[kinds == kind]):.2f}")


if __name__ == "__main__":
    main()
