import dataclasses

import numpy as np
import pytest

from opperf_ml.bundle.calibration import NEAR
from opperf_ml.bundle.regime import Layer
from opperf_ml.bundle.roofline import Roofline
from opperf_ml.bundle.trend import Trend
from opperf_ml.core.errors import DataError
from opperf_ml.data.rows import Rows
from opperf_ml.features import describe
from opperf_ml.fitting import trees
from opperf_ml.fitting.conformal import RegimeErrors, calibrate
from opperf_ml.fitting.folds import CrossValidation
from opperf_ml.fitting.roofline import _JointProblem, _Problem
from opperf_ml.fitting.smooth import Start
from opperf_ml.fitting.trend import _Evidence, invert
from opperf_ml.fitting.tuning import DEFAULTS
from opperf_ml.hardware import find_profile, profile_or_placeholder
from opperf_ml.query import entry_points as calls
from opperf_ml.query.scores import load_alone
from opperf_ml.train import train
from tests.made_up import CHIP, GEMM, gemm_rows


def served_us(bundle, codes):
    return load_alone(bundle).estimate_codes(codes)[:, calls.TIME]


def batched_us(bundle, codes):
    out = np.empty(len(codes))
    served = load_alone(bundle)
    calls.predict_rows()(served.address, codes, out)
    return out


def numeric_slopes(function, point, step=1e-6):
    return np.array(
        [
            (function(point + each) - function(point - each)) / (2 * step)
            for each in step * np.eye(len(point))
        ]
    ).T


def test_the_model_beats_its_baselines_and_its_intervals_hold(training):
    figures = training.scores.figures()
    assert (
        figures["mape_pct"] < 0.8 * figures["roofline_mape_pct"] < figures["interpolation_mape_pct"]
    )
    assert 82 <= figures["coverage_pct"] <= 98


def test_the_compiled_trees_agree_with_xgboost(training):
    model, asked = training.bundle.regimes["bf16"], gemm_rows(500, seed=2).codes
    roofline, shapes = model.layers[0].roofline, describe(GEMM, CHIP, training.rows.codes)
    booster = trees.boost(
        roofline.inputs(shapes),
        np.log(training.rows.latency_us / roofline.time_us(shapes)),
        trees.DEFAULTS,
        0,
    )
    only_trees = dataclasses.replace(
        model, layers=(Layer(CHIP, GEMM.formulas, roofline, trees=trees.flatten(booster)),)
    )
    bundle = dataclasses.replace(training.bundle, regimes={"bf16": only_trees})
    shapes = describe(GEMM, CHIP, asked)
    theirs = booster.inplace_predict(roofline.inputs(shapes))
    assert theirs.std() > 0.02
    for path in (served_us, batched_us):
        np.testing.assert_allclose(
            np.log(path(bundle, asked) / roofline.time_us(shapes)), theirs, atol=2e-6
        )


def test_the_engine_agrees_with_the_numpy_model(training):
    codes, (layer,) = gemm_rows(500, seed=2).codes, training.bundle.regimes["bf16"].layers
    expected = layer.roofline.time_us(describe(GEMM, CHIP, codes)) * np.exp(
        layer.correction(GEMM, codes)
    )
    assert np.abs(layer.trend.weights).max() > 0
    np.testing.assert_allclose(served_us(training.bundle, codes), expected, rtol=2e-4)


def test_the_same_seed_and_rows_give_the_same_model_whatever_is_held_out():
    rows, codes = gemm_rows(40), gemm_rows(50, seed=3).codes
    runs = [(0, None), (0, gemm_rows(30, seed=1, slowdown=3)), (1, None)]
    first, again, other = (
        load_alone(
            train(GEMM, CHIP, rows, holdout=held, seed=seed, trials=2).bundle
        ).estimate_codes(codes)
        for seed, held in runs
    )
    assert (first == again).all()
    assert (first != other).any()


def test_a_rows_latency_never_reaches_its_own_cross_validated_prediction():
    rows = gemm_rows(40)
    spoiled = Rows(rows.codes, rows.latency_us * np.where(np.arange(40) == 7, 1.5, 1))
    shapes = describe(GEMM, CHIP, rows.codes)
    honest, changed = (
        CrossValidation(Start(GEMM, CHIP), shapes, each, 0).predict_us(DEFAULTS)
        for each in (rows, spoiled)
    )
    assert honest[7] == changed[7]
    assert (honest != changed).sum() >= 30


def test_a_wild_row_does_not_bend_the_model():
    rows, held = gemm_rows(80), gemm_rows(200, seed=1)
    wild = Rows(rows.codes, rows.latency_us * np.where(np.arange(80) == 7, 30, 1))
    clean, spoiled = (
        train(GEMM, CHIP, each, holdout=held, trials=1).scores.figures()["mape_pct"]
        for each in (rows, wild)
    )
    assert spoiled < 1.3 * clean


def test_a_regime_with_one_row_trains_and_answers_with_a_wide_interval():
    many, one = gemm_rows(30), gemm_rows(1, dtype="w8a8")
    rows = Rows(np.vstack([many.codes, one.codes]), np.append(many.latency_us, one.latency_us))
    answer = load_alone(train(GEMM, CHIP, rows, trials=1).bundle).estimate_codes(one.codes)[0]
    assert answer[calls.TIME] == pytest.approx(one.latency_us[0], rel=0.1)
    assert answer[calls.HIGH] > 1.2 * answer[calls.TIME]


def test_identical_latencies_train():
    rows = Rows(gemm_rows(20).codes, np.full(20, 1e6))
    assert train(GEMM, CHIP, rows, trials=1).scores.figures()["median_pct"] < 5


def test_rates_are_fitted_where_there_is_no_profile():
    rows, held = (gemm_rows(count, seed, slowdown=200) for count, seed in ((80, 0), (200, 1)))
    assert (
        train(
            GEMM, profile_or_placeholder("new-chip"), rows, holdout=held, trials=1
        ).scores.figures()["mape_pct"]
        < 12
    )


def test_adapting_a_model_beats_starting_afresh(training):
    few, held = (gemm_rows(count, seed, slowdown=1.4) for count, seed in ((15, 5), (300, 6)))
    chip = find_profile("ascend-910-9372")
    alone, adapted = (
        train(GEMM, chip, few, holdout=held, base=base, trials=1)
        for base in (None, training.bundle)
    )
    assert adapted.scores.figures()["mape_pct"] < 0.7 * alone.scores.figures()["mape_pct"]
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
    calibration, _ = calibrate(
        {0: RegimeErrors(inputs[:600], Trend.none(), np.arange(600) % 5, errors[:600])}
    )[0]
    by_shape = np.clip(
        calibration.level + inputs[600:] @ calibration.slopes, calibration.least, calibration.most
    )
    scores = errors[600:] / (np.exp(by_shape) * NEAR**calibration.thinness)
    inside = (calibration.quantiles[10] <= scores) & (scores <= calibration.quantiles[190])
    for half in (inputs[600:, 0] < 0, inputs[600:, 0] > 0):
        assert 0.85 < inside[half].mean() < 0.95


def test_a_covariance_that_lapack_cannot_factor_is_repaired_or_refused():
    singular = np.ones((4, 4))
    inverse, half_log_determinant = invert(singular)
    assert np.isfinite(half_log_determinant) and np.linalg.eigvalsh(inverse).min() > 0
    np.testing.assert_allclose(singular @ inverse @ singular, singular, rtol=1e-2)
    for hopeless in (np.array([[1.0, 2.0], [2.0, 1.0]]), np.array([[1.0, np.nan], [np.nan, 1.0]])):
        with pytest.raises(DataError, match="not positive definite"):
            invert(hopeless)


def test_the_hand_written_gradients():
    rows, rng = gemm_rows(30), np.random.default_rng(0)
    shapes = describe(GEMM, CHIP, rows.codes)
    problem = _Problem(
        shapes, np.log(rows.latency_us), Roofline.analytical(GEMM, CHIP), 1.0, np.full(30, 0.04)
    )
    for each in (problem, _JointProblem([problem] * 3)):
        point = each.guess(1, rng)
        np.testing.assert_allclose(
            each.jacobian(point), numeric_slopes(each.residuals, point), atol=1e-5
        )
    evidence = _Evidence(
        rng.normal(size=(30, 3)),
        rng.normal(0, 0.1, 30),
        np.ones(30),
        np.full(3, 0.5),
        rng.random(30),
    )
    point = rng.normal(size=9)
    np.testing.assert_allclose(
        evidence._loss(point)[1], numeric_slopes(lambda at: evidence._loss(at)[0], point), atol=1e-4
    )
