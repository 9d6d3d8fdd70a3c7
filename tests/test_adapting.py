"""An adapted model's error and intervals, against shapes that neither it nor its base has seen."""

import numpy as np
import pytest

from opperf_ml.data.rows import Rows
from opperf_ml.serving.scoring import score, serve_alone
from opperf_ml.train import train
from tests.made_up import CHIP, GEMM, gemm_rows

# Each shape has a quirk of its own, which a base can only learn by heart.
TABLE = gemm_rows(900, noise=0.08)
KNOWN, NEW, TEST = (TABLE[np.arange(900) % 3 == part] for part in range(3))


@pytest.fixture(scope="module")
def base():
    return train(GEMM, CHIP, KNOWN, trials=1, baselines=False).bundle


def upgraded(*tables, dtype="bf16"):
    codes = np.vstack([each.codes for each in tables])
    codes[:, GEMM.names.index("dtype")] = GEMM.fields[GEMM.names.index("dtype")].encode(dtype)
    return Rows(codes, 1.2 * np.concatenate([each.latency_us for each in tables]))


@pytest.mark.parametrize(
    ("known", "new", "dtype", "basis", "scored"),
    [(40, 0, "bf16", "estimated", 40), (40, 0, "fp16", "estimated", 40), (60, 40, "bf16", "cross-validated", 40)],
)
def test_the_reported_error_and_the_intervals_hold_on_new_shapes(base, known, new, dtype, basis, scored):
    adapted = train(GEMM, CHIP, upgraded(KNOWN[:known], NEW[:new], dtype=dtype), base=base, trials=1)
    reported, truth = (
        adapted.scores.figures(),
        score(serve_alone(adapted.bundle), upgraded(TEST, dtype=dtype), "").figures(),
    )
    assert (adapted.scores.basis, reported["rows"]) == (basis, scored)
    assert 0.75 < reported["mape_pct"] / truth["mape_pct"] < 1.4
    assert truth["coverage_pct"] > 82
    assert adapted.bundle.has_seen(upgraded(KNOWN, dtype=dtype).codes).all()


def test_held_out_rows_that_the_base_saw_are_not_scored(base):
    rows = upgraded(NEW[:30])
    mixed, fair, unfair = (
        train(GEMM, CHIP, rows, holdout=upgraded(*held), base=base, trials=1).scores
        for held in ((KNOWN, TEST), (TEST,), (KNOWN,))
    )
    assert mixed.summary() == fair.summary()
    assert unfair.basis == "estimated" and unfair.figures()["mape_pct"] > 0.9 * fair.figures()["mape_pct"]
