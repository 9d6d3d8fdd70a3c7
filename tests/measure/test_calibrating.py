"""`train --model` with no op. The workers are scripted."""

import json

import pytest

from opperf_ml import StepModel
from opperf_ml.core.home import Home
from opperf_ml.data.store import Store
from opperf_ml.hardware import find_profile
from opperf_ml.llm.deployment import Deployment
from opperf_ml.llm.options import DeploymentOptions
from opperf_ml.llm.typical_shapes import demands
from opperf_ml.ops import FAMILIES
from opperf_ml.tracking import server
from opperf_ml.workflows import restore
from tests.llm.configs import DENSE, LATENT, MOE


@pytest.fixture
def config(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({**DENSE, "num_hidden_layers": 4}))
    return tmp_path / "config.json"


@pytest.mark.filterwarnings("ignore::opperf_ml.UnmeasuredWarning")
def test_one_command_measures_what_the_deployment_runs_and_says_what_it_could_not(
    run, script, config, home, tmp_path
):
    script.set(refused={"kind": "softmax"}, seconds=0.01)
    done = run(
        "train",
        "--model",
        config,
        "--tp",
        2,
        "--dtype",
        "w8a8",
        "--minutes",
        0.25,
        "--trials",
        1,
        "--json",
    ).json
    ops, store = {each["op"]: each for each in done["ops"]}, Store(home / "measurements.sqlite")
    regimes = {
        op: {FAMILIES[op].regime(row.shape) for row in store.measurements(chip, op)}
        for chip, op in store.contents()
    }
    assert regimes == {
        "gemm": {"w8a8", "bf16"},
        "attention": {"decode-bf16", "prefill-bf16"},
        "elementwise": {
            f"{kind}-bf16" for kind in ("add", "add_rms_norm", "swiglu", "qk_norm_rope")
        },
    }
    held = {
        (row.shape["n"], row.shape["k"])
        for row in store.measurements("ascend-910b2", "gemm")
        if row.role != "train"
    }
    assert held and held <= {(1536, 2048), (2048, 1024), (8192, 2048), (2048, 4096), (25_000, 2048)}
    assert sum(each["decode_share"] for each in ops.values()) == pytest.approx(1)
    assert (
        ops["gemm"]["trained"]["error"]["basis"] == "held-out"
        and ops["collective"]["trained"] is None
    )
    assert "two or more devices" in ops["collective"]["unmeasured"][0]["why"]
    assert {"operator": "sampling", "source": "transferred", "why": "no such type"} in ops[
        "elementwise"
    ]["unmeasured"]
    fused = next(
        p for p in StepModel(config, tp=2).breakdown([(1, 100)] * 8) if p.name == "qk norm and rope"
    )
    assert fused.shapes[0]["kind"] == "qk_norm_rope"

    client = server.client(Home(home))
    experiment, parent = client.get_run(done["mlflow_run"]).info.experiment_id, done["mlflow_run"]
    children = client.search_runs([experiment], f"tags.`mlflow.parentRunId` = '{parent}'")
    assert {each.data.params["op"] for each in children} == regimes.keys()
    assert {each.op for each in restore(run=parent)} == regimes.keys()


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
    assert outcome.status == 2 and cause in outcome.err and not script.journal


def test_a_models_shapes_follow_its_split_and_its_kernels():
    def shapes(config, op, **options):
        return demands(
            [
                Deployment.of(
                    config,
                    find_profile("ascend-910-9392"),
                    DeploymentOptions(engine="vllm", **options),
                )
            ]
        )[op].shapes

    assert {shape["experts"] for shape in shapes(MOE, "moe", tp=2, ep=8)} == {4}
    assert {"mc2_quant", "all_to_all"} <= {
        s["kind"] for s in shapes(MOE, "collective", tp=2, ep=8, dtype="w8a8")
    }
    assert {(s["head_dim"], s["q_len"] > 1) for s in shapes(LATENT, "attention")} == {(160, True)}
    assert {"gating", "routing", "kv_norm_rope"} <= {
        shape["kind"] for shape in shapes(LATENT, "elementwise")
    }
