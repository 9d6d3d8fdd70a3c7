"""SGLang, which runs any step with a prompt eagerly."""

from dataclasses import replace

from opperf_ml.llm.backends.base import Backend, Kernels
from opperf_ml.llm.backends.sglang_launcher import SglangAscendLauncher, SglangLauncher
from opperf_ml.llm.backends.vllm import GPU_HOST_COSTS, GPU_KERNELS, default_capture_sizes
from opperf_ml.llm.backends.vllm_ascend import ASCEND_HOST_COSTS, CANN_KERNELS

_ON_NVIDIA = Backend(
    name="sglang-nvidia",
    engine="sglang",
    vendors=("nvidia",),
    kernels=GPU_KERNELS,
    assumed_host_costs=GPU_HOST_COSTS,
    capture_sizes=default_capture_sizes,
    launcher=SglangLauncher(),
)
_ON_AMD = replace(
    _ON_NVIDIA,
    name="sglang-amd",
    vendors=("amd",),
    assumed_host_costs=_ON_NVIDIA.host_costs,
    assumptions=("SGLang is taken to have the host costs and graphs that it has on NVIDIA GPUs",),
)
_ON_OTHERS = replace(_ON_AMD, name="sglang-other", vendors=("other",), kernels=Kernels())
_ON_ASCEND = Backend(
    name="sglang-ascend",
    engine="sglang",
    vendors=("ascend",),
    kernels=CANN_KERNELS,
    assumed_host_costs=ASCEND_HOST_COSTS,
    capture_sizes=default_capture_sizes,
    launcher=SglangAscendLauncher(quantises_to_fp8=False),
    assumptions=("SGLang is taken to fuse kernels and dispatch to experts as vLLM-Ascend does",),
)

BACKENDS = (_ON_NVIDIA, _ON_AMD, _ON_OTHERS, _ON_ASCEND)
