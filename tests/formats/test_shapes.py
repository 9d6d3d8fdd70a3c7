"""Reading a table of shapes, and writing it back with its answers."""

import json
import os
import pathlib
import subprocess
import sys

import pyarrow.parquet
import pytest

from opperf_ml import OpperfError
from opperf_ml.data.tables.write import write_columns
from opperf_ml.importers import read_shapes
from opperf_ml.ops import FAMILIES
from opperf_ml.workflows import predict_table

GEMM = FAMILIES["gemm"]
SHAPES = "Layer;M;N;K;dtype\n007;2;3;4;w8a8\n\n-3;1;3;4;\n=SUM(A1);2;3;4;w8a8\n"
PREDICT = ("predict", "--op", "gemm", "--shapes")


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr("opperf_ml.importers.shapes.BATCH_ROWS", 2)


def test_shapes_are_complete_in_order_and_keep_duplicates(write, chip):
    shapes = read_shapes(write(SHAPES), GEMM, chip)
    assert [(shape["m"], shape["weight_format"]) for shape in shapes] == [
        (2, "nz"),
        (1, "nd"),
        (2, "nz"),
    ]


def test_answers_follow_the_untouched_input_and_formulas_stay_text(write, run):
    header, *rows = (line.split(",") for line in run(*PREDICT, write(SHAPES)).out.splitlines())
    assert header == [
        "Layer",
        "M",
        "N",
        "K",
        "dtype",
        "predicted_us",
        "low_us",
        "high_us",
        "source",
    ]
    assert [",".join(row[:5]) for row in rows] == [
        "007,2,3,4,w8a8",
        "-3,1,3,4,",
        "'=SUM(A1),2,3,4,w8a8",
    ]
    predicted_us = [float(row[header.index("predicted_us")]) for row in rows]
    as_json = run(*PREDICT, write(SHAPES), "--json")
    assert [answer["predicted_us"] for answer in as_json.json] == predicted_us
    assert as_json.out == json.dumps(as_json.json, indent=2) + "\n"


def test_answering_a_parquet_table_again_replaces_its_answers(write, tmp_path):
    path = tmp_path / "answers.parquet"
    predict_table("gemm", write(SHAPES), out=path)
    again = predict_table("gemm", path, hardware="h100-sxm", out=path)
    columns = pyarrow.parquet.read_table(path).to_pydict()
    assert columns["Layer"][0] == "007"
    assert columns["M"] == [2, 1, 2]
    assert columns["predicted_us"] == [record["predicted_us"] for record in again.records()]


def test_a_parquet_columns_type_comes_from_every_batch(write, tmp_path):
    path = tmp_path / "answers.parquet"
    predict_table(
        "gemm", write("m,n,k,late,share,label\n1,1,1,,1,1\n1,1,1,,2,2\n1,1,1,7,0.5,x\n"), out=path
    )
    columns = pyarrow.parquet.read_table(path).to_pydict()
    assert columns["late"] == [None, None, 7]
    assert columns["share"] == [1, 2, 0.5]
    assert columns["label"] == ["1", "2", "x"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("m,n,k\n1,2,3\n\n1,-2,3\n", "line 4: n is '-2'"),
        ("m,n,k\n1,2,3\n1,2,3\n1,2\n", "line 4: k is missing"),
        ("m,n\n1,2\n", "no column k"),
        ("m,n,k\n", "no rows"),
        ("m,n,k,op\n1,2,3,grouped_gemm\n", "line 2: op is grouped_gemm"),
    ],
)
def test_a_bad_row_is_an_error_and_nothing_is_written(write, run, text, message):
    outcome = run(*PREDICT, write(text))
    assert outcome.status == 2
    assert outcome.out == ""
    assert message in outcome.err


def test_a_failed_write_leaves_the_old_file(write):
    old = write("old", "answers.csv")
    with pytest.raises(ValueError, match="shorter"):
        write_columns(old, [("m", [1, 2]), ("predicted_us", [1.0])])
    with pytest.raises(OpperfError, match="is a folder"):
        write_columns(old.parent, [("m", [1])])
    assert old.read_text() == "old"


@pytest.mark.parametrize("name", ["out.xlsx", "out.JSON", "out.csv.gz", "out.zip", "out.feather"])
def test_no_command_writes_csv_under_another_formats_name(write, run, tmp_path, name):
    table = write("m,n,k,latency_us\n1,2,3,5\n")
    run("import", table, "--hardware", "910b2")
    for words in (
        (*PREDICT, table),
        ("export",),
        ("export", "--format", "vllm-ascend", "--model", "config.json"),
        ("sample", "--op", "gemm", "--hardware", "910b2", "--replay", table),
    ):
        outcome = run(*words, "--out", tmp_path / name)
        assert outcome.status == 2
        assert ".csv, .tsv or .parquet" in outcome.err
    assert not (tmp_path / name).exists()


def test_text_that_an_ascii_locale_lacks(write, tmp_path):
    table = write("层,m,n,k,latency_us,method\n层,1,2,3,5,计时\n")
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    commands = [
        ["import", str(table), "--hardware", "910b2"],
        ["status"],
        [*PREDICT, str(table)],
        ["export"],
    ]
    program = f"from opperf_ml.cli import main\nfor words in {commands}: assert main(words) == 0"
    process = subprocess.run(
        [sys.executable, "-c", program], env=os.environ | locale, capture_output=True
    )
    assert process.returncode == 0, process.stderr
    for text in ("层,1,2,3", "gemm,计时", r"\u8ba1\u65f6"):
        assert text in process.stdout.decode()


def test_a_redirected_descriptor_is_added_to(write):
    with write("earlier\n", "log").open("a") as log:
        write_columns(f"/dev/fd/{log.fileno()}", [("m", [1])])
    assert pathlib.Path(log.name).read_text() == "earlier\nm\n1\n"
