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
    "command", ["train", "sample", "evaluate", "export", "import", "restore", "status", "doctor"]
)
def test_every_flag_is_a_keyword(command):
    words = {"import": ["file"], "export": [], "status": [], "doctor": []}.get(
        command, ["--op", "gemm"]
    )
    flags = vars(cli._parser([command]).parse_args([command, *words])).keys() - {"run", "json"}
    keywords = inspect.signature(
        getattr(workflows, {"import": "import_files"}.get(command, command))
    ).parameters.keys()
    groups = {"measuring": KEYWORDS, "step_options": STEP_OPTIONS, "run": ["run_id"]}
    assert flags == {name for keyword in keywords for name in groups.get(keyword, [keyword])}


def test_a_dataframe_gives_what_its_file_gives(tmp_path, capsys):
    rows, held = frame(gemm_rows(30)), frame(gemm_rows(40, seed=1))
    for name, table in {"rows": rows, "held": held}.items():
        table.to_csv(tmp_path / f"{name}.csv")
    from_files = train(
        "gemm", hardware=CHIP, data=tmp_path / "rows.csv", holdout=[tmp_path / "held.csv"], trials=1
    )
    untidy = (
        rows.convert_dtypes().rename(columns=str.upper).assign(BATCH=pd.NA).set_index(["M", "N"])
    )
    done = train("gemm", hardware=CHIP, data=[untidy[:10], untidy[10:]], holdout=held, trials=1)
    assert done.error == from_files.error and done.error["basis"] == "held-out"
    scored = evaluate("gemm", data=held, max_error=0.01)
    assert (scored.mape_pct, scored.coverage_pct, scored.passed) == (
        done.mape_pct,
        done.coverage_pct,
        False,
    )
    answers = [each["predicted_us"] for each in predict_table("gemm", held).records()]
    assert answers == pytest.approx(Predictor().predict_many("gemm", held))
    assert (
        explain("gemm", GEMM.decode(gemm_rows(40, seed=1).codes[0]))["predicted_us"] == answers[0]
    )
    assert restore("gemm").model == done.model
    assert capsys.readouterr().out == ""


def test_rows_go_in_and_come_out_as_tables():
    rows = frame(gemm_rows(60))
    assert import_files(rows, hardware=CHIP).added == 60
    assert import_files([rows]).added == 0
    assert status().measurements[0]["train"] == 60
    pd.testing.assert_frame_equal(
        pd.DataFrame(export(out=(stream := io.StringIO())).table)[rows.columns], rows
    )
    assert stream.getvalue().count("\n") == 61
    picked = pd.DataFrame(
        sample("gemm", hardware="910b4", replay=frame(gemm_rows(60, slowdown=2)), budget=12).table
    )
    assert len(picked.merge(rows, on=list(GEMM.names))) == 12


def test_measuring_listed_shapes_leaves_the_collector_as_it_was():
    done = sample("gemm", device="cpu", shapes=pd.DataFrame({"m": [1, 8], "n": 64, "k": 64}))
    assert (done.hardware, sorted(done.table["m"]), gc.get_freeze_count(), gc.isenabled()) == (
        "cpu",
        [1, 8],
        0,
        True,
    )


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
    assert "--" not in str(raised.value) and "`" not in with_flags(str(raised.value))
    assert not home.exists()


def test_what_is_not_a_keyword_or_a_table_is_refused():
    with pytest.raises(TypeError, match="did you mean 'budget'"):
        sample("gemm", budgte=5)
    for data in (7, {"m": [1]}, [], np.ones((3, 4)), pd.DataFrame(), pd.DataFrame({"m": [1]})):
        with pytest.raises(OpperfError, match=r"table|column"):
            train("gemm", hardware=CHIP, data=data)
