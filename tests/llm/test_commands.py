import csv
import json
from pathlib import Path

import pytest

from opperf_ml.step import trace
from tests.llm.configs import DENSE

SAVED = Path(__file__).parent / "fixtures" / "correction-v1.json"
BATCH = [(1, 1535)] * 32 + [(512, 0)]


def test_step_gives_the_librarys_answer(run, make, config_file):
    result = run(
        "step", "--model", config_file, "--tp", 2, "32X1+1535", "512", "--quantile", 0.9, "--json"
    ).json
    assert (result["predicted_us"], result["quantile_us"]) == (
        make().predict(BATCH),
        make().predict(BATCH, quantile=0.9),
    )
    assert result["low_us"] < result["predicted_us"] < result["high_us"]
    assert sum(each["share"] for each in result["operators"]) == pytest.approx(1)
    assert result["sources"]["transferred"] == pytest.approx(
        sum(each["share"] for each in result["operators"] if each["source"] == "transferred")
    )


def test_step_prints_shares_and_sources(run, config_file):
    outcome = run("step", "--model", config_file.parent, "--tp", 2, "--correction", SAVED, "8x1024")
    rows = {line.strip().split("  ")[0]: line.split() for line in outcome.out.splitlines()}
    assert rows["residual norm"][-1] == "transferred" and rows["residual norm"][-2].endswith("%")
    assert rows["correction"][-1] == "observed"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["32x"], "COUNTx"),
        (["0x5"], "at least 1"),
        (["999999x1"], "100,000"),
        (["0"], "new tokens is 0"),
    ],
)
def test_a_bad_batch_gets_one_line(run, config_file, words, message):
    outcome = run("step", "--model", config_file, *words)
    assert (outcome.status, outcome.out) == (2, "")
    assert message in outcome.err.splitlines()[-1]


@pytest.mark.parametrize("words", [("step", "512"), ("export", "--format", "vllm-ascend")])
def test_the_model_is_required(run, words):
    outcome = run(*words)
    assert outcome.status == 2 and "--model" in outcome.err


def test_the_profile_table_is_what_the_scheduler_reads(run, make, config_file, tmp_path):
    words = (
        "--format",
        "vllm-ascend",
        "--model",
        config_file,
        "--tp",
        2,
        "--out",
        tmp_path / "core",
        "--json",
    )
    result = run("export", *words).json
    with (tmp_path / "core" / "profile_table.csv").open() as file:
        header, *rows = csv.reader(file)
    assert header == ["chunk_size", "p_len", "d_num", "ctx_len", "cost"]
    costs = {tuple(map(int, row[:4])): float(row[4]) for row in rows}
    assert len(costs) == len(rows) == result["rows"]
    assert all(chunk == prompt + decodes for chunk, prompt, decodes, _ in costs)
    decodes = [(1, 2047)] * 32
    assert costs[512, 480, 32, 2048] == pytest.approx(
        make().predict([*decodes, (480, 0)]) / 1000, abs=0.001
    )
    assert costs[32, 0, 32, 2048] == pytest.approx(make().predict(decodes) / 1000, abs=0.001)


def test_step_warns_when_the_model_does_not_fit_and_still_answers(run, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({**DENSE, "num_hidden_layers": 1000}))
    outcome = run("step", "--model", tmp_path, "--json", "1+100")
    assert "does not fit" in outcome.err and outcome.json["predicted_us"] > 0


def test_evaluate_scores_a_trace_and_logs_a_plot(run, make, config_file, tmp_path, home):
    batches = [[(1, 50 * n)] * 8 + [(256, 0)] * (n % 2) for n in range(1, 81)]
    lines = [
        json.dumps({"batch": each, "measured_us": 2 * make().predict(each)}) for each in batches
    ]
    (tmp_path / "steps.jsonl").write_text("\ufeff" + "\r\n".join([*lines, "", lines[0][:30]]))
    words = "evaluate", "--steps", tmp_path / "steps.jsonl", "--model", config_file, "--tp", 2
    outcome = run(*words, "--json")
    done = outcome.json
    assert (
        done["error"]["mape_pct"],
        done["error"]["by_kind"]["mixed"]["steps"],
        done["unusable"],
    ) == (50, 40, 1)
    assert done["observing"]["mape_pct"] < 2 and "line 82" in outcome.err
    assert [path for path in home.rglob("steps.png") if done["mlflow_run"] in str(path)]
    assert run(*words, "--max-error", 40).status == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no steps"),
        ("batch,measured_us\n", "line 1"),
        ('{"batch": [[1, 2]], "measured_us": -1}', "positive"),
    ],
)
def test_a_trace_without_steps_is_refused(run, config_file, tmp_path, text, message):
    (tmp_path / "steps.jsonl").write_text(text)
    outcome = run("evaluate", "--steps", tmp_path / "steps.jsonl", "--model", config_file)
    assert outcome.status == 2 and message in outcome.err


def test_a_trace_is_bounded_and_survives_a_torn_line(tmp_path, monkeypatch):
    monkeypatch.setattr(trace, "MOST_BYTES", 1000)
    path = tmp_path / "steps.jsonl"
    path.write_text('{"batch": [[1,')
    writer = trace.TraceWriter(path)
    unusable = []
    writer.write([(1, 0)], 5.0)
    assert list(trace.read_trace(path, unusable)) == [([(1, 0)], 5.0)] and len(unusable) == 1
    for cached in range(500):
        writer.write([(1, cached)], 5.0)
    writer.close()
    assert sum(each.stat().st_size for each in tmp_path.glob("steps*")) < 2100
    assert list(trace.read_trace(path, []))[-1] == ([(1, 499)], 5.0)
