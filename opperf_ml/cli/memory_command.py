"""`opperf-ml memory`: whether a deployment starts, and where its memory goes."""

import argparse

from opperf_ml import workflows
from opperf_ml.cli.parsing import keywords, positive_float, positive_int
from opperf_ml.cli.printing import columns, paragraphs, report
from opperf_ml.cli.step_options import add_chip_arguments, add_deployment_arguments
from opperf_ml.hardware.profile import GIB, MIB
from opperf_ml.llm.memory import MEMORY_SHARE, Memory

_DOES_NOT_FIT = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_deployment_arguments(parser)
    add_chip_arguments(parser)
    add = parser.add_argument
    add(
        "--memory-share",
        type=positive_float,
        help=f"of each device, for the engine (default: the launch line's, or {MEMORY_SHARE})",
    )
    add(
        "--max-batch-tokens",
        type=positive_int,
        help="new tokens in a step (default: the launch line's, or the engine's)",
    )
    add(
        "--max-requests",
        type=positive_int,
        help="running at once (default: the launch line's, or the engine's)",
    )


def run(args: argparse.Namespace) -> int:
    memory = workflows.memory(**keywords(args))
    notes = [_limits_line(memory), *(f"Assumed: {text}" for text in memory.assumptions)]
    text = paragraphs(_verdict(memory), _parts_table(memory), "\n".join(notes))
    report(args, {"fits": memory.fits, **vars(memory)}, text)
    return 0 if memory.fits else _DOES_NOT_FIT


def _verdict(memory: Memory) -> str:
    if not memory.fits:
        return f"It does not fit: {memory.failure}."
    verdict = (
        f"It fits, with room for {memory.kv_capacity_tokens:,} tokens of"
        f" {memory.kv_bytes_per_token:,} bytes on each device."
    )
    if state_bytes := memory.request_bytes(0):
        verdict += f" Each request also holds {state_bytes / MIB:,.0f} MiB of states."
    if memory.pages:
        verdict += f" Tokens are held in blocks of {memory.pages.block_tokens:,}."
    if passed_bytes := sum(token_bytes for _, token_bytes in memory.windows):
        widest = max(window for window, _ in memory.windows)
        verdict += (
            f" More fit in long requests: a token over {widest:,} back has left the windows,"
            f" and takes {memory.kv_bytes_per_token - passed_bytes:,} bytes."
        )
    return verdict


def _parts_table(memory: Memory) -> str:
    rows = [
        (part.kind, part.name, f"{part.size_bytes / GIB:6.2f}", part.source)
        for part in memory.parts
    ]
    return columns([("kind", "part", "   GiB", "source"), *rows])


def _limits_line(memory: Memory) -> str:
    line = (
        f"For a memory share of {memory.memory_share:g}, and steps of up to"
        f" {memory.max_batch_tokens:,} tokens and {memory.max_requests:,} requests."
    )
    if memory.stages > 1:
        line += f" The fullest pipeline stage is number {memory.stage}, counting from 0."
    return line
