"""Exporting predictions as the databases of msModeling and AIConfigurator."""

import importlib
import os
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from opperf_ml.core.errors import DataError, UsageError
from opperf_ml.exporters import aiconfigurator, msmodeling
from opperf_ml.exporters.dense_grid import where
from opperf_ml.exporters.predicted import predict_grid, predict_grids
from opperf_ml.hardware import find_profile
from opperf_ml.importers import read_measurements
from opperf_ml.ops import FAMILIES
from opperf_ml.predict import Predictor
from opperf_ml.workflows import export
from tests.llm.configs import DENSE, MOE

DATABASES = {"msmodeling": msmodeling, "aiconfigurator": aiconfigurator}
TABLES = [("msmodeling", op) for op in msmodeling.EXPRESSIBLE]
TABLES += [("aiconfigurator", op) for op in aiconfigurator.EXPRESSIBLE]


def made_up(op, columns):
    """Stand in for `Predictor.estimate_many`.

    The time depends on every size, so a swapped or misread column shows. It is far above any
    roofline, so that importing takes it.
    """
    weights = {name: index + 1 for index, name in enumerate(FAMILIES[op].names)}
    sizes = {
        name: np.asarray(column)
        for name, column in columns.items()
        if name not in ("dtype", "kind")
    }
    latency_us = 1e7 + sum(weights[name] * 1e3 * np.sqrt(column) for name, column in sizes.items())
    return SimpleNamespace(predicted_us=latency_us, source=np.full(np.shape(latency_us), "model"))


def thinned(grid, rows=150):
    """Keep a random few of a grid's rows."""
    keep = np.random.default_rng(0).permutation(len(grid.latency_us))[:rows]
    return replace(
        grid,
        columns=where(grid.columns, keep),
        latency_us=grid.latency_us[keep],
        source=grid.source[keep],
    )


def remove_the_mark_of_predictions(path):
    if path.suffix == ".csv":
        pd.read_csv(path, dtype=str).drop(columns="Source").to_csv(path, index=False)
    else:
        pd.read_parquet(path).drop(columns="source").to_parquet(path)


def latency_by_shape(grids, family, chip):
    latencies = {}
    for grid in grids:
        for cells, latency_us, _ in grid:
            cells["dtype"] = grid.dtype
            fields = {name: cell for name, cell in cells.items() if name in family.names}
            latencies[family.key(family.shape(fields, chip))] = latency_us
    return latencies


@pytest.mark.parametrize(("name", "op"), TABLES)
def test_predicted_rows_are_refused_and_would_otherwise_read_back(tmp_path, chip, name, op):
    database = DATABASES[name]
    family = FAMILIES[op]
    grids = [thinned(grid) for grid in predict_grids(made_up, database.EXPRESSIBLE, op, None)]
    files = database.write(tmp_path, grids, chip)
    refusal = f"skipped {sum(files.values()):,} rows .predicted by opperf-ml"
    with pytest.raises(DataError, match=refusal):
        read_measurements([tmp_path], chip)

    for path in files:
        remove_the_mark_of_predictions(path)
    rows = read_measurements([tmp_path], chip).rows
    read_back = {family.key(row.shape): row.latency_us for row in rows}
    assert read_back == pytest.approx(latency_by_shape(grids, family, chip), abs=0.001)


@pytest.mark.parametrize("name", DATABASES)
def test_an_op_that_a_format_has_no_place_for_is_refused_by_name(tmp_path, name):
    for op in FAMILIES.keys() - DATABASES[name].EXPRESSIBLE:
        with pytest.raises(UsageError, match=f"no table for {op}; it takes gemm, "):
            export(op, format=name, out=tmp_path)


def test_collectives_without_an_all_reduce_are_exported(tmp_path, chip):
    (grid,) = predict_grids(made_up, aiconfigurator.EXPRESSIBLE, "collective", None)
    columns = where(grid.columns, grid.columns["kind"] == "all_to_all")
    files = aiconfigurator.write(tmp_path, [predict_grid(made_up, "collective", "", columns)], chip)
    assert [path.name for path in files] == ["nccl_perf.parquet"]


def test_an_export_replaces_its_own_files_but_never_measurements(tmp_path, chip, write):
    grids = [thinned(grid) for grid in predict_grids(made_up, msmodeling.EXPRESSIBLE, "gemm", None)]
    first_counts = msmodeling.write(tmp_path, grids, chip)
    assert msmodeling.write(tmp_path, grids, chip) == first_counts
    measured = write("Input Shapes,Average Duration(us)\n1,2\n", "theirs/QuantBatchMatmulV3.csv")
    with pytest.raises(DataError, match="did not predict"):
        msmodeling.write(measured.parent, grids, chip)
    assert list(measured.parent.iterdir()) == [measured]
    assert measured.read_text().endswith("1,2\n")


@pytest.mark.parametrize(
    ("name", "first_choice", "second_choice"),
    [
        ("aiconfigurator", ("gemm", "bf16"), ("gemm", "w8a8")),
        ("msmodeling", ("attention", "bf16"), ("mla", "bf16")),
    ],
)
def test_a_second_export_into_a_folder_keeps_the_first(
    tmp_path, chip, name, first_choice, second_choice
):
    database = DATABASES[name]
    (first,) = predict_grids(made_up, database.EXPRESSIBLE, *first_choice)
    (second,) = predict_grids(made_up, database.EXPRESSIBLE, *second_choice)
    first = thinned(first, rows=40)
    second = thinned(second, rows=40)
    (together,) = database.write(tmp_path / "together", [first, second], chip)
    for grid in (first, second, first):
        row_counts = database.write(tmp_path / "apart", [grid], chip)
    (apart,) = row_counts
    read = pd.read_csv if name == "msmodeling" else pd.read_parquet
    assert row_counts[apart] == 80
    assert read(apart).equals(read(together))


@pytest.mark.parametrize(
    ("hardware", "tiers"), [("ascend-910b2", [1, 1, 1]), ("ascend-910-9392", [2, 1, 1])]
)
def test_two_ranks_are_one_card_only_on_an_a3(tmp_path, hardware, tiers):
    grids = predict_grids(made_up, msmodeling.EXPRESSIBLE, "collective", None)
    msmodeling.write(tmp_path, grids, find_profile(hardware))
    table = pd.read_csv(tmp_path / "hcom_allReduce_.csv")
    assert table.groupby("num_devices").topology_tier.max().tolist() == tiers


def test_with_a_model_the_tables_are_small_and_hold_its_shapes(tmp_path):
    exported = export(format="msmodeling", model=DENSE, tp=2, dtype="w8a8", out=tmp_path)
    assert sum(exported.files.values()) < 2000
    assert (tmp_path / "hcom_allReduce_.csv").exists()
    for kernel, inputs in {
        "MatMulV2": "32,2048;25000,2048",  # The LM head.
        "DynamicQuant": "32,4096",
        "RmsNorm": "256,128;128",
        "ApplyRotaryPosEmb": "1,32,2,128;1,32,8,128;1,32,1,128;1,32,1,128",
        "_triton_rope": "32,8,128;32,2,128;32,128",
    }.items():
        assert inputs in set(pd.read_csv(tmp_path / f"{kernel}.csv")["Input Shapes"])


def test_what_is_not_named_is_what_the_model_was_trained_on(caplog):
    def trained_on_w8a8_gemm(op, columns):
        answers = made_up(op, columns)
        if op != "gemm" or columns["dtype"][0] != "w8a8":
            answers.source = np.full(len(answers.source), "analytical")
        return answers

    def chosen(database, op, dtype):
        return [
            (grid.op, grid.dtype)
            for grid in predict_grids(trained_on_w8a8_gemm, database.EXPRESSIBLE, op, dtype)
        ]

    assert chosen(aiconfigurator, None, None) == [("gemm", "w8a8"), ("collective", "")]
    assert chosen(aiconfigurator, "moe", None) == [("moe", "bf16")]
    assert "estimate" in caplog.text
    with pytest.raises(DataError, match="no model"):
        chosen(msmodeling, None, None)
    with pytest.raises(UsageError, match="no table for moe"):
        chosen(msmodeling, "moe", None)
    with pytest.raises(UsageError, match="no w8a8 rows for gemm"):
        chosen(msmodeling, "gemm", "w8a8")


@pytest.fixture(scope="module")
def peer():
    """The real aiconfigurator-core."""
    load = importlib.import_module if os.environ.get("CI") else pytest.importorskip
    sdk = {
        name: load(f"aiconfigurator_core.sdk.{name}")
        for name in ("common", "engine", "operations", "perf_database")
    }

    def open_system(folder, system):
        database = sdk["perf_database"].get_database_view(
            system,
            "vllm",
            "0.24.0",
            systems_paths=str(folder),
            database_mode="SILICON",
            shared_layer=False,
        )
        engine = sdk["engine"].EngineHandle.for_database(database, systems_path=str(folder))

        def query_us(op, is_context=True, batch_size=1, s=1, **more):
            ops = sdk["engine"].build_ops_json([op])
            results = engine.evaluate_ops_json(
                ops, is_context=is_context, batch_size=batch_size, s=s, **more
            )
            latency_ms = results[0][1]
            return 1e3 * latency_ms

        return query_us

    return SimpleNamespace(open=open_system, **sdk)


def test_aiconfigurator_answers_from_every_exported_table(peer, tmp_path):
    grids = predict_grids(made_up, aiconfigurator.EXPRESSIBLE, None, "bf16")
    aiconfigurator.write(tmp_path, grids, find_profile("ascend-910b3"))
    query_us = peer.open(tmp_path, "ascend_910b3")
    ops = peer.operations
    modes = peer.common
    cache = modes.KVCacheQuantMode.bfloat16
    product = ops.GEMM("x", 1.0, 4096, 7168, modes.GEMMQuantMode.bfloat16)
    prefill = ops.ContextAttention("x", 1.0, 32, 8, cache, modes.FMHAQuantMode.bfloat16)
    decode = ops.GenerationAttention("x", 1.0, 32, 8, cache)
    latent = ops.GenerationMLA("x", 1.0, 16, cache)
    all_reduce = ops.CustomAllReduce("x", 1.0, 4096, 4)
    layer = ops.MoE(
        "x", 1.0, 7168, 2048, 8, 256, 2, 4, modes.MoEQuantMode.bfloat16, "power_law_1.01", 1
    )
    gather = ops.NCCL("x", 1.0, "all_gather", 4096, 4, modes.CommQuantMode.half)

    def ours(op, *sizes, tolerance=1e-9):
        names = [name for name in FAMILIES[op].names if name != "kind"]
        return pytest.approx(
            made_up(op, dict(zip(names, sizes, strict=False))).predicted_us, rel=tolerance
        )

    assert query_us(product, x=96) == ours("gemm", 96, 4096, 7168)
    assert query_us(latent, is_context=False, batch_size=4, s=512) == ours("mla", 4, 1, 512, 16)
    assert query_us(layer, x=64) == ours("moe", 64, 7168, 1024, 256, 8, 4)
    assert query_us(gather, x=8) == ours("collective", 2 * 8 * 4096, 4)
    assert query_us(all_reduce, x=8) == ours("collective", 2 * 8 * 4096, 4)
    # It adds RoPE and the cache write to prefill, and averages decode over neighbouring lengths.
    prefill_us = query_us(prefill, is_context=True, batch_size=4, s=512)
    decode_us = query_us(decode, is_context=False, batch_size=4, s=512)
    assert prefill_us == ours("attention", 4, 512, 512, 32, 8, 128, tolerance=1e-5)
    assert decode_us == ours("attention", 4, 1, 512, 32, 8, 128, tolerance=1e-4)


def test_the_command_gives_aiconfigurator_the_shipped_models_answers(peer, run, tmp_path):
    result = run(
        "export", "--format", "aiconfigurator", "--op", "gemm", "--out", tmp_path / "db", "--json"
    ).json
    assert result["hardware"] == "ascend-910b2"
    assert result["sources"]["model"] > 0
    query_us = peer.open(tmp_path / "db", "ascend_910b2")
    predictor = Predictor("ascend-910b2", timing="serving")
    for mode, dtype in (("bfloat16", "bf16"), ("sq", "w8a8")):
        op = peer.operations.GEMM("x", 1.0, 4096, 7168, peer.common.GEMMQuantMode[mode])
        ours_us = predictor.predict("gemm", {"m": 96, "n": 4096, "k": 7168, "dtype": dtype})
        assert query_us(op, x=96) == pytest.approx(ours_us, rel=1e-6)


def test_aiconfigurator_answers_from_a_models_own_tables(peer, tmp_path):
    export(format="aiconfigurator", model=MOE, tp=2, out=tmp_path)
    query_us = peer.open(tmp_path, "ascend_910b2")
    ops = peer.operations
    modes = peer.common
    ours_us = Predictor(timing="serving").predict
    head = ops.GEMM("x", 1.0, 25_000, 2048, modes.GEMMQuantMode.bfloat16)
    layer = ops.MoE(
        "x", 1.0, 2048, 1024, 4, 32, 2, 1, modes.MoEQuantMode.bfloat16, "power_law_1.01", 1
    )
    assert query_us(head, x=32) == pytest.approx(ours_us("gemm", (32, 25_000, 2048)))
    assert query_us(layer, x=64) == pytest.approx(ours_us("moe", (64, 2048, 512, 32, 4)))
    assert query_us(ops.CustomAllReduce("x", 1.0, 2048, 2), x=8) == pytest.approx(
        ours_us("collective", ("all_reduce", 2**15, 2))
    )


def test_the_command_marks_estimates_and_import_refuses_them(run, tmp_path):
    words = ("export", "--format", "msmodeling", "--op", "collective", "--hardware", "ascend-910b4")
    assert "needs --out" in run(*words).err
    assert "estimate" in run(*words, "--out", tmp_path / "db").err
    sources = pd.read_csv(tmp_path / "db/hcom_allReduce_.csv").Source
    assert sources.str.startswith("predicted by opperf-ml (").all()
    refusal = run("import", tmp_path / "db", "--hardware", "ascend-910b4")
    assert refusal.status == 2
    assert "not measured" in refusal.err
