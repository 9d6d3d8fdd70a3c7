"""`opperf-ml step`: a whole step's time, part by part."""

import argparse
import logging
import re
from collections import defaultdict
from typing import Any

from opperf_ml.bundle.calibration import HIGH_LEVEL, LOW_LEVEL
from opperf_ml.cli.printing import columns, paragraphs, report
from opperf_ml.cli.step_options import add_chip_arguments, add_step_arguments, step_model_of
from opperf_ml.core.errors import UsageError
from opperf_ml.hardware.profile import GIB
from opperf_ml.llm.memory import Memory, shortfall
from opperf_ml.step.breakdown import StepPart
from opperf_ml.workflows._op_groups import group_of

log = logging.getLogger(__name__)

_REQUESTS = re.compile(
    r"(?:(?P<count>\d{1,9})[x*])?(?P<new>\d{1,9})(?:\+(?P<cached>\d{1,9}))?", re.IGNORECASE
)
_MOST_REQUESTS = 100_000
_NO_OPERATOR = "beside the operators"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "requests",
        nargs="+",
        metavar="[COUNTx]NEW[+CACHED]",
        help="the batch, in tokens: 32x1+1535 is 32 decodes at context 1,536,"
        " and 512 is a new prompt",
    )
    add_step_arguments(parser)
    add_chip_arguments(parser)
    parser.add_argument(
        "--quantile", type=float, help="the time that this share of steps stays under, such as 0.9"
    )


def run(args: argparse.Namespace) -> None:
    batch = _batch(args.requests)
    step = step_model_of(args)
    memory = step.memory()
    if not memory.fits:
        log.warning("warning: %s", shortfall(memory, step.hardware))
    parts = step.breakdown(batch)
    result = {
        "hardware": step.hardware,
        "tp": step.tp,
        "ep": step.ep,
        "dp": step.dp,
        "pp": step.pp,
        "dcp": step.dcp,
        "pcp": step.pcp,
        "graph_mode": step.graph_mode,
        "dtype": step.dtype,
        "predicted_us": step.predict(batch),
        "low_us": step.predict(batch, quantile=LOW_LEVEL),
        "high_us": step.predict(batch, quantile=HIGH_LEVEL),
        "sources": _shares_by_source(parts),
        "memory": memory,
        "assumptions": step.assumptions,
        "operators": parts,
    }
    if args.quantile is not None:
        result["quantile"] = args.quantile
        result["quantile_us"] = step.predict(batch, quantile=args.quantile)
    notes = [_sources_line(parts), _memory_line(memory)]
    notes += [f"Assumed: {assumption}" for assumption in step.assumptions]
    report(args, result, paragraphs(_headline(result), _parts_table(parts), "\n".join(notes)))


def _batch(words: list[str]) -> list[tuple[int, int]]:
    batch: list[tuple[int, int]] = []
    for word in words:
        requests = _REQUESTS.fullmatch("".join(word.split()))
        if not requests:
            raise UsageError(
                f"{word!r:.60} is not of the form [COUNTx]NEW[+CACHED], as in 32x1+1535 or 512"
            )
        count = int(requests["count"] or 1)
        if not 1 <= count <= _MOST_REQUESTS - len(batch):
            raise UsageError(
                f"{word!r}: a count is at least 1,"
                f" and a batch has at most {_MOST_REQUESTS:,} requests"
            )
        batch += [(int(requests["new"]), int(requests["cached"] or 0))] * count
    return batch


def _shares_by_source(parts: list[StepPart]) -> dict[str, float]:
    shares: dict[str, float] = defaultdict(float)
    for part in parts:
        shares[part.source] += part.share
    return shares


def _headline(result: dict[str, Any]) -> str:
    degrees = ["tp", "ep", *(name for name in ("dp", "pp", "dcp", "pcp") if result[name] > 1)]
    split = ", ".join(f"{name} {result[name]}" for name in degrees)
    template = (
        "{predicted_us:,.0f} us on {hardware} ({split}, {dtype});"
        " 90% interval {low_us:,.0f} to {high_us:,.0f} us"
    )
    if "quantile" in result:
        template += "; quantile {quantile:g} is {quantile_us:,.0f} us"
    return template.format(**result, split=split)


def _parts_table(parts: list[StepPart]) -> str:
    """List each group over its parts, with the longest of both first."""
    groups: dict[str, list[StepPart]] = defaultdict(list)
    for part in sorted(parts, key=lambda part: -part.time_us):
        groups[group_of(part.op) if part.op else _NO_OPERATOR].append(part)
    totals_us = {name: sum(part.time_us for part in group) for name, group in groups.items()}
    rows: list[tuple[object, ...]] = [("operator", "op", "calls", "time_us", "share", "source")]
    for name in sorted(groups, key=totals_us.__getitem__, reverse=True):
        share = sum(part.share for part in groups[name])
        rows.append((name, "", "", f"{totals_us[name]:,.1f}", f"{share:.1%}", ""))
        rows += map(_part_row, groups[name])
    return columns(rows)


def _part_row(part: StepPart) -> tuple[object, ...]:
    name = f"  {part.name}"
    return name, part.op, part.calls, f"{part.time_us:,.1f}", f"{part.share:.1%}", part.source


def _sources_line(parts: list[StepPart]) -> str:
    largest_first = sorted(_shares_by_source(parts).items(), key=lambda source: -source[1])
    shares = [f"{share:.0%} {source}" for source, share in largest_first]
    return f"By source: {', '.join(shares)}"


def _memory_line(memory: Memory) -> str:
    return (
        f"On each device: {memory.weights_bytes / GIB:,.1f} GiB of weights, and room for"
        f" {memory.kv_capacity_tokens:,} tokens of {memory.kv_bytes_per_token:,} bytes"
    )
