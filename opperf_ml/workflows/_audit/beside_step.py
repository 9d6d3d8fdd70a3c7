"""Putting a profile's mean step beside the step model's breakdown.

The calls of attention show each step's batch, and how many steps there were. A matrix product is
matched with a part of the step by its weight's shape, and any other kernel by its op's group.
"""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np

from opperf_ml.importers.cann.kernels import is_collective
from opperf_ml.importers.profile_calls import KernelCalls
from opperf_ml.ops import Shape
from opperf_ml.query.loaded_family import LoadedFamily
from opperf_ml.step.breakdown import StepPart
from opperf_ml.step.step_model import StepModel
from opperf_ml.workflows._audit.accounts import Accounts
from opperf_ml.workflows._audit.results import ComparedPart, ComparedStep
from opperf_ml.workflows._op_groups import COMMUNICATION, EXPERTS, group_of

log = logging.getLogger(__name__)

_ONCE_IN_A_LAYER = ("attention", "mla", "sparse_attention")
_TRIED_CONTEXTS = 256
_UNMATCHED_PRODUCTS = "products that the model lacks"
_UNJUDGED = "kernels that were not judged"


class _PartNames:
    """Gives an operator one name, whether it is the profile's or the step model's."""

    def __init__(self, parts: Sequence[StepPart]) -> None:
        self._by_weight: dict[tuple[int, int], dict[str, None]] = defaultdict(dict)
        self._expert_widths = set()
        for part in parts:
            shape = part.shapes[0]
            if part.op == "gemm":
                self._by_weight[shape["n"], shape["k"]][part.name] = None
            elif part.op == "moe":
                self._expert_widths.add(shape["intermediate"])

    def __call__(self, op: str, shape: Shape) -> str:
        if op == "gemm":
            names = self._by_weight.get((shape["n"], shape["k"]), [_UNMATCHED_PRODUCTS])
            return ", ".join(names)
        if shape.get("kind") == "swiglu" and shape["hidden"] in self._expert_widths:
            return EXPERTS  # Our `moe` includes the activation between its products.
        return group_of(op)


def compare_step(
    step: StepModel, accounts: Accounts, models: Mapping[str, LoadedFamily]
) -> ComparedStep | None:
    """Compare the mean steps, or warn and return None if the profile shows no batch."""
    attentions = [calls for calls in accounts.work if calls.op in _ONCE_IN_A_LAYER]
    breakdowns = [_operators(step, _requests(calls, models[calls.op])) for calls in attentions]
    layers = [_attention_layers(parts) for parts in breakdowns]
    if not (attentions and all(layers)):
        log.warning("warning: no step is compared, since no call of attention shows its batch")
        return None
    _warn_of_other_heads(attentions, breakdowns[0])
    counts = [len(calls.times_us) / count for calls, count in zip(attentions, layers, strict=True)]
    steps = sum(counts)

    name_of = _PartNames([part for parts in breakdowns for part in parts])
    predicted_us: dict[str, float] = defaultdict(float)
    for parts, count in zip(breakdowns, counts, strict=True):
        for part in parts:
            predicted_us[name_of(part.op, part.shapes[0])] += part.time_us * count / steps
    profile_us = _profile_us(accounts, name_of, steps)

    compared = [
        ComparedPart(name, profile_us.get(name, 0.0), predicted_us.get(name, 0.0))
        for name in predicted_us | profile_us
    ]
    return ComparedStep(
        steps=steps,
        profile_us=sum(profile_us.values()),
        predicted_us=sum(predicted_us.values()),
        waiting_us=sum(kernel.time_us for kernel in accounts.waiting) / steps,
        context_is_inferred=any(len(calls.extremes) > 1 for calls in attentions),
        parts=sorted(compared, key=lambda part: -abs(part.profile_us - part.predicted_us)),
    )


def _requests(calls: KernelCalls, loaded: LoadedFamily) -> Shape:
    """Return the calls' shape, with any open context set to what would take their time."""
    shape = calls.extremes[0]
    longest = max(other["kv_len"] for other in calls.extremes if other["batch"] == shape["batch"])
    contexts = np.unique(np.geomspace(shape["kv_len"], longest, _TRIED_CONTEXTS).round())
    codes = loaded.family.encode([shape]).repeat(len(contexts), axis=0)
    codes[:, loaded.family.names.index("kv_len")] = contexts
    misses_us = abs(loaded.answers(codes).predicted_us - fmean(calls.times_us))
    return shape | {"kv_len": int(contexts[misses_us.argmin()])}


def _operators(step: StepModel, requests: Shape) -> list[StepPart]:
    """Return the device's parts of a step. A profile's kernels do not show the host's."""
    request = (requests["q_len"], requests["kv_len"] - requests["q_len"])
    return [part for part in step.breakdown([request] * requests["batch"]) if part.op]


def _attention_layers(parts: Sequence[StepPart]) -> int:
    return sum(part.calls for part in parts if part.op in _ONCE_IN_A_LAYER)


def _warn_of_other_heads(attentions: Sequence[KernelCalls], parts: Sequence[StepPart]) -> None:
    profiled = {calls.extremes[0]["heads"] for calls in attentions}
    modelled = {part.shapes[0]["heads"] for part in parts if part.op in _ONCE_IN_A_LAYER}
    if profiled.isdisjoint(modelled):
        log.warning(
            "warning: the profile's attention has %d heads on a device, and the model's has %d."
            " Are `model=` and `tp=` right?",
            max(profiled),
            max(modelled),
        )


def _profile_us(accounts: Accounts, name_of: _PartNames, steps: float) -> dict[str, float]:
    times_us: dict[str, float] = defaultdict(float)
    for calls in accounts.work:
        times_us[name_of(calls.op, calls.extremes[0])] += sum(calls.times_us) / steps
    for kernel in accounts.unjudged:
        name = COMMUNICATION if is_collective(kernel.name) else _UNJUDGED
        times_us[name] += kernel.time_us / steps
    return times_us
