"""Writing the stored measurements, or predicted tables for other tools."""

import os
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from opperf_ml.bundle.timing import SERVING
from opperf_ml.core import arguments
from opperf_ml.core.errors import DataError, UsageError
from opperf_ml.core.fields import DTYPE
from opperf_ml.core.files import PathOrName
from opperf_ml.core.home import Home
from opperf_ml.data.store import Store
from opperf_ml.data.tables.write import Out, check_out, write_columns
from opperf_ml.exporters import aiconfigurator as aiconfigurator_export
from opperf_ml.exporters import msmodeling as msmodeling_export
from opperf_ml.exporters.model_grids import model_grids
from opperf_ml.exporters.predicted import predict_grid, predict_grids, wanted
from opperf_ml.exporters.vllm_ascend import FILE_NAME, profile_table
from opperf_ml.importers import measurement_columns, merge_repeats
from opperf_ml.llm.config import GivenConfig, read_config
from opperf_ml.llm.deployment import Deployment
from opperf_ml.llm.options import DeploymentOptions
from opperf_ml.ops import get_family
from opperf_ml.predict import OnDemand
from opperf_ml.query.catalogue import Catalogue
from opperf_ml.workflows._arguments import (
    checked_step_options,
    named_hardware,
    step_model,
    stored_name,
)

DATABASES = {"msmodeling": msmodeling_export, "aiconfigurator": aiconfigurator_export}
FORMATS = ("table", *DATABASES, "vllm-ascend")


@dataclass(frozen=True)
class ExportedRows:
    hardware: str
    op: str
    rows: int
    flagged: int  # Left out.
    out: str | None
    table: dict[str, Any] = field(repr=False)  # By column.


@dataclass(frozen=True)
class ExportedSteps:
    hardware: str
    rows: int
    out: str | None
    table: dict[str, Any] = field(repr=False)


@dataclass(frozen=True)
class ExportedDatabase:
    hardware: str
    files: dict[str, int]  # The rows of each.
    sources: dict[str, int]


def export(
    op: str | None = None,
    *,
    format: str = "table",
    hardware: PathOrName | None = None,
    dtype: str | None = None,
    out: Out | None = None,
    model: GivenConfig | None = None,
    tp: int = 1,
    ep: int = 1,
    correction: PathOrName | None = None,
    quantile: float | None = None,
    home: PathOrName | None = None,
    **step_options: Any,
) -> Any:
    """`out` is a folder for a database. For one table it is a path or a text stream, and may be left out.

    `step_options` are `StepModel`'s other keywords. With `model`, a database holds that model's own shapes.
    """
    format, folder = arguments.one_of("format", format, FORMATS), Home.find(home)
    if format == "vllm-ascend":
        if op:
            raise UsageError(
                '`format="vllm-ascend"` holds whole steps, so it takes `model=` and no `op=`'
            )
        out = _table_file(out, folder, FILE_NAME)
        step = step_model(
            model,
            hardware,
            home,
            dict(step_options, tp=tp, ep=ep, dtype=dtype, correction=correction),
        )
        table = profile_table(step, quantile)
        return ExportedSteps(step.hardware, len(table["cost"]), _write(out, table), table)
    if correction or quantile:
        raise UsageError('`correction=` and `quantile=` go with `format="vllm-ascend"`')
    if (step_options or tp != 1 or ep != 1) and not model:
        raise UsageError("`tp=`, `ep=` and the other options of a deployment go with `model=`")
    if model and format == "table":
        raise UsageError(
            "`model=` goes with a `format=` of predictions: msmodeling, aiconfigurator or vllm-ascend"
        )
    op, dtype = op and get_family(op).name, dtype if model else dtype and DTYPE.canonical(dtype)
    if format == "table":
        return _export_rows(folder, named_hardware(hardware), op, dtype, _table_file(out, folder))
    if not out:
        raise UsageError(f'`format="{format}"` needs `out=`, the folder to write')
    database, profile = DATABASES[format], Catalogue(folder).hardware(hardware)
    estimate = OnDemand(hardware, home=home, timing=SERVING).estimate_many
    if model:
        on = Deployment.of(
            read_config(model),
            profile,
            DeploymentOptions(tp, ep, dtype, **checked_step_options(model, step_options)),
        )
        own = model_grids(on, wanted(database.EXPRESSIBLE, op, None))
        if not (grids := [predict_grid(estimate, *key, columns) for key, columns in own.items()]):
            raise UsageError(f"the model runs no {op or 'op'} that this format can hold")
    else:
        grids = predict_grids(estimate, database.EXPRESSIBLE, op, dtype)
    files = database.write(arguments.path("out", out), grids, profile)
    sources = Counter(source for grid in grids for source in grid.source.tolist())
    return ExportedDatabase(
        profile.name, {str(path): rows for path, rows in files.items()}, dict(sources)
    )


def _table_file(out: Out | None, home: Home, name_in_folder: str = "") -> Out | None:
    if isinstance(out, str | os.PathLike):
        path = arguments.path("out", out)
        if path.resolve() == home.store.resolve():
            raise UsageError(f"{out} is the measurement store itself; name another file")
        if name_in_folder and (path.is_dir() or not (path.suffix or path.exists())):
            out = path / name_in_folder
    if out is not None:
        check_out(out)
    return out


def _write(out: Out | None, table: dict[str, Any]) -> str | None:
    if out is not None:
        write_columns(out, list(table.items()))
    return str(out) if isinstance(out, str | os.PathLike) else None


def _export_rows(
    home: Home, hardware: str | None, op: str | None, dtype: str | None, out: Out | None
) -> ExportedRows:
    store = Store(home.store)
    hardware, op = _stored_choice(store, home.root, hardware and stored_name(hardware, home), op)
    stored = [
        row for row in store.measurements(hardware, op) if dtype in (None, row.shape.get("dtype"))
    ]
    rows = merge_repeats(row for row in stored if not row.flag)
    if not rows:
        raise DataError(
            f"the store has no usable {dtype + ' ' if dtype else ''}{op} measurements for {hardware}"
        )
    table = dict(measurement_columns(get_family(op), rows))
    return ExportedRows(
        hardware, op, len(rows), sum(bool(row.flag) for row in stored), _write(out, table), table
    )


def _stored_choice(
    store: Store, home: Path, hardware: str | None, op: str | None
) -> tuple[str, str]:
    contents = store.contents()
    matches = [pair for pair in contents if hardware in (None, pair[0]) and op in (None, pair[1])]
    if len(matches) == 1:
        return matches[0]
    listing = ", ".join(f"{name} on {chip}" for chip, name in matches or contents)
    if matches:
        raise UsageError(f"the store has {listing}; choose one with `op=` and `hardware=`")
    wanted = f"{op + ' ' if op else ''}measurements{' for ' + hardware if hardware else ''}"
    raise DataError(
        f"{home} has no {wanted}; " + (f"it has {listing}" if listing else "sample or import some")
    )
