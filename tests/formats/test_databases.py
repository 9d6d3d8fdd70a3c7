"""Importing the databases of msModeling, AIConfigurator and aiconfigurator-npu."""

import pandas as pd
import pytest

from opperf_ml.core.errors import DataError
from opperf_ml.hardware import find_profile
from opperf_ml.importers import read_measurements

RUNTIME = (
    "actual_seq_lengths_values",
    "actual_seq_lengths_kv_values",
    "input_layout",
    "sparse_mode",
    "num_key_value_heads",
)
# Input shapes of FusedInferAttentionScore. A run of semicolons passes over empty slots.
PAGED = "4,8,128;90,128,256;90,128,256" + ";" * 12 + "4,3"
LATENT = "4,8,1,512;90,1,128,512;90,1,128,512" + ";" * 22 + "4,8,1,64"
PROMPTS = "60,8,128;60,2,128;60,2,128"
ALIKE = "300,300,300,300"


def test_msmodeling_takes_the_first_duration_that_was_measured(read, tensor_titles, tensor_cells):
    rows = [
        [*tensor_cells(f"{m},64;96,64", f"{m},96"), *durations]
        for m, durations in enumerate([("8.5", "9.5"), ("", "9.75"), ("0.0", "0")], 1)
    ]
    header = [*tensor_titles, "Average Duration(us)", "Profiling Average Duration(us)"]
    reading = read([header, *rows], "vllm0.1_torch2.9_cann8.5/MatMulV2 (1).csv")
    assert [(row.shape["m"], row.latency_us) for row in reading.rows] == [(1, 8.5), (2, 9.75)]
    assert reading.rows[0].software == {"vllm": "0.1", "torch": "2.9", "cann": "8.5"}
    assert "placeholder" in reading.notes()[1]


@pytest.fixture
def attention(read, tensor_titles, tensor_cells):
    def attention(kernel, inputs, runtime):
        header = [*tensor_titles, "Average Duration(us)", *(f"Runtime {name}" for name in RUNTIME)]
        return read([header, [*tensor_cells(inputs, "4,1,256"), 70, *runtime]], f"{kernel}.csv")

    return attention


@pytest.mark.parametrize(
    ("kernel", "inputs", "runtime", "expected"),
    [
        (
            "FusedInferAttentionScore",
            PAGED,
            ["1,2,3,4", ALIKE, "TND", 3, 2],
            ("attention", 4, 1, 300, 8, 2, 128),
        ),
        (
            "FusedInferAttentionScore",
            PROMPTS,
            ["30,60", "30,60", "TND", 3, 2],
            ("attention", 2, 30, 30, 8, 2, 128),
        ),
        (
            "FusedInferAttentionScore",
            LATENT,
            ["", ALIKE, "BNSD_NBSD", 0, 1],
            ("mla", 4, 1, 300, 8, "bf16", 512),
        ),
        (
            "LightningIndexer",
            "4,8,128;90,128,1,128;4,8",
            ["2,4", "300,300", "TND", 3, 1],
            ("indexer", 2, 2, 300, 8, "bf16", 128, 256),
        ),
        (
            "SparseFlashAttention",
            "4,8,512;90,128,1,512;90,128,1,512;4,1,64",
            ["1,2,3,4", ALIKE, "TND", 3, 1],
            ("sparse_attention", 4, 1, 300, 8, "bf16", "dsa", 64),
        ),
    ],
)
def test_msmodeling_attention_is_read_from_its_runtime_columns(
    attention, kernel, inputs, runtime, expected
):
    (row,) = attention(kernel, inputs, runtime).rows
    assert (row.op, *row.shape.values())[: len(expected)] == expected


@pytest.mark.parametrize(
    ("inputs", "runtime", "reason"),
    [
        (PAGED, ["1,2,3,4", "300,300,300,9", "TND", 3, 2], "unequal lengths"),
        (PAGED, ["", "", "TND", 3, 2], "KV lengths"),
        (PROMPTS, ["30,60", "30,60", "TND", 4, 2], "window"),
    ],
)
def test_msmodeling_attention_without_one_plain_shape_is_skipped(
    attention, inputs, runtime, reason
):
    with pytest.raises(DataError, match=reason):
        attention("FusedInferAttentionScore", inputs, runtime)


@pytest.mark.parametrize(("name", "size"), [("hcom_allGather_", 4000), ("hcom_allReduce_", 1000)])
def test_msmodeling_collectives_count_the_full_buffer(read, name, size):
    text = (
        "message_bytes,num_devices,dtype,topology_tier,Duration(us)\n"
        "1000,4,DT_BF16,1,30\n"
        "1000,32,DT_BF16,0,90\n"
    )
    (row,) = read(text, f"{name}.csv").rows
    assert row.shape["bytes"] == size
    assert row.shape["ranks"] == 4


def test_the_npu_collectors_quantised_product_includes_quantising(
    read, tensor_titles, tensor_cells
):
    call = tensor_cells("7,64;96,64", "7,96", types="INT8;INT8")
    header = [*tensor_titles, "Average Duration(us)", "Quant Type"]
    (row,) = read([header, [*call, 15, "w8a8_dynamic"]], "QuantBatchMatmulV3.csv").rows
    assert list(row.shape.values()) == [7, 96, 64, "w8a8", 1, False, False, False, "nz"]


def test_aiconfigurator_milliseconds_and_splits_are_converted(read):
    text = (
        "framework,version,op_name,moe_dtype,num_tokens,hidden_size,inter_size,topk,num_experts,"
        "moe_tp_size,moe_ep_size,distribution,latency\n"
        "VLLM,0.1,moe,bfloat16,3,64,96,2,8,4,2,uniform,0.0123\n"
        "VLLM,0.1,moe,bfloat16,3,64,96,2,8,4,2,power_law_1.2,0.0123\n"
    )
    (row,) = read(text).rows
    assert list(row.shape.values()) == [3, 64, 24, 8, 2, 2, "bf16"]
    assert row.latency_us == 12.3
    assert row.software == {"vllm": "0.1"}


@pytest.mark.parametrize(
    ("op", "files"),
    [
        ("gemm", "gemm_*"),
        ("attention", "*_attention_*"),
        ("mla", "*_mla_*"),
        ("moe", "moe_*"),
        ("collective", "nccl_*"),
    ],
)
def test_aiconfigurator_tables_give_the_published_rows(shared, tmp_path, op, files):
    for path in (shared / "data/raw/aiconfigurator").glob(files):
        rows = pd.read_parquet(path)
        rows.sample(min(len(rows), 3000), random_state=0).to_parquet(tmp_path / path.name)
    reading = read_measurements([tmp_path], find_profile("h100-sxm"))
    ours = pd.DataFrame([{**row.shape, "ours_us": row.latency_us} for row in reading.rows])
    if op == "attention":
        ours = ours.query("window == 0")
    both = ours.merge(pd.read_csv(shared / f"data/tables/h100-sxm/{op}.csv"))
    assert not reading.unusable
    assert len(both) > 200
    assert both.ours_us.to_numpy() == pytest.approx(both.latency_us.to_numpy(), abs=0.001)
