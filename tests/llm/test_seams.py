"""What is new or unknown is refused or said. It never falls through to another's number."""

import json
from dataclasses import dataclass, fields, replace

import pytest

from opperf_ml import HardwareError, StepModel, UsageError, cli
from opperf_ml.hardware import find_profile, known_profiles
from opperf_ml.llm.architecture import Layer
from opperf_ml.llm.architectures import read_architecture
from opperf_ml.llm.backends import HostCosts, all_backends, find_backend
from opperf_ml.llm.layers.base import Mixer
from opperf_ml.llm.options import DeploymentOptions
from tests.llm.configs import DENSE, MOE

A3 = "ascend-910-9392"
DECODES = [(1, 500)] * 4


def sources(step, batch):
    return {part.name: part.source for part in step.breakdown(batch)}


def test_a_mixer_must_give_its_operators_and_its_cache():
    @dataclass(frozen=True)
    class Incomplete(Mixer):
        heads: int

    with pytest.raises(TypeError, match=r"cache.*operators"):
        Incomplete(heads=8)


def test_a_layer_must_be_of_a_kind_of_layer():
    model = read_architecture(DENSE)
    with pytest.raises(TypeError, match="Mixer"):
        replace(model, layers=(Layer("hyena", model.layers[0].mlp),))


def test_layers_stay_in_order():
    kinds = [type(layer.mlp).__name__ for layer in read_architecture(MOE).layers]
    assert kinds == ["DenseMlp"] + ["Experts"] * 11


def test_an_unknown_generation_must_say_how_it_dispatches(tmp_path):
    profile = tmp_path / "next.json"
    figures = {"like": "ascend-910b2", "generation": "A4"}
    profile.write_text(json.dumps(figures))
    with pytest.raises(HardwareError, match=r"A4.*expert_dispatch"):
        StepModel(MOE, profile, ep=4)
    profile.write_text(json.dumps(figures | {"expert_dispatch": "mc2"}))
    assert "MC2 dispatch" in sources(StepModel(MOE, profile, ep=4), DECODES)


def test_every_built_in_npu_says_how_it_dispatches():
    npus = [chip for chip in known_profiles().values() if chip.vendor == "ascend"]
    assert [chip.name for chip in npus if not chip.capabilities.expert_dispatch] == []


def test_every_engine_has_host_costs_and_no_pair_has_two_backends():
    pairs = [(backend.engine, vendor) for backend in all_backends() for vendor in backend.vendors]
    assert len(pairs) == len(set(pairs))
    for backend in all_backends():
        assert (backend.host_costs == HostCosts()) == (backend.engine is None), backend.name


@pytest.mark.parametrize(
    ("engine", "hardware"), [("trtllm", "mi300x"), ("trtllm", A3), ("sglang", "cpu")]
)
def test_an_engine_with_no_backend_on_the_chip_is_refused(engine, hardware):
    with pytest.raises(UsageError, match=f"{engine}.*{hardware}.*covers"):
        StepModel(DENSE, hardware, engine=engine)


def test_vllm_on_a_cpu_launches_nothing_and_its_host_time_is_assumed(make):
    assert find_backend("vllm", find_profile("cpu")).host_costs.launch_us == 0
    assert sources(make(hardware="cpu", engine="vllm"), DECODES)["host"] == "assumed"
    assert sources(make(engine="vllm"), DECODES)["host"] == "engine"


def test_a_backend_says_what_it_takes_from_another(make):
    assert "NVIDIA" in make(hardware="mi300x", engine="vllm").assumptions[0]
    assert make(engine="vllm").assumptions == ()


def test_a_part_that_a_constant_sets_is_assumed(make):
    step = make("moe", A3, ep=8, engine="vllm")
    assert sources(step, DECODES)["MC2 dispatch"] == "assumed"
    assert sources(step, [(4096, 0)])["dispatch"] != "assumed"


@pytest.mark.parametrize("option", fields(DeploymentOptions), ids=lambda option: option.name)
def test_each_option_is_a_flag_and_a_documented_keyword(option, capsys):
    with pytest.raises(SystemExit):
        cli._parser(["step"]).parse_args(["step", "--help"])
    assert f"--{option.name.replace('_', '-')} " in capsys.readouterr().out
    assert f" {option.name}: " in StepModel.__init__.__doc__
