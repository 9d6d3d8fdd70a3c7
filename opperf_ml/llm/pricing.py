"""A deployment's operators, packed for the compiled step and tabulated by token count."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from opperf_ml.core.fields import Shape
from opperf_ml.llm import kernels
from opperf_ml.llm.deployment import Deployment
from opperf_ml.llm.kernels import ATTENDED, COLUMNS, GROUP_STARTS, GROUPS, SHORT, PackedStep
from opperf_ml.llm.operators import Operator, operators
from opperf_ml.llm.shapes import as_record, batch_totals, calls_of, reach_of
from opperf_ml.model.timing import SERVING
from opperf_ml.serving import calls
from opperf_ml.serving.catalogue import Catalogue
from opperf_ml.serving.layout import MOST_FIELDS, SOURCES
from opperf_ml.serving.packing import Packing

_PAGE_TOKENS = 128  # The context of the smallest call, whose time stands for a launch.


@dataclass(frozen=True)
class StepPart:
    """One operator's part of a step. `shapes` has one entry for each group of requests that attention serves."""

    name: str
    op: str
    calls: int
    time_us: float
    share: float
    source: str
    shapes: tuple[Shape, ...]


class Pricing:
    """Nothing here changes once it is made. `address` is valid for as long as this object lives."""

    def __init__(self, deployment: Deployment, catalogue: Catalogue) -> None:
        self.deployment, self.kernels = deployment, kernels.compiled()
        self._operators, self._arrays = operators(deployment), list[np.ndarray]()
        self._reach = reach_of(self._operators)
        hardware = deployment.hardware
        self._packings = {
            family: Packing(family, hardware, catalogue.resolve(family, hardware), SERVING)
            for family in {each.family for each in self._operators}
        }
        anchors = _anchors()
        table = np.zeros((len(anchors), COLUMNS))
        priced = []
        for operator in self._operators:
            if operator.tabulated:
                self.kernels.add_to_table(self._keep(self._record(operator)), anchors, table)
            else:
                priced.append(self._record(operator))
        assert len(priced) <= kernels.MOST_PRICED
        self.address = self._keep(
            PackedStep(
                table_at=self._keep(table),
                least_token_us_at=self._keep((table[1:] / anchors[1:, None]).min(axis=0)),
                operators_at=self._keep(priced),
                operators=len(priced),
                reach=self._reach,
            )
        )

    def sources(self) -> Iterator[tuple[str, int]]:
        """Each operator's family, and its least trusted source over a batch with every group of requests."""
        for part in self.parts([(new, _PAGE_TOKENS) for new in GROUP_STARTS]):
            yield part.op, SOURCES.index(part.source)

    def parts(self, batch: Iterable[tuple[float, float]]) -> Iterator[StepPart]:
        """What the compiled step sums, one operator at a time. The shares are left at 0."""
        totals = batch_totals(batch, self._reach)
        for operator in self._operators:
            made = list(calls_of(operator, totals))
            if not made:
                continue
            times, sources = [0.0] * GROUPS, []
            for call in made:
                time_us, source = self._estimate(operator, call.shape)
                times[call.group] = call.worth * time_us
                sources.append(source)
            time_us = operator.calls * kernels.in_one_launch(times, 0, self._launches(operator))
            shapes = tuple(call.shape for call in made)
            yield StepPart(
                operator.name, operator.family.name, operator.calls, time_us, 0.0, SOURCES[max(sources)], shapes
            )

    def _estimate(self, operator: Operator, shape: Shape) -> tuple[float, int]:
        out = np.empty((1, calls.ESTIMATE_COLUMNS))
        address = self._packings[operator.family].address
        calls.compiled().estimate_rows(address, 0.0, operator.family.encode([shape]), out)
        return float(out[0, calls.TIME]), int(out[0, calls.SOURCE])

    def _launches(self, operator: Operator) -> list[float]:
        if operator.driver != ATTENDED:
            return [0.0] * GROUPS
        decode, prefill = (
            self._estimate(operator, {**operator.shape, "q_len": new, "kv_len": context})[0]
            for new, context in ((1, _PAGE_TOKENS), (int(GROUP_STARTS[SHORT]), _PAGE_TOKENS))
        )
        return [decode if group < SHORT else prefill for group in range(GROUPS)]

    def _record(self, operator: Operator) -> kernels.PackedOperator:
        family, shape = operator.family, operator.shape
        codes = family.as_record(shape)
        # An attention operator's stored shape has exactly one query-key pair.
        peak = self.deployment.hardware.ceiling_flops_per_us(shape.get("dtype", "bf16"))
        return as_record(
            operator,
            family_at=self._packings[family].address,
            codes_at=self._keep(np.pad(codes, (0, MOST_FIELDS - len(codes)))),
            launches_at=self._keep(self._launches(operator)),
            least_pair_us=family.work(codes)[0] / peak,
        )

    def _keep(self, values: Any) -> int:
        self._arrays.append(np.array(values, dtype=np.float64, order="C"))
        return self._arrays[-1].ctypes.data


def _anchors() -> np.ndarray:
    """The token count of each row of the table."""
    doublings = range(int(math.log2(kernels.MOST_TABULATED / kernels.EXACT_TOKENS)))
    steps = 1 + np.arange(1, kernels.ROWS_PER_DOUBLING + 1) / kernels.ROWS_PER_DOUBLING
    sparse = [kernels.EXACT_TOKENS * 2**each * steps for each in doublings]
    return np.concatenate([np.arange(kernels.EXACT_TOKENS + 1.0), *sparse])
