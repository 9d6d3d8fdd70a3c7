"""No engine: each vendor's usual kernels, with no time on the host and no padding to graphs."""

from opperf_ml.llm.backends.base import Backend, HostCosts, Kernels
from opperf_ml.llm.backends.vllm import GPU_KERNELS
from opperf_ml.llm.backends.vllm_ascend import CANN_KERNELS


def _device_only(name: str, vendors: tuple[str, ...], kernels: Kernels) -> Backend:
    return Backend(name, None, vendors, kernels, assumed_host_costs=HostCosts())


BACKENDS = (
    _device_only("npu", ("ascend",), CANN_KERNELS),
    _device_only("gpu", ("nvidia", "amd"), GPU_KERNELS),
    _device_only("plain", ("cpu", "other"), Kernels()),
)
