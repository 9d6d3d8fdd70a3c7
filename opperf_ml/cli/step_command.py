"""`opperf-ml step`: a whole step's time, operator by operator."""

import argparse
import logging
import re
from collections import defaultdict
from dataclasses import asdict

from opperf_ml.bundle.calibration import HIGH_LEVEL, LOW_LEVEL
from opperf_ml.cli.shared import columns, report
from opperf_ml.cli.step_options import add_chip_arguments, add_step_arguments, step_model_of
from opperf_ml.core.errors import UsageError
from opperf_ml.hardware.profile import GIB
from opperf_ml.llm.memory import shortfall

log = logging.getLogger(__name__)

_REQUESTS = re.compile(r"(?:(\d{1,9})[x*])?(\d{1,9})(?:\+(\d{1,9}))?", re.IGNORECASE)
_MOST_REQUESTS = 100_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "requests",
        nargs="+",
        metavar="[COUNTx]NEW[+CACHED]",
        help="the batch, in tokens: 32x1+1535 is 32 decodes at context 1,536, and 512 is a new prompt",
    )
    add_step_arguments(parser)
    add_chip_arguments(parser)
    parser.add_argument(
        "--quantile", type=float, help="the time that this share of steps stays under, such as 0.9"
    )


def run(args: argparse.Namespace) -> None:
    batch, step = _batch(args.requests), step_model_of(args)
    tp, ep, memory = args.tp or 1, args.ep or 1, step.memory()
    if not memory.fits:
        log.warning("warning: %s", shortfall(memory, step.hardware))
    parts, predicted_us = step.breakdown(batch), step.predict(batch)
    low_us, high_us = (step.predict(batch, quantile=level) for level in (LOW_LEVEL, HIGH_LEVEL))
    sources: dict[str, float] = defaultdict(float)
    for part in parts:
        sources[part.source] += part.share
    result = {
        "hardware": step.hardware,
        "tp": tp,
        "ep": ep,
        "dtype": step.dtype,
        "predicted_us": predicted_us,
        "low_us": low_us,
        "high_us": high_us,
        "sources": sources,
        "memory": memory,
        "assumptions": step.assumptions,
        "operators": [asdict(part) for part in parts],
    }
    rows = [(p.name, p.op, p.calls, f"{p.time_us:,.1f}", f"{p.share:.1%}", p.source) for p in parts]
    lines = [
        f"{predicted_us:,.0f} us on {step.hardware} (tp {tp}, ep {ep}, {step.dtype});"
        f" 90% interval {low_us:,.0f} to {high_us:,.0f} us",
        columns([("operator", "op", "calls", "time_us", "share", "source"), *rows]),
        "By source: "
        + ", ".join(f"{share:.0%} {source}" for source, share in sources.items())
        + f"\nOn each device: {memory.weights_bytes / GIB:,.1f} GiB of weights, and room for"
        f" {memory.kv_capacity_tokens:,} tokens of {memory.kv_bytes_per_token:,} bytes",
    ]
    if args.quantile is not None:
        result.update(
            quantile=args.quantile, quantile_us=step.predict(batch, quantile=args.quantile)
        )
        lines[0] += f"; quantile {args.quantile:g} is {result['quantile_us']:,.0f} us"
    report(args, result, "\n\n".join(lines))


def _batch(words: list[str]) -> list[tuple[int, int]]:
    batch: list[tuple[int, int]] = []
    for word in words:
        if not (match := _REQUESTS.fullmatch("".join(word.split()))):
            raise UsageError(
                f"{word!r:.60} is not of the form [COUNTx]NEW[+CACHED], as in 32x1+1535 or 512"
            )
        count, new, cached = int(match[1] or 1), int(match[2]), int(match[3] or 0)
        if not 1 <= count <= _MOST_REQUESTS - len(batch):
            raise UsageError(
                f"{word!r}: a count is at least 1, and a batch has at most {_MOST_REQUESTS:,} requests"
            )
        batch += [(new, cached)] * count
    return batch
