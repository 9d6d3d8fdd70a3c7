"""The CUDA and CPU workloads against references written the slow, plain way."""

import itertools
import math

import pytest
import torch

from opperf_ml.measure.workloads import (
    Bench,
    fused_attention,
    gathering,
    indexer,
    moe,
    workload_for,
)
from opperf_ml.measure.workloads.paging import Pages
from opperf_ml.measure.workloads.sparse_attention import chosen_keys
from tests.measure.examples import complete, distance, result_of

CPU = Bench("cpu")


def values(name, *size, scale=1.0):
    return CPU.normal(name, size, torch.float32, scale).double()


def cached(name, shape, *token, length=None):
    return (
        Pages(CPU, shape["batch"], length or shape["kv_len"])
        .unpaged(name, token, torch.float32)
        .double()
    )


def portable(op, given, *abilities):
    shape = complete(op, given, "cpu")
    return shape, result_of(
        workload_for(op).portable(Bench("cpu", abilities=frozenset(abilities)), shape)
    )


def attend(query, keys, value_rows):
    return torch.softmax(query @ keys.T / math.sqrt(keys.shape[1]), -1) @ value_rows


def positions(shape):
    """(request, row of the packed queries, position in the context) of every new token."""
    for request, new in itertools.product(range(shape["batch"]), range(shape["q_len"])):
        yield request, request * shape["q_len"] + new, shape["kv_len"] - shape["q_len"] + new


def latent_problem(shape):
    size = shape["batch"] * shape["q_len"], shape["heads"]
    query = torch.cat([values("query", *size, 512), values("query rope", *size, 64)], -1)
    return query, torch.cat([cached("latent", shape, 512), cached("key rope", shape, 64)], -1)


def test_noise_is_finite_and_the_same_in_every_dtype():
    large = CPU.normal("x", (700, 1001), torch.float32)
    assert large.isfinite().all() and abs(large.std() - 1) < 0.01 and large[-1].abs().min() > 0
    assert distance(CPU.normal("x", (700, 1001), torch.int8) / 32, large) < 0.02
    assert distance(CPU.normal("y", (700, 1001), torch.float32), large) > 1


@pytest.mark.parametrize(
    ("batch", "trans_a", "trans_b", "bias"), list(itertools.product((1, 3), *[(False, True)] * 3))
)
def test_gemm(batch, trans_a, trans_b, bias):
    layout = {"batch": batch, "trans_a": trans_a, "trans_b": trans_b, "bias": bias}
    _, got = portable("gemm", {"m": 5, "n": 7, "k": 9, **layout})
    x, weight = (
        values("x", batch, *(9, 5)[:: 1 if trans_a else -1]),
        values("weight", batch, *(7, 9)[:: 1 if trans_b else -1]),
    )
    wanted = torch.einsum(
        f"b{'km' if trans_a else 'mk'},b{'nk' if trans_b else 'kn'}->bmn", x, weight
    )
    assert distance(got.view(batch, 5, 7), wanted + bias * values("bias", 7, scale=3)) < 1e-5


@pytest.mark.parametrize(("dtype", "tolerance"), [("int8", 0.02), ("w8a8", 0.02), ("fp8", 0.06)])
def test_quantised_gemm(dtype, tolerance):
    _, got = portable("gemm", {"m": 32, "n": 48, "k": 64, "dtype": dtype})
    assert (
        got.dtype == torch.bfloat16
        and distance(got, values("x", 32, 64) @ values("weight", 48, 64).T) < tolerance
    )


def test_grouped_gemm():
    _, got = portable("grouped_gemm", (3, 4, 5, 6))
    pairs = zip(values("x", 3, 4, 6), values("weight", 3, 6, 5), strict=True)
    assert distance(got, torch.cat([rows @ weight for rows, weight in pairs])) < 1e-5


@pytest.mark.parametrize(
    ("ep", "dtype", "abilities"), [(1, "fp32", ()), (4, "fp32", ()), (2, "bf16", ("grouped_mm",))]
)
def test_moe(ep, dtype, abilities):
    given = {
        "tokens": 6,
        "hidden": 32,
        "intermediate": 16,
        "experts": 16,
        "topk": 2,
        "ep": ep,
        "dtype": dtype,
    }
    shape, got = portable("moe", given, *abilities)
    counts, slots = moe.routing(shape)
    up, down = (
        values("up", 16 // ep, 32, 32, scale=32**-0.5),
        values("down", 16 // ep, 16, 32, scale=0.25),
    )
    experts = [expert for expert, count in enumerate(counts) for _ in range(count)]
    wanted = torch.zeros(6, 32).double()
    for row, expert, slot in zip(values("rows", len(slots), 32), experts, slots, strict=True):
        gate, value = (row @ up[expert]).chunk(2)
        wanted[slot // 2] += (gate * gate.sigmoid() * value) @ down[expert] / 2
    assert distance(got, wanted) < (1e-5 if dtype == "fp32" else 0.02)


@pytest.mark.parametrize(
    ("tokens", "ep", "rows", "active"),
    [(1, 1, 8, 8), (1, 32, 1, 1), (32, 8, 32, 20), (4096, 4, 8192, 64)],
)
def test_moe_routing_has_the_expected_rows_and_experts(tokens, ep, rows, active):
    counts, slots = moe.routing({"tokens": tokens, "experts": 256, "topk": 8, "ep": ep})
    assert (len(counts), sum(counts), len(set(slots)), sum(map(bool, counts))) == (
        256 // ep,
        rows,
        rows,
        active,
    )


@pytest.mark.parametrize(
    ("q_len", "kv_len", "extra", "abilities"),
    [
        *[(q_len, 50, {"window": window}, ()) for q_len in (1, 3, 20, 50) for window in (0, 7, 99)],
        (20, 50, {}, ("flash",)),
        (20, 9, {"causal": False}, ()),
    ],
)
def test_attention(q_len, kv_len, extra, abilities, monkeypatch):
    monkeypatch.setattr(fused_attention, "_QUERY_BLOCK", 8)
    given = {
        "batch": 2,
        "q_len": q_len,
        "kv_len": kv_len,
        "heads": 6,
        "kv_heads": 2,
        "head_dim": 8,
        **extra,
    }
    shape, got = portable(
        "attention", {**given, "dtype": "fp16" if abilities else "fp32"}, *abilities
    )
    window = shape["window"] or kv_len
    shape["kv_len"] = held = min(kv_len, window + q_len - 1)
    query, keys, vals = (
        values("query", 2 * q_len, 6, 8),
        cached("key", shape, 2, 8),
        cached("value", shape, 2, 8),
    )
    if q_len == 1:
        keys[:, -1], vals[:, -1] = values("new key", 2, 2, 8), values("new value", 2, 2, 8)
    wanted = torch.empty_like(query)
    for (request, row, position), head in itertools.product(positions(shape), range(6)):
        seen = (
            slice(max(position - window + 1, 0), position + 1) if shape["causal"] else slice(held)
        )
        wanted[row, head] = attend(
            query[row, head], keys[request, seen, head // 3], vals[request, seen, head // 3]
        )
    assert distance(got, wanted) < (2e-3 if abilities else 1e-5)


@pytest.mark.parametrize("q_len", [1, 2, 20, 40])
def test_mla(q_len):
    shape, got = portable("mla", (2, q_len, 40, 3))
    query, cache = latent_problem(shape)
    wanted = [
        attend(query[row], cache[r, : at + 1], cache[r, : at + 1, :512])
        for r, row, at in positions(shape)
    ]
    assert distance(got, torch.stack(wanted)) < 1e-5


@pytest.mark.parametrize("q_len", [1, 11, 30])
def test_indexer(q_len, monkeypatch):
    monkeypatch.setattr(indexer, "_QUERY_BLOCK", 8)
    shape, got = portable(
        "indexer",
        {"batch": 2, "q_len": q_len, "kv_len": 30, "heads": 32, "head_dim": 16, "topk": 6},
    )
    query, weights = (
        values("query", 2 * q_len, 32, 16, scale=0.25),
        values("head weights", 2 * q_len, 32),
    )
    keys, wanted = cached("key", shape, 16), torch.zeros(2 * q_len, 30)
    for request, row, position in positions(shape):
        scores = weights[row] @ (query[row] @ keys[request, : position + 1].T).relu()
        wanted[row, scores.argsort(descending=True)[:6]] = 1
    assert torch.equal(got, wanted)


@pytest.mark.parametrize("q_len", [1, 30])
def test_dsa(q_len, monkeypatch):
    monkeypatch.setattr(gathering, "_KEYS_AT_ONCE", 100)
    shape, got = portable(
        "sparse_attention", {"batch": 2, "q_len": q_len, "kv_len": 30, "heads": 3, "topk": 8}
    )
    (query, cache), chosen, wanted = latent_problem(shape), chosen_keys(CPU, shape, 8).tolist(), []
    for request, row, position in positions(shape):
        keys = chosen[row % q_len][: position + 1]
        assert len(set(keys)) == min(8, position + 1) and 0 <= min(keys) <= max(keys) <= position
        wanted.append(attend(query[row], cache[request, keys], cache[request, keys, :512]))
    assert distance(got, torch.stack(wanted)) < 1e-5


@pytest.mark.parametrize("q_len", [1, 61])
def test_nsa(q_len, monkeypatch):
    monkeypatch.setattr(gathering, "_KEYS_AT_ONCE", 1000)
    blocks = {
        "kind": "nsa",
        "topk": 5,
        "compress_block": 4,
        "compress_stride": 2,
        "select_block": 8,
        "window": 6,
    }
    shape, got = portable(
        "sparse_attention", {"batch": 2, "q_len": q_len, "kv_len": 61, "heads": 3, **blocks}
    )
    query, gates = values("query", 2 * q_len, 3, 576), values("gates", 3, 2 * q_len, 3, 1).sigmoid()
    cache, summaries, wanted = (
        cached("key", shape, 576),
        cached("compressed", shape, 576, length=29),
        [],
    )
    for request, row, position in positions(shape):
        finished = summaries[request, : max((position - 3) // 2 + 1, 0)]
        shares, own = torch.softmax(query[row] @ finished.T / 24, -1), position // 8
        merit = [
            math.inf if b in (0, own - 1, own) else shares[:, 4 * b : 4 * b + 4].sum()
            for b in range(own + 1)
        ]
        best = sorted(range(own + 1), key=merit.__getitem__)[-5:]
        selected = cache[request, [key for key in range(position + 1) if key // 8 in best]]
        recent = cache[request, max(position - 5, 0) : position + 1]
        branches = [
            shares @ finished[:, :512],
            *(attend(query[row], k, k[:, :512]) for k in (selected, recent)),
        ]
        wanted.append(
            sum(gate * branch for gate, branch in zip(gates[:, row], branches, strict=True))
        )
    assert distance(got, torch.stack(wanted)) < 1e-5


LINEAR = {"batch": 2, "key_heads": 2, "value_heads": 6, "key_dim": 16, "value_dim": 8}


@pytest.mark.parametrize(("dtype", "tolerance"), [("fp32", 1e-5), ("fp16", 3e-3), ("bf16", 0.02)])
@pytest.mark.parametrize("q_len", [1, 2, 64, 65, 200])
def test_linear_attention(q_len, dtype, tolerance):
    shape = complete("linear_attention", {**LINEAR, "q_len": q_len, "dtype": dtype}, "cpu")
    case = workload_for("linear_attention").portable(CPU, shape)
    outputs = case.call(*case.operands())
    queries, keys = (
        x / x.norm(dim=-1, keepdim=True)
        for x in (values(n, 2 * q_len, 2, 16) for n in ("query", "key"))
    )
    vals, states = values("value", 2 * q_len, 6, 8), values("state", 2, 6, 8, 16, scale=0.25)
    betas, decays = (
        values("beta", 2 * q_len, 6).sigmoid(),
        (-values("decay", 2 * q_len, 6).sigmoid() / 32).exp(),
    )
    wanted = torch.empty_like(vals)
    for row, head in itertools.product(range(2 * q_len), range(6)):
        state, key, beta = states[row // q_len, head], keys[row, head // 3], betas[row, head]
        kept = decays[row, head] * state @ (torch.eye(16) - beta * key.outer(key))
        state.copy_(kept + beta * vals[row, head].outer(key))
        wanted[row, head] = state @ queries[row, head // 3] / 4
    assert distance(case.result(outputs), wanted) < tolerance
    assert distance(outputs[1].flatten(1, 2), states) < tolerance


@pytest.mark.parametrize(("q_len", "calls"), [(1, 3000), (70, 50)])
def test_linear_attention_stays_in_the_normal_range_when_repeated(q_len, calls):
    shape = complete("linear_attention", {**LINEAR, "q_len": q_len, "dtype": "fp16"}, "cpu")
    case = workload_for("linear_attention").portable(CPU, shape)
    (state,) = case.operands()
    for _ in range(calls):
        output, last = case.call(state)
    assert (
        output.isfinite().all()
        and torch.finfo(last.dtype).tiny < last.abs().min() <= last.abs().max() < 10
    )


def test_elementwise():
    x, y, wide, gamma = (
        values("x", 5, 640),
        values("y", 5, 640),
        values("x", 5, 1280),
        values("gamma", 640),
    )

    def norm(rows):
        return rows / (rows.square().mean(-1, keepdim=True) + 1e-6).sqrt() * gamma

    heads = torch.cat([values("x", 5, 4, 128), values("y", 5, 1, 128)], 1)
    turned = torch.complex(heads[..., :64], heads[..., 64:]) * torch.exp(
        1j * values("angles", 5, 1, 64)
    )
    wanted = {
        "add": x + y,
        "mul": x * y,
        "rms_norm": norm(x),
        "add_rms_norm": torch.cat([norm(x + y), x + y]),
        "swiglu": wide[:, :640] / (1 + torch.exp(-wide[:, :640])) * wide[:, 640:],
        "rope": torch.cat([turned.real, turned.imag], -1).flatten(1),
        "softmax": x.exp() / x.exp().sum(-1, keepdim=True),
        "quant": (x * 127 / x.abs().amax(-1, keepdim=True)).round()
        * x.abs().amax(-1, keepdim=True)
        / 127,
        "pad": torch.cat([x, torch.zeros(11, 640)]),
    }
    for kind, result in wanted.items():
        assert distance(portable("elementwise", (kind, 5, 640))[1], result) < 1e-5, kind


@pytest.mark.parametrize("q_len", [2, 16])
def test_a_few_queries_pass_no_mask_that_rules_out_the_flash_kernel(monkeypatch, q_len):
    masks = []
    monkeypatch.setattr(
        fused_attention,
        "scaled_dot_product_attention",
        lambda q, k, v, mask: masks.append(mask) or q,
    )
    portable(
        "attention",
        {
            "batch": 1,
            "q_len": q_len,
            "kv_len": 99,
            "heads": 4,
            "kv_heads": 2,
            "head_dim": 64,
            "dtype": "bf16",
        },
        "flash",
    )
    assert [type(mask).__name__ for mask in masks] == ["CausalBias"]
