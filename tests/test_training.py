"""Fitting a model to made-up rows: its accuracy, its honesty, and its mathematics."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from opperf_ml.bundle.calibration import HIGH_LEVEL, LEVELS, LOW_LEVEL, NEAR
from opperf_ml.bundle.regime import Layer
from opperf_ml.bundle.roofline import Roofline
from opperf_ml.bundle.trend import Trend
from opperf_ml.core.errors import DataError
from opperf_ml.data.rows import Rows
from opperf_ml.features import describe
from opperf_ml.fitting import trees
from opperf_ml.fitting.conformal import GroupErrors, calibrate
from opperf_ml.fitting.folds import CrossValidation
from opperf_ml.fitting.gaussian_process import Evidence, Observations, invert
from opperf_ml.fitting.groups import StartingPoint
from opperf_ml.fitting.roofline_loss import JointLoss, RooflineLoss, RooflinePrior
from opperf_ml.fitting.tuning import DEFAULTS, tune
from opperf_ml.hardware import find_profile, profile_or_placeholder
from opperf_ml.query import entry_points
from opperf_ml.query.scores import load_alone
from opperf_ml.train import train
from tests.made_up import CHIP, GEMM, gemm_rows


def one_by_one_us(bundle, codes):
    return load_alone(bundle).answers(codes).predicted_us


def batched_us(bundle, codes):
    times_us = np.empty(len(codes))
    loaded = load_alone(bundle)
    entry_points.predict_rows()(loaded.address, codes, times_us)
    return times_us


def with_one_row_slower(rows, row, factor):
    latency_us = rows.latency_us.copy()
    latency_us[row] *= factor
    return Rows(rows.codes, latency_us)


def mape_pct(training):
    return training.scores.figures()["mape_pct"]


def numeric_slopes(function, point, step=1e-6):
    """The derivatives by central differences, with a column for each coordinate."""
    nudges = step * np.eye(len(point))
    differences = [function(point + nudge) - function(point - nudge) for nudge in nudges]
    return np.array(differences).T / (2 * step)


def test_the_model_beats_its_baselines_and_its_intervals_hold(training):
    figures = training.scores.figures()
    assert figures["mape_pct"] < 0.8 * figures["roofline_mape_pct"]
    assert 0.8 * figures["roofline_mape_pct"] < figures["interpolation_mape_pct"]
    assert 82 <= figures["coverage_pct"] <= 98


@pytest.mark.parametrize("compiled_us", [one_by_one_us, batched_us])
def test_the_compiled_trees_agree_with_xgboost(training, compiled_us):
    model = training.bundle.regimes["bf16"]
    roofline = model.layers[0].roofline
    known = describe(GEMM, CHIP, training.rows.codes)
    residuals = np.log(training.rows.latency_us / roofline.time_us(known))
    booster = trees.boost(roofline.inputs(known), residuals, trees.DEFAULTS, seed=0)
    only_trees = Layer(CHIP, GEMM.formulas, roofline, trees=trees.flatten(booster))
    bundle = replace(training.bundle, regimes={"bf16": replace(model, layers=(only_trees,))})

    asked = describe(GEMM, CHIP, gemm_rows(500, seed=2).codes)
    by_xgboost = booster.inplace_predict(roofline.inputs(asked))
    compiled = np.log(compiled_us(bundle, asked.codes) / roofline.time_us(asked))
    assert by_xgboost.std() > 0.02
    np.testing.assert_allclose(compiled, by_xgboost, atol=2e-6)


def test_the_compiled_kernel_agrees_with_the_numpy_model(training):
    codes = gemm_rows(500, seed=2).codes
    (layer,) = training.bundle.regimes["bf16"].layers
    roofline_us = layer.roofline.time_us(describe(GEMM, CHIP, codes))
    expected_us = roofline_us * np.exp(layer.correction(GEMM, codes))
    assert np.abs(layer.trend.weights).max() > 0
    np.testing.assert_allclose(one_by_one_us(training.bundle, codes), expected_us, rtol=2e-4)


def test_the_same_seed_and_rows_give_the_same_model_whatever_is_held_out():
    def answers(seed, holdout=None):
        bundle = train(GEMM, CHIP, gemm_rows(40), holdout=holdout, seed=seed, trials=2).bundle
        columns = vars(load_alone(bundle).answers(gemm_rows(50, seed=3).codes))
        return {name: column.tolist() for name, column in columns.items()}

    first = answers(seed=0)
    assert answers(seed=0, holdout=gemm_rows(30, seed=1, slowdown=3)) == first
    assert answers(seed=1) != first


def test_a_rows_latency_never_reaches_its_own_cross_validated_prediction():
    def out_of_fold_us(rows):
        shapes = describe(GEMM, CHIP, rows.codes)
        return CrossValidation(StartingPoint(GEMM, CHIP), shapes, rows, seed=0).predict_us(DEFAULTS)

    rows = gemm_rows(40)
    honest_us = out_of_fold_us(rows)
    spoiled_us = out_of_fold_us(with_one_row_slower(rows, row=7, factor=1.5))
    assert honest_us[7] == spoiled_us[7]
    assert (honest_us != spoiled_us).sum() >= 30


@pytest.mark.parametrize(
    ("errors_pct", "kept"),
    [
        ({256: 10, 128: 10.2, 64: 10}, 256),
        ({256: 10, 128: 10.08, 64: 10.16}, 128),  # Two small rises add up to too much.
        ({256: 10, 128: 9.9, 64: 10.05}, 64),
    ],
)
def test_fewer_trees_are_kept_only_while_they_cost_next_to_nothing(errors_pct, kept):
    def predict_us(settings):
        return np.full(5, 100.0 + errors_pct[settings.get("trees", trees.TREES)])

    rows = SimpleNamespace(latency_us=np.full(5, 100.0))
    tuning = tune(SimpleNamespace(seed=0, rows=rows, predict_us=predict_us), trials=1)
    assert tuning.chosen.settings["trees"] == kept
    assert tuning.chosen.settings["eta"] * kept == pytest.approx(DEFAULTS["eta"] * trees.TREES)
    assert tuning.predicted_us.tolist() == [100.0 + errors_pct[kept]] * 5  # The intervals' basis.


def test_a_model_has_the_count_of_trees_that_its_card_gives(monkeypatch):
    monkeypatch.setattr("opperf_ml.fitting.tuning._NEGLIGIBLE_RISE", 1.0)
    model = train(GEMM, CHIP, gemm_rows(40), trials=1, baselines=False).bundle.regimes["bf16"]
    assert len(model.layers[-1].trees.leaves) == model.card["settings"]["trees"] == 64


def test_a_wild_row_does_not_bend_the_model():
    rows = gemm_rows(80)
    holdout = gemm_rows(200, seed=1)
    wild = with_one_row_slower(rows, row=7, factor=30)
    clean = train(GEMM, CHIP, rows, holdout=holdout, trials=1)
    spoiled = train(GEMM, CHIP, wild, holdout=holdout, trials=1)
    assert mape_pct(spoiled) < 1.3 * mape_pct(clean)


def test_a_regime_with_one_row_trains_and_answers_with_a_wide_interval():
    many = gemm_rows(30)
    lone = gemm_rows(1, dtype="w8a8")
    rows = Rows(np.vstack([many.codes, lone.codes]), np.append(many.latency_us, lone.latency_us))
    answers = load_alone(train(GEMM, CHIP, rows, trials=1).bundle).answers(lone.codes)
    assert answers.predicted_us[0] == pytest.approx(lone.latency_us[0], rel=0.1)
    assert answers.high_us[0] > 1.2 * answers.predicted_us[0]


def test_identical_latencies_train():
    rows = Rows(gemm_rows(20).codes, np.full(20, 1e6))
    assert train(GEMM, CHIP, rows, trials=1).scores.figures()["median_pct"] < 5


def test_rates_are_fitted_where_there_is_no_profile():
    rows = gemm_rows(80, slowdown=200)
    holdout = gemm_rows(200, seed=1, slowdown=200)
    chip = profile_or_placeholder("new-chip")
    assert mape_pct(train(GEMM, chip, rows, holdout=holdout, trials=1)) < 12


def test_adapting_a_model_beats_starting_afresh(training):
    few = gemm_rows(15, seed=5, slowdown=1.4)
    holdout = gemm_rows(300, seed=6, slowdown=1.4)
    chip = find_profile("ascend-910-9372")
    afresh = train(GEMM, chip, few, holdout=holdout, trials=1)
    adapted = train(GEMM, chip, few, holdout=holdout, base=training.bundle, trials=1)
    assert mape_pct(adapted) < 0.7 * mape_pct(afresh)
    np.testing.assert_allclose(
        batched_us(adapted.bundle, adapted.scores.rows.codes), adapted.scores.predicted_us
    )


def test_too_few_rows():
    with pytest.raises(DataError, match=r"takes 10 to .* there are 9"):
        train(GEMM, CHIP, gemm_rows(9))


def test_intervals_are_wider_where_the_data_is_noisy_and_cover_fresh_errors():
    rng = np.random.default_rng(0)
    inputs = rng.uniform(-1, 1, (4000, 3))
    errors = rng.normal(0, 0.03 * np.exp(inputs[:, 0]))
    known_inputs, fresh_inputs = np.split(inputs, [600])
    known_errors, fresh_errors = np.split(errors, [600])
    known = GroupErrors(known_inputs, Trend.none(), folds=np.arange(600) % 5, errors=known_errors)
    calibration = calibrate({"only": known})["only"].calibration

    by_shape = calibration.level + fresh_inputs @ calibration.slopes
    by_shape = np.clip(by_shape, calibration.least, calibration.most)
    scores = fresh_errors / (np.exp(by_shape) * NEAR**calibration.thinness)
    low, high = np.interp([LOW_LEVEL, HIGH_LEVEL], LEVELS, calibration.quantiles)
    is_inside = (low <= scores) & (scores <= high)
    is_noisy = fresh_inputs[:, 0] > 0
    assert 0.85 < is_inside[is_noisy].mean() < 0.95
    assert 0.85 < is_inside[~is_noisy].mean() < 0.95


def test_a_singular_covariance_is_repaired():
    singular = np.ones((4, 4))
    inverse, half_log_determinant = invert(singular)
    assert np.isfinite(half_log_determinant)
    assert np.linalg.eigvalsh(inverse).min() > 0
    np.testing.assert_allclose(singular @ inverse @ singular, singular, rtol=1e-2)


@pytest.mark.parametrize("off_diagonal", [2.0, np.nan])
def test_a_covariance_beyond_repair_is_refused(off_diagonal):
    with pytest.raises(DataError, match="not positive definite"):
        invert(np.array([[1.0, off_diagonal], [off_diagonal, 1.0]]))


def test_the_rooflines_jacobians_match_their_residuals():
    rows = gemm_rows(30)
    rng = np.random.default_rng(0)
    alone = RooflineLoss(
        shapes=describe(GEMM, CHIP, rows.codes),
        log_us=np.log(rows.latency_us),
        noise=np.full(30, 0.04),
        prior=RooflinePrior(Roofline.analytical(GEMM, CHIP)),
    )
    for loss in (alone, JointLoss([alone] * 3)):
        point = loss.starting_point(1, rng)
        expected = numeric_slopes(loss.residuals, point)
        np.testing.assert_allclose(loss.jacobian(point), expected, atol=1e-5)


def test_the_trends_gradient_matches_its_loss():
    rng = np.random.default_rng(0)
    rows = Observations(
        standard=rng.normal(size=(30, 3)),
        residuals=rng.normal(0, 0.1, 30),
        fixed_share=rng.random(30),
        inflation=np.ones(30),
    )
    evidence = Evidence(rows, noise_slope_widths=np.full(3, 0.5))

    def loss_at(steps):
        loss, _ = evidence.loss_and_gradient(steps)
        return loss

    point = rng.normal(size=9)
    _, gradient = evidence.loss_and_gradient(point)
    np.testing.assert_allclose(gradient, numeric_slopes(loss_at, point), atol=1e-4)
