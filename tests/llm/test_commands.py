import csv
from pathlib import Path

import pytest

SAVED = Path(__file__).parent / "fixtures" / "correction-v1.json"
BATCH = [(1, 1535)] * 32 + [(512, 0)]


def test_step_gives_the_librarys_answer(run, make, config_file):
    result = run("step", "--model", config_file, "--tp", 2, "32X1+1535", "512", "--quantile", 0.9, "--json").json
    assert (result["predicted_us"], result["quantile_us"]) == (
        make().predict(BATCH),
        make().predict(BATCH, quantile=0.9),
    )
    assert result["low_us"] < result["predicted_us"] < result["high_us"]
    assert sum(each["share"] for each in result["operators"]) == pytest.approx(1)
    assert result["sources"]["analytical"] == pytest.approx(
        sum(each["share"] for each in result["operators"] if each["source"] == "analytical")
    )


def test_step_prints_shares_and_sources(run, config_file):
    outcome = run("step", "--model", config_file.parent, "--tp", 2, "--correction", SAVED, "8x1024")
    rows = {line.split("  ")[0]: line.split() for line in outcome.out.splitlines()}
    assert rows["all-reduce"][-1] == "analytical" and rows["all-reduce"][-2].endswith("%")
    assert rows["correction"][-1] == "observed"


@pytest.mark.parametrize(
    ("words", "message"),
    [(["32x"], "COUNTx"), (["0x5"], "at least 1"), (["999999x1"], "100,000"), (["0"], "new tokens is 0")],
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
    words = ("--format", "vllm-ascend", "--model", config_file, "--tp", 2, "--out", tmp_path / "core", "--json")
    result = run("export", *words).json
    with (tmp_path / "core" / "profile_table.csv").open() as file:
        header, *rows = csv.reader(file)
    assert header == ["chunk_size", "p_len", "d_num", "ctx_len", "cost"]
    costs = {tuple(map(int, row[:4])): float(row[4]) for row in rows}
    assert len(costs) == len(rows) == result["rows"]
    assert all(chunk == prompt + decodes for chunk, prompt, decodes, _ in costs)
    decodes = [(1, 2047)] * 32
    assert costs[512, 480, 32, 2048] == pytest.approx(make().predict([*decodes, (480, 0)]) / 1000, abs=0.001)
    assert costs[32, 0, 32, 2048] == pytest.approx(make().predict(decodes) / 1000, abs=0.001)
