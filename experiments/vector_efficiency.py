"""The share of the vector units' rate that Ascend vector ops reach in the llm-train profile.

    python experiments/vector_efficiency.py

`ops/elementwise.py` holds the result, as the defaults for Ascend chips with no measurements of their own.
The profile's tensors all fit in L2, so these are limits of the cores, not of the memory.
"""

import dataclasses

import numpy as np
from public_data import read_rows

from opperf_ml.features import describe
from opperf_ml.hardware import profile_or_placeholder
from opperf_ml.ops import FAMILIES


def main() -> None:
    family, hardware = (
        FAMILIES["elementwise"],
        dataclasses.replace(profile_or_placeholder("ascend-910b4"), clock_mhz=1650),
    )
    rows = read_rows("raw/profiler/llm-train", hardware, family.name)
    shapes = describe(family, hardware, rows.codes)
    shares = shapes.terms[:, 0] / (rows.latency_us - hardware.vector_launch_us)
    kinds = np.array([family.decode(codes)["kind"] for codes in rows.codes])
    for codes, moved, latency_us, share in zip(
        rows.codes, shapes.bytes, rows.latency_us, shares, strict=True
    ):
        print(
            f"{family.decode(codes)}: {moved / 2**20:.1f} MiB in {latency_us:.1f} us, {share:.2f}"
        )
    for kind in np.unique(kinds):
        print(f"{kind}: median {np.median(shares[kinds == kind]):.2f}")


if __name__ == "__main__":
    main()
