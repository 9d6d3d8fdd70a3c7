"""What `audit` marks in a real profile.

    python experiments/audit_detection.py

The profile is audited as it is, and then with each of its matmul shapes slowed in turn.
"""

import tempfile
from math import isclose

import pandas as pd
from public_data import LLM_TRAIN_PROFILE, data_folder

from opperf_ml.workflows import audit

CHIP = "ascend-910b4"
SLOWDOWNS = (1.5, 2, 4)
DURATION = "Duration(us)"


def report_unchanged(profile: pd.DataFrame, home: str) -> None:
    audited = audit(profile, hardware=CHIP, home=home)
    marked = [kernel for kernel in audited.kernels if kernel.marked]
    print(
        f"Unchanged: {audited.judged_share:.0%} of the time is judged,"
        f" and {len(marked)} kernels are marked"
    )
    for kernel in marked:
        print(
            f"  {kernel.name}, {kernel.calls} calls:"
            f" {kernel.measured_us:.0f} us against {kernel.expected_us:.0f}"
        )


def is_caught(profile: pd.DataFrame, calls: pd.DataFrame, slowdown: float, home: str) -> bool:
    """Slow the calls of one kernel and shape, and say whether `audit` marks that very one."""
    slowed = profile.copy()
    slowed.loc[calls.index, DURATION] *= slowdown
    name = calls["Type"].iloc[0]
    mean_us = slowed.loc[calls.index, DURATION].mean()
    return any(
        kernel.marked and kernel.name == name and isclose(kernel.measured_us, mean_us)
        for kernel in audit(slowed, hardware=CHIP, home=home).kernels
    )


def main() -> None:
    profile = pd.read_csv(data_folder() / LLM_TRAIN_PROFILE / "kernel_details.csv")
    matmuls = profile[profile["Type"].str.startswith("MatMul")]
    shapes = [calls for _, calls in matmuls.groupby(["Type", "Input Shapes", "Output Shapes"])]
    with tempfile.TemporaryDirectory() as home:
        report_unchanged(profile, home)
        for slowdown in SLOWDOWNS:
            caught = [calls for calls in shapes if is_caught(profile, calls, slowdown, home)]
            print(f"Slowed {slowdown} times: {len(caught)} of {len(shapes)} are marked")


if __name__ == "__main__":
    main()
