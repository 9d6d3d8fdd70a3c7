"""The CUDA and CPU workloads against references written the slow, plain way."""

import doctest
import itertools
import math

import pytest
import torch

from opperf_ml.core.errors import DeviceError
from opperf_ml.measure.workloads import (
    Bench,
    fused_attention,
    gathering,
    indexer,
    moe,
    workload,
    workload_for,
)
from opperf_ml.measure.workloads.paging import Pages
from opperf_ml.measure.workloads.sparse_attention import chosen_keys
from opperf_ml.ops import FAMILIES
from tests.measure.examples import complete, relative_error

CPU = Bench("cpu")


def normal(name, *size, scale=1.0):
    """The values that a workload gets under this name."""
    return CPU.normal(name, size, torch.float32, scale).double()


def cached(name, shape, *token_size, length=None):
    """The values of a workload's cache of this name, as [batch, length, *token_size]."""
    pages = Pages(CPU, shape["batch"], length or shape["kv_len"])
    return pages.unpaged(name, token_size, torch.float32).double()


def run_portable(op, fields, *abilities):
    """Return the completed shape, and the result of its workload."""
    shape = complete(op, fields, "cpu")
    bench = Bench("cpu", abilities=frozenset(abilities))
    return shape, workload_for(op).portable(bench, shape).run_once()


def attend(query, keys, values):
    return torch.softmax(query @ keys.T / math.sqrt(keys.shape[1]), -1) @ values


def attend_to_latents(query, keys):
    return attend(query, keys, keys[:, :512])


def new_tokens(shape):
    """Yield each new token's request, row of the packed queries, and position in the context."""
    for request, token in itertools.product(range(shape["batch"]), range(shape["q_len"])):
        row = request * shape["q_len"] + token
        position = shape["kv_len"] - shape["q_len"] + token
        yield request, row, position


def latent_query_and_cache(shape):
    size = (shape["batch"] * shape["q_len"], shape["heads"])
    query = torch.cat([normal("query", *size, 512), normal("query rope", *size, 64)], -1)
    cache = torch.cat([cached("latent", shape, 512), cached("key rope", shape, 64)], -1)
    return query, cache


@pytest.mark.parametrize("op", FAMILIES)
def test_every_family_has_a_workload_with_valid_examples(op):
    assert [complete(op, fields) for fields in workload_for(op).examples]


@pytest.mark.parametrize("op", ["convolution", "paging"], ids=["no module", "no WORKLOAD"])
def test_a_family_without_a_workload_is_told_where_to_put_one(op):
    with pytest.raises(DeviceError, match=rf"{op} has no workload.*WORKLOAD.*workloads/{op}\.py"):
        workload_for(op)


def test_the_example_of_a_workload_runs():
    outcome = doctest.testmod(workload)
    assert outcome.attempted
    assert not outcome.failed


def test_noise_is_finite_and_the_same_in_every_dtype():
    size = (700, 1001)
    large = CPU.normal("x", size, torch.float32)
    assert large.isfinite().all()
    assert abs(large.std() - 1) < 0.01
    assert large[-1].abs().min() > 0
    assert relative_error(CPU.normal("x", size, torch.int8) / 32, large) < 0.02
    assert relative_error(CPU.normal("y", size, torch.float32), large) > 1


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("trans_a", [False, True])
@pytest.mark.parametrize("trans_b", [False, True])
@pytest.mark.parametrize("bias", [False, True])
def test_gemm(batch, trans_a, trans_b, bias):
    layout = {"batch": batch, "trans_a": trans_a, "trans_b": trans_b, "bias": bias}
    _, result = run_portable("gemm", {"m": 5, "n": 7, "k": 9, **layout})
    x = normal("x", batch, 9, 5).mT if trans_a else normal("x", batch, 5, 9)
    weight = normal("weight", batch, 7, 9).mT if trans_b else normal("weight", batch, 9, 7)
    expected = x @ weight
    if bias:
        expected += normal("bias", 7, scale=3)
    assert relative_error(result.view(batch, 5, 7), expected) < 1e-5


@pytest.mark.parametrize(("dtype", "tolerance"), [("int8", 0.02), ("w8a8", 0.02), ("fp8", 0.06)])
def test_quantised_gemm(dtype, tolerance):
    _, result = run_portable("gemm", {"m": 32, "n": 48, "k": 64, "dtype": dtype})
    assert result.dtype == torch.bfloat16
    assert relative_error(result, normal("x", 32, 64) @ normal("weight", 48, 64).T) < tolerance


def test_grouped_gemm():
    _, result = run_portable("grouped_gemm", {"groups": 3, "m": 4, "n": 5, "k": 6})
    groups = zip(normal("x", 3, 4, 6), normal("weight", 3, 6, 5), strict=True)
    assert relative_error(result, torch.cat([rows @ weight for rows, weight in groups])) < 1e-5


@pytest.mark.parametrize(
    ("ep", "dtype", "abilities"), [(1, "fp32", ()), (4, "fp32", ()), (2, "bf16", ("grouped_mm",))]
)
def test_moe(ep, dtype, abilities):
    sizes = {"tokens": 6, "hidden": 32, "intermediate": 16, "experts": 16, "topk": 2}
    shape, result = run_portable("moe", {**sizes, "ep": ep, "dtype": dtype}, *abilities)
    routing = moe.draw_routing(shape)
    up = normal("up", 16 // ep, 32, 32, scale=32**-0.5)
    down = normal("down", 16 // ep, 16, 32, scale=0.25)
    rows = normal("rows", len(routing.choices), 32)
    expert_of_row = torch.repeat_interleave(torch.tensor(routing.counts))
    expected = torch.zeros(6, 32).double()
    for row, expert, choice in zip(rows, expert_of_row, routing.choices, strict=True):
        gate, value = (row @ up[expert]).chunk(2)
        expected[choice // 2] += (gate * gate.sigmoid() * value) @ down[expert] / 2
    assert relative_error(result, expected) < (1e-5 if dtype == "fp32" else 0.02)


@pytest.mark.parametrize(
    ("tokens", "ep", "rows", "active"),
    [(1, 1, 8, 8), (1, 32, 1, 1), (32, 8, 32, 20), (4096, 4, 8192, 64)],
)
def test_moe_routing_has_the_expected_rows_and_experts(tokens, ep, rows, active):
    counts, choices = moe.draw_routing({"tokens": tokens, "experts": 256, "topk": 8, "ep": ep})
    assert len(counts) == 256 // ep
    assert sum(counts) == len(set(choices)) == rows
    assert len(counts) - counts.count(0) == active


def plain_attention(shape):
    """Attend token by token, for two requests of 6 heads, 2 KV heads and a head_dim of 8."""
    window = shape["window"] or shape["kv_len"]
    # The workload's cache leaves out the keys that are behind every window.
    shape = {**shape, "kv_len": min(shape["kv_len"], window + shape["q_len"] - 1)}
    query = normal("query", 2 * shape["q_len"], 6, 8)
    keys = cached("key", shape, 2, 8)
    values = cached("value", shape, 2, 8)
    if shape["q_len"] == 1:
        keys[:, -1] = normal("new key", 2, 2, 8)
        values[:, -1] = normal("new value", 2, 2, 8)
    output = torch.empty_like(query)
    for (request, row, position), head in itertools.product(new_tokens(shape), range(6)):
        in_window = slice(max(position - window + 1, 0), position + 1)
        visible = (request, in_window if shape["causal"] else slice(None), head // 3)
        output[row, head] = attend(query[row, head], keys[visible], values[visible])
    return output


def attention_error(monkeypatch, fields, *abilities):
    monkeypatch.setattr(fused_attention, "_QUERY_BLOCK", 8)
    sizes = {"batch": 2, "heads": 6, "kv_heads": 2, "head_dim": 8}
    shape, result = run_portable("attention", {**sizes, **fields}, *abilities)
    return relative_error(result, plain_attention(shape))


@pytest.mark.parametrize("q_len", [1, 3, 20, 50])
@pytest.mark.parametrize("window", [0, 7, 99])
def test_causal_attention(q_len, window, monkeypatch):
    fields = {"q_len": q_len, "kv_len": 50, "window": window, "dtype": "fp32"}
    assert attention_error(monkeypatch, fields) < 1e-5


def test_attention_as_it_is_given_to_the_flash_kernel(monkeypatch):
    fields = {"q_len": 20, "kv_len": 50, "dtype": "fp16"}
    assert attention_error(monkeypatch, fields, "flash") < 2e-3


def test_attention_without_a_mask(monkeypatch):
    fields = {"q_len": 20, "kv_len": 9, "causal": False, "dtype": "fp32"}
    assert attention_error(monkeypatch, fields) < 1e-5


@pytest.mark.parametrize("q_len", [2, 16])
def test_a_few_queries_pass_no_mask_that_rules_out_the_flash_kernel(monkeypatch, q_len):
    masks = []

    def note_the_mask(query, keys, values, mask):
        masks.append(mask)
        return query

    monkeypatch.setattr(fused_attention, "scaled_dot_product_attention", note_the_mask)
    sizes = {"batch": 1, "q_len": q_len, "kv_len": 99, "heads": 4, "kv_heads": 2, "head_dim": 64}
    run_portable("attention", {**sizes, "dtype": "bf16"}, "flash")
    assert [type(mask).__name__ for mask in masks] == ["CausalBias"]


@pytest.mark.parametrize("q_len", [1, 2, 20, 40])
def test_mla(q_len):
    shape, result = run_portable("mla", {"batch": 2, "q_len": q_len, "kv_len": 40, "heads": 3})
    query, cache = latent_query_and_cache(shape)
    expected = [
        attend_to_latents(query[row], cache[request, : position + 1])
        for request, row, position in new_tokens(shape)
    ]
    assert relative_error(result, torch.stack(expected)) < 1e-5


@pytest.mark.parametrize("q_len", [1, 11, 30])
def test_indexer(q_len, monkeypatch):
    monkeypatch.setattr(indexer, "_QUERY_BLOCK", 8)
    sizes = {"batch": 2, "q_len": q_len, "kv_len": 30, "heads": 32, "head_dim": 16, "topk": 6}
    shape, result = run_portable("indexer", sizes)
    query = normal("query", 2 * q_len, 32, 16, scale=0.25)
    head_weights = normal("head weights", 2 * q_len, 32)
    keys = cached("key", shape, 16)
    expected = torch.zeros(2 * q_len, 30)
    for request, row, position in new_tokens(shape):
        scores = head_weights[row] @ (query[row] @ keys[request, : position + 1].T).relu()
        expected[row, scores.argsort(descending=True)[:6]] = 1
    assert torch.equal(result, expected)


@pytest.mark.parametrize("q_len", [1, 30])
def test_dsa(q_len, monkeypatch):
    monkeypatch.setattr(gathering, "_KEYS_AT_ONCE", 100)
    sizes = {"batch": 2, "q_len": q_len, "kv_len": 30, "heads": 3, "topk": 8}
    shape, result = run_portable("sparse_attention", sizes)
    query, cache = latent_query_and_cache(shape)
    chosen = chosen_keys(CPU, shape, 8).tolist()
    expected = []
    for request, row, position in new_tokens(shape):
        keys = chosen[row % q_len][: position + 1]
        assert len(set(keys)) == min(8, position + 1)
        assert 0 <= min(keys) <= max(keys) <= position
        expected.append(attend_to_latents(query[row], cache[request, keys]))
    assert relative_error(result, torch.stack(expected)) < 1e-5


NSA_BLOCKS = {"topk": 5, "compress_block": 4, "compress_stride": 2, "select_block": 8, "window": 6}


def nsa_branches(query, keys, summaries, position):
    """One query's compressed, selected and window branches, under NSA_BLOCKS."""
    finished = summaries[: max((position - 3) // 2 + 1, 0)]
    shares = torch.softmax(query @ finished.T / math.sqrt(576), -1)
    current_block = position // 8

    def merit(block):
        if block in (0, current_block - 1, current_block):
            return math.inf
        return shares[:, 4 * block : 4 * block + 4].sum()

    best_blocks = sorted(range(current_block + 1), key=merit)[-5:]
    selected = keys[[key for key in range(position + 1) if key // 8 in best_blocks]]
    recent = keys[max(position - 5, 0) : position + 1]
    return [
        shares @ finished[:, :512],
        attend_to_latents(query, selected),
        attend_to_latents(query, recent),
    ]


@pytest.mark.parametrize("q_len", [1, 61])
def test_nsa(q_len, monkeypatch):
    monkeypatch.setattr(gathering, "_KEYS_AT_ONCE", 1000)
    fields = {"kind": "nsa", "batch": 2, "q_len": q_len, "kv_len": 61, "heads": 3, **NSA_BLOCKS}
    shape, result = run_portable("sparse_attention", fields)
    query = normal("query", 2 * q_len, 3, 576)
    gates = normal("gates", 3, 2 * q_len, 3, 1).sigmoid()
    keys = cached("key", shape, 576)
    summaries = cached("compressed", shape, 576, length=29)
    expected = []
    for request, row, position in new_tokens(shape):
        branches = nsa_branches(query[row], keys[request], summaries[request], position)
        expected.append((gates[:, row] * torch.stack(branches)).sum(0))
    assert relative_error(result, torch.stack(expected)) < 1e-5


def linear_attention_case(q_len, dtype):
    sizes = {"batch": 2, "key_heads": 2, "value_heads": 6, "key_dim": 16, "value_dim": 8}
    shape = complete("linear_attention", {**sizes, "q_len": q_len, "dtype": dtype}, "cpu")
    return workload_for("linear_attention").portable(CPU, shape)


def plain_delta_rule(q_len):
    """The output and the last states of `linear_attention_case`, token by token."""
    tokens = 2 * q_len
    queries = torch.nn.functional.normalize(normal("query", tokens, 2, 16), dim=-1)
    keys = torch.nn.functional.normalize(normal("key", tokens, 2, 16), dim=-1)
    values = normal("value", tokens, 6, 8)
    states = normal("state", 2, 6, 8, 16, scale=0.25)
    betas = normal("beta", tokens, 6).sigmoid()
    decays = (-normal("decay", tokens, 6).sigmoid() / 32).exp()
    output = torch.empty_like(values)
    for row, head in itertools.product(range(tokens), range(6)):
        state = states[row // q_len, head]
        key = keys[row, head // 3]
        kept = decays[row, head] * state @ (torch.eye(16) - betas[row, head] * key.outer(key))
        state.copy_(kept + betas[row, head] * values[row, head].outer(key))
        output[row, head] = state @ queries[row, head // 3] / 4
    return output, states


@pytest.mark.parametrize(("dtype", "tolerance"), [("fp32", 1e-5), ("fp16", 3e-3), ("bf16", 0.02)])
@pytest.mark.parametrize("q_len", [1, 2, 64, 65, 200])
def test_linear_attention(q_len, dtype, tolerance):
    case = linear_attention_case(q_len, dtype)
    output, states = case.call(*case.operands())
    expected_output, expected_states = plain_delta_rule(q_len)
    assert relative_error(case.result((output, states)), expected_output) < tolerance
    assert relative_error(states.flatten(1, 2), expected_states) < tolerance


@pytest.mark.parametrize(("q_len", "calls"), [(1, 3000), (70, 50)])
def test_linear_attention_stays_in_the_normal_range_when_repeated(q_len, calls):
    case = linear_attention_case(q_len, "fp16")
    (state,) = case.operands()
    for _ in range(calls):
        output, last_state = case.call(state)
    assert output.isfinite().all()
    assert last_state.abs().min() > torch.finfo(last_state.dtype).tiny
    assert last_state.abs().max() < 10


def plain_rope():
    """Rotate as complex numbers, for 5 tokens of 4 query heads and a key head."""
    heads = torch.cat([normal("x", 5, 4, 128), normal("y", 5, 1, 128)], 1)
    turn = torch.exp(1j * normal("angles", 5, 1, 64))
    rotated = torch.complex(heads[..., :64], heads[..., 64:]) * turn
    return torch.cat([rotated.real, rotated.imag], -1).flatten(1)


def test_elementwise():
    x = normal("x", 5, 640)
    y = normal("y", 5, 640)
    gate, value = normal("x", 5, 1280).chunk(2, -1)
    largest = x.abs().amax(-1, keepdim=True)

    def norm(rows):
        return rows / (rows.square().mean(-1, keepdim=True) + 1e-6).sqrt() * normal("gamma", 640)

    expected_by_kind = {
        "add": x + y,
        "mul": x * y,
        "rms_norm": norm(x),
        "add_rms_norm": torch.cat([norm(x + y), x + y]),
        "swiglu": gate / (1 + torch.exp(-gate)) * value,
        "rope": plain_rope(),
        "softmax": x.exp() / x.exp().sum(-1, keepdim=True),
        "quant": (x * 127 / largest).round() * largest / 127,
        "pad": torch.cat([x, torch.zeros(11, 640)]),
    }
    for kind, expected in expected_by_kind.items():
        _, result = run_portable("elementwise", {"kind": kind, "tokens": 5, "hidden": 640})
        assert relative_error(result, expected) < 1e-5, kind
