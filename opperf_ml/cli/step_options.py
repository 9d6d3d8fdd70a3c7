"""What `step` and `export --format vllm-ascend` share."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from opperf_ml.cli.shared import positive_int, report
from opperf_ml.core.errors import UsageError

if TYPE_CHECKING:
    from opperf_ml.llm.step import StepModel


def add_step_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", metavar="CONFIG", help="a Hugging Face config.json, or the folder that holds it")
    parser.add_argument("--tp", type=positive_int, default=1, help="devices in tensor parallel (default: 1)")
    parser.add_argument("--ep", type=positive_int, default=1, help="devices that share out the experts (default: 1)")
    parser.add_argument("--correction", metavar="FILE", help="a correction saved by StepModel.save_correction")
    parser.add_argument("--quantile", type=float, help="the time that this share of steps stays under, such as 0.9")


def step_model(args: argparse.Namespace) -> "StepModel":
    if not args.model:
        raise UsageError("--model is missing; give the model's Hugging Face config.json")
    from opperf_ml.llm.step import StepModel

    step = StepModel(args.model, args.hardware, args.tp, args.ep, args.dtype, home=args.home)
    if args.correction:
        step.load_correction(args.correction)
    return step


def export_profile_table(args: argparse.Namespace) -> None:
    from opperf_ml.data.formats.writing import write_columns
    from opperf_ml.engines.vllm_ascend import FILE_NAME, profile_table

    if args.json and not args.out:
        raise UsageError("--json needs --out, because the table itself would go to stdout")
    path = Path(args.out) if args.out else None
    if path and (path.is_dir() or not (path.suffix or path.exists())):
        path /= FILE_NAME
    step = step_model(args)
    table = profile_table(step, args.quantile)
    write_columns(path, list(table.items()))
    if path:
        rows = len(table["cost"])
        text = (
            f"Wrote {rows:,} predicted steps for {step.hardware} to {path}.\n"
            f"Next: put it in vllm_ascend/core as {FILE_NAME}, and set the scheduler's SLO limit in milliseconds."
        )
        report(args, {"hardware": step.hardware, "rows": rows, "out": str(path)}, text)
