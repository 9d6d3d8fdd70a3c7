"""`opperf-ml explain`: say what limits a kernel, and show what is behind its prediction."""

import argparse

from opperf_ml.cli import explanation_tables, explanation_text
from opperf_ml.cli.printing import paragraphs, report
from opperf_ml.cli.shape_options import add_shape_arguments, typed_shape
from opperf_ml.workflows import explain


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shape_arguments(parser)
    parser.add_argument(
        "--full",
        action="store_true",
        help="also list every tiling, feature, work term and correction, with what it means",
    )


def run(args: argparse.Namespace) -> None:
    explanation = explain(
        args.op, typed_shape(args), hardware=args.hardware, timing=args.timing, home=args.home
    )
    texts = explanation_text.summary(explanation)
    if args.full:
        texts += explanation_tables.tables(explanation)
    else:
        texts.append("--full lists every tiling, feature and work term, with what it means.")
    report(args, explanation, paragraphs(*texts))
