"""Opening a device through torch, and what differs between an NPU, a GPU and the CPU.

An ability is the name of something that only some devices or releases can do, such as "fp8".
Workloads read the abilities to choose a kernel, or to object to a shape.
"""

import os
import platform
import re
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Protocol

import torch

from opperf_ml.core.errors import DeviceError, counted
from opperf_ml.hardware.host import host_profile
from opperf_ml.hardware.profile import GIB, MIB
from opperf_ml.measure.device.protocol import DeviceInfo, Variants
from opperf_ml.measure.device.visibility import visible_devices
from opperf_ml.measure.workloads import Bench

# The chips of each Ascend generation, as torch.npu.get_soc_version numbers them.
_A2_CHIPS = range(220, 226)
_A3_CHIPS = range(250, 256)
_EXPANSION_MODE = "HCCL_OP_EXPANSION_MODE"
_CPU_INSTEAD = 'To measure the CPU instead, pass `device="cpu"`'
_BUSY_BYTES = 6 * GIB  # An idle 910B shows about 3.5 GiB in use.


class Graph(Protocol):
    """A captured run of kernels: torch's NPUGraph or CUDAGraph."""

    def replay(self) -> None: ...
    def reset(self) -> None: ...


class _ChipProperties(Protocol):
    """The part of `get_device_properties` that NPUs and GPUs share."""

    name: str
    L2_cache_size: int


@dataclass(frozen=True)
class TorchDevice:
    """An open device.

    Attributes:
        info: What the worker reports about it.
        bench: What workloads build their tensors on.
        runtime: torch.npu or torch.cuda. It is None on the CPU.
    """

    info: DeviceInfo
    bench: Bench
    runtime: ModuleType | None = None

    def synchronize(self) -> None:
        if self.runtime:
            self.runtime.synchronize()

    def release_memory(self) -> None:
        if self.runtime:
            self.runtime.empty_cache()

    def new_graph(self) -> Graph:
        assert self.runtime, "only an accelerator has graphs"
        return self.runtime.NPUGraph() if self.info.kind == "npu" else self.runtime.CUDAGraph()


def open_device(name: str) -> TorchDevice:
    """Open a device such as "npu:1". "auto" is the first of NPU, GPU and CPU that is installed."""
    if name == "auto":
        name = _installed_kind()
    kind, _, index = name.partition(":")
    if kind == "cpu":
        return _open_cpu(name)
    open_accelerator = {"npu": _open_npu, "cuda": _open_cuda}[kind]
    return open_accelerator(int(index or 0))


def _installed_kind() -> str:
    if find_spec("torch_npu"):
        return "npu"
    return "cuda" if torch.cuda.is_available() else "cpu"


def import_torch_npu() -> ModuleType:
    """Import torch_npu, or raise a `DeviceError` that says how to mend the install."""
    if not find_spec("torch_npu"):
        raise DeviceError(
            "torch_npu is not installed. "
            "Install the torch-npu release that matches your CANN and torch"
        )
    try:
        import torch_npu
    except (ImportError, RuntimeError, OSError) as error:
        raise DeviceError(
            f"torch_npu is installed but does not load ({error.__cause__ or error!s:.200}). "
            "Source CANN's set_env.sh, usually /usr/local/Ascend/ascend-toolkit/set_env.sh, "
            f"and check that torch-npu matches torch and CANN. {_CPU_INSTEAD}"
        ) from error
    return torch_npu


def _open_npu(index: int) -> TorchDevice:
    torch_npu = import_torch_npu()
    npu = torch_npu.npu
    _check_index(
        index, npu.device_count(), noun="NPU", check="`npu-smi info` and ASCEND_RT_VISIBLE_DEVICES"
    )
    npu.set_device(index)
    npu.set_compile_mode(jit_compile=False)
    npu.config.allow_internal_format = True  # Without this, a cast to NZ gives ND.
    soc_version = npu.get_soc_version()
    software = _npu_software(torch_npu)
    abilities = _npu_abilities(torch_npu, soc_version, software["cann"])
    chip = npu.get_device_properties(index)
    info = _accelerator_info(
        npu,
        kind="npu",
        index=index,
        chip=chip,
        cores=chip.cube_core_num,
        software=software,
        variants=_npu_variants(abilities),
    )
    if soc_version not in _A2_CHIPS and soc_version not in _A3_CHIPS:
        info.notices.append(
            f"the workloads are written for A2 and A3 chips, so on a {chip.name} many may fail"
        )
    return TorchDevice(info, Bench(info.device, torch_npu, abilities), npu)


def _npu_software(torch_npu: ModuleType) -> dict[str, str]:
    """The versions of torch, torch_npu, CANN and the driver."""

    def version_of(part: str, info_file: Path) -> str:
        reported = torch_npu.npu.utils.get_cann_version(part)
        return reported or _search_file(info_file, r"(?im)^version=(\S+)")

    toolkit = Path(os.environ.get("ASCEND_HOME_PATH", "/usr/local/Ascend/ascend-toolkit/latest"))
    toolkit_info = toolkit / f"{platform.machine()}-linux" / "ascend_toolkit_install.info"
    return {
        "torch": str(torch.__version__),
        "torch_npu": str(torch_npu.__version__),
        "cann": version_of("CANN", toolkit_info),
        "driver": version_of("DRIVER", Path("/usr/local/Ascend/driver/version.info")),
    }


def schema_abilities() -> dict[str, bool]:
    """Whether the registered torch-npu schemas give each ability that depends on the release."""
    ops = torch.ops.npu
    return {
        "dsa": hasattr(ops, "npu_lightning_indexer"),
        "recurrent_delta": hasattr(ops, "npu_recurrent_gated_delta_rule"),
        "chunk_delta": hasattr(ops, "npu_chunk_gated_delta_rule"),
        "qkv_norm": hasattr(ops, "npu_qkv_rms_norm_rope_cache"),
        "scatter_cache": (
            hasattr(ops, "npu_scatter_pa_kv_cache")
            and "cache_mode" in str(ops.npu_scatter_pa_kv_cache.default._schema)
        ),
    }


def _npu_abilities(torch_npu: ModuleType, soc_version: int, cann: str) -> frozenset[str]:
    abilities = {
        **schema_abilities(),
        "a3": soc_version in _A3_CHIPS,
        "cann9": not re.match(r"[1-8]\.", cann),
        "nnal": hasattr(torch.ops.atb, "_npu_reshape_and_cache"),
        "nsa": hasattr(torch_npu, "npu_nsa_select_attention_infer") and soc_version in _A2_CHIPS,
    }
    return _present(abilities)


def _npu_variants(abilities: frozenset[str]) -> Variants:
    cache_write = "scatter" if "scatter_cache" in abilities else "atb"
    return {
        "attention": {"variant": f"{cache_write}-write,whole-context"},
        "gemm int8": {"variant": "static"},
        "moe": {"variant": "routed-in-place"},
        "moe w8a8": {"variant": "fused"},
        "collective": {_EXPANSION_MODE: os.environ.get(_EXPANSION_MODE, "unset")},
    }


def _open_cuda(index: int) -> TorchDevice:
    """Open an NVIDIA GPU, or an AMD one, which torch also calls "cuda"."""
    _check_index(
        index,
        torch.cuda.device_count(),
        noun="GPU",
        check="that torch is a GPU build, and CUDA_VISIBLE_DEVICES",
    )
    torch.cuda.set_device(index)
    chip = torch.cuda.get_device_properties(index)
    software = _gpu_software()
    abilities = frozenset() if torch.version.hip else _nvidia_abilities(chip.major, chip.minor)
    info = _accelerator_info(
        torch.cuda,
        kind="cuda",
        index=index,
        chip=chip,
        cores=chip.multi_processor_count,
        software=software,
        variants={"attention": {"variant": "flash-drafts"}} if "flash" in abilities else {},
    )
    return TorchDevice(info, Bench(info.device, abilities=abilities), torch.cuda)


def _gpu_software() -> dict[str, str]:
    """The versions of torch, of CUDA or ROCm, and of the driver."""
    software = {"torch": str(torch.__version__)}
    if torch.version.hip:
        software["rocm"] = str(torch.version.hip)
        driver = "amdgpu"
    else:
        software["cuda"] = str(torch.version.cuda)
        driver = "nvidia"
    software["driver"] = _search_file(Path(f"/sys/module/{driver}/version"), r"(\S+)")
    return software


def _nvidia_abilities(major: int, minor: int) -> frozenset[str]:
    """The abilities of a GPU of that compute capability."""
    abilities = {
        "flash": (major, minor) >= (8, 0),
        "fp8": (major, minor) >= (9, 0),  # With a scale for each row.
        "grouped_mm": major in (9, 10) and hasattr(torch, "_grouped_mm"),
    }
    return _present(abilities)


def _open_cpu(name: str) -> TorchDevice:
    host = host_profile()
    if "OMP_NUM_THREADS" not in os.environ:
        # Leave a core free. Otherwise any other process stalls a thread, the rest wait for it,
        # and the noise is ten times as large.
        torch.set_num_threads(max(min(torch.get_num_threads(), host.cores - 1), 1))
    threads = torch.get_num_threads()
    chip = _search_file(Path("/proc/cpuinfo"), r"model name\s*:\s*(.+)")
    memory_bytes = int(host.memory_gib * GIB)
    info = DeviceInfo(
        kind="cpu",
        device=name,
        chip=chip,
        memory_bytes=memory_bytes,
        free_bytes=memory_bytes,
        cache_bytes=int(host.l2_mib * MIB),
        cores=threads,
        software={"torch": str(torch.__version__), "processor": chip, "threads": str(threads)},
    )
    load, _, _ = os.getloadavg()
    cores = os.cpu_count() or 1
    if load > cores:
        info.notices.append(
            f"this machine is busy (load {load:.1f} on {cores} cores), so times will be noisy"
        )
    return TorchDevice(info, Bench("cpu"))


def _accelerator_info(
    runtime: ModuleType,
    *,
    kind: str,
    index: int,
    chip: _ChipProperties,
    cores: int,
    software: dict[str, str],
    variants: Variants,
) -> DeviceInfo:
    free_bytes, memory_bytes = runtime.mem_get_info(index)
    visible = visible_devices(kind, os.environ)
    info = DeviceInfo(
        kind=kind,
        device=f"{kind}:{index}",
        chip=chip.name,
        memory_bytes=memory_bytes,
        free_bytes=free_bytes,
        cache_bytes=chip.L2_cache_size,
        cores=cores,
        software=software,
        identity=visible[index] if index < len(visible) else str(index),
        variants=variants,
    )
    used_bytes = memory_bytes - free_bytes
    if used_bytes > _BUSY_BYTES:
        info.notices.append(
            f"{used_bytes / GIB:.0f} GiB of {info.device} is already in use; "
            "another process there will spoil the times"
        )
    return info


def _check_index(index: int, device_count: int, *, noun: str, check: str) -> None:
    """Refuse a device that torch does not see, and tell the user what to `check`."""
    if index >= device_count:
        instead = "" if device_count else f". {_CPU_INSTEAD}"
        raise DeviceError(f"torch sees {counted(device_count, noun)}. Check {check}{instead}")


def _present(abilities: dict[str, bool]) -> frozenset[str]:
    return frozenset(name for name, is_present in abilities.items() if is_present)


def _search_file(path: Path, pattern: str) -> str:
    """The pattern's first group in a file, or "unknown"."""
    try:
        match = re.search(pattern, path.read_text(errors="replace"))
    except OSError:
        return "unknown"
    return match[1] if match else "unknown"
