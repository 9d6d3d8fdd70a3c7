import math
import random

import numpy as np
import pytest

from opperf_ml import OpperfError
from tests.llm.configs import ARCHITECTURES

RUNNING = ([], [(1, 1500)] * 40, [(1, 300), (3, 9000), (60, 20_000), (700, 100)])


def times_by_chunk(step, running, limit, cached, align, quantile):
    chunks = sorted({*range(align, limit + 1, align), limit})
    return np.array(chunks), np.array(
        [step.predict([*running, (n, cached)], quantile=quantile) for n in chunks]
    )


def teach_a_jagged_correction(step, rng):
    for _ in range(80):
        batch = [(1, 1000)] * rng.randint(1, 30) + [(2 ** rng.randint(0, 12), 0)]
        slow = 2.5 if 128 <= batch[-1][0] <= 256 else 0.6
        step.observe(
            batch,
            slow * sum(p.time_us for p in step.breakdown(batch) if p.op) * rng.uniform(0.97, 1.03),
        )


@pytest.mark.parametrize("observed", [False, True])
@pytest.mark.parametrize(("hardware", "engine"), [("ascend-910-9392", "vllm"), ("h100-sxm", None)])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_search_agrees_with_trying_every_chunk(make, name, hardware, engine, observed):
    step = make(name, hardware, engine=engine)
    rng = random.Random(name)
    falls = 0
    if observed:
        teach_a_jagged_correction(step, rng)
    for running in RUNNING:
        for limit, align in ((1500, 1), (20_000, 16), (3000, 128)):
            cached = rng.choice((0, 900, 60_000))
            quantile = rng.choice((None, 0.2, 0.9, 0.93))
            chunks, times = times_by_chunk(step, running, limit, cached, align, quantile)
            falls += (np.diff(times) < 0).sum()
            met = [*rng.choices(times, k=12), *times[:10], times.min(), times.max()]
            for budget in (*met, *np.nextafter(met, 0)):
                found = step.max_tokens_within(
                    budget, running, limit=limit, cached=cached, align=align, quantile=quantile
                )
                assert found == chunks[times <= budget].max(initial=0)
    assert falls or not observed, (
        "time never fell with more tokens, so a bisection would have passed too"
    )


def test_the_search_allows_for_other_ranks_and_draft_tokens(make):
    step = make("moe", ep=8, engine="vllm", speculative_tokens=2)
    running = [(3, 900)] * 20
    others = [[(3, 5000)] * 60, [(700, 0)]]
    times = np.array([step.predict([*running, (n, 64)], others=others) for n in range(1, 2001)])
    for budget in times[::97]:
        found = step.max_tokens_within(budget, running, limit=2000, cached=64, others=others)
        assert found == 1 + np.flatnonzero(times <= budget).max()


def test_an_unaligned_limit_is_a_candidate(make):
    assert make().max_tokens_within(math.inf, limit=3000, align=128) == 3000
    assert make().max_tokens_within(1e9, limit=100, align=128) == 100


@pytest.mark.parametrize("budget", [0, -1, -math.inf, 1e-300, np.float32(1)])
def test_nothing_fits_a_spent_budget(make, budget):
    found = make().max_tokens_within(budget, [(1, 10)], limit=np.int64(3000))
    assert (found, type(found)) == (0, int)


def test_the_limit_may_be_nothing_or_boundless(make):
    step = make()
    assert step.max_tokens_within(1e9, limit=0) == 0
    assert (
        step.max_tokens_within(30_000, limit=2**63 - 1)
        == step.max_tokens_within(30_000, limit=100_000)
        > 0
    )


@pytest.mark.parametrize(
    "bad",
    [
        {"budget_us": math.nan},
        {"budget_us": "5"},
        {"limit": -1},
        {"align": 0},
        {"cached": 0.5},
        {"quantile": 1},
    ],
)
def test_a_bad_argument_is_named(make, bad):
    with pytest.raises(OpperfError, match=f"{next(iter(bad))} is"):
        make().max_tokens_within(**{"budget_us": 1e4, "limit": 100, **bad})
