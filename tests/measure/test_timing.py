import itertools
import random
from types import SimpleNamespace

import pytest
import torch

from opperf_ml.measure.device import repeats
from opperf_ml.measure.device.backends import Backend
from opperf_ml.measure.device.kernel_times import ProfileError, marked_calls, timings
from opperf_ml.measure.device.timers import Timer
from opperf_ml.measure.workloads import Bench, Case

MIB = 2**20


def test_steady_times_stop_early_and_noisy_ones_at_the_cap():
    steady = repeats.until_stable(
        itertools.chain([9000], itertools.repeat(1000)).__next__, 10, cap_us=1e9
    )
    assert (steady["latency_us"], steady["repeats"], steady["details"]["stable"]) == (
        100,
        repeats.ENOUGH,
        True,
    )
    rng = random.Random(0)
    noisy = repeats.until_stable(lambda: rng.uniform(500, 1500), 10, cap_us=50_000)
    assert 40 < noisy["repeats"] < 60 and noisy["spread"] > 0.3 and not noisy["details"]["stable"]
    assert repeats.until_stable(lambda: 1e7, 1, cap_us=50_000)["repeats"] == repeats.LEAST


@pytest.mark.parametrize(
    ("cache", "moved_mib", "memory_mib", "copies"),
    [("warm", 1, 1000, 1), ("cold", 1, 1000, 16), ("cold", 0.25, 1000, 64), ("cold", 1, 10, 7)],
)
def test_a_cold_cache_rotates_twice_its_size_within_memory(
    cache, moved_mib, memory_mib, copies, monkeypatch
):
    used = []
    case = Case(
        lambda weight: used.append(weight.data_ptr()), lambda: (torch.empty(MIB, dtype=torch.int8),)
    )
    timer = Timer(
        Backend(SimpleNamespace(cache_bytes=8 * MIB, memory_bytes=memory_mib * MIB), Bench("cpu"))
    )
    monkeypatch.setattr(timer, "elapsed_us", lambda work: (work(), 100.0)[1])
    timing = timer.measure(
        case,
        {"timer": "eager", "cache": cache, "moved_bytes": moved_mib * MIB, "memory_bytes": MIB},
    )
    assert timing["details"]["copies"] == len(set(used[-copies:])) == len(set(used)) == copies


def profile(tmp_path, kernels, blocks="Block Dim"):
    rows = [
        f"{kind},17172000000000{at:02}.125\t,{us},{count}\n"
        for at, (kind, us, count) in enumerate(kernels)
    ]
    path = tmp_path / "kernel_details.csv"
    path.write_text(
        f"Type,Start Time(us),Duration(us),{blocks}\n" + "".join(reversed(rows)),
        encoding="utf-8-sig",
    )
    return marked_calls(path)


def call(*kernels):
    return [("Sinh", 1, 1), *kernels, ("Cosh", 1, 1)]


@pytest.mark.parametrize("blocks", ["Block Dim", "Block Num"])
def test_a_calls_time_is_the_sum_of_its_kernels(tmp_path, blocks):
    quant, setup = ("DynamicQuant", 2, 48), ("TransData", 900, 48)
    first = [
        *call(quant, ("QuantBatchMatmulV3", 10, 24)),
        *call(quant),
        *call(quant, ("QuantBatchMatmulV3", 12, 24)),
    ]
    calls = profile(
        tmp_path, [("Cosh", 1, 1), setup, *first, setup, *call(("Add", 3, "N/A"))], blocks
    )
    product, add = timings(calls, [3, 1])
    assert (product["latency_us"], product["repeats"], add["latency_us"]) == (13, 2, 3)
    assert [
        kernel["blocks"] for kernel in product["details"]["kernels"] + add["details"]["kernels"]
    ] == [48, 24, 0]


def test_a_profile_with_lost_records_gives_no_times(tmp_path):
    with pytest.raises(ProfileError, match="1 of the 2 calls"):
        timings(profile(tmp_path, call(("Add", 3, 1))[1:] + call(("Mul", 4, 1))), [1, 1])
    with pytest.raises(ProfileError, match="missing"):
        timings(profile(tmp_path, call()), [1])


def test_real_profiles_parse_and_never_hold_the_markers(shared):
    for folder in ("cann9", "llm-train"):
        path = shared / "data/raw/profiler" / folder / "kernel_details.csv"
        assert marked_calls(path) == []
