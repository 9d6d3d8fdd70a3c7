"""Turning the arguments that several workflows take into what they stand for."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from opperf_ml import importers as formats
from opperf_ml.bundle.bundle import Bundle
from opperf_ml.core import arguments, extras
from opperf_ml.core.errors import DataError, UsageError, nearest_name
from opperf_ml.core.files import PathOrName
from opperf_ml.core.home import Home
from opperf_ml.data.store import Measurement
from opperf_ml.data.tables.sheet import Table, table_name
from opperf_ml.hardware import Hardware, find_profile
from opperf_ml.hardware.profile import canonical_name
from opperf_ml.importers.detect import as_tables
from opperf_ml.llm.config import GivenConfig
from opperf_ml.ops import Family, get_family
from opperf_ml.query.catalogue import Catalogue
from opperf_ml.step.step_model import StepModel

log = logging.getLogger(__name__)

_PLOT_KINDS = ("png", "svg", "pdf")
STEP_OPTIONS = (
    *("tp", "ep", "dtype", "kv_dtype", "speculative_tokens", "draft", "engine", "capture_sizes"),
    *("approximate", "correction"),
)


def family_or_all(op: str) -> Family | None:
    return None if str(op).strip().lower() == "all" else get_family(op)


def named_hardware(hardware: PathOrName | None) -> str | None:
    return str(hardware) if hardware else os.environ.get("OPPERF_ML_HARDWARE") or None


def stored_name(hardware: PathOrName, home: Home) -> str:
    """The name that a chip's rows and models are filed under. No model is read, since it may be damaged."""
    profile = find_profile(hardware, home)
    return profile.name if profile else canonical_name(str(hardware))


def read_rows(tables: Table, hardware: Hardware, op: str | None) -> list[Measurement]:
    reading = formats.read_measurements(tables, hardware, op)
    for note in reading.notes():
        log.info("%s", note)
    return reading.rows


def tables_text(tables: Table) -> str:
    return " ".join(map(table_name, as_tables(tables)))


def base_bundle(base: PathOrName | None, home: Home, family: Family, needed: bool) -> Bundle | None:
    if not base:
        return None
    catalogue = Catalogue(home)
    name = catalogue.hardware(base).name
    if not (bundle := catalogue.bundle(name, family.name)) and needed:
        raise DataError(
            f"`base=` is {name}, but there is no {family.name} model for it, shipped or in the home"
        )
    return bundle


def checked_step_options(model: GivenConfig | None, options: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are given."""
    for name in sorted(options.keys() - STEP_OPTIONS):
        raise UsageError(
            f"there is no option `{name}=`; did you mean {nearest_name(name, STEP_OPTIONS)}?"
        )
    if not model:
        raise UsageError("`model=` is missing; give the model's Hugging Face config.json")
    return {name: value for name, value in options.items() if value is not None}


def step_model(
    model: Any, hardware: PathOrName | None, home: Any, options: Mapping[str, Any]
) -> StepModel:
    given = checked_step_options(model, options)
    correction = given.pop("correction", None)
    step = StepModel(model, hardware, **given, home=home)
    if correction:
        step.load_correction(correction)
    return step


def checked_picture(plot: PathOrName | None) -> Path | None:
    """Checked before the work, so that none is lost."""
    if plot is None:
        return None
    extras.require("train", "`plot=`", "matplotlib")
    if (path := arguments.path("plot", plot)).suffix.lower()[1:] not in _PLOT_KINDS:
        raise UsageError(f"`plot=` is {str(path)!r}; its name must end in {', '.join(_PLOT_KINDS)}")
    return path
