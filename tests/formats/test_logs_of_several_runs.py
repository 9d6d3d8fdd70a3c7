"""A file with several runs of hccl_test or nccl-tests never merges runs that differ."""

import pandas as pd
import pytest

from opperf_ml.core.errors import DataError
from opperf_ml.workflows import export, import_files

SIZE = 2**26


def hccl(command, time_us):
    return (
        f"{command}\n"
        "data_size(Bytes): |   aveg_time(us): | alg_bandwidth(GB/s): | check_result:\n"
        f"{SIZE} | {time_us} | 61.0 | success\n"
    )


def nccl(hosts, time_us, above="# Collective test starting: all_reduce_perf", dtype="half"):
    ranks = [
        f"#  Rank {rank} Group 0 Pid 1 on {host} device 0 [0x04] NVIDIA H100\n"
        for rank, host in enumerate(hosts)
    ]
    return (
        f"{above}\n{''.join(ranks)}"
        "# size count type redop root time algbw busbw #wrong time algbw busbw #wrong\n"
        f"{SIZE} 1024 {dtype} sum -1 {time_us} 1 1 0 {time_us} 1 1 0\n"
    )


EIGHT = hccl("mpirun -n 8 ./bin/all_reduce_test -b 64M -e 64M -p 8", 1100)
TWO = hccl("mpirun -n 2 ./bin/all_reduce_test -b 64M -e 64M -n 20 -p 2", 3600)


def imported(path, **hints):
    import_files(path, hardware="ascend-910b2", **hints)
    table = pd.DataFrame(export("collective", hardware="ascend-910b2").table)
    return sorted(map(tuple, table[["latency_us", "kind", "ranks", "nodes"]].values.tolist()))


@pytest.mark.parametrize(
    ("second", "expected"),
    [
        (TWO, ("all_reduce", 2, 1)),
        (hccl("mpirun -n 8 ./bin/all_gather_test -p 8", 3600), ("all_gather", 8, 1)),
        (hccl("mpirun -f hosts -n 8 \\\n  bin/all_reduce_test -p 4", 3600), ("all_reduce", 8, 2)),
        (hccl("mpirun -np 4 -H a:2,b:2 bin/alltoall_test", 3600), ("all_to_all", 4, 2)),
        (nccl("aabb", 3600), ("all_reduce", 4, 2)),
        (nccl("", 3600, "srun -N 2 -n 2 ./all_reduce_perf -g 8"), ("all_reduce", 16, 2)),
        (nccl("aa", 3600, "$ ./build/reduce_scatter_perf -g 2"), ("reduce_scatter", 2, 1)),
    ],
    ids=["ranks", "kind", "nodes", "hosts", "nccl's list", "srun", "nccl's command"],
)
def test_runs_that_differ_are_rows_of_their_own(write, second, expected):
    rows = imported(write(EIGHT + second, "runs.log"))
    assert rows == [(1100, "all_reduce", 8, 1), (3600, *expected)]


@pytest.mark.parametrize(
    ("text", "hints", "cause"),
    [
        (EIGHT + TWO, {"ranks": 8}, "line 5 .* lists 2"),
        (EIGHT + hccl("", 3600), {}, "line 5 .* give `ranks=`"),
        (EIGHT + hccl("mpirun -n $N ./bin/all_reduce_test -p 8", 3600), {}, "give `ranks=`"),
        (nccl("aa", 1100) + nccl("", 3600), {}, "give `ranks=`"),
        (nccl("aa", 1100) + nccl("ab", 3600), {"nodes": 1}, "runs on 1 and 2 machines"),
        (nccl("aa", 1100) + nccl("aa", 3600, dtype="int8"), {}, "in half and int8"),
        (EIGHT + EIGHT.replace("-p 8", "-p 8 -d fp16"), {}, "the default type and fp16"),
        (EIGHT + EIGHT.replace("all_reduce", "all_gather"), {"kind": "all_reduce"}, "all_gather"),
    ],
    ids=["ranks=", "bare", "variable", "no list", "nodes=", "types", "hccl's types", "kind="],
)
def test_runs_that_cannot_be_told_apart_are_refused(write, text, hints, cause):
    with pytest.raises(DataError, match=cause):
        imported(write(text, "all_reduce.log"), **hints)


def test_repeats_of_one_run_are_one_row(write):
    text = EIGHT + EIGHT.replace("1100", "1200")
    assert imported(write(text, "runs.log"), ranks=8) == [(1150, "all_reduce", 8, 1)]
