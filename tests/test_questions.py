"""What is slow, what changed, and how a curve runs: `audit`, `compare` and `sweep`."""

import io

import numpy as np
import pandas as pd
import pytest

from opperf_ml import Predictor, predict
from opperf_ml.bundle.file import write_bundle
from opperf_ml.workflows import audit, compare, import_files, sweep
from tests.made_up import gemm_rows, write_table

UNMODELLED_US = 1000.0


def is_png(path):
    return path.read_bytes().startswith(b"\x89PNG")


def products(m, n, k, *, slowdown=1.0, calls=1):
    """A profile's rows for a matrix product that takes `slowdown` times its prediction."""
    time_us = slowdown * predict("gemm", (m, n, k), timing="serving")
    return [("MatMulV2", f"{m},{k};{n},{k}", f"{m},{n}", time_us)] * calls


def profile(rows, cores=24):
    """A kernel_details.csv of these rows, and of one kernel that is no op of ours."""
    columns = ["Type", "Input Shapes", "Output Shapes", "Duration(us)"]
    frame = pd.DataFrame([("Cast", "8", "8", UNMODELLED_US), *rows], columns=columns)
    frame["Input Data Types"] = "DT_BF16;DT_BF16"
    frame["Output Data Types"] = "DT_BF16"
    frame["Block Dim"] = cores
    frame["Input Formats"] = "ND;ND"
    frame["Output Formats"] = "ND"
    return frame


def test_an_audit_ranks_by_time_lost_and_marks_only_what_is_outside(caplog):
    usual = products(2048, 4096, 8192, slowdown=1.03, calls=10)
    doubled = products(1024, 2048, 4096, slowdown=2, calls=20)
    quick = products(512, 1024, 4096, slowdown=0.99, calls=30)
    straggler = products(512, 1024, 4096, slowdown=4)
    frame = profile(usual + doubled + quick + straggler)

    audited = audit(frame)
    listed = [(kernel.shape["m"], kernel.calls, kernel.marked) for kernel in audited.kernels]
    assert listed == [(1024, 20, True), (2048, 10, False), (512, 1, True)]
    worst = audited.kernels[0]
    assert worst.name == "MatMulV2"
    assert worst.padded is None
    assert worst.limited_by in ("cube", "l1_load")
    assert worst.lost_us == pytest.approx(20 * worst.expected_us)
    assert audited.judged_share == pytest.approx(1 - UNMODELLED_US / frame["Duration(us)"].sum())
    assert "cores" not in caplog.text


def test_an_audit_names_a_faster_padding_and_a_wrong_chip(run, tmp_path):
    unaligned = products(128, 4096, 4097)
    profile(unaligned, cores=20).to_csv(tmp_path / "kernel_details.csv", index=False)
    profile(unaligned).to_csv(tmp_path / "op_summary_1.csv", index=False)

    outcome = run("audit", tmp_path, "--json")
    (kernel,) = outcome.json["kernels"]
    assert kernel["calls"] == 1
    assert kernel["padded"]["shape"]["k"] % 128 == 0
    assert "20 cores" in outcome.err
    assert "ascend-910b3" in outcome.err
    assert "if padded to" in run("audit", tmp_path).out


def test_slowed_kernels_of_a_real_profile_are_marked(shared):
    frame = pd.read_csv(shared / "data/raw/profiler/llm-train/kernel_details.csv")
    matmuls = frame[frame.Type.str.startswith("MatMul")]
    by_kernel = matmuls.groupby(["Type", "Input Shapes", "Output Shapes"])
    costliest = by_kernel["Duration(us)"].sum().nlargest(3).index
    slowed = set()
    for key, slowdown in zip(costliest, (1.5, 2, 4), strict=True):
        name, *_shapes = key
        rows = by_kernel.get_group(key).index
        frame.loc[rows, "Duration(us)"] *= slowdown
        slowed.add((name, len(rows), round(frame.loc[rows, "Duration(us)"].mean())))

    marked = {
        (kernel.name, kernel.calls, round(kernel.measured_us))
        for kernel in audit(frame, hardware="ascend-910b4").kernels
        if kernel.marked
    }
    assert slowed <= marked


def test_two_labels_differ_only_where_they_really_do(run, tmp_path):
    before = gemm_rows(60, noise=0)
    after = gemm_rows(60, noise=0.02)
    after.latency_us[:3] *= [2, 1.3, 0.7]
    for label, rows in (("cann-8.5", before), ("$9", after)):
        import_files(write_table(tmp_path / "rows.csv", rows), hardware="my-chip", label=label)

    words = ("compare", "--op", "gemm", "cann-8.5", "$9")
    compared = run(*words, "--json", "--plot", tmp_path / "change.png").json
    assert [round(change["ratio"], 1) for change in compared["changed"]] == [2, 0.7, 1.3]
    assert compared["ratio"] == pytest.approx(1.01, abs=0.01)
    assert sum(group["shapes"] for group in compared["by_size"].values()) == 60
    assert compared["by_regime"]["bf16"]["shapes"] == 60
    assert is_png(tmp_path / "change.png")

    assert run(*words, "--max-slowdown", 50).status == 1
    assert run(*words, "--max-slowdown", 150).status == 0
    assert "labels are $9, cann-8.5" in run("compare", "--op", "gemm", "cann-8.5", "cann-9").err


def test_chips_and_bundles_are_compared_by_their_predictions(training, tmp_path):
    assert 1.2 < compare("gemm", "ascend-910b2", "ascend-910b4").ratio < 2.1
    assert compare("gemm", "h100-sxm", "ascend-910b2", dtype="bf16").ratio > 1

    path = tmp_path / "gemm.npz"
    write_bundle(training.bundle, path)
    with_itself = compare("gemm", path, str(path))
    assert with_itself.ratio == 1
    assert with_itself.changed == []
    assert "held-out" in with_itself.a


def test_a_sweep_gives_each_shapes_answer(run):
    printed = run("predict", "--op", "gemm", "m=1:64:9", "n=4096", "k=7168").out
    table = pd.read_csv(io.StringIO(printed))
    expected_us = Predictor().predict_many("gemm", {"m": np.arange(1, 65, 9), "n": 4096, "k": 7168})
    assert table.predicted_us.tolist() == pytest.approx(expected_us)


def test_a_sweep_finds_the_stored_shapes_on_its_curve(tmp_path):
    rows = pd.DataFrame({"m": [5, 9, 999], "n": [4096, 512, 4096], "k": 7168, "latency_us": 900})
    import_files(rows, hardware="910b2")
    swept = sweep("gemm", {"m": range(1, 100), "n": 4096, "k": 7168}, plot=tmp_path / "curve.png")
    assert swept.measured == 1
    assert is_png(tmp_path / "curve.png")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (("m=9:1", "n=8"), "rising"),
        (("m=0:9", "n=8"), "m is 0"),
        (("m=1:9999999", "n=8"), "give it a step"),
        (("m=1:9", "n=1:8"), "different ranges"),
        (("m=1", "n=8", "--plot", "curve.png"), "needs a range"),
        (("m=1:9", "n=8", "--plot", "curve.xlsx"), "png"),
    ],
)
def test_a_bad_sweep_gets_one_line(run, words, cause):
    outcome = run("predict", "--op", "gemm", "k=8", *words)
    assert outcome.status == 2
    assert cause in outcome.err


def test_a_plot_names_the_extra_that_it_needs(run, monkeypatch):
    monkeypatch.setattr("opperf_ml.core.extras.installed", lambda module: module != "matplotlib")
    outcome = run("predict", "--op", "gemm", "m=1:9", "n=8", "k=8", "--plot", "curve.png")
    assert "opperf-ml[train]" in outcome.err
