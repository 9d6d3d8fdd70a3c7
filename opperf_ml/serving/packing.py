"""Lay a family's models out in memory for the engine."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from opperf_ml.compiled.vectors import LANES
from opperf_ml.core.fields import Size
from opperf_ml.features import kernel, places
from opperf_ml.hardware import Hardware
from opperf_ml.model.regime import Layer, RegimeModel
from opperf_ml.model.trend import Trend
from opperf_ml.ops import Family
from opperf_ml.serving.calls import compiled
from opperf_ml.serving.layout import MOST_INPUTS, PackedFamily, PackedLayer, PackedRegime

_ALIGNMENT_BYTES = 64


class ResolvedModel(NamedTuple):
    """The model that answers for a regime, and how far it can be trusted there."""

    model: RegimeModel
    source: int
    extra_scale: float = 0.0
    origin: str = ""


class Packing:
    """`address` is valid for as long as this object lives."""

    def __init__(
        self, family: Family, hardware: Hardware, resolved: Sequence[ResolvedModel], cold: bool = False
    ) -> None:
        """`resolved` has one entry for each of the family's regimes."""
        self._family, self._hardware, self._cold = family, hardware, cold and family.streams_cold
        self._arrays: list[np.ndarray] = []
        self._chips: dict[Hardware, int] = {}
        self._layers: dict[int, PackedLayer] = {}
        self._settings_at = self._keep([not isinstance(each, Size) for each in family.fields])
        regimes = [self._regime(name, each) for name, each in zip(family.regimes, resolved, strict=True)]
        self.address = self._keep(
            PackedFamily(
                answer_at=compiled().engine.address,
                kernel_at=kernel(family).address,
                fields=len(family.fields),
                chip_at=self._chip(min(resolved, key=lambda each: each.source).model.layers[0].hardware),
                allowed_at=self._keep(np.transpose([each.codes for each in family.fields])),
                regimes_at=self._keep(regimes),
            )
        )

    def _keep(self, values: Any, dtype: Any = np.float64) -> int:
        array = np.array(values, dtype=dtype, order="C")
        self._arrays.append(array)
        return array.ctypes.data

    def _chip(self, hardware: Hardware) -> int:
        if hardware not in self._chips:
            self._chips[hardware] = self._keep(hardware.chip())
        return self._chips[hardware]

    def _regime(self, name: str, resolution: ResolvedModel) -> PackedRegime:
        model, calibration = resolution.model, resolution.model.calibration
        for layer in model.layers:
            if id(layer) not in self._layers:
                self._layers[id(layer)] = self._layer(layer)
        features, ranged = model.layers[-1].formulas.features, self._family.ranged
        dtype = self._family.regime_parts[name].dtype or "bf16"
        return PackedRegime(
            layers_at=self._keep([self._layers[id(layer)] for layer in model.layers]),
            layers=len(model.layers),
            source=resolution.source,
            # The profile that a model was trained with may know of a higher peak.
            peak_flops_per_us=max(
                each.ceiling_flops_per_us(dtype) for each in (self._hardware, model.layers[-1].hardware)
            ),
            range_at=self._keep(model.measured_range),
            ranged_input=features.index(ranged) if ranged in features else -1,
            grid_at=self._keep(model.grid),
            settings_at=self._settings_at,
            extra_scale=resolution.extra_scale,
            slopes_at=self._keep(calibration.slopes),
            level=calibration.level,
            least=calibration.least,
            most=calibration.most,
            thinness=calibration.thinness,
            quantiles_at=self._keep(calibration.quantiles),
        )

    def _layer(self, layer: Layer) -> PackedLayer:
        roofline, trend, trees = layer.roofline, layer.trend, layer.trees
        terms, features = places(self._family, layer.formulas)
        return PackedLayer(
            chip_at=self._chip(layer.hardware),
            terms=len(terms),
            features=len(features),
            term_places_at=self._keep(terms, np.int32),
            feature_places_at=self._keep(np.pad(features, (0, MOST_INPUTS - len(features)), "edge"), np.int32),
            weights_at=self._keep([roofline.overlapped, roofline.serial, roofline.gated]),
            floor_us=roofline.floor_us,
            launch_us=roofline.launch_us,
            host_us=roofline.host_us,
            power=roofline.power,
            negligible=1e-8 ** (1 / roofline.power),
            cliff=roofline.cliff,
            steepness=roofline.steepness,
            cold=self._cold,
            origin_at=self._keep(trend.origin, np.float32),
            projection_at=self._keep(trend.projection, np.float32),
            envelope_slope=trend.envelope_slope,
            centre_blocks=-(-len(trend.weights) // LANES),
            centres_at=self._centres(trend) if len(trend.weights) else 0,
            trees=len(trees.leaves),
            tree_columns_at=self._keep(trees.columns, np.int32),
            thresholds_at=self._keep(trees.thresholds, np.float32),
            leaves_at=self._keep(trees.leaves, np.float32),
        )

    def _centres(self, trend: Trend) -> int:
        padding = -len(trend.weights) % LANES  # Copies of the last centre, with no weight.
        centres = np.pad(trend.centres.astype(np.float64), ((0, padding), (0, 0)), "edge")
        rows = np.column_stack([-2 * centres, np.square(centres).sum(axis=1), np.pad(trend.weights, (0, padding))])
        blocks = rows.reshape(-1, LANES, rows.shape[1]).transpose(0, 2, 1).ravel()
        spare = _ALIGNMENT_BYTES // 4
        start = self._keep(np.zeros(len(blocks) + spare), np.float32)
        skipped = -start % _ALIGNMENT_BYTES // 4
        self._arrays[-1][skipped : skipped + len(blocks)] = blocks
        return start + 4 * skipped
