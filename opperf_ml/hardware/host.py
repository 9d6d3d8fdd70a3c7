"""The `cpu` profile, read from this machine."""

import os
import re
from functools import cache
from pathlib import Path

from opperf_ml.core.constants import assumed
from opperf_ml.hardware.profile import GIB, Hardware

_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")
_CPUINFO = Path("/proc/cpuinfo")

_USUAL_CLOCK_MHZ = assumed(2500, "A server core's clock, where the system does not report one.")
_USUAL_CACHES_KIB = assumed((512, 16384), "A server's L2 and L3, where the system reports none.")
_CORE_BANDWIDTH_TB_S = assumed(0.015, "What one core streams from memory. Training scales it.")
_MOST_BANDWIDTH_TB_S = assumed(0.3, "What one socket streams from memory. Training scales it.")


@cache
def host_profile() -> Hardware:
    """The host's cores, clock, caches and memory. It claims no peak, so no time is refused."""
    cores = _cores()
    private_cache_kib, shared_cache_kib = _largest_caches_kib()
    memory_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return Hardware(
        name="cpu",
        vendor="cpu",
        cores=cores,
        clock_mhz=_clock_mhz(),
        l1_kib=private_cache_kib,
        l2_mib=shared_cache_kib / 1024,
        memory_gib=round(memory_bytes / GIB, 1),
        bandwidth_tb_s=min(_CORE_BANDWIDTH_TB_S * cores, _MOST_BANDWIDTH_TB_S),
        link_gb_s=2,
        link_latency_us=100,
        unconfirmed=("bandwidth_tb_s", "link_gb_s", "network_gb_s"),
    )


def _cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _clock_mhz() -> int:
    description = _CPUINFO.read_text() if _CPUINFO.exists() else ""
    clock = re.search(r"cpu MHz\s*:\s*(\d+)", description)
    return int(clock[1]) if clock else _USUAL_CLOCK_MHZ


def _largest_caches_kib() -> tuple[int, int]:
    sizes = [path.read_text().strip() for path in _CACHES.glob("index*/size")]
    sizes_kib = sorted(int(size.rstrip("K")) for size in sizes)
    if len(sizes_kib) < 2:
        return _USUAL_CACHES_KIB
    return sizes_kib[-2], sizes_kib[-1]
