"""Repeating a timing, rotating through copies, and reading the profiler's file."""

import itertools
import random
from types import SimpleNamespace

import pytest
import torch

from opperf_ml.measure.device import repeats
from opperf_ml.measure.device.kernel_times import ProfileError, marked_calls, timings
from opperf_ml.measure.device.timers import Timer
from opperf_ml.measure.device.torch_devices import TorchDevice
from opperf_ml.measure.workloads import Bench, Case

MIB = 2**20


def test_steady_times_stop_early():
    batches_us = itertools.chain([9000], itertools.repeat(1000))
    timing = repeats.until_stable(lambda: next(batches_us), calls=10, cap_us=1e9)
    assert timing["latency_us"] == 100
    assert timing["repeats"] == repeats.STEADY_REPEATS
    assert timing["details"]["stable"] is True


def test_noisy_times_stop_at_the_cap():
    rng = random.Random(0)
    timing = repeats.until_stable(lambda: rng.uniform(500, 1500), calls=10, cap_us=50_000)
    assert 40 < timing["repeats"] < 60
    assert timing["spread"] > 0.3
    assert not timing["details"]["stable"]


def test_a_call_longer_than_the_cap_is_still_repeated():
    timing = repeats.until_stable(lambda: 1e7, calls=1, cap_us=50_000)
    assert timing["repeats"] == repeats.LEAST_REPEATS


@pytest.mark.parametrize(
    ("cache", "moved_mib", "memory_mib", "copies"),
    [("warm", 1, 1000, 1), ("cold", 1, 1000, 16), ("cold", 0.25, 1000, 64), ("cold", 1, 10, 7)],
)
def test_a_cold_cache_rotates_twice_its_size_within_memory(
    cache, moved_mib, memory_mib, copies, monkeypatch
):
    def always_100_us(work):
        work()
        return 100.0

    addresses = []
    case = Case(
        call=lambda weight: addresses.append(weight.data_ptr()),
        operands=lambda: (torch.empty(MIB, dtype=torch.int8),),
    )
    info = SimpleNamespace(cache_bytes=8 * MIB, memory_bytes=memory_mib * MIB)
    timer = Timer(TorchDevice(info, Bench("cpu")))
    monkeypatch.setattr(timer, "elapsed_us", always_100_us)
    job = {"timer": "eager", "cache": cache, "moved_bytes": moved_mib * MIB, "memory_bytes": MIB}
    assert timer.measure(case, job)["details"]["copies"] == copies
    assert len(set(addresses[-copies:])) == len(set(addresses)) == copies


def calls_in_profile(folder, kernels, blocks_column="Block Dim"):
    """Write (type, duration, blocks) kernels as a profile, last first, and read it back."""
    header = f"Type,Start Time(us),Duration(us),{blocks_column}\n"
    rows = [
        f"{kind},17172000000000{start:02}.125\t,{duration_us},{blocks}\n"
        for start, (kind, duration_us, blocks) in enumerate(kernels)
    ]
    path = folder / "kernel_details.csv"
    path.write_text(header + "".join(reversed(rows)), encoding="utf-8-sig")
    return marked_calls(path)


OPENING = ("Sinh", 1, 1)
CLOSING = ("Cosh", 1, 1)


def marked(*kernels):
    return [OPENING, *kernels, CLOSING]


@pytest.mark.parametrize("blocks_column", ["Block Dim", "Block Num"])
def test_a_calls_time_is_the_sum_of_its_kernels(tmp_path, blocks_column):
    quant = ("DynamicQuant", 2, 48)
    setup = ("TransData", 900, 48)
    kernels = [
        CLOSING,
        setup,
        *marked(quant, ("QuantBatchMatmulV3", 10, 24)),
        *marked(quant),
        *marked(quant, ("QuantBatchMatmulV3", 12, 24)),
        setup,
        *marked(("Add", 3, "N/A")),
    ]
    product, add = timings(calls_in_profile(tmp_path, kernels, blocks_column), [3, 1])
    assert (product["latency_us"], product["repeats"]) == (13, 2)
    assert add["latency_us"] == 3
    assert [kernel["blocks"] for kernel in product["details"]["kernels"]] == [48, 24]
    assert [kernel["blocks"] for kernel in add["details"]["kernels"]] == [0]


def test_a_profile_with_lost_records_gives_no_times(tmp_path):
    without_first_marker = [("Add", 3, 1), CLOSING, *marked(("Mul", 4, 1))]
    with pytest.raises(ProfileError, match="1 of the 2 calls"):
        timings(calls_in_profile(tmp_path, without_first_marker), [1, 1])
    with pytest.raises(ProfileError, match="missing"):
        timings(calls_in_profile(tmp_path, marked()), [1])


def test_real_profiles_parse_and_never_hold_the_markers(shared):
    for folder in ("cann9", "llm-train"):
        path = shared / "data/raw/profiler" / folder / "kernel_details.csv"
        assert marked_calls(path) == []
