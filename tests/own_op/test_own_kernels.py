"""Timing a user's kernel in real workers, whatever that kernel does."""

import json
import math

import pytest

from opperf_ml import DeviceError, Predictor, workflows
from opperf_ml.core.home import Home
from opperf_ml.measure.kernel_file import KernelFile
from opperf_ml.measure.run import drift
from opperf_ml.workflows._train import resume

DEFINITION = {
    "name": "fill",
    "flops": "n",
    "bytes": "4 * n",
    "fields": {"n": [64, 65536]},
    "variants": {"way": ["good", "raises", "hangs", "crashes", "no_call"]},
}
KERNEL = """
import os, time
import numpy as np

def make(device, n, way):
    assert device == "cpu"
    print("Users' kernels print.")
    if way == "raises":
        raise ValueError("does not compile")
    values = np.empty(n, np.float32)
    calls = {"good": lambda: values.fill(1), "hangs": lambda: time.sleep(60), "crashes": os.abort}
    return calls.get(way)
"""


@pytest.fixture
def kernel(tmp_path):
    workflows.define(DEFINITION)
    (tmp_path / "kernels.py").write_text(KERNEL)
    return f"{tmp_path / 'kernels.py'}:make"


def test_each_kind_of_failure_is_recorded_and_costs_no_other_row(kernel, tmp_path):
    shapes = ["64,good", "64,raises", "64,hangs", "128,good", "64,crashes", "64,no_call"]
    (tmp_path / "shapes.csv").write_text("\n".join(["n,way", *shapes]))
    # The probes come from the grid, so there only the listed shapes may be slow to fail.
    guarded = KERNEL.replace("    if way ==", '    way = way if n == 64 else "good"\n    if way ==')
    (tmp_path / "kernels.py").write_text(guarded)
    sampled = workflows.sample(
        "fill",
        kernel=kernel,
        device="cpu",
        shapes=tmp_path / "shapes.csv",
        timeout_s=3,
        cache="cold",
    )
    assert sorted(sampled.table["n"]) == [64, 128]
    failures = {failure["shape"]["way"]: failure for failure in sampled.failures}
    assert failures["raises"]["reason"] == "kernels.py, line 10: ValueError: does not compile"
    assert "must return the call to time" in failures["no_call"]["reason"]
    assert (failures["hangs"]["kind"], failures["crashes"]["kind"]) == ("hang", "crash")


def test_training_on_a_kernel_leaves_out_the_variant_that_fails(kernel, untracked, monkeypatch):
    monkeypatch.setitem(drift._TOLERANCE, "cpu", math.inf)  # A busy machine is not waited for.
    workflows.define(DEFINITION | {"variants": {"way": ["good", "raises"]}})
    trained = workflows.train("fill", kernel=kernel, device="cpu", budget=12, trials=1)
    assert (trained.training_rows, trained.error["basis"]) == (12, "held-out")
    ranked = Predictor("cpu").best_variants("fill", {"n": 1000})
    assert [entry.variant for entry in ranked] == [{"way": "good"}]
    rows = workflows.export().table
    sizes = {"train": set(), "holdout": set()}
    for n, role in zip(rows["n"], rows["role"], strict=True):
        sizes[role].add(n)
    assert sizes["train"].isdisjoint(sizes["holdout"])


def test_a_file_that_cannot_be_imported_blames_no_shape(kernel, tmp_path):
    (tmp_path / "kernels.py").write_text("import no_such_compiler")
    with pytest.raises(DeviceError, match="line 1: ModuleNotFoundError"):
        workflows.sample("fill", kernel=kernel, device="cpu")
    assert workflows.status().measurements == []


def test_a_function_that_forgets_the_device_is_told_its_arguments(kernel, tmp_path):
    (tmp_path / "kernels.py").write_text("def make(n, way): ...")
    with pytest.raises(DeviceError, match=r"must be make\(device, n, way\)"):
        workflows.sample("fill", kernel=kernel, device="cpu")


def test_only_a_change_of_code_makes_another_version(kernel, tmp_path):
    def version(source):
        (tmp_path / "kernels.py").write_text(source)
        return KernelFile.from_text("kernel", kernel).version

    assert version(KERNEL) == version(f"# A comment.\n{KERNEL}\n\n")
    assert version(KERNEL) != version(KERNEL.replace("fill(1)", "fill(2)"))


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("--op fill", "needs --kernel"),
        ("--op fill --kernel kernels.py", "must be FILE:FUNCTION"),
        ("--op fill --kernel missing.py:make", "cannot read missing.py"),
        ("--op fill --kernel broken.py:make", "broken.py is not valid Python"),
        ("--op fill --kernel kernels.py:make --dtype fp16", "fill lists no dtype"),
        ("--op gemm --kernel kernels.py:make", "goes with an op of your own"),
        ("--op all --kernel kernels.py:make", "times one op"),
    ],
)
def test_a_mistake_is_refused_before_a_device_opens(
    words, complaint, kernel, run, monkeypatch, tmp_path
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "broken.py").write_text("def make(:")
    outcome = run("sample", *words.split())
    assert outcome.status == 2
    assert complaint in outcome.err


def test_a_note_in_the_home_cannot_have_a_kernel_run(kernel, home):
    note = home / "unfinished" / "cpu" / "fill.fp32.json"
    note.parent.mkdir(parents=True)
    note.write_text(json.dumps({"kernel": kernel, "budget": 20}))
    assert resume.unfinished_trainings(Home(home), "cpu", "fill", None) == []
