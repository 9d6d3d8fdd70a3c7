"""StepModel inside someone else's process."""

import copy
import json
import multiprocessing
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
from numba.core import event

from opperf_ml import HardwareError, StepModel
from tests.llm.configs import DENSE

BATCH = [(1, 1000)] * 20 + [(4, 300), (700, 50)]


def exercise(step):
    step.observe(BATCH, 20_000)
    return step.predict(BATCH, quantile=0.9), step.max_tokens_within(
        30_000, BATCH, limit=9000, quantile=0.9
    )


def test_nothing_is_compiled_and_no_thread_starts_after_loading():
    threads = threading.active_count()
    step = StepModel(DENSE)
    with event.install_recorder("numba:compile") as recorder:
        exercise(step)
        step.breakdown(BATCH)
        step.reload()
    assert (recorder.buffer, threading.active_count()) == ([], threads)


def test_memory_does_not_grow(make):
    step = make()
    tracemalloc.start()
    try:
        sizes = []
        for start in (0, 1000):
            for new in range(start + 1, start + 1001):
                step.observe([(new, new)], step.predict([(new, new)], quantile=0.5))
                step.max_tokens_within(10.0 * new, limit=new)
            sizes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert sizes[1] - sizes[0] < 8000  # One float kept from each step would be four times this.


def test_threads_predict_while_another_reloads(tmp_path):
    profile = tmp_path / "chip.json"
    profile.write_text(json.dumps({"like": "mi210"}))
    step = StepModel(DENSE, profile)
    done = threading.Event()

    def answers():
        return step.predict(BATCH), step.max_tokens_within(30_000, BATCH, limit=9000)

    def ask():
        seen = set()
        while not done.is_set():
            seen.update(answers())
        return seen

    before = answers()
    with ThreadPoolExecutor(3) as pool:
        asking = [pool.submit(ask) for _ in range(3)]
        try:
            profile.write_text(json.dumps({"like": "mi210", "bandwidth_tb_s": 0.4}))
            step.reload()
        finally:
            done.set()
    after = answers()
    assert after[0] > before[0]
    assert {before[0]} <= set().union(*(each.result() for each in asking)) <= {*before, *after}
    profile.write_text("{")
    with pytest.raises(HardwareError):
        step.reload()
    assert answers() == after


def test_threads_observe_while_others_predict(make):
    step = make()
    measured_us = 1.5 * step.predict(BATCH)

    def work(_):
        step.observe(BATCH, measured_us)
        return step.predict(BATCH)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(1000))) == pytest.approx([measured_us] * 1000, rel=0.02)


def test_a_forked_child_answers_as_its_parent(make):
    step = make()
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=lambda: sender.send(exercise(step)))
    child.start()
    child.join(60)
    assert receiver.poll() and receiver.recv() == exercise(step)


def test_a_copy_keeps_the_correction_and_learns_apart(make):
    step = make()
    step.observe(BATCH, 1.5 * step.predict(BATCH))
    twin = copy.deepcopy(step)
    assert twin.predict(BATCH) == step.predict(BATCH)
    exercise(twin)
    assert (step.observations, twin.observations) == (1, 2)
