"""What each backend keeps in a device's memory beside the weights, and how it pages its cache."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from opperf_ml.core.constants import assumed, documented, fitted
from opperf_ml.core.rounding import ceil_div, next_multiple
from opperf_ml.hardware import Hardware


class MemoryCosts(NamedTuple):
    """The figures that an engine's source does not settle."""

    runtime_gib: float = 0.0  # Outside torch, on a device that works alone.
    library_gib: float = 0.0  # What the communication library adds once, with its first group.
    dispatch_gib: float = 0.0  # The buffers of the group in which ranks send tokens to experts.
    graph_layer_mib: float = 0.0  # The captured graphs of one layer.
    sampler_copies: float = 0.0  # Copies of the logits in fp32 that the trial step holds at once.
    encoder_copies: float = 0.0  # Tensors of its own width that an encoder holds for each patch.


class StepLimits(NamedTuple):
    max_batch_tokens: int
    max_requests: int


class Page(NamedTuple):
    """One layer's page in a hybrid model. It holds a block of keys and values, or one state."""

    tokens: int
    extra_bytes: int = 0  # Beside those tokens' keys and values.


_ASCEND_COSTS = fitted(
    MemoryCosts(runtime_gib=0.2, dispatch_gib=1.77, graph_layer_mib=13.5, encoder_copies=9.92),
    "By experiments/fit_memory.py, to the logs of vLLM-Ascend 0.11 to 0.23.",
)
_NVIDIA_COSTS = fitted(
    MemoryCosts(
        runtime_gib=0.283,
        library_gib=1.43,
        sampler_copies=2.97,
        encoder_copies=_ASCEND_COSTS.encoder_copies,
    ),
    "By experiments/fit_memory.py, to vLLM 0.19's logs on H100s. None shows an encoder's trial, so"
    " that figure is Ascend's.",
)
GROUP_MIB = documented(
    400, "HCCL gives a group an input and an output buffer of 200 MiB. NCCL is taken to be alike."
)
_USUAL_LIMITS = documented(StepLimits(2048, 256), "The defaults of vLLM 0.23's server.")
_LARGE_GPU_LIMITS = documented(StepLimits(8192, 1024), "vLLM 0.23's defaults on a large GPU.")
_LARGE_GPU_GIB = documented(70, "vLLM calls a GPU of this size large, unless it is an A100.")
_GPU_BLOCK_TOKENS = documented(16, "vLLM's attention kernels take blocks in multiples of this.")
_ASCEND_BLOCK_TOKENS = documented(128, "vLLM-Ascend's kernels take blocks in multiples of this.")
_ASCEND_VISIBLE_SHARE = assumed(0.95, "Logs show 95% to 96% of 64 GiB, and 92% of 32 GiB.")
_GPU_VISIBLE_SHARE = assumed(0.99, "As on the H100, whose logs show 79.19 of 80 GiB.")


def _usual_limits(hardware: Hardware) -> StepLimits:
    return _USUAL_LIMITS


def _gpu_limits(hardware: Hardware) -> StepLimits:
    is_large = hardware.memory_gib >= _LARGE_GPU_GIB and "a100" not in hardware.name
    return _LARGE_GPU_LIMITS if is_large else _USUAL_LIMITS


def _page_that_covers_a_state(token_bytes: int, state_bytes: int, convolution_bytes: int) -> Page:
    return Page(next_multiple(ceil_div(state_bytes, token_bytes), _GPU_BLOCK_TOKENS))


def _page_whose_keys_cover_a_state(
    token_bytes: int, state_bytes: int, convolution_bytes: int
) -> Page:
    """vLLM-Ascend 0.23 keeps every tensor contiguous. So a state lies where a block's keys would,
    the values' half stays empty, and every page has room for a convolution's inputs."""
    key_bytes = ceil_div(token_bytes, 2)
    tokens = ceil_div(state_bytes - convolution_bytes, key_bytes)
    return Page(next_multiple(tokens, _ASCEND_BLOCK_TOKENS), extra_bytes=convolution_bytes)


@dataclass(frozen=True)
class MemoryRules:
    costs: MemoryCosts
    is_fitted: bool = False  # Whether the costs come from this backend's own logs.
    visible_share: float = 1.0  # Of a chip's memory, where its profile does not say.
    block_tokens: int = _GPU_BLOCK_TOKENS  # The cache's blocks, in a model that keeps no state.
    default_limits: Callable[[Hardware], StepLimits] = _usual_limits
    # From the bytes of one layer's token, its state, and the convolution's part of that state.
    hybrid_page: Callable[[int, int, int], Page] = _page_that_covers_a_state
    # Otherwise the room that it keeps is for steps within its default limits, whatever is asked.
    tries_its_limits: bool = True
    keeps_expert_buffers: bool = False  # Otherwise they are freed before sampling.
    copies_latent_weights: bool = False  # Whether MLA's absorbed matrices are copies, or views.
    assumptions: tuple[str, ...] = ()


VLLM_ON_NVIDIA = MemoryRules(
    _NVIDIA_COSTS,
    is_fitted=True,
    visible_share=_GPU_VISIBLE_SHARE,
    default_limits=_gpu_limits,
    keeps_expert_buffers=True,
    assumptions=(
        "graphs are taken to lie outside the engine's share, as in vLLM 0.19; vLLM 0.23 takes its"
        " estimate of them from the cache",
    ),
)
VLLM_ON_OTHER_GPUS = replace(
    VLLM_ON_NVIDIA,
    is_fitted=False,
    assumptions=("vLLM is taken to use memory as it does on NVIDIA GPUs",),
)
VLLM_ON_CPUS = MemoryRules(
    MemoryCosts(),
    assumptions=("the engine is taken to have its whole share of the host's memory to itself",),
)
VLLM_ASCEND = MemoryRules(
    _ASCEND_COSTS,
    is_fitted=True,
    visible_share=_ASCEND_VISIBLE_SHARE,
    block_tokens=_ASCEND_BLOCK_TOKENS,
    hybrid_page=_page_whose_keys_cover_a_state,
    copies_latent_weights=True,
)
