"""The dispatcher's table, where no one cut makes room for the best variant."""

import pandas as pd
import pytest

from opperf_ml import workflows
from tests.own_op.tiled import CHIP

CORNERED = {
    "name": "cornered",
    "flops": "0",
    "bytes": "1e8 if wide else 2e8",
    "constraints": ["not wide or (n >= 1024 and k <= 1024)"],
    "fields": {"n": [64, 8192], "k": [64, 8192]},
    "variants": {"wide": [False, True]},
}


@pytest.mark.filterwarnings("ignore::opperf_ml.UnmeasuredWarning")
def test_a_variant_that_runs_only_in_a_corner_gets_that_corner(tmp_path):
    workflows.define(CORNERED)
    exported = workflows.export(
        "cornered", format="variants", hardware=CHIP, out=tmp_path / "t.csv"
    )
    ranges = pd.read_csv(exported.out)
    assert ranges.wide.equals((ranges.n_min >= 1024) & (ranges.k_max <= 1024))
    assert ranges.wide.equals((ranges.n_max >= 1024) & (ranges.k_min <= 1024))
