"""The `cpu` profile, read from this machine."""

import os
import re
from functools import cache
from pathlib import Path

from opperf_ml.hardware.profile import GIB, Hardware

_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")
_CPUINFO = Path("/proc/cpuinfo")


@cache
def host_profile() -> Hardware:
    """Cores, clock, caches and memory are the host's. No peak is claimed, so no measurement is refused."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    clock = re.search(r"cpu MHz\s*:\s*(\d+)", _CPUINFO.read_text()) if _CPUINFO.exists() else None
    caches_kib = sorted(
        int(size.read_text().strip().rstrip("K")) for size in _CACHES.glob("index*/size")
    )
    private_kib, shared_kib = caches_kib[-2:] if len(caches_kib) > 1 else (512, 16384)
    return Hardware(
        name="cpu",
        vendor="cpu",
        cores=cores,
        clock_mhz=int(clock[1]) if clock else 2500,
        l1_kib=private_kib,
        l2_mib=shared_kib / 1024,
        memory_gib=round(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / GIB, 1),
        bandwidth_tb_s=min(0.015 * cores, 0.3),
        link_gb_s=2,
        link_latency_us=100,
        unconfirmed=("bandwidth_tb_s", "link_gb_s", "network_gb_s"),
    )
