"""A deployment's operators, tabulated and packed for the compiled step."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from opperf_ml.bundle.timing import SERVING
from opperf_ml.features import describe
from opperf_ml.llm.deployment import MODEL_KERNELS, Deployment
from opperf_ml.llm.drivers import TOKENS
from opperf_ml.llm.engine import MOST_CAPTURED
from opperf_ml.llm.operators import Load, Operator, operators
from opperf_ml.llm.typical_shapes import loads
from opperf_ml.query import entry_points as calls
from opperf_ml.query.catalogue import Catalogue
from opperf_ml.step import kernel as kernels
from opperf_ml.step import tables
from opperf_ml.step.attention_shares import COUNTS, POINTS
from opperf_ml.step.batch import Batch, checked_others, packed_batch, refusal
from opperf_ml.step.correction.kalman import Correction
from opperf_ml.step.kernel import Others, PackedStep, Work

_KERNELS = {"moe": 4, "linear_attention": 6}  # In one call.
_LAUNCHES_BETWEEN_GRAPHS = (
    3  # For each layer: a piece of the graph, the cache write and the attention.
)


class Ranks:
    """The other ranks' batches, packed. `address` is valid for as long as this object lives."""

    def __init__(self, works: Sequence[Work] = (), replicas: int = 1) -> None:
        self.most = Work(*np.max([Work(), *works], axis=0))
        self._most = np.array(self.most)
        mean_tokens = sum(each.tokens for each in works) / replicas
        self._record = np.array(
            Others(self._most.ctypes.data, 1 - len(works) / replicas, mean_tokens), np.float64
        )
        self.address = self._record.ctypes.data


ALIKE = Ranks()


class Pricing:
    """Nothing here changes once it is made. `address` is valid for as long as this object lives."""

    def __init__(self, on: Deployment, catalogue: Catalogue) -> None:
        self.deployment, self.operators, self._arrays = on, operators(on), list[np.ndarray]()
        families = dict.fromkeys(each.family for each in self.operators)
        calls.prepare([family.name for family in families])
        self.kernels = kernels.compiled()
        self._served = {family: catalogue.load(family, on.hardware, SERVING) for family in families}
        self.table = tables.by_count(on, self.operators, self.time_us)
        self.decode_us = float(self.table[1].sum())
        self._curves = tables.by_request(on, self.operators, self.time_us)
        self.address = self._keep(self._packed())

    def time_us(self, operator: Operator, load: Load) -> np.ndarray:
        """Of all its calls, for each batch."""
        codes, worth = operator.sized(load)
        codes, times = codes[worth > 0], np.zeros(len(worth))
        is_new = np.diff(codes, axis=0, prepend=-1).any(axis=1)  # Padding repeats a shape.
        found = np.empty(is_new.sum())
        invalid, _ = calls.predict_rows()(
            self._served[operator.family].address, codes[is_new], found
        )
        assert invalid < 0, (operator.name, codes[is_new][invalid])
        if operator.fixed_us:
            hardware = self.deployment.hardware
            moved = describe(operator.family, hardware, codes[is_new]).bytes
            found = np.maximum(found, operator.fixed_us + moved / hardware.chip().memory_rate)
        times[worth > 0] = found[is_new.cumsum() - 1]
        bounds = (
            self.time_us(replace(each, calls=operator.calls), load)
            for each in operator.no_slower_than
        )
        return np.min([operator.calls * worth * times, *bounds], axis=0)

    def estimates(self, operator: Operator, codes: np.ndarray) -> np.ndarray:
        return self._served[operator.family].estimate_codes(codes)

    def price(
        self, correction: Correction, batch: Batch, others: Iterable[Batch] | None = None
    ) -> tuple[float, ...]:
        """The corrected time, then the fields of its `Step`. Nothing where no rank has work."""
        packed, ranks = packed_batch(batch), self.ranks(others)
        address, length = packed.buffer_info()
        if not (length or ranks.most.tokens):
            return ()
        shared = self.address, correction.address, ranks.address
        priced = self.kernels.price(*shared, address, length // 2, room_for(length))
        if not priced[0] > 0:
            raise refusal(packed)
        return priced

    def ranks(self, others: Iterable[Batch] | None) -> Ranks:
        if others is None:
            return ALIKE
        replicas = self.deployment.replicas
        return Ranks([self.work(each) for each in checked_others(others, replicas)], replicas)

    def work(self, batch: Batch) -> Work:
        packed = packed_batch(batch)
        address, length = packed.buffer_info()
        work = Work(*self.kernels.summarise(self.address, address, length // 2, room_for(length)))
        if work.attention_us != work.attention_us:
            raise refusal(packed)
        return work

    @cached_property
    def kernel_count(self) -> int:
        """In a step that runs eagerly."""
        prompt = loads(self.deployment, [(2 * MOST_CAPTURED, 0)])
        running = (each for each in self.operators if each.sized(prompt[each.driver])[1].any())
        return sum(each.calls * _KERNELS.get(each.family.name, 1) for each in running)

    @property
    def prompt_launches(self) -> int:
        """In a step with a prompt that is small enough for a graph."""
        on = self.deployment
        piecewise = min(_LAUNCHES_BETWEEN_GRAPHS * on.model.layers, self.kernel_count)
        return piecewise if on.engine.captures_prompts else self.kernel_count

    def _packed(self) -> PackedStep:
        on, news, costs = (
            self.deployment,
            tables.news(self.deployment),
            self.deployment.engine.costs,
        )
        return PackedStep(
            table_at=self._keep(self.table),
            least_token_us=(self.table[1:, TOKENS] / tables.anchors()[1:]).min(),
            curves_at=self._keep(self._curves),
            counts_at=self._keep(COUNTS),
            news_at=self._keep(news),
            news=len(news),
            cacheds_at=self._keep(tables.CACHEDS),
            cacheds=len(tables.CACHEDS),
            decode_tokens=on.decode_tokens,
            most_captured=max(on.engine.capture_sizes, default=0),
            step_us=costs.step_us,
            request_us=costs.request_us,
            hidden_request_us=costs.hidden_request_us,
            decode_floor_us=costs.floor_us(self.kernel_count, 0),
            prompt_floor_us=costs.floor_us(self.kernel_count, self.prompt_launches),
            eager_floor_us=costs.floor_us(self.kernel_count, self.kernel_count),
        )

    def _keep(self, values: Any) -> int:
        self._arrays.append(np.ascontiguousarray(values, dtype=np.float64))
        return self._arrays[-1].ctypes.data


def measured_kernels(on: Deployment, catalogue: Catalogue) -> frozenset[str]:
    """Until one of vLLM-Ascend's own kernels is measured, a like op that was says more about it."""
    ops = ("elementwise", *(("collective",) if on.ep > 1 else ())) if on.on_ascend else ()
    bundles = filter(None, (catalogue.bundle(on.hardware.name, op) for op in ops))
    return MODEL_KERNELS & {
        each.family.regime_parts[name].variant for each in bundles for name in each.regimes
    }


def room_for(numbers: int) -> np.ndarray:
    """Scratch space for the curves of a packed batch of this many numbers, and of one more request."""
    return np.empty((numbers // 2 + 1) * POINTS)
