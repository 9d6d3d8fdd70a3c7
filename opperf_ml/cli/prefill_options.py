"""The flags that describe a prefill pool. What they leave open is as on the decode side."""

import argparse
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from opperf_ml.cli.parsing import positive_int
from opperf_ml.core.errors import OpperfError, UsageError
from opperf_ml.llm.options import SPLIT_OPTION_NAMES
from opperf_ml.simulation.pools import Pool
from opperf_ml.simulation.scenario import IN_THE_PREFILL_POOL
from opperf_ml.step.step_model import StepModel
from opperf_ml.workflows._arguments import STEP_OPTIONS, step_model

log = logging.getLogger(__name__)

_DEPLOYMENT_FLAGS = ("prefill_tp", "prefill_ep", "prefill_command")
PREFILL_FLAGS = (
    *_DEPLOYMENT_FLAGS,
    "prefill_replicas",
    "prefill_max_batch_tokens",
    "prefill_max_requests",
)


def add_prefill_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "a prefill pool",
        "Any of these adds a pool that computes the prompts, and the other flags then describe the"
        " decode side. The pool has that side's options, less the drafts.",
    )

    def add_count(flag: str, meaning: str) -> None:
        group.add_argument(flag, type=positive_int, metavar="N", help=meaning)

    add_count("--prefill-replicas", "counting every data-parallel rank (default: one server's)")
    add_count("--prefill-tp", "devices in tensor parallel (default: as on the decode side)")
    add_count("--prefill-ep", "devices that share out the experts (default: likewise)")
    add_count("--prefill-max-batch-tokens", "a step's token budget (default: 8,192)")
    add_count("--prefill-max-requests", "the most that one replica runs at once (default: 256)")
    group.add_argument(
        "--prefill-command", metavar="LINE", help="the pool's `vllm serve` line, as in --command"
    )


def prefill_pool_of(args: argparse.Namespace, decode_step: StepModel) -> Pool | None:
    if not _has_any(args, PREFILL_FLAGS):
        return None
    return Pool(
        _prefill_step(args, decode_step),
        replicas=args.prefill_replicas,
        max_batch_tokens=args.prefill_max_batch_tokens,
        max_requests=args.prefill_max_requests,
        memory_share=args.memory_share,
        chunked_prefill=args.chunked_prefill,
        prefix_caching=args.prefix_caching,
        async_scheduling=args.async_scheduling,
    )


@contextmanager
def naming_prefill_flags() -> Iterator[None]:
    """In a refusal of the prefill pool, name its own flags where it has them."""
    try:
        yield
    except UsageError as error:
        message = str(error)
        if not message.startswith(IN_THE_PREFILL_POOL):
            raise
        for flag in PREFILL_FLAGS:
            keyword = flag.removeprefix("prefill_")
            message = message.replace(f"`{keyword}=", f"`{flag}=")
        raise UsageError(message) from error


def _has_any(args: argparse.Namespace, flags: tuple[str, ...]) -> bool:
    return any(getattr(args, flag) is not None for flag in flags)


def _prefill_step(args: argparse.Namespace, decode_step: StepModel) -> StepModel:
    if not (_has_any(args, _DEPLOYMENT_FLAGS) or decode_step.speculative_tokens):
        return decode_step
    if args.correction:
        log.warning("warning: `correction=` is the decode side's, so the prefill pool has none")
    try:
        return step_model(args.model, args.hardware, args.home, _step_options(args))
    except OpperfError as error:
        raise UsageError(f"{IN_THE_PREFILL_POOL}{error}") from error


def _step_options(args: argparse.Namespace) -> dict[str, Any]:
    options = {name: getattr(args, name) for name in STEP_OPTIONS}
    options.update(correction=None, draft=None, speculative_tokens=0)
    if args.prefill_command is not None:  # That line gives the pool's split and its drafts.
        options.update(dict.fromkeys(SPLIT_OPTION_NAMES), speculative_tokens=None)
        options["command"] = args.prefill_command
    if args.prefill_tp or args.prefill_ep:
        options["tp"] = args.prefill_tp or options["tp"]
        options["ep"] = args.prefill_ep or options["ep"]
        options["dp"] = None  # It follows from those two.
    return options
