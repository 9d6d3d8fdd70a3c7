"""How a model is run, whichever model it is: the chip, the split, the types and the backend."""

from dataclasses import dataclass

from opperf_ml.core.rounding import ceil_div
from opperf_ml.hardware import Hardware
from opperf_ml.llm.backends import Backend
from opperf_ml.llm.options import DeploymentOptions
from opperf_ml.llm.precision import Precision


@dataclass(frozen=True)
class Setup:
    hardware: Hardware
    options: DeploymentOptions  # As the user gave them. The fields below settle their defaults.
    precision: Precision
    backend: Backend
    capture_sizes: tuple[int, ...]  # The rising token counts that have a captured graph.
    draft: str
    # Those of the backend's own kernels that are priced as themselves, and not as a like op.
    measured_kernels: frozenset[str]

    @property
    def tp(self) -> int:
        return self.options.tp

    @property
    def ep(self) -> int:
        return self.options.ep

    @property
    def replicas(self) -> int:
        """The data-parallel ranks that share experts: past tp, ep spans several."""
        return max(self.ep // self.tp, 1)

    @property
    def speculative_tokens(self) -> int:
        return self.options.speculative_tokens

    @property
    def decode_tokens(self) -> int:
        """The new tokens of one decode: its own, and the draft tokens that it verifies."""
        return 1 + self.speculative_tokens

    @property
    def most_captured(self) -> int:
        """A step of more tokens than this runs eagerly."""
        return max(self.capture_sizes, default=0)

    def share(self, size: int) -> int:
        """One device's part of a dimension that tensor parallelism splits."""
        return ceil_div(size, self.tp)
