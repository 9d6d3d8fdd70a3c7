"""`opperf-ml export`: write the stored measurements, or predicted tables for other tools."""

import argparse
import os
from collections import Counter
from pathlib import Path

from opperf_ml.cli.shared import columns, report
from opperf_ml.cli.step_options import add_step_arguments, export_profile_table
from opperf_ml.core.errors import DataError, UsageError
from opperf_ml.core.fields import DTYPE
from opperf_ml.core.home import Home
from opperf_ml.data.formats import aiconfigurator_export, merge_repeats, msmodeling_export, write_measurements
from opperf_ml.data.formats.predicted import predict_grids
from opperf_ml.data.store import Store
from opperf_ml.hardware import find_profile
from opperf_ml.hardware.profile import canonical_name
from opperf_ml.ops import get_family

_DATABASES = {"msmodeling": msmodeling_export, "aiconfigurator": aiconfigurator_export}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--format",
        choices=("table", *_DATABASES, "vllm-ascend"),
        type=str.lower,
        default="table",
        help="table (the default) holds the stored measurements; the others hold predictions",
    )
    parser.add_argument("--op", help="default: the one op stored; for a database, every op that has a model")
    parser.add_argument("--hardware", help="default: the one chip stored; for predictions, as in `predict`")
    parser.add_argument("--dtype", help="only this data type")
    parser.add_argument(
        "--out", metavar="PATH", help="a CSV or Parquet file (default: stdout); a folder for a database"
    )
    add_step_arguments(parser)


def run(args: argparse.Namespace) -> None:
    if args.format == "vllm-ascend":
        if args.op:
            raise UsageError("--format vllm-ascend holds whole steps, so it takes --model and no --op")
        export_profile_table(args)
        return
    if args.model or args.correction or args.quantile or args.tp != 1 or args.ep != 1:
        raise UsageError("--model, --tp, --ep, --quantile and --correction go with --format vllm-ascend")
    op = args.op and get_family(args.op).name
    dtype = args.dtype and DTYPE.decode(DTYPE.encode(args.dtype))
    (_export_table if args.format == "table" else _export_database)(args, Home.find(args.home), op, dtype)


def _export_table(args: argparse.Namespace, home: Home, op: str | None, dtype: str | None) -> None:
    if args.json and not args.out:
        raise UsageError("--json needs --out, because the table itself would go to stdout")
    if args.out and Path(args.out).resolve() == home.store.resolve():
        raise UsageError(f"{args.out} is the measurement store itself; name another file")
    store = Store(home.store)
    hardware, op = _stored_choice(store, home, args.hardware or os.environ.get("OPPERF_ML_HARDWARE"), op)
    stored = [row for row in store.measurements(hardware, op) if dtype in (None, row.shape.get("dtype"))]
    rows = merge_repeats(row for row in stored if not row.flag)
    if not rows:
        raise DataError(f"the store has no usable {dtype + ' ' if dtype else ''}{op} measurements for {hardware}")
    write_measurements(args.out, get_family(op), rows)
    if args.out:
        flagged = sum(bool(row.flag) for row in stored)
        result = {"hardware": hardware, "op": op, "rows": len(rows), "flagged": flagged, "out": args.out}
        left_out = f" Left out {flagged:,} flagged." if flagged else ""
        report(args, result, f"Wrote {len(rows):,} {op} measurements of {hardware} to {args.out}.{left_out}")


def _stored_choice(store: Store, home: Home, hardware: str | None, op: str | None) -> tuple[str, str]:
    if hardware:
        profile = find_profile(hardware, home)
        hardware = profile.name if profile else canonical_name(hardware)
    contents = store.contents()
    matches = [pair for pair in contents if hardware in (None, pair[0]) and op in (None, pair[1])]
    if len(matches) == 1:
        return matches[0]
    listing = ", ".join(f"{name} on {chip}" for chip, name in matches or contents)
    if matches:
        raise UsageError(f"the store has {listing}; choose one with --op and --hardware")
    wanted = f"{op + ' ' if op else ''}measurements{' for ' + hardware if hardware else ''}"
    raise DataError(f"{home.root} has no {wanted}; " + (f"it has {listing}" if listing else "sample or import some"))


def _export_database(args: argparse.Namespace, home: Home, op: str | None, dtype: str | None) -> None:
    if not args.out:
        raise UsageError(f"--format {args.format} needs --out, the folder to write")
    from opperf_ml.predict import Predictor  # Only here: exporting measurements needs no compiled code.
    from opperf_ml.serving.catalogue import Catalogue

    database, hardware = _DATABASES[args.format], Catalogue(home).hardware(args.hardware)
    predictor = Predictor(args.hardware, home=home.root)
    grids = predict_grids(predictor.estimate_many, database.EXPRESSIBLE, op, dtype)
    files = database.write(Path(args.out), grids, hardware)
    sources = Counter(source for grid in grids for source in grid.source.tolist())
    result = {
        "hardware": hardware.name,
        "files": {str(path): rows for path, rows in files.items()},
        "sources": dict(sources),
    }
    lines = [
        columns([("file", "rows"), *((path, f"{rows:,}") for path, rows in files.items())]),
        f"Predicted for {hardware.name}: {', '.join(f'{n:,} {name}' for name, n in sources.most_common())}.",
        f"Next: {database.NEXT_STEP.format(folder=args.out)}.",
    ]
    report(args, result, "\n".join(lines))
