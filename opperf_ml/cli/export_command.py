"""`opperf-ml export`: write the stored measurements, or predicted tables for other tools."""

import argparse
from collections import Counter

from opperf_ml.cli.shared import columns, keywords, report, table_out
from opperf_ml.cli.step_options import add_step_arguments
from opperf_ml.core.errors import UsageError
from opperf_ml.exporters.vllm_ascend import FILE_NAME
from opperf_ml.workflows import export
from opperf_ml.workflows._export import (
    DATABASES,
    FORMATS,
    ExportedDatabase,
    ExportedRows,
    ExportedSteps,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--format",
        choices=FORMATS,
        type=str.lower,
        default="table",
        help="table (the default) holds the stored measurements; the others hold predictions",
    )
    parser.add_argument(
        "--op", help="default: the one op stored; for a database, every op that has a model"
    )
    parser.add_argument(
        "--hardware", help="default: the one chip stored; for predictions, as in `predict`"
    )
    parser.add_argument("--dtype", help="only this data type")
    parser.add_argument(
        "--out",
        metavar="PATH",
        help="a CSV or Parquet file (default: stdout); a folder for a database",
    )
    add_step_arguments(parser)
    parser.add_argument(
        "--quantile", type=float, help="the time that this share of steps stays under, such as 0.9"
    )


def run(args: argparse.Namespace) -> None:
    if args.format in DATABASES:
        done = export(**keywords(args))
        report(
            args,
            done,
            _database_text(done, DATABASES[args.format].NEXT_STEP.format(folder=args.out)),
        )
        return
    if args.json and not args.out:
        raise UsageError("--json needs --out, because the table itself would go to stdout")
    done = export(**keywords(args, "out"), out=table_out(args))
    if args.out:
        report(args, done, _rows_text(done) if args.format == "table" else _steps_text(done))


def _rows_text(done: ExportedRows) -> str:
    left_out = f" Left out {done.flagged:,} flagged." if done.flagged else ""
    return f"Wrote {done.rows:,} {done.op} measurements of {done.hardware} to {done.out}.{left_out}"


def _steps_text(done: ExportedSteps) -> str:
    return (
        f"Wrote {done.rows:,} predicted steps for {done.hardware} to {done.out}.\n"
        f"Next: put it in vllm_ascend/core as {FILE_NAME}, and set the scheduler's SLO limit in milliseconds."
    )


def _database_text(done: ExportedDatabase, next_step: str) -> str:
    sources = ", ".join(f"{count:,} {name}" for name, count in Counter(done.sources).most_common())
    files = columns([("file", "rows"), *((path, f"{rows:,}") for path, rows in done.files.items())])
    return f"{files}\nPredicted for {done.hardware}: {sources}.\nNext: {next_step}."
