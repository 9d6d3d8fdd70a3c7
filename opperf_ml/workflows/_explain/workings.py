"""The intermediates behind one shape's prediction.

A prediction starts from a roofline: a time made of work terms, such as arithmetic and memory
traffic, each with fitted weights. Corrections learned from the measurements then multiply it.
"""

import math
from typing import Any

import numpy as np

from opperf_ml.ops import Shape
from opperf_ml.query.loaded_family import LoadedFamily
from opperf_ml.workflows._explain import costs, names
from opperf_ml.workflows._explain.results import CoreUse, ExplainedStage, Rates, WorkTerm

CORRECTIONS = "corrections"

_ROUNDING = 1e-3  # In logarithms. The compiled path works partly in single precision.
_FLOPS_PER_US_IN_A_TFLOPS = 1e6
_BYTES_PER_US_IN_A_GB_S = 1e3


class Workings:
    """One shape under the model that answers for it.

    Attributes:
        answer: The prediction, as arrays of one entry.
        resolved: The model that gave it.
        layer: That model's own layer. Earlier ones are of the models that it was adapted from.
        description: The shape's work terms and features, as that layer reads them.
        tiling: How each kernel that we know would divide the work, by the kernel's name.
        features: The values of the features, by name.
    """

    def __init__(self, loaded: LoadedFamily, shape: Shape, serving: bool) -> None:
        family = loaded.family
        self._loaded = loaded
        self._family = family
        self._shape = shape
        self._serving = serving
        self._record = family.as_record(shape)
        self._codes = family.encode([shape])
        self.answer = loaded.answers(self._codes)
        self.predicted_us: float = self.answer.predicted_us.item()
        self.resolved = loaded.models[self.answer.model_numbers.item()]
        self.layer = self.resolved.model.layers[-1]
        self.description = self.layer.describe(family, self._codes)

        self._chip = self.layer.hardware.chip()
        terms, features = family.describe(self._record, self._chip)
        self._term_type = type(terms)
        self._feature_type = type(features)
        self.features = _plain_values(features._asdict())
        self.tiling = _plain_values(
            family.tiling(self._record, self._chip) if family.tiling else {}
        )

    def limit(self) -> costs.Limit:
        """Name the largest cost, and the largest kind of cost."""
        numbers = self.answer.model_numbers
        (limit,) = costs.limits_of(self._loaded, self._codes, numbers, self._serving)
        return limit

    def terms(self) -> dict[str, WorkTerm]:
        """Return each work term at peak rate, and with its fitted weights."""
        roofline = self.layer.roofline
        (at_peak_us,) = self.description.terms
        (active_us,) = roofline.active_terms(self.description)
        return {
            names.shown_name(term): WorkTerm(
                at_peak_us=float(at_peak_us[index]),
                overlapped_us=float(active_us[index] * roofline.overlapped[index]),
                serial_us=float(active_us[index] * roofline.serial[index]),
            )
            for index, term in enumerate(self.layer.formulas.terms)
        }

    def empirical_terms(self) -> list[str]:
        """Name the terms that were found by fitting."""
        empirical = {term for term, weight in self._family.weights.items() if weight.empirical}
        return [names.shown_name(term) for term in self.layer.formulas.terms if term in empirical]

    def costs_us(self) -> dict[str, float]:
        """Return times that add up to the prediction: each cost's, and then the corrections'."""
        model = self.resolved.model
        (times_us,) = costs.parts_us(self._family, model, self.description, self._serving).tolist()
        costs_us = dict(zip(costs.cost_names(model), times_us, strict=True))
        return costs_us | {CORRECTIONS: self.predicted_us - sum(times_us)}

    def parts_us(self) -> dict[str, dict[str, float]]:
        """Return the same times by kind, with the longest kind and the longest term first."""
        costs_us = self.costs_us()
        corrections_us = costs_us.pop(CORRECTIONS)
        by_kind: dict[str, dict[str, float]] = {}
        for name in sorted(costs_us, key=costs_us.__getitem__, reverse=True):
            by_kind.setdefault(names.kind_of(name), {})[name] = costs_us[name]
        longest_first = sorted(by_kind.items(), key=lambda kind: -sum(kind[1].values()))
        return dict(longest_first) | {CORRECTIONS: {CORRECTIONS: corrections_us}}

    def corrections_pct(self) -> dict[str, float]:
        """Break the way from the roofline's time to the prediction into its factors."""
        *inherited, layer = self.resolved.model.layers
        inputs = layer.roofline.inputs(self.description)
        logs = {"trend": layer.trend.predict(inputs)[0], "trees": layer.trees.predict(inputs)[0]}
        if inherited:
            logs["inherited"] = sum(
                base.correction(self._family, self._codes)[0] for base in inherited
            )
        roofline_us = layer.roofline.time_us(self.description)[0]
        rest = math.log(self.predicted_us / roofline_us) - sum(logs.values())
        if abs(rest) > _ROUNDING:
            logs["serving, floors or bridging"] = rest
        return {name: 100 * math.expm1(log_factor) for name, log_factor in logs.items()}

    def stages(self) -> list[ExplainedStage]:
        """List the work of each stage of the layer that the op is part of, if we know any."""
        stages = self._family.stages(self._record) if self._family.stages else []
        return [
            ExplainedStage(name=stage.name, flops=stage.flops, bytes=stage.bytes)
            for stage in stages
        ]

    def rates(self) -> Rates:
        """Divide the least work by the predicted time."""
        hardware = self._loaded.hardware
        peak = hardware.peak_flops_per_us(self._shape.get("dtype", hardware.default_dtype))
        chip = hardware.chip()
        bandwidth = chip.link_rate if self._family.across_devices else chip.memory_rate
        return Rates(
            tflops=self.description.flops.item() / self.predicted_us / _FLOPS_PER_US_IN_A_TFLOPS,
            peak_tflops=peak / _FLOPS_PER_US_IN_A_TFLOPS if peak else None,
            gb_s=self.description.bytes.item() / self.predicted_us / _BYTES_PER_US_IN_A_GB_S,
            peak_gb_s=bandwidth / _BYTES_PER_US_IN_A_GB_S if hardware.has_rates else None,
        )

    def core_use(self) -> CoreUse | None:
        """Sum up the tiling, from whichever of its figures the family has."""
        figures = dict(self.features)
        for plan in self.tiling.values():
            figures |= plan
        if self._family.on_vector_units and "tokens" in figures:
            cores = int(self._chip.vector_cores)
            tasks = figures["tokens"]  # A vector core takes one row at a time.
        elif "core_use" in figures and "waves" in figures:
            cores = int(self._chip.cores)
            tasks = round(figures["core_use"] * figures["waves"] * cores)
        elif "core_use" in figures and "tasks" in figures:
            cores = int(self._chip.cores)
            tasks = round(figures["tasks"])
        else:
            return None
        waves = math.ceil(tasks / cores)
        return CoreUse(
            tile=[figures[side] for side in ("tile_m", "tile_n") if side in figures],
            tasks=tasks,
            cores=cores,
            waves=waves,
            idle_share=1 - tasks / (waves * cores),
            padding_share=1 - figures.get("tail_fill", 1.0),
        )

    def meanings(self) -> dict[str, dict[str, str]]:
        """Say what each name of the other results means."""
        tiling_names = [name for plan in self.tiling.values() for name in plan]
        terms = names.meanings_of(self._family, self.layer.formulas.terms, self._term_type)
        return {
            "tiling": {name: names.TILING.get(name, "") for name in tiling_names},
            "features": names.meanings_of(self._family, self.features, self._feature_type),
            "terms": terms | names.FIXED_COSTS,
            CORRECTIONS: {name: names.CORRECTIONS[name] for name in self.corrections_pct()},
        }


def _plain_values(values: dict[str, Any]) -> dict[str, Any]:
    return {name: _plain(value) for name, value in values.items()}


def _plain(value: object) -> object:
    """Return a NumPy number as Python's own, and a whole float as an int."""
    if isinstance(value, dict):
        return _plain_values(value)
    if isinstance(value, np.generic):
        value = value.item()
    return int(value) if isinstance(value, float) and value.is_integer() else value
