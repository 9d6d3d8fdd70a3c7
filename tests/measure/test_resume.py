"""The same command goes on after the sampler itself is killed, interrupted or out of disk."""

import json
import multiprocessing
import os
import random
import signal
import time
from collections import Counter

import pytest

from tests.measure.scripted import run_command, stored_failures, stored_rows

SAMPLE = ("sample", "--op", "gemm", "--strategy", "random")


@pytest.fixture
def start(script, home):
    """Start the command in a process of its own."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["opperf_ml.cli.sample_command", "sklearn.cluster"])
    processes = []

    def start(budget, file_size_limit=None):
        words = [*SAMPLE, "--budget", budget, "--home", home]
        process = context.Process(target=run_command, args=(script.folder, words, file_size_limit))
        processes.append(process)
        process.start()
        return process

    yield start
    for process in processes:
        process.kill()
        process.join()


def status_of(process):
    process.join(120)
    return process.exitcode


def stderr_of(script, process):
    return (script.folder / f"stderr-{process.pid}").read_text()


def wait_for_requests(script, process, count):
    def requests_so_far():  # The last line may be half written, so the journal is not parsed.
        return script.journal_path.read_text().count("\n")

    wanted = requests_so_far() + count
    while requests_so_far() < wanted and process.is_alive():
        time.sleep(0.002)


def shape_key(shape):
    return json.dumps(shape, sort_keys=True)


def times_requested(requests):
    return Counter(shape_key(shape) for request in requests for shape in request["shapes"])


def assert_goes_on(start, home, budget, kept):
    """The command now runs to its end, keeps the rows that it had, and repeats no shape."""
    assert status_of(start(budget)) == 0
    rows = stored_rows(home)
    assert rows[: len(kept)] == kept
    assert len({shape_key(row.shape) for row in rows}) == len(rows) == budget


def test_kill_9_at_twenty_random_moments(script, home, start):
    script.set(seconds=0.005)
    rng = random.Random(0)
    kept = []
    for moment in range(20):
        earlier_requests = len(script.journal)
        sampler = start(200)
        if moment % 4 == 0:  # In start-up, or while the store is being made.
            time.sleep(rng.uniform(0, 0.8))
        else:
            wait_for_requests(script, sampler, rng.randint(1, 8))
            time.sleep(rng.uniform(0, 0.02))
        os.kill(sampler.pid, signal.SIGKILL)
        assert status_of(sampler) == -signal.SIGKILL

        rows = stored_rows(home)
        assert rows[: len(kept)] == kept
        # A run's first request is the control shape.
        requested = times_requested(script.journal[earlier_requests + 1 :])
        assert not any(shape_key(row.shape) in requested for row in kept)
        kept = rows
    assert len(kept) >= 20
    assert_goes_on(start, home, 200, kept)


def test_ctrl_c_stores_no_failure_and_says_how_to_go_on(script, home, start):
    script.set(seconds=0.02)
    sampler = start(40)
    wait_for_requests(script, sampler, 10)
    os.kill(sampler.pid, signal.SIGINT)
    assert status_of(sampler) == 130
    assert "the same command goes on" in stderr_of(script, sampler)
    kept = stored_rows(home)
    assert 0 < len(kept) < 40
    assert not stored_failures(home)
    assert_goes_on(start, home, 40, kept)


def test_a_full_disk_loses_no_row(script, home, start):
    assert status_of(start(5)) == 0
    store_bytes = (home / "measurements.sqlite").stat().st_size
    sampler = start(150, file_size_limit=store_bytes + 8192)
    assert status_of(sampler) == 2
    assert "Rows stored earlier are untouched" in stderr_of(script, sampler)
    kept = stored_rows(home)
    assert 5 < len(kept) < 150
    assert_goes_on(start, home, 150, kept)


def test_two_processes_share_a_home_and_measure_nothing_twice(script, home, start):
    script.set(seconds=0.02)
    samplers = [start(40), start(40)]
    assert [status_of(sampler) for sampler in samplers] == [0, 0]
    assert len(stored_rows(home)) == 40
    requested = times_requested(script.journal)
    control_requests = max(requested.values())
    other_probes = 2  # The control shape is the third.
    assert requested.total() - control_requests == 40 + other_probes
