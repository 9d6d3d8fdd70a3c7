"""The workflows, called as a program would call them."""

import gc
import inspect
import io

import numpy as np
import pandas as pd
import pytest

from opperf_ml import DataError, OpperfError, Predictor, UsageError, cli, workflows
from opperf_ml.cli.flags import with_flags
from opperf_ml.measure.run.options import KEYWORDS
from opperf_ml.workflows import (
    evaluate,
    explain,
    export,
    import_files,
    predict_table,
    restore,
    sample,
    status,
    train,
)
from opperf_ml.workflows._arguments import STEP_OPTIONS
from tests.made_up import GEMM, gemm_rows

CHIP = "ascend-910b3"
pytestmark = pytest.mark.usefixtures("untracked")


def frame(rows):
    return pd.DataFrame(map(GEMM.decode, rows.codes)).assign(latency_us=rows.latency_us)


@pytest.mark.parametrize(
    ("command", "workflow"),
    [
        ("train --op gemm", train),
        ("sample --op gemm", sample),
        ("evaluate --op gemm", evaluate),
        ("export", export),
        ("import file", import_files),
        ("restore --op gemm", restore),
        ("status", status),
        ("doctor", workflows.doctor),
        ("audit file", workflows.audit),
        ("compare --op gemm a b", workflows.compare),
    ],
)
def test_every_flag_is_a_keyword(command, workflow):
    words = command.split()
    flags = vars(cli._parser(words).parse_args(words)).keys() - {"run", "json"}
    stands_for = {"measuring": KEYWORDS, "step_options": STEP_OPTIONS, "run": ["run_id"]}
    keywords = set()
    for name in inspect.signature(workflow).parameters:
        keywords.update(stands_for.get(name, [name]))
    if workflow is workflows.audit:  # It compares kernels, whose times no correction changes.
        with pytest.raises(UsageError, match="correction"):
            workflow("file", correction="correction.json")
        keywords.remove("correction")
    assert flags == keywords


def test_a_dataframe_gives_what_its_file_gives(tmp_path, capsys):
    rows = frame(gemm_rows(30))
    held_out = frame(gemm_rows(40, seed=1))
    rows.to_csv(tmp_path / "rows.csv")
    held_out.to_csv(tmp_path / "held.csv")
    from_files = train(
        "gemm", hardware=CHIP, data=tmp_path / "rows.csv", holdout=[tmp_path / "held.csv"], trials=1
    )

    untidy = rows.convert_dtypes().rename(columns=str.upper).assign(BATCH=pd.NA)
    untidy = untidy.set_index(["M", "N"])
    pieces = [untidy[:10], untidy[10:]]
    trained = train("gemm", hardware=CHIP, data=pieces, holdout=held_out, trials=1)
    assert trained.error == from_files.error
    assert trained.error["basis"] == "held-out"

    evaluated = evaluate("gemm", data=held_out, max_error=0.01)
    assert evaluated.mape_pct == trained.mape_pct
    assert evaluated.coverage_pct == trained.coverage_pct
    assert evaluated.passed is False

    times_us = [record["predicted_us"] for record in predict_table("gemm", held_out).records()]
    assert times_us == pytest.approx(Predictor().predict_many("gemm", held_out))
    first_shape = held_out[list(GEMM.names)].iloc[0].to_dict()
    assert explain("gemm", first_shape)["predicted_us"] == times_us[0]
    assert restore("gemm").model == trained.model
    assert capsys.readouterr().out == ""


def test_rows_go_in_and_come_out_as_tables():
    rows = frame(gemm_rows(60))
    assert import_files(rows, hardware=CHIP).added == 60
    assert import_files([rows]).added == 0
    assert status().measurements[0]["train"] == 60

    stream = io.StringIO()
    exported = pd.DataFrame(export(out=stream, tp=1).table)  # A default needs no `model=`.
    pd.testing.assert_frame_equal(exported[rows.columns], rows)
    assert stream.getvalue().count("\n") == 61

    slower = frame(gemm_rows(60, slowdown=2))
    picked = pd.DataFrame(sample("gemm", hardware="910b4", replay=slower, budget=12).table)
    assert len(picked.merge(rows, on=list(GEMM.names))) == 12


def test_measuring_listed_shapes_leaves_the_collector_as_it_was():
    sampled = sample("gemm", device="cpu", shapes=pd.DataFrame({"m": [1, 8], "n": 64, "k": 64}))
    assert sampled.hardware == "cpu"
    assert sorted(sampled.table["m"]) == [1, 8]
    assert gc.get_freeze_count() == 0
    assert gc.isenabled()


@pytest.mark.parametrize(
    ("keywords", "named"),
    [
        ({"budget": 0}, "budget"),
        ({"budget": True}, "budget"),
        ({"budget": 2.5}, "budget"),
        ({"minutes": np.nan}, "minutes"),
        ({"minutes": "5"}, "minutes"),
        ({"strategy": "best"}, "strategy"),
        ({"tp": [2, 0], "model": "config.json"}, "tp"),
        ({"tp": 2}, "model"),
        ({"seed": -1}, "seed"),
        ({"trials": 10**6}, "trials"),
        ({"data": "rows.csv"}, "hardware"),
        ({"data": "rows.csv", "hardware": CHIP, "cache": "cold"}, "cache"),
        ({"base": "mi300x"}, "base"),
    ],
)
def test_a_bad_argument_is_named_by_its_keyword(keywords, named, home):
    with pytest.raises((UsageError, DataError), match=f"`{named}=`") as raised:
        train("gemm", **keywords)
    message = str(raised.value)
    assert "--" not in message
    assert "`" not in with_flags(message)
    assert not home.exists()


def test_a_misspelt_keyword_gets_a_suggestion():
    with pytest.raises(TypeError, match=r"did you mean .budget"):
        sample("gemm", budgte=5)
    with pytest.raises(TypeError, match="did you mean `kv_dtype=`"):
        export(kv_type="int8")


@pytest.mark.parametrize(
    "data", [7, {"m": [1]}, [], np.ones((3, 4)), pd.DataFrame(), pd.DataFrame({"m": [1]})]
)
def test_what_is_not_a_table_is_refused(data):
    with pytest.raises(OpperfError, match=r"table|column"):
        train("gemm", hardware=CHIP, data=data)
