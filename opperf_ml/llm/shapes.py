"""The operator shapes that a batch gives rise to."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from opperf_ml.core.fields import Shape
from opperf_ml.hardware import Hardware
from opperf_ml.llm import kernels
from opperf_ml.llm.config import GivenConfig, read_config
from opperf_ml.llm.deployment import Deployment
from opperf_ml.llm.kernels import ATTENDED, GROUPS, LONGEST, NEW, TOTALS, PackedOperator
from opperf_ml.llm.operators import Operator, operators

_DECODES = [(count, 1, context - 1) for count in (1, 4, 16, 32, 64, 128, 256) for context in (512, 2048, 8192)]
_PREFILLS = [(1, new, cached) for new in (512, 1024, 2048, 4096, 8192) for cached in (0, 8192)] + [(8, 1024, 0)]


class Call(NamedTuple):
    group: int
    shape: Shape
    worth: float  # In calls of this shape.


def model_shapes(config_path: GivenConfig, tp: int, hardware: Hardware, dtype: str | None) -> list[tuple[str, Shape]]:
    """The distinct (op, complete shape) pairs that a model runs over a spread of decode and prefill batches."""
    listed = operators(Deployment.of(read_config(config_path), hardware, tp, 1, dtype))
    found = {}
    for count, new, cached in _DECODES + _PREFILLS:
        totals = batch_totals([(new, cached)] * count, reach_of(listed))
        for operator in listed:
            for call in calls_of(operator, totals):
                found[operator.family.name, operator.family.key(call.shape)] = call.shape
    return [(op, shape) for (op, _), shape in found.items()]


def reach_of(listed: Iterable[Operator]) -> float:
    """A model has at most one window or top-k."""
    return max(each.reach for each in listed) or LONGEST


def batch_totals(batch: Iterable[tuple[float, float]], reach: float) -> list[float]:
    totals = [0.0] * (GROUPS * TOTALS)
    for new, cached in batch:
        kernels.add_request(totals, new, cached, reach)
    return totals


def calls_of(operator: Operator, totals: list[float]) -> Iterator[Call]:
    """One call for each group that an attention operator serves, and at most one for any other operator."""
    first, last = operator.groups
    for group in range(first, last + 1) if operator.driver == ATTENDED else (0,):
        codes = list(operator.family.as_record(operator.shape))
        if operator.tabulated:
            worth = _size_as_tabulated(as_record(operator), kernels.total(totals, NEW, first, last), codes)
        else:
            worth = kernels.size_shape(as_record(operator), totals, group, codes)
        if worth:
            yield Call(group, operator.family.decode(codes), float(worth))


def _size_as_tabulated(op: PackedOperator, tokens: float, codes: list[float]) -> float:
    anchor = kernels.table_row(tokens)[1]
    return kernels.set_size(op, anchor, codes) * tokens / anchor if tokens else 0.0


def as_record(operator: Operator, **packed: Any) -> PackedOperator:
    """Without `packed`, the record can size shapes but not price them."""
    field = operator.family.names.index(operator.sized)
    return PackedOperator(
        **{"family_at": 0, "codes_at": 0, "launches_at": 0, "least_pair_us": 0, **packed},
        calls=operator.calls,
        driver=operator.driver,
        first_group=operator.groups[0],
        last_group=operator.groups[1],
        field=field,
        each=operator.each,
        most=operator.family.fields[field].codes[1],
        reach=operator.reach,
    )
