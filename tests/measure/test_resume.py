"""The same command goes on after the sampler itself is killed, interrupted or out of disk."""

import json
import multiprocessing
import os
import random
import signal
import time
from collections import Counter

import pytest

from opperf_ml.data.store import Store
from tests.measure.scripted import run_command


@pytest.fixture
def start(script, home):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["opperf_ml.cli.sample_command", "sklearn.cluster"])
    started = []

    def start(budget, file_size_limit=None):
        words = [
            "sample",
            "--op",
            "gemm",
            "--budget",
            budget,
            "--strategy",
            "random",
            "--home",
            home,
        ]
        started.append(
            context.Process(target=run_command, args=(script.folder, words, file_size_limit))
        )
        started[-1].start()
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.join()


def stored(home):
    return Store(home / "measurements.sqlite").measurements("ascend-910b2", "gemm")


def status_of(process):
    process.join(120)
    return process.exitcode


def wait_for_requests(script, process, count):
    lines = lambda: (script.folder / "journal").read_text().count("\n")  # noqa: E731
    wanted = lines() + count
    while lines() < wanted and process.is_alive():
        time.sleep(0.002)


def times_requested(requests):
    return Counter(
        json.dumps(shape, sort_keys=True) for request in requests for shape in request["shapes"]
    )


def test_kill_9_at_twenty_random_moments(script, home, start):
    script.set(seconds=0.005)
    rng, kept = random.Random(0), []
    for moment in range(20):
        seen = len(script.journal)
        sampler = start(200)
        if moment % 4:  # The rest fall in start-up, and in making the store.
            wait_for_requests(script, sampler, rng.randint(1, 8))
        time.sleep(rng.uniform(0, 0.02 if moment % 4 else 0.8))
        os.kill(sampler.pid, signal.SIGKILL)
        assert status_of(sampler) == -signal.SIGKILL
        rows = stored(home)
        assert rows[: len(kept)] == kept
        again = times_requested(
            script.journal[seen + 1 :]
        )  # The first request is the control shape.
        assert not any(json.dumps(row.shape, sort_keys=True) in again for row in kept)
        kept = rows
    assert len(kept) >= 20
    assert status_of(start(200)) == 0
    rows = stored(home)
    assert (
        rows[: len(kept)] == kept
        and len({json.dumps(row.shape) for row in rows}) == len(rows) == 200
    )


def test_ctrl_c_stores_no_failure_and_says_how_to_go_on(script, home, start):
    script.set(seconds=0.02)
    sampler = start(40)
    wait_for_requests(script, sampler, 10)
    os.kill(sampler.pid, signal.SIGINT)
    assert status_of(sampler) == 130
    assert "the same command goes on" in (script.folder / f"stderr-{sampler.pid}").read_text()
    kept = stored(home)
    assert 0 < len(kept) < 40 and not Store(home / "measurements.sqlite").failures(
        "ascend-910b2", "gemm"
    )
    assert status_of(start(40)) == 0
    assert stored(home)[: len(kept)] == kept and len(stored(home)) == 40


def test_a_full_disk_loses_no_row(script, home, start):
    assert status_of(start(5)) == 0
    sampler = start(150, file_size_limit=(home / "measurements.sqlite").stat().st_size + 8192)
    assert status_of(sampler) == 2
    assert (
        "Rows stored earlier are untouched" in (script.folder / f"stderr-{sampler.pid}").read_text()
    )
    kept = stored(home)
    assert 5 < len(kept) < 150
    assert status_of(start(150)) == 0
    assert stored(home)[: len(kept)] == kept and len(stored(home)) == 150


def test_two_processes_share_a_home_and_measure_nothing_twice(script, home, start):
    script.set(seconds=0.02)
    assert [status_of(process) for process in [start(40), start(40)]] == [0, 0]
    assert len(stored(home)) == 40
    requested = times_requested(script.journal)
    assert (
        sum(requested.values()) - max(requested.values()) == 40 + 2
    )  # But for the control, which is the third probe.
