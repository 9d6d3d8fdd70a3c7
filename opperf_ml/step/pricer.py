"""The plain Python face of the compiled step: it makes the tables, and passes their addresses."""

import math
from array import array
from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from opperf_ml.core.constants import assumed
from opperf_ml.llm.deployment import Deployment
from opperf_ml.llm.drivers import TOKENS
from opperf_ml.llm.forward import operators
from opperf_ml.llm.graphs import Replay
from opperf_ml.llm.options import MOST_CAPTURED_TOKENS
from opperf_ml.llm.typical_shapes import driver_loads
from opperf_ml.query.catalogue import Catalogue
from opperf_ml.step import kernel, tables
from opperf_ml.step.attention_shares import COUNTS, POINTS
from opperf_ml.step.batch import Batch, batch_error, checked_others, packed_batch
from opperf_ml.step.correction.apply import StepTimes
from opperf_ml.step.correction.kalman import Correction, Margins
from opperf_ml.step.kernel import BAD_REQUEST, PackedRanks, PackedStep, Work
from opperf_ml.step.operator_times import OperatorTimes

_LAUNCHES_BETWEEN_GRAPHS = assumed(
    3, "For each layer of a piecewise graph: one piece, the cache write and the attention."
)
# Places in what the compiled `price` returns.
_TIME_US = 0
_PROMPT_TOKENS = 1 + StepTimes._fields.index("prompt_tokens")


class _OtherRanks:
    """The other ranks' batches, packed. `address` is valid for as long as this object lives."""

    def __init__(self, works: Sequence[Work] = (), replicas: int = 1) -> None:
        self._greatest = np.max([Work(), *works], axis=0)
        packed = PackedRanks(
            work_at=self._greatest.ctypes.data,
            own_share=1 - len(works) / replicas,
            mean_tokens=sum(work.tokens for work in works) / replicas,
        )
        self._packed = np.array(packed, np.float64)
        self.address = self._packed.ctypes.data
        self.have_work = any(work.tokens for work in works)


_RANKS_LIKE_OURS = _OtherRanks()


class StepPricer:
    """Prices a deployment's batches. Nothing here changes once it is made."""

    def __init__(self, deployment: Deployment, catalogue: Catalogue) -> None:
        self.deployment = deployment
        self.operators = operators(deployment)
        self.operator_times = OperatorTimes(self.operators, deployment.hardware, catalogue)
        self._compiled = kernel.compiled()
        self._tables = tables.by_count(deployment, self.operators, self.operator_times.time_us)
        self.one_token_us = float(self._tables[0, 1].sum())
        self._kept_arrays: list[np.ndarray] = []
        self._address = self._keep(self._packed())

    def time_us(
        self, correction: Correction, margins: Margins, batch: Batch, others: Iterable[Batch] | None
    ) -> float:
        """The corrected time, with the margin for its kind of step. 0 if no rank has work."""
        priced = self._price(correction, packed_batch(batch), others)
        if not priced:
            return 0.0
        return priced[_TIME_US] * (margins.prompt if priced[_PROMPT_TOKENS] else margins.decode)

    def packed_time_us(self, correction: Correction, packed: "array[int]") -> float:
        """The corrected time of a batch that is packed already. 0 if it is empty."""
        priced = self._price(correction, packed, None)
        return priced[_TIME_US] if priced else 0.0

    def time_and_parts(
        self, correction: Correction, batch: Batch, others: Iterable[Batch] | None = None
    ) -> tuple[float, StepTimes] | None:
        """The corrected time, and the times that it is made from. None if no rank has work."""
        priced = self._price(correction, packed_batch(batch), others)
        if not priced:
            return None
        time_us, *times = priced
        return time_us, StepTimes(*times)

    def largest_chunk(
        self,
        correction: Correction,
        margins: Margins,
        running: Batch,
        others: Iterable[Batch] | None,
        *,
        budget_us: float,
        limit: int,
        cached: int,
        align: int,
    ) -> int:
        ranks = self._ranks(others)
        packed = packed_batch(running)
        batch_at, numbers = packed.buffer_info()
        chunk = self._compiled.largest_chunk(
            self._address,
            correction.address,
            ranks.address,
            batch_at,
            numbers // 2,
            _room_for_curves(numbers // 2 + 1),
            margins.decode,
            margins.prompt,
            budget_us,
            limit,
            float(cached),
            align,
        )
        if chunk == BAD_REQUEST:
            raise batch_error(packed)
        return chunk

    def work(self, batch: Batch) -> Work:
        packed = packed_batch(batch)
        batch_at, numbers = packed.buffer_info()
        requests = numbers // 2
        totals = self._compiled.summarise(
            self._address, batch_at, requests, _room_for_curves(requests)
        )
        work = Work(*totals)
        if math.isnan(work.attention_us):
            raise batch_error(packed)
        return work

    def tabulated_us(self, driver: int, count: float, has_prompt: bool) -> float:
        """What a step is charged for all the operators of one driver."""
        row, row_count = kernel.table_row(count)
        return float(self._tables[int(has_prompt), row, driver] * count / max(row_count, 1))

    @cached_property
    def kernel_count(self) -> int:
        """The kernels of a step that is too large for any graph."""
        loads = driver_loads(self.deployment, [(2 * MOST_CAPTURED_TOKENS, 0)])
        return sum(
            operator.calls * operator.family.kernels_per_call
            for operator in self.operators
            if operator.sized(loads[operator.driver]).runs.any()
        )

    def launches(self, times: StepTimes) -> int:
        """How many of a step's kernels the host launches itself, outside a graph."""
        deployment = self.deployment
        most = deployment.most_captured if times.prompt_tokens else deployment.most_captured_decode
        if times.tokens > most:
            return self.kernel_count
        replays = self.deployment.replays
        return self._launches_under(replays.prompts if times.prompt_tokens else replays.decodes)

    def _launches_under(self, replay: Replay) -> int:
        if replay is Replay.WHOLE:
            return 0
        if replay is Replay.NOTHING:
            return self.kernel_count
        piecewise = _LAUNCHES_BETWEEN_GRAPHS * len(self.deployment.model.layers)
        return min(piecewise, self.kernel_count)

    def _price(
        self, correction: Correction, packed: "array[int]", others: Iterable[Batch] | None
    ) -> tuple[float, ...]:
        ranks = _RANKS_LIKE_OURS if others is None else self._ranks(others)
        batch_at, numbers = packed.buffer_info()
        requests = numbers // 2
        if not (requests or ranks.have_work):
            return ()
        priced = self._compiled.price(
            self._address,
            correction.address,
            ranks.address,
            batch_at,
            requests,
            _room_for_curves(requests),
        )
        if not priced[_TIME_US] > 0:
            raise batch_error(packed)
        return priced

    def _ranks(self, others: Iterable[Batch] | None) -> _OtherRanks:
        if others is None:
            return _RANKS_LIKE_OURS
        replicas = self.deployment.replicas
        works = [self.work(batch) for batch in checked_others(others, replicas)]
        pcp = self.deployment.pcp
        works = [work._replace(tokens=kernel.device_tokens(work, pcp)) for work in works]
        return _OtherRanks(works, replicas)

    def _packed(self) -> PackedStep:
        deployment = self.deployment
        costs = deployment.backend.host_costs
        new_knots = tables.new_knots(deployment)
        curves = tables.by_request(deployment, self.operators, self.operator_times.time_us)
        decode_table, prompt_table = self._tables
        token_us = self._tables[:, 1:, TOKENS] / tables.row_counts()[1:]
        decode_launches, prompt_launches = map(self._launches_under, deployment.replays)
        return PackedStep(
            decode_table_at=self._keep(decode_table),
            prompt_table_at=self._keep(prompt_table),
            least_token_us=token_us.min() / deployment.pcp,
            curves_at=self._keep(curves),
            counts_at=self._keep(COUNTS),
            new_knots_at=self._keep(new_knots),
            new_knots=len(new_knots),
            cached_knots_at=self._keep(tables.CACHED_KNOTS),
            cached_knots=len(tables.CACHED_KNOTS),
            decode_tokens=deployment.decode_tokens,
            pcp=deployment.pcp,
            most_captured_decode=deployment.most_captured_decode,
            most_captured_prompt=deployment.most_captured,
            step_us=costs.step_us,
            request_us=costs.request_us,
            hidden_request_us=costs.hidden_request_us,
            decode_floor_us=costs.kernels_us(self.kernel_count, decode_launches),
            prompt_floor_us=costs.kernels_us(self.kernel_count, prompt_launches),
            eager_floor_us=costs.kernels_us(self.kernel_count, self.kernel_count),
        )

    def _keep(self, values: ArrayLike) -> int:
        """The address of a copy that lives as long as this object does."""
        array = np.ascontiguousarray(values, dtype=np.float64)
        self._kept_arrays.append(array)
        return array.ctypes.data


def _room_for_curves(requests: int) -> np.ndarray:
    """Each call has scratch space of its own, so that threads share nothing."""
    return np.empty(requests * POINTS)
