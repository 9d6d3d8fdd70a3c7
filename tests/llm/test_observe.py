import json
import math
import random
from pathlib import Path

import numpy as np
import pytest

from opperf_ml import BundleError, UsageError

SAVED = Path(__file__).parent / "fixtures" / "correction-v1.json"


def traffic(count, seed=0):
    rng = random.Random(seed)
    prompts = (
        [(rng.randint(1, 2 ** rng.randint(5, 12)), 0)] * rng.randint(0, 1) for _ in range(count)
    )
    return [[(1, rng.randint(100, 4000))] * rng.randint(1, 100) + prompt for prompt in prompts]


def teach(step, truth, count, noise=0.02, seed=0):
    rng = random.Random(seed)
    for batch in traffic(count, seed):
        step.observe(batch, truth(batch) * rng.lognormvariate(0, noise))


def ratios(step, truth, quantile=None):
    return np.array(
        [step.predict(batch, quantile=quantile) / truth(batch) for batch in traffic(200, seed=99)]
    )


def error(step, truth):
    return np.abs(ratios(step, truth) - 1).mean()


@pytest.fixture
def engine(make):
    operators = make()
    return lambda batch: 1.3 * operators.predict(batch) + 2000


def test_overhead_and_bias_are_learned(make, engine):
    step = make()
    assert error(step, engine) > 0.3
    teach(step, engine, 100)
    assert error(step, engine) < 0.015
    *_, learned = parts = step.breakdown([(1, 500)])
    assert (learned.source, step.observations) == ("observed", 100)
    assert sum(part.time_us for part in parts) == pytest.approx(step.predict([(1, 500)]))


def test_quantiles_come_from_the_residuals(make, engine):
    step = make()
    teach(step, engine, 600, noise=0.05)
    for level, deviations in ((0.1, -1.28), (0.9, 1.28)):
        margin = ratios(step, step.predict, level).mean()
        assert margin == pytest.approx(math.exp(0.05 * deviations), abs=0.015)


@pytest.mark.parametrize("factor", [1e-6, 0.5, 2, 30, 1e12])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_an_outlier_is_shrugged_off(make, engine, factor):
    # A step within a factor of 4 may be the start of a real change, so it moves the pace as far
    # as one that just surprises would (measured: 3.3%). Any other is a stall (measured: 0.03%).
    tolerance = 0.04 if 1 / 4 < factor < 4 else 0.02
    step = make()
    teach(step, engine, 200)
    before = ratios(step, engine), ratios(step, engine, 0.9)
    step.observe([(1, 1000)] * 30, factor * engine([(1, 1000)] * 30))
    assert ratios(step, engine) == pytest.approx(before[0], rel=tolerance)
    assert ratios(step, engine, 0.9) == pytest.approx(before[1], rel=tolerance)


def test_a_warm_up_step_teaches_nothing(make):
    step = make()
    batch = [(512, 0)]
    step.observe(batch, 30 * step.predict(batch))
    assert step.predict(batch) == make().predict(batch)


@pytest.mark.parametrize(("factor", "steps"), [(1.5, 30), (0.6, 30), (1.04, 150)])
def test_drift_is_followed(make, engine, factor, steps):
    step = make()
    teach(step, engine, 500)
    teach(step, lambda batch: factor * engine(batch), steps, seed=1)
    assert error(step, lambda batch: factor * engine(batch)) < 0.02


@pytest.mark.parametrize("level_us", [2_000, 99_000, 5e6])
def test_any_steady_level_is_learned(make, level_us):
    step = make()
    batch = [(1, 500)] * 4
    for _ in range(30):
        step.observe(batch, level_us)
    assert [step.predict(batch), step.predict(batch, quantile=0.99)] == pytest.approx(
        [level_us] * 2, rel=0.1
    )


def test_an_eager_floor_is_learned(make, engine):
    def floored(batch):
        return max(engine(batch), 200_000 if max(batch)[0] > 1 else 0)

    step = make()
    teach(step, floored, 300)
    assert error(step, floored) < 0.04


def test_slow_warm_up_steps_are_soon_forgotten(make, engine):
    step = make()
    running = [(1, 1000)] * 10
    teach(step, lambda batch: 100 * engine(batch), 3)
    teach(step, engine, 17, seed=1)
    assert (
        500
        < step.max_tokens_within(engine([*running, (1000, 0)]), running, limit=8192, quantile=0.9)
        < 1200
    )


def test_milliseconds_are_noticed_and_ignored(make, engine):
    step = make()
    teach(step, engine, 50)
    before = ratios(step, engine)
    with pytest.warns(RuntimeWarning, match="microseconds"):
        teach(step, lambda batch: engine(batch) / 1000, 30)
    assert (ratios(step, engine) == before).all()


def test_rare_noisy_mixed_steps_have_quantiles_of_their_own(make, engine):
    step = make()
    rng = random.Random(0)
    covered = []
    for number in range(4000):
        batch = [(1, rng.randint(100, 4000))] * 20 + [(rng.randint(100, 900), 0)] * (
            number % 10 == 0
        )
        measured_us = engine(batch) * rng.lognormvariate(0, 0.01 if number % 10 else 0.15)
        covered += [] if number % 10 else [measured_us <= step.predict(batch, quantile=0.95)]
        step.observe(batch, measured_us)
    assert 0.9 < np.mean(covered) < 0.99


def test_more_cache_is_never_learned_to_be_faster(make):
    step = make()
    operators = make().predict
    rng = random.Random(0)
    for _ in range(500):
        batch = [(1, rng.randint(500, 16_000))] * 64
        step.observe(batch, 2 * operators([(1, 4000)] * 64) - 0.2 * batch[0][1])
    assert step.predict([(1, 16_000)] * 64) > step.predict([(1, 500)] * 64)


@pytest.mark.parametrize("measured", [0, -1.0, math.nan, math.inf, None, "12"])
def test_a_bad_measurement_is_refused_and_changes_nothing(make, measured):
    step = make()
    with pytest.raises(UsageError, match="measured_us"):
        step.observe([(1, 1)], measured)
    assert step.observations == 0


def test_a_saved_correction_goes_on_as_if_never_stopped(make, engine, tmp_path):
    step = make()
    restored = make()
    teach(step, engine, 60)
    step.save_correction(tmp_path / "new" / "correction.json")
    restored.load_correction(tmp_path / "new" / "correction.json")
    for each in (step, restored):
        teach(each, engine, 10, seed=1)
    assert ratios(restored, engine, 0.9) == pytest.approx(ratios(step, engine, 0.9), rel=1e-9)


def test_version_1_still_loads(make):
    """The file was taught that steps take 1.5 times their prediction, and 2 ms more."""
    step = make()
    step.load_correction(SAVED)
    assert step.observations == 40
    assert error(step, lambda batch: 1.5 * make().predict(batch) + 2000) < 0.03


def test_version_2_still_loads(make):
    """Taught likewise."""
    step = make()
    step.load_correction(SAVED.with_name("correction-v2.json"))
    assert step.observations == 100
    assert error(step, lambda batch: 1.5 * make().predict(batch) + 2000) < 0.03


def test_another_deployments_correction_is_refused(make):
    with pytest.raises(BundleError, match=r"learned with hardware 'ascend-910b2'.*'h100-sxm'"):
        make(hardware="h100-sxm").load_correction(SAVED)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 4}, "upgrade"),
        ({"format": "other"}, "not a saved step correction"),
        ({"state": [1.0]}, "wrong length"),
        ({"residuals": [math.nan]}, "finite"),
        ({"noise": -1}, "positive"),
        ({"learned_for": {}}, "damaged"),
        ({"run": None}, "cannot read"),
    ],
)
def test_a_damaged_file_is_refused_and_loses_nothing(make, tmp_path, change, message):
    (tmp_path / "bad.json").write_text(json.dumps({**json.loads(SAVED.read_text()), **change}))
    step = make()
    step.observe([(1, 1)], 3000)
    with pytest.raises(BundleError, match=message):
        step.load_correction(tmp_path / "bad.json")
    assert step.observations == 1


def places_of_numbers(node):
    """Each number's container and key. Of a long list, a few stand for all."""
    keys = list(node) if isinstance(node, dict) else range(0, len(node), len(node) // 6 + 1)
    for key in keys:
        if isinstance(node[key], dict | list):
            yield from places_of_numbers(node[key])
        elif isinstance(node[key], int | float):
            yield node, key


@pytest.mark.filterwarnings("ignore:steps are over")
@pytest.mark.parametrize(("version", "engine_name"), [(1, None), (2, None), (3, "vllm")])
def test_any_damage_is_refused_or_harmless(make, tmp_path, version, engine_name):
    contents = json.loads(SAVED.with_name(f"correction-v{version}.json").read_text())
    batches = traffic(6)
    times_us = [make(engine=engine_name).predict(batch) for batch in batches]
    loaded = 0
    for node, key in list(places_of_numbers(contents)):
        sound = node[key]
        for node[key] in (-1e300, -50, 0, 1e-300, 50, 9e4, 1e300, math.nan):
            (tmp_path / "damaged.json").write_text(json.dumps(contents))
            step = make(engine=engine_name)
            try:
                step.load_correction(tmp_path / "damaged.json")
            except BundleError:
                continue
            loaded += 1
            for batch, time_us in zip(batches, times_us, strict=True):
                step.observe(batch, time_us)
                assert 0 < step.predict(batch, quantile=0.99) < math.inf, (key, node[key])
        node[key] = sound
    assert loaded


def test_a_covariance_that_cannot_be_one_is_refused(make, tmp_path):
    """Its variances are all positive, so it once loaded, and `observe` then failed."""
    contents = json.loads(SAVED.with_name("correction-v2.json").read_text())
    contents["covariance"][1] = -1e9
    (tmp_path / "bad.json").write_text(json.dumps(contents))
    with pytest.raises(BundleError, match="negative variance"):
        make().load_correction(tmp_path / "bad.json")
