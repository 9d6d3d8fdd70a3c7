"""Written launch lines, as vLLM's own parser and config checks take them.

test_vllm.py runs these under each release. The platform is a stand-in for a chip with graphs, so
what a GPU's platform or vLLM-Ascend's would check besides is not checked. Nothing is served.
"""

import json
import os
from collections import defaultdict
from functools import cache
from importlib import import_module
from unittest import mock

import pytest

from tests.engines.virtual_engine import Unbuilt  # It must come before vLLM.
from tests.llm.launched_fleets import MODELS, drawn_fleet, fleet, started

# isort: split
import torch
import vllm
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.model_executor.layers.quantization import QuantizationConfig, register_quantization_config
from vllm.platforms import PlatformEnum, current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser

SEEDS = range(int(os.environ.get("OPPERF_ML_LAUNCH_SEEDS", 16)))
# The addresses stay on this machine, though nothing connects to them.
VARIABLES = {f"MACHINE_{number}_IP": f"127.0.0.{number + 1}" for number in range(250)}
VARIABLES["NIC"] = "lo"
DRAFT_ARCHITECTURES = ("DeepSeekMTPModel", "DeepseekV32MTPModel", "Qwen3NextMTP")
EAGLE3 = MODELS["dense"] | {
    "architectures": ["Eagle3LlamaForCausalLM"],
    "model_type": "llama",
    "num_hidden_layers": 1,
}
KV_ROLES = {"whole": None, "prefill": "kv_producer", "decode": "kv_consumer"}
_IS_OLDER = vllm.__version__.startswith("0.23")


@register_quantization_config("ascend")
class AscendMethod(QuantizationConfig):
    """Stands for the method that vLLM-Ascend registers under this name."""

    get_name = classmethod(lambda _: "ascend")
    get_supported_act_dtypes = classmethod(lambda _: [torch.bfloat16, torch.float16])
    get_min_capability = classmethod(lambda _: 0)
    get_config_filenames = staticmethod(list)
    from_config = classmethod(lambda cls, _: cls())

    def get_quant_method(self, layer, prefix): ...


@pytest.fixture(autouse=True)
def _chip_with_graphs(monkeypatch):
    platform = type(current_platform)
    answers = {
        "check_and_update_config": None,
        "support_static_graph_mode": True,
        "get_device_total_memory": 64 * 2**30,
        "device_count": 16,
        "uses_standalone_cpu_model_runner": False,
    }
    for method, answer in answers.items():
        monkeypatch.setattr(platform, method, mock.Mock(return_value=answer), raising=False)
    monkeypatch.setattr(platform, "_enum", PlatformEnum.OOT)
    monkeypatch.setattr(platform, "supported_dtypes", [torch.bfloat16, torch.float16])
    monkeypatch.setattr("vllm.config.parallel.get_open_ports_list", lambda n: [*range(1, n + 1)])
    # vLLM-Ascend registers its connector under this name.
    connectors = KVConnectorFactory._registry
    monkeypatch.setitem(connectors, "MooncakeConnectorV1", connectors["NixlConnector"])


@pytest.fixture
def start(tmp_path):
    """A function from a fleet to vLLM's config of each of its lines."""
    variables = VARIABLES | {"DRAFT_MODEL": str(saved(EAGLE3, tmp_path / "a draft"))}

    def start(planned, edit=str, only_ends=False):
        lines = planned.lines(saved(planned.config, tmp_path / "the model's folder"))
        commands = defaultdict(list)
        for role, line in zip(lines.roles, lines.commands, strict=True):
            commands[role].append(edit(line))
        return [
            (role, engine_config(line, variables))
            for role, own in commands.items()
            for line in (dict.fromkeys([own[0], own[-1]]) if only_ends else own)
        ]

    return start


def serve_flags():
    return import_module(f"vllm.entrypoints.{'openai' if _IS_OLDER else 'common'}.cli_args")


@cache
def parser():
    return serve_flags().make_arg_parser(FlexibleArgumentParser())


def engine_config(line, variables):
    """Do what `vllm serve` does, up to where it would start its workers."""
    environment, (action, *words) = started(line, variables)
    assert action == "serve"
    with mock.patch.dict(os.environ, environment):
        arguments = parser().parse_args(words)
        serve_flags().validate_parsed_serve_args(arguments)
        arguments.model = arguments.model_tag
        arguments.skip_tokenizer_init = True
        engine = AsyncEngineArgs.from_cli_args(arguments)
        return engine.create_engine_config(UsageContext.OPENAI_API_SERVER, arguments.headless)


def saved(config, folder):
    for architecture in (*config["architectures"], *DRAFT_ARCHITECTURES):
        vllm.ModelRegistry.register_model(architecture, Unbuilt)
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def graphs_of(config):
    return config.compilation_config.cudagraph_capture_sizes


def activations_of(deployment):
    is_half = deployment.precision.activations == "fp16" or deployment.hardware.generation == "310P"
    return torch.float16 if is_half else torch.bfloat16


def assert_captures_the_full_batch(config, pool):
    """0.23 rounds the sizes to whole decodes. 0.35 turns them into counts of requests."""
    compilation = config.compilation_config
    if _IS_OLDER:
        compilation.adjust_cudagraph_sizes_for_spec_decode(pool.deployment.decode_tokens, 1)
    elif compilation.cudagraph_mode.has_full_cudagraphs():
        assert pool.max_requests in compilation.decode_cudagraph_capture_request_sizes
    assert pool.full_batch_tokens in graphs_of(config)


def assert_is_the_pool(config, pool, role):
    deployment = pool.deployment
    parallel = config.parallel_config
    assert parallel.tensor_parallel_size == deployment.tp
    assert parallel.pipeline_parallel_size == deployment.pp
    assert parallel.data_parallel_size == deployment.dp
    assert parallel.decode_context_parallel_size == deployment.dcp
    assert parallel.enable_expert_parallel == (deployment.ep > 1)
    assert config.model_config.dtype == activations_of(deployment)
    assert config.scheduler_config.max_num_seqs == pool.max_requests
    assert config.scheduler_config.max_num_batched_tokens == pool.max_batch_tokens
    assert config.model_config.max_model_len == pool.max_request_tokens
    assert config.cache_config.gpu_memory_utilization == pool.memory_share
    drafts = config.speculative_config
    assert (drafts.num_speculative_tokens if drafts else 0) == deployment.speculative_tokens
    assert getattr(config.kv_transfer_config, "kv_role", None) == KV_ROLES[role]
    assert config.compilation_config.cudagraph_mode.name.lower() == deployment.graph_mode
    if deployment.graph_mode != "none":
        assert_captures_the_full_batch(config, pool)


@pytest.mark.parametrize("seed", SEEDS)
def test_vllm_takes_each_line_as_the_pool_that_was_priced(seed, start):
    drawn = drawn_fleet(seed)
    for role, config in start(drawn, only_ends=True):
        assert_is_the_pool(config, drawn.pool_of(role), role)


@pytest.mark.parametrize(
    ("split", "first_ranks", "local_ranks", "rank_nodes"),
    [
        ({"tp": 4, "dp": 4, "ep": 16}, [0, 2], 2, 1),
        ({"tp": 8, "pp": 2}, [0, 0], 1, 2),
        ({"tp": 16, "dp": 2, "ep": 32}, [0, 0, 1, 1], 1, 2),
    ],
)
def test_the_machines_of_a_server_have_each_rank(
    split, first_ranks, local_ranks, rank_nodes, start
):
    nodes = [
        config.parallel_config for _, config in start(fleet(MODELS["moe"], "h100-sxm", **split))
    ]
    assert [node.data_parallel_rank for node in nodes] == first_ranks
    assert {node.data_parallel_size_local for node in nodes} == {local_ranks}
    assert {node.nnodes_within_dp for node in nodes} == {rank_nodes}
    assert {node.local_world_size * local_ranks for node in nodes} == {8}


def test_vllm_refuses_the_flag_that_is_left_out_for_a_checkpoint_with_a_method(start):
    planned = fleet(MODELS["compressed"])
    ((_, config),) = start(planned)
    assert config.model_config.quantization == "compressed-tensors"
    with pytest.raises(ValueError, match="does not match the quantization method"):
        start(planned, edit=lambda line: f"{line} --quantization ascend")


def test_a_full_batch_that_is_off_vllms_grid_needs_its_size_listed(start):
    def with_only_the_largest(line):
        return line.partition("--compilation-config")[0] + "--max-cudagraph-capture-size 44"

    planned = fleet(MODELS["dense"], max_requests=44)
    ((_, ours),) = start(planned)
    ((_, on_its_grid),) = start(planned, edit=with_only_the_largest)
    assert 44 in graphs_of(ours)
    assert max(graphs_of(on_its_grid)) == 40
