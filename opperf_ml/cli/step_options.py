"""The flags that describe a deployment."""

import argparse
from typing import Any

from opperf_ml.cli.shared import natural_int, positive_int
from opperf_ml.llm.deployment import DRAFTS
from opperf_ml.llm.engine import ENGINES
from opperf_ml.step.step_model import StepModel
from opperf_ml.workflows._arguments import STEP_OPTIONS, step_model


def add_layer_arguments(parser: argparse._ActionsContainer) -> None:
    """Those that decide which operators run."""
    add = parser.add_argument
    add("--model", metavar="CONFIG", help="a Hugging Face config.json, or the folder that holds it")
    add("--kv-dtype", help="the KV cache's type: int8 or fp8 (default: the checkpoint's)")
    add(
        "--speculative-tokens",
        type=natural_int,
        metavar="K",
        help="draft tokens verified in each decode",
    )
    add(
        "--draft",
        choices=DRAFTS,
        type=str.lower,
        help="default: mtp where the model has that layer, else eagle3",
    )
    add(
        "--approximate",
        action="store_true",
        default=None,
        help="price an unknown architecture as the nearest",
    )


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    add_layer_arguments(parser)
    add = parser.add_argument
    add(
        "--engine",
        choices=ENGINES,
        type=str.lower,
        help="add this engine's host time and graph sizes",
    )
    add(
        "--capture-sizes",
        type=_sizes,
        metavar="N,N,...",
        help="the token counts that have a captured graph",
    )


def add_step_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--tp", type=positive_int, help="devices in tensor parallel (default: 1)")
    parser.add_argument(
        "--ep", type=positive_int, help="devices that share out the experts (default: 1)"
    )
    parser.add_argument(
        "--correction", metavar="FILE", help="a correction saved by StepModel.save_correction"
    )


def add_chip_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--hardware", help="a chip's name or profile (default: as in `predict`)")
    parser.add_argument("--dtype", help="the weights' type (default: the checkpoint's)")


def step_model_of(args: argparse.Namespace) -> StepModel:
    given: dict[str, Any] = {
        name: value for name in STEP_OPTIONS if (value := getattr(args, name)) is not None
    }
    return step_model(args.model, args.hardware, args.home, given)


def _sizes(text: str) -> list[int]:
    return [positive_int(word) for word in text.replace(",", " ").split()]
