"""The measuring flags that `sample`, `train` and `doctor` share."""

import argparse

from opperf_ml.cli.parsing import positive_float, positive_int
from opperf_ml.cli.step_options import add_layer_arguments
from opperf_ml.measure.run.options import CACHE_MODES, DEFAULT_BUDGET, DEFAULT_TIMEOUT_S, TIMERS
from opperf_ml.sampler import STRATEGIES


def add_measuring_arguments(parser: argparse.ArgumentParser) -> None:
    """Add a flag for each measuring keyword of `workflows.sample`."""
    group = parser.add_argument_group("measuring")
    add_device_arguments(group)
    _add_sampler_arguments(group)
    _add_method_arguments(group)
    _add_model_arguments(group)
    _add_shape_arguments(group)


def add_device_arguments(group: argparse._ActionsContainer) -> None:
    """Add the flags that say where to measure."""
    add = group.add_argument
    add("--device", help="npu:0, cuda:0 or cpu (default: the first of these that is installed)")
    add("--devices", metavar="LIST", help="several devices of this host, as in npu:0-7")
    add(
        "--ray",
        metavar="ADDRESS",
        help="use every device of a Ray cluster; --device may name their kind",
    )


def _add_sampler_arguments(group: argparse._ActionsContainer) -> None:
    add = group.add_argument
    add(
        "--budget",
        type=positive_int,
        metavar="N",
        help=f"training shapes wanted in all (default: {DEFAULT_BUDGET})",
    )
    add("--minutes", type=positive_float, metavar="M", help="stop after this long on the devices")
    add(
        "--target-error",
        type=positive_float,
        metavar="PCT",
        help="stop when fresh shapes are predicted this well",
    )
    add(
        "--strategy",
        type=str.lower,
        choices=STRATEGIES,
        help="default: spread, adaptive for a time or an error, or contenders for variants",
    )


def _add_method_arguments(group: argparse._ActionsContainer) -> None:
    add = group.add_argument
    add("--kernel", metavar="FILE:FUNCTION", help="makes the call to time, for an op of your own")
    add("--dtype", help="the element type to measure (default: bf16, or fp32 on the CPU)")
    add("--timer", type=str.lower, choices=TIMERS, help="default: graph, or eager on the CPU")
    add(
        "--cache",
        type=str.lower,
        choices=CACHE_MODES,
        help="default: cold; warm for vector ops and --kernel",
    )


def _add_model_arguments(group: argparse._ActionsContainer) -> None:
    add_layer_arguments(group)
    add = group.add_argument
    add(
        "--tp",
        type=_degrees,
        metavar="LIST",
        help="tensor-parallel sizes for --model, as in 1,2,4,8 (default: 1)",
    )
    add("--ep", type=positive_int, help="devices that share out --model's experts (default: 1)")


def _add_shape_arguments(group: argparse._ActionsContainer) -> None:
    add = group.add_argument
    add("--shapes", metavar="FILE", help="measure the shapes of this table, not the grid's")
    add(
        "--max-latency-ms",
        type=positive_float,
        metavar="MS",
        help="skip slower shapes (default: 1000; CPU: 10)",
    )
    add(
        "--timeout-s",
        type=positive_float,
        metavar="S",
        help=f"limit for one shape (default: {DEFAULT_TIMEOUT_S:g})",
    )
    add(
        "--retry-failed",
        action="store_true",
        default=None,
        help="try only the shapes that failed before",
    )


def _degrees(text: str) -> tuple[int, ...]:
    """The distinct numbers of a list such as 1,2,4."""
    degrees = [positive_int(word.strip()) for word in text.split(",")]
    return tuple(dict.fromkeys(degrees))
