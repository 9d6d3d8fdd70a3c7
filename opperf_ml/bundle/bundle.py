"""A bundle: one op's regimes for one chip."""

from dataclasses import dataclass

import numpy as np

from opperf_ml.bundle.regime import RegimeModel
from opperf_ml.core.dtypes import twins
from opperf_ml.features import describe
from opperf_ml.hardware import Hardware
from opperf_ml.ops import Family


@dataclass(frozen=True)
class Bundle:
    family: Family
    hardware: Hardware
    regimes: dict[str, RegimeModel]

    def same_kernel(self, regime: str) -> str | None:
        """Its regime of this name, or of a twin of that dtype."""
        wanted = self.family.regime_parts[regime]
        names = (wanted._replace(dtype=twin).name for twin in twins(wanted.dtype))
        return next((name for name in names if name in self.regimes), None)

    def has_seen(self, codes: np.ndarray, through_base: bool = False) -> np.ndarray:
        """Which of these shapes the model that answers for them was fitted to."""
        numbers, seen = (
            describe(self.family, self.hardware, codes).regimes,
            np.zeros(len(codes), bool),
        )
        for number in np.unique(numbers):
            if name := self.same_kernel(self.family.regimes[number]):
                seen[numbers == number] = self.regimes[name].has_seen(
                    self.family, codes[numbers == number], through_base
                )
        return seen
