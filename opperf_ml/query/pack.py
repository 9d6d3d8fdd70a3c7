"""Laying a family's models out in memory, as the records that compiled code reads."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from opperf_ml import features
from opperf_ml.bundle.regime import Layer, RegimeModel
from opperf_ml.bundle.roofline import Roofline
from opperf_ml.bundle.timing import MEASURED, SERVING, Timing
from opperf_ml.bundle.trend import Trend
from opperf_ml.compiled.tree_walk import walkable
from opperf_ml.compiled.vectors import LANES
from opperf_ml.core.fields import Field, Size
from opperf_ml.core.rounding import ceil_div
from opperf_ml.hardware import Hardware
from opperf_ml.ops import Family
from opperf_ml.query import entry_points, records, widening
from opperf_ml.query.across_nodes import with_profile_network
from opperf_ml.query.donors import ResolvedModel, analytical
from opperf_ml.query.records import (
    MOST_INPUTS,
    FixedCosts,
    PackedFamily,
    PackedLayer,
    PackedModel,
    RangedFeature,
)

_CACHE_LINE_BYTES = 64
_NULL = 0  # The address of nothing.


class _Doubts(NamedTuple):
    """What widens all of a model's intervals. The floors' doubts matter only to short times."""

    general: float
    lower_floor: float
    higher_floor: float


class _Arena:
    """Owns the arrays whose addresses are in the records, and so keeps them alive."""

    def __init__(self) -> None:
        self._arrays: list[np.ndarray] = []

    def keep(self, values: ArrayLike, dtype: DTypeLike = np.float64) -> int:
        """Copy `values`, and return the copy's address."""
        array = np.array(values, dtype=dtype, order="C")
        self._arrays.append(array)
        return array.ctypes.data

    def keep_aligned(self, values: np.ndarray) -> int:
        """Copy flat `values` to the start of a cache line."""
        padded = np.zeros(values.nbytes + _CACHE_LINE_BYTES, np.uint8)
        aligned = padded[-padded.ctypes.data % _CACHE_LINE_BYTES :]
        aligned[: values.nbytes] = values.view(np.uint8)
        self._arrays.append(aligned)
        return aligned.ctypes.data


class Packing:
    """One family's models in memory.

    Attributes:
        address: That of the `PackedFamily`. It is valid for as long as this object lives.
        models: The models, by the number that compiled code returns. A regime has one for each of
            its timings.
    """

    def __init__(
        self,
        family: Family,
        hardware: Hardware,
        resolved: Sequence[ResolvedModel],
        timing: str | Timing = MEASURED,
        amounts: widening.Widening | None = None,
    ) -> None:
        """Pack the models. The arguments are those of `LoadedFamily`."""
        self._family = family
        self._hardware = hardware
        self._timing = timing
        self._is_serving = timing.in_model if isinstance(timing, Timing) else timing == SERVING
        self._amounts = widening.default_widening() if amounts is None else amounts
        self._arena = _Arena()
        self._chip_addresses: dict[Hardware, int] = {}
        self._layers_by_id: dict[int, PackedLayer] = {}
        self._analytical: Packing | None = None

        self.models: list[ResolvedModel] = []
        self.regimes: list[str] = []  # The one that each of `models` answers for.
        packed_models = []
        model_counts = []
        for regime, preferred in zip(family.regimes, resolved, strict=True):
            candidates = self._candidates(preferred.model)
            model_counts.append(len(candidates))
            for model in candidates:
                candidate = preferred._replace(model=with_profile_network(family, regime, model))
                self.models.append(candidate)
                self.regimes.append(regime)
                packed_models.append(self._pack_model(regime, candidate))
        self.address = self._arena.keep(self._pack_family(resolved, packed_models, model_counts))

    def _candidates(self, preferred: RegimeModel) -> Sequence[RegimeModel]:
        """List a regime's models that may answer, in the order in which they are preferred."""
        models = preferred.by_timing
        if isinstance(self._timing, Timing):
            # By name, because a stored model keeps its own release's reading of that name.
            name = self._timing.name
            timed_alike = [model for model in models if model.timing and model.timing.name == name]
            if timed_alike:
                return timed_alike
        return sorted(models, key=_distance_from_serving) if self._is_serving else models

    def _pack_family(
        self,
        resolved: Sequence[ResolvedModel],
        models: Sequence[PackedModel],
        model_counts: Sequence[int],
    ) -> PackedFamily:
        keep = self._arena.keep
        fields = self._family.fields
        chip = self._hardware.chip()
        # The kernel describes a shape again for each other chip, so it starts with the likeliest.
        most_trusted = min(resolved, key=lambda regime: regime.source).model
        needs_analytical = any(model.bridges_chunks for model in models)
        return PackedFamily(
            answer_at=cast(int, entry_points.compiled_answer().address),
            describe_at=features.kernel(self._family).address,
            field_count=len(fields),
            chip_at=self._pack_chip(most_trusted.layers[0].hardware),
            allowed_at=keep(np.transpose([field.codes for field in fields])),
            is_setting_at=keep([not isinstance(field, Size) for field in fields]),
            first_models_at=keep([0, *accumulate(model_counts)], np.int32),
            models_at=keep(models),
            analytical_at=self._pack_analytical() if needs_analytical else _NULL,
            cache_bytes=chip.l2_bytes,
            memory_rate=chip.memory_rate,
            outside_doubts_at=keep([self._outside_doubt(field) for field in fields]),
            gap_doubt=self._amounts.get(widening.GAP, 0.0),
            bridge_doubt=self._amounts.get(widening.BRIDGE, 0.0),
            conversion_doubt=self._amounts.get(widening.CONVERSION, 0.0),
        )

    def _pack_analytical(self) -> int:
        """Pack the same family with no measurements, and return its address."""
        family = self._family
        unmeasured = [analytical(family, self._hardware, regime) for regime in family.regimes]
        self._analytical = Packing(family, self._hardware, unmeasured, self._timing)
        return self._analytical.address

    def _outside_doubt(self, field: Field) -> float:
        if isinstance(field, Size):
            return widening.outside(self._amounts, self._family.name, field.name)
        return self._amounts.get(widening.SETTING, 0.0)

    def _pack_model(self, regime: str, resolved: ResolvedModel) -> PackedModel:
        keep = self._arena.keep
        model = resolved.model
        calibration = model.calibration
        ranged = self._ranged_features(model)
        doubts = self._doubts(resolved)
        has_bandwidth_floor = model.timing is not None and self._hardware.has_rates
        was_timed_cold = model.timing is not None and model.timing.cold
        streamed_terms = self._family.streamed if has_bandwidth_floor else ()
        return PackedModel(
            layers_at=keep([self._packed_layer(layer) for layer in model.layers]),
            layer_count=len(model.layers),
            source=resolved.source,
            peak_flops_per_us=self._peak_flops_per_us(regime, model),
            bandwidth_share=model.bandwidth_share if has_bandwidth_floor else 0,
            bridges_chunks=self._bridges_chunks(resolved),
            range_at=keep(model.measured_range),
            ranged_count=len(ranged),
            ranged_at=keep(ranged),
            grid_at=keep(model.grid),
            converts_to_serving=self._is_serving,
            charges_cold=self._family.streams_cold and not was_timed_cold,
            streamed_at=keep([term in streamed_terms for term in model.layers[-1].formulas.terms]),
            serving_fixed_at=self._pack_serving_fixed(model),
            doubt=doubts.general,
            lower_floor_doubt=doubts.lower_floor,
            higher_floor_doubt=doubts.higher_floor,
            slopes_at=keep(calibration.slopes),
            level=calibration.level,
            least=calibration.least,
            most=calibration.most,
            thinness=calibration.thinness,
            least_distance=calibration.least_distance,
            quantiles_at=keep(calibration.quantiles),
        )

    def _peak_flops_per_us(self, regime: str, model: RegimeModel) -> float:
        """Take the higher of the chip's peak and the one that the model was trained with."""
        dtype = self._family.regime_parts[regime].dtype or "bf16"
        profiles = (self._hardware, model.layers[-1].hardware)
        return max(profile.ceiling_flops_per_us(dtype) for profile in profiles)

    def _bridges_chunks(self, resolved: ResolvedModel) -> bool:
        return (
            self._family.chunked
            and resolved.model.timing is not None
            and not resolved.model.has_chunks
            and resolved.source != records.ANALYTICAL
        )

    def _ranged_features(self, model: RegimeModel) -> list[RangedFeature]:
        names = model.layers[-1].formulas.features
        return [
            RangedFeature(
                input_index=names.index(name),
                least=least,
                most=most,
                outside_doubt=widening.outside(self._amounts, self._family.name, name),
            )
            for name, (least, most) in model.feature_range.items()
            if name in names
        ]

    def _doubts(self, resolved: ResolvedModel) -> _Doubts:
        by_cause = {
            cause: extent * widening.amount(self._amounts, self._hardware.vendor, cause)
            for cause, extent in resolved.doubts.items()
        }
        general = sum(doubt for cause, doubt in by_cause.items() if cause not in widening.FLOORS)
        if self._is_serving:
            kernel_floor = by_cause.get(widening.KERNEL_FLOOR, 0.0)
            return _Doubts(general, lower_floor=kernel_floor, higher_floor=kernel_floor)
        return _Doubts(
            general,
            lower_floor=by_cause.get(widening.LOWER_FLOOR, 0.0),
            higher_floor=by_cause.get(widening.HIGHER_FLOOR, 0.0),
        )

    def _pack_serving_fixed(self, model: RegimeModel) -> float:
        """Return the address of the fixed costs without the host's part.

        Where there is no such part it is the last layer's own record, which the kernel tests for.
        """
        last = model.layers[-1]
        if model.timing and model.timing.host:
            return self._pack_fixed(last.roofline.without_host(model.most_fixed_us))
        return self._packed_layer(last).fixed_at

    def _pack_fixed(self, roofline: Roofline) -> int:
        return self._arena.keep(FixedCosts(roofline.floor_us, roofline.launch_us, roofline.host_us))

    def _pack_chip(self, hardware: Hardware) -> int:
        """Give equal profiles one address, which is how the kernel sees that they are equal."""
        if hardware not in self._chip_addresses:
            figures = features.kernel_figures(self._family, hardware)
            self._chip_addresses[hardware] = self._arena.keep(figures)
        return self._chip_addresses[hardware]

    def _packed_layer(self, layer: Layer) -> PackedLayer:
        """Pack a layer once, however many regimes share it."""
        if id(layer) not in self._layers_by_id:
            self._layers_by_id[id(layer)] = self._pack_layer(layer)
        return self._layers_by_id[id(layer)]

    def _pack_layer(self, layer: Layer) -> PackedLayer:
        keep = self._arena.keep
        roofline = layer.roofline
        trend = layer.trend
        trees = layer.trees
        term_places, feature_places = features.places(self._family, layer.formulas)
        padded_places = np.pad(feature_places, (0, MOST_INPUTS - len(feature_places)), "edge")
        centre_blocks = ceil_div(len(trend.weights), LANES)
        return PackedLayer(
            chip_at=self._pack_chip(layer.hardware),
            term_count=len(term_places),
            feature_count=len(feature_places),
            term_places_at=keep(term_places, np.int32),
            feature_places_at=keep(padded_places, np.int32),
            weights_at=keep([roofline.overlapped, roofline.serial, roofline.gated]),
            fixed_at=self._pack_fixed(roofline),
            power=roofline.power,
            negligible_share=records.NEGLIGIBLE ** (1 / roofline.power),
            cliff=roofline.cliff,
            steepness=roofline.steepness,
            origin_at=keep(trend.origin, np.float32),
            projection_at=keep(trend.projection, np.float32),
            envelope_slope=trend.envelope_slope,
            centre_blocks=centre_blocks,
            centres_at=self._arena.keep_aligned(_in_blocks(trend)) if centre_blocks else _NULL,
            tree_count=len(trees.leaves),
            tree_columns_at=keep(trees.columns, np.int32),
            thresholds_at=keep(trees.thresholds, np.float32),
            leaves_at=keep(trees.leaves, np.float32),
            walkable_at=self._arena.keep_aligned(
                walkable(trees.columns, trees.thresholds, trees.leaves)
            ),
        )


def _distance_from_serving(model: RegimeModel) -> tuple[bool, ...]:
    return model.timing.distance_from_serving if model.timing else ()


def _in_blocks(trend: Trend) -> np.ndarray:
    """Arrange a trend's centres as `vectors.kernel_sum` takes them, LANES centres to a block."""
    # The last block is filled with copies of the last centre, which have no weight.
    padding = -len(trend.weights) % LANES
    centres = np.pad(trend.centres.astype(np.float64), ((0, padding), (0, 0)), "edge")
    weights = np.pad(trend.weights, (0, padding))
    rows = np.column_stack([-2 * centres, np.square(centres).sum(axis=1), weights])
    blocks = rows.reshape(-1, LANES, rows.shape[1])
    return blocks.swapaxes(1, 2).ravel().astype(np.float32)
