"""The flags that describe a deployment. Each field of `DeploymentOptions` gets one."""

import argparse
from collections.abc import Collection
from dataclasses import fields
from typing import Any

from opperf_ml.cli.parsing import natural_int, positive_int
from opperf_ml.llm.options import (
    OPERATOR_OPTION_NAMES,
    OPTION_NAMES,
    SPLIT_OPTION_NAMES,
    DeploymentOptions,
)
from opperf_ml.step.step_model import StepModel
from opperf_ml.workflows._arguments import STEP_OPTIONS, step_model

_DTYPE = ("dtype",)
# `train` declares these itself, since it takes several degrees of tp, and a dtype with no model.
_DECLARED_FOR_MEASURING = ("tp", "ep", "dtype")


def _counts(text: str) -> list[int]:
    return [positive_int(word) for word in text.replace(",", " ").split()]


# How a flag is read, by its option's type.
_READING: dict[object, dict[str, Any]] = {
    bool: {"action": "store_true", "default": None},
    int: {"type": natural_int, "metavar": "N"},
    int | None: {"type": natural_int, "metavar": "N"},
    str | None: {"metavar": "NAME"},
    tuple[int, ...] | None: {"type": _counts, "metavar": "N,N,..."},
}


def add_layer_arguments(parser: argparse._ActionsContainer) -> None:
    """Add the model, and the options that decide which operators run."""
    _add_model(parser)
    add_options(parser, set(OPERATOR_OPTION_NAMES).difference(_DECLARED_FOR_MEASURING))


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the model and every option but its split, which `plan` chooses."""
    _add_model(parser)
    add_options(parser, set(OPTION_NAMES).difference(SPLIT_OPTION_NAMES, _DTYPE))


def add_deployment_arguments(parser: argparse.ArgumentParser) -> None:
    """Add those, and the split."""
    add_model_arguments(parser)
    add_options(parser, SPLIT_OPTION_NAMES)


def add_step_arguments(parser: argparse.ArgumentParser) -> None:
    """Add those, and a saved correction."""
    add_deployment_arguments(parser)
    parser.add_argument(
        "--correction", metavar="FILE", help="a correction saved by StepModel.save_correction"
    )


def add_chip_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--hardware", help="a chip's name or profile (default: as in `predict`)")
    add_options(parser, _DTYPE)


def step_model_of(args: argparse.Namespace) -> StepModel:
    options = {name: getattr(args, name) for name in STEP_OPTIONS}
    return step_model(args.model, args.hardware, args.home, options)


def _add_model(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--model",
        metavar="CONFIG",
        help="a Hugging Face config.json, the folder that holds it, or the id of a cached model",
    )
    parser.add_argument(
        "--command",
        metavar="LINE",
        help="a `vllm serve` line, which is parsed and never run. Other flags override it, and"
        " --model stands for a model that is not at hand",
    )


def add_options(parser: argparse._ActionsContainer, names: Collection[str]) -> None:
    for option in fields(DeploymentOptions):
        if option.name in names:
            flag = "--" + option.name.replace("_", "-")
            parser.add_argument(flag, help=option.metadata["meaning"], **_READING[option.type])
