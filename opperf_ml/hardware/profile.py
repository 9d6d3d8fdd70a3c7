"""A chip's figures: `Hardware` as people write them, `Chip` as compiled code reads them."""

import dataclasses
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from opperf_ml.compiled.jit import jitable
from opperf_ml.core.dtypes import DTYPES
from opperf_ml.core.errors import HardwareError, nearest_name

VENDORS = ("ascend", "nvidia", "amd", "cpu", "other")
ASCEND, CPU = VENDORS.index("ascend"), VENDORS.index("cpu")
ASCEND_950 = "3510"  # The architecture of that generation. A2 and A3 share 2201.
KIB, MIB, GIB = 2**10, 2**20, 2**30

_RATE_OF_DTYPE = tuple(
    {"fp16": 0, "fp32": 1, "int8": 2, "fp8": 2}[each.peak] for each in DTYPES.values()
)
_UNCONFIRMED_MARGIN = 1.25  # Chips of one design are sold with clocks this far apart.
_NAME = re.compile(r"[a-z0-9][a-z0-9.-]{0,63}")
_MAY_BE_ZERO = {
    "vector_cores",
    "mesh_peers",
    "fp16_tflops",
    "fp32_tflops",
    "int8_tops",
    "fp8_tflops",
}
_COUNTS = ("cores", "vector_cores", "mesh_peers", "node_devices")
_PLAUSIBLE = {  # Wide enough for any chip, and narrow enough to catch the neighbouring unit.
    **dict.fromkeys(("compute_efficiency", "memory_efficiency"), (0.001, 1, "a share of the peak")),
    **dict.fromkeys(
        ("fp16_tflops", "fp32_tflops", "int8_tops", "fp8_tflops"), (0, 50_000, "in 10^12 a second")
    ),
    **dict.fromkeys(("link_gb_s", "network_gb_s"), (0.01, 10_000, "in GB/s")),
    **dict.fromkeys(
        ("launch_us", "vector_launch_us", "link_latency_us", "network_latency_us"),
        (0.01, 10_000, "in us"),
    ),
    **dict.fromkeys(("l1_kib", "l0c_kib"), (4, 16_384, "in KiB")),
    "bandwidth_tb_s": (0.001, 50, "in TB/s"),
    "clock_mhz": (50, 10_000, "in MHz"),
    "l2_mib": (0.1, 4096, "in MiB"),
    "memory_gib": (0.1, 8192, "in GiB"),
}


class Chip(NamedTuple):
    """Rates are per microsecond, for the whole device."""

    vendor: float
    cores: float
    vector_cores: float
    clock_mhz: float
    l2_bytes: float
    l1_bytes: float
    l0c_bytes: float
    memory_rate: float
    fp16_rate: float
    fp32_rate: float
    int8_rate: float
    vector_rate: float
    link_rate: float
    link_latency_us: float
    mesh_peers: float
    network_rate: float
    network_latency_us: float


@jitable
def matrix_rate(chip: Chip, dtype: float) -> float:
    """FLOPs per microsecond of the matrix units."""
    return (chip.fp16_rate, chip.fp32_rate, chip.int8_rate)[_RATE_OF_DTYPE[int(dtype)]]


@dataclass(frozen=True)
class Hardware:
    """A hardware profile. A peak of 0 means that it is not known, or that the chip lacks the type."""

    name: str
    vendor: str = "other"
    generation: str = ""  # The product line, such as A2. A model is borrowed within it first.
    architecture: str = (
        ""  # The design of the cores, where one design's kernels say nothing of another's.
    )
    cores: int = 100
    vector_cores: int = 0
    clock_mhz: float = 1500
    l2_mib: float = 40  # The last cache before memory: on AMD, the MALL where there is one.
    l1_kib: float = 128  # Per core: L1 on Ascend, shared memory or LDS on a GPU.
    l0c_kib: float = 128
    memory_gib: float = 64
    bandwidth_tb_s: float = 1.5
    fp16_tflops: float = 0
    fp32_tflops: float = 0
    int8_tops: float = 0
    fp8_tflops: float = 0
    link_gb_s: float = 50
    link_latency_us: float = 10
    mesh_peers: int = 0  # In a full mesh the link rate is split evenly among this many peers.
    node_devices: int = 8
    network_gb_s: float = 25
    network_latency_us: float = 10
    compute_efficiency: float = 0.7
    memory_efficiency: float = 0.7
    launch_us: float = 3
    vector_launch_us: float = 3
    aliases: tuple[str, ...] = ()
    unconfirmed: tuple[str, ...] = ()
    profiled: bool = (
        True  # False for a bare name: the figures are placeholders, and rates come from the data.
    )

    @classmethod
    def from_mapping(cls, figures: Mapping[str, Any], origin: str) -> "Hardware":
        defaults = {field.name: field.default for field in dataclasses.fields(cls)}
        for key, value in figures.items():
            if key not in defaults:
                raise HardwareError(
                    f"{origin}: unknown figure {key!r}; did you mean {nearest_name(key, defaults)!r}?"
                )
            if allowed := _objection(key, value, defaults[key]):
                raise HardwareError(f"{origin}: {key} is {value!r:.60}; it must be {allowed}")
        if "name" not in figures:
            raise HardwareError(f"{origin}: the profile has no name")
        values: dict[str, Any] = {
            key: tuple(v) if isinstance(v, list) else v for key, v in figures.items()
        }
        return cls(**{**values, "name": canonical_name(values["name"])})

    def implausibility(self) -> str | None:
        """A figure that no chip has, as one in the wrong unit. Bundles are not held to this: they must open."""
        for key in _COUNTS:
            if (count := getattr(self, key)) != int(count):
                return f"{key} is {count!r}; it must be a whole number"
        for key, (least, most, unit) in _PLAUSIBLE.items():
            if not least <= (value := getattr(self, key)) <= most:
                return f"{key} is {value!r}; it must be {unit}, from {least:g} to {most:g}"
        return None

    @property
    def has_rates(self) -> bool:
        """False where the rates are only placeholders, for training to scale."""
        return self.profiled and self.vendor != "cpu"

    @property
    def default_dtype(self) -> str:
        return "fp32" if self.vendor == "cpu" else "bf16"

    def peak_flops_per_us(self, dtype: str) -> float | None:
        """The listed arithmetic peak, which no measurement can beat; None where there is none."""
        listed = {
            "fp16": self.fp16_tflops,
            "fp32": self.fp32_tflops,
            "int8": self.int8_tops,
            "fp8": self.fp8_tflops,
        }
        return listed[DTYPES[dtype].peak] * 1e6 or None

    def credible_flops_per_us(self, dtype: str) -> float:
        """The most that a measurement may show. Where the clock is unconfirmed, so is the peak."""
        margin = _UNCONFIRMED_MARGIN if "clock_mhz" in self.unconfirmed else 1.0
        return margin * (self.peak_flops_per_us(dtype) or math.inf)

    def ceiling_flops_per_us(self, dtype: str) -> float:
        """A rate that no prediction may beat: the listed peak, else that of the nearest faster type."""
        narrow = DTYPES[dtype].peak in ("int8", "fp8")
        return (
            self.peak_flops_per_us(dtype)
            or self.peak_flops_per_us("int8" if narrow else "fp16")
            or math.inf
        )

    def chip(self) -> Chip:
        """Where a peak is unknown this gives a nominal rate, which training then scales."""
        on_cpu, on_ascend = self.vendor == "cpu", self.vendor == "ascend"
        cycles = self.cores * self.clock_mhz
        fp16 = self.fp16_tflops * 1e6 or cycles * (8 if on_cpu else 2048)
        fp32 = self.fp32_tflops * 1e6 or (
            cycles * 32 if on_cpu else fp16 / (4 if on_ascend else 16)
        )
        vector_cores = self.vector_cores or self.cores
        figures = (
            VENDORS.index(self.vendor),
            self.cores,
            vector_cores,
            self.clock_mhz,
            self.l2_mib * MIB,
            self.l1_kib * KIB,
            self.l0c_kib * KIB,
            self.bandwidth_tb_s * 1e6,
            fp16,
            fp32,
            (self.int8_tops or self.fp8_tflops) * 1e6 or 2 * fp16,
            vector_cores * self.clock_mhz * (8 if on_cpu else 128),
            self.link_gb_s * 1e3,
            self.link_latency_us,
            self.mesh_peers,
            self.network_gb_s * 1e3,
            self.network_latency_us,
        )
        return Chip(*map(float, figures))


def canonical_name(name: str) -> str:
    """Lower case with hyphens. The result names a folder, so it holds nothing a path would act on."""
    canonical = re.sub(r"[\s_]+", "-", str(name).strip().lower())
    if not _NAME.fullmatch(canonical):
        raise HardwareError(
            f"hardware name {name!r} must be 1 to 64 letters, digits, dots and hyphens"
        )
    return canonical


def _objection(key: str, value: object, default: object) -> str | None:
    if key == "vendor":
        return None if value in VENDORS else f"one of {', '.join(VENDORS)}"
    if key in ("name", "generation", "architecture"):
        return None if isinstance(value, str) else "text"
    if isinstance(default, tuple):
        return (
            None
            if isinstance(value, list | tuple) and all(isinstance(v, str) for v in value)
            else "a list of names"
        )
    if isinstance(default, bool):
        return None if isinstance(value, bool) else "true or false"
    least = (
        0
        if key in _MAY_BE_ZERO
        else 1
        if key in ("cores", "node_devices", "l0c_kib", "l1_kib")
        else 1e-6
    )
    number = isinstance(value, int | float) and least <= value <= 1e6
    return None if number else f"a number from {least:g} to 1000000"
