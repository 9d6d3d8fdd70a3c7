"""A bundle on disk: one op's regimes for one chip, as a NumPy archive with a JSON manifest and no pickle."""

import dataclasses
import json
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from opperf_ml.core.errors import BundleError, HardwareError, ShapeError
from opperf_ml.core.files import replacing
from opperf_ml.hardware import Hardware
from opperf_ml.model.intervals import LEVELS, MOST_GRID_VALUES, Calibration
from opperf_ml.model.regime import Layer, RegimeModel
from opperf_ml.model.roofline import DERIVED_FEATURES, Roofline
from opperf_ml.model.trees import LEAVES, SPLITS, Trees
from opperf_ml.model.trend import DIMENSIONS, Trend
from opperf_ml.ops import Family, get_family

# A bundle's numbers mean something only with the terms and features they were fitted on. Changing a family's
# `describe` is therefore a new format, and the old definition must stay for the old bundles.
FORMAT_VERSION = 1

_DAMAGE = (
    *(OSError, EOFError, zipfile.BadZipFile, zlib.error, RuntimeError),
    *(KeyError, IndexError, TypeError, ValueError, AttributeError, HardwareError, ShapeError),
)


@dataclass(frozen=True)
class Bundle:
    family: Family
    hardware: Hardware
    regimes: dict[str, RegimeModel]

    def save(self, path: Path) -> None:
        arrays: dict[str, Any] = {}
        manifest = {
            "format_version": FORMAT_VERSION,
            "op": self.family.name,
            "terms": list(self.family.weights),
            "features": list(self.family.features),
            "hardware": dataclasses.asdict(self.hardware),
            "regimes": {name: _flatten(model, arrays) for name, model in sorted(self.regimes.items())},
        }
        with replacing(path) as scratch, scratch.open("wb") as file:
            np.savez_compressed(file, manifest=np.frombuffer(json.dumps(manifest).encode(), np.uint8), **arrays)

    @classmethod
    def load(cls, path: Path) -> "Bundle":
        try:
            with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                return _read(archive, path)
        except _DAMAGE as error:
            raise BundleError(
                f"the model {path} is damaged or unreadable ({error}). Train it again, or use `opperf-ml restore`"
            ) from error


def _flatten(value: Any, arrays: dict[str, Any]) -> Any:
    """Records become JSON objects, and arrays become references into the archive."""
    if isinstance(value, np.ndarray):
        name = f"array{len(arrays)}"
        arrays[name] = value
        return {"array": name}
    if dataclasses.is_dataclass(value):
        return {each.name: _flatten(getattr(value, each.name), arrays) for each in dataclasses.fields(value)}
    return [_flatten(each, arrays) for each in value] if isinstance(value, tuple) else value


def _read(archive: Any, path: Path) -> Bundle:
    text = archive["manifest"].tobytes()
    if (version := json.loads(text)["format_version"]) > FORMAT_VERSION:
        raise BundleError(f"the model {path} has format {version}, from a newer opperf-ml; upgrade to use it")
    manifest = json.loads(text, object_hook=lambda each: archive[each["array"]] if "array" in each else each)
    family = get_family(manifest["op"])
    if (manifest["terms"], manifest["features"]) != (list(family.weights), list(family.features)):
        raise ValueError("its terms and features are not those of its format")
    regimes = {}
    for name, stored in manifest["regimes"].items():
        layers = tuple(
            Layer(
                Hardware.from_mapping(layer["hardware"], "its profile"),
                Roofline(**layer["roofline"]),
                Trend(**layer["trend"]),
                Trees(**layer["trees"]),
            )
            for layer in stored["layers"]
        )
        regimes[name] = RegimeModel(**{**stored, "layers": layers, "calibration": Calibration(**stored["calibration"])})
        if name not in family.regimes or not _is_sound(family, regimes[name]):
            raise ValueError(f"the parts of regime {name!r} do not fit together")
    return Bundle(family, Hardware.from_mapping(manifest["hardware"], "its profile"), regimes)


def _is_sound(family: Family, model: RegimeModel) -> bool:
    """Compiled code reads these arrays without bounds checks."""
    inputs, terms = len(family.features) + len(DERIVED_FEATURES), (len(family.weights),)
    calibration = model.calibration
    expected = [
        (model.measured_range, (2, len(family.fields) + 1)),
        (model.grid, (len(family.fields), MOST_GRID_VALUES)),
        (calibration.slopes, (inputs,)),
        (calibration.quantiles, LEVELS.shape),
    ]
    numbers = [model.measured_range, model.grid, *vars(calibration).values()]
    for layer in model.layers:
        roofline, trend, trees = layer.roofline, layer.trend, layer.trees
        centres, count = len(trend.weights), len(trees.leaves)
        expected += [(each, terms) for each in (roofline.overlapped, roofline.serial, roofline.gated)]
        expected += [(trend.origin, (inputs,)), (trend.projection, (inputs, DIMENSIONS))] if centres else []
        expected += [(trend.centres, (centres, DIMENSIONS)), (trend.weights, (centres,))]
        expected += [(trees.columns, (count, SPLITS)), (trees.thresholds, (count, SPLITS))]
        expected += [(trees.leaves, (count, LEAVES))]
        numbers += [*vars(roofline).values(), *vars(trend).values(), *vars(trees).values()]
        in_range = ((trees.columns >= 0) & (trees.columns < inputs)).all()
        positive = min(roofline.floor_us, roofline.launch_us, roofline.power) > 0
        if not (in_range and positive):
            return False
    shapes_fit = all(array.shape == shape for array, shape in expected)
    return bool(model.layers) and shapes_fit and all(np.isfinite(each).all() for each in numbers)
