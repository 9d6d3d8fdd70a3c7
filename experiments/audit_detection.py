"""What `audit` marks in a real profile: as it is, and with each of its matmul shapes slowed in turn.

python experiments/audit_detection.py
"""

import tempfile
from math import isclose

import pandas as pd
from public_data import data_folder

from opperf_ml.workflows import audit

CHIP, FACTORS = "ascend-910b4", (1.5, 2, 4)


def main() -> None:
    frame = pd.read_csv(data_folder() / "raw/profiler/llm-train/kernel_details.csv")
    products = (
        frame[frame.Type.str.startswith("MatMul")]
        .groupby(["Type", "Input Shapes", "Output Shapes"])
        .groups
    )
    with tempfile.TemporaryDirectory() as home:
        unchanged = audit(frame, hardware=CHIP, home=home)
        marked = [each for each in unchanged.kernels if each.marked]
        print(
            f"Unchanged: {unchanged.judged_share:.0%} of the time is judged, and {len(marked)} kernels are marked"
        )
        for each in marked:
            print(
                f"  {each.name}, {each.calls} calls: {each.measured_us:.0f} us against {each.expected_us:.0f}"
            )
        for factor in FACTORS:
            found = 0
            for (name, *_), rows in products.items():
                slowed = frame.copy()
                slowed.loc[rows, "Duration(us)"] *= factor
                mean_us = slowed.loc[rows, "Duration(us)"].mean()
                own = (
                    each
                    for each in audit(slowed, hardware=CHIP, home=home).kernels
                    if each.name == name
                )
                found += any(each.marked and isclose(each.measured_us, mean_us) for each in own)
            print(f"Slowed {factor} times: {found} of {len(products)} are marked")


if __name__ == "__main__":
    main()
