"""The operator shapes that a batch gives rise to."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from opperf_ml.core.fields import Shape
from opperf_ml.hardware import Hardware
from opperf_ml.llm import tables
from opperf_ml.llm.config import GivenConfig, read_config
from opperf_ml.llm.deployment import Deployment
from opperf_ml.llm.kernels import EACH_REQUEST, LOGITS, MEAN_TOKENS, REQUESTS, TOKENS
from opperf_ml.llm.operators import Load, operators

Requests = Sequence[tuple[int, int]]

_DECODES = [(count, context) for count in (1, 4, 16, 32, 64, 128, 256) for context in (512, 2048, 8192)]
_PREFILLS = [(1, new, cached) for new in (512, 1024, 2048, 4096, 8192) for cached in (0, 8192)] + [(8, 1024, 0)]


def model_shapes(config_path: GivenConfig, tp: int, hardware: Hardware, dtype: str | None) -> list[tuple[str, Shape]]:
    return deployment_shapes(Deployment.of(read_config(config_path), hardware, tp, 1, dtype))


def deployment_shapes(on: Deployment) -> list[tuple[str, Shape]]:
    """The distinct (op, complete shape) pairs that it runs over a spread of decode and prefill batches."""
    found, listed = dict[tuple[Any, ...], Shape](), operators(on)
    for batch in typical_batches(on):
        sized_by = loads(on, batch)
        for operator in listed:
            codes, worth = operator.sized(sized_by[operator.driver])
            found |= {(operator.family.name, *row): operator.family.decode(row) for row in codes[worth > 0].tolist()}
    return [(key[0], shape) for key, shape in found.items()]


def typical_batches(on: Deployment) -> Iterator[Requests]:
    for count, context in _DECODES:
        yield [(on.decode_tokens, context - on.decode_tokens)] * count
    for count, new, cached in _PREFILLS:
        yield [(new, cached)] * count


def counts(on: Deployment, batch: Requests, others: Sequence[Requests] = ()) -> dict[int, float]:
    """The count behind each column of the table."""
    ranks = [batch, *others]
    tokens = [sum(new for new, _ in each) for each in ranks]
    return {
        TOKENS: max(tokens),
        MEAN_TOKENS: np.ceil((sum(tokens) + tokens[0] * (on.replicas - len(ranks))) / on.replicas),
        REQUESTS: max(map(len, ranks)),
        LOGITS: max(sum(new if new <= on.decode_tokens else 1 for new, _ in each) for each in ranks),
    }


def loads(on: Deployment, batch: Requests, others: Sequence[Requests] = ()) -> dict[int, Load]:
    """By driver. Attention has one uniform batch for each distinct request."""
    found = {
        driver: Load.counted(tables.padded(on, driver, np.array([count])))
        for driver, count in counts(on, batch, others).items()
    }
    alike = np.array([(count, *request) for request, count in sorted(Counter(batch).items())], np.float64)
    return {**found, EACH_REQUEST: Load(*alike.reshape(-1, 3).T)}
