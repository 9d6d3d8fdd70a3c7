"""Turning the arguments that several workflows take into what they stand for."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from opperf_ml.bundle.bundle import Bundle
from opperf_ml.core import arguments
from opperf_ml.core.errors import DataError, UsageError
from opperf_ml.core.files import PathOrName
from opperf_ml.core.home import Home
from opperf_ml.data.store import Measurement
from opperf_ml.data.tables.sheet import Table, table_name
from opperf_ml.data.tables.write import check_out
from opperf_ml.hardware import Hardware, find_profile
from opperf_ml.hardware.profile import canonical_name
from opperf_ml.importers import Reading, read_measurements
from opperf_ml.importers.detect import Hints, as_tables
from opperf_ml.llm.config import GivenConfig
from opperf_ml.llm.launch.server import Server, read_server
from opperf_ml.llm.options import OPTION_NAMES
from opperf_ml.ops import FAMILIES, Family
from opperf_ml.plots.paths import picture_path
from opperf_ml.query.catalogue import Catalogue
from opperf_ml.step.step_model import StepModel

log = logging.getLogger(__name__)

# What a workflow's `**step_options` may hold: options, a launch line and a saved correction.
STEP_OPTIONS = (*OPTION_NAMES, "command", "correction")


def family_or_all(op: str, home: Home) -> Family | None:
    """Return the op's family, or None for the word "all"."""
    return None if str(op).strip().lower() == "all" else Catalogue(home).family(op)


def named_hardware(hardware: PathOrName | None) -> str | None:
    """Return the chip that the caller or the environment names, if either does."""
    if hardware:
        return str(hardware)
    return os.environ.get("OPPERF_ML_HARDWARE") or None


def stored_name(hardware: PathOrName, home: Home) -> str:
    """Return the name that a chip's rows and models are filed under.

    No model is read, since it may be damaged.
    """
    profile = find_profile(hardware, home)
    return profile.name if profile else canonical_name(str(hardware))


def read_tables(
    tables: Table, hardware: Hardware, op: str | None, families: Mapping[str, Family]
) -> Reading:
    """Read one table or several, and log what was taken and what was left."""
    reading = read_measurements(tables, hardware, op, Hints(families=families))
    for note in reading.notes():
        log.info("%s", note)
    for warning in reading.warnings():
        log.warning("%s", warning)
    return reading


def read_rows(tables: Table, hardware: Hardware, family: Family) -> list[Measurement]:
    """Read one op's measurements, as `read_tables` does."""
    return read_tables(tables, hardware, family.name, FAMILIES | {family.name: family}).rows


def tables_text(tables: Table) -> str:
    """Name one table or several, for a message or an MLflow run."""
    return " ".join(map(table_name, as_tables(tables)))


def base_bundle(base: PathOrName | None, home: Home, family: Family, needed: bool) -> Bundle | None:
    """Return the model of the chip to start from. If it is `needed`, that chip must have one."""
    if not base:
        return None
    catalogue = Catalogue(home)
    name = catalogue.hardware(base).name
    bundle = catalogue.bundle(name, family.name)
    if needed and not bundle:
        raise DataError(
            f"`base=` is {name}, but there is no {family.name} model for it, shipped or in the home"
        )
    return bundle


def required_model(model: GivenConfig | None) -> GivenConfig:
    if not model:
        raise UsageError(
            "`model=` is missing; give the model's Hugging Face config.json, or a launch line as"
            " `command=`"
        )
    return model


def checked_step_options(model: GivenConfig | None, options: Mapping[str, Any]) -> dict[str, Any]:
    """Refuse a misspelt option or a missing model, and return the options that are not None."""
    arguments.known_keywords(options, STEP_OPTIONS)
    if options.get("command") is None:
        required_model(model)
    return {name: value for name, value in options.items() if value is not None}


def step_model(
    model: GivenConfig | None,
    hardware: PathOrName | None,
    home: PathOrName | None,
    options: Mapping[str, Any],
) -> StepModel:
    """Build the `StepModel` that `options`, any of `STEP_OPTIONS`, describe."""
    keywords = checked_step_options(model, options)
    correction = keywords.pop("correction", None)
    if "command" in keywords:
        line = keywords.pop("command")
        step = StepModel.from_command(line, hardware, config=model, home=home, **keywords)
    else:
        step = StepModel(required_model(model), hardware, **keywords, home=home)
    if correction:
        step.load_correction(correction)
    return step


def launched_server(model: GivenConfig | None, options: Mapping[str, Any]) -> Server | None:
    """Read the launch line among `options`, if there is one, and log what it had to assume."""
    overrides = dict(options)
    line = overrides.pop("command", None)
    if line is None:
        return None
    server = read_server(line, model, **overrides)
    for note in server.notes:
        log.warning("warning: %s", note)
    return server


def check_table_out(out: PathOrName, source: PathOrName | None) -> None:
    """Check that a table can be written to `out`, and that it is not the file being read."""
    check_out(out)
    if source and Path(out).resolve() == Path(source).resolve():
        raise UsageError(f"`out=` would overwrite {source}, which is being read; name another file")


def checked_picture(plot: PathOrName | None) -> Path | None:
    """Check that a plot can be drawn to this path. Call it first, so that no work is lost."""
    return None if plot is None else picture_path("plot", plot)
