"""Reading a pasted launch line."""

import copy
import json
import pickle

import pytest

from opperf_ml import ConfigError, ServerLimits, StepModel, UsageError, cli, simulate, workflows
from opperf_ml.hardware import find_profile
from opperf_ml.llm.config import DESCRIPTION, TENSORS
from opperf_ml.llm.launch.server import read_server
from opperf_ml.llm.launch.shell import MOST_CHARACTERS
from opperf_ml.measure.run.options import MeasuringOptions
from tests.llm.configs import DENSE, MOE

A2 = "ascend-910b2"
SCRIPT = r"""#!/bin/sh
# It's the first node.
nic_name="eth0"; local_ip=$(hostname -I | awk '{print $1}')
export HCCL_IF_IP=$local_ip GLOO_SOCKET_IFNAME=${nic_name}
export HCCL_BUFFSIZE=1024
export TP=2 MODEL="/models/my moe"
SHARE=0.95

OMP_NUM_THREADS=1 nohup vllm serve "$MODEL" \
    --host 0.0.0.0 --port $1 --served-model-name one two \
    -tp $TP -dp=${RANKS:-2} --enable_expert_parallel \  # Experts on all four.
    --gpu-memory-utilization=$SHARE --max-num-seqs 44 --max-model-len 32K \
    --max_num_batched_tokens 4k --no-enable-prefix-caching --async-scheduling
    --speculative-config "{\"method\": \"deepseek_mtp\", \"num_speculative_tokens\": $TP}" \
    --compilation-config '{
        "cudagraph_mode": "FULL_DECODE_ONLY"
    }' --additional-config '{"enable_cpu_binding": true, "ascend_scheduler": {"enabled": false}}' \
    --brand-new 7 > "log $TP.txt" 2>&1 &
echo started
"""


def deployment(flags, config=DENSE, hardware=A2, **overrides):
    server = read_server(f"vllm serve model {flags}", config, **overrides)
    return server.deployment(find_profile(hardware))


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_whole_script_is_read(newline):
    config = MOE | {"num_nextn_predict_layers": 1}
    served = read_server(SCRIPT.replace("\n", newline), config).deployment(find_profile(A2))
    assert (served.tp, served.dp, served.ep) == (2, 2, 4)
    assert (served.speculative_tokens, served.draft) == (2, "mtp")
    assert served.graph_mode == "full_decode_only"
    assert served.limits == ServerLimits(
        memory_share=0.95,
        max_batch_tokens=4000,
        max_requests=44,
        max_request_tokens=32768,
        prefix_caching=False,
        async_scheduling=True,
    )
    named = {note.split()[0]: "not known" in note for note in served.assumptions}
    assert named == {
        "--additional-config.enable_cpu_binding": False,
        "HCCL_BUFFSIZE": False,
        "OMP_NUM_THREADS": False,
        "--brand-new": True,
    }


@pytest.mark.parametrize(
    "line",
    [
        "vllm serve {} -tp 2",
        "vllm serve --trust-remote-code --port 80 {} --tensor-parallel 2 | tee log",
        "python3 -m vllm.entrypoints.openai.api_server --model={} --tensor_parallel_size=2",
        "docker run -e HF_TOKEN=x image /opt/bin/vllm serve '{}' -tp 4 -tp 2",
        "ARGS='-tp 2 --seed 1'\ncd /tmp && exec vllm serve {} $ARGS",
        "ARGS='--seed 1'\nARGS+=' -tp 2'\nvllm serve {} $ARGS",
        "args=(\n  --seed 1  # It's (any) one.\n)\nargs+=(-tp '2')\nvllm serve {} \"${{args[@]}}\"",
        "serve() {{\n  local TP=2\n  vllm serve {} -tp $TP\n}}",
        "TP=4\nunset TP\nvllm serve {} -tp ${{TP:-2}}",
        "TP=\nvllm serve {} -tp ${{TP:-2}}",
        "$ vllm serve {} \\\n> -tp 2",
        "vllm serve {} ^\r\n  -tp 2",
        "vllm serve {} `\r\n  --seed 1 `\r\n  -tp 2",
        "```shell\nvllm serve {} -tp 2 --quantization None\n```\n",
        "docker run -e N=2 --entrypoint=/bin/bash image -lc 'cd /; vllm serve {} -tp $N'",
        "\ufeffvllm serve {} -tp 2",
        "docker run --gpus all -p 8000:8000 vllm/vllm-openai:latest --model {} -tp 2",
    ],
)
def test_each_way_of_writing_a_line_means_the_same(line, config_file):
    server = read_server(line.format(config_file))
    assert (server.keywords, server.notes) == ({"engine": "vllm", "tp": 2}, ())
    assert server.limits == ServerLimits(needs_longest_context=True)


def test_a_variable_that_a_condition_may_change_is_named():
    script = 'TP=2\nif [ -n "$BIG" ]; then TP=4; fi\nvllm serve m -tp $TP'
    server = read_server(script, DENSE)
    assert server.keywords["tp"] == 4
    assert [note.split(",")[0] for note in server.notes] == ["TP is set again after a condition"]


def test_flags_that_the_text_does_not_show_are_not_taken_for_names():
    (note,) = read_server("vllm serve m --served-model-name one $MORE", DENSE).notes
    assert note.startswith("$MORE is not known")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("vllm serve m --max-model-len 8193", "over the model's own 8,192"),
        ("vllm serve m --max-model-len 8192", None),
        ("VLLM_ALLOW_LONG_MAX_MODEL_LEN=1 vllm serve m --max-model-len 8193", None),
        ("vllm serve m --max-num-batched-tokens 63 --max-num-seqs 64", "below --max-num-seqs"),
        ("vllm serve m --max-num-batched-tokens 64 --max-num-seqs 64", None),
        ("vllm serve m --max-num-batched-tokens 4096 --no-enable-chunked-prefill", "longest"),
        ("vllm serve m --max-num-batched-tokens 8192 --no-enable-chunked-prefill", None),
        ("vllm serve m -q ascend", "checkpoint's method is awq"),
        ("vllm serve m -q awq_marlin", None),
    ],
)
def test_what_vllm_would_refuse_is_named(line, cause):
    scheme = {"quant_method": "awq", "bits": 4}
    config = DENSE | {"max_position_embeddings": 8192, "quantization_config": scheme}
    notes = read_server(line, config).notes
    assert [cause in note for note in notes] == ([True] if cause else [])


def test_nothing_in_a_line_is_run(tmp_path):
    marker = tmp_path / "ran"
    read_server(f"touch {marker}; vllm serve $(touch {marker}) --port `touch {marker}`", DENSE)
    assert not marker.exists()


@pytest.mark.parametrize(
    ("flags", "mode"),
    [
        ("", "full_and_piecewise"),
        ("--enforce-eager", "none"),
        ("--no-enforce-eager -O3", "full_and_piecewise"),
        ("-O0", "none"),
        ("-O 1", "piecewise"),
        ("-cc.cudagraph_mode=FULL", "full"),
        ("--compilation-config.cudagraph_mode piecewise", "piecewise"),
        ("""-O '{"level": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}'""", "full_decode_only"),
    ],
)
def test_the_graph_mode(flags, mode):
    assert deployment(flags).graph_mode == mode


@pytest.mark.parametrize(
    ("flags", "hardware", "largest"),
    [
        ("", A2, 256),
        ("--max-num-seqs 44", A2, 40),
        ("--max-num-seqs 100", A2, 96),
        ("--max-num-seqs 300", A2, 288),
        ("--max-num-seqs 44", "h100-sxm", 88),
        ("--max-num-batched-tokens 100", A2, 100),
        ("--max-num-seqs 16 -sc.method ngram -sc.num_speculative_tokens 2", A2, 48),
        ("--max-num-seqs 44 -cc.cudagraph_capture_sizes [4,44]", A2, 44),
        ("--cudagraph-capture-sizes 4 600 --port 1", A2, 600),
        ("--max-cudagraph-capture-size 1030", A2, 1024),
        ("", "cpu", 0),
    ],
)
def test_the_largest_graph_is_the_engines(flags, hardware, largest):
    assert deployment(flags, hardware=hardware).most_captured == largest


@pytest.mark.parametrize(
    ("model_and_flags", "dtype"),
    [
        ("m -q ascend", "w8a8"),
        ("org/M-W4A8 --quantization ascend", "w4a8"),
        ("M-w8a8", "w8a8"),
        ("org/M_AWQ", "w4a16"),
        ("org/M-Int8", "w8a8"),
        ("org/M-FP4", "nvfp4"),
        ("M-w4a8-mxfp4", "w4a8"),
        ("hub/models--org--M-w4a8/snapshots/abc -q ascend", "w4a8"),
        ("org/M-GPTQ-Int8", "w8a16"),
        ("M-w8a8-mxfp8 -q ascend", "mxfp8"),
        ("<MODEL PATH> --host <IP> -q ascend", "w8a8"),
    ],
)
def test_a_quantisation_that_is_not_described_says_what_it_took(model_and_flags, dtype):
    server = read_server(f"vllm serve {model_and_flags}", MOE)
    assert server.keywords["dtype"] == dtype
    assert f"taken as {dtype}" in server.notes[0]


def test_a_description_settles_the_quantisation():
    server = read_server("vllm serve M-w4a8 -q ascend", DENSE | {DESCRIPTION: {}})
    assert "dtype" not in server.keywords
    assert not server.notes


def test_the_weights_own_files_know_better_than_a_name():
    tensors = {"model.layers.0.mlp.down_proj.weight": {"dtype": "BF16", "shape": [8, 8]}}
    server = read_server("vllm serve before-w8a8", DENSE | {TENSORS: tensors})
    assert "dtype" not in server.keywords


@pytest.mark.parametrize(("model", "dtype"), [("M-BF16", "bf16"), ("M-FP8", None), ("M", None)])
def test_an_fp8_config_can_stand_for_its_conversion(model, dtype):
    config = DENSE | {"quantization_config": {"quant_method": "fp8"}}
    assert read_server(f"vllm serve {model}", config).keywords.get("dtype") == dtype


@pytest.mark.parametrize(
    ("flags", "towers", "notes"),
    [
        ("", 1, 0),
        ("--language-model-only", 0, 0),
        ("""--limit-mm-per-prompt '{"image": 0, "video": 0}'""", 0, 0),
        ("--limit-mm-per-prompt.video 0", 1, 1),
    ],
)
def test_a_tower_that_no_prompt_can_use_is_not_loaded(flags, towers, notes):
    config = DENSE | {"architectures": ["Qwen3VLForConditionalGeneration"], "vision_config": {}}
    served = deployment(flags, config)
    assert (len(served.model.towers), len(served.launch_notes)) == (towers, notes)


def test_a_line_changes_the_config_and_the_types():
    overrides = json.dumps({"text_config": {"num_hidden_layers": 3}})
    flags = f"--dtype half --kv-cache-dtype fp8_e5m2 --hf-overrides '{overrides}'"
    served = deployment(flags, hardware="h100-sxm")
    assert (served.precision.name, served.precision.cache) == ("fp16", "fp8")
    assert len(served.model.layers) == 3


def test_a_revision_is_found_in_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    for layers, commit in enumerate(["old", "new"], start=1):
        snapshot = tmp_path / "models--org--model" / "snapshots" / commit
        snapshot.mkdir(parents=True)
        (snapshot / "config.json").write_text(json.dumps(DENSE | {"num_hidden_layers": layers}))
    assert read_server("vllm serve org/model --revision new").config["num_hidden_layers"] == 2


def test_stages_follow_the_partition_in_the_environment():
    line = "VLLM_PP_LAYER_PARTITION=3,9 vllm serve m -pp 2"
    stages = read_server(line, MOE).deployment(find_profile(A2)).stages
    assert [stage.layers for stage in stages] == [range(3), range(3, 12)]


def test_an_override_replaces_a_flag_and_what_follows_from_it():
    served = deployment("-tp $1 -dp 2 -ep", MOE, tp=4)
    assert (served.tp, served.ep) == (4, 8)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("python -m sglang.launch_server --model-path m --tp 2", "SGLang"),
        ("trtllm-serve m", "TensorRT-LLM"),
        ("vllm bench serve --model m", "no `vllm serve`"),
        ("# vllm serve m", "comment"),
        ("bash serve.sh", "only names a script"),
        ("vllm serve m \u2014tensor-parallel-size 2", "typographic"),
        ("vllm serve m -cc \u2018{}\u2019", "typographic"),
        ("vllm serve m --dtype int8", "one of auto"),
        ("vllm serve m\nvllm serve m", "2 servers"),
        ("vllm serve m -cc '{", "not closed"),
        ("vllm serve m -cc '{mode: 3}'", "not valid JSON"),
        ("vllm serve m -sc mtp", "JSON object"),
        ("vllm serve m -tp $TP", "does not set"),
        ("vllm serve m -tp", "no value"),
        ("vllm serve m -tp 0", "tp"),
        ("vllm serve m --max-num-seqs 0", "at least 1"),
        ("vllm serve m --gpu-memory-utilization 90", "at most 1"),
        ("vllm serve m -cc.cudagraph_mode=FAST", "FULL_DECODE_ONLY"),
        ("vllm serve m -q bitsandbytes", "bitsandbytes"),
        ("vllm serve m --config serve.yaml", "not read"),
        pytest.param("vllm serve m" + " " * MOST_CHARACTERS, "65,536", id="long"),
        pytest.param("a=x\n" + "a=$a$a\n" * 40 + "vllm serve m", "65,536", id="doubling"),
        (["vllm", "serve"], "text"),
    ],
)
def test_a_line_that_cannot_be_read_is_refused_with_its_cause(line, cause):
    with pytest.raises(UsageError, match=cause):
        read_server(line, DENSE)


def test_a_model_that_is_not_at_hand_says_how_to_give_it(tmp_path):
    with pytest.raises(ConfigError, match="config="):
        read_server(f"vllm serve {tmp_path}/elsewhere")


def test_a_step_model_keeps_its_limits_and_notes_and_simulates_by_them():
    line = "vllm serve m -tp 2 --max-num-seqs 2 --max-num-batched-tokens 64 --enable-lora"
    line += " --max-model-len auto"
    step = StepModel.from_command(line, hardware=A2, config=DENSE)
    twin = copy.copy(step)
    twin.reload()
    for other in (twin, pickle.loads(pickle.dumps(step))):
        assert other.limits == ServerLimits(max_batch_tokens=64, max_requests=2)
        assert "--enable-lora" in other.assumptions[0]
        assert other.predict([(1, 10)] * 3) == step.predict([(1, 10)] * 3)
    load = {"concurrency": 4, "input_tokens": 200, "output_tokens": 5}
    steps = simulate(step, **load).steps
    assert steps == simulate(step, **load, max_batch_tokens=64, max_requests=2).steps
    assert steps > simulate(step, **load, max_requests=4).steps
    assert steps > simulate(step, **load, max_batch_tokens=8192).steps


def test_the_command_takes_a_line(config_file, capsys):
    words = ["step", "--command", "vllm serve m -tp 2 -pp 2", "--model", str(config_file)]
    assert cli.main([*words, "--json", "8x1+100"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["tp"], result["pp"], result["graph_mode"]) == (2, 2, "full_and_piecewise")


def test_the_workflows_take_a_line(config_file, tmp_path):
    line = f"vllm serve {config_file} -tp 2 --max-num-batched-tokens 512"
    assert MeasuringOptions.from_keywords({"command": line}).tp == (2,)
    exported = workflows.export("gemm", format="aiconfigurator", command=line, out=tmp_path / "db")
    assert exported.files
    plan = workflows.plan(command=line, devices=1, input_tokens=64, output_tokens=4, tpot_ms=1)
    assert {candidate.tp for candidate in plan.candidates} == {1}


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("vllm serve Qwen/Qwen3-32B", "Qwen/Qwen3-32B"),
        ("ROOT=/weights; vllm serve --model $ROOT/my-model", "/weights/my-model"),
        ("vllm serve ${ROOT}/my-model", None),
        ("vllm serve -tp 2", None),
    ],
)
def test_the_model_keeps_the_name_that_the_line_gives_it(line, name):
    assert read_server(line, MOE).model_name == name
