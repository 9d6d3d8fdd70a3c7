"""Lay a family's models out in memory for the engine."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from opperf_ml.bundle.regime import Layer, RegimeModel
from opperf_ml.bundle.roofline import Roofline
from opperf_ml.bundle.timing import MEASURED, SERVING, Timing
from opperf_ml.bundle.trend import Trend
from opperf_ml.compiled.vectors import LANES
from opperf_ml.core.fields import Size
from opperf_ml.features import kernel, places
from opperf_ml.hardware import Hardware
from opperf_ml.ops import Family
from opperf_ml.query import entry_points as calls
from opperf_ml.query import records as layout
from opperf_ml.query import widening
from opperf_ml.query.donors import ResolvedModel, analytical
from opperf_ml.query.records import (
    MOST_INPUTS,
    FixedCosts,
    PackedFamily,
    PackedLayer,
    PackedModel,
    RangedFeature,
)

_ALIGNMENT_BYTES = 64


class Packing:
    """`address` is valid for as long as this object lives."""

    def __init__(
        self,
        family: Family,
        hardware: Hardware,
        resolved: Sequence[ResolvedModel],
        timing: str | Timing = MEASURED,
        amounts: widening.Widening | None = None,
    ) -> None:
        """`resolved` has one entry for each regime. A `Timing` asks for answers as that method would measure them."""
        self._family, self._hardware = family, hardware
        self._amounts = amounts = widening.default_widening() if amounts is None else amounts
        self._arrays: list[np.ndarray] = []
        self._chips: dict[Hardware, int] = {}
        self._layers: dict[int, PackedLayer] = {}
        self._serving = timing == SERVING or (isinstance(timing, Timing) and timing.in_model)
        candidates = [self._candidates(each.model, timing) for each in resolved]
        # By the number that the engine returns.
        self.models = [
            each._replace(model=model)
            for each, own in zip(resolved, candidates, strict=True)
            for model in own
        ]
        regimes = [name for name, own in zip(family.regimes, candidates, strict=True) for _ in own]
        packed = [self._model(name, each) for name, each in zip(regimes, self.models, strict=True)]
        self._analytical = None
        if any(each.bridged for each in packed):
            unmeasured = [analytical(family, hardware, name) for name in family.regimes]
            self._analytical = Packing(family, hardware, unmeasured, timing)
        settings, chip = [not isinstance(each, Size) for each in family.fields], hardware.chip()
        outside = [
            amounts.get(widening.SETTING, 0.0)
            if is_setting
            else widening.outside(amounts, family.name, name)
            for name, is_setting in zip(family.names, settings, strict=True)
        ]
        self.address: int = self._keep(
            PackedFamily(
                answer_at=calls.engine().address,
                kernel_at=kernel(family).address,
                fields=len(family.fields),
                chip_at=self._chip(
                    min(resolved, key=lambda each: each.source).model.layers[0].hardware
                ),
                allowed_at=self._keep(np.transpose([each.codes for each in family.fields])),
                settings_at=self._keep(settings),
                first_models_at=self._keep([0, *accumulate(map(len, candidates))], np.int32),
                models_at=self._keep(packed),
                analytical_at=self._analytical.address if self._analytical else 0,
                cache_bytes=chip.l2_bytes,
                memory_rate=chip.memory_rate,
                outside_at=self._keep(outside),
                gap=amounts.get(widening.GAP, 0.0),
                bridge=amounts.get(widening.BRIDGE, 0.0),
                conversion=amounts.get(widening.CONVERSION, 0.0),
            )
        )

    def _candidates(self, model: RegimeModel, timing: str | Timing) -> Sequence[RegimeModel]:
        """The regime's timings, in the order in which they are preferred."""
        if own := [each for each in model.by_timing if each.timing == timing]:
            return own
        if not self._serving:
            return model.by_timing
        return sorted(
            model.by_timing,
            key=lambda each: each.timing.distance_from_serving if each.timing else (),
        )

    def _keep(self, values: Any, dtype: Any = np.float64) -> int:
        array = np.array(values, dtype=dtype, order="C")
        self._arrays.append(array)
        return array.ctypes.data

    def _chip(self, hardware: Hardware) -> int:
        if hardware not in self._chips:
            self._chips[hardware] = self._keep(hardware.chip())
        return self._chips[hardware]

    def _model(self, regime: str, resolved: ResolvedModel) -> PackedModel:
        family, hardware, model, amounts = (
            self._family,
            self._hardware,
            resolved.model,
            self._amounts,
        )
        for layer in model.layers:
            if id(layer) not in self._layers:
                self._layers[id(layer)] = self._layer(layer)
        last, timing, calibration = model.layers[-1], model.timing, model.calibration
        features, dtype = last.formulas.features, family.regime_parts[regime].dtype or "bf16"
        ranged = [
            RangedFeature(
                features.index(name), least, most, widening.outside(amounts, family.name, name)
            )
            for name, (least, most) in model.feature_range.items()
            if name in features
        ]
        doubts = {
            cause: share * widening.amount(amounts, hardware.vendor, cause)
            for cause, share in resolved.doubts.items()
        }
        lower_floor, higher_floor, kernel_floor = (
            doubts.pop(cause, 0.0) for cause in widening.FLOORS
        )
        has_floors, fixed_at = bool(timing) and hardware.has_rates, self._layers[id(last)].fixed_at
        if timing and timing.host:
            fixed_at = self._fixed(last.roofline.without_host(model.most_fixed_us))
        return PackedModel(
            layers_at=self._keep([self._layers[id(layer)] for layer in model.layers]),
            layers=len(model.layers),
            source=resolved.source,
            # The profile that a model was trained with may know of a higher peak.
            peak_flops_per_us=max(
                each.ceiling_flops_per_us(dtype) for each in (hardware, last.hardware)
            ),
            bandwidth_share=model.bandwidth_share if has_floors else 0,
            bridged=bool(
                family.chunked
                and timing
                and not model.has_chunks
                and resolved.source != layout.ANALYTICAL
            ),
            range_at=self._keep(model.measured_range),
            ranged=len(ranged),
            ranged_at=self._keep(ranged),
            grid_at=self._keep(model.grid),
            converted=self._serving,
            cold=family.streams_cold and not (timing and timing.cold),
            streamed_at=self._keep(
                [has_floors and name in family.streamed for name in last.formulas.terms]
            ),
            fixed_at=fixed_at,
            lower_floor_doubt=kernel_floor if self._serving else lower_floor,
            higher_floor_doubt=kernel_floor if self._serving else higher_floor,
            doubt=sum(doubts.values()),
            slopes_at=self._keep(calibration.slopes),
            level=calibration.level,
            least=calibration.least,
            most=calibration.most,
            thinness=calibration.thinness,
            least_distance=calibration.least_distance,
            quantiles_at=self._keep(calibration.quantiles),
        )

    def _fixed(self, roofline: Roofline) -> int:
        return self._keep(FixedCosts(roofline.floor_us, roofline.launch_us, roofline.host_us))

    def _layer(self, layer: Layer) -> PackedLayer:
        roofline, trend, trees = layer.roofline, layer.trend, layer.trees
        terms, features = places(self._family, layer.formulas)
        return PackedLayer(
            chip_at=self._chip(layer.hardware),
            terms=len(terms),
            features=len(features),
            term_places_at=self._keep(terms, np.int32),
            feature_places_at=self._keep(
                np.pad(features, (0, MOST_INPUTS - len(features)), "edge"), np.int32
            ),
            weights_at=self._keep([roofline.overlapped, roofline.serial, roofline.gated]),
            fixed_at=self._fixed(roofline),
            power=roofline.power,
            negligible=1e-8 ** (1 / roofline.power),
            cliff=roofline.cliff,
            steepness=roofline.steepness,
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
        rows = np.column_stack(
            [-2 * centres, np.square(centres).sum(axis=1), np.pad(trend.weights, (0, padding))]
        )
        blocks = rows.reshape(-1, LANES, rows.shape[1]).transpose(0, 2, 1).ravel()
        spare = _ALIGNMENT_BYTES // 4
        start = self._keep(np.zeros(len(blocks) + spare), np.float32)
        skipped = -start % _ALIGNMENT_BYTES // 4
        self._arrays[-1][skipped : skipped + len(blocks)] = blocks
        return start + 4 * skipped
