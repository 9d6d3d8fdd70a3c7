"""A bundle on disk, which is a NumPy archive with a JSON manifest and no pickle.

The manifest mirrors the bundle's dataclasses, so the names of their fields are part of the format.
Where a field is an array, the manifest holds `{"array": NAME}`, and the archive holds the array.
The archive of an op that a user defined also holds that definition, so it needs nothing else.
"""

import dataclasses
import json
import zipfile
import zlib
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from opperf_ml.bundle.bundle import Bundle
from opperf_ml.bundle.calibration import Calibration
from opperf_ml.bundle.migrations import MIGRATIONS
from opperf_ml.bundle.regime import Layer, RegimeModel
from opperf_ml.bundle.roofline import Roofline
from opperf_ml.bundle.soundness import is_sound
from opperf_ml.bundle.timing import Timing
from opperf_ml.bundle.trees import Trees
from opperf_ml.bundle.trend import Trend
from opperf_ml.core.errors import BundleError, DataError, NewerBundleError
from opperf_ml.core.files import replacing
from opperf_ml.core.migrations import Document, NewerFormat, latest_version, migrated
from opperf_ml.hardware import Hardware
from opperf_ml.ops import FAMILIES, Family
from opperf_ml.ops.defined.family import family_from_json
from opperf_ml.ops.family import Formulas

_ARCHIVE_ERRORS = (OSError, EOFError, zipfile.BadZipFile, zlib.error, RuntimeError)
_CONTENT_ERRORS = (LookupError, TypeError, ValueError, AttributeError)
_SIGNS_OF_DAMAGE = _ARCHIVE_ERRORS + _CONTENT_ERRORS
_DEFINITION = "definition"


def write_bundle(bundle: Bundle, path: Path) -> None:
    """Save a bundle. If that fails, whatever was at `path` stays."""
    arrays: dict[str, Any] = {}
    manifest = {
        "format_version": latest_version(MIGRATIONS),
        "op": bundle.family.name,
        "added_fields": list(bundle.family.added_defaults),
        "hardware": dataclasses.asdict(bundle.hardware),
        "regimes": {
            name: _to_json(model, arrays) for name, model in sorted(bundle.regimes.items())
        },
    }
    if bundle.family.definition:
        arrays[_DEFINITION] = np.frombuffer(bundle.family.definition.encode(), np.uint8)
    manifest_bytes = np.frombuffer(json.dumps(manifest).encode(), np.uint8)
    with replacing(path) as scratch, scratch.open("wb") as file:
        np.savez_compressed(file, manifest=manifest_bytes, **arrays)


def read_bundle(path: Path) -> Bundle:
    """Load a bundle that this release or an earlier one saved.

    Raises:
        NewerBundleError: Only a newer release can read the file.
        BundleError: The file is damaged, or cannot be opened.
    """
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            manifest = _read_manifest(archive)
            definition = archive[_DEFINITION].tobytes().decode() if _DEFINITION in archive else ""
        return _bundle(migrated(manifest, manifest["format_version"], MIGRATIONS), definition)
    except NewerFormat as novelty:
        raise NewerBundleError(
            f"the model {path} has {novelty}, from a newer opperf-ml; upgrade to use it"
        ) from None
    except _SIGNS_OF_DAMAGE as error:
        raise BundleError(
            f"the model {path} is damaged or unreadable ({error}). "
            "Train it again, or restore the previous one"
        ) from error


def holds_a_definition(path: Path) -> bool:
    """Say, without reading it all, whether a file is the bundle of an op that a user defined."""
    try:
        with zipfile.ZipFile(path) as archive:
            return f"{_DEFINITION}.npy" in archive.namelist()
    except _SIGNS_OF_DAMAGE:
        return False


def _to_json(value: object, arrays: dict[str, np.ndarray]) -> object:
    """Turn records into JSON objects. Each array goes into `arrays`, and leaves a reference."""
    if isinstance(value, np.ndarray):
        name = f"array{len(arrays)}"
        arrays[name] = value
        return {"array": name}
    if dataclasses.is_dataclass(value):
        return {
            field.name: _to_json(getattr(value, field.name), arrays)
            for field in dataclasses.fields(value)
        }
    if isinstance(value, Formulas):
        return value._asdict()
    if isinstance(value, tuple):
        return [_to_json(part, arrays) for part in value]
    return value


def _read_manifest(archive: Mapping[str, np.ndarray]) -> Document:
    """Parse the manifest, with each array in the place of its reference."""

    def array_or_record(record: Document) -> np.ndarray | Document:
        return archive[record["array"]] if "array" in record else record

    return json.loads(archive["manifest"].tobytes(), object_hook=array_or_record)


def _family(op: str, definition: str) -> Family:
    if not definition:
        _require_known("op", [op], FAMILIES)
        return FAMILIES[op]
    try:
        return family_from_json(definition)
    except DataError as error:  # As in `_require_known`, the checksums rule out damage.
        raise NewerFormat(f"a definition that this release cannot take ({error})") from None


def _bundle(manifest: Document, definition: str) -> Bundle:
    family = _family(manifest["op"], definition)
    _require_known("field", manifest["added_fields"], family.names)
    _require_known("regime", manifest["regimes"], family.regimes)
    regimes = {}
    for name, stored in manifest["regimes"].items():
        regimes[name] = _regime(family, stored, manifest["added_fields"])
        if not all(is_sound(family, model) for model in regimes[name].by_timing):
            raise ValueError(f"the parts of regime {name!r} do not fit together")
    return Bundle(family, _hardware(manifest["hardware"]), regimes)


def _regime(family: Family, stored: Document, added_fields: list[str]) -> RegimeModel:
    """Rebuild a regime's model. `added_fields` are the added fields that its release knew."""
    # The model was measured at the default of each field that has been added since.
    defaults = [
        field.encode(field.default)
        for field in family.fields
        if field.added and field.name not in added_fields
    ]
    rebuilt: Document = {
        "layers": tuple(_layer(family, layer) for layer in stored["layers"]),
        "calibration": Calibration(**stored["calibration"]),
        "measured_range": np.hstack([stored["measured_range"], np.tile(defaults, (2, 1))]),
        "grid": np.pad(stored["grid"], ((0, len(defaults)), (0, 0))),
        "timing": Timing(**stored["timing"]) if stored["timing"] else None,
        "alternatives": tuple(
            _regime(family, alternative, added_fields) for alternative in stored["alternatives"]
        ),
    }
    return RegimeModel(**(stored | rebuilt))


def _layer(family: Family, stored: Document) -> Layer:
    formulas = Formulas(
        terms=tuple(stored["formulas"]["terms"]),
        features=tuple(stored["formulas"]["features"]),
    )
    _require_known("work term", formulas.terms, family.all_terms)
    _require_known("feature", formulas.features, family.all_features)
    return Layer(
        formulas=formulas,
        roofline=Roofline(**stored["roofline"]),
        trend=Trend(**stored["trend"]),
        trees=Trees(**stored["trees"]),
        hardware=_hardware(stored["hardware"]),
    )


def _hardware(figures: Document) -> Hardware:
    known_figures = [field.name for field in dataclasses.fields(Hardware)]
    _require_known("hardware figure", figures, known_figures)
    return Hardware.from_mapping(figures, "its profile")


def _require_known(what: str, names: Iterable[str], known: Collection[str]) -> None:
    """Take an unknown name as the mark of a newer release, which may add names to a format.

    The archive's checksums rule out that damage made the name.
    """
    for name in names:
        if name not in known:
            raise NewerFormat(f"the {what} {name!r:.60}")
