"""`plan`'s own keywords as the caller gave them, and what both kinds of plan read from them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from opperf_ml.core import arguments
from opperf_ml.core.constants import assumed
from opperf_ml.core.files import PathOrName
from opperf_ml.simulation.loads import GivenLoad, GivenTable
from opperf_ml.simulation.sizing.choices import MOST_DEVICES

_OUTPUT_SPREAD = assumed(
    0.2, "Real answers differ in length, and this much keeps a closed loop from moving in bursts."
)


@dataclass(frozen=True)
class Keywords:
    """Each field is `plan`'s keyword of that name. Those about the model are in `Subject`."""

    devices: int | None
    input_tokens: int | None
    output_tokens: int | None
    rate: float | None
    arrivals: GivenTable | None
    hardware: PathOrName | Sequence[PathOrName] | None
    price: float | Sequence[float] | None
    ttft_ms: float | None
    tpot_ms: float | None
    percentile: float | None
    split: str | None
    deadlines: bool | None
    router: str | None
    requests: int | None
    seed: int | None
    output_spread: float | None
    max_batch_tokens: int | None
    accept_length: float
    decode_only: bool
    plot: PathOrName | None
    report: PathOrName | None

    @property
    def is_for_traffic(self) -> bool:
        return any(given is not None for given in (self.rate, self.arrivals, self.percentile))

    @property
    def chips(self) -> list[PathOrName | None]:
        """At least one. None stands for the default chip."""
        if isinstance(self.hardware, list | tuple):
            return list(self.hardware) or [None]
        return [cast("PathOrName | None", self.hardware)]

    @property
    def checked_devices(self) -> int | None:
        if self.devices is None:
            return None
        return arguments.whole("devices", self.devices, most=MOST_DEVICES)

    @property
    def ttft_us(self) -> float:
        return _target_us("ttft_ms", self.ttft_ms)

    @property
    def tpot_us(self) -> float:
        return _target_us("tpot_ms", self.tpot_ms)

    @property
    def load(self) -> GivenLoad:
        usual_spread = _OUTPUT_SPREAD if self.arrivals is None else 0.0
        return GivenLoad(
            rate=self.rate,
            arrivals=self.arrivals,
            input_tokens=self.input_tokens,
            output_tokens=self.output_tokens,
            requests=self.requests,
            output_spread=usual_spread if self.output_spread is None else self.output_spread,
            seed=0 if self.seed is None else self.seed,
        )


def _target_us(name: str, target_ms: float | None) -> float:
    """A target that was not given is infinite."""
    return math.inf if target_ms is None else 1000 * arguments.positive(name, target_ms)
