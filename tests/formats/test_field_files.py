"""Logs, databases and tables as they come from the field. Every value here is made up."""

import hashlib
import sqlite3
from contextlib import closing

import pandas as pd
import pytest

from opperf_ml import DataError, UsageError
from opperf_ml.importers import read_measurements
from opperf_ml.workflows import compare, export, import_files
from tests.llm.configs import SPARSE

HCCL = """the minbytes is 1048576, maxbytes is 4194304, iters is 20, warmup_iters is 5
data_size(Bytes): |   aveg_time(us): | alg_bandwidth(GB/s): | check_result:
1048576           |     50.50    |       20.97152        | success
2097152           |     10.00    |       20.97152        | failed
4194304           |     100.00    |       41.94304        | success
"""
NCCL = """# Collective test starting: all_gather_perf
# nThread 1 nGpus 1 minBytes 8 maxBytes 4194304 step: 2(factor) warmup iters: 5 iters: 20 graph: 0
#  Rank  0 Group  0 Pid   1 on first device  0 [0x04] NVIDIA H100
#  Rank  1 Group  0 Pid   2 on first device  1 [0x05] NVIDIA H100
#  Rank  2 Group  0 Pid   3 on second device  0 [0x04] NVIDIA H100
#  Rank  3 Group  0 Pid   4 on second device  1 [0x05] NVIDIA H100
#     size       count   type  redop  root   time   algbw   busbw #wrong   time  algbw  busbw #wrong
#      (B)  (elements)                       (us)  (GB/s)  (GB/s)          (us) (GB/s) (GB/s)
         0           0  float   none    -1   0.30    0.00    0.00      0   0.30   0.00   0.00      0
   1048576       65536  float   none    -1  50.50   20.76   15.57      0  48.00  21.85  16.38      0
first:1:1 [0] NCCL INFO Connected all rings
   4194304      262144  float   none    -1    100   41.94   31.46    N/A     99  42.37  31.78    N/A
# Avg bus bandwidth    : 23.8
"""
# Every table of AIConfigurator starts with these columns.
AIC = "framework,version,device,op_name,kernel_source,"


def saved_by_a_spreadsheet(log):
    """Part the cells with semicolons, and write decimal commas."""
    lines = [
        line if line.startswith("#") else ";".join(line.replace("|", " ").split())
        for line in log.splitlines()
    ]
    return "\n".join(lines).replace(".", ",")


WAYS_TO_SAVE = {
    "as printed": lambda text: text,
    "on Windows": lambda text: "\ufeffMy run\r\n\r\n" + text.replace("\n", "\r\n"),
    "twice": lambda text: text + "\n" + text,
    "in capitals": str.upper,
    "under mpirun": lambda text: "".join(f"[1,0]<stdout>:{line}\n" for line in text.splitlines()),
    "by a spreadsheet": saved_by_a_spreadsheet,
}


def stored(op, hardware="ascend-910b2"):
    return pd.DataFrame(export(op, hardware=hardware).table)


@pytest.mark.parametrize("saved", WAYS_TO_SAVE)
@pytest.mark.parametrize(
    ("text", "hints", "group"),
    [
        (HCCL, {"kind": "AllReduce", "ranks": 8}, ("all_reduce", 8, 1)),
        (NCCL, {}, ("all_gather", 4, 2)),
    ],
    ids=["hccl", "nccl"],
)
def test_a_benchmarks_log(write, saved, text, hints, group):
    import_files(write(WAYS_TO_SAVE[saved](text), "run.log"), hardware="ascend-910b2", **hints)
    rows = stored("collective")[["kind", "ranks", "nodes", "bytes", "latency_us"]].values.tolist()
    assert rows == [[*group, 2**20, 50.5], [*group, 2**22, 100]]


@pytest.mark.parametrize(
    ("text", "words", "cause"),
    [
        (HCCL, ("--ranks", 8), "--kind"),
        (HCCL, ("--kind", "all_reduce"), "--ranks"),
        (NCCL, ("--ranks", 8), "lists 4"),
    ],
)
def test_what_a_log_leaves_open_is_asked_for(run, write, home, text, words, cause):
    outcome = run("import", write(text, "run.log"), "--hardware", "ascend-910b2", *words)
    assert outcome.status == 2
    assert cause in outcome.err
    assert not home.exists()


def test_aiconfigurators_text_tables_in_a_folder(write, chip):
    write(
        AIC + "gemm_dtype,m,n,k,latency\nVLLM,1,x,gemm,default,bfloat16,64,4096,4096,0.02\n",
        "db/gemm_perf.txt",
    )
    write(
        AIC + "allreduce_dtype,num_gpus,message_size,latency,backend\n"
        "vLLM,1,x,all_reduce,vLLM_custom_graph,bfloat16,4,512,0.005,vllm_graph\n"
        "vLLM,1,x,all_reduce,vLLM_custom_eager,bfloat16,4,512,0.05,vllm_eager\n",
        "db/custom_allreduce_perf.txt",
    )
    path = write(
        AIC + "phase,batch_size,seq_len,num_k_heads,head_k_dim,num_v_heads,head_v_dim,latency\n"
        "vLLM,1,x,gdn,causal_conv1d_fn,context,2,512,16,128,32,128,0.01\n"
        "vLLM,1,x,gdn,chunk_gated_delta_rule,context,2,512,16,128,32,128,0.3\n"
        "vLLM,1,x,gdn,fused_recurrent_gated_delta_rule,generation,2,512,16,128,32,128,0.04\n",
        "db/gdn_perf.txt",
    )
    rows = read_measurements(path.parent, chip).rows
    assert [(*list(row.shape.values())[:3], row.method, row.latency_us) for row in rows] == [
        ("all_reduce", 1024, 4, "aiconfigurator", 5),
        ("all_reduce", 1024, 4, "aiconfigurator-eager", 50),
        (2, 512, 16, "aiconfigurator", 300),
        (2, 1, 16, "aiconfigurator", 40),
        (64, 4096, 4096, "aiconfigurator", 20),
    ]


def test_the_refusal_of_another_encoding_names_the_flag_that_reads_it(run, tmp_path):
    (tmp_path / "table.csv").write_bytes(
        "m,n,k,latency_us,备注\n64,4096,4096,40.0,稳定\n".encode("gbk")
    )
    words = ("import", tmp_path / "table.csv", "--hardware", "ascend-910b2")
    assert "--encoding gbk" in run(*words).err
    assert "text encoding" in run(*words, "--encoding", "base64").err
    assert run(*words, "--encoding", "GBK").status == 0
    assert stored("gemm").latency_us.tolist() == [40]


@pytest.mark.parametrize(
    "text",
    [
        AIC + "batch_size,isl,num_heads,num_key_value_heads,head_dim,attn_dtype,kv_cache_dtype,"
        "step,latency\n"
        "TRTLLM,1,x,context_attention,flow,4,4096,32,8,128,bfloat16,fp8,0,3.0\n"
        "TRTLLM,1,x,context_attention,flow,4,4096,32,8,128,fp8,fp8,0,1.0\n",
        "m,n,k,kernel,latency_us\n64,64,64,first,3000\n64,64,64,second,1000\n",
    ],
)
def test_rows_of_two_kernels_are_never_averaged(write, text):
    imported = import_files(write(text), hardware="h100-sxm")
    (op,) = imported.shapes
    assert stored(op, "h100-sxm").latency_us.tolist() == [3000, 1000]
    assert any("kept apart" in note for note in imported.notes)


def test_a_row_that_no_cache_can_explain_is_named(read):
    rows = ("1,1,4096,32,8,128,3", "128,1,8192,32,8,128,4325", "128,1,16384,32,8,128,615.7")
    reading = read("\n".join(["batch,q_len,kv_len,heads,kv_heads,head_dim,latency_us", *rows]))
    assert [row.latency_us for row in reading.rows] == [3, 4325]
    (example,) = reading.unusable_examples
    assert "line 4" in example
    assert "1.6 TB/s" in example


def test_labels_keep_two_versions_apart(write):
    old = write("m,n,k,latency_us\n64,64,64,239\n", "old.csv")
    new = write("m,n,k,latency_us\n64,64,64,478\n", "new.csv")
    assert "`label=`" in import_files([old, new], hardware="ascend-910b3").notes[-1]
    for path, label in ((old, "cann-8.5"), (new, "cann-9.0")):
        import_files(path, hardware="ascend-910b2", label=label)
    assert stored("gemm").latency_us.tolist() == [239, 478]


def test_the_profilers_database_is_read_and_left_as_it_is(shared, chip):
    (path,) = (shared / "data/raw/profiler-db").iterdir()
    before = hashlib.sha256(path.read_bytes()).digest()
    reading = read_measurements(path.parent, chip)
    assert hashlib.sha256(path.read_bytes()).digest() == before
    assert list(path.parent.iterdir()) == [path]

    with closing(sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True)) as database:
        products_ns = database.execute(
            "SELECT sum(endNs - startNs) FROM TASK JOIN COMPUTE_TASK_INFO USING (globalTaskId)"
            " JOIN STRING_IDS ON id = opType WHERE value LIKE 'MatMul%'"
        ).fetchone()[0]
        reductions = database.execute(
            "SELECT 4 * count, 8, (endNs - startNs) / 1e3 FROM COMMUNICATION_OP"
        ).fetchall()
    products = [calls for calls in reading.calls if calls.row.op == "gemm"]
    assert sum(sum(calls.times_us) for calls in products) == pytest.approx(products_ns / 1e3)
    collectives = [
        (row.shape["bytes"], row.shape["ranks"], row.latency_us)
        for row in reading.rows
        if row.op == "collective"
    ]
    assert collectives == reductions


def test_another_database_is_refused_by_name(tmp_path, chip):
    with closing(sqlite3.connect(tmp_path / "other.db")) as database:
        database.execute("CREATE TABLE things (name)")
    with pytest.raises(DataError, match="not an Ascend profile"):
        read_measurements(tmp_path / "other.db", chip)


@pytest.mark.parametrize(
    "text",
    [
        HCCL + "8388608 | 10",
        NCCL + "8388608 524288 float none -1 Test NCCL failure common\n",
        NCCL + "8388608 524288 float none -1 150 1 1 1e+06 150 1 1 0\n",
    ],
)
def test_a_broken_line_of_a_log_is_skipped(write, text):
    import_files(write(text, "all_gather.log"), hardware="ascend-910b2", ranks=4)
    assert stored("collective").latency_us.tolist() == [50.5, 100]


def test_a_kind_may_not_contradict_a_logs_name(write):
    with pytest.raises(DataError, match="says all_gather"):
        import_files(
            write(HCCL, "hccl_all_gather.txt"), hardware="ascend-910b2", kind="all_reduce", ranks=8
        )


def one_measurement(kernel):
    latency_us = {"slow": 900, "fast": 300}[kernel]
    return pd.DataFrame(
        [{"kernel": kernel, "latency_us": latency_us, "m": 64, "n": 4096, "k": 4096}]
    )


def test_kernels_stay_apart_across_imports_and_are_compared_with_their_like():
    for label, kernels in {"a": ["slow", "fast"], "b": ["fast", "slow"]}.items():
        added = [
            import_files(one_measurement(kernel), hardware="ascend-910b2", label=label).added
            for kernel in kernels * 2
        ]
        assert added == [1, 1, 0, 0]
    assert sorted(stored("gemm").latency_us) == [300, 300, 900, 900]
    assert compare("gemm", "a", "b").ratio == pytest.approx(1)
    with pytest.raises(UsageError, match="labels of their own"):
        import_files(stored("gemm"), label="c")


def test_an_export_keeps_chips_apart_and_says_what_it_cannot_hold(tmp_path, caplog):
    options = {"format": "msmodeling", "model": SPARSE, "out": tmp_path}
    export(hardware="ascend-910b2", **options)
    assert "no place for the model's indexer" in caplog.text
    with pytest.raises(DataError, match="would mix ascend-910b2 and ascend-910b4"):
        export(hardware="ascend-910b4", **options)
