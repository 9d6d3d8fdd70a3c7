"""The example and the accuracy figures in docs/steps.md."""

import random
import re
import shlex
import shutil
from pathlib import Path

import numpy as np

from examples import chunked_prefill as example
from experiments import step_accuracy
from opperf_ml import StepModel


def served(step):
    rng = random.Random(0)
    requests = example.traffic(rng)
    times_us = np.array(example.serve(step, requests, example.stand_in_engine(rng)))
    assert all(each.cached == each.prompt + each.output for each in requests)
    return times_us / example.TARGET_US


def test_the_example_holds_its_target_without_wasting_it():
    loads = served(StepModel(example.CONFIG, "ascend-910b2"))
    assert (loads <= 1).mean() > 0.95
    assert np.median(loads) > 0.8


def test_the_example_misses_its_target_if_it_learns_nothing(monkeypatch):
    monkeypatch.setattr(StepModel, "observe", lambda *_: None)
    assert (served(StepModel(example.CONFIG, "ascend-910b2")) <= 1).mean() < 0.8


def test_the_pages_snippets_run(run, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "steps.md").read_text(encoding="utf-8")
    shutil.copytree(example.CONFIG, tmp_path / "examples" / "small-model")
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    assert names["step"].observations == 1
    commands = re.findall(r"^opperf-ml (.*)", page, re.MULTILINE)
    assert [run(*shlex.split(each)).status for each in commands] == [0, 0]
    assert (tmp_path / "profile_table.csv").is_file()


def test_both_qwen3_steps_are_within_a_fifth(shared, home):
    errors = [error for _, error, _ in step_accuracy.baseline_errors(shared / "data", home).values()]
    assert len(errors) == 2 and np.abs(errors).max() < 0.2


def test_200_observed_steps_predict_the_rest(shared):
    name, tp = step_accuracy.STARTS[0]
    step = StepModel(shared / f"data/raw/model-configs/{name}.json", "ascend-910b3", tp)
    before, after, _ = step_accuracy.observed_errors(step, step_accuracy.measured_steps(shared / "data"), seed=0)
    assert after <= 0.04 < before
