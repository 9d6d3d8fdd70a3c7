"""Writing the stored measurements, or predicted tables for other tools.

A database is the folder of operator times that a simulator, msModeling or AIConfigurator, reads.
"""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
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
from opperf_ml.exporters import aiconfigurator, msmodeling, vllm_ascend
from opperf_ml.exporters.model_grids import model_grids
from opperf_ml.exporters.predicted import PredictedGrid, predict_grid, predict_grids, wanted_grids
from opperf_ml.exporters.variants import variant_table
from opperf_ml.hardware import Hardware
from opperf_ml.importers import measurement_columns, merge_repeats
from opperf_ml.llm.config import GivenConfig, read_config
from opperf_ml.llm.deployment import Deployment
from opperf_ml.llm.options import DeploymentOptions
from opperf_ml.predict import OnDemand, Predictor
from opperf_ml.query.catalogue import Catalogue
from opperf_ml.query.checks import notice_unmeasured
from opperf_ml.step.step_model import StepModel
from opperf_ml.workflows._arguments import (
    STEP_OPTIONS,
    launched_server,
    named_hardware,
    step_model,
    stored_name,
)

DATABASES = {"msmodeling": msmodeling, "aiconfigurator": aiconfigurator}
FORMATS = ("table", *DATABASES, "vllm-ascend", "variants")


@dataclass(frozen=True)
class ExportedRows:
    """The result of `export` for the stored measurements.

    Attributes:
        hardware: The chip's name.
        op: The op's name.
        rows: How many rows the table has, with repeats merged.
        flagged: How many measurements were left out because they looked wrong.
        out: The file that was written, if `out` was a path.
        table: The rows, by column.
    """

    hardware: str
    op: str
    rows: int
    flagged: int
    out: str | None
    table: dict[str, Any] = field(repr=False)


@dataclass(frozen=True)
class ExportedSteps:
    """The result of `export` for vLLM-Ascend's table of step times.

    Attributes:
        hardware: The chip's name.
        rows: How many steps the table has.
        out: The file that was written, if `out` was a path.
        table: The steps, by column.
    """

    hardware: str
    rows: int
    out: str | None
    table: dict[str, Any] = field(repr=False)


@dataclass(frozen=True)
class ExportedVariants:
    """The result of `export` for a dispatcher's table of the best variants.

    Attributes:
        hardware: The chip's name.
        op: The op's name.
        rows: How many ranges of shapes the table has.
        regret_pct: By the model, how much slower on average the table's variant is than the best.
        out: The file that was written, if `out` was a path.
        table: The ranges and their variants, by column.
    """

    hardware: str
    op: str
    rows: int
    regret_pct: float
    out: str | None
    table: dict[str, Any] = field(repr=False)


@dataclass(frozen=True)
class ExportedDatabase:
    """The result of `export` for a simulator's database.

    Attributes:
        hardware: The chip's name.
        files: How many rows were written to each file, by its path.
        sources: How many predictions came from each source, such as "model" or "transferred".
    """

    hardware: str
    files: dict[str, int]
    sources: dict[str, int]


def export(
    op: str | None = None,
    *,
    format: str = "table",
    hardware: PathOrName | None = None,
    dtype: str | None = None,
    out: Out | None = None,
    model: GivenConfig | None = None,
    correction: PathOrName | None = None,
    quantile: float | None = None,
    home: PathOrName | None = None,
    **step_options: Any,
) -> ExportedRows | ExportedSteps | ExportedVariants | ExportedDatabase:
    """Write the stored measurements, or predictions in the format of another tool.

    Args:
        op: The op's name. The default is the one op stored; for a database, every op that has
            a model.
        format: "table" for the stored measurements, "msmodeling" or "aiconfigurator" for a
            database of predicted operators, "vllm-ascend" for a table of predicted steps, or
            "variants" for the best variant of your own op in each range of shapes.
        hardware: A chip's name or a profile's path. The default is the one chip stored; for
            predictions, it is `Predictor`'s.
        dtype: Export only this data type. With `model`, it is the type of the weights.
        out: For a database, its folder. For a table, a path or a text stream; it may be left out.
        model: A Hugging Face config.json, its folder or its contents. "vllm-ascend" needs it.
            A database then holds that model's own shapes.
        correction: For "vllm-ascend", a file that `StepModel.save_correction` wrote.
        quantile: For "vllm-ascend", give the time that this share of steps stays under.
        home: The folder of measurements and models. The default is `Predictor`'s.
        **step_options: With `model`, the keywords of `StepModel` that describe its deployment,
            such as `tp=4`; or `command`, a `vllm serve` line that describes it.

    Returns:
        An `ExportedRows` for "table", an `ExportedSteps` for "vllm-ascend", an `ExportedVariants`
        for "variants", and otherwise an `ExportedDatabase`.

    Example:
        >>> from opperf_ml import workflows
        >>> _ = workflows.import_files("examples/cpu-gemm.csv", hardware="cpu")
        >>> workflows.export(out="rows.csv")
        ExportedRows(hardware='cpu', op='gemm', rows=..., flagged=0, out='rows.csv')
    """
    arguments.known_keywords(step_options, STEP_OPTIONS, export)
    format = arguments.one_of("format", format, FORMATS)
    home_folder = Home.find(home)
    options = {**step_options, "dtype": dtype}

    if format == "vllm-ascend":
        if op:
            raise UsageError(
                '`format="vllm-ascend"` holds whole steps, so it takes `model=` and no `op=`'
            )
        out = _checked_out(out, home_folder, name_in_folder=vllm_ascend.FILE_NAME)
        step = step_model(model, hardware, home, {**options, "correction": correction})
        return _export_steps(step, quantile, out)

    if correction or quantile:
        raise UsageError('`correction=` and `quantile=` go with `format="vllm-ascend"`')
    server = launched_server(model, options)
    model = server.config if server else model
    options.pop("command", None)
    _check_model_goes_with(model, format, options | {"dtype": None})
    op = op and Catalogue(home_folder).family(op).name
    if not model:
        dtype = dtype and DTYPE.canonical(dtype)
    if format == "table":
        return _export_rows(home_folder, hardware, op, dtype, _checked_out(out, home_folder))
    if format == "variants":
        return _export_variants(home_folder, hardware, op, dtype, _checked_out(out, home_folder))

    if not out:
        raise UsageError(f'`format="{format}"` needs `out=`, the folder to write')
    profile = Catalogue(home_folder).hardware(hardware)
    predictor = OnDemand(hardware, home=home, timing=SERVING)
    expressible = DATABASES[format].EXPRESSIBLE
    if model:
        deployment = server.deployment(profile) if server else _deployment(model, profile, options)
        grids = _predict_deployment(predictor, deployment, expressible, op)
    else:
        grids = predict_grids(predictor.estimate_many, expressible, op, dtype)
    return _write_database(format, arguments.path("out", out), grids, profile)


def _deployment(model: GivenConfig, profile: Hardware, options: Mapping[str, Any]) -> Deployment:
    return Deployment.of(read_config(model), profile, DeploymentOptions.from_keywords(options))


def _write_database(
    format: str, folder: Path, grids: list[PredictedGrid], profile: Hardware
) -> ExportedDatabase:
    files = DATABASES[format].write(folder, grids, profile)
    return ExportedDatabase(
        hardware=profile.name,
        files={str(path): rows for path, rows in files.items()},
        sources=_count_sources(grids),
    )


def _check_model_goes_with(
    model: GivenConfig | None, format: str, step_options: Mapping[str, Any]
) -> None:
    if not model and DeploymentOptions.from_keywords(step_options) != DeploymentOptions():
        raise UsageError("`tp=`, `ep=` and the other options of a deployment go with `model=`")
    if model and format in ("table", "variants"):
        raise UsageError(
            "`model=` goes with a `format=` of predictions:"
            " msmodeling, aiconfigurator or vllm-ascend"
        )


def _checked_out(out: Out | None, home: Home, name_in_folder: str = "") -> Out | None:
    """Check where a table is to go. If that is a folder, the file there is `name_in_folder`."""
    if isinstance(out, str | os.PathLike):
        path = arguments.path("out", out)
        if path.resolve() == home.store.resolve():
            raise UsageError(f"{out} is the measurement store itself; name another file")
        if name_in_folder:
            is_new_folder = not path.suffix and not path.exists()
            if path.is_dir() or is_new_folder:
                out = path / name_in_folder
    if out is not None:
        check_out(out)
    return out


def _write(out: Out | None, table: dict[str, Any]) -> str | None:
    """Write the table if it has somewhere to go, and return the path if that is a file."""
    if out is not None:
        write_columns(out, list(table.items()))
    return str(out) if isinstance(out, str | os.PathLike) else None


def _export_steps(step: StepModel, quantile: float | None, out: Out | None) -> ExportedSteps:
    table = vllm_ascend.profile_table(step, quantile)
    path = _write(out, table)
    return ExportedSteps(hardware=step.hardware, rows=len(table["cost"]), out=path, table=table)


def _export_variants(
    home: Home, hardware: PathOrName | None, op: str | None, dtype: str | None, out: Out | None
) -> ExportedVariants:
    if not op:
        raise UsageError('`format="variants"` needs `op=`, an op that you defined')
    catalogue = Catalogue(home)
    profile = catalogue.hardware(hardware)
    loaded = catalogue.load(catalogue.family(op), profile)
    table = variant_table(loaded, dtype)
    notice_unmeasured(
        loaded,
        table.least_trusted_code,
        strict=False,
        find_regime=lambda: table.least_trusted_regime,
    )
    return ExportedVariants(
        hardware=profile.name,
        op=op,
        rows=len(table.columns["regret_pct"]),
        regret_pct=table.regret_pct,
        out=_write(out, table.columns),
        table=table.columns,
    )


def _export_rows(
    home: Home, hardware: PathOrName | None, op: str | None, dtype: str | None, out: Out | None
) -> ExportedRows:
    families = Catalogue(home).families()
    store = Store(home.store, families.values())
    # The store also lists the rows of definitions that have been replaced.
    contents = [(chip, name) for chip, name in store.contents() if name in families]
    named = named_hardware(hardware)
    chip, op = _only_match(contents, home, named and stored_name(named, home), op)
    stored = store.measurements(chip, op)
    if dtype is not None:
        stored = [row for row in stored if row.shape.get("dtype") == dtype]
    rows = merge_repeats(row for row in stored if not row.flag)
    if not rows:
        kind = f"{dtype} {op}" if dtype else op
        raise DataError(f"the store has no usable {kind} measurements for {chip}")
    table = dict(measurement_columns(families[op], rows))
    return ExportedRows(
        hardware=chip,
        op=op,
        rows=len(rows),
        flagged=sum(1 for row in stored if row.flag),
        out=_write(out, table),
        table=table,
    )


def _only_match(
    contents: Sequence[tuple[str, str]], home: Home, chip: str | None, op: str | None
) -> tuple[str, str]:
    """Return the one stored (chip, op) that fits what the caller named."""
    matches = [
        (stored_chip, stored_op)
        for stored_chip, stored_op in contents
        if chip in (None, stored_chip) and op in (None, stored_op)
    ]
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise UsageError(
            f"the store has {_listing(matches)}; choose one with `op=` and `hardware=`"
        )
    missing = f"{op} measurements" if op else "measurements"
    if chip:
        missing += f" for {chip}"
    hint = f"it has {_listing(contents)}" if contents else "sample or import some"
    raise DataError(f"{home.root} has no {missing}; {hint}")


def _listing(contents: Sequence[tuple[str, str]]) -> str:
    return ", ".join(f"{op} on {chip}" for chip, op in contents)


def _predict_deployment(
    predictor: Predictor,
    deployment: Deployment,
    expressible: Mapping[str, Sequence[str]],
    op: str | None,
) -> list[PredictedGrid]:
    """Predict the shapes that a deployment runs, as far as the format can express them."""
    shapes = model_grids(deployment, wanted_grids(expressible, op, None))
    if not shapes:
        raise UsageError(f"the model runs no {op or 'op'} that this format can hold")
    return [
        predict_grid(predictor.estimate_many, grid_op, dtype, columns)
        for (grid_op, dtype), columns in shapes.items()
    ]


def _count_sources(grids: list[PredictedGrid]) -> dict[str, int]:
    sources: Counter[str] = Counter()
    for grid in grids:
        sources.update(grid.source.tolist())
    return dict(sources)
