"""What a serving engine adds to a step: padding to its captured graphs, and time on the host."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from opperf_ml.core import arguments
from opperf_ml.core.errors import UsageError
from opperf_ml.hardware import Hardware

ENGINES = ("vllm", "sglang", "trtllm")
FITTED = Path(__file__).with_name("engines.json")  # By `experiments/fit_engines.py`.
MOST_CAPTURED = 4096
_DEFAULT_REQUESTS, _DEFAULT_MOST_CAPTURED = 256, 512


class HostCosts(NamedTuple):
    """step = max(device, floor) + step_us + request_us * requests

    The floor is the host's work while the device runs: `hidden_request_us` for each request, and for each kernel
    `replay_us` in a graph or `launch_us` outside one.
    """

    step_us: float = 0.0
    request_us: float = 0.0
    hidden_request_us: float = 0.0
    replay_us: float = 0.0
    launch_us: float = 0.0

    def floor_us(self, kernels: int, launched: Any) -> Any:
        return self.launch_us * launched + self.replay_us * (kernels - launched)


@dataclass(frozen=True)
class Engine:
    name: str | None  # None for a runtime with next to no host time.
    costs: HostCosts
    capture_sizes: tuple[int, ...]  # Rising token counts.

    @classmethod
    def of(
        cls, name: Any, hardware: Hardware, decode_tokens: int, capture_sizes: Iterable[int] | None
    ) -> "Engine":
        name = (
            None
            if name is None
            else arguments.one_of("engine", str(name).removesuffix("-ascend"), ENGINES)
        )
        if name == "trtllm" and hardware.vendor == "ascend":
            raise UsageError(f"`engine=` is trtllm, which does not run on {hardware.name}")
        if capture_sizes is None:
            capture_sizes = (
                default_capture_sizes(decode_tokens) if name and hardware.vendor != "cpu" else ()
            )
        elif isinstance(capture_sizes, str) or not isinstance(capture_sizes, Iterable):
            raise UsageError(
                f"`capture_sizes=` is {capture_sizes!r:.60}; it must be a list of token counts"
            )
        sizes = {
            arguments.whole("capture_sizes", each, most=MOST_CAPTURED) for each in capture_sizes
        }
        return cls(name, host_costs(name, hardware.vendor), tuple(sorted(sizes)))

    @property
    def captures_prompts(self) -> bool:
        """vLLM replays the pieces between attention calls. The others run any step with a prompt eagerly."""
        return self.name == "vllm"


def default_capture_sizes(decode_tokens: int) -> list[int]:
    most = min(_DEFAULT_REQUESTS * decode_tokens, _DEFAULT_MOST_CAPTURED)
    sizes = (1, 2, 4, *range(8, 256, 8), *range(256, most + 1, 16))
    return [-(-size // decode_tokens) * decode_tokens for size in sizes]


def host_costs(engine: str | None, vendor: str) -> HostCosts:
    """A pair that no published run covers takes the engine's costs on NVIDIA."""
    by_vendor = fitted()["hosts"].get(engine, {})
    return HostCosts(**by_vendor.get(vendor, by_vendor.get("nvidia", {})))


@cache
def fitted() -> dict[str, Any]:
    return json.loads(FITTED.read_bytes())
