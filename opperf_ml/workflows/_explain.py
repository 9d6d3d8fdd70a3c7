"""Every intermediate behind one prediction.

A prediction starts from a roofline: a time made of work terms, such as arithmetic and memory
traffic, each with fitted weights. Corrections learned from the measurements then multiply it.
"""

import math
from typing import Any, TypedDict

import numpy as np

from opperf_ml.bundle.regime import Layer, RegimeModel
from opperf_ml.bundle.timing import MEASURED, TIMINGS
from opperf_ml.core import arguments
from opperf_ml.core.files import PathOrName
from opperf_ml.core.home import Home
from opperf_ml.features import Description
from opperf_ml.ops import Family, Shape
from opperf_ml.ops.family import GivenShape
from opperf_ml.query.catalogue import Catalogue
from opperf_ml.query.loaded_family import LoadedFamily

_ROUNDING = 1e-3  # In logarithms. The compiled path works partly in single precision.


class WorkTerm(TypedDict):
    """One kind of work in the roofline, such as arithmetic or memory traffic.

    Attributes:
        at_peak_us: Its time at the chip's peak rate.
        overlapped_us: Its fitted cost among the terms that run at once, where the largest limits.
        serial_us: Its fitted cost that is added on top.
    """

    at_peak_us: float
    overlapped_us: float
    serial_us: float


class ExplainedStage(TypedDict):
    """One stage of the DeepSeek layer that an op is part of.

    Attributes:
        name: The stage's name.
        flops: Its arithmetic.
        bytes: The least bytes that it moves.
    """

    name: str
    flops: float
    bytes: float


class Explanation(TypedDict):
    """The result of `explain`.

    Attributes:
        op: The op's name.
        hardware: The chip's name.
        shape: Every field of the shape, with the defaults filled in.
        regime: The group of the op's shapes that run the same kernel as this one, such as "bf16".
        answered_by: Whose model answered: this chip's, another's, or none.
        timed_by: How the measurements behind that model were timed, or "" if there are none.
        flops: The least arithmetic on the matrix units.
        bytes: The least bytes moved.
        stages: For an op of a DeepSeek layer, the work of each stage. Otherwise it is empty.
        tiling: How each kernel that we know would divide the work, by the kernel's name.
        features: What the corrections read, by name.
        terms: The roofline's work terms, by name.
        empirical_terms: The terms that were found by fitting, and are no documented fact.
        launch_us: The device's fixed cost of a call.
        host_floor_us: The host's cost of a call, which overlaps the device's work.
        limited_by: The largest cost: a term's name, "launch" or "host".
        roofline_us: The time before the corrections.
        corrections_pct: By how many percent each correction moves that time, one after another.
        predicted_us: The prediction.
        low_us: The lower end of its 90% interval.
        high_us: The upper end.
        source: "model", "extrapolated", "transferred" or "analytical".
    """

    op: str
    hardware: str
    shape: Shape
    regime: str
    answered_by: str
    timed_by: str
    flops: float
    bytes: float
    stages: list[ExplainedStage]
    tiling: dict[str, dict[str, Any]]
    features: dict[str, float]
    terms: dict[str, WorkTerm]
    empirical_terms: list[str]
    launch_us: float
    host_floor_us: float
    limited_by: str
    roofline_us: float
    corrections_pct: dict[str, float]
    predicted_us: float
    low_us: float
    high_us: float
    source: str


def explain(
    op: str,
    shape: GivenShape,
    *,
    hardware: PathOrName | None = None,
    timing: str = MEASURED,
    home: PathOrName | None = None,
) -> Explanation:
    """Show the tiling, work terms and corrections behind a prediction.

    Args:
        op: The op's name, such as "gemm".
        shape: A tuple of the required fields, a dict of fields, or a named shape.
        hardware: A chip's name or a profile's path. The default is `Predictor`'s.
        timing: "measured", as the measurements behind the model would be, or "serving", as
            inside a running model.
        home: The folder of measurements and models. The default is `Predictor`'s.

    Returns:
        A dict of every intermediate, which can be written as JSON.

    Example:
        >>> from opperf_ml import workflows
        >>> explanation = workflows.explain("gemm", (128, 4096, 7168), hardware="ascend-910b2")
        >>> explanation["regime"], explanation["flops"]
        ('bf16', 7516192768.0)
        >>> explanation["limited_by"] in explanation["terms"]
        True
    """
    catalogue = Catalogue(Home.find(home))
    family = catalogue.family(op)
    profile = catalogue.hardware(hardware)
    complete_shape = family.shape(shape, profile)
    loaded = catalogue.load(family, profile, arguments.one_of("timing", timing, TIMINGS))
    return explain_loaded(loaded, complete_shape)


def explain_loaded(loaded: LoadedFamily, shape: Shape) -> Explanation:
    """Explain a complete shape, with models that are already loaded."""
    family = loaded.family
    codes = family.encode([shape])
    answer = loaded.answers(codes)
    resolved = loaded.models[answer.model_numbers.item()]
    layer = resolved.model.layers[-1]  # Earlier layers are the models that it was adapted from.
    description = layer.describe(family, codes)
    terms = _work_terms(layer, description)
    launch_us = layer.roofline.launch_us + layer.roofline.floor_us
    return Explanation(
        op=family.name,
        hardware=loaded.hardware.name,
        shape=shape,
        regime=family.regime(shape),
        answered_by=resolved.origin,
        timed_by=resolved.model.timing.name if resolved.model.timing else "",
        flops=description.flops.item(),
        bytes=description.bytes.item(),
        stages=_stages(family, shape),
        tiling=_tiling(family, layer, shape),
        features=_features(family, layer, shape),
        terms=terms,
        empirical_terms=_empirical_terms(family, layer),
        launch_us=launch_us,
        host_floor_us=layer.roofline.host_us,
        limited_by=_largest_cost(terms, launch_us, layer.roofline.host_us),
        roofline_us=layer.roofline.time_us(description).item(),
        corrections_pct=_corrections_pct(family, resolved.model, codes, answer.predicted_us.item()),
        predicted_us=answer.predicted_us.item(),
        low_us=answer.low_us.item(),
        high_us=answer.high_us.item(),
        source=answer.sources.item(),
    )


def _shown_name(term: str) -> str:
    return term.removesuffix("_us")


def _work_terms(layer: Layer, description: Description) -> dict[str, WorkTerm]:
    (at_peak_us,) = description.terms
    (active_us,) = layer.roofline.active_terms(description)
    overlapped_us = active_us * layer.roofline.overlapped
    serial_us = active_us * layer.roofline.serial
    return {
        _shown_name(term): WorkTerm(
            at_peak_us=float(at_peak_us[index]),
            overlapped_us=float(overlapped_us[index]),
            serial_us=float(serial_us[index]),
        )
        for index, term in enumerate(layer.formulas.terms)
    }


def _empirical_terms(family: Family, layer: Layer) -> list[str]:
    empirical = {term for term, weight in family.weights.items() if weight.empirical}
    return [_shown_name(term) for term in layer.formulas.terms if term in empirical]


def _largest_cost(terms: dict[str, WorkTerm], launch_us: float, host_us: float) -> str:
    costs_us = {name: term["overlapped_us"] + term["serial_us"] for name, term in terms.items()}
    costs_us |= {"launch": launch_us, "host": host_us}
    return max(costs_us, key=lambda name: costs_us[name])


def _corrections_pct(
    family: Family, model: RegimeModel, codes: np.ndarray, predicted_us: float
) -> dict[str, float]:
    """Break the way from the roofline's time to `predicted_us` into its factors."""
    *inherited, layer = model.layers
    description = layer.describe(family, codes)
    inputs = layer.roofline.inputs(description)
    logs = {"trend": layer.trend.predict(inputs)[0], "trees": layer.trees.predict(inputs)[0]}
    if inherited:
        logs["inherited"] = sum(base.correction(family, codes)[0] for base in inherited)
    # Whatever else moved the answer: serving timing, a floor at the chip's peaks, or bridging to
    # a whole prompt.
    rest = math.log(predicted_us / layer.roofline.time_us(description)[0]) - sum(logs.values())
    if abs(rest) > _ROUNDING:
        logs["serving, floors or bridging"] = rest
    return {name: 100 * math.expm1(log_factor) for name, log_factor in logs.items()}


def _stages(family: Family, shape: Shape) -> list[ExplainedStage]:
    if not family.stages:
        return []
    return [
        ExplainedStage(name=stage.name, flops=stage.flops, bytes=stage.bytes)
        for stage in family.stages(family.as_record(shape))
    ]


def _tiling(family: Family, layer: Layer, shape: Shape) -> dict[str, dict[str, Any]]:
    if not family.tiling:
        return {}
    plans = family.tiling(family.as_record(shape), layer.hardware.chip())
    return {kernel: _plain_values(plan) for kernel, plan in plans.items()}


def _features(family: Family, layer: Layer, shape: Shape) -> dict[str, float]:
    _, features = family.describe(family.as_record(shape), layer.hardware.chip())
    return _plain_values(features._asdict())


def _plain_values(values: dict[str, Any]) -> dict[str, Any]:
    return {name: _plain(value) for name, value in values.items()}


def _plain(value: object) -> object:
    """Return a NumPy number as Python's own, and a whole float as an int."""
    if isinstance(value, dict):
        return _plain_values(value)
    if isinstance(value, np.generic):
        value = value.item()
    return int(value) if isinstance(value, float) and value.is_integer() else value
