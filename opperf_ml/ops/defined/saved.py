"""The definitions in a home: `ops/NAME.json`, and beside it the one that it last replaced."""

import json
from pathlib import Path

from opperf_ml.core.errors import DataError
from opperf_ml.core.files import replacing
from opperf_ml.core.home import Home
from opperf_ml.ops.defined.definition import NAME, faults_of
from opperf_ml.ops.defined.family import DefinedFamily, family_from_json

PREVIOUS = "previous"


def saved_names(home: Home) -> list[str]:
    """List the ops that are defined in the home."""
    paths = home.definitions.glob("*.json")
    return sorted(path.stem for path in paths if NAME.fullmatch(path.stem))


def load_definition(home: Home, op: str, which: str = "") -> DefinedFamily | None:
    """Read an op's definition, or the copy that `which` names. Return None if there is none."""
    path = definition_path(home, op, which)
    if not (NAME.fullmatch(op) and path.exists()):
        return None
    with faults_of(f"the definition {path} is damaged, or from a newer opperf-ml"):
        family = family_from_json(path.read_text(encoding="utf-8", errors="replace"))
        if family.name != op:
            raise DataError(f"it is of {family.name}")
    return family


def save_definition(home: Home, family: DefinedFamily, which: str = "") -> None:
    """Write a definition into the home."""
    text = json.dumps(json.loads(family.definition), indent=1)
    with replacing(definition_path(home, family.name, which)) as scratch:
        scratch.write_text(f"{text}\n", encoding="utf-8")


def definition_path(home: Home, op: str, which: str = "") -> Path:
    return home.definitions / (f"{op}.{which}.json" if which else f"{op}.json")
