"""How a step's time divides among the stages of a pipeline."""

from opperf_ml.llm.forward import operators
from opperf_ml.llm.operator import Load, Operator
from opperf_ml.llm.typical_shapes import Requests, driver_loads
from opperf_ml.step.pricer import StepPricer


class StageShares:
    """Shares change slowly with a batch's size, so batches within a factor of two get the same."""

    def __init__(self, pricer: StepPricer) -> None:
        self._pricer = pricer
        deployment = pricer.deployment
        stages = deployment.stages if deployment.pp > 1 else ()
        self._operators = [operators(deployment, stage) for stage in stages]
        self._by_size: dict[tuple[int, int, int], tuple[float, ...]] = {}

    def __call__(self, batch: Requests) -> tuple[float, ...]:
        """Each stage's share of a step with some work, its send included. They add up to 1."""
        if not self._operators:
            return (1.0,)
        size = (
            _power_of_two_within(len(batch)),
            _power_of_two_within(sum(new for new, _ in batch) // len(batch)),
            _power_of_two_within(sum(cached for _, cached in batch) // len(batch)),
        )
        if size not in self._by_size:
            requests, new, cached = size
            self._by_size[size] = self._shares([(new, cached)] * requests)
        return self._by_size[size]

    def _shares(self, batch: Requests) -> tuple[float, ...]:
        loads = driver_loads(self._pricer.deployment, batch)
        times_us = [self._device_us(listed, loads) for listed in self._operators]
        return tuple(time_us / sum(times_us) for time_us in times_us)

    def _device_us(self, listed: list[Operator], loads: dict[int, Load]) -> float:
        time_us = self._pricer.operator_times.time_us
        return float(sum(time_us(operator, loads[operator.driver]).sum() for operator in listed))


def _power_of_two_within(count: int) -> int:
    return 1 << int(count).bit_length() >> 1
