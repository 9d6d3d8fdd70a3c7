"""A bundle, which is the models of one op's regimes on one chip."""

from dataclasses import dataclass

import numpy as np

from opperf_ml.bundle.regime import RegimeModel
from opperf_ml.core.dtypes import twins
from opperf_ml.features import describe
from opperf_ml.hardware import Hardware
from opperf_ml.ops import Family


@dataclass(frozen=True)
class Bundle:
    """What one training gives, and one file stores.

    Attributes:
        family: The op.
        hardware: The chip's profile at the time of training.
        regimes: The model of each regime that was measured, by the regime's name.
    """

    family: Family
    hardware: Hardware
    regimes: dict[str, RegimeModel]

    def same_kernel(self, regime: str) -> str | None:
        """Name the bundle's regime that runs the same device kernel as `regime`, if it has one.

        That is `regime` itself, or else the same variant in a twin dtype, as fp16 is of bf16.
        """
        wanted = self.family.regime_parts[regime]
        for dtype in twins(wanted.dtype):
            name = wanted._replace(dtype=dtype).name
            if name in self.regimes:
                return name
        return None

    def has_seen(self, codes: np.ndarray, through_base: bool = False) -> np.ndarray:
        """Say for each shape whether the model that answers for it was fitted to it.

        With `through_base`, the shapes of the models that it was adapted from count too.
        """
        regime_numbers = describe(self.family, self.hardware, codes).regimes
        seen = np.zeros(len(codes), bool)
        for number in np.unique(regime_numbers):
            name = self.same_kernel(self.family.regimes[number])
            if name:
                rows = regime_numbers == number
                seen[rows] = self.regimes[name].has_seen(self.family, codes[rows], through_base)
        return seen
