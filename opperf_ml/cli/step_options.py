"""What `step` and `export --format vllm-ascend` share."""

import argparse

from opperf_ml.cli.shared import positive_int


def add_step_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", metavar="CONFIG", help="a Hugging Face config.json, or the folder that holds it")
    parser.add_argument("--tp", type=positive_int, default=1, help="devices in tensor parallel (default: 1)")
    parser.add_argument("--ep", type=positive_int, default=1, help="devices that share out the experts (default: 1)")
    parser.add_argument("--correction", metavar="FILE", help="a correction saved by StepModel.save_correction")
    parser.add_argument("--quantile", type=float, help="the time that this share of steps stays under, such as 0.9")
