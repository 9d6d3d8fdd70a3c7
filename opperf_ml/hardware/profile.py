"""A chip's figures: `Hardware` as people write them, `Chip` as compiled code reads them."""

import dataclasses
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from opperf_ml.compiled.jit import jitable
from opperf_ml.core.constants import assumed, documented
from opperf_ml.core.dtypes import DTYPES, MATRIX_FORMATS
from opperf_ml.core.errors import HardwareError, nearest_name
from opperf_ml.hardware.vendor_files import EXPERT_DISPATCHES, Generation, generations

VENDORS = ("ascend", "nvidia", "amd", "cpu", "other")
ASCEND = VENDORS.index("ascend")
CPU = VENDORS.index("cpu")
ASCEND_950 = "3510"  # The architecture of that generation. A2 and A3 share 2201.
KIB = 2**10
MIB = 2**20
GIB = 2**30

_UNCONFIRMED_MARGIN = assumed(1.25, "Chips of one design are sold with clocks this far apart.")
# Rates for a profile that lists no peak, in operations for each core and cycle.
_NOMINAL_MATRIX_OPERATIONS = assumed(2048, "The 16-bit rate of one core of an A100.")
_NOMINAL_CPU_FP16_OPERATIONS = assumed(8, "Most CPUs convert 16-bit numbers before they multiply.")
_NOMINAL_CPU_FP32_OPERATIONS = assumed(32, "Two fused multiply-adds of eight lanes, as in AVX2.")
_CPU_VECTOR_LANES = assumed(8, "One AVX2 register of fp32 numbers.")
_VECTOR_LANES = documented(128, "An Ascend vector core takes 256 bytes of fp16 in a cycle.")
_ASCEND_FP32_SLOWDOWN = assumed(4, "Roughly the ratio of the A2's rated fp16 and fp32 peaks.")
_GPU_FP32_SLOWDOWN = assumed(16, "The ratio of an A100's fp16 and fp32 peaks.")

# Which of a `Chip`'s three matrix rates each dtype runs at. A chip's fp8 rate is its int8 rate.
_RATE_OF_PEAK = {"fp16": 0, "fp32": 1, "int8": 2, "fp8": 2}
_RATE_OF_DTYPE = tuple(_RATE_OF_PEAK[dtype.peak] for dtype in DTYPES.values())
_PEAK_MULTIPLE_OF_DTYPE = tuple(float(dtype.peak_multiple) for dtype in DTYPES.values())

_NAME = re.compile(r"[a-z0-9][a-z0-9.-]{0,63}")
_PEAKS = ("fp16_tflops", "fp32_tflops", "int8_tops", "fp8_tflops")
_COUNTS = ("cores", "vector_cores", "mesh_peers", "node_devices")
_CHOICES = {"vendor": VENDORS, "expert_dispatch": ("", *EXPERT_DISPATCHES)}
_LEAST = {  # Any other figure need only be positive.
    **dict.fromkeys(("vector_cores", "mesh_peers", "visible_memory_gib", *_PEAKS), 0),
    **dict.fromkeys(("cores", "node_devices", "l0c_kib", "l1_kib"), 1),
}


class _Range(NamedTuple):
    least: float
    most: float
    unit: str


_LATENCIES = ("launch_us", "vector_launch_us", "link_latency_us", "network_latency_us")
_PLAUSIBLE = {  # Wide enough for any chip, and narrow enough to catch the neighbouring unit.
    "compute_efficiency": _Range(0.001, 1, "a share of the peak"),
    "memory_efficiency": _Range(0.001, 1, "a share of the peak"),
    **dict.fromkeys(_PEAKS, _Range(0, 50_000, "in 10^12 a second")),
    **dict.fromkeys(("link_gb_s", "network_gb_s"), _Range(0.01, 10_000, "in GB/s")),
    **dict.fromkeys(_LATENCIES, _Range(0.01, 10_000, "in us")),
    **dict.fromkeys(("l1_kib", "l0c_kib"), _Range(4, 16_384, "in KiB")),
    "bandwidth_tb_s": _Range(0.001, 50, "in TB/s"),
    "clock_mhz": _Range(50, 10_000, "in MHz"),
    "l2_mib": _Range(0.1, 4096, "in MiB"),
    "memory_gib": _Range(0.1, 8192, "in GiB"),
}


class Chip(NamedTuple):
    """A profile as floats. Rates are per microsecond, for the whole device."""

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
    rates = (chip.fp16_rate, chip.fp32_rate, chip.int8_rate)
    return rates[_RATE_OF_DTYPE[int(dtype)]] * _PEAK_MULTIPLE_OF_DTYPE[int(dtype)]


@dataclass(frozen=True)
class Hardware:
    """A hardware profile. A peak of 0 is not known, or is of a type that the chip lacks."""

    name: str
    vendor: str = "other"
    generation: str = ""  # The product line, such as A2. A model is borrowed within it first.
    architecture: str = ""  # The cores' design. One design's kernels say nothing of another's.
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
    profiled: bool = True  # False for a bare name, whose figures are only placeholders.
    expert_dispatch: str = ""  # In place of its generation's.
    matrix_formats: tuple[str, ...] = ()  # Likewise.
    visible_memory_gib: float = 0  # What the runtime reports of `memory_gib`; 0 if it is not known.

    @classmethod
    def from_mapping(cls, figures: Mapping[str, Any], origin: str) -> "Hardware":
        """Check figures that were read from JSON. `origin` names them in an error."""
        defaults = {field.name: field.default for field in dataclasses.fields(cls)}
        for key, value in figures.items():
            if key not in defaults:
                nearest = nearest_name(key, defaults)
                raise HardwareError(f"{origin}: unknown figure {key!r}; did you mean {nearest!r}?")
            if requirement := _unmet_requirement(key, value, defaults[key]):
                raise HardwareError(f"{origin}: {key} is {value!r:.60}; it must be {requirement}")
        if "name" not in figures:
            raise HardwareError(f"{origin}: the profile has no name")
        values: dict[str, Any] = {
            key: tuple(value) if isinstance(value, list) else value
            for key, value in figures.items()
        }
        values["name"] = canonical_name(values["name"])
        return cls(**values)

    def implausibility(self) -> str | None:
        """Describe a figure that no chip has, such as one in the wrong unit.

        The profiles in bundles are not held to this, because they must open.
        """
        for key in _COUNTS:
            count = getattr(self, key)
            if count != int(count):
                return f"{key} is {count!r}; it must be a whole number"
        for key, (least, most, unit) in _PLAUSIBLE.items():
            value = getattr(self, key)
            if not least <= value <= most:
                return f"{key} is {value!r}; it must be {unit}, from {least:g} to {most:g}"
        if self.visible_memory_gib > self.memory_gib:
            return (
                f"visible_memory_gib is {self.visible_memory_gib!r}; it must be at most"
                f" memory_gib ({self.memory_gib:g})"
            )
        return None

    @property
    def capabilities(self) -> Generation:
        """Those of its generation, but for any that the profile states itself."""
        usual = generations().get(self.generation, Generation())
        return dataclasses.replace(
            usual,
            expert_dispatch=self.expert_dispatch or usual.expert_dispatch,
            matrix_formats=self.matrix_formats or usual.matrix_formats,
        )

    @property
    def dies_per_package(self) -> int:
        return self.capabilities.dies_per_package

    @property
    def has_rates(self) -> bool:
        """False where the rates are only placeholders, for training to scale."""
        return self.profiled and self.vendor != "cpu"

    @property
    def default_dtype(self) -> str:
        return "fp32" if self.vendor == "cpu" else "bf16"

    def peak_flops_per_us(self, dtype: str) -> float | None:
        """The listed arithmetic peak, which no measurement can beat; None where there is none."""
        wanted = DTYPES[dtype]
        if wanted.matrix_format and wanted.matrix_format not in self.capabilities.matrix_formats:
            return None
        peaks = {
            "fp16": self.fp16_tflops,
            "fp32": self.fp32_tflops,
            "int8": self.int8_tops,
            "fp8": self.fp8_tflops,
        }
        return peaks[wanted.peak] * wanted.peak_multiple * 1e6 or None

    def credible_flops_per_us(self, dtype: str) -> float:
        """The most that a measurement may show. Where the clock is unconfirmed, so is the peak."""
        margin = _UNCONFIRMED_MARGIN if "clock_mhz" in self.unconfirmed else 1.0
        return margin * (self.peak_flops_per_us(dtype) or math.inf)

    def ceiling_flops_per_us(self, dtype: str) -> float:
        """A rate that no prediction may beat: the listed peak, else the nearest faster type's."""
        nearest = "int8" if DTYPES[dtype].peak in ("int8", "fp8") else "fp16"
        nearest_peak = self.peak_flops_per_us(nearest) or math.inf
        return self.peak_flops_per_us(dtype) or nearest_peak * DTYPES[dtype].peak_multiple

    def chip(self) -> Chip:
        """Where a peak is unknown this gives a nominal rate, which training then scales."""
        vector_cores = self.vector_cores or self.cores
        vector_lanes = _CPU_VECTOR_LANES if self.vendor == "cpu" else _VECTOR_LANES
        fp16_rate = self._fp16_rate()
        chip = Chip(
            vendor=VENDORS.index(self.vendor),
            cores=self.cores,
            vector_cores=vector_cores,
            clock_mhz=self.clock_mhz,
            l2_bytes=self.l2_mib * MIB,
            l1_bytes=self.l1_kib * KIB,
            l0c_bytes=self.l0c_kib * KIB,
            memory_rate=self.bandwidth_tb_s * 1e6,
            fp16_rate=fp16_rate,
            fp32_rate=self._fp32_rate(),
            int8_rate=(self.int8_tops or self.fp8_tflops) * 1e6 or 2 * fp16_rate,
            vector_rate=vector_cores * self.clock_mhz * vector_lanes,
            link_rate=self.link_gb_s * 1e3,
            link_latency_us=self.link_latency_us,
            mesh_peers=self.mesh_peers,
            network_rate=self.network_gb_s * 1e3,
            network_latency_us=self.network_latency_us,
        )
        return Chip(*map(float, chip))

    def _fp16_rate(self) -> float:
        if self.fp16_tflops:
            return self.fp16_tflops * 1e6
        if self.vendor == "cpu":
            return self.cores * self.clock_mhz * _NOMINAL_CPU_FP16_OPERATIONS
        return self.cores * self.clock_mhz * _NOMINAL_MATRIX_OPERATIONS

    def _fp32_rate(self) -> float:
        if self.fp32_tflops:
            return self.fp32_tflops * 1e6
        if self.vendor == "cpu":
            return self.cores * self.clock_mhz * _NOMINAL_CPU_FP32_OPERATIONS
        slowdown = _ASCEND_FP32_SLOWDOWN if self.vendor == "ascend" else _GPU_FP32_SLOWDOWN
        return self._fp16_rate() / slowdown


def hyphenated(name: str) -> str:
    return re.sub(r"[\s_]+", "-", name.strip().lower())


def canonical_name(name: str) -> str:
    """Lower case with hyphens. It names a folder, so it holds nothing that a path would act on."""
    canonical = hyphenated(str(name))
    if not _NAME.fullmatch(canonical):
        raise HardwareError(
            f"hardware name {name!r} must be 1 to 64 letters, digits, dots and hyphens"
        )
    return canonical


def _unmet_requirement(key: str, value: object, default: object) -> str | None:
    """What a figure must be, in words, if it is not that."""
    if key in _CHOICES:
        is_met = value in _CHOICES[key]
        requirement = f"one of {', '.join(filter(None, _CHOICES[key]))}"
    elif key == "matrix_formats":
        is_met = isinstance(value, list | tuple) and all(name in MATRIX_FORMATS for name in value)
        requirement = f"a list of any of {', '.join(MATRIX_FORMATS)}"
    elif key == "name" or isinstance(default, str):
        is_met = isinstance(value, str)
        requirement = "text"
    elif isinstance(default, tuple):
        is_met = isinstance(value, list | tuple) and all(isinstance(name, str) for name in value)
        requirement = "a list of names"
    elif isinstance(default, bool):
        is_met = isinstance(value, bool)
        requirement = "true or false"
    else:
        least = _LEAST.get(key, 1e-6)
        is_met = isinstance(value, int | float) and least <= value <= 1e6
        requirement = f"a number from {least:g} to 1000000"
    return None if is_met else requirement
