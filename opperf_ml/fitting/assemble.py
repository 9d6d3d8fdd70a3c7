"""From fitted parts to each regime's model: its calibration, what it measured, and its other timings."""

from dataclasses import replace

import numpy as np

from opperf_ml.bundle.calibration import HIGH_LEVEL, LEVELS, LOW_LEVEL, MOST_GRID_VALUES
from opperf_ml.bundle.regime import RegimeModel, fingerprints
from opperf_ml.core.fields import Size
from opperf_ml.data.rows import Rows
from opperf_ml.features import Description
from opperf_ml.fitting.conformal import RegimeErrors, calibrate
from opperf_ml.fitting.folds import CrossValidation, Settings, final_layer, side_by_side
from opperf_ml.fitting.smooth import LEAST_CORRECTED_ROWS, Group, Start, groups
from opperf_ml.fitting.transfer import Judged
from opperf_ml.hardware.profile import Hardware
from opperf_ml.ops import Family

_MOST_LAUNCHES = (
    3  # Where nothing else is known, a call's kernels cost the device at most this many launches.
)


def assemble(
    start: Start,
    shapes: Description,
    rows: Rows,
    validation: CrossValidation,
    settings: Settings,
    predicted_us: np.ndarray,
    judged: Judged,
    seed: int,
) -> tuple[dict[str, RegimeModel], np.ndarray]:
    """The regimes' models, and the [2, rows] interval around each judged row's out-of-fold prediction."""
    family, fits, members = start.family, validation.whole, groups(shapes.regimes, rows.timed_by)
    errors, scored = np.log(rows.latency_us / predicted_us), {}
    for group, own in members.items():  # A small timing may have no row that is new to the base.
        scored[group] = own & judged.rows if (own & judged.rows).any() else own
    calibrated = calibrate(
        {
            group: RegimeErrors(
                fits[group].inputs,
                fits[group].fitted.trend,
                validation.folds[own],
                errors[own],
                scored[group][own],
            )
            for group, own in members.items()
        }
    )
    layers = side_by_side(lambda group: final_layer(start, fits[group], settings, seed), members)
    models, bounds_us = {}, np.zeros((2, len(rows)))
    for (group, own), layer in zip(members.items(), layers, strict=True):
        calibration, scales = calibrated[group]
        reach = np.interp([LOW_LEVEL, HIGH_LEVEL], LEVELS, calibration.quantiles)
        bounds_us[:, scored[group]] = predicted_us[scored[group]] * np.exp(np.outer(reach, scales))
        models[group] = RegimeModel(
            layers=(*fits[group].inherited, layer),
            calibration=calibration.widened(judged.optimism.get(family.regimes[group.regime], 1.0)),
            measured_range=np.array([rows.codes[own].min(axis=0), rows.codes[own].max(axis=0)]),
            grid=_coarse_grid(family, rows.codes[own]),
            feature_range=_feature_range(family, shapes[own]),
            timing=start.timings[group.timing],
            bandwidth_share=_bandwidth_share(start.hardware, shapes[own], rows.latency_us[own]),
            has_chunks=_has_chunks(family, rows.codes[own]),
        )
    by_regime = {}
    for regime in np.unique(shapes.regimes).tolist():
        own_models = {group: model for group, model in models.items() if group.regime == regime}
        seen = np.unique(fingerprints(family, rows.codes[shapes.regimes == regime]))
        model = replace(_with_alternatives(start, own_models, members), seen=seen)
        base = start.bases.get(regime)
        by_regime[family.regimes[regime]] = (
            replace(model, inherited=base.lineage()) if base else model
        )
    return by_regime, bounds_us


def _with_alternatives(
    start: Start, models: dict[Group, RegimeModel], members: dict[Group, np.ndarray]
) -> RegimeModel:
    """In the order of the timings. One of a few rows has had its say in the joint roofline, and answers nothing."""
    family, hardware, regime = start.family, start.hardware, next(iter(models)).regime
    launch_us = hardware.vector_launch_us if family.on_vector_units else hardware.launch_us
    prior = family.prior(hardware, family.regime_parts[family.regimes[regime]].variant)
    kept = [
        group
        for place, group in enumerate(models)
        if not place or members[group].sum() >= LEAST_CORRECTED_ROWS
    ]
    on_device = [
        models[group].layers[-1].roofline for group in kept if not start.timings[group.timing].host
    ]
    assumed_us = max(prior.launch_us, _MOST_LAUNCHES * launch_us)
    most_fixed_us = min(
        [assumed_us, *(max(each.launch_us + each.floor_us, each.host_us) for each in on_device)]
    )
    first, *others = (replace(models[group], most_fixed_us=most_fixed_us) for group in sorted(kept))
    return replace(first, alternatives=tuple(others))


def _coarse_grid(family: Family, codes: np.ndarray) -> np.ndarray:
    grid = np.zeros((len(family.fields), MOST_GRID_VALUES))
    for index, values in enumerate(map(np.unique, codes.T)):
        # Where most values occur once or twice, the folds have already tested unseen ones.
        if isinstance(family.fields[index], Size) and len(values) <= min(
            MOST_GRID_VALUES, len(codes) / 3
        ):
            grid[index] = np.pad(values, (0, MOST_GRID_VALUES - len(values)), "edge")
    return grid


def _feature_range(family: Family, shapes: Description) -> dict[str, list[float]]:
    columns = {name: shapes.features[:, family.features.index(name)] for name in family.ranged}
    return {name: [float(column.min()), float(column.max())] for name, column in columns.items()}


def _bandwidth_share(hardware: Hardware, shapes: Description, latency_us: np.ndarray) -> float:
    """Rows can beat the bandwidth where their bytes are only an expectation, or part of them stays cached."""
    chip = hardware.chip()
    shares = (shapes.bytes / latency_us / chip.memory_rate)[shapes.bytes > chip.l2_bytes]
    return float(shares.max(initial=1.0))


def _has_chunks(family: Family, codes: np.ndarray) -> bool:
    if not family.chunked:
        return False
    q_len, kv_len = (codes[:, family.names.index(name)] for name in ("q_len", "kv_len"))
    return bool(((q_len > 1) & (q_len < kv_len)).sum() >= LEAST_CORRECTED_ROWS)
