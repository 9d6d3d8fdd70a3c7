"""Importing our own tables of measurements, as people type and save them."""

import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from opperf_ml.core.errors import DataError, ShapeError
from opperf_ml.data.store import Measurement
from opperf_ml.data.tables.complete import Completer
from opperf_ml.data.tables.write import write_columns
from opperf_ml.hardware import find_profile
from opperf_ml.importers import measurement_columns, read_measurements
from opperf_ml.ops import FAMILIES
from opperf_ml.sampling.grid import candidates

CLEAN = "m,n,k,latency_us\n3,4096,64,7.5\n1000,96,80,1234.25\n"
REQUESTS = "batch,q_len,kv_len,heads,latency_us\n2,1,300,16,40.5\n"


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace(",", ";").replace(".", ","),
        "Run of Monday, m against n\n\n" + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace("\n", "\n\n,,,\n"),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("\n1000", "\n# a remark\nm,n,k,latency_us\n1000"),
        CLEAN.replace("m,n,k,latency_us", "M,N,K,Latency (µs)"),
        "m,n,k,latency_ms\n3.0,4096,64,0.0075\n1e3,96,80,1.23425\n",
        'm,n,k,latency_us\n3,"4,096",64,7.5\n"1,000",96,80,"1,234.25"\n',
        "m;n;k;latency_us\n3;4.096;64;7,5\n1.000;96;80;1.234,25\n",
        "note,k,n,m,DType,latency_us\n"
        "x,64,4096,3,BFloat16,7.5\n"
        ",80,96,1000,,1234.25\n"
        "Total,144,4192,1003,,1241.75\n",
    ],
)
def test_a_table_as_people_save_it_gives_the_same_rows(read, text):
    clean = read(CLEAN)
    reading = read(text)
    assert [(row.shape["m"], row.latency_us) for row in clean.rows] == [(3, 7.5), (1000, 1234.25)]
    assert reading.rows == clean.rows
    assert reading.unusable == 0


def test_an_optional_column_is_found_however_its_words_are_joined(read):
    assert read("m,n,k,TransA,latency_us\n1,2,3,yes,9\n").rows[0].shape["trans_a"] is True


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        ("m,n,k,latency_us\n", "no rows under the header"),
        ("m,n,k,latency\n1,2,3,4\n", "latency is ambiguous"),
        ("m,n,k\n1,2,3\n", "no column latency_us"),
        ("a,b\n1,2\n", "no known format"),
        ("m,n,k,M,latency_us\n1,2,3,4,5\n", "2 columns named m"),
        ("m;n;k;latency_us;cann\n1;2;3;1,234;8.5\n", "decimals or thousands"),
        ("m,n,k,latency_us\n1,2,3,7,5\n", "5 cells under 4 titles"),
        ('m,n,k,latency_us,note\n1,2,3,7,"open\n1,2,4,8,x\n', "line 2: not valid CSV"),
        ("m,n,k,predicted_us,low_us,high_us,source\n1,2,3,5,4,6,model\n", "holds predictions"),
        ("m,n,k,latency_us,low_us,high_us,source\n1,2,3,5,4,6,model\n", "holds predictions"),
        ("m,n,k,latency_us\n8192,8192,8192,3.5\n", "faster than the peak of ascend-910b2"),
        ("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "Git LFS pointer"),
        ("PK\x03\x04", "workbook"),
        ("PAR1 cut short", "damaged Parquet"),
        (REQUESTS, "mla or indexer or sparse_attention; say which with `op=`"),
    ],
)
def test_a_file_that_cannot_be_used_names_the_cause(read, text, cause):
    with pytest.raises(DataError, match=cause):
        read(text)


def test_other_encodings_and_missing_files_are_clear_errors(tmp_path, chip):
    with pytest.raises(DataError, match="does not exist"):
        read_measurements([tmp_path / "a.csv"], chip)
    (tmp_path / "a.csv").write_text(CLEAN, encoding="utf-16")
    with pytest.raises(DataError, match="not UTF-8"):
        read_measurements([tmp_path / "a.csv"], chip)


def test_unusable_rows_are_counted_and_named_by_line(read):
    reading = read("title\n" + CLEAN + "\n0,1,1,5\n1,1.5,1,5\n" + "1,1,1,nan\n" * 20)
    notes = "\n".join(reading.notes())
    assert len(reading.rows) == 2
    assert reading.unusable == 22
    assert len(reading.unusable_examples) == 10
    for part in (
        "22 unusable rows",
        "line 6: m is '0'",
        "line 7: n is '1.5'",
        "line 8: latency_us is 'nan'",
    ):
        assert part in notes


def test_repeats_merge_to_their_median_but_methods_and_roles_stay_apart(read):
    lines = ["1,2,3,5,,", "1,2,3,90,,", "1,2,3,6,,", "1,2,3,40,eager,", "1,2,3,7,,holdout"]
    rows = read("m,n,k,latency_us,method,role\n" + "\n".join(lines)).rows
    assert [(row.latency_us, row.repeats, row.method, row.role) for row in rows] == [
        (6, 3, "table", "train"),
        (40, 1, "eager", "train"),
        (7, 1, "table", "holdout"),
    ]


@pytest.mark.parametrize(
    ("columns", "cells", "name", "asked", "op"),
    [
        ("rope_dim", "64", "indexer.csv", None, "mla"),
        ("kind", "nsa", "a.csv", None, "sparse_attention"),
        ("kv_heads,head_dim", "4,64", "a.csv", None, "attention"),
        ("op", "Indexer", "mla.csv", None, "indexer"),
        ("op", "layer 3", "mla.csv", None, "mla"),
        ("dtype", "bf16", "run-2_indexer.csv", None, "indexer"),
        ("dtype", "bf16", "pool.csv", "sparse-attention", "sparse_attention"),
    ],
)
def test_families_that_share_columns_are_told_apart(read, columns, cells, name, asked, op):
    text = f"batch,q_len,kv_len,heads,latency_us,{columns}\n2,1,300,16,40.5,{cells}\n"
    assert [row.op for row in read(text, name, asked).rows] == [op]


def test_a_table_of_another_op_is_not_taken_for_the_one_asked_for(read):
    with pytest.raises(DataError, match=r"not gemm\): grouped_gemm 1"):
        read("groups,m,n,k,latency_us\n4,1,2,3,9\n", op="gemm")
    with pytest.raises(DataError, match="no column kv_heads, head_dim"):
        read(REQUESTS, op="attention")


def test_a_folder_is_searched_and_its_other_files_are_reported(write, tmp_path, chip):
    write(REQUESTS, "run/deep/mla.csv")
    write(REQUESTS.replace("40.5", "9"), "run/indexer.csv")
    write("step,loss\n1,2\n", "run/log.csv")
    reading = read_measurements([tmp_path / "run"], chip, "mla")
    assert [row.latency_us for row in reading.rows] == [40.5]
    assert "log.csv" in reading.skipped_files[0]


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".parquet"])
@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_written_measurements_read_back(tmp_path, chip, family, suffix):
    first, second = candidates(family, chip, seed=0, draws=40)[:2]
    rows = [
        Measurement(family.name, first, 1e10 / 3, "graph", software={"cann": "8.5"}),
        Measurement(family.name, second, 2e10, "=1+1", role="holdout"),
    ]
    write_columns(tmp_path / f"out{suffix}", measurement_columns(family, rows))

    def essentials(rows):
        return [
            (row.op, row.shape, row.latency_us, row.method, row.software, row.role) for row in rows
        ]

    assert essentials(read_measurements([tmp_path / f"out{suffix}"], chip).rows) == essentials(rows)


def test_the_table_as_first_released_still_reads(read):
    (row,) = read(
        "m,n,k,dtype,batch,trans_a,trans_b,bias,weight_format,latency_us,op,method,software,role\n"
        '5,32,48,int8,2,False,False,True,nz,8.5,gemm,graph,"{""cann"": ""8.5""}",holdout\n'
    ).rows
    assert list(row.shape.values()) == [5, 32, 48, "int8", 2, False, False, True, "nz"]
    assert row.latency_us == 8.5
    assert row.method == "graph"
    assert row.software == {"cann": "8.5"}
    assert row.role == "holdout"


@given(st.sampled_from(list(FAMILIES.values())), st.data())
def test_the_quick_completion_agrees_with_the_family(family, data):
    chip = find_profile("ascend-910b2")
    cells = {}
    for field in family.fields:
        least, greatest = field.codes
        sound = [field.decode(code) for code in (least, least + 1, greatest)]
        # Most cells are sound, so that some whole rows are.
        choices = sound * 8 + [str(value) for value in sound] + ["", None, [1]]
        cells[field.name] = data.draw(st.sampled_from(choices))
    complete = Completer(family, chip)
    try:
        expected = family.shape(cells, chip)
    except ShapeError:
        with pytest.raises(ShapeError):
            complete(cells)
    else:
        assert complete(cells) == (expected, family.as_record(expected))


def test_csv_needs_no_optional_package(write):
    import_words = ["import", str(write(CLEAN)), "--hardware", "cpu"]
    program = (
        "import sys\n"
        "sys.modules.update(pandas=None, pyarrow=None)\n"
        "from opperf_ml.cli import main\n"
        f"sys.exit(main({import_words}) or main(['export']))"
    )
    process = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    )
    assert "1000,96,80,fp32" in process.stdout
