"""Which shapes the sampler offers, and what its choices may depend on."""

import csv

import numpy as np
import pytest

from opperf_ml.bundle.directory import BundleDirectory
from opperf_ml.bundle.file import read_bundle
from opperf_ml.data.rows import Rows
from opperf_ml.sampler import _STRATEGY_CLASSES, STRATEGIES, Sampler
from opperf_ml.sampling.strategy import Strategy
from tests.made_up import CHIP, GEMM, gemm_rows, gemm_shapes, gemm_us, write_table

SHAPES = gemm_shapes(500)
GEMM_ON_910B2 = ["--op", "gemm", "--hardware", "910b2"]
every_strategy = pytest.mark.parametrize("strategy", STRATEGIES)


def drive(sampler, count, latency_us=gemm_us):
    """Ask and tell until `count` shapes are measured or none is left, and return them."""
    chosen = []
    while asked := sampler.ask(count - len(chosen)):
        for shape in asked:
            sampler.tell(shape, latency_us(shape))
        chosen += asked
    return chosen


def spend(budget, latency_us=gemm_us, shapes=SHAPES, **options):
    """The shapes that a new sampler spends its budget on."""
    return drive(Sampler(GEMM, CHIP, shapes, budget=budget, **options), budget, latency_us)


def keys(shapes):
    return [GEMM.key(shape) for shape in shapes]


@every_strategy
def test_the_budget_is_spent_on_distinct_shapes_the_same_way_each_time(strategy):
    first = keys(spend(50, strategy=strategy, seed=0))
    assert len(set(first)) == 50
    assert keys(spend(50, strategy=strategy, seed=0)) == first
    assert keys(spend(50, strategy=strategy, seed=1)) != first


@every_strategy
def test_resuming_offers_nothing_twice(strategy):
    earlier = spend(25, strategy=strategy)
    resumed = Sampler(GEMM, CHIP, SHAPES, budget=60, strategy=strategy)
    for shape in earlier:
        resumed.tell(shape, gemm_us(shape))
    later = drive(resumed, 35)
    assert len(set(keys(earlier + later))) == 60


@every_strategy
def test_failures_and_a_short_list_end_cleanly(strategy):
    assert len(spend(45, latency_us=lambda shape: None, strategy=strategy)) == 45
    assert len(spend(50, shapes=SHAPES[:12], strategy=strategy)) == 12


@every_strategy
@pytest.mark.parametrize("others", [100, 20, 0])
def test_last_resorts_are_offered_only_once_the_others_are_gone(strategy, others):
    last_resort = np.arange(len(SHAPES)) >= others
    chosen = keys(spend(50, strategy=strategy, last_resort=last_resort))
    assert len(set(chosen)) == 50
    assert set(chosen[:others]) <= set(keys(SHAPES[:others]))


def test_a_new_strategy_needs_only_to_choose(monkeypatch):
    class DearestFirst(Strategy):
        def choose(self, most):
            pool = self.candidates.pool()
            return [pool.places[pool.is_open][pool.cost[pool.is_open].argmax()]]

    monkeypatch.setitem(_STRATEGY_CLASSES, "dearest", DearestFirst)
    chosen = spend(3, strategy="dearest", cost_s=range(1, len(SHAPES) + 1))
    assert chosen == [SHAPES[-1], SHAPES[-2], SHAPES[-3]]


def test_the_edges_of_the_range_are_measured():
    chosen = GEMM.encode(spend(50))
    everything = GEMM.encode(SHAPES)
    assert (chosen.min(axis=0) == everything.min(axis=0)).all()
    assert (chosen.max(axis=0) == everything.max(axis=0)).all()


def test_costly_shapes_are_chosen_less_when_time_is_the_budget():
    def later_median_us(cost_s):
        return np.median([gemm_us(shape) for shape in spend(60, cost_s=cost_s)[30:]])

    cost_s = [0.01 + gemm_us(shape) / 1e4 for shape in SHAPES]
    assert later_median_us(cost_s) < later_median_us(cost_s=None)


@every_strategy
def test_important_shapes_are_favoured(strategy):
    chosen = spend(50, strategy=strategy, importance=[30.0] * 50 + [1.0] * 450)
    assert len(set(keys(chosen)) & set(keys(SHAPES[:50]))) >= 15


def test_the_fresh_error_follows_the_noise():
    def noisy_us(shape):
        rng = np.random.default_rng([shape["m"], shape["n"], shape["k"]])
        return gemm_us(shape) * np.exp(rng.normal(0, 0.3))

    def fresh_error_pct(budget, latency_us):
        sampler = Sampler(GEMM, CHIP, SHAPES, budget=budget)
        drive(sampler, budget, latency_us)
        return sampler.fresh_error_pct()

    assert fresh_error_pct(40, gemm_us) is None
    assert fresh_error_pct(100, gemm_us) < 12
    assert fresh_error_pct(100, noisy_us) > 20


def replay(run, rows, home):
    """Sample from these rows in place of a device, and return the file of the chosen ones."""
    table = write_table(home.with_suffix(".table.csv"), rows)
    out = home.with_suffix(".chosen.csv")
    words = ["sample", *GEMM_ON_910B2, "--replay", table, "--out", out, "--home", home]
    outcome = run(*words, "--budget", 60, "--strategy", "adaptive")
    assert outcome.status == 0, outcome.err
    return out


def sizes_of(shape):
    return tuple(int(shape[name]) for name in GEMM.required)


def test_choices_depend_on_the_latencies_of_chosen_rows_only(run, tmp_path):
    rows = gemm_rows(400)
    scrambled_us = np.random.default_rng(0).uniform(1, 5, len(rows)) * rows.latency_us

    def chosen_sizes(name, is_scrambled):
        latency_us = np.where(is_scrambled, scrambled_us, rows.latency_us)
        with open(replay(run, Rows(rows.codes, latency_us), tmp_path / name)) as file:
            return sorted(map(sizes_of, csv.DictReader(file)))

    first = chosen_sizes("first", is_scrambled=False)
    was_chosen = np.array([sizes_of(GEMM.decode(codes)) in first for codes in rows.codes])
    assert chosen_sizes("unchosen", is_scrambled=~was_chosen) == first
    assert chosen_sizes("chosen", is_scrambled=was_chosen) != first


def test_sampling_and_training_are_the_same_with_no_shipped_models(
    run, tmp_path, monkeypatch, untracked
):
    def sample_and_train(home):
        chosen = replay(run, gemm_rows(300), home)
        words = ["train", *GEMM_ON_910B2, "--data", chosen, "--trials", 1, "--home", home]
        trained = run(*words, "--json").json
        bundle = read_bundle(home / "models" / "ascend-910b2" / "gemm.npz")
        (layer,) = bundle.regimes["bf16"].layers
        return chosen.read_text(), trained["error"], layer.trees.leaves.tolist()

    with_shipped = sample_and_train(tmp_path / "with")
    monkeypatch.setattr(BundleDirectory, "shipped", lambda: BundleDirectory(tmp_path / "removed"))
    assert sample_and_train(tmp_path / "without") == with_shipped
