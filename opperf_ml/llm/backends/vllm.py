"""vLLM on GPUs and CPUs, and what its Ascend plugin shares with it."""

from dataclasses import replace

from opperf_ml.core.constants import assumed, documented
from opperf_ml.core.rounding import next_multiple
from opperf_ml.llm.backends import memory_rules
from opperf_ml.llm.backends.base import Backend, HostCosts, Kernels
from opperf_ml.llm.backends.vllm_launcher import VllmLauncher

_DEFAULT_REQUESTS = documented(256, "vLLM's default max_num_seqs on all but the largest GPUs.")
MOST_CAPTURED_BY_DEFAULT = documented(
    512, "vLLM's default limit on the tokens of a captured graph."
)
_SECOND_STREAM_TOKENS = documented(
    256, "Up to this many tokens, vLLM on a GPU runs a shared expert on a second stream."
)
GPU_HOST_COSTS = assumed(
    HostCosts(step_us=300, request_us=5, hidden_request_us=10, replay_us=2, launch_us=30),
    "Python's costs on a recent x86 server. The fit starts from these.",
)
_CPU_HOST_COSTS = assumed(
    HostCosts(step_us=300, request_us=15),
    "Scheduling costs what it does beside a GPU, but nothing hides it, and nothing is launched.",
)

GPU_KERNELS = Kernels(
    experts_gather_their_rows=True,
    shared_expert_overlap_tokens=_SECOND_STREAM_TOKENS,
)


def default_capture_sizes(decode_tokens: int) -> list[int]:
    most = min(_DEFAULT_REQUESTS * decode_tokens, MOST_CAPTURED_BY_DEFAULT)
    sizes = [1, 2, 4, *range(8, 256, 8), *range(256, most + 1, 16)]
    return [next_multiple(size, decode_tokens) for size in sizes]


_ON_NVIDIA = Backend(
    name="vllm-nvidia",
    engine="vllm",
    vendors=("nvidia",),
    kernels=GPU_KERNELS,
    assumed_host_costs=GPU_HOST_COSTS,
    capture_sizes=default_capture_sizes,
    captures_prompts=True,
    launcher=VllmLauncher(),
    memory_rules=memory_rules.VLLM_ON_NVIDIA,
)
_ON_AMD = replace(
    _ON_NVIDIA,
    name="vllm-amd",
    vendors=("amd",),
    assumed_host_costs=_ON_NVIDIA.host_costs,
    memory_rules=memory_rules.VLLM_ON_OTHER_GPUS,
    assumptions=("vLLM is taken to have the host costs and graphs that it has on NVIDIA GPUs",),
)
_ON_OTHERS = replace(_ON_AMD, name="vllm-other", vendors=("other",), kernels=Kernels())
_ON_CPUS = Backend(
    name="vllm-cpu",
    engine="vllm",
    vendors=("cpu",),
    kernels=Kernels(),
    assumed_host_costs=_CPU_HOST_COSTS,
    launcher=VllmLauncher(quantises_to_fp8=False),
    memory_rules=memory_rules.VLLM_ON_CPUS,
)

BACKENDS = (_ON_NVIDIA, _ON_AMD, _ON_OTHERS, _ON_CPUS)
