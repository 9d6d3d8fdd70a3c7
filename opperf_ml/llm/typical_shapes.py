"""The operator shapes that a batch gives rise to, and those of a deployment's typical batches."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from opperf_ml.core.fields import Shape
from opperf_ml.core.rounding import ceil_div
from opperf_ml.llm.deployment import Deployment
from opperf_ml.llm.drivers import EACH_REQUEST, LOGITS, MEAN_TOKENS, REQUESTS, TOKENS
from opperf_ml.llm.forward import operators
from opperf_ml.llm.operator import Load, Operator
from opperf_ml.ops import Family

Requests = Sequence[tuple[int, int]]  # Each request's new and cached tokens.

_DECODE_COUNTS = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
_CONTEXTS = (64, 256, 1024, 2048, 4096, 8192, 32768)
_CHUNKS = (16, 32, 64, 128, 256, 384, 512, 768, 1024, 1536, 2048, 4096, 8192)
_PREFIXES = (0, 256, 2048, 8192)
_PROMPTS_AND_LENGTHS = ((4, 256), (8, 1024), (32, 128))


@dataclass(frozen=True)
class Demand:
    """One op's shapes in a spread of decode and prefill batches."""

    shapes: list[Shape]
    calls: np.ndarray  # [batches, shapes]


def demands(deployments: Sequence[Deployment]) -> dict[str, Demand]:
    """What there is to measure, by op. It includes the backend's own kernels."""
    steps = [step for deployment in deployments for step in _typical_steps(deployment)]
    calls: dict[Family, dict[tuple[float, ...], np.ndarray]] = defaultdict(dict)
    for step_number, step in enumerate(steps):
        for operator, load in step:
            sized = operator.sized(load)
            for codes in sized.codes[sized.runs].tolist():
                by_step = calls[operator.family].setdefault(tuple(codes), np.zeros(len(steps)))
                by_step[step_number] += operator.calls
    return {
        family.name: Demand(
            shapes=[family.decode(codes) for codes in by_shape],
            calls=np.column_stack(list(by_shape.values())),
        )
        for family, by_shape in calls.items()
    }


def driver_counts(
    deployment: Deployment, batch: Requests, others: Sequence[Requests] = ()
) -> dict[int, float]:
    """Each driver's count. A data-parallel rank that is not among `others` runs `batch` too."""
    batches = [batch, *others]
    tokens = [_device_tokens(deployment, requests) for requests in batches]
    unlisted_ranks = deployment.replicas - len(batches)
    all_tokens = sum(tokens) + tokens[0] * unlisted_ranks
    return {
        TOKENS: max(tokens),
        MEAN_TOKENS: np.ceil(all_tokens / deployment.replicas),
        REQUESTS: max(map(len, batches)),
        LOGITS: max(_logit_count(deployment, requests) for requests in batches),
    }


def driver_loads(
    deployment: Deployment, batch: Requests, others: Sequence[Requests] = ()
) -> dict[int, Load]:
    """What sizes each driver's operators. Attention gets a batch for each distinct request."""
    loads = {}
    has_prompt = any_prompt(deployment, batch, *others)
    is_padded = deployment.pads_prompts or not has_prompt
    for driver, count in driver_counts(deployment, batch, others).items():
        counts = np.array([count])
        loads[driver] = Load.counted(padded(deployment, driver, counts) if is_padded else counts)
    alike = [(count, new, cached) for (new, cached), count in sorted(Counter(batch).items())]
    requests, new, cached = np.array(alike, np.float64).reshape(-1, 3).T
    loads[EACH_REQUEST] = Load(requests, new, cached)
    return loads


def any_prompt(deployment: Deployment, *batches: Requests) -> bool:
    return any(new > deployment.decode_tokens for batch in batches for new, _ in batch)


def padded(deployment: Deployment, driver: int, counts: np.ndarray) -> np.ndarray:
    """A step's tokens go up to the next size that has a captured graph, if there is one."""
    if driver not in (TOKENS, MEAN_TOKENS):
        return counts
    sizes = np.array([0, *deployment.capture_sizes])
    next_size = sizes[np.searchsorted(sizes, counts).clip(max=len(sizes) - 1)]
    return np.maximum(next_size, counts)


def _typical_steps(deployment: Deployment) -> Iterator[list[tuple[Operator, Load]]]:
    own_kernels = deployment.backend.kernels.own_kernels
    listed = operators(replace(deployment, measured_kernels=own_kernels))
    for batch in _typical_batches(deployment.decode_tokens):
        loads = driver_loads(deployment, batch)
        yield [(operator, loads[operator.driver]) for operator in listed]


def _typical_batches(decode_tokens: int) -> Iterator[Requests]:
    for count, context in product(_DECODE_COUNTS, _CONTEXTS):
        yield [(decode_tokens, max(context - decode_tokens, 0))] * count
    for new, cached in product(_CHUNKS, _PREFIXES):
        yield [(new, cached)]
    for count, length in _PROMPTS_AND_LENGTHS:
        yield [(length, 0)] * count


def _device_tokens(deployment: Deployment, batch: Requests) -> int:
    """The pcp ranks share out the prompts' tokens, and each runs all the decodes."""
    tokens = sum(new for new, _ in batch)
    prompt_tokens = sum(new for new, _ in batch if new > deployment.decode_tokens)
    return tokens - prompt_tokens + ceil_div(prompt_tokens, deployment.pcp)


def _logit_count(deployment: Deployment, batch: Requests) -> int:
    return sum(new if new <= deployment.decode_tokens else 1 for new, _ in batch)
