"""The Ascend workloads against the documented meaning and limits of the ops that they call."""

from types import SimpleNamespace

import pytest

from opperf_ml import StepModel
from opperf_ml.measure.workloads import Bench, workload_for
from tests.measure import documented_ops
from tests.measure.examples import NPU_ABILITIES, complete, npu_examples, relative_error

NPU = Bench("cpu", documented_ops, NPU_ABILITIES)
ATTENTION = {"batch": 2, "q_len": 1, "kv_len": 300, "heads": 8, "kv_heads": 2, "head_dim": 128}
LATENT = {"batch": 2, "q_len": 1, "kv_len": 4096, "heads": 16}
NSA = {**LATENT, "kind": "nsa"}
MOE = {"tokens": 4, "hidden": 64, "intermediate": 32, "experts": 8, "topk": 2}
LINEAR = {"batch": 3, "q_len": 1, "key_heads": 1, "value_heads": 3}
LINEAR_PREFILL = {**LINEAR, "q_len": 2}
EDGES = [
    ("attention", {**ATTENTION, "window": 40}),
    ("attention", {**ATTENTION, "q_len": 20, "window": 40}),
    ("attention", {**ATTENTION, "q_len": 300, "causal": False}),
    ("attention", {**ATTENTION, "kv_len": 1}),
    ("indexer", {**LATENT, "q_len": 9, "kv_len": 9}),
    ("sparse_attention", {**LATENT, "q_len": 20, "kv_len": 20, "topk": 8}),
    ("moe", {**MOE, "ep": 8}),
    ("gemm", {"m": 3, "n": 32, "k": 16, "weight_format": "nz"}),
    ("linear_attention", {**LINEAR, "key_dim": 64, "value_dim": 32}),
    ("linear_attention", LINEAR_PREFILL),
]


@pytest.mark.parametrize(
    ("op", "shape"), npu_examples() + [(op, complete(op, fields)) for op, fields in EDGES]
)
def test_poses_the_same_problem_as_the_cpu(op, shape):
    workload = workload_for(op)
    assert workload.objection(NPU, shape) == ""
    tolerance = workload.tolerance * (10 if shape["dtype"] == "w4a8" else 1)
    result = workload.npu(NPU, shape).run_once()
    assert relative_error(result, workload.expected_result(NPU, shape)) < tolerance


@pytest.mark.parametrize(
    ("op", "fields", "timed"),
    [
        ("gemm", {"m": 4, "n": 32, "k": 32, "dtype": "w8a8"}, "dynamic_quant quant_matmul"),
        ("gemm", {"m": 4, "n": 32, "k": 32, "dtype": "int8"}, "quant_matmul"),
        ("moe", MOE, "grouped_matmul swiglu grouped_matmul moe_token_unpermute"),
        (
            "moe",
            {**MOE, "dtype": "w8a8"},
            "grouped_matmul_swiglu_quant grouped_matmul moe_token_unpermute",
        ),
        (
            "moe",
            {**MOE, "dtype": "w4a8"},
            "grouped_matmul swiglu dynamic_quant grouped_matmul moe_token_unpermute",
        ),
        (
            "attention",
            {**ATTENTION, "dtype": "int8"},
            "scatter_pa_kv_cache fused_infer_attention_score",
        ),
        (
            "attention",
            {**ATTENTION, "q_len": 9, "kv_heads": 8, "head_dim": 160},
            "fused_infer_attention_score fused_infer_attention_score attention_update",
        ),
        ("attention", ATTENTION, "reshape_and_cache fused_infer_attention_score"),
        ("attention", {**ATTENTION, "q_len": 2}, "fused_infer_attention_score"),
        ("mla", LATENT, "fused_infer_attention_score_v2"),
        ("indexer", LATENT, "lightning_indexer"),
        ("sparse_attention", LATENT, "sparse_flash_attention"),
        ("linear_attention", LINEAR, "recurrent_gated_delta_rule"),
        ("linear_attention", LINEAR_PREFILL, "chunk_gated_delta_rule"),
    ],
)
def test_times_what_a_latency_covers(op, fields, timed):
    called = []

    def noting(name):
        def call(*args, **kwargs):
            called.append(name)
            return getattr(documented_ops, name)(*args, **kwargs)

        return call

    ops = SimpleNamespace(**{name: noting(name) for name in dir(documented_ops) if "npu" in name})
    case = workload_for(op).npu(Bench("cpu", ops), complete(op, fields))
    operands = case.operands()
    called.clear()
    case.call(*operands)
    assert [name.lstrip("_").removeprefix("npu_") for name in called] == timed.split()


@pytest.mark.parametrize(
    ("op", "fields", "field", "within", "beyond"),
    [
        ("gemm", {"m": 1, "k": 64, "dtype": "w8a8"}, "n", 65535, 65536),
        ("gemm", {"m": 1, "n": 64, "k": 64}, "dtype", "int8", "fp8"),
        ("grouped_gemm", {"m": 1, "n": 64, "k": 64}, "groups", 1024, 1025),
        ("moe", MOE, "intermediate", 32767, 32768),
        ("moe", {**MOE, "dtype": "w8a8"}, "hidden", 96, 80),
        ("moe", {**MOE, "dtype": "w8a8"}, "intermediate", 5120, 5152),
        ("elementwise", {"kind": "kv_norm_rope", "tokens": 1}, "hidden", 576, 512),
        ("attention", ATTENTION, "head_dim", 256, 96),
        ("attention", ATTENTION, "heads", 128, 130),
        ("attention", {**ATTENTION, "kv_heads": 8}, "heads", 256, 264),
        ("attention", ATTENTION, "batch", 4096, 4097),
        ("attention", ATTENTION, "dtype", "fp16", "fp32"),
        ("mla", LATENT, "heads", 128, 129),
        ("mla", LATENT, "q_len", 16, 17),
        ("mla", LATENT, "kv_lora_rank", 512, 256),
        ("indexer", LATENT, "heads", 64, 65),
        ("indexer", LATENT, "topk", 2048, 2049),
        ("indexer", LATENT, "head_dim", 128, 64),
        ("sparse_attention", LATENT, "heads", 128, 24),
        ("sparse_attention", NSA, "heads", 16, 32),
        ("sparse_attention", NSA, "batch", 20, 21),
        ("sparse_attention", NSA, "q_len", 1, 2),
        ("sparse_attention", NSA, "kv_len", 2064, 2063),
        ("sparse_attention", NSA, "kv_len", 65552, 65568),
        ("sparse_attention", NSA, "topk", 64, 65),
        ("sparse_attention", NSA, "select_block", 32, 40),
        ("elementwise", {"kind": "rope", "tokens": 1}, "hidden", 9728, 9856),
        ("elementwise", {"kind": "rope", "tokens": 1}, "hidden", 192, 200),
        ("linear_attention", LINEAR, "dtype", "bf16", "fp16"),
        ("linear_attention", LINEAR, "value_heads", 256, 257),
        ("linear_attention", LINEAR, "key_dim", 256, 257),
        ("linear_attention", LINEAR, "value_dim", 256, 257),
        ("linear_attention", LINEAR_PREFILL, "value_heads", 64, 65),
        ("linear_attention", LINEAR_PREFILL, "key_dim", 128, 64),
        ("linear_attention", LINEAR_PREFILL, "value_dim", 128, 256),
    ],
)
def test_documented_limits(op, fields, field, within, beyond):
    objection = workload_for(op).objection
    assert not objection(NPU, complete(op, {**fields, field: within}))
    assert objection(NPU, complete(op, {**fields, field: beyond}))


def test_the_indexer_takes_64_heads_only_before_cann_9():
    bench = Bench("cpu", documented_ops, NPU_ABILITIES - {"cann9"})
    objection = workload_for("indexer").objection
    assert objection(bench, complete("indexer", {**LATENT, "heads": 32}))
    assert not objection(bench, complete("indexer", {**LATENT, "heads": 64}))


@pytest.mark.parametrize(
    ("chip", "ranks", "megabytes", "buffer_mb", "cause"),
    [
        ("a3", 8, 1, "", ""),
        ("a2", 8, 1, "", "16 ranks"),
        ("a3", 16, 10, "", "HCCL_BUFFSIZE"),
        ("a3", 16, 10, "1024", ""),
    ],
)
def test_mc2_keeps_to_its_documented_limits(monkeypatch, chip, ranks, megabytes, buffer_mb, cause):
    monkeypatch.setenv("HCCL_BUFFSIZE", buffer_mb)
    shape = complete("collective", ("mc2", megabytes * 2**20, ranks))
    bench = Bench("cpu", documented_ops, frozenset({chip}))
    objection = workload_for("collective").objection(bench, shape)
    assert cause in objection
    assert bool(cause) == bool(objection)


@pytest.mark.filterwarnings("ignore::opperf_ml.UnmeasuredWarning")
@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("Qwen3-32B", {"tp": 4}),
        ("Qwen3-32B", {"tp": 4, "dtype": "w8a8_static", "kv_dtype": "int8"}),
        ("DeepSeek-V3.2", {"tp": 4, "ep": 16, "dtype": "w8a8"}),
        ("DeepSeek-V3.1", {"tp": 4, "ep": 16, "dtype": "w4a8"}),
        ("Qwen3.5-35B-A3B", {"tp": 2, "ep": 2}),
    ],
)
def test_nearly_all_of_a_real_models_step_has_a_workload(shared, model, options):
    step = StepModel(shared / f"data/steps/configs/{model}.json", "ascend-910-9392", **options)
    bench = Bench("cpu", documented_ops, NPU_ABILITIES | {"a3"})

    def is_measurable(part):
        return not any(workload_for(part.op).objection(bench, shape) for shape in part.shapes)

    decode = [(1, 4000)] * 32
    prefill = [(2048, 4096)]
    for batch in (decode, prefill):
        assert sum(part.share for part in step.breakdown(batch) if is_measurable(part)) >= 0.9


def test_decode_without_nnal_names_the_cure():
    bench = Bench("cpu", documented_ops)
    assert "NNAL" in workload_for("attention").objection(bench, complete("attention", ATTENTION))


@pytest.mark.parametrize(
    ("kernel", "refused", "taken"),
    [("chunk", LINEAR_PREFILL, LINEAR), ("recurrent", LINEAR, LINEAR_PREFILL)],
)
def test_a_missing_delta_rule_op_stops_its_own_phase_only(kernel, refused, taken):
    bench = Bench("cpu", documented_ops, NPU_ABILITIES - {f"{kernel}_delta"})
    objection = workload_for("linear_attention").objection
    reason = objection(bench, complete("linear_attention", refused))
    assert f"npu_{kernel}_gated_delta_rule" in reason
    assert not objection(bench, complete("linear_attention", taken))


@pytest.mark.parametrize("dtype", ["w4a16", "w8a16"])
@pytest.mark.parametrize(
    "bench", [NPU, Bench("cpu"), Bench("cuda:0", abilities=frozenset({"fp8", "grouped_mm"}))]
)
def test_dtypes_that_no_workload_builds_are_refused(bench, dtype):
    for op, example in npu_examples():
        workload = workload_for(op)
        shape = {**example, "dtype": dtype}
        assert "runs the op in bf16" in workload.objection(bench, shape), op
        assert workload.memory_bytes(bench, shape) > 0, op  # Screening sizes a refused shape too.


def test_a_cast_that_gives_nd_is_refused(monkeypatch):
    monkeypatch.setattr(documented_ops, "npu_format_cast", lambda weight, acl_format: weight)
    shape = complete("gemm", {"m": 4, "n": 32, "k": 32, "dtype": "w8a8"})
    case = workload_for("gemm").npu(NPU, shape)
    with pytest.raises(RuntimeError, match="FRACTAL_NZ"):
        case.operands()
