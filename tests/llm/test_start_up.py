"""What the engine holds beside weights and cache, and whether it starts."""

import json
from dataclasses import replace

import pytest

from opperf_ml import HardwareError, UsageError, cli, simulate, workflows
from opperf_ml.hardware import find_profile
from opperf_ml.llm.config import read_config
from opperf_ml.llm.deployment import Deployment
from opperf_ml.llm.limits import ServerLimits
from opperf_ml.llm.memory import memory_of
from opperf_ml.llm.options import DeploymentOptions
from tests.llm.configs import ARCHITECTURES, DENSE, HYBRID, LATENT, MOE, WINDOWED

GIB = 2**30


def memory(config, hardware="ascend-910b2", **keywords):
    return workflows.memory(config, hardware=hardware, **keywords)


def launched(config, options=None, **limits):
    options = DeploymentOptions(engine="vllm", **options or {})
    return Deployment.of(config, find_profile("ascend-910b2"), options, ServerLimits(**limits))


def bytes_of(account, kind):
    return sum(part.size_bytes for part in account.parts if part.kind == kind)


def part_named(account, name):
    return next((part for part in account.parts if part.name == name), None)


@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.parametrize("hardware", ["ascend-910b2", "h100-sxm", "mi300x"])
def test_the_parts_add_up_to_the_device(name, hardware):
    account = memory(ARCHITECTURES[name], hardware, tp=2)
    assert sum(part.size_bytes for part in account.parts) == find_profile(hardware).memory_gib * GIB
    assert bytes_of(account, "weights") == account.weights_bytes
    assert bytes_of(account, "cache") == account.kv_bytes
    assert bytes_of(account, "activations") > 0


def test_the_share_is_of_the_visible_memory():
    low, high = (memory(DENSE, memory_share=share).kv_bytes for share in (0.5, 1))
    assert high - low == pytest.approx(60.96 / 2 * GIB)


def test_a_profile_of_another_size_does_not_inherit_the_visible_memory(tmp_path):
    path = tmp_path / "mine.json"
    path.write_text(json.dumps({"like": "ascend-910b2"}))
    assert part_named(memory(DENSE, path), "hidden by the driver").source == "fitted"

    path.write_text(json.dumps({"like": "ascend-910b2", "memory_gib": 128}))
    larger = memory(DENSE, path)
    assert larger.kv_bytes > 100 * GIB
    assert part_named(larger, "hidden by the driver").source == "assumed"
    assert any("visible_memory_gib" in text for text in larger.assumptions)

    path.write_text(json.dumps({"like": "ascend-910b2", "visible_memory_gib": 65}))
    with pytest.raises(HardwareError, match="at most memory_gib"):
        memory(DENSE, path)


@pytest.mark.parametrize("tp", [1, 2])
def test_a_dense_peak_is_the_swiglu_beside_three_hidden_states(tp):
    elements = 3 * DENSE["intermediate_size"] // tp + 3 * DENSE["hidden_size"]
    account = memory(DENSE, tp=tp, max_batch_tokens=32768)
    assert bytes_of(account, "activations") == 32768 * elements * 2


def test_the_request_limit_sets_a_gpus_peak():
    few, many = (memory(DENSE, "h100-sxm", max_requests=limit) for limit in (1024, 2048))
    assert part_named(many, "logits and sampling").size_bytes == pytest.approx(
        2 * part_named(few, "logits and sampling").size_bytes
    )


@pytest.mark.parametrize(
    ("hardware", "limits"),
    [("ascend-910b2", (2048, 256)), ("a100-sxm", (2048, 256)), ("h100-sxm", (8192, 1024))],
)
def test_the_default_limits_are_vllms(hardware, limits):
    account = memory(DENSE, hardware)
    assert (account.max_batch_tokens, account.max_requests) == limits


def test_graphs_and_buffers_are_held_only_where_they_are_used():
    assert (
        bytes_of(memory(DENSE), "graphs")
        > 0
        == bytes_of(memory(DENSE, graph_mode="none"), "graphs")
    )
    assert not part_named(memory(DENSE), "communication")
    assert part_named(memory(DENSE, tp=2), "communication")
    assert not part_named(memory(MOE, tp=4, ep=4), "dispatch to experts")
    assert part_named(memory(MOE, "ascend-910-9392", tp=4, ep=4), "dispatch to experts")


def test_only_ascend_copies_the_absorbed_matrices():
    expanded_width = LATENT["qk_nope_head_dim"] + LATENT["v_head_dim"]
    layer_bytes = LATENT["num_attention_heads"] * expanded_width * LATENT["kv_lora_rank"] * 2
    extra_bytes = memory(LATENT).weights_bytes - memory(LATENT, "h100-sxm").weights_bytes
    assert extra_bytes == LATENT["num_hidden_layers"] * layer_bytes


def test_a_pipeline_is_as_full_as_its_fullest_stage():
    whole = memory(DENSE)
    for stage, pp_layers in enumerate([(9, 3), (3, 9)]):
        account = memory(DENSE, pp=2, pp_layers=pp_layers)
        assert account.stage == stage
        assert account.kv_bytes_per_token == whole.kv_bytes_per_token * 9 / 12
        assert account.weights_bytes < whole.weights_bytes * 9 / 12


def test_context_parallelism_holds_more_tokens():
    plain, spread = (memory(LATENT, tp=4, dcp=dcp).kv_capacity_tokens for dcp in (1, 4))
    assert spread == pytest.approx(4 * plain, rel=0.02)


def test_a_launch_lines_limits_are_the_defaults():
    limits = {"memory_share": 0.8, "max_batch_tokens": 16384, "max_requests": 32}
    assert memory_of(launched(DENSE, **limits)) == memory_of(launched(DENSE), **limits)
    assert memory_of(launched(DENSE, **limits), max_batch_tokens=512).max_batch_tokens == 512


@pytest.mark.parametrize(
    ("given", "limits"),
    [
        ({"chunked_prefill": False, "max_request_tokens": 32768}, (32768, 256)),
        ({"chunked_prefill": False, "max_request_tokens": 512}, (2048, 256)),
        ({"max_requests": 2, "max_request_tokens": 512}, (1024, 2)),
        ({"max_batch_tokens": 100}, (100, 100)),
    ],
)
def test_a_limit_that_a_line_leaves_out_follows_those_that_it_gives(given, limits):
    account = memory_of(launched(DENSE, **given))
    assert (account.max_batch_tokens, account.max_requests) == limits


def test_it_does_not_start_without_room_for_the_longest_request():
    capacity = memory(DENSE).kv_capacity_tokens
    assert memory_of(launched(DENSE, max_request_tokens=capacity)).fits
    too_long = memory_of(launched(DENSE, max_request_tokens=capacity + 1))
    assert not too_long.fits
    assert f"max_model_len is {capacity + 1:,}" in too_long.failure


@pytest.mark.parametrize(("budget", "fits"), [(1024, True), (1025, False)])
def test_the_longest_request_holds_a_steps_tokens_beside_each_window(budget, fits):
    layer_bytes = 2 * 4 * 128 * 2
    kv_bytes = layer_bytes * (4 * 10_000 + 8 * (1024 + 1024))
    limits = {"max_request_tokens": 10_000, "max_batch_tokens": budget, "kv_bytes": kv_bytes}
    assert memory_of(launched(WINDOWED, **limits)).fits == fits


@pytest.mark.parametrize("name", ["torch_dtype", "dtype"])
def test_a_launch_line_halves_float32_unless_it_asks_for_it(name):
    config = DENSE | {"torch_dtype": None, name: "float32"}
    halved = memory(config, "h100-sxm", command="vllm serve model")
    whole = memory(config, "h100-sxm", command="vllm serve model --dtype float32")
    assert whole.weights_bytes == 2 * halved.weights_bytes
    assert whole.weights_bytes == memory(config, "h100-sxm").weights_bytes


@pytest.mark.parametrize(("mtp_layers", "is_named"), [(0, True), (1, False)])
def test_an_mtp_layer_that_the_config_lacks_is_named(mtp_layers, is_named):
    config = LATENT | {"num_nextn_predict_layers": mtp_layers}
    said = " ".join(memory(config, speculative_tokens=1, draft="mtp").assumptions)
    assert ("MTP layer" in said) == is_named


def test_a_line_with_no_length_needs_room_for_the_models_own():
    config = {**DENSE, "max_position_embeddings": 2**23}
    assert not memory_of(launched(config, needs_longest_context=True)).fits
    with_no_line = memory(config)
    assert with_no_line.fits and "8,388,608 tokens" in with_no_line.assumptions[-1]


@pytest.mark.parametrize(
    ("hardware", "keywords", "doubt"),
    [
        ("ascend-310p3", {}, "no bf16"),
        ("ascend-310p3", {"dtype": "fp16"}, None),
        ("ascend-910b2", {"kv_dtype": "fp8"}, "no fp8"),
        ("h100-sxm", {"kv_dtype": "fp8"}, None),
        ("ascend-910b2", {"pp": 2}, "no start-up log"),
    ],
)
def test_a_doubt_that_it_starts_is_named(hardware, keywords, doubt):
    said = " ".join(memory(DENSE, hardware, **keywords).assumptions)
    found = [text for text in ("no bf16", "no fp8", "no start-up log") if text in said]
    assert found == ([doubt] if doubt else [])


def test_a_cache_of_a_fixed_size_must_fit_the_device():
    assert memory_of(launched(DENSE, kv_bytes=GIB)).kv_bytes == GIB
    assert "cache of 60.0" in memory_of(launched(DENSE, kv_bytes=60 * GIB)).failure


def test_another_engines_large_budget_is_not_tried():
    usual = memory(MOE, "h100-sxm", engine="sglang")
    large = memory(MOE, "h100-sxm", engine="sglang", max_batch_tokens=163_840)
    assert large.kv_bytes == usual.kv_bytes
    assert "sglang is taken" in large.assumptions[0]


def test_with_no_engine_vllm_is_assumed_and_named(make):
    account = make().memory()
    assert account.kv_bytes == memory(DENSE, tp=2).kv_bytes
    assert "no engine is named" in account.assumptions[0]
    assert part_named(account, "captured graphs").source == "assumed"


@pytest.mark.parametrize(
    "keywords", [{"memory_share": 0}, {"max_batch_tokens": 0}, {"max_requests": 1.5}]
)
def test_a_bad_limit_is_refused_by_name(keywords):
    with pytest.raises(UsageError, match=next(iter(keywords))):
        memory(DENSE, **keywords)


def test_a_simulation_leaves_room_for_its_own_token_budget(make):
    load = {"concurrency": 1, "input_tokens": 10, "output_tokens": 2}
    assert simulate(make(), **load).requests
    with pytest.raises(UsageError, match="does not fit"):
        simulate(make(), **load, max_batch_tokens=4_000_000)


def test_so_does_a_plan():
    load = {"devices": 1, "input_tokens": 10, "output_tokens": 2, "max_batch_tokens": 4_000_000}
    assert "does not fit" in workflows.plan(DENSE, hardware="ascend-910b2", **load).failure


def test_a_hybrid_request_holds_whole_pages():
    account = memory(HYBRID)
    pages = account.pages
    assert account.request_bytes(1) == account.request_bytes(pages.block_tokens)
    assert account.request_bytes(1, pages.block_tokens + 1) == (2 * 3 + 3) * pages.block_bytes
    capacity = account.kv_capacity_tokens
    assert account.request_bytes(capacity) <= account.kv_bytes < account.request_bytes(capacity + 1)
    # On a GPU a state fills its page, and on Ascend half of it.
    assert pages.state_bytes / account.state_bytes_per_request == pytest.approx(2, rel=0.05)
    on_gpu = memory(HYBRID, "h100-sxm")
    assert on_gpu.pages.state_bytes / on_gpu.state_bytes_per_request == pytest.approx(1, rel=0.05)


def test_draft_tokens_and_prefix_caching_each_take_more_states():
    def states(options=None, **limits):
        pages = memory_of(launched(HYBRID, options, **limits)).pages
        return pages.state_bytes / pages.block_bytes / 3

    assert states() == 1
    assert states(prefix_caching=True) == 2
    assert states({"speculative_tokens": 3, "draft": "none"}) == 4


def test_qwen35_holds_124_requests_where_counting_bytes_gives_193(shared):
    account = memory(shared / "data/steps/configs/Qwen3.5-27B.json", tp=2)
    assert account.pages.block_tokens == 1536
    room_bytes = 29.55 * GIB  # Of 64 GiB at 0.9, less the language model and a reserve of 3.
    assert room_bytes // replace(account, pages=None).request_bytes(2663) == 193
    assert room_bytes // account.request_bytes(2663) == 124


@pytest.mark.parametrize("engine", ["vllm", None])
@pytest.mark.parametrize(
    ("tp", "dp", "ep", "pp"),
    [
        (4, 1, 1, 1),
        (4, 1, 2, 1),
        (4, 1, 4, 1),
        (2, 2, 1, 1),
        (2, 2, 4, 1),
        (1, 4, 1, 1),
        (1, 4, 4, 1),
        (2, 1, 1, 2),
        (2, 1, 2, 2),
        (1, 1, 1, 4),
    ],
)
def test_capacity_does_not_fit_on_four_910b2s(shared, tp, dp, ep, pp, engine):
    config = read_config(shared / "data/made-up/models/capacity")
    options = DeploymentOptions(tp=tp, dp=dp, ep=ep, pp=pp, engine=engine)
    assert not memory_of(Deployment.of(config, find_profile("ascend-910b2"), options)).fits


def test_a_vision_encoder_has_weights_and_a_trial(shared):
    account = memory(shared / "data/made-up/models/vision", "h100-sxm", max_requests=256)
    assert 2.55 * GIB <= account.weights_bytes < 2.9 * GIB
    assert part_named(account, "vision encoder's trial").size_bytes > GIB


def test_the_command_gives_what_python_does(config_file, capsys):
    flags = ["--model", str(config_file), "--hardware", "ascend-910b2", "--tp", "2"]
    assert cli.main(["memory", *flags, "--max-batch-tokens", "4096", "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    account = memory(DENSE, tp=2, max_batch_tokens=4096)
    assert printed["fits"] and printed["kv_bytes"] == account.kv_bytes
    assert printed["parts"] == [vars(part) for part in account.parts]


def test_the_command_fails_where_the_launch_line_would(config_file, capsys):
    line = f"vllm serve {config_file.parent} --gpu-memory-utilization 0.05 --max-model-len 100000"
    assert cli.main(["memory", "--command", line, "--hardware", "ascend-910b2"]) == 1
    printed = capsys.readouterr().out
    assert "It does not fit" in printed and "KV cache" in printed


@pytest.mark.parametrize(
    ("config", "flags", "said"),
    [
        (DENSE, ["--pp", "2", "--pp-layers", "9,3"], "fullest pipeline stage is number 0"),
        (WINDOWED, [], "over 1,024 back has left the windows, and takes 8,192 bytes"),
    ],
)
def test_the_command_explains_stages_and_windows(tmp_path, capsys, config, flags, said):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert cli.main(["memory", "--model", str(tmp_path), "--hardware", "h100-sxm", *flags]) == 0
    assert said in capsys.readouterr().out
