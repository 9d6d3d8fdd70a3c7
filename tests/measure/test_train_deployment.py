"""`train --model` with no op, which trains all that a deployment runs. The workers are scripted."""

import json

import pytest

from opperf_ml import StepModel
from opperf_ml.core.home import Home
from opperf_ml.data.store import Store
from opperf_ml.hardware import find_profile
from opperf_ml.llm.deployment import Deployment
from opperf_ml.llm.options import OPERATOR_OPTION_NAMES, DeploymentOptions
from opperf_ml.llm.typical_shapes import demands
from opperf_ml.measure.run.options import KEYWORDS, MeasuringOptions
from opperf_ml.ops import FAMILIES
from opperf_ml.tracking import server
from opperf_ml.workflows import restore
from tests.llm.configs import DENSE, LATENT, MOE
from tests.measure.scripted import stored_rows


@pytest.fixture
def config(tmp_path):
    path = tmp_path / "config.json"
    path.write_text(json.dumps({**DENSE, "num_hidden_layers": 4}))
    return path


def measured_regimes(home):
    """By op, the regimes that have stored rows."""
    store = Store(home / "measurements.sqlite")
    return {
        op: {FAMILIES[op].regime(row.shape) for row in store.measurements(chip, op)}
        for chip, op in store.contents()
    }


def ops_of_child_runs(home, run_id):
    client = server.client(Home(home))
    experiment_id = client.get_run(run_id).info.experiment_id
    children = client.search_runs([experiment_id], f"tags.`mlflow.parentRunId` = '{run_id}'")
    return {child.data.params["op"] for child in children}


@pytest.mark.filterwarnings("ignore::opperf_ml.UnmeasuredWarning")
def test_one_command_measures_what_the_deployment_runs_and_says_what_it_could_not(
    run, script, config, home
):
    script.set(refused={"kind": "softmax"}, seconds=0.01)
    deployment = ("--model", config, "--tp", 2, "--dtype", "w8a8")
    result = run("train", *deployment, "--minutes", 0.25, "--trials", 1, "--json").json

    regimes = measured_regimes(home)
    assert regimes == {
        "gemm": {"w8a8", "bf16"},
        "attention": {"decode-bf16", "prefill-bf16"},
        "elementwise": {"add-bf16", "add_rms_norm-bf16", "swiglu-bf16", "qk_norm_rope-bf16"},
    }
    held_out = {
        (row.shape["n"], row.shape["k"]) for row in stored_rows(home) if row.role != "train"
    }
    assert held_out
    assert held_out <= {(1536, 2048), (2048, 1024), (8192, 2048), (2048, 4096), (25_000, 2048)}

    ops = {entry["op"]: entry for entry in result["ops"]}
    assert sum(entry["decode_share"] for entry in ops.values()) == pytest.approx(1)
    assert ops["gemm"]["trained"]["error"]["basis"] == "held-out"
    assert ops["collective"]["trained"] is None
    assert "two or more devices" in ops["collective"]["unmeasured"][0]["why"]
    refused = {"operator": "sampling", "source": "transferred", "why": "no such type"}
    assert refused in ops["elementwise"]["unmeasured"]

    parts = {part.name: part for part in StepModel(config, tp=2).breakdown([(1, 100)] * 8)}
    assert parts["qk norm and rope"].shapes[0]["kind"] == "qk_norm_rope"

    assert ops_of_child_runs(home, result["mlflow_run"]) == regimes.keys()
    assert {restored.op for restored in restore(run=result["mlflow_run"])} == regimes.keys()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (("--budget", 5), "needs --op"),
        (("--tp", "1,2"), "one --tp"),
        (("--tp", 3), "heads"),
        (("--ep", 2), "no experts"),
    ],
)
def test_a_mistake_is_refused_before_any_device_time(run, script, config, words, cause):
    outcome = run("train", "--model", config, *words)
    assert outcome.status == 2
    assert cause in outcome.err
    assert not script.journal


def test_every_option_that_decides_the_operators_is_a_measuring_keyword():
    assert set(OPERATOR_OPTION_NAMES) <= set(KEYWORDS)
    keywords = {"model": MOE, "tp": (1, 2), "ep": 2, "speculative_tokens": 3}
    options = MeasuringOptions.from_keywords(keywords)
    deployments = options.deployments(find_profile("ascend-910b2"))
    assert [deployment.tp for deployment in deployments] == [1, 2]
    assert {(deployment.ep, deployment.decode_tokens) for deployment in deployments} == {(2, 4)}
    assert options.as_keywords() == keywords  # As an interrupted training notes them.


def demanded_shapes(config, op, **options):
    chip = find_profile("ascend-910-9392")
    deployment = Deployment.of(config, chip, DeploymentOptions(engine="vllm", **options))
    return demands([deployment])[op].shapes


def test_a_models_shapes_follow_its_split_and_its_kernels():
    experts = demanded_shapes(MOE, "moe", tp=2, ep=8)
    assert {shape["experts"] for shape in experts} == {4}
    collectives = demanded_shapes(MOE, "collective", tp=2, ep=8, dtype="w8a8")
    assert {"mc2_quant", "all_to_all"} <= {shape["kind"] for shape in collectives}
    attention = demanded_shapes(LATENT, "attention")
    assert {(shape["head_dim"], shape["q_len"] > 1) for shape in attention} == {(160, True)}
    elementwise = demanded_shapes(LATENT, "elementwise")
    assert {"gating", "routing", "kv_norm_rope"} <= {shape["kind"] for shape in elementwise}
