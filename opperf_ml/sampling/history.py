"""What a sampler has asked for and been told, and the quick model that can be fitted to that."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

import numpy as np

from opperf_ml.features import Description, describe
from opperf_ml.hardware import Hardware
from opperf_ml.ops import Family, Shape

if TYPE_CHECKING:
    from opperf_ml.fitting.smooth import SmoothFit


class History:
    """The shapes that have been taken: measured already, or pending until their result comes.

    Attributes:
        family: The op.
        measured: The shapes that have a time, in the order in which they were told.
        latency_us: Their times.
        failed: The shapes that gave no time.
    """

    def __init__(self, family: Family, hardware: Hardware) -> None:
        self.family = family
        self._hardware = hardware
        self.measured: list[Shape] = []
        self.latency_us: list[float] = []
        self.failed: list[Shape] = []
        self._pending: dict[tuple[object, ...], Shape] = {}

    @property
    def pending(self) -> list[Shape]:
        return list(self._pending.values())

    @property
    def taken_count(self) -> int:
        return len(self.measured) + len(self._pending)

    def add_pending(self, shape: Shape) -> None:
        self._pending[self.family.key(shape)] = shape

    def add_result(self, shape: Shape, latency_us: float | None) -> None:
        """Record a time, or None for a failure."""
        self._pending.pop(self.family.key(shape), None)
        if latency_us is None:
            self.failed.append(shape)
        else:
            self.measured.append(shape)
            self.latency_us.append(latency_us)

    def describe(self, shapes: Sequence[Shape]) -> Description:
        return describe(self.family, self._hardware, self.family.encode(shapes))

    def fit(self, count: int | None = None) -> "dict[int, SmoothFit]":
        """Each regime's roofline and trend, from all measured shapes or from the first `count`."""
        # Imported late, so that a strategy that fits nothing does not need SciPy.
        from opperf_ml.fitting.groups import StartingPoint
        from opperf_ml.fitting.smooth import fit_one_timing

        start = StartingPoint(self.family, self._hardware)
        shapes = self.describe(self.measured[:count])
        return fit_one_timing(start, shapes, np.array(self.latency_us[:count]))

    def errors_after(self, count: int) -> np.ndarray:
        """The relative error of each later shape, as predicted from the first `count` alone.

        It is 1 for a shape whose regime has none of those.
        """
        later = self.describe(self.measured[count:])
        later_us = np.array(self.latency_us[count:])
        with one_thread():
            fits = self.fit(count)
        errors = np.ones(len(later))
        for regime, smooth in fits.items():
            in_regime = later.regimes == regime
            if in_regime.any():
                predicted_us = smooth.predict_us(self.family, later[in_regime])
                errors[in_regime] = np.abs(predicted_us / later_us[in_regime] - 1)
        return errors


def one_thread() -> AbstractContextManager[object]:
    """Keep linear algebra to one thread.

    That gives the same choices on any machine, and leaves the cores to a worker that is measuring.
    """
    from threadpoolctl import threadpool_limits

    return threadpool_limits(1)
