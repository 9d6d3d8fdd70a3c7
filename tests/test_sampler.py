import numpy as np
import pytest

from opperf_ml.bundle.directory import BundleDirectory
from opperf_ml.bundle.file import read_bundle
from opperf_ml.sampler import STRATEGIES, Sampler
from tests.made_up import CHIP, GEMM, gemm_rows, gemm_shapes, gemm_us, write_table

SHAPES = gemm_shapes(500)
every_strategy = pytest.mark.parametrize("strategy", STRATEGIES)


def spend(budget, latency=gemm_us, known=(), shapes=SHAPES, **options):
    sampler, chosen = Sampler(GEMM, CHIP, shapes, budget=budget, **options), list(known)
    for shape in known:
        sampler.tell(shape, latency(shape))
    while asked := sampler.ask(budget - len(chosen)):
        for shape in asked:
            sampler.tell(shape, latency(shape))
        chosen += asked
    return chosen, sampler


def keys(shapes):
    return [GEMM.key(shape) for shape in shapes]


@every_strategy
def test_the_budget_is_spent_on_distinct_shapes_the_same_way_each_time(strategy):
    first, again, other = (keys(spend(50, strategy=strategy, seed=seed)[0]) for seed in (0, 0, 1))
    assert len(set(first)) == 50
    assert first == again != other


@every_strategy
def test_resuming_offers_nothing_twice(strategy):
    earlier = spend(25, strategy=strategy)[0]
    assert len(set(keys(spend(60, known=earlier, strategy=strategy)[0]))) == 60


@every_strategy
def test_failures_and_a_short_list_end_cleanly(strategy):
    assert len(spend(45, lambda shape: None, strategy=strategy)[0]) == 45
    assert len(spend(50, shapes=SHAPES[:12], strategy=strategy)[0]) == 12


@every_strategy
@pytest.mark.parametrize("others", [100, 20, 0])
def test_last_resorts_are_offered_only_once_the_others_are_gone(strategy, others):
    chosen = keys(spend(50, strategy=strategy, last_resort=np.arange(len(SHAPES)) >= others)[0])
    assert len(set(chosen)) == 50
    assert set(chosen[:others]) <= set(keys(SHAPES[:others]))


def test_the_edges_of_the_range_are_measured():
    chosen, everything = GEMM.encode(spend(50)[0]), GEMM.encode(SHAPES)
    assert (chosen.min(axis=0) == everything.min(axis=0)).all()
    assert (chosen.max(axis=0) == everything.max(axis=0)).all()


def test_costly_shapes_are_chosen_less_when_time_is_the_budget():
    cost_s = [0.01 + gemm_us(shape) / 1e4 for shape in SHAPES]
    by_count, by_time = (
        np.median([gemm_us(s) for s in spend(60, cost_s=cost)[0][30:]]) for cost in (None, cost_s)
    )
    assert by_time < by_count


@every_strategy
def test_important_shapes_are_favoured(strategy):
    chosen = spend(50, strategy=strategy, importance=[30.0] * 50 + [1.0] * 450)[0]
    assert len(set(keys(chosen)) & set(keys(SHAPES[:50]))) >= 15


def test_the_fresh_error_follows_the_noise():
    def noisy(shape):
        return gemm_us(shape) * np.exp(np.random.default_rng(GEMM.key(shape)[:3]).normal(0, 0.3))

    assert spend(40)[1].fresh_error_pct() is None
    assert spend(100)[1].fresh_error_pct() < 12 < 20 < spend(100, noisy)[1].fresh_error_pct()


def replayed(run, table, home):
    out = home.with_suffix(".csv")
    options = "--budget", 60, "--strategy", "adaptive", "--out", out, "--home", home
    done = run("sample", "--op", "gemm", "--hardware", "910b2", "--replay", table, *options)
    assert done.status == 0, done.err
    return out


def chosen_sizes(path):
    return sorted(
        tuple(map(int, line.split(",")[:3])) for line in path.read_text().splitlines()[1:]
    )


def test_choices_depend_on_the_latencies_of_chosen_rows_only(run, tmp_path):
    rows = gemm_rows(400)
    first = chosen_sizes(
        replayed(run, write_table(tmp_path / "table.csv", rows), tmp_path / "first")
    )
    was_chosen = np.array([tuple(codes[:3]) in first for codes in rows.codes])
    scramble = np.random.default_rng(0).uniform(1, 5, len(rows))
    for name, changed, same in (("unchosen", ~was_chosen, True), ("chosen", was_chosen, False)):
        other = type(rows)(rows.codes, np.where(changed, scramble, 1) * rows.latency_us)
        again = chosen_sizes(
            replayed(run, write_table(tmp_path / f"{name}-table.csv", other), tmp_path / name)
        )
        assert (again == first) == same


def test_sampling_and_training_are_the_same_with_no_shipped_models(run, tmp_path, monkeypatch):
    table, results = write_table(tmp_path / "table.csv", gemm_rows(300)), []
    monkeypatch.setattr("opperf_ml.tracking.runs.record", lambda *_: None)
    for name in ("with", "without"):
        picked = replayed(run, table, tmp_path / name)
        trained = run(
            "train",
            "--op",
            "gemm",
            "--hardware",
            "910b2",
            "--data",
            picked,
            "--trials",
            1,
            "--home",
            tmp_path / name,
            "--json",
        ).json
        (layer,) = (
            read_bundle(tmp_path / name / "models" / "ascend-910b2" / "gemm.npz")
            .regimes["bf16"]
            .layers
        )
        results.append((picked.read_text(), trained["error"], layer.trees.leaves.tolist()))
        monkeypatch.setattr(
            BundleDirectory, "shipped", lambda: BundleDirectory(tmp_path / "removed")
        )
    assert results[0] == results[1]
