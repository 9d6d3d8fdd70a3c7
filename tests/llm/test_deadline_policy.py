"""The deadline policy's choices, on a made-up step whose times are easy to work out."""

import math
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from opperf_ml.step.deadlines import DeadlinePolicy

MS = 1000
DECODES = [(1, 100)] * 4  # A step of these takes 20.4 ms.
EFFICIENT_TOKENS = 4096


@dataclass
class LinearStep:
    """20 ms, and 0.1 ms a token. Past its largest graph, a step takes at least the eager floor."""

    graph_tokens: int = 0
    eager_floor_us: float = 0
    token_us: float = 100
    observations: int = 0
    speculative_tokens: int = 0
    graph_mode: str = "piecewise"

    @property
    def _deployment(self):
        return SimpleNamespace(capture_sizes=(self.graph_tokens,))

    def predict(self, batch, quantile=None):
        tokens = sum(new for new, _ in batch)
        time_us = 20 * MS + self.token_us * tokens if tokens else 0
        if tokens > self.graph_tokens:
            time_us = max(time_us, self.eager_floor_us)
        return time_us * (1.25 if quantile else 1)

    def _predict_packed(self, packed):
        return self.predict(zip(packed[::2], packed[1::2], strict=True))

    def max_tokens_within(self, budget_us, running, *, limit, cached, quantile):
        while limit and self.predict([*running, (limit, cached)], quantile) > budget_us:
            limit -= 1 + limit // 100
        return limit


@dataclass
class Engine:
    """Keeps the prompts' progress, as a policy's caller does."""

    step: LinearStep = field(default_factory=LinearStep)
    progress: dict = field(default_factory=dict)
    looked_up: list = field(default_factory=list)

    def start(self, **settings):
        self.policy = DeadlinePolicy(self.step, self.progress_of, **settings)
        return self

    def progress_of(self, key):
        self.looked_up.append(key)
        return self.progress[key]

    def add(self, key, tokens, ttft_ms=math.inf, arrival_ms=0, cached=0, has_seat=False):
        self.progress[key] = (tokens, cached, has_seat)
        self.policy.add(key, arrival_ms * MS, ttft_ms * MS)

    def choose(self, now_ms=0, paces=(), tokens=8192, seats=100, can_start=None):
        return self.policy.choose(
            now_ms * MS, DECODES, paces, tokens=tokens, seats=seats, can_start=can_start
        )

    def keys(self, **state):
        return [key for key, _ in self.choose(**state).chunks]


def pace(slack_ms, now_ms=0, tokens_made=100, tpot_ms=50):
    """One decoding request with so much slack."""
    return [((now_ms + slack_ms - tokens_made * tpot_ms) * MS, tokens_made, tpot_ms * MS)]


@pytest.fixture
def engine():
    return Engine().start()


def test_prompts_go_by_deadline_and_not_by_arrival(engine):
    engine.add("batch", 100)
    engine.add("slow", 100, ttft_ms=5000, arrival_ms=1)
    engine.add("quick", 100, ttft_ms=1000, arrival_ms=2)
    assert engine.keys(now_ms=2) == ["quick", "slow", "batch"]


def test_where_not_all_can_be_on_time_the_costliest_goes_last(engine):
    engine.add("long", 8000, ttft_ms=1000)
    for key in "abc":
        engine.add(key, 700, ttft_ms=1050)
    assert engine.keys() == ["a", "b", "c", "long"]


def test_a_prompt_that_is_mostly_cached_is_not_costly(engine):
    engine.add("long", 100, ttft_ms=1000, cached=7900)
    engine.add("short", 700, ttft_ms=1050)
    assert engine.keys() == ["long", "short"]


def test_a_late_prompt_gives_way_only_until_its_longest_wait_nears():
    engine = Engine().start(max_wait_us=10_000 * MS)
    engine.add("late", 2000, ttft_ms=1000)
    engine.add("fresh", 100, ttft_ms=5000, arrival_ms=4900)
    assert engine.keys(now_ms=5000) == ["fresh", "late"]
    assert engine.keys(now_ms=9500, paces=pace(0, now_ms=9500)) == ["late", "fresh"]


def test_a_target_above_the_longest_wait_is_kept():
    engine = Engine().start(max_wait_us=10_000 * MS)
    engine.add("patient", 2000, ttft_ms=600_000)
    assert engine.keys(now_ms=20_000, paces=pace(0, now_ms=20_000)) == []


def test_a_chunk_waits_for_its_slack_and_says_for_how_long(engine):
    engine.add("prompt", 1000, ttft_ms=5000)  # Its step takes 120.4 ms.
    waiting = engine.choose(paces=pace(40))
    assert not waiting.chunks
    assert waiting.idle_steps == math.ceil((120.4 - 40) / (50 - 20.4))
    assert engine.choose(paces=pace(120)).chunks == ()
    assert engine.choose(paces=pace(121)).chunks == [("prompt", 1000)]


def test_the_request_with_least_slack_decides_whatever_its_target(engine):
    engine.add("prompt", 1000, ttft_ms=5000)
    untargeted = [(0, 1, math.inf)]
    assert engine.keys(paces=pace(500, tpot_ms=30) + untargeted) == ["prompt"]
    assert engine.keys(paces=pace(500, tpot_ms=30) + pace(10, tpot_ms=200)) == []


@pytest.mark.parametrize("lost", [pace(0, tpot_ms=15), pace(-60_000)], ids=["target", "behind"])
def test_nobody_waits_for_a_request_that_cannot_meet_its_tpot(engine, lost):
    engine.add("prompt", 1000, ttft_ms=5000)
    assert engine.keys(paces=lost) == ["prompt"]


@pytest.mark.parametrize(("answer_tokens", "keys"), [(200, ["prompt"]), (4, [])])
def test_a_young_answer_borrows_slack_only_where_answers_are_long(engine, answer_tokens, keys):
    engine.add("prompt", 1000, ttft_ms=5000)
    young = pace(50, tokens_made=1)
    assert engine.keys(paces=young) == []
    for _ in range(50):
        engine.policy.note_answer(answer_tokens)
    assert engine.keys(paces=young) == keys


def test_an_urgent_prompt_goes_alone_if_company_would_make_it_late(engine):
    for number in range(20):
        engine.add(number, 5000)
    engine.add("urgent", 100, ttft_ms=200)
    assert engine.choose().chunks == [("urgent", 100)]


def test_steps_are_kept_short_once_requests_have_tight_targets(engine):
    engine.add("batch", 20_000)
    assert engine.choose().chunks == [("batch", EFFICIENT_TOKENS)]
    engine.add("interactive", 100, ttft_ms=300)
    engine.policy.remove("interactive")
    ((_, tokens),) = engine.choose().chunks
    assert 90 * MS < engine.step.predict([*DECODES, (tokens, 0)]) <= 100 * MS


def test_a_small_rest_is_not_left_behind(engine):
    engine.add("prompt", EFFICIENT_TOKENS + 100)
    assert engine.choose().chunks == [("prompt", EFFICIENT_TOKENS + 100)]


@pytest.mark.parametrize(("tokens", "chunk"), [(600, 512 - len(DECODES)), (1500, 1500)])
def test_a_step_stays_in_its_graph_unless_it_can_fill_the_eager_floor(tokens, chunk):
    engine = Engine(LinearStep(graph_tokens=512, eager_floor_us=160 * MS)).start()
    engine.add("prompt", tokens, ttft_ms=5000)
    assert engine.choose().chunks == [("prompt", chunk)]


def test_what_the_model_learns_changes_the_order(engine):
    engine.add("long", 3000, ttft_ms=1000)
    engine.add("short", 100, ttft_ms=1050)
    assert engine.keys()[0] == "long"
    engine.step.token_us *= 5
    engine.step.observations += 1
    assert engine.keys()[0] == "short"


def test_a_gap_that_leaves_no_room_is_given_up():
    engine = Engine().start(gap_us=21 * MS)
    engine.add("prompt", 1000)
    assert engine.choose()[:2] == ([("prompt", 1000)], True)


def test_a_prompt_that_is_cut_at_blocks_gets_one_if_none_fits_the_gap():
    engine = Engine().start(gap_us=50 * MS, align=1024)
    engine.add("prompt", 20_000)
    assert engine.choose()[:2] == ([("prompt", 1024)], False)


def test_a_preempted_answer_goes_first_and_waits_for_no_slack(engine):
    engine.add("fresh", 100, ttft_ms=1000)
    engine.progress["preempted"] = (2000, 0, False)
    engine.policy.resume("preempted")
    assert engine.keys(paces=pace(0))[0] == "preempted"


def test_no_prompt_takes_the_room_that_an_earlier_one_waits_for(engine):
    engine.add("large", 1000, ttft_ms=1000)
    engine.add("small", 10, ttft_ms=2000)
    engine.add("begun", 500, cached=500, has_seat=True)
    assert engine.keys(can_start=lambda key: key != "large") == ["begun"]


def test_a_deep_queue_is_not_walked_but_a_begun_prompt_in_it_is_found(engine):
    for number in range(1000):
        engine.add(number, 500, ttft_ms=2000)
    engine.add("begun", 500, cached=500, has_seat=True)
    engine.looked_up.clear()
    assert engine.keys(seats=0) == ["begun"]
    assert engine.keys()
    assert len(engine.looked_up) < 20


def test_a_removed_prompt_is_forgotten(engine):
    engine.add("prompt", 20_000, has_seat=True)
    engine.choose()
    for _ in range(2):
        engine.policy.remove("prompt")
    assert "prompt" not in engine.policy
    assert len(engine.policy) == 0
    assert not engine.choose().chunks


prompts = st.lists(
    st.fixed_dictionaries(
        {
            "tokens": st.integers(1, 20_000),
            "ttft_ms": st.sampled_from([1, 300, 2000, math.inf]),
            "arrival_ms": st.sampled_from([-100_000, -3000, 0]),
            "has_seat": st.booleans(),
        }
    ),
    min_size=1,
    max_size=8,
)


@given(
    prompts=prompts,
    budget=st.integers(1, 8192),
    seats=st.integers(0, 3),
    align=st.sampled_from([1, 128]),
    longest_chunk=st.sampled_from([None, 256]),
    gap_ms=st.sampled_from([10, 80, math.inf]),
    paces=st.sampled_from([[], pace(0), pace(200)]),
)
def test_a_choice_keeps_the_engines_limits(
    prompts, budget, seats, align, longest_chunk, gap_ms, paces
):
    engine = Engine(LinearStep(graph_tokens=512, eager_floor_us=160 * MS))
    engine.start(align=align, longest_chunk=longest_chunk, gap_us=gap_ms * MS)
    for key, prompt in enumerate(prompts):
        engine.add(key, **prompt)
    choice = engine.choose(paces=paces, tokens=budget, seats=seats)

    chunks = dict(choice.chunks)
    assert len(chunks) == len(choice.chunks)
    assert sum(chunks.values()) <= budget
    assert sum(not prompts[key]["has_seat"] for key in chunks) <= seats
    for key, tokens in chunks.items():
        assert 0 < tokens <= min(prompts[key]["tokens"], longest_chunk or budget)
        assert tokens in (prompts[key]["tokens"], budget) or tokens % align == 0
    if not choice.gave_target_up:
        batch = DECODES + [(tokens, 0) for tokens in chunks.values()]
        assert not chunks or engine.step.predict(batch, quantile=0.95) <= gap_ms * MS
    if not paces and (seats or any(prompt["has_seat"] for prompt in prompts)):
        assert chunks
