"""`opperf-ml export`: write the stored measurements, or predicted tables for other tools."""

import argparse
from collections import Counter

from opperf_ml.cli.parsing import keywords
from opperf_ml.cli.printing import columns, report, table_out
from opperf_ml.cli.step_options import add_step_arguments
from opperf_ml.core.errors import UsageError, counted
from opperf_ml.exporters import vllm_ascend
from opperf_ml.workflows import (
    ExportedDatabase,
    ExportedRows,
    ExportedSteps,
    ExportedVariants,
    export,
)
from opperf_ml.workflows._export import DATABASES, FORMATS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--format",
        choices=FORMATS,
        type=str.lower,
        default="table",
        help="table (the default) holds the stored measurements; the others hold predictions",
    )
    add("--op", help="default: the one op stored; for a database, every op that has a model")
    add("--hardware", help="default: the one chip stored; for predictions, as in `predict`")
    add("--dtype", help="only this data type")
    add(
        "--out",
        metavar="PATH",
        help="a CSV or Parquet file (default: stdout); a folder for a database",
    )
    add_step_arguments(parser)
    add("--quantile", type=float, help="the time that this share of steps stays under, such as 0.9")


def run(args: argparse.Namespace) -> None:
    goes_to_stdout = not args.out and args.format not in DATABASES
    if goes_to_stdout:
        if args.json:
            raise UsageError("--json needs --out, because the table itself would go to stdout")
        export(**keywords(args, "out"), out=table_out(args))
        return
    exported = export(**keywords(args))
    if isinstance(exported, ExportedRows):
        text = _rows_text(exported)
    elif isinstance(exported, ExportedSteps):
        text = _steps_text(exported)
    elif isinstance(exported, ExportedVariants):
        text = _variants_text(exported)
    else:
        text = _database_text(exported, DATABASES[args.format].NEXT_STEP.format(folder=args.out))
    report(args, exported, text)


def _rows_text(exported: ExportedRows) -> str:
    text = (
        f"Wrote {exported.rows:,} {exported.op} measurements of {exported.hardware}"
        f" to {exported.out}."
    )
    if exported.flagged:
        text += f" Left out {exported.flagged:,} flagged."
    return text


def _steps_text(exported: ExportedSteps) -> str:
    return (
        f"Wrote {exported.rows:,} predicted steps for {exported.hardware} to {exported.out}.\n"
        f"Next: put it in vllm_ascend/core as {vllm_ascend.FILE_NAME},"
        " and set the scheduler's SLO limit in milliseconds."
    )


def _variants_text(exported: ExportedVariants) -> str:
    return (
        f"Wrote {counted(exported.rows, 'range')} of {exported.op} shapes for {exported.hardware}"
        f" to {exported.out}.\nBy the model, the table's variant is on average"
        f" {exported.regret_pct:.1f}% slower than the best."
    )


def _database_text(exported: ExportedDatabase, next_step: str) -> str:
    files = [(path, f"{rows:,}") for path, rows in exported.files.items()]
    commonest_first = Counter(exported.sources).most_common()
    sources = ", ".join(f"{count:,} {source}" for source, count in commonest_first)
    lines = [
        columns([("file", "rows"), *files]),
        f"Predicted for {exported.hardware}: {sources}.",
        f"Next: {next_step}.",
    ]
    return "\n".join(lines)
