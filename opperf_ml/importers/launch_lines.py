"""The command that started a run of `hccl_test` or `nccl-tests`, where a log shows it."""

import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from opperf_ml.core.rounding import ceil_div

_BENCHMARK = re.compile(
    r"(?:\S*/)?(?P<test>(?:all|reduce|broadcast|send|gather|scatter)\w*"
    r"_(?P<tool>test|perf))(?:_mpi)?"
)
_LAUNCHER = re.compile(r"(?:\S*/)?(?P<name>mpirun|mpiexec|srun)\S*")


class LaunchLine(NamedTuple):
    """What a command says of its run. Each field is empty or 0 where it says nothing."""

    test: str = ""
    ranks: int = 0
    nodes: int = 0
    dtype: str = ""


def read_launch_line(line: str) -> LaunchLine | None:
    """Read a command that runs a benchmark. Any other line gives None."""
    words = line.lower().replace("=", " ").split()
    for place, word in enumerate(words):
        if benchmark := _BENCHMARK.fullmatch(word):
            launcher_words = line.replace("=", " ").split()[:place]
            flags = dict(pairwise(words[place + 1 :]))
            has_flags = any(flag.startswith("-") for flag in flags)
            if has_flags or _launcher(launcher_words):
                return _launch(benchmark, launcher_words, flags)
    return None


def _launch(
    benchmark: re.Match[str], launcher_words: Sequence[str], flags: Mapping[str, str]
) -> LaunchLine:
    """The launcher's flags are read apart from the benchmark's, as both have a `-n`."""
    launcher = _launcher(launcher_words)
    launcher_flags = dict(pairwise(launcher_words))
    processes = _count(launcher_flags, "-n", "-np", "--np", "--ntasks")
    node_processes = _count(launcher_flags, "-ppn", "-npernode", "--npernode", "--ntasks-per-node")
    nodes = 0
    if launcher == "srun":
        nodes = _count(launcher_flags, "-N", "--nodes")
    else:
        node_processes = node_processes or _count(launcher_flags, "-N")

    if benchmark["tool"] == "test":  # hccl_test has a process for each device.
        ranks = processes
        node_processes = node_processes or _count(flags, "-p", "--npus")
    else:
        devices = _count(flags, "-g", "--ngpus", default=1)
        threads = _count(flags, "-t", "--nthreads", default=1)
        ranks = processes * devices * threads

    if processes and node_processes:
        nodes = nodes or ceil_div(processes, node_processes)
    return LaunchLine(
        test=benchmark["test"],
        ranks=ranks,
        nodes=nodes or _listed_hosts(launcher_flags),
        dtype=flags.get("-d") or flags.get("--datatype", ""),
    )


def _launcher(words: Sequence[str]) -> str:
    matches = (_LAUNCHER.fullmatch(word.lower()) for word in words)
    return next((match["name"] for match in matches if match), "")


def _count(flags: Mapping[str, str], *names: str, default: int = 0) -> int:
    """A value that is no number, such as a shell's variable, gives 0."""
    for name in names:
        if name in flags:
            return int(flags[name]) if flags[name].isdecimal() else 0
    return default


def _listed_hosts(launcher_flags: Mapping[str, str]) -> int:
    for name in ("-H", "-host", "--host", "-hosts"):
        hosts = launcher_flags.get(name, "")
        if hosts and "$" not in hosts:
            return len({host.partition(":")[0] for host in hosts.split(",")})
    return 0
