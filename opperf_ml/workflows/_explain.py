"""Every intermediate behind one prediction."""

import math
from typing import Any

import numpy as np

from opperf_ml.bundle.timing import MEASURED, TIMINGS
from opperf_ml.core import arguments
from opperf_ml.core.files import PathOrName
from opperf_ml.core.home import Home
from opperf_ml.ops import Shape, get_family
from opperf_ml.predict import GivenShape
from opperf_ml.query import entry_points as calls
from opperf_ml.query.catalogue import Catalogue
from opperf_ml.query.loaded_family import LoadedFamily
from opperf_ml.query.records import SOURCES


def explain(
    op: str,
    shape: GivenShape,
    *,
    hardware: PathOrName | None = None,
    timing: str = MEASURED,
    home: PathOrName | None = None,
) -> dict[str, Any]:
    """The tiling, work terms and corrections behind the prediction for `shape`, which is as `predict` takes it."""
    family, catalogue = get_family(op), Catalogue(Home.find(home))
    profile = catalogue.hardware(hardware)
    complete = family.shape(shape, profile)
    return explain_served(
        catalogue.load(family, profile, arguments.one_of("timing", timing, TIMINGS)), complete
    )


def explain_served(served: LoadedFamily, shape: Shape) -> dict[str, Any]:
    family, regime = served.family, served.family.regime(shape)
    codes, record = family.encode([shape]), family.as_record(shape)
    answer = served.estimate_codes(codes)[0].tolist()
    resolution = served.models[int(answer[calls.MODEL_NUMBER])]
    *inherited, layer = resolution.model.layers
    described = layer.describe(family, codes)
    roofline, inputs = layer.roofline, layer.roofline.inputs(described)
    active = roofline.active_terms(described)[0]
    terms = {
        name.removesuffix("_us"): {"at_peak_us": at_peak, "overlapped_us": overlapped, "serial_us": serial}
        for name, at_peak, overlapped, serial in zip(
            layer.formulas.terms, described.terms[0].tolist(), (active * roofline.overlapped).tolist(),
            (active * roofline.serial).tolist(), strict=True,
        )
    }  # fmt: skip
    fixed = {"launch": roofline.launch_us + roofline.floor_us, "host": roofline.host_us}
    costs = {
        **{name: each["overlapped_us"] + each["serial_us"] for name, each in terms.items()},
        **fixed,
    }
    corrections = {"trend": layer.trend.predict(inputs)[0], "trees": layer.trees.predict(inputs)[0]}
    if inherited:
        corrections["inherited"] = sum(each.correction(family, codes)[0] for each in inherited)
    # Whatever else moved the answer: serving timing, a floor at the chip's peaks, or bridging to a whole prompt.
    if (
        abs(
            rest := math.log(answer[calls.TIME] / roofline.time_us(described)[0])
            - sum(corrections.values())
        )
        > 1e-3
    ):
        corrections["serving, floors or bridging"] = rest
    empirical = {name for name, weight in family.weights.items() if weight.empirical}
    stages = family.stages(record) if family.stages else []
    return {
        "op": family.name,
        "hardware": served.hardware.name,
        "shape": shape,
        "regime": regime,
        "answered_by": resolution.origin,
        "timed_by": resolution.model.timing.name if resolution.model.timing else "",
        "flops": float(described.flops[0]),
        "bytes": float(described.bytes[0]),
        "stages": [stage._asdict() for stage in stages],
        "tiling": _plain(family.tiling(record, layer.hardware.chip())) if family.tiling else {},
        "features": _plain(family.describe(record, layer.hardware.chip())[1]._asdict()),
        "terms": terms,
        "empirical_terms": [
            name.removesuffix("_us") for name in layer.formulas.terms if name in empirical
        ],
        "launch_us": fixed["launch"],
        "host_floor_us": fixed["host"],
        "limited_by": max(costs, key=costs.__getitem__),
        "roofline_us": float(roofline.time_us(described)[0]),
        "corrections_pct": {name: 100 * math.expm1(value) for name, value in corrections.items()},
        "predicted_us": answer[calls.TIME],
        "low_us": answer[calls.LOW],
        "high_us": answer[calls.HIGH],
        "source": SOURCES[int(answer[calls.SOURCE])],
    }


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _plain(each) for name, each in value.items()}
    value = value.item() if isinstance(value, np.generic) else value
    return int(value) if isinstance(value, float) and value.is_integer() else value
