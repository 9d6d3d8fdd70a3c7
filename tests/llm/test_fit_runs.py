"""Fitting to benchmarks. The measured server is our own simulation with known faults."""

import json
import math
import pickle
from pathlib import Path

import numpy as np
import pytest

from opperf_ml import BundleError, DataError, Pool, UsageError, simulate
from opperf_ml.step.carry import carried
from opperf_ml.step.correction.apply import HOST_US, PROMPT_US
from opperf_ml.step.correction.run_fit import FRONT_END_US, GAINS, UNKNOWNS, Posterior
from opperf_ml.step.posteriors import with_posterior
from opperf_ml.workflows import fit_runs
from opperf_ml.workflows._fit_runs.results import measured_runs

FORMAT_3 = Path(__file__).parent / "fixtures" / "correction-v3.json"
LIGHT = {"concurrency": 2, "input_tokens": 512, "output_tokens": 128}
HEAVY = LIGHT | {"concurrency": 32}
# Equal answers end together, and the least change in a step's time can regroup their rounds.
BETWEEN = LIGHT | {"concurrency": 12, "output_spread": 0.3}
LONG = BETWEEN | {"input_tokens": 8192}
OPEN = {"rate": 3.0, "requests": 60, "input_tokens": 512, "output_tokens": 128}
SAVED_RUN = {
    "model_id": "a-model",
    "num_prompts": 8,
    "completed": 8,
    "request_rate": "inf",
    "burstiness": 1.0,
    "max_concurrency": 2,
    "duration": 10.0,
    "total_input_tokens": 4096,
    "total_output_tokens": 1024,
    "mean_ttft_ms": 150.0,
    "mean_tpot_ms": 18.0,
}
PRINTED_TABLE = """\
============ Serving Benchmark Result ============
Successful requests:                     8
Failed requests:                         1
Benchmark duration (s):                  10.00
Total input tokens:                      4096
Total generated tokens:                  1024
Mean TTFT (ms):                          150.00
Median TTFT (ms):                        140.00
Mean TPOT (ms):                          18.00
==================================================
"""


@pytest.fixture(scope="module")
def step(make):
    return make(engine="vllm")


@pytest.fixture(scope="module")
def server(step):
    """Its steps take 1.25 times their prediction and a little more, and its front end is slow."""
    faults = np.zeros(UNKNOWNS)
    faults[GAINS] = math.log(1.25)
    faults[[HOST_US, PROMPT_US, FRONT_END_US]] = (500, 10_000, 20_000)
    return with_posterior(step, Posterior(faults, np.eye(UNKNOWNS)))


@pytest.fixture(scope="module")
def fitted(step, server):
    return fit_runs(step, [measured(server, LIGHT), measured(server, HEAVY)])


@pytest.fixture
def saved_run(tmp_path):
    def saved_run(name="bench.json", **changes):
        (tmp_path / name).write_text(json.dumps(SAVED_RUN | changes))
        return tmp_path / name

    return saved_run


def measured(server, load):
    run = simulate(server, **load)
    return load | {"mean_tpot_ms": run.mean_tpot_us / 1e3, "mean_ttft_ms": run.mean_ttft_us / 1e3}


def means(run):
    return run.mean_ttft_us, run.mean_tpot_us


def spans(step, load):
    run = simulate(step, **load)
    return np.divide(means(run.slow), means(run.fast))


def settings_read(step, path):
    [run] = measured_runs(step, path, {})
    return run.settings


@pytest.mark.parametrize("load", [BETWEEN, OPEN])
def test_other_loads_come_out_right(step, server, fitted, load):
    ttft_us, tpot_us = means(simulate(server, **load))
    assert simulate(step, **load).mean_tpot_us < 0.8 * tpot_us
    run = simulate(fitted, **load)
    assert run.mean_tpot_us == pytest.approx(tpot_us, rel=0.04)
    assert run.mean_ttft_us == pytest.approx(ttft_us, rel=0.1)
    assert run.fast.mean_tpot_us < tpot_us < run.slow.mean_tpot_us


def test_intervals_narrow_most_near_the_fitted_loads(step, fitted):
    assert (spans(fitted, HEAVY) < spans(step, HEAVY)).all()
    assert spans(fitted, HEAVY)[1] < spans(fitted, LONG)[1]


def test_a_slow_front_end_is_not_blamed_on_the_decodes(step):
    result = measured(step, LIGHT)
    result["mean_ttft_ms"] += 60
    run = simulate(fit_runs(step, result), **LIGHT)
    assert run.mean_ttft_us / 1e3 == pytest.approx(result["mean_ttft_ms"], abs=20)
    assert run.mean_tpot_us / 1e3 == pytest.approx(result["mean_tpot_ms"], rel=0.02)


def test_a_short_prompts_slow_start_is_not_multiplied_for_a_long_prompt(make):
    """The usual front end on GPUs is nearly all a time for each token."""
    step = make(hardware="h100-sxm", engine="vllm")
    result = measured(step, LIGHT)
    result["mean_ttft_ms"] += 100
    long_prompts = LIGHT | {"input_tokens": 16 * LIGHT["input_tokens"]}
    before_us = simulate(step, **long_prompts).mean_ttft_us
    after_us = simulate(fit_runs(step, result), **long_prompts).mean_ttft_us
    assert 50e3 < after_us - before_us < 4 * 100e3


def test_a_decode_pool_is_fitted_by_its_tpot(step, server):
    load = BETWEEN | {"prefill": Pool(step)}
    result = measured(server, load)
    run = simulate(fit_runs(step, result | {"mean_ttft_ms": 1e6}), **load)
    assert run.mean_tpot_us / 1e3 == pytest.approx(result["mean_tpot_ms"], rel=0.03)


def test_fitting_again_counts_no_run_twice(server, fitted, caplog):
    again = fit_runs(fitted, [measured(server, LIGHT), measured(server, HEAVY)])
    assert spans(again, BETWEEN) == pytest.approx(spans(fitted, BETWEEN))
    assert "had a correction already" in caplog.text


def test_a_saved_or_pickled_fit_gives_the_same_run(make, fitted, tmp_path):
    fitted.save_correction(tmp_path / "fit.json")
    loaded = make(engine="vllm")
    loaded.load_correction(tmp_path / "fit.json")
    unpickled = make(engine="vllm")
    unpickled._correction = pickle.loads(pickle.dumps(fitted._correction))
    for restored in (loaded, unpickled):
        assert simulate(restored, **BETWEEN).slow == simulate(fitted, **BETWEEN).slow


def test_format_3_still_loads(make):
    """It was fitted to steps of about 1.3 times their prediction, behind a slow front end."""
    step = make(engine="vllm")
    step.load_correction(FORMAT_3)
    batch = [(1, 600)] * 8
    assert step.predict(batch) / make(engine="vllm").predict(batch) == pytest.approx(1.3, abs=0.05)
    assert step._correction.run_fit.front_end_us > 0


def test_runs_that_disagree_are_named(step, caplog):
    result = measured(step, LIGHT)
    fit_runs(step, [result, result | {"mean_tpot_ms": 3 * result["mean_tpot_ms"]}])
    assert "result 2: its TPOT" in caplog.text
    assert "different servers" in caplog.text
    assert "Check that the model, chip, split" in caplog.text


@pytest.mark.parametrize(
    ("results", "error", "message"),
    [
        ([], UsageError, "no results"),
        ([3], UsageError, "a path or a dict"),
        ([LIGHT], UsageError, "result 1: it has no `mean_tpot_ms=`"),
        ([LIGHT | {"mean_tpot_ms": math.nan}], UsageError, "positive"),
        ([LIGHT | {"mean_tpot_ms": 18_000}], DataError, "milliseconds"),
        ([LIGHT | {"mean_tpot_ms": 18, "output_tokens": 1}], DataError, "one token"),
        ([{"concurrency": 2, "mean_tpot_ms": 18}], UsageError, "result 1: give each"),
        ([LIGHT | {"mean_tpot": 18}], TypeError, "mean_tpot_ms"),
        ([LIGHT | {"mean_tpot_ms": 18}] * 101, UsageError, "over 100"),
        (["absent.json"], DataError, "cannot read absent.json"),
    ],
)
def test_a_bad_result_is_refused(step, results, error, message):
    with pytest.raises(error, match=message):
        fit_runs(step, results)


def test_a_file_gives_the_fit_that_its_keywords_do(step, saved_run):
    by_hand = fit_runs(step, LIGHT | {"mean_tpot_ms": 18, "mean_ttft_ms": 150})
    path = saved_run()
    path.write_text(json.dumps(SAVED_RUN, indent=2), encoding="utf-8-sig", newline="\r\n")
    assert means(simulate(fit_runs(step, path), **HEAVY)) == means(simulate(by_hand, **HEAVY))


def test_a_detailed_file_gives_each_request_that_completed(step, saved_run):
    path = saved_run(
        num_prompts=3,
        completed=2,
        request_rate=1.0,
        max_concurrency=None,
        input_lens=[10, 20, 30],
        output_lens=[5, 0, 7],
        start_times=[103.0, 101.0, 100.5],
    )
    arrivals = settings_read(step, path)["arrivals"]
    assert arrivals["input_tokens"].tolist() == [30, 10]
    assert arrivals["arrival_us"].tolist() == [0, 2.5e6]


def test_the_pace_is_set_by_whichever_of_rate_and_concurrency_binds(step, saved_run):
    assert settings_read(step, saved_run(request_rate=50.0))["concurrency"] == 2
    slow = settings_read(step, saved_run(request_rate=0.1, duration=82.0))
    assert "concurrency" not in slow
    assert slow["arrivals"]["arrival_us"][-1] == pytest.approx(80e6)


def test_an_overloaded_runs_ttft_is_left_out(step, saved_run):
    unlimited = {"max_concurrency": None, "request_rate": 1.0}
    paths = [saved_run("a.json", **unlimited), saved_run("b.json", duration=60.0, **unlimited)]
    assert [run.fits_ttft for run in measured_runs(step, paths, {})] == [True, False]


def test_appended_runs_are_each_read_once(step, tmp_path, caplog):
    runs = [SAVED_RUN, SAVED_RUN | {"mean_tpot_ms": 19.0}, SAVED_RUN]
    (tmp_path / "all.json").write_text("\n".join(map(json.dumps, runs)))
    assert [run.tpot_us for run in measured_runs(step, tmp_path / "all.json", {})] == [18e3, 19e3]
    assert "run 3 repeats" in caplog.text


def test_a_sweeps_list_and_a_loaded_result_are_read(step, tmp_path):
    (tmp_path / "summary.json").write_text(json.dumps([SAVED_RUN, SAVED_RUN | {"duration": 9.0}]))
    results = [tmp_path / "summary.json", SAVED_RUN | {"max_concurrency": 4, "duration": 6.0}]
    assert [run.settings["concurrency"] for run in measured_runs(step, results, {})] == [2, 2, 4]


def test_a_replayed_trace_keeps_its_times(step, saved_run):
    requests = {"input_lens": [10, 20], "output_lens": [5, 7], "start_times": [1.0, 9.0]}
    [run] = measured_runs(step, saved_run(max_concurrency=None, **requests), {})
    assert run.settings["arrivals"]["arrival_us"].tolist() == [0, 8e6]
    assert run.fits_ttft


def test_each_printed_run_has_the_load_that_was_printed_before_it(step, tmp_path):
    (tmp_path / "bench.log").write_text(
        "INFO starting\nTraffic request rate: inf\nMaximum request concurrency: 2\n"
        + PRINTED_TABLE
        + "Traffic request rate: 0.9\nMaximum request concurrency: None\n"
        + PRINTED_TABLE.replace("18.00", "16.00").replace(" ", "\N{NO-BREAK SPACE}"),
        encoding="utf-8",
    )
    closed, at_a_rate = measured_runs(step, tmp_path / "bench.log", {})
    assert (closed.settings["concurrency"], closed.ttft_us, closed.tpot_us) == (2, 150e3, 18e3)
    assert closed.settings["arrivals"]["input_tokens"].tolist() == [512] * 8
    assert at_a_rate.tpot_us == 16e3
    assert at_a_rate.settings["arrivals"]["arrival_us"][-1] == pytest.approx(10e6)


def test_a_printed_table_with_no_load_is_refused(step, tmp_path):
    (tmp_path / "bench.log").write_text(PRINTED_TABLE)
    with pytest.raises(DataError, match="neither a run's rate nor its concurrency"):
        fit_runs(step, tmp_path / "bench.log")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"completed": 0}, "no request completed"),
        ({"completed": 10**9}, "over 1,000,000 requests"),
        ({"mean_tpot_ms": None}, "no 'mean_tpot_ms'"),
        ({"mean_tpot_ms": "18 ms"}, "must be a positive number"),
        ({"request_rate": 1e-310}, "request_rate is 1e-310"),
        ({"input_lens": [1, 2], "output_lens": [3]}, "a number for each request"),
        ({"ramp_up_strategy": "linear", "max_concurrency": None}, "saved in detail"),
        ({"spec_decode_acceptance_length": 2.1}, "speculative_tokens"),
        ({"model_id": "another"}, "a fit is of one deployment"),
    ],
)
def test_an_odd_file_is_refused_by_name(step, saved_run, changes, message):
    with pytest.raises((DataError, UsageError), match=f"odd.json.*{message}"):
        fit_runs(step, [saved_run(duration=11.0), saved_run("odd.json", **changes)])


def test_a_published_result_is_read(step, shared):
    [run] = measured_runs(step, shared / "data/traces/vllm_bench_summary.json", {})
    assert run.settings["arrivals"]["input_tokens"].sum() == 204_800
    assert run.tpot_us == pytest.approx(526_676, abs=1)


def test_the_command_saves_what_simulate_takes(run, config_file, saved_run, tmp_path):
    deployment = ("--model", config_file, "--hardware", "ascend-910b2", "--tp", 2)
    out = tmp_path / "correction.json"
    fit = run("fit-runs", saved_run(), *deployment, "--out", out, "--json").json
    load = ("--concurrency", 2, "--input-tokens", 512, "--output-tokens", 128)
    simulated = run("simulate", *deployment, *load, "--correction", out, "--json").json
    assert simulated["mean_tpot_us"] == pytest.approx(fit["latencies"][0]["after_us"])
    assert simulated["mean_tpot_us"] == pytest.approx(18_000, rel=0.03)


def test_a_result_is_never_overwritten(step, saved_run):
    other = saved_run("other.json")
    with pytest.raises(UsageError, match="would overwrite"):
        fit_runs(step, saved_run(), out=other)
    assert json.loads(other.read_text()) == SAVED_RUN


def test_to_the_same_split_a_fit_carries_whole(step, fitted):
    same, note = carried(fitted, step)
    assert not note
    assert simulate(same, **BETWEEN).slow == simulate(fitted, **BETWEEN).slow


def test_to_another_split_a_fit_carries_in_part(make, fitted, tmp_path):
    other = make(engine="vllm", tp=4)
    fitted.save_correction(tmp_path / "fit.json")
    corrected, note = carried(tmp_path / "fit.json", other)
    batch = [(1, 600)] * 8
    learned = fitted.predict(batch) / make(engine="vllm").predict(batch)
    kept = corrected.predict(batch) / other.predict(batch)
    assert learned**0.3 < kept < learned**0.95
    assert corrected._correction.run_fit.front_end_us == fitted._correction.run_fit.front_end_us
    assert (spans(corrected, HEAVY) > spans(fitted, HEAVY)).all()
    assert "learned with tp 2" in note
    assert not other._correction.has_learned


def test_observed_steps_carry_too(make):
    taught = make(engine="vllm")
    batch = [(1, 600)] * 8
    for _ in range(20):
        taught.observe(batch, 1.5 * make(engine="vllm").predict(batch))
    other = make(engine="vllm", tp=4)
    corrected, _ = carried(taught, other)
    assert 1.2 < corrected.predict(batch) / other.predict(batch) < 1.49
    assert corrected.predict(batch, quantile=0.95) > 1.5 * other.predict(batch)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"hardware": "h100-sxm"}, "hardware"), ({"engine": None}, "engine")],
)
def test_what_cannot_carry_is_refused(make, fitted, change, message):
    with pytest.raises(BundleError, match=f"learned with {message}.*only to other splits"):
        carried(fitted, make(**{"engine": "vllm"} | change))


def test_a_fit_to_another_model_is_refused(make, tmp_path):
    contents = json.loads(FORMAT_3.read_text())
    contents["learned_for"]["layers"] += 1
    (tmp_path / "fit.json").write_text(json.dumps(contents))
    with pytest.raises(BundleError, match="learned with layers"):
        carried(tmp_path / "fit.json", make(engine="vllm", tp=4))
