"""The time of a step's operators, from the models of their families."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from opperf_ml.bundle.timing import SERVING
from opperf_ml.features import describe
from opperf_ml.hardware import Hardware
from opperf_ml.llm.deployment import Deployment
from opperf_ml.llm.operator import Load, Operator
from opperf_ml.ops import FAMILIES, Shape
from opperf_ml.query import entry_points
from opperf_ml.query.answers import Answers
from opperf_ml.query.catalogue import Catalogue
from opperf_ml.query.checks import notice_answers


class OperatorTimes:
    """Holds the models that some operators need, in serving timing."""

    def __init__(
        self, operators: Iterable[Operator], hardware: Hardware, catalogue: Catalogue
    ) -> None:
        families = dict.fromkeys(operator.family for operator in operators)
        entry_points.prepare([family.name for family in families])
        self._hardware = hardware
        self._models = {family: catalogue.load(family, hardware, SERVING) for family in families}

    def time_us(self, operator: Operator, load: Load) -> np.ndarray:
        """The time of all its calls, in each batch."""
        sized = operator.sized(load)
        call_us = np.zeros(len(sized.worth))
        call_us[sized.runs] = self._call_us(operator, sized.codes[sized.runs])
        time_us = operator.calls * sized.worth * call_us
        for larger in operator.no_slower_than:
            bound_us = self.time_us(replace(larger, calls=operator.calls), load)
            time_us = np.minimum(time_us, bound_us)
        return time_us

    def notice_unmeasured(self, op: str, shapes: Iterable[Shape], strict: bool) -> None:
        """Warn, or raise if `strict`, if one of these shapes was never measured on the chip."""
        (loaded,) = (loaded for family, loaded in self._models.items() if family.name == op)
        notice_answers(loaded, loaded.answers(loaded.family.encode(shapes)), strict)

    def answers(self, operator: Operator, codes: np.ndarray) -> Answers:
        """What its family's model says of these shapes."""
        return self._models[operator.family].answers(codes)

    def least_us(self, operator: Operator, codes: np.ndarray) -> np.ndarray:
        """The least that a call is taken to need, whatever the model says."""
        if not operator.fixed_us:
            return np.zeros(len(codes))
        moved_bytes = describe(operator.family, self._hardware, codes).bytes
        return operator.fixed_us + moved_bytes / self._hardware.chip().memory_rate

    def _call_us(self, operator: Operator, codes: np.ndarray) -> np.ndarray:
        is_new = np.diff(codes, axis=0, prepend=-1).any(axis=1)  # Padding repeats a shape.
        distinct = codes[is_new]
        predicted_us = np.empty(len(distinct))
        address = self._models[operator.family].address
        invalid_row, _ = entry_points.predict_rows()(address, distinct, predicted_us)
        assert invalid_row < 0, (operator.name, distinct[invalid_row])
        call_us = np.maximum(predicted_us, self.least_us(operator, distinct))
        return call_us[is_new.cumsum() - 1]


def measured_kernels(deployment: Deployment, catalogue: Catalogue) -> frozenset[str]:
    """Those of the backend's own kernels that have been measured on the chip.

    Until one is, a like op that was measured says more about it than its own formulas do.
    """
    own_kernels = deployment.backend.kernels.own_kernels
    measured = set()
    for family in FAMILIES.values():
        # Such kernels across devices are the experts'. A model that is not needed is not read.
        is_needed = deployment.ep > 1 or not family.across_devices
        if is_needed and own_kernels.intersection(family.variants):
            bundle = catalogue.bundle(deployment.hardware.name, family.name)
            regimes = bundle.regimes if bundle else ()
            measured |= {family.regime_parts[regime].variant for regime in regimes}
    return own_kernels & measured
