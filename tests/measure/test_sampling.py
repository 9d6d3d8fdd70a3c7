"""What the sampler does with a device's answers. The workers are scripted."""

import csv
import json

import pytest

from opperf_ml.core.errors import UsageError
from opperf_ml.core.home import Home
from opperf_ml.hardware import find_profile
from opperf_ml.measure.device import protocol
from opperf_ml.measure.run.device_names import device_names
from opperf_ml.measure.run.opening import open_setup
from opperf_ml.measure.run.options import MeasuringOptions
from opperf_ml.measure.run.session import Session
from opperf_ml.ops import get_family
from opperf_ml.sampler import Sampler
from tests.measure.scripted import stored_failures, stored_rows

SAMPLE = ("sample", "--op", "gemm", "--strategy", "random", "--json")
TRAIN = ("train", "--op", "gemm", "--trials", 1, "--json")


def collect(home, **keywords):
    """Measure GEMMs, the held-out sweeps included, and return the session's rows."""
    gemm = get_family("gemm")
    options = MeasuringOptions.from_keywords(keywords, holdout=True)
    with open_setup(gemm, None, Home(home), options) as setup:
        return Session(setup, gemm, base=None).run()


def test_the_budget_is_a_total_for_each_dtype(run, script):
    assert run(*SAMPLE, "--budget", 8).json["measured"] == 8
    assert run(*SAMPLE, "--budget", 12, "--seed", 5).json["measured"] == 4
    requests = len(script.journal)
    assert run(*SAMPLE, "--budget", 12).json["measured"] == 0
    assert len(script.journal) == requests
    result = run(*SAMPLE, "--budget", 5, "--dtype", "W8A8").json
    assert (result["measured"], result["train_shapes"]) == (5, 17)


def test_held_out_sweeps_are_stable_unaligned_and_never_told(script, home, told):
    first = collect(home, budget=30)
    held = [row.shape for row in first.holdout]
    assert len(held) > 40
    assert any(shape["m"] > 32 and shape["m"] % 16 for shape in held)
    again = collect(home, budget=30)
    assert (again.measured, again.train, again.holdout) == (0, first.train, first.holdout)
    assert len(told) == 60
    assert not any(shape in held for shape, _ in told)


def test_a_shape_stored_for_training_is_never_held_out(run, script, home, tmp_path):
    planned = run(*SAMPLE, "--budget", 1, "--dry-run", "--holdout-sweeps").json["shapes"]
    held = next(shape for shape in planned if shape["role"] == "holdout")
    (tmp_path / "one.csv").write_text(f"m,n,k\n{held['m']},{held['n']},{held['k']}\n")
    run(*SAMPLE, "--shapes", tmp_path / "one.csv")
    collected = collect(home, budget=1)
    assert len(collected.holdout) == len(planned) - 2  # Less that shape, and the one for training.
    assert collected.train[0].shape not in [row.shape for row in collected.holdout]


def test_methods_and_software_are_never_mixed(run, script):
    run(*SAMPLE, "--budget", 4)
    warm = run(*SAMPLE, "--budget", 3, "--cache", "warm")
    assert warm.json["train_shapes"] == 3
    assert "4 stored rows (graph-cold)" in warm.err
    script.set(cann="9.0.0")
    newer = run(*SAMPLE, "--budget", 2)
    assert newer.json["train_shapes"] == 2
    assert "other software" in newer.err


def test_a_row_faster_than_peak_is_flagged_and_left_out(run, script, home, shapes_file):
    script.set(impossible={"m": 7})
    outcome = run(*SAMPLE, "--shapes", shapes_file(5, 6, 7))
    assert (outcome.json["train_shapes"], outcome.json["flagged"]) == (2, 1)
    assert [row.shape["m"] for row in stored_rows(home) if "peak" in row.flag] == [7]


def test_the_control_shape_shows_drift(run, script, home):
    assert "control shape" not in run(*SAMPLE, "--budget", 2).err
    script.set(slowdown=1.3)
    assert "takes 1.30 times" in run(*SAMPLE, "--budget", 4).err
    assert [row.details["control_drift"] for row in stored_rows(home)] == [1, 1, 1.3, 1.3]


@pytest.mark.parametrize(("works_for", "most_requests"), [(0, 3), (6, 18)])
def test_a_run_where_everything_fails_stops_early(run, script, home, works_for, most_requests):
    script.set(works_for={"npu:0": works_for})
    outcome = run(*SAMPLE)
    assert outcome.status == 2
    assert "stopped early" in outcome.err
    assert "as scripted" in outcome.err.splitlines()[-1]
    assert len(script.journal) <= most_requests
    assert stored_failures(home)


def test_a_kernel_that_never_works_is_left_out_after_its_probes(run, script):
    script.set(failing={"kind": "rope"})
    command = ("sample", "--op", "elementwise", "--strategy", "random", "--json")
    outcome = run(*command, "--budget", 60, "--holdout-sweeps")
    assert outcome.json["train_shapes"] == 60
    assert "leaving out rope-bf16" in outcome.err
    assert sum(request["shapes"][0]["kind"] == "rope" for request in script.journal) == 3


def test_an_undocumented_head_size_is_probed_apart_from_the_rest(run, script, home):
    script.set(failing={"head_dim": 64})
    outcome = run("sample", "--op", "attention", "--budget", 40, "--strategy", "random", "--json")
    assert outcome.json["train_shapes"] == 40
    assert "leaving out decode-bf16 at head_dim 64" in outcome.err
    assert len(outcome.json["failures"]) == 6


def test_rows_of_another_call_keep_their_meaning(run, script, home):
    for dtype in ("bf16", "int8"):
        run(*SAMPLE, "--budget", 3, "--dtype", dtype)
    script.set(variants={"gemm int8": {"variant": "static"}})
    assert run(*SAMPLE, "--budget", 3, "--dtype", "bf16").json["measured"] == 0
    assert run(*SAMPLE, "--budget", 3, "--dtype", "int8").json["measured"] == 3
    assert [row.software.get("variant") for row in stored_rows(home)] == [None] * 6 + ["static"] * 3


def test_vector_inputs_stay_in_cache_unless_told(run, script, home):
    for more in ((), ("--cache", "cold")):
        run("sample", "--op", "elementwise", "--budget", 1, "--strategy", "random", *more)
    rows = stored_rows(home, "elementwise")
    assert [row.method for row in rows] == ["graph-warm", "graph-cold"]


def test_two_workers_on_one_device_are_refused(run, script, home):
    script.set(identity="0")
    outcome = run(*SAMPLE, "--devices", "npu:0,1")
    assert outcome.status == 2
    assert "both their host's device 0" in outcome.err
    assert not home.exists()


@pytest.mark.parametrize(("chip", "flagged"), [("Ascend910B4", 0), ("Ascend910B3", 1)])
def test_an_unconfirmed_clock_has_a_margin(run, script, tmp_path, chip, flagged):
    script.set(chips={"npu:0": chip}, slowdown=250 / (1.1 * find_profile(chip).fp16_tflops))
    (tmp_path / "one.csv").write_text("m,n,k\n8192,8192,8192\n")
    assert run(*SAMPLE, "--shapes", tmp_path / "one.csv").json["flagged"] == flagged


def test_failures_are_not_tried_again_unasked(run, script, shapes_file):
    script.set(failing={"m": 6})
    assert len(run(*SAMPLE, "--shapes", shapes_file(5, 6, 7)).json["failures"]) == 1
    requests = len(script.journal)
    assert "--retry-failed" in run(*SAMPLE, "--shapes", shapes_file(5, 6, 7)).err
    assert len(script.journal) == requests


def test_devices_share_the_work_and_a_lost_one_is_made_up_for(run, script, home):
    script.set(seconds=0.01, vanishes={"npu:1": 4}, works_for={"npu:2": 3})
    outcome = run(*SAMPLE, "--devices", "npu:0-2", "--budget", 120)
    assert outcome.json["train_shapes"] == 120
    assert outcome.err.count("going on with") == 2
    assert {row.device.split()[0] for row in stored_rows(home)} == {"npu:0", "npu:1", "npu:2"}


def test_different_chips_are_refused(run, script, home):
    script.set(chips={"npu:1": "Ascend910B4"})
    outcome = run(*SAMPLE, "--devices", "npu:0,1")
    assert outcome.status == 2
    assert "Ascend910B2" in outcome.err
    assert "Ascend910B4" in outcome.err
    assert not home.exists()


def test_rows_are_not_filed_under_another_chips_name(run, script):
    assert "npu:0 is ascend-910b2" in run(*SAMPLE, "--hardware", "h100-sxm").err
    assert run(*SAMPLE, "--hardware", "rack-7", "--budget", 1).json["hardware"] == "rack-7"
    script.set(chips={"npu:0": "Ascend910B9"})
    unknown = run(*SAMPLE, "--budget", 1)
    assert unknown.json["hardware"] == "ascend910b9"
    assert "has no profile" in unknown.err


def test_the_profiler_takes_many_shapes_and_isolates_a_bad_one(run, script, shapes_file):
    script.set(failing={"m": 9}, kind=protocol.FAULT)
    result = run(*SAMPLE, "--timer", "profiler", "--shapes", shapes_file(*range(1, 31))).json
    assert result["train_shapes"] == 29
    assert [row["shape"]["m"] for row in result["failures"]] == [9]
    assert max(len(request["shapes"]) for request in script.journal) == 24


def test_minutes_end_the_run(run, script):
    script.set(seconds=0.05)
    # This compiles, which would otherwise take the whole time.
    run(*SAMPLE, "--minutes", 0.1, "--dry-run")
    outcome = run(*SAMPLE, "--minutes", 0.1)
    assert 0 < outcome.json["measured"] <= 121
    assert "the time is up" in outcome.err


def test_target_error_ends_the_run(run, script, told, monkeypatch):
    monkeypatch.setattr(Sampler, "fresh_error_pct", lambda self: 100 / len(told) if told else None)
    measured = run(*SAMPLE, "--target-error", 10).json["measured"]
    assert 10 <= measured < 15  # The shapes that were already drawn are finished.


def test_dry_run_lists_what_the_run_then_measures(run, script, home):
    planned = run(*SAMPLE, "--budget", 20, "--dry-run", "--max-latency-ms", 2).json
    assert not home.exists()
    assert len(script.journal) == 3
    assert all(
        0 < shape["expected_us"] <= 2000 and shape["memory_mib"] > 0 for shape in planned["shapes"]
    )
    run(*SAMPLE, "--budget", 20, "--max-latency-ms", 2)
    for shape, row in zip(planned["shapes"], stored_rows(home), strict=True):
        assert row.shape.items() <= shape.items()
        assert 1 / 3 < row.latency_us / shape["expected_us"] < 3


@pytest.mark.parametrize(
    "limit", [("--budget", 20), ("--budget", 20, "--minutes", 5), ("--from", "910b2")]
)
def test_naming_the_chip_after_a_finished_training_measures_nothing(run, script, untracked, limit):
    rows = run(*TRAIN, *limit).json["training_rows"]
    requests = len(script.journal)
    assert run(*TRAIN, "--hardware", "910b2").json["training_rows"] == rows
    assert len(script.journal) == requests


def test_naming_the_chip_finishes_an_interrupted_training_as_it_was_asked(
    run, script, home, untracked
):
    script.set(works_for={"npu:0": 95})
    assert run(*TRAIN, "--budget", 60, "--dtype", "w8a8", "--strategy", "random").status == 2
    earlier = sum(row.role == "train" for row in stored_rows(home))
    assert 10 <= earlier < 60
    script.loss_marker("npu:0").touch()
    elsewhere = run(*TRAIN, "--hardware", "910b2")
    assert elsewhere.json["training_rows"] == earlier
    assert "cannot go on here" in elsewhere.err
    script.loss_marker("npu:0").unlink()
    script.set()
    assert run(*TRAIN, "--hardware", "910b2").json["training_rows"] == 60
    assert {row.shape["dtype"] for row in stored_rows(home)} == {"w8a8"}
    assert not list(home.glob("unfinished/*/*"))


def test_a_finished_training_settles_an_interrupted_one_of_its_dtype(run, script, untracked):
    script.set(works_for={"npu:0": 95})
    assert run(*TRAIN, "--budget", 60).status == 2
    script.set()
    rows = run(*TRAIN, "--budget", 20, "--dtype", "bfloat16").json["training_rows"]
    assert run(*TRAIN, "--hardware", "910b2").json["training_rows"] == rows < 60


def test_adapting_measures_only_shapes_that_the_base_never_saw(run, script, home, untracked):
    run(*TRAIN, "--budget", 40)
    script.set(cann="9.0.0")
    assert run(*TRAIN, "--from", "910b2", "--force").json["error"]["basis"] == "held-out"
    training = [row for row in stored_rows(home) if row.role == "train"]
    old = [row.shape for row in training if row.software["cann"] == "8.5.1"]
    new = [row.shape for row in training if row.software["cann"] == "9.0.0"]
    assert len(new) == 40
    assert not any(shape in old for shape in new)


def test_a_models_shapes_are_favoured(run, script, home, tmp_path):
    config = {
        "model_type": "llama",
        "hidden_size": 4000,
        "intermediate_size": 9000,
        "num_hidden_layers": 2,
        "num_attention_heads": 40,
        "num_key_value_heads": 8,
        "vocab_size": 32000,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    run(
        "sample", "--op", "gemm", "--budget", 60, "--model", tmp_path / "config.json", "--tp", "1,2"
    )
    shapes = [row.shape for row in stored_rows(home)]
    of_the_model = [shape for shape in shapes if 4000 in (shape["n"], shape["k"])]
    assert len(of_the_model) >= 20
    assert {9000, 4500} <= {shape["k"] for shape in of_the_model}


def test_out_holds_the_rows_for_training_elsewhere(run, script, home, tmp_path):
    run(*SAMPLE, "--budget", 6, "--out", tmp_path / "rows.csv")
    with (tmp_path / "rows.csv").open() as file:
        written = [(int(row["m"]), float(row["latency_us"])) for row in csv.DictReader(file)]
    assert written == [(row.shape["m"], row.latency_us) for row in stored_rows(home)]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (("--tp", "2"), "--model"),
        (("--tp", "2,x", "--model", "c.json"), "'x'"),
        (("--dtype", "int3"), "bf16"),
        (("--dtype", "fp8"), "no such type"),
        (("--device", "tpu:0"), "npu, cuda or cpu"),
        (("--device", "npu:0", "--devices", "npu:1"), "--devices"),
        (("--ray", "local"), "running cluster"),
        (("--minutes", "nan"), "positive"),
        (("--budget", "0"), "at least 1"),
        (("--timeout-s", "1e12"), "at most"),
        (("--max-latency-ms", "1e-9"), "raise --max-latency-ms"),
        (("--shapes", "missing.csv"), "missing.csv"),
        (("--out", "."), "folder"),
        (("--op", "collective"), "two or more devices"),
    ],
)
def test_mistakes_get_one_line(run, script, words, cause):
    outcome = run(*SAMPLE, *words)
    assert outcome.status == 2
    assert cause in outcome.err.splitlines()[-1]


def test_device_lists():
    assert device_names(" NPU:0-2, 5,npu:7") == ["npu:0", "npu:1", "npu:2", "npu:5", "npu:7"]
    assert device_names("cuda") == ["cuda:0"]
    for text in ("npu:3-1", "npu:0,0", "npu:0,cuda:1", "npu:0-999", "npu:", ""):
        with pytest.raises(UsageError):
            device_names(text)
