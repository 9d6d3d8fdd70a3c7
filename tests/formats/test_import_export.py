"""The commands `import` and `export`, into the store and out of it."""

import pandas as pd
import pytest

from opperf_ml.data.store import Measurement, Store
from opperf_ml.ops import FAMILIES

FIRST = "m,n,k,latency_us\n1,2,3,5\n4,5,6,7\n"
SECOND = "m,n,k,latency_us\n1,2,3,9\n"
CHIP = ("--hardware", "Ascend910B2")


@pytest.fixture
def store(home):
    return Store(home / "measurements.sqlite")


def test_importing_again_adds_only_what_is_new(run, write, store, tmp_path):
    assert run("import", write(FIRST, "run/a.csv"), *CHIP, "--json").json["added"] == 2
    before = store.measurements("ascend-910b2", "gemm")
    assert "already has" in run("import", write(FIRST.replace(",", ";"), "saved again.csv")).out
    assert store.measurements("ascend-910b2", "gemm") == before
    write(SECOND, "run/b.csv")
    assert run("import", tmp_path / "run", "--json").json["added"] == 1


def test_a_failed_import_leaves_the_store_as_it_was(run, write, store):
    run("import", write(SECOND), *CHIP)
    before = store.path.read_bytes()
    outcome = run("import", write(FIRST), write("m,n,k,latency\n1,2,3,4\n", "bad.csv"), *CHIP)
    assert outcome.status == 2
    assert outcome.err.count("\n") == 1
    assert store.path.read_bytes() == before


def test_import_reports_what_it_left_and_what_to_type_next(run, write):
    outcome = run("import", write(FIRST + "0,1,1,1\n"), "--hardware", "ascend-910b9")
    assert "line 4: m is '0'" in outcome.out
    assert "train --op gemm --hardware ascend-910b9" in outcome.out
    assert "has no profile" in outcome.err


def test_the_hardware_is_asked_for_unless_the_store_has_one(run, write):
    assert "--hardware" in run("import", write(FIRST)).err
    assert "sample or import" in run("export").err
    for chip in ("h100-sxm", "l40s"):
        run("import", write(FIRST), "--hardware", chip)
    assert "h100-sxm, l40s" in run("import", write(FIRST)).err
    assert "gemm on h100-sxm, gemm on l40s" in run("export", "--op", "gemm").err


def test_export_merges_repeats_drops_flagged_rows_and_keeps_roles(run, store, chip, tmp_path):
    def row(m, latency_us, **more):
        shape = FAMILIES["gemm"].shape((m, 2, 3), chip)
        return Measurement("gemm", shape, latency_us, "graph", **more)

    store.add(
        chip.name,
        [row(1, 5), row(1, 7, origin="a"), row(2, 1, flag="noisy"), row(3, 9, role="holdout")],
    )
    result = run("export", "--out", tmp_path / "out.csv", "--json").json
    written = pd.read_csv(tmp_path / "out.csv")[["m", "latency_us", "method", "role"]]
    assert written.to_numpy().tolist() == [[1, 6, "graph", "train"], [3, 9, "graph", "holdout"]]
    assert result["rows"] == 2
    assert result["flagged"] == 1


def test_export_refuses_to_overwrite_the_store(run, write, store):
    run("import", write(FIRST), *CHIP)
    assert run("export", "--out", store.path).status == 2
    assert len(store.measurements("ascend-910b2", "gemm")) == 2


def test_the_npu_collectors_files_export_as_the_published_tables(run, shared, tmp_path):
    def in_order(table):
        return table.sort_values(list(table.columns), ignore_index=True)

    imported = run("import", shared / "data/raw/aiconfigurator-npu", *CHIP, "--json").json
    assert imported["unusable"] == 0
    for op in ("gemm", "attention", "moe"):
        run("export", "--op", op, *CHIP, "--out", tmp_path / "out.csv")
        published = pd.read_csv(shared / f"data/tables/ascend-910b2/{op}.csv")
        exported = pd.read_csv(tmp_path / "out.csv")[published.columns]
        pd.testing.assert_frame_equal(in_order(exported), in_order(published), rtol=1e-9)


def test_step_options_go_with_a_model(run):
    assert "go with --model" in run("export", "--tp", 2).err
    assert "--model is missing" in run("export", "--format", "vllm-ascend").err
