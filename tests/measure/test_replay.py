"""Sampling from a recorded table in place of a device."""

import csv
import itertools
import subprocess
import sys

import pytest


@pytest.fixture
def table(tmp_path):
    sizes = itertools.product((1, 8, 64, 512, 4096), (256, 1024, 4096, 8192), (256, 1024, 4096))
    rows = [f"{m},{n},{k},{9 + m * n * k / 5e7}\n" for m, n, k in sizes]
    path = tmp_path / "table.csv"
    path.write_text("m,n,k,latency_us\n" + "".join(rows))
    return path


def replay(table, *words, hardware="ascend-910b2"):
    """The words of the command."""
    return "sample", "--op", "gemm", "--hardware", hardware, "--replay", table, "--json", *words


def latencies_in(path):
    """A table's latencies by shape, in its order."""
    with path.open() as file:
        return {
            (row["m"], row["n"], row["k"]): float(row["latency_us"]) for row in csv.DictReader(file)
        }


def test_the_sampler_learns_only_the_latencies_it_pays_for(run, table, tmp_path, told):
    assert run(*replay(table, "--budget", 15, "--out", tmp_path / "out.csv")).json["measured"] == 15
    chosen = latencies_in(tmp_path / "out.csv")
    assert chosen.items() <= latencies_in(table).items()
    assert [latency_us for _, latency_us in told] == list(chosen.values())
    assert len(chosen) == 15


def test_a_larger_budget_keeps_the_rows_already_chosen(run, table, tmp_path):
    run(*replay(table, "--budget", 10, "--out", tmp_path / "first.csv"))
    larger = run(*replay(table, "--budget", 25, "--out", tmp_path / "second.csv"))
    assert larger.json["measured"] == 15
    first_shapes = list(latencies_in(tmp_path / "first.csv"))
    assert list(latencies_in(tmp_path / "second.csv"))[:10] == first_shapes
    whole = run(*replay(table, "--budget", 500))
    assert whole.json["train_shapes"] == 60
    assert "only 60 shapes" in whole.err


def test_an_import_of_the_table_spends_no_budget(run, table):
    assert run("import", table, "--hardware", "ascend-910b2").status == 0
    assert run(*replay(table, "--budget", 10)).json["measured"] == 10


def test_replay_needs_no_profile_and_no_torch(table):
    words = [str(word) for word in replay(table, "--budget", 30, hardware="a100-pcie")]
    heavy = "sorted({'torch', 'xgboost', 'mlflow', 'ray'} & set(sys.modules))"
    program = f"import sys; from opperf_ml.cli import main; sys.exit(main({words}) or {heavy} or 0)"
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert "has no profile" in process.stderr


def test_mistakes_leave_the_table_alone(run, table):
    before = table.read_bytes()
    assert "--device" in run(*replay(table, "--device", "cpu")).err
    assert "this run reads" in run(*replay(table, "--out", table)).err
    assert "no w8a8 rows" in run(*replay(table, "--dtype", "w8a8")).err
    assert "--hardware" in run("sample", "--op", "gemm", "--replay", table).err
    assert table.read_bytes() == before
