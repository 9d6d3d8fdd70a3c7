"""`ReplicaModel`: its forecasts, what it learns, and the example of a router."""

import copy
import math
import pickle
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from examples import router as example
from opperf_ml import ReplicaModel, ShapeError, StepModel, UsageError
from opperf_ml.core.fields import LARGEST_SIZE
from opperf_ml.simulation.delays import NO_DELAY
from opperf_ml.simulation.scenario import Scenario

DECODES = [(1, 1535)] * 32
BUSY = {"running": DECODES, "waiting": [800, 12_000]}


@pytest.fixture
def step(make):
    return make(engine="vllm")


def times(answer):
    return answer.ttft_us, answer.tpot_us, answer.delay_us


def with_cache_of(step, tokens):
    memory = step.memory()
    return replace(memory, kv_bytes=tokens * memory.kv_bytes_per_token)


def test_on_an_idle_replica_the_times_are_those_of_its_steps(step):
    answer = ReplicaModel(step).forecast(3000, cached=1024)
    assert times(answer) == (step.predict([(1976, 1024)]), step.predict([(1, 3000)]), 0)
    assert answer.assumptions == ()


def test_a_wholly_cached_prompt_still_computes_its_last_token(step):
    assert ReplicaModel(step).forecast(3000, cached=3000).ttft_us == step.predict([(1, 2999)])


@pytest.mark.parametrize(("is_async", "steps_missed"), [(False, 0.5), (True, 1.5)])
def test_a_prompt_waits_for_the_steps_already_chosen_and_delays_the_decodes(
    step, is_async, steps_missed
):
    answer = ReplicaModel(step, async_scheduling=is_async).forecast(2000, running=DECODES)
    decode_us = step.predict(DECODES)
    mixed_us = step.predict([*DECODES, (2000, 0)])
    assert answer.ttft_us == pytest.approx(steps_missed * decode_us + mixed_us)
    assert answer.tpot_us == pytest.approx(step.predict([*DECODES, (1, 2000)]))
    assert answer.delay_us == pytest.approx(mixed_us - decode_us)


def test_under_sglang_the_decodes_wait_for_the_whole_prompt(make):
    step = make(engine="sglang")
    answer = ReplicaModel(step).forecast(2000, running=DECODES)
    assert answer.delay_us == pytest.approx(step.predict([(2000, 0)]))


def test_a_long_prompt_takes_the_sum_of_its_chunks(step):
    chunks_us = sum(step.predict([(512, 512 * place)]) for place in range(128))
    answer = ReplicaModel(step, max_batch_tokens=512).forecast(512 * 128)
    assert answer.ttft_us == pytest.approx(chunks_us, rel=0.03)


@pytest.mark.parametrize(
    ("deployment", "limits"),
    [
        ({"engine": "vllm"}, {"max_batch_tokens": 2048}),
        ({"engine": "vllm"}, {"max_batch_tokens": 8192, "chunked_prefill": False}),
        ({"engine": "sglang"}, {"max_batch_tokens": 2048}),
        ({"engine": "vllm", "pp": 3}, {"max_batch_tokens": 2048}),
    ],
    ids=["chunks", "whole prompts", "sglang", "pipeline"],
)
@pytest.mark.parametrize("later_ms", [0, 100])
def test_the_ttft_is_what_a_simulated_replica_then_gives(make, deployment, limits, later_ms):
    step = make(**deployment)
    waiting = [7000, 300, 6000]
    log = {
        "arrival_ms": [0] * 16 + [3000] * 3 + [3000 + later_ms],
        "input_tokens": [1000] * 16 + waiting + [3000],
        "output_tokens": [3000] * 16 + [300] * 4,
    }
    fleet, traffic = Scenario(step, arrivals=log, **limits).build()
    ttft_us = replace(fleet, front_end=NO_DELAY).serve(traffic).requests.ttft_us[-1]
    answer = ReplicaModel(step, **limits).forecast(
        3000, running=[(1, 1300)] * 16, waiting=waiting, elapsed_us=1000 * later_ms
    )
    assert answer.ttft_us == pytest.approx(ttft_us, rel=0.15)


def test_a_prompt_that_has_begun_may_be_given_as_running_or_as_waiting(step):
    replica = ReplicaModel(step)
    begun = replica.forecast(500, running=[(9000, 4000), *DECODES])
    assert begun == replica.forecast(500, running=DECODES, waiting=[(9000, 4000)])
    assert begun.ttft_us > 3 * replica.forecast(500, running=DECODES).ttft_us


def test_prompts_that_must_have_ended_by_now_cost_no_wait(step):
    replica = ReplicaModel(step)
    overdue = replica.forecast(500, waiting=[9000], elapsed_us=60e6)
    assert overdue.ttft_us == pytest.approx(step.predict([(1, 9000), (500, 0)]))


def test_accepted_drafts_shorten_the_tpot(make):
    step = make(engine="vllm", speculative_tokens=2)
    never = ReplicaModel(step).forecast(500, running=DECODES)
    often = ReplicaModel(step, accept_length=2.5).forecast(500, running=DECODES)
    assert never.tpot_us == step.predict([(3, 1535)] * 32 + [(3, 500)])
    assert often.tpot_us == pytest.approx(never.tpot_us / 2.5)


def test_a_launch_line_gives_the_limits():
    line = f"vllm serve {example.CONFIG} --max-num-seqs 32 --max-num-batched-tokens 1024"
    replica = ReplicaModel(StepModel.from_command(line, "ascend-910b2"))
    assert "max_batch_tokens=1024, max_requests=32" in repr(replica)


def test_without_a_seat_it_waits_for_a_request_to_end_and_says_so(step):
    with_room = ReplicaModel(step).forecast(500, running=DECODES)
    full = ReplicaModel(step, max_requests=32, output_tokens=640).forecast(500, running=DECODES)
    assert full.ttft_us - with_room.ttft_us == pytest.approx(20 * step.predict(DECODES), rel=0.05)
    assert "all 32 seats are taken" in full.assumptions[0]


def test_a_full_cache_is_added_up_unless_the_engine_reports_it(step):
    replica = ReplicaModel(step, memory=with_cache_of(step, 50_000))
    assert "the KV cache is full" in replica.forecast(3000, running=DECODES).assumptions[0]
    assert replica.forecast(3000, running=DECODES, kv_share=0.5).assumptions == ()
    assert "longer than the whole KV cache" in replica.forecast(60_000).assumptions[0]


def test_any_valid_view_gets_finite_times(step):
    lengths = st.integers(1, 20_000) | st.just(LARGEST_SIZE // 2)
    pairs = st.tuples(st.just(1) | lengths, st.just(0) | lengths)
    replicas = [
        ReplicaModel(step),
        ReplicaModel(step, max_batch_tokens=16, max_requests=2),
        ReplicaModel(step, chunked_prefill=False, memory=with_cache_of(step, 5000)),
    ]

    @given(
        replica=st.sampled_from(replicas),
        prompt_tokens=lengths,
        running=st.lists(pairs, max_size=20),
        waiting=st.lists(lengths | pairs, max_size=5),
        elapsed_us=st.floats(0, 1e9),
        kv_share=st.none() | st.floats(0, 1),
    )
    def check(replica, prompt_tokens, **view):
        answer = replica.forecast(prompt_tokens, **view)
        assert 0 < answer.ttft_us < math.inf
        assert 0 < answer.tpot_us < math.inf
        assert 0 <= answer.delay_us < math.inf

    check()


def test_arrays_and_generators_serve_as_lists_do(step):
    replica = ReplicaModel(step)
    expected = replica.forecast(3000, **BUSY)
    arrays = {name: np.array(requests) for name, requests in BUSY.items()}
    assert replica.forecast(np.int64(3000), **arrays) == expected
    assert replica.forecast(3000, **{name: iter(BUSY[name]) for name in BUSY}) == expected


@pytest.mark.parametrize(
    ("keywords", "error", "words"),
    [
        ({"prompt_tokens": 0}, ShapeError, "prompt_tokens"),
        ({"prompt_tokens": 2.5}, ShapeError, "prompt_tokens"),
        ({"cached": 501}, ShapeError, "`cached=` is 501"),
        ({"running": 32}, ShapeError, "an entry for each request"),
        ({"running": [1535]}, ShapeError, "in `running=`"),
        ({"running": [(1, -1)]}, ShapeError, "in `running=`"),
        ({"waiting": [0]}, ShapeError, "in `waiting=`"),
        ({"waiting": "800"}, ShapeError, "an entry for each request"),
        ({"elapsed_us": -1}, UsageError, "`elapsed_us=`"),
        ({"elapsed_us": math.nan}, UsageError, "`elapsed_us=`"),
        ({"kv_share": 80}, UsageError, "from 0 to 1"),
        ({"quantile": 90}, UsageError, "quantile"),
    ],
)
def test_a_mistaken_view_is_refused_by_name(step, keywords, error, words):
    with pytest.raises(error, match=words):
        ReplicaModel(step).forecast(**{"prompt_tokens": 500} | keywords)


@pytest.mark.parametrize(
    "keywords",
    [{"max_requests": 0}, {"output_tokens": 0}, {"memory": 2**30}, {"accept_length": 2}],
    ids=str,
)
def test_a_mistaken_limit_is_refused_by_name(step, keywords):
    with pytest.raises(UsageError, match=next(iter(keywords))):
        ReplicaModel(step, **keywords)


def test_every_time_rises_with_the_quantile(step):
    replica = ReplicaModel(step)
    low, usual, high = (
        np.array(times(replica.forecast(3000, **BUSY, quantile=level)))
        for level in (0.1, None, 0.9)
    )
    assert (low < usual).all()
    assert (usual < high).all()


def views(count, seed):
    rng = random.Random(seed)
    for _ in range(count):
        yield {
            "prompt_tokens": rng.choice((100, 500, 2000, 9000)),
            "running": DECODES[: rng.randint(0, 32)],
            "waiting": [rng.randint(100, 9000) for _ in range(rng.randint(0, 2))],
        }


class SlowServer:
    """Made-up times: slower steps than predicted, a wait in front of them, and noise."""

    def __init__(self, step, slowdown=1.4, noise=0.0):
        self._unlearned = ReplicaModel(step)
        self._slowdown = slowdown
        self._noise = noise
        self._rng = random.Random(0)

    def measure(self, view):
        answer = self._unlearned.forecast(**view)
        factor = self._slowdown * self._rng.lognormvariate(0, self._noise)
        return {"ttft_us": factor * answer.ttft_us + 40_000, "tpot_us": 2 * factor * answer.tpot_us}

    def teach(self, replica, count):
        for view in views(count, seed=0):
            replica.observe(replica.forecast(**view), **self.measure(view))


def test_it_learns_slower_steps_and_a_wait_in_front_of_them(step):
    replica = ReplicaModel(step)
    server = SlowServer(step)
    delay_us = replica.forecast(3000, **BUSY).delay_us
    server.teach(replica, 150)
    for view in views(20, seed=1):
        answer = replica.forecast(**view)
        measured = server.measure(view)
        assert answer.ttft_us == pytest.approx(measured["ttft_us"], rel=0.07)
        assert answer.tpot_us == pytest.approx(measured["tpot_us"], rel=0.02)
    assert replica.forecast(3000, **BUSY).delay_us == pytest.approx(1.4 * delay_us, rel=0.1)


def test_its_quantiles_come_to_hold_their_share(step):
    replica = ReplicaModel(step)
    server = SlowServer(step, noise=0.3)
    server.teach(replica, 400)
    are_under = []
    for view in views(400, seed=1):
        answer = replica.forecast(**view, quantile=0.9)
        measured = server.measure(view)
        are_under.append([measured[name] <= getattr(answer, name) for name in measured])
    assert np.mean(are_under, axis=0) == pytest.approx([0.9, 0.9], abs=0.06)


@pytest.mark.parametrize("quantile", [None, 0.9])
@pytest.mark.parametrize(("taught", "other"), [("ttft_us", "tpot_us"), ("tpot_us", "ttft_us")])
def test_learning_one_time_disturbs_neither_the_other_nor_the_steps(step, taught, other, quantile):
    replica = ReplicaModel(step)
    view = {**BUSY, "elapsed_us": 50_000, "quantile": quantile}
    before = replica.forecast(3000, **view)
    for _ in range(30):
        replica.observe(before, **{taught: 3 * getattr(before, taught)})
    after = replica.forecast(3000, **view)
    assert getattr(after, taught) > 2 * getattr(before, taught)
    assert getattr(after, other) == getattr(before, other)
    assert step.observations == 0


def test_answers_that_were_out_at_once_do_not_overshoot(step):
    replica = ReplicaModel(step)
    answers = [replica.forecast(3000, **BUSY, quantile=0.99) for _ in range(100)]
    measured_us = 2 * replica.forecast(3000, **BUSY).ttft_us
    for answer in answers:
        replica.observe(answer, ttft_us=measured_us)
    assert replica.forecast(3000, **BUSY).ttft_us == pytest.approx(measured_us, rel=0.02)


def test_one_stall_moves_it_little_and_a_lasting_change_is_followed(step):
    replica = ReplicaModel(step)
    SlowServer(step).teach(replica, 100)
    answer = replica.forecast(3000, **BUSY)
    replica.observe(answer, ttft_us=100 * answer.ttft_us)
    assert replica.forecast(3000, **BUSY).ttft_us == pytest.approx(answer.ttft_us, rel=0.05)
    slower = SlowServer(step, slowdown=4)
    slower.teach(replica, 40)
    measured_us = slower.measure({"prompt_tokens": 3000, **BUSY})["ttft_us"]
    assert replica.forecast(3000, **BUSY).ttft_us == pytest.approx(measured_us, rel=0.15)


def test_waits_on_a_full_replica_are_learned_apart(step):
    replica = ReplicaModel(step, max_requests=32)
    with_room = replica.forecast(500, running=DECODES[:8])
    full = replica.forecast(500, running=DECODES)
    for _ in range(30):
        replica.observe(full, ttft_us=5 * full.ttft_us)
    assert replica.forecast(500, running=DECODES).ttft_us > 4 * full.ttft_us
    assert replica.forecast(500, running=DECODES[:8]) == with_room


@pytest.mark.parametrize(
    "measured",
    [{}, {"ttft_us": 0}, {"ttft_us": math.nan}, {"ttft_us": 1e6, "tpot_us": -1}, {"tpot_us": "9"}],
    ids=str,
)
def test_a_mistaken_measurement_is_refused_and_nothing_is_learned(step, measured):
    replica = ReplicaModel(step)
    answer = replica.forecast(3000, **BUSY)
    with pytest.raises(UsageError, match=r"ttft_us|tpot_us"):
        replica.observe(answer, **measured)
    assert replica.forecast(3000, **BUSY) == answer


def test_a_time_in_milliseconds_is_ignored_with_a_warning(step):
    replica = ReplicaModel(step)
    answer = replica.forecast(3000, **BUSY)
    with pytest.warns(RuntimeWarning, match="Is it in microseconds"):
        replica.observe(answer, ttft_us=answer.ttft_us / 1000)
    assert replica.forecast(3000, **BUSY) == answer


def test_threads_lose_no_measurement_and_copies_keep_what_was_learned(step):
    shared = ReplicaModel(step)
    alone = ReplicaModel(step)
    answer = shared.forecast(3000, **BUSY)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda _: shared.observe(answer, ttft_us=2e6), range(200)))
    for _ in range(200):
        alone.observe(answer, ttft_us=2e6)
    for replica in (shared, copy.copy(shared), pickle.loads(pickle.dumps(shared))):
        assert replica.forecast(3000, **BUSY) == alone.forecast(3000, **BUSY)


def test_the_example_keeps_a_long_prompt_and_the_chats_apart(capsys):
    example.main()
    chosen = [line.split(" go to ")[1][0] for line in capsys.readouterr().out.splitlines()]
    assert chosen == ["A", "B", "A", "A"]


def test_the_example_learns_to_avoid_a_slow_replica(step):
    router = example.Router({name: ReplicaModel(step) for name in "AB"}, 2e6, 50_000)
    prompt_us = step.predict([(1000, 0)])
    chosen = []
    for sent_us in range(0, 50_000_000, 10_000_000):
        stream = router.route(1000, sent_us)
        slowdown = 3 if stream.replica == "A" else 1
        for token in range(3):
            router.on_token(stream, sent_us + slowdown * (prompt_us + 10_000 * token))
        router.on_end(stream)
        chosen.append(stream.replica)
    assert chosen == ["A", "B", "B", "B", "B"]
    assert router.streams == {"A": [], "B": []}
