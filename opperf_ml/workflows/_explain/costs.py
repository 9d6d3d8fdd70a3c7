"""Dividing a roofline's time among its work terms, and naming what limits a kernel.

Terms that overlap share their p-norm in proportion to their p-th powers, so the parts add up.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from opperf_ml.bundle.regime import RegimeModel
from opperf_ml.bundle.roofline import Roofline
from opperf_ml.features import Description
from opperf_ml.ops import Family
from opperf_ml.query.loaded_family import LoadedFamily
from opperf_ml.workflows._explain.names import HOST, KINDS, LAUNCH, kind_of, shown_name


class Limit(NamedTuple):
    """The largest single cost of a shape, and the kind of cost that takes the most time."""

    term: str
    kind: str


def cost_names(model: RegimeModel) -> list[str]:
    """Name the columns of `parts_us`."""
    return [*map(shown_name, model.layers[-1].formulas.terms), LAUNCH, HOST]


def parts_us(family: Family, model: RegimeModel, shapes: Description, serving: bool) -> np.ndarray:
    """Return each cost's part of the time before corrections, as [shapes, costs]."""
    roofline = _in_serving(family, model) if serving else model.layers[-1].roofline
    terms_us = roofline.active_terms(shapes)
    floor_us = np.full(len(shapes), roofline.floor_us)
    overlapping_us = np.column_stack([terms_us * roofline.overlapped, floor_us])
    largest_us = overlapping_us.max(axis=1, keepdims=True)
    powers = (overlapping_us / largest_us) ** roofline.power
    total = powers.sum(axis=1, keepdims=True)
    device_us = largest_us * total ** (1 / roofline.power) * powers / total
    device_us += np.column_stack(
        [terms_us * roofline.serial, np.full(len(shapes), roofline.launch_us)]
    )
    host_us = np.maximum(roofline.time_us(shapes) - device_us.sum(axis=1), 0)
    return np.column_stack([device_us, host_us])


def limits_of(
    loaded: LoadedFamily, codes: np.ndarray, model_numbers: np.ndarray, serving: bool
) -> list[Limit]:
    """Name what limits each shape, under the model that answered for it."""
    limits = [Limit("", "")] * len(codes)
    for number in np.unique(model_numbers).tolist():
        rows = np.flatnonzero(model_numbers == number)
        model = loaded.models[number].model
        layer = model.layers[-1]
        shapes = layer.describe(loaded.family, codes[rows])
        names = cost_names(model)
        is_of_kind = np.array([[kind_of(name) == kind for kind in KINDS] for name in names])
        largest_kinds = (parts_us(loaded.family, model, shapes, serving) @ is_of_kind).argmax(
            axis=1
        )
        largest_terms = _costs_alone_us(layer.roofline, shapes).argmax(axis=1)
        kinds = list(KINDS)
        for row, term, kind in zip(rows, largest_terms, largest_kinds, strict=True):
            limits[row] = Limit(names[term], kinds[kind])
    return limits


def _costs_alone_us(roofline: Roofline, shapes: Description) -> np.ndarray:
    """Return what each cost would take if nothing overlapped it, as [shapes, costs]."""
    terms_us = roofline.active_terms(shapes) * (roofline.overlapped + roofline.serial)
    fixed_us = [roofline.launch_us + roofline.floor_us, roofline.host_us]
    return np.column_stack([terms_us, np.tile(fixed_us, (len(shapes), 1))])


def _in_serving(family: Family, model: RegimeModel) -> Roofline:
    """Restate the roofline for a running model, with no host time and with cold weights."""
    roofline = model.layers[-1].roofline
    if model.timing and model.timing.host:
        roofline = roofline.without_host(model.most_fixed_us)
    if family.streams_cold and not (model.timing and model.timing.cold):
        roofline = replace(roofline, gated=np.zeros_like(roofline.gated))
    return roofline
