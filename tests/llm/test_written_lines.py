"""The launch lines that are written for a fleet. tests/engines gives them to vLLM itself."""

import json
import re
from collections import defaultdict
from dataclasses import replace

import pytest

from opperf_ml import StepModel
from opperf_ml.core.errors import UsageError
from opperf_ml.llm import commands
from opperf_ml.llm.launch.server import read_server
from opperf_ml.llm.limits import ServerLimits
from opperf_ml.llm.memory import memory_of
from opperf_ml.workflows import plan
from tests.llm.launched_fleets import MODELS, drawn_fleet, fleet, started

DENSE = MODELS["dense"]
MOE = MODELS["moe"]
SEEDS = range(60)
VARIABLES = {f"MACHINE_{number}_IP": f"192.0.2.{number}" for number in range(250)}
VARIABLES |= {"NIC": "eth0", "DRAFT_MODEL": "/drafts/d"}
# The lines say these, and the reader owns that it has no model of them.
UNMODELLED = ("--kv-transfer-config ", "HCCL_BUFFSIZE ", "--quantization is ascend")


@pytest.fixture
def models(shared):
    return shared / "data" / "made-up" / "models"


def only_line(planned):
    (line,) = planned.lines().commands
    return line


def value_of(line, flag):
    words = started(line, VARIABLES).arguments
    return words[words.index(flag) + 1] if flag in words else None


def has_note(lines, words):
    return any(words in note for note in lines.notes)


def read_back(line, planned, pool, lines):
    """Where the notes ask for another checkpoint, its types are given in its place."""
    priced = pool.deployment
    types = {}
    if has_note(lines, "This needs another checkpoint"):
        types["dtype"] = priced.precision.name
    if has_note(lines, "An int8 cache needs another checkpoint"):
        types["kv_dtype"] = "int8"
    return read_server(line, planned.config, **types).deployment(priced.hardware)


def padded(tokens, deployment):
    return next((size for size in deployment.capture_sizes if size >= tokens), None)


def assert_same_graphs(read, pool):
    """The one difference allowed is that no step is padded beyond the budget."""
    priced = pool.deployment
    most_tokens = pool.max_batch_tokens // priced.decode_tokens * priced.decode_tokens
    assert read.graph_mode == priced.graph_mode
    for tokens in range(1, min(most_tokens, priced.most_captured + 1) + 1):
        size = padded(tokens, priced)
        assert padded(tokens, read) == (size and min(size, most_tokens))
    if priced.graph_mode != "none":
        assert pool.full_batch_tokens in read.capture_sizes


def assert_same_types(read, priced, lines):
    assert read.precision.name == priced.precision.name
    assert read.precision.storages == priced.precision.storages
    if has_note(lines, "computes only in fp16"):
        assert read.precision.activations == "fp16"
    else:
        assert read.precision == priced.precision


@pytest.mark.parametrize("seed", SEEDS)
def test_each_line_reads_back_as_the_deployment_that_was_priced(seed):
    planned = drawn_fleet(seed)
    lines = planned.lines()
    for role, line in zip(lines.roles, lines.commands, strict=True):
        pool = planned.pool_of(role)
        read = read_back(line, planned, pool, lines)
        for name in ("tp", "ep", "dp", "dcp", "pcp", "stages", "draft", "speculative_tokens"):
            assert getattr(read, name) == getattr(pool.deployment, name)
        for name in ("max_requests", "max_batch_tokens", "max_request_tokens", "memory_share"):
            assert getattr(read.limits, name) == getattr(pool, name)
        assert_same_types(read, pool.deployment, lines)
        assert_same_graphs(read, pool)
        assert [note for note in read.launch_notes if not note.startswith(UNMODELLED)] == []


@pytest.mark.parametrize(
    "planned",
    [
        lambda: fleet(MODELS["compressed"], tp=2),
        lambda: fleet(MODELS["latent"], "ascend-910b2", tp=4, ep=16, speculative_tokens=2),
        lambda: fleet(MOE, prefill={"tp": 4, "ep": 4}, tp=2, ep=8, max_requests=100),
    ],
    ids=["one machine", "two machines", "split pools"],
)
def test_a_step_model_from_each_line_gives_the_times_and_memory_that_were_priced(planned):
    planned = planned()
    lines = planned.lines()
    for role, line in zip(lines.roles, lines.commands, strict=True):
        pool = planned.pool_of(role)
        chip = pool.deployment.hardware.name
        priced = StepModel(planned.config, chip, **vars(pool.deployment.options))
        read = StepModel.from_command(line, chip, config=planned.config)
        decode = (pool.deployment.decode_tokens, 2000)
        for batch in ([decode], [decode] * pool.max_requests, [decode, (30, 0)], [(4000, 0)]):
            assert read.predict(batch) == priced.predict(batch)
        memory = priced.memory(
            memory_share=pool.memory_share,
            max_batch_tokens=pool.max_batch_tokens,
            max_requests=pool.max_requests,
        )
        assert read.memory().kv_capacity_tokens == memory.kv_capacity_tokens > 0


@pytest.mark.parametrize("seed", SEEDS[:25])
def test_no_two_lines_of_a_machine_share_a_device_or_a_port(seed):
    planned = drawn_fleet(seed)
    lines = planned.lines()
    pools = [pool for pool in (planned.prefill, planned.servers) if pool]
    node_devices = planned.servers.deployment.hardware.node_devices
    tenants = defaultdict(list)
    for machine, line in zip(lines.machines, lines.commands, strict=True):
        tenants[machine].append(line)
    assert sorted(tenants) == list(range(commands.machines_for(pools)))
    assert len(tenants) * node_devices >= sum(p.servers * p.deployment.devices for p in pools)
    for own in (own for own in tenants.values() if len(own) > 1):
        lists = [re.search(r"_VISIBLE_DEVICES=(\S+)", line)[1] for line in own]
        devices = [int(device) for device in ",".join(lists).split(",")]
        assert len(set(devices)) == len(devices)
        assert max(devices) < node_devices
        ports = re.findall(r'(?:--port |_PORT=|"kv_port":)(\d+)', " ".join(own))
        assert len(set(ports)) == len(ports)
    heads = [line for line in lines.commands if "--headless" not in line]
    assert len(heads) == sum(pool.servers for pool in pools)


@pytest.mark.parametrize("name", ["ascend-flag", "excluded", "two-groups"])
def test_a_checkpoint_with_a_method_of_its_own_is_told_no_other(name, models):
    planned = fleet(models / name)
    assert "--quantization" not in only_line(planned)
    assert planned.lines().notes == []


def test_a_checkpoint_of_modelslim_is_named_as_one():
    planned = fleet(DENSE | {"quantize": "w8a8"})
    assert value_of(only_line(planned), "--quantization") == "ascend"
    assert planned.lines().notes == []


@pytest.mark.parametrize(
    ("model", "chip", "types", "flag", "needs_another"),
    [
        ("dense", "A3-752T", {"dtype": "w8a8"}, "ascend", True),
        ("dense", "h100-sxm", {"dtype": "w8a8"}, None, True),
        ("dense", "h100-sxm", {"dtype": "fp8"}, "fp8", False),
        ("dense", "A3-752T", {"dtype": "fp16"}, None, False),
        ("dense", "A3-752T", {"kv_dtype": "int8"}, None, True),
        ("blocks", "A3-752T", {"dtype": "w8a8"}, None, True),
        ("compressed", "A3-752T", {"dtype": "w8a8"}, None, False),
        ("compressed", "A3-752T", {"dtype": "bf16"}, None, True),
    ],
)
def test_the_notes_say_when_another_checkpoint_is_needed(model, chip, types, flag, needs_another):
    planned = fleet(MODELS[model], chip, **types)
    assert value_of(only_line(planned), "--quantization") == flag
    assert has_note(planned.lines(), "needs another checkpoint") == needs_another


@pytest.mark.parametrize("dtype", [None, "fp16"])
def test_a_310p_runs_in_float16(dtype, models):
    planned = fleet(models / "plain", "ascend-310p3", dtype=dtype)
    assert planned.servers.deployment.precision.name == "fp16"
    assert value_of(only_line(planned), "--dtype") == "float16"
    assert planned.lines().notes == []


def test_a_flag_that_is_not_needed_is_left_out():
    line = only_line(fleet(DENSE))
    assert not re.search("dtype|--quantization|--speculative|--trust|--data|--nnodes|=", line)


def test_a_config_with_code_of_its_own_is_trusted_and_that_is_said():
    planned = fleet(DENSE | {"auto_map": {"AutoConfig": "configuration.Config"}})
    assert "--trust-remote-code" in only_line(planned)
    assert has_note(planned.lines(), "Python files of its own")


def test_a_shell_gives_the_engine_the_draft_that_the_user_names():
    planned = fleet(DENSE, speculative_tokens=2)
    settings = json.loads(value_of(only_line(planned), "--speculative-config"))
    assert settings == {"method": "eagle3", "num_speculative_tokens": 2, "model": "/drafts/d"}
    assert has_note(planned.lines(), "Set DRAFT_MODEL")
    with pytest.raises(ChildProcessError, match="DRAFT_MODEL"):
        started(only_line(planned))


@pytest.mark.parametrize("folder", ["my models/it's $HOME; `id`", "模型/a\nb", "org/name"])
def test_a_model_s_path_stays_one_word(folder):
    (line,) = fleet(DENSE).lines(folder).commands
    assert started(line).arguments[:3] == ["serve", folder, "--tensor-parallel-size"]


def test_a_line_with_no_model_reads_it_from_a_variable(config_file):
    (line,) = fleet(DENSE).lines(None).commands
    assert started(line, {"MODEL": "a b"}).arguments[1] == "a b"
    server = read_server(f"MODEL={config_file.parent}\n{line}")
    assert server.config["hidden_size"] == DENSE["hidden_size"]


def test_split_pools_on_ascend_tell_the_connector_of_both():
    lines = fleet(MOE, prefill={"tp": 4, "ep": 8, "servers": 2}, tp=2, ep=32).lines()
    assert lines.roles == ["prefill", "prefill", "decode", "decode"]
    settings = [json.loads(value_of(line, "--kv-transfer-config")) for line in lines.commands]
    assert [one["kv_role"] for one in settings] == ["kv_producer"] * 2 + ["kv_consumer"] * 2
    assert [one["engine_id"] for one in settings] == ["prefill-0", "prefill-1", *["decode-0"] * 2]
    for one in settings:
        assert one["kv_connector_extra_config"] == {
            "prefill": {"dp_size": 2, "tp_size": 4},
            "decode": {"dp_size": 16, "tp_size": 2},
        }


def test_sglang_gets_its_own_flags_with_limits_for_all_ranks():
    lines = fleet(MOE, "h100-sxm", engine="sglang", tp=4, ep=16).lines()
    for rank, line in enumerate(lines.commands):
        assert "python -m sglang.launch_server --model-path /models/m --tp-size 16 " in line
        assert " --attn-dp-size 4 --ep-size 16 " in line
        assert " --max-running-requests 176 --chunked-prefill-size 32768 " in line
        assert re.search(r"--disable-prefill-cuda-graph --cuda-graph-bs-decode [\d ]* 44 ", line)
        assert f" --nnodes 2 --node-rank {rank} " in line
    assert lines.machines == [0, 1]


def test_sglang_s_split_pools_on_ascend():
    planned = fleet(DENSE | {"quantize": "w8a8"}, prefill={}, engine="sglang", tp=2)
    prefill, decode = planned.lines().commands
    assert "--disable-decode-cuda-graph" in prefill
    assert "--disaggregation-mode prefill" in prefill
    assert "--disaggregation-mode decode" in decode
    for line in (prefill, decode):
        assert "--device npu --attention-backend ascend --quantization modelslim" in line
        assert "--disaggregation-transfer-backend ascend" in line


def test_an_engine_with_no_launcher_gets_its_settings_in_words():
    lines = fleet(DENSE, "h100-sxm", engine="trtllm", tp=2, servers=3).lines()
    assert lines.commands == []
    assert has_note(lines, "Start 3 x server with tp 2")


@pytest.mark.parametrize(
    ("model", "settings", "reason"),
    [
        (MOE, {"tp": 4, "ep": 2}, "over all 4 devices"),
        (MOE, {"ep": 6}, "must divide the model's 32 experts"),
        (DENSE, {"pp": 2, "speculative_tokens": 1}, "no pipeline for an eagle3 draft"),
        (DENSE, {"draft": "mtp", "speculative_tokens": 1}, "no multi-token prediction"),
        (DENSE | {"intermediate_size": 8190}, {"tp": 4}, "do not split the 8190 columns"),
        (DENSE, {"tp": 4, "prefill": {"tp": 2}}, "a multiple of the decode pool's 4"),
        (DENSE, {"pp": 2, "prefill": {}}, "no cache to a pipeline"),
        (DENSE, {"engine": "sglang", "graph_mode": "piecewise"}, "under SGLang it must be"),
    ],
)
def test_what_the_engine_would_refuse_gets_no_line(model, settings, reason):
    planned = fleet(model, **settings)
    with pytest.raises(UsageError, match=f"would not start: .*{reason}"):
        planned.lines()


def test_a_split_that_cuts_a_block_is_not_planned(models):
    load = {"input_tokens": 200, "output_tokens": 10}
    result = plan(models / "fp8-blocks", devices=2, hardware="h100-sxm", **load)
    splits = {(split["tp"], split["ep"]) for split in result.do_not_fit}
    splits |= {(candidate.tp, candidate.ep) for candidate in result.candidates}
    assert (2, 2) in splits
    assert (2, 1) not in splits


def test_weights_that_leave_no_room_for_a_trial_step_are_not_planned(models):
    load = {"input_tokens": 200, "output_tokens": 10}
    result = plan(models / "capacity", devices=4, hardware="ascend-910b2", **load)
    assert result.candidates == []
    assert result.do_not_fit


def test_a_config_of_over_a_million_positions_gets_a_line_for_the_load():
    planned = fleet(DENSE | {"max_position_embeddings": 10_485_760})
    read = read_server(only_line(planned), planned.config)
    assert read.limits.max_request_tokens == 8000
    assert memory_of(read.deployment(planned.servers.deployment.hardware)).fits


def test_requests_that_are_longer_than_the_config_allows_are_named():
    lines = fleet(DENSE | {"max_position_embeddings": 4096}).lines()
    assert has_note(lines, "allows 4,096")


@pytest.mark.parametrize(
    ("settings", "is_named"),
    [
        ({"max_requests": 4000}, True),
        ({"max_requests": 44}, False),
        ({"max_requests": 4000, "graph_mode": "piecewise"}, False),
    ],
)
def test_a_hybrid_model_with_fewer_blocks_than_requests_is_named(settings, is_named):
    planned = fleet(MODELS["hybrid"], memory_share=0.4, **settings)
    assert planned.servers.memory.fits
    assert has_note(planned.lines(), "a block of the cache for each") == is_named


def test_the_limits_of_a_given_line_are_kept():
    limits = ServerLimits(block_tokens=64, prefix_caching=False, async_scheduling=True)
    planned = fleet(DENSE, limits=limits)
    assert read_server(only_line(planned), DENSE).limits == replace(
        limits, memory_share=0.9, max_batch_tokens=8192, max_requests=44, max_request_tokens=8000
    )


def test_the_scheduler_that_follows_targets_is_named_with_its_settings():
    planned = fleet(DENSE)
    settings = {"ttft_ms": 2000, "tpot_ms": 50}
    line = only_line(
        replace(planned, servers=replace(planned.servers, scheduler_settings=settings))
    )
    assert json.loads(started(line).environment["OPPERF_ML_SCHEDULER"]) == settings
    assert value_of(line, "--scheduler-cls") == "opperf_ml.engines.vllm.Scheduler"
