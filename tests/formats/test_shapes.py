import numpy as np
import pyarrow.parquet
import pytest

from opperf_ml.core.errors import DataError, OpperfError
from opperf_ml.data.formats import read_shapes, write_answers
from opperf_ml.ops import FAMILIES

GEMM = FAMILIES["gemm"]
SHAPES = "Layer;M;N;K;dtype\n007;2;3;4;w8a8\n\n-3;1;3;4;\n=SUM(A1);2;3;4;w8a8\n"
ANSWERS = {"predicted_us": np.array([1.5, 2.5, 1.5]), "source": ["model"] * 3}


def test_shapes_are_complete_in_order_and_keep_duplicates(write, chip):
    shapes = read_shapes(write(SHAPES), GEMM, chip).shapes
    assert [(shape["m"], shape["weight_format"]) for shape in shapes] == [(2, "nz"), (1, "nd"), (2, "nz")]


def test_answers_follow_the_untouched_input_and_formulas_stay_text(write, chip, capsys):
    write_answers(None, read_shapes(write(SHAPES), GEMM, chip), ANSWERS)
    assert capsys.readouterr().out.splitlines() == [
        "Layer,M,N,K,dtype,predicted_us,source",
        "007,2,3,4,w8a8,1.5,model",
        "-3,1,3,4,,2.5,model",
        "'=SUM(A1),2,3,4,w8a8,1.5,model",
    ]


def test_answering_a_parquet_table_again_replaces_its_answers(write, chip, tmp_path):
    path = tmp_path / "answers.parquet"
    write_answers(path, read_shapes(write(SHAPES), GEMM, chip), ANSWERS)
    write_answers(path, read_shapes(path, GEMM, chip), {"predicted_us": [7.0, 8.0, 9.0]})
    columns = pyarrow.parquet.read_table(path).to_pydict()
    assert (columns["Layer"][0], columns["M"], columns["predicted_us"]) == ("007", [2, 1, 2], [7, 8, 9])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("m,n,k\n1,2,3\n\n1,-2,3\n", "line 4: n is '-2'"),
        ("m,n,k\n1,2\n", "line 2: k is missing"),
        ("m,n\n1,2\n", "no column k"),
        ("m,n,k\n", "no rows"),
        ("m,n,k,op\n1,2,3,grouped_gemm\n", "line 2: op is grouped_gemm"),
    ],
)
def test_a_bad_row_is_an_error(write, chip, text, message):
    with pytest.raises(OpperfError, match=message):
        read_shapes(write(text), GEMM, chip)


def test_a_failed_write_leaves_the_old_file(write, chip, tmp_path):
    table, old = read_shapes(write(SHAPES), GEMM, chip), write("old", "answers.csv")
    with pytest.raises(ValueError, match="shorter"):
        write_answers(old, table, {"predicted_us": [1.0]})
    with pytest.raises(DataError, match="is a folder"):
        write_answers(tmp_path, table, ANSWERS)
    assert old.read_text() == "old"
