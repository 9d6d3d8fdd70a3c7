"""Opening a device through torch, and what differs between an NPU, a GPU and the CPU."""

import os
import platform
import re
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from opperf_ml.core.errors import DeviceError, counted
from opperf_ml.hardware.host import host_profile
from opperf_ml.hardware.profile import GIB, MIB
from opperf_ml.measure.device.protocol import DeviceInfo
from opperf_ml.measure.device.visibility import visible_devices
from opperf_ml.measure.workloads import Bench

_A2_CHIPS, _A3_CHIPS = (
    range(220, 226),
    range(250, 256),
)  # As torch.npu.get_soc_version numbers them.
_EXPANSION_MODE = "HCCL_OP_EXPANSION_MODE"
_OR_CPU = 'To measure the CPU instead, pass `device="cpu"`'
_BUSY_BYTES = 6 * GIB  # An idle 910B shows about 3.5 GiB in use.


@dataclass(frozen=True)
class Backend:
    info: DeviceInfo
    bench: Bench
    runtime: Any = None  # torch.npu or torch.cuda; None on the CPU.

    def synchronize(self) -> None:
        if self.runtime:
            self.runtime.synchronize()

    def release_memory(self) -> None:
        if self.runtime:
            self.runtime.empty_cache()

    def new_graph(self) -> Any:
        return self.runtime.NPUGraph() if self.info.kind == "npu" else self.runtime.CUDAGraph()


def open_backend(device: str) -> Backend:
    """`auto` is the first of NPU, GPU and CPU that is installed."""
    if device == "auto":
        device = "npu" if find_spec("torch_npu") else "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = device.partition(":")
    return (
        _open_cpu(device)
        if kind == "cpu"
        else {"npu": _open_npu, "cuda": _open_cuda}[kind](int(index or 0))
    )


def import_torch_npu() -> Any:
    if not find_spec("torch_npu"):
        raise DeviceError(
            "torch_npu is not installed. Install the torch-npu release that matches your CANN and torch"
        )
    try:
        import torch_npu
    except (ImportError, RuntimeError, OSError) as error:
        raise DeviceError(
            f"torch_npu is installed but does not load ({error.__cause__ or error!s:.200}). Source CANN's"
            " set_env.sh, usually /usr/local/Ascend/ascend-toolkit/set_env.sh, and check that torch-npu matches"
            f" torch and CANN. {_OR_CPU}"
        ) from error
    return torch_npu


def npu_software(torch_npu: Any) -> dict[str, str]:
    toolkit = Path(os.environ.get("ASCEND_HOME_PATH", "/usr/local/Ascend/ascend-toolkit/latest"))
    files = {
        "CANN": toolkit / f"{platform.machine()}-linux" / "ascend_toolkit_install.info",
        "DRIVER": Path("/usr/local/Ascend/driver/version.info"),
    }
    versions = {
        part.lower(): torch_npu.npu.utils.get_cann_version(part)
        or _found_in(path, r"(?im)^version=(\S+)")
        for part, path in files.items()
    }
    return {"torch": str(torch.__version__), "torch_npu": str(torch_npu.__version__), **versions}


def op_abilities(ops: Any) -> dict[str, bool]:
    """What a torch-npu release's schemas allow."""
    return {
        "dsa": hasattr(ops, "npu_lightning_indexer"),
        "recurrent_delta": hasattr(ops, "npu_recurrent_gated_delta_rule"),
        "chunk_delta": hasattr(ops, "npu_chunk_gated_delta_rule"),
        "qkv_norm": hasattr(ops, "npu_qkv_rms_norm_rope_cache"),
        "scatter_cache": hasattr(ops, "npu_scatter_pa_kv_cache")
        and "cache_mode" in str(ops.npu_scatter_pa_kv_cache.default._schema),
    }


def _open_npu(index: int) -> Backend:
    torch_npu = import_torch_npu()
    npu = torch_npu.npu
    _check_index("NPU", index, npu.device_count(), "`npu-smi info` and ASCEND_RT_VISIBLE_DEVICES")
    npu.set_device(index)
    npu.set_compile_mode(jit_compile=False)
    npu.config.allow_internal_format = True  # Or a cast to NZ gives ND.
    soc, software = npu.get_soc_version(), npu_software(torch_npu)
    abilities = {
        **op_abilities(torch.ops.npu),
        "a3": soc in _A3_CHIPS,
        "cann9": not re.match(r"[1-8]\.", software["cann"]),
        "nnal": hasattr(torch.ops.atb, "_npu_reshape_and_cache"),
        "nsa": hasattr(torch_npu, "npu_nsa_select_attention_infer") and soc in _A2_CHIPS,
    }
    chip = npu.get_device_properties(index)
    cache_write = "scatter" if abilities["scatter_cache"] else "atb"
    variants = {
        "attention": {"variant": f"{cache_write}-write,whole-context"},
        "gemm int8": {"variant": "static"},
        "moe": {"variant": "routed-in-place"},
        "moe w8a8": {"variant": "fused"},
        "collective": {_EXPANSION_MODE: os.environ.get(_EXPANSION_MODE, "unset")},
    }
    info = _accelerator(npu, f"npu:{index}", chip, chip.cube_core_num, software, variants)
    if soc not in _A2_CHIPS and soc not in _A3_CHIPS:
        info.notices.append(
            f"the workloads are written for A2 and A3 chips, so on a {chip.name} many may fail"
        )
    return Backend(info, Bench(info.device, torch_npu, _those_held(abilities)), npu)


def _open_cuda(index: int) -> Backend:
    _check_index(
        "GPU",
        index,
        torch.cuda.device_count(),
        "that torch is a GPU build, and CUDA_VISIBLE_DEVICES",
    )
    torch.cuda.set_device(index)
    chip, hip = torch.cuda.get_device_properties(index), torch.version.hip
    software = {
        "torch": str(torch.__version__),
        "rocm" if hip else "cuda": str(hip or torch.version.cuda),
    }
    software["driver"] = _found_in(
        Path(f"/sys/module/{'amdgpu' if hip else 'nvidia'}/version"), r"(\S+)"
    )
    generation = (0, 0) if hip else (chip.major, chip.minor)
    abilities = {
        "flash": generation >= (8, 0),
        "fp8": generation >= (9, 0),  # With a scale for each row.
        "grouped_mm": generation[0] in (9, 10) and hasattr(torch, "_grouped_mm"),
    }
    variants = {"attention": {"variant": "flash-drafts"}} if abilities["flash"] else {}
    info = _accelerator(
        torch.cuda, f"cuda:{index}", chip, chip.multi_processor_count, software, variants
    )
    return Backend(info, Bench(info.device, None, _those_held(abilities)), torch.cuda)


def _open_cpu(device: str) -> Backend:
    host = host_profile()
    if "OMP_NUM_THREADS" not in os.environ:
        # With no core to spare, any other process stalls a thread and the rest wait for it: tenfold noise.
        torch.set_num_threads(max(min(torch.get_num_threads(), host.cores - 1), 1))
    threads = torch.get_num_threads()
    chip = _found_in(Path("/proc/cpuinfo"), r"model name\s*:\s*(.+)")
    software = {"torch": str(torch.__version__), "processor": chip, "threads": str(threads)}
    memory, cache = int(host.memory_gib * GIB), int(host.l2_mib * MIB)
    load, cores = os.getloadavg()[0], os.cpu_count() or 1
    busy = f"this machine is busy (load {load:.1f} on {cores} cores), so times will be noisy"
    notices = [busy] if load > cores else []
    info = DeviceInfo(
        "cpu", device, chip, memory, memory, cache, threads, software, notices=notices
    )
    return Backend(info, Bench("cpu"))


def _accelerator(
    runtime: Any,
    device: str,
    chip: Any,
    cores: int,
    software: dict[str, str],
    variants: dict[str, dict[str, str]],
) -> DeviceInfo:
    kind, index = device.split(":")
    free, total = runtime.mem_get_info(int(index))
    busy = f"{(total - free) / GIB:.0f} GiB of {device} is already in use; another process there will spoil the times"
    notices = [busy] if total - free > _BUSY_BYTES else []
    visible = visible_devices(kind, os.environ)
    identity = visible[int(index)] if int(index) < len(visible) else index
    sizes = total, free, chip.L2_cache_size, cores
    return DeviceInfo(kind, device, chip.name, *sizes, software, identity, notices, variants)


def _check_index(name: str, index: int, count: int, cure: str) -> None:
    if index >= count:
        instead = "" if count else f". {_OR_CPU}"
        raise DeviceError(f"torch sees {counted(count, name)}. Check {cure}{instead}")


def _those_held(abilities: dict[str, bool]) -> frozenset[str]:
    return frozenset(name for name, held in abilities.items() if held)


def _found_in(path: Path, pattern: str) -> str:
    try:
        found = re.search(pattern, path.read_text(errors="replace"))
    except OSError:
        found = None
    return found[1] if found else "unknown"
