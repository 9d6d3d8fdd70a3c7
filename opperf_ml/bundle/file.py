"""A bundle on disk: a NumPy archive with a JSON manifest, and no pickle."""

import dataclasses
import json
import zipfile
import zlib
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from opperf_ml.bundle.bundle import Bundle
from opperf_ml.bundle.calibration import LEVELS, MOST_GRID_VALUES, Calibration
from opperf_ml.bundle.migrations import MIGRATIONS
from opperf_ml.bundle.regime import Layer, RegimeModel
from opperf_ml.bundle.roofline import DERIVED_FEATURES, MEMORY_TERM, Roofline
from opperf_ml.bundle.timing import Timing
from opperf_ml.bundle.trees import Trees
from opperf_ml.bundle.trend import Trend
from opperf_ml.compiled.vectors import DIMENSIONS, LANES, LEAVES, SPLITS
from opperf_ml.core.errors import BundleError, NewerBundleError
from opperf_ml.core.files import replacing
from opperf_ml.core.migrations import Document, NewerFormat, latest_version, migrated
from opperf_ml.hardware import Hardware
from opperf_ml.ops import FAMILIES, Family
from opperf_ml.ops.family import Formulas

_DAMAGE = (
    *(OSError, EOFError, zipfile.BadZipFile, zlib.error, RuntimeError),
    *(LookupError, TypeError, ValueError, AttributeError),
)


def write_bundle(bundle: Bundle, path: Path) -> None:
    arrays: dict[str, Any] = {}
    manifest = {
        "format_version": latest_version(MIGRATIONS),
        "op": bundle.family.name,
        "added_fields": list(bundle.family.added_defaults),
        "hardware": dataclasses.asdict(bundle.hardware),
        "regimes": {
            name: _flatten(model, arrays) for name, model in sorted(bundle.regimes.items())
        },
    }
    with replacing(path) as scratch, scratch.open("wb") as file:
        np.savez_compressed(
            file, manifest=np.frombuffer(json.dumps(manifest).encode(), np.uint8), **arrays
        )


def read_bundle(path: Path) -> Bundle:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            text = archive["manifest"].tobytes()
            manifest = json.loads(
                text, object_hook=lambda each: archive[each["array"]] if "array" in each else each
            )
            return _bundle(migrated(manifest, manifest["format_version"], MIGRATIONS))
    except NewerFormat as lacking:
        raise NewerBundleError(
            f"the model {path} has {lacking}, from a newer opperf-ml; upgrade to use it"
        ) from None
    except _DAMAGE as error:
        raise BundleError(
            f"the model {path} is damaged or unreadable ({error}). Train it again, or restore the previous one"
        ) from error


def _flatten(value: Any, arrays: dict[str, Any]) -> Any:
    """Records become JSON objects, and arrays become references into the archive."""
    if isinstance(value, np.ndarray):
        name = f"array{len(arrays)}"
        arrays[name] = value
        return {"array": name}
    if dataclasses.is_dataclass(value):
        return {
            each.name: _flatten(getattr(value, each.name), arrays)
            for each in dataclasses.fields(value)
        }
    if isinstance(value, Formulas):
        return value._asdict()
    return [_flatten(each, arrays) for each in value] if isinstance(value, tuple) else value


def _require_known(what: str, names: Iterable[str], known: Collection[str]) -> None:
    """A release may add names without a new format. The archive's checksums rule out that damage made one."""
    for name in names:
        if name not in known:
            raise NewerFormat(f"the {what} {name!r:.60}")


def _bundle(manifest: Document) -> Bundle:
    _require_known("op", [manifest["op"]], FAMILIES)
    family = FAMILIES[manifest["op"]]
    _require_known("field", manifest["added_fields"], family.names)
    _require_known("regime", manifest["regimes"], family.regimes)
    regimes = {}
    for name, stored in manifest["regimes"].items():
        regimes[name] = _regime(family, stored, manifest["added_fields"])
        if not all(_is_sound(family, model) for model in regimes[name].by_timing):
            raise ValueError(f"the parts of regime {name!r} do not fit together")
    return Bundle(family, _hardware(manifest["hardware"]), regimes)


def _regime(family: Family, stored: Document, added_fields: list[str]) -> RegimeModel:
    # The model was measured at the default of each field that has been added since.
    defaults = [
        each.encode(each.default)
        for each in family.fields
        if each.added and each.name not in added_fields
    ]
    parts = {
        "layers": tuple(_layer(family, layer) for layer in stored["layers"]),
        "calibration": Calibration(**stored["calibration"]),
        "measured_range": np.hstack([stored["measured_range"], np.tile(defaults, (2, 1))]),
        "grid": np.pad(stored["grid"], ((0, len(defaults)), (0, 0))),
        "timing": stored["timing"] and Timing(**stored["timing"]),
        "alternatives": tuple(
            _regime(family, each, added_fields) for each in stored["alternatives"]
        ),
    }
    return RegimeModel(**{**stored, **parts})


def _layer(family: Family, stored: Document) -> Layer:
    formulas = Formulas(tuple(stored["formulas"]["terms"]), tuple(stored["formulas"]["features"]))
    _require_known("work term", formulas.terms, family.all_terms)
    _require_known("feature", formulas.features, family.all_features)
    parts = Roofline(**stored["roofline"]), Trend(**stored["trend"]), Trees(**stored["trees"])
    return Layer(_hardware(stored["hardware"]), formulas, *parts)


def _hardware(figures: Document) -> Hardware:
    _require_known("hardware figure", figures, [each.name for each in dataclasses.fields(Hardware)])
    return Hardware.from_mapping(figures, "its profile")


def _is_sound(family: Family, model: RegimeModel) -> bool:
    """Compiled code reads these arrays without bounds checks."""
    calibration = model.calibration
    expected = [
        (model.measured_range, (2, len(family.fields))),
        (model.grid, (len(family.fields), MOST_GRID_VALUES)),
        (calibration.slopes, (len(model.layers[-1].formulas.features) + len(DERIVED_FEATURES),)),
        (calibration.quantiles, LEVELS.shape),
    ]
    numbers = [model.measured_range, model.grid, *vars(calibration).values()]
    numbers += [model.most_fixed_us, model.bandwidth_share, *model.feature_range.values()]
    expected += [(np.array(ends), (2,)) for ends in model.feature_range.values()]
    for layer in model.layers:
        roofline, trend, trees = layer.roofline, layer.trend, layer.trees
        terms, inputs = (
            len(layer.formulas.terms),
            len(layer.formulas.features) + len(DERIVED_FEATURES),
        )
        centres, count = len(trend.weights), len(trees.leaves)
        expected += [
            (each, (terms,)) for each in (roofline.overlapped, roofline.serial, roofline.gated)
        ]
        expected += (
            [(trend.origin, (inputs,)), (trend.projection, (inputs, DIMENSIONS))] if centres else []
        )
        expected += [(trend.centres, (centres, DIMENSIONS)), (trend.weights, (centres,))]
        expected += [(trees.columns, (count, SPLITS)), (trees.thresholds, (count, SPLITS))]
        expected += [(trees.leaves, (count, LEAVES))]
        numbers += [*vars(roofline).values(), *vars(trend).values(), *vars(trees).values()]
        fits_engine = (
            MEMORY_TERM < terms <= len(family.all_terms) and len(DERIVED_FEATURES) < inputs <= LANES
        )
        in_range = ((trees.columns >= 0) & (trees.columns < inputs)).all()
        positive = min(roofline.floor_us, roofline.launch_us, roofline.power) > 0
        if not (fits_engine and in_range and positive):
            return False
    shapes_fit = all(array.shape == shape for array, shape in expected)
    return shapes_fit and all(np.isfinite(each).all() for each in numbers)
