import importlib
import os
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from opperf_ml.core.errors import DataError, UsageError
from opperf_ml.exporters import aiconfigurator as aiconfigurator_export
from opperf_ml.exporters import msmodeling as msmodeling_export
from opperf_ml.exporters.dense_grid import where
from opperf_ml.exporters.predicted import predict_grids
from opperf_ml.hardware import find_profile
from opperf_ml.importers import read_measurements
from opperf_ml.ops import FAMILIES
from opperf_ml.predict import Predictor
from opperf_ml.workflows import export
from tests.llm.configs import DENSE, MOE

DATABASES = {"msmodeling": msmodeling_export, "aiconfigurator": aiconfigurator_export}
TABLES = [(name, op) for name, database in DATABASES.items() for op in database.EXPRESSIBLE]


def made_up(op, columns):
    """Depends on every size, and is far above any roofline, so a swapped or misread column shows."""
    weights = {name: index + 1 for index, name in enumerate(FAMILIES[op].names)}
    sizes = {
        name: np.asarray(column)
        for name, column in columns.items()
        if name not in ("dtype", "kind")
    }
    latency_us = 1e7 + sum(weights[name] * 1e3 * np.sqrt(column) for name, column in sizes.items())
    return SimpleNamespace(predicted_us=latency_us, source=np.full(np.shape(latency_us), "model"))


def thinned(grid, rows=150):
    keep = np.random.default_rng(0).permutation(len(grid.latency_us))[:rows]
    return replace(
        grid,
        columns=where(grid.columns, keep),
        latency_us=grid.latency_us[keep],
        source=grid.source[keep],
    )


@pytest.mark.parametrize(("name", "op"), TABLES)
def test_predicted_rows_are_refused_and_would_otherwise_read_back(tmp_path, chip, name, op):
    database, family = DATABASES[name], FAMILIES[op]
    grids = [thinned(grid) for grid in predict_grids(made_up, database.EXPRESSIBLE, op, None)]
    files = database.write(tmp_path, grids, chip)
    with pytest.raises(
        DataError, match=f"skipped {sum(files.values()):,} rows .predicted by opperf-ml"
    ):
        read_measurements([tmp_path], chip)

    for path in files:
        if path.suffix == ".csv":
            pd.read_csv(path, dtype=str).drop(columns="Source").to_csv(path, index=False)
        else:
            pd.read_parquet(path).drop(columns="source").to_parquet(path)
    expected = {}
    for grid in grids:
        for shape, latency_us, _ in grid:
            fields = {
                key: value
                for key, value in {**shape, "dtype": grid.dtype}.items()
                if key in family.names
            }
            expected[family.key(family.shape(fields, chip))] = latency_us
    read_back = {
        family.key(row.shape): row.latency_us for row in read_measurements([tmp_path], chip).rows
    }
    assert read_back == pytest.approx(expected, abs=0.001)


def test_an_export_replaces_its_own_files_but_never_measurements(tmp_path, chip, write):
    grids = [
        thinned(grid)
        for grid in predict_grids(made_up, msmodeling_export.EXPRESSIBLE, "gemm", None)
    ]
    assert msmodeling_export.write(tmp_path, grids, chip) == msmodeling_export.write(
        tmp_path, grids, chip
    )
    measured = write("Input Shapes,Average Duration(us)\n1,2\n", "theirs/QuantBatchMatmulV3.csv")
    with pytest.raises(DataError, match="did not predict"):
        msmodeling_export.write(measured.parent, grids, chip)
    assert list(measured.parent.iterdir()) == [measured] and measured.read_text().endswith("1,2\n")


@pytest.mark.parametrize(
    ("name", "pairs"),
    [("aiconfigurator", "gemm bf16 gemm w8a8"), ("msmodeling", "attention bf16 mla bf16")],
)
def test_a_second_export_into_a_folder_keeps_the_first(tmp_path, chip, name, pairs):
    database, words = DATABASES[name], pairs.split()
    first, second = (
        [thinned(predict_grids(made_up, database.EXPRESSIBLE, *pair)[0], 40)]
        for pair in (words[:2], words[2:])
    )
    together = database.write(tmp_path / "together", first + second, chip)
    for grids in (first, second, first):
        apart = database.write(tmp_path / "apart", grids, chip)
    read = pd.read_csv if name == "msmodeling" else pd.read_parquet
    assert list(apart.values()) == [80] and read(*apart).equals(read(*together))


@pytest.mark.parametrize(
    ("hardware", "tiers"), [("ascend-910b2", [1, 1, 1]), ("ascend-910-9392", [2, 1, 1])]
)
def test_two_ranks_are_one_card_only_on_an_a3(tmp_path, hardware, tiers):
    grids = predict_grids(made_up, msmodeling_export.EXPRESSIBLE, "collective", None)
    msmodeling_export.write(tmp_path, grids, find_profile(hardware))
    assert (
        pd.read_csv(tmp_path / "hcom_allReduce_.csv")
        .groupby("num_devices")
        .topology_tier.max()
        .tolist()
        == tiers
    )


def test_with_a_model_the_tables_are_small_and_hold_its_shapes(tmp_path):
    done = export(format="msmodeling", model=DENSE, tp=2, dtype="w8a8", out=tmp_path)
    assert sum(done.files.values()) < 2000 and (tmp_path / "hcom_allReduce_.csv").exists()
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

    assert chosen(aiconfigurator_export, None, None) == [("gemm", "w8a8"), ("collective", "")]
    assert (
        chosen(aiconfigurator_export, "moe", None) == [("moe", "bf16")]
        and "estimate" in caplog.text
    )
    with pytest.raises(DataError, match="no model"):
        chosen(msmodeling_export, None, None)
    with pytest.raises(UsageError, match="no table for moe"):
        chosen(msmodeling_export, "moe", None)
    with pytest.raises(UsageError, match="no w8a8 rows for gemm"):
        chosen(msmodeling_export, "gemm", "w8a8")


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
            return (
                1e3
                * engine.evaluate_ops_json(
                    ops, is_context=is_context, batch_size=batch_size, s=s, **more
                )[0][1]
            )

        return query_us

    return SimpleNamespace(open=open_system, **sdk)


def test_aiconfigurator_answers_from_every_exported_table(peer, tmp_path):
    grids = predict_grids(made_up, aiconfigurator_export.EXPRESSIBLE, None, "bf16")
    aiconfigurator_export.write(tmp_path, grids, find_profile("ascend-910b3"))
    query_us, ops, modes = peer.open(tmp_path, "ascend_910b3"), peer.operations, peer.common
    cache, arithmetic = modes.KVCacheQuantMode.bfloat16, modes.FMHAQuantMode.bfloat16
    product = ops.GEMM("x", 1.0, 4096, 7168, modes.GEMMQuantMode.bfloat16)
    prefill = ops.ContextAttention("x", 1.0, 32, 8, cache, arithmetic)
    decode, latent = (
        ops.GenerationAttention("x", 1.0, 32, 8, cache),
        ops.GenerationMLA("x", 1.0, 16, cache),
    )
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
    assert query_us(latent, False, 4, 512) == ours("mla", 4, 1, 512, 16)
    assert query_us(layer, x=64) == ours("moe", 64, 7168, 1024, 256, 8, 4)
    assert query_us(gather, x=8) == ours("collective", 2 * 8 * 4096, 4)
    assert query_us(ops.CustomAllReduce("x", 1.0, 4096, 4), x=8) == ours(
        "collective", 2 * 8 * 4096, 4
    )
    # It adds RoPE and the cache write to prefill, and averages decode over neighbouring lengths.
    assert query_us(prefill, True, 4, 512) == ours(
        "attention", 4, 512, 512, 32, 8, 128, tolerance=1e-5
    )
    assert query_us(decode, False, 4, 512) == ours(
        "attention", 4, 1, 512, 32, 8, 128, tolerance=1e-4
    )


def test_the_command_gives_aiconfigurator_the_shipped_models_answers(peer, run, tmp_path):
    result = run(
        "export", "--format", "aiconfigurator", "--op", "gemm", "--out", tmp_path / "db", "--json"
    ).json
    assert result["hardware"] == "ascend-910b2" and result["sources"]["model"] > 0
    query_us, predictor = (
        peer.open(tmp_path / "db", "ascend_910b2"),
        Predictor("ascend-910b2", timing="serving"),
    )
    for mode, dtype in (("bfloat16", "bf16"), ("sq", "w8a8")):
        op = peer.operations.GEMM("x", 1.0, 4096, 7168, peer.common.GEMMQuantMode[mode])
        ours_us = predictor.predict("gemm", {"m": 96, "n": 4096, "k": 7168, "dtype": dtype})
        assert query_us(op, x=96) == pytest.approx(ours_us, rel=1e-6)


def test_aiconfigurator_answers_from_a_models_own_tables(peer, tmp_path):
    export(format="aiconfigurator", model=MOE, tp=2, out=tmp_path)
    query_us, ops, modes = peer.open(tmp_path, "ascend_910b2"), peer.operations, peer.common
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
    assert (
        pd.read_csv(tmp_path / "db/hcom_allReduce_.csv")
        .Source.str.startswith("predicted by opperf-ml (")
        .all()
    )
    refusal = run("import", tmp_path / "db", "--hardware", "ascend-910b4")
    assert refusal.status == 2 and "not measured" in refusal.err
