"""A model of a defined op: every workflow takes it, and it chooses among variants."""

import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from opperf_ml import Predictor, ShapeError, workflows
from opperf_ml.bundle.file import read_bundle
from opperf_ml.features import describe
from opperf_ml.fitting.folds import _assign_folds
from opperf_ml.hardware import find_profile
from opperf_ml.ops.defined.family import family_of
from opperf_ml.query.variants import regret_figures
from opperf_ml.sampler import Sampler
from opperf_ml.sampling import grid
from opperf_ml.tracking.pyfunc import BundleModel
from tests.own_op.tiled import CHIP, TILED, VARIANTS, problems, regret_pct, table, true_us

EXAMPLE = Path(__file__).parents[2] / "examples" / "own-op"
CONSTRAINED = TILED | {"constraints": ["block_n < n"]}
SHAPE = {"m": 77, "n": 4096, "block_m": 32, "block_n": 256}
LARGEST = {"block_m": 128, "block_n": 256}  # It fails from m = 1024 on.


@pytest.fixture(scope="module")
def trained_once(tmp_path_factory):
    home = tmp_path_factory.mktemp("trained")
    rows = pd.concat([table(40, role="train"), table(12, seed=1, role="holdout")])
    rows = rows.query("block_n < n").reset_index(drop=True)
    rows.loc[rows.eval("m >= 1024 and block_m == 128 and block_n == 256"), "latency_us"] = np.inf
    workflows.define(CONSTRAINED, home=home)
    workflows.import_files(rows, hardware=CHIP, home=home)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("opperf_ml.tracking.runs.record", lambda *_: None)
        return home, workflows.train("tiled", hardware=CHIP, trials=1, home=home)


@pytest.fixture
def trained(trained_once, home, untracked):
    """The result of that training, whose home has been copied to this test's."""
    source, result = trained_once
    shutil.copytree(source, home)
    return result


def test_training_reports_a_regret_below_the_best_fixed_variants(trained):
    regret = trained.error["variants"]
    assert trained.mape_pct < 10
    assert regret["regret_pct"] < regret["fixed_regret_pct"] / 2


def test_regret_is_that_of_the_predicted_best_among_the_measured():
    family = family_of(TILED | {"variants": {"block_m": [16, 32], "block_n": [64]}})
    codes = np.array([[m, 256, variant, 0] for m in (1, 9, 99) for variant in (0, 1)], float)
    measured_us = np.array([10, 13, 32, 20, 70, 70.0])
    assert regret_figures(family, codes, measured_us, np.array([1, 2.0] * 3)) == {
        "shapes": 3,
        "regret_pct": 20.0,
        "worst_regret_pct": 60.0,
        "fixed_variant": {"block_m": 32, "block_n": 64},
        "fixed_regret_pct": 10.0,
    }


def test_cross_validation_leaves_out_all_variants_of_a_shape_together():
    family = family_of(TILED)
    codes = family.encode(table(20).to_dict("records"))
    folds = _assign_folds(family, describe(family, find_profile(CHIP), codes), seed=0)
    by_problem = folds.reshape(-1, len(VARIANTS))
    assert (by_problem == by_problem[:, :1]).all()
    assert len(set(folds)) == 5


def test_every_way_of_asking_gives_one_answer(trained, run):
    predictor = Predictor(CHIP)
    time_us = predictor.predict("tiled", SHAPE)
    assert time_us == pytest.approx(true_us(**SHAPE), rel=0.2)
    words = [f"{name}={value}" for name, value in SHAPE.items()]
    frame = pd.DataFrame([SHAPE])
    swept = workflows.sweep("tiled", SHAPE | {"m": [77, 78]}, hardware=CHIP)
    answers_us = [
        predictor.predict("Tiled", tuple(SHAPE.values())),
        predictor.estimate("tiled", SHAPE).predicted_us,
        predictor.predict_many("tiled", frame)[0],
        predictor.bind("tiled", n=4096, block_m=32, block_n=256)(77),
        predictor.best_variants("tiled", SHAPE)[0].predicted_us,
        next(workflows.predict_table("tiled", frame, hardware=CHIP).records())["predicted_us"],
        swept.table["predicted_us"][0],
        workflows.explain("tiled", SHAPE, hardware=CHIP)["predicted_us"],
        run("predict", "--op", "tiled", "--hardware", CHIP, *words, "--json").json["predicted_us"],
        BundleModel(read_bundle(Path(trained.model))).predict(frame).predicted_us[0],
    ]
    assert answers_us == pytest.approx([time_us] * len(answers_us), rel=1e-4)


def test_the_other_workflows_take_the_op(trained, home):
    assert workflows.evaluate("tiled", hardware=CHIP).error["variants"]["shapes"] > 5
    assert workflows.compare("tiled", trained.model, CHIP).ratio == pytest.approx(1)
    exported = pd.DataFrame(workflows.export().table)
    assert exported.latency_us.tolist() == pytest.approx(true_us(**exported[list(SHAPE)]).tolist())
    assert "tiled" in [model["op"] for model in workflows.status().models]


def test_a_model_answers_in_a_home_that_has_nothing_else(trained, home, tmp_path):
    shutil.copytree(home / "models", tmp_path / "other" / "models")
    elsewhere = Predictor(CHIP, home=tmp_path / "other")
    problem = (2048, 256)
    assert elsewhere.best_variants("tiled", problem) == Predictor(CHIP).best_variants(
        "tiled", problem
    )


def test_a_model_of_another_definition_is_not_used(trained, caplog):
    workflows.define(TILED | {"flops": "m * n"})
    assert Predictor(CHIP).estimate("tiled", SHAPE).source == "analytical"
    assert "under another definition" in caplog.text


def test_variants_are_ranked_quickest_first(trained, run):
    predictor = Predictor(CHIP)
    ranked = predictor.best_variants("tiled", {"m": 77, "n": 4096})
    times_us = [entry.predicted_us for entry in ranked]
    assert (len(ranked), times_us) == (12, sorted(times_us))
    printed = run(
        "predict", "--op=tiled", "--hardware", CHIP, "m=77", "n=4096", "--top=2", "--json"
    )
    assert [entry["variant"] for entry in printed.json] == [entry.variant for entry in ranked[:2]]
    with pytest.raises(ShapeError, match="gemm has no variants"):
        predictor.best_variants("gemm", (1, 64, 64))
    with pytest.raises(ShapeError, match="n is missing"):
        predictor.best_variants("tiled", {"m": 77})


def test_a_variant_is_not_recommended_where_it_cannot_run(trained):
    predictor = Predictor(CHIP)

    def offered(m, n):
        return [entry.variant for entry in predictor.best_variants("tiled", (m, n))]

    assert {variant["block_n"] for variant in offered(64, 256)} == {64, 128}
    assert offered(64, 64) == []
    assert LARGEST in offered(200, 4096)
    assert [variant for variant in VARIANTS if variant not in offered(3000, 4096)] == [LARGEST]


def test_the_dispatchers_table_gives_each_shape_one_good_variant_that_runs(trained, tmp_path):
    exported = workflows.export("tiled", format="variants", hardware=CHIP, out=tmp_path / "t.csv")
    ranges = pd.read_csv(exported.out)
    predictor = Predictor(CHIP)
    regrets = []
    for problem in problems(100, seed=2):
        inside = ranges.query("m_min <= {m} <= m_max and n_min <= {n} <= n_max".format(**problem))
        (variant,) = inside[["block_m", "block_n"]].to_dict("records")
        ranked = predictor.best_variants("tiled", problem)
        (chosen,) = [entry for entry in ranked if entry.variant == variant]
        regrets.append(chosen.predicted_us / ranked[0].predicted_us - 1)
    assert np.mean(regrets) < 0.03


def test_the_example_prunes_an_autotuners_configs(trained):
    configs = [
        SimpleNamespace(all_kwargs=lambda v=v: {"BLOCK_M": v["block_m"], "BLOCK_N": v["block_n"]})
        for v in VARIANTS
    ]
    keep_best = runpy.run_path(str(EXAMPLE / "prune_triton.py"))["keep_best"]
    kept = keep_best("tiled", ["M", "N"], hardware=CHIP)(configs, {"M": 77}, N=4096)
    ranked = Predictor(CHIP).best_variants("tiled", (77, 4096), top=3)
    assert kept == [configs[VARIANTS.index(entry.variant)] for entry in ranked]


def test_the_examples_kernel_multiplies():
    blocked_product = runpy.run_path(str(EXAMPLE / "blocked.py"))["blocked_product"]
    a = np.random.default_rng(0).random((11, 5))
    b = np.random.default_rng(1).random((5, 40))
    tiles = blocked_product(a, b, block_m=8, block_n=32)()
    assert np.block([list(row) for row in tiles])[:11, :40] == pytest.approx(a @ b)


def sampled(strategy, budget, time_of):
    """The shapes that a sampler asks for, until `budget` of them have a time."""
    family = family_of(TILED)
    profile = find_profile(CHIP)
    candidates = grid.candidates(family, profile, seed=0)
    sampler = Sampler(family, profile, candidates, budget=budget, strategy=strategy)
    asked = []
    while budget:
        for shape in sampler.ask(budget):
            sampler.tell(shape, time_of(shape))
            budget -= time_of(shape) is not None
            asked.append(shape)
    return asked


def test_sampling_goes_to_the_variants_that_contend():
    def median_regret_pct(strategy):
        later = sampled(strategy, 100, lambda shape: true_us(**shape))[50:]
        return np.median([regret_pct(shape) for shape in later])

    assert median_regret_pct("contenders") < median_regret_pct("spread") / 2


def test_sampling_gives_up_a_variant_that_always_fails():
    asked = sampled("contenders", 80, lambda s: None if s["block_m"] == 16 else true_us(**s))
    assert 5 <= sum(shape["block_m"] == 16 for shape in asked) <= 12
