"""An adapted model's error and intervals, against shapes that neither it nor its base has seen."""

import numpy as np
import pandas as pd
import pytest

from opperf_ml import workflows
from opperf_ml.bundle.directory import BundleDirectory
from opperf_ml.bundle.file import read_bundle
from opperf_ml.data.rows import Rows
from opperf_ml.query.scores import load_alone, score
from opperf_ml.train import train
from tests.compatibility.pins import FIXTURES
from tests.made_up import CHIP, GEMM, gemm_rows

# Each shape has a quirk of its own, which a base can only learn by heart.
TABLE = gemm_rows(900, noise=0.08)
KNOWN = TABLE[0::3]  # The base is trained on these.
NEW = TABLE[1::3]
TEST = TABLE[2::3]


@pytest.fixture(scope="module")
def base():
    return train(GEMM, CHIP, KNOWN, trials=1, baselines=False).bundle


def upgraded(*tables, dtype="bf16"):
    """The tables' shapes in this dtype, as if new software had made them a fifth slower."""
    column = GEMM.names.index("dtype")
    codes = np.vstack([table.codes for table in tables])
    codes[:, column] = GEMM.fields[column].encode(dtype)
    return Rows(codes, 1.2 * np.concatenate([table.latency_us for table in tables]))


def as_frame(rows, scatter=0.0):
    """The rows as a DataFrame. `scatter` slows each by a random share."""
    noise = np.exp(np.random.default_rng(0).normal(0, scatter, len(rows)))
    shapes = pd.DataFrame(map(GEMM.decode, rows.codes))
    return shapes.assign(latency_us=rows.latency_us * (1 + np.abs(noise - 1)))


@pytest.mark.parametrize(
    ("known", "new", "dtype", "basis", "scored"),
    [
        (40, 0, "bf16", "estimated", 40),
        (40, 0, "fp16", "estimated", 40),
        (60, 40, "bf16", "cross-validated", 40),
    ],
)
def test_the_reported_error_and_the_intervals_hold_on_new_shapes(
    base, known, new, dtype, basis, scored
):
    rows = upgraded(KNOWN[:known], NEW[:new], dtype=dtype)
    adapted = train(GEMM, CHIP, rows, base=base, trials=1)
    reported = adapted.scores.figures()
    truth = score(load_alone(adapted.bundle), upgraded(TEST, dtype=dtype), "").figures()
    assert adapted.scores.basis == basis
    assert reported["rows"] == scored
    assert 0.75 < reported["mape_pct"] / truth["mape_pct"] < 1.4
    assert truth["coverage_pct"] > 82
    assert adapted.bundle.has_seen(upgraded(KNOWN, dtype=dtype).codes, through_base=True).all()


def test_held_out_rows_that_the_base_saw_are_not_scored(base):
    def scores_on(*tables):
        holdout = upgraded(*tables)
        return train(GEMM, CHIP, upgraded(NEW[:30]), holdout=holdout, base=base, trials=1).scores

    fair = scores_on(TEST)
    assert scores_on(KNOWN, TEST).summary() == fair.summary()
    unfair = scores_on(KNOWN)
    assert unfair.basis == "estimated"
    assert unfair.figures()["mape_pct"] > 0.9 * fair.figures()["mape_pct"]


def test_an_adapted_model_is_defended_and_evaluated_on_its_bases_shapes(
    base, home, untracked, caplog
):
    BundleDirectory(home / "models").install(base)
    chip = "ascend-910-9372"
    workflows.import_files(as_frame(KNOWN[:60]), hardware=chip)
    workflows.train("gemm", hardware=chip, base=CHIP.name, trials=1)

    few = KNOWN[100:112]
    worse = workflows.train("gemm", hardware=chip, data=as_frame(few, scatter=0.5), trials=1)
    assert worse.kept_aside

    workflows.import_files(as_frame(few), hardware=chip)
    evaluated = workflows.evaluate("gemm", hardware=chip)
    assert evaluated.error["rows"] == 12
    assert evaluated.trained_on == 0
    assert "base may have been trained on 12" in caplog.text


def test_a_base_that_an_older_release_adapted_may_have_seen_anything():
    old = read_bundle(FIXTURES / "home-6e7dc00" / "models" / "rack-7" / "gemm.npz")
    assert train(GEMM, CHIP, NEW[:30], base=old, trials=1).scores.basis == "estimated"
