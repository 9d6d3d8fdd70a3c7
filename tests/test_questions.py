"""What is slow, what changed, and how a curve runs."""

import io

import numpy as np
import pandas as pd
import pytest

from opperf_ml import Predictor, predict
from opperf_ml.bundle.file import write_bundle
from opperf_ml.workflows import audit, compare, import_files, sweep
from tests.made_up import gemm_rows, write_table

PNG = b"\x89PNG"


def profile(*calls, cores=24):
    """Of products that take their prediction times a factor, and one kernel that is no op of ours."""
    rows = [("Cast", "8", "8", 1000.0)]
    for m, n, k, factor in calls:
        rows.append(
            (
                "MatMulV2",
                f"{m},{k};{n},{k}",
                f"{m},{n}",
                factor * predict("gemm", (m, n, k), timing="serving"),
            )
        )
    frame = pd.DataFrame(rows, columns=["Type", "Input Shapes", "Output Shapes", "Duration(us)"])
    types = {
        "Input Data Types": "DT_BF16;DT_BF16",
        "Output Data Types": "DT_BF16",
        "Block Dim": cores,
    }
    return frame.assign(**types, **{"Input Formats": "ND;ND", "Output Formats": "ND"})


def test_an_audit_ranks_by_time_lost_and_marks_only_what_is_outside(caplog):
    usual, doubled, straggler = (2048, 4096, 8192), (1024, 2048, 4096), (512, 1024, 4096)
    calls = (
        [(*usual, 1.03)] * 10 + [(*doubled, 2)] * 20 + [(*straggler, 0.99)] * 30 + [(*straggler, 4)]
    )
    done = audit(frame := profile(*calls))
    assert [(each.shape["m"], each.calls, each.marked) for each in done.kernels] == [
        (1024, 20, True), (2048, 10, False), (512, 1, True),
    ]  # fmt: skip
    first = done.kernels[0]
    assert (first.name, first.padded) == ("MatMulV2", None) and first.limited_by in (
        "cube",
        "l1_load",
    )
    assert first.lost_us == pytest.approx(20 * first.expected_us) and "cores" not in caplog.text
    assert done.judged_share == pytest.approx(1 - 1000 / frame["Duration(us)"].sum())


def test_an_audit_names_a_faster_padding_and_a_wrong_chip(run, tmp_path):
    profile((128, 4096, 4097, 1.0), cores=20).to_csv(tmp_path / "kernel_details.csv", index=False)
    profile((128, 4096, 4097, 1.0)).to_csv(tmp_path / "op_summary_1.csv", index=False)
    outcome = run("audit", tmp_path, "--json")
    (kernel,) = outcome.json["kernels"]
    assert kernel["calls"] == 1 and kernel["padded"]["shape"]["k"] % 128 == 0
    assert (
        "20 cores" in outcome.err
        and "ascend-910b3" in outcome.err
        and "if padded to" in run("audit", tmp_path).out
    )


def test_slowed_kernels_of_a_real_profile_are_marked(shared):
    frame = pd.read_csv(shared / "data/raw/profiler/llm-train/kernel_details.csv")
    products = frame[frame.Type.str.startswith("MatMul")].groupby(
        ["Type", "Input Shapes", "Output Shapes"]
    )
    slowed = {}
    for key, factor in zip(
        products["Duration(us)"].sum().nlargest(3).index, (1.5, 2, 4), strict=True
    ):
        rows = products.get_group(key).index
        frame.loc[rows, "Duration(us)"] *= factor
        slowed[key[0], len(rows), round(frame.loc[rows, "Duration(us)"].mean())] = factor
    marked = {
        (k.name, k.calls, round(k.measured_us))
        for k in audit(frame, hardware="ascend-910b4").kernels
        if k.marked
    }
    assert slowed.keys() <= marked


def test_two_labels_differ_only_where_they_really_do(run, tmp_path):
    old, new = gemm_rows(60, noise=0), gemm_rows(60, noise=0.02)
    new.latency_us[:3] *= [2, 1.3, 0.7]
    for label, rows in (("cann-8.5", old), ("$9", new)):
        import_files(write_table(tmp_path / "rows.csv", rows), hardware="my-chip", label=label)
    words = "compare", "--op", "gemm", "cann-8.5", "$9"
    done = run(*words, "--json", "--plot", tmp_path / "change.png").json
    assert [round(each["ratio"], 1) for each in done["changed"]] == [2, 0.7, 1.3]
    assert done["ratio"] == pytest.approx(1.01, abs=0.01) and (
        tmp_path / "change.png"
    ).read_bytes().startswith(PNG)
    assert (
        sum(each["shapes"] for each in done["by_size"].values())
        == done["by_regime"]["bf16"]["shapes"]
        == 60
    )
    assert [run(*words, "--max-slowdown", limit).status for limit in (50, 150)] == [1, 0]
    assert "labels are $9, cann-8.5" in run("compare", "--op", "gemm", "cann-8.5", "cann-9").err


def test_chips_and_bundles_are_compared_by_their_predictions(training, tmp_path):
    assert 1.2 < compare("gemm", "ascend-910b2", "ascend-910b4").ratio < 2.1
    assert compare("gemm", "h100-sxm", "ascend-910b2", dtype="bf16").ratio > 1
    write_bundle(training.bundle, tmp_path / "gemm.npz")
    same = compare("gemm", tmp_path / "gemm.npz", str(tmp_path / "gemm.npz"))
    assert (same.ratio, same.changed) == (1, []) and "held-out" in same.a


def test_a_sweep_gives_each_shapes_answer_and_finds_the_stored_ones(run, tmp_path):
    table = pd.read_csv(
        io.StringIO(run("predict", "--op", "gemm", "m=1:64:9", "n=4096", "k=7168").out)
    )
    expected = Predictor().predict_many("gemm", {"m": np.arange(1, 65, 9), "n": 4096, "k": 7168})
    assert table.predicted_us.tolist() == pytest.approx(expected)
    import_files(
        pd.DataFrame({"m": [5, 9, 999], "n": [4096, 512, 4096], "k": 7168, "latency_us": 900}),
        hardware="910b2",
    )
    done = sweep("gemm", {"m": range(1, 100), "n": 4096, "k": 7168}, plot=tmp_path / "curve.png")
    assert done.measured == 1 and (tmp_path / "curve.png").read_bytes().startswith(PNG)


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
    assert outcome.status == 2 and cause in outcome.err


def test_a_plot_names_the_extra_that_it_needs(run, monkeypatch):
    monkeypatch.setattr("opperf_ml.core.extras.installed", lambda module: module != "matplotlib")
    assert (
        "opperf-ml[train]"
        in run("predict", "--op", "gemm", "m=1:9", "n=8", "k=8", "--plot", "curve.png").err
    )
