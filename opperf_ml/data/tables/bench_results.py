"""Reading the result files of `vllm bench serve`.

A file holds one JSON object for each run, or a list of them, or what the client printed. A run has
the load's totals and its mean latencies, and each request's lengths and start only if it was saved
in detail.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from opperf_ml.core.errors import DataError
from opperf_ml.data.tables.bench_printout import is_printout, printed_results

_LEAST_NUMBER = 1e-6
_MOST_NUMBER = 1e15


@dataclass(frozen=True)
class BenchResult:
    """One run. The lengths are of the requests that completed, in the order they were sent."""

    name: str
    model: str | None
    input_tokens: np.ndarray
    output_tokens: np.ndarray
    has_each_length: bool  # Otherwise every request is given the mean lengths.
    start_s: np.ndarray | None
    failed: int
    rate: float  # The requests that were to be sent each second, which may be infinite.
    burstiness: float  # The shape of the gamma distribution of the gaps between them.
    ramps_up: bool
    max_concurrency: int | None
    duration_s: float
    accept_length: float | None
    mean_tpot_ms: float
    mean_ttft_ms: float | None


def read_bench_results(path: Path, most_requests: int) -> list[BenchResult]:
    records = _records(path)
    names = [f"{path}, run {number}" for number in range(1, len(records) + 1)]
    if len(records) == 1:
        names = [str(path)]
    return [
        bench_result(name, record, most_requests)
        for name, record in zip(names, records, strict=True)
    ]


def is_bench_result(contents: Any) -> bool:
    return isinstance(contents, Mapping) and "completed" in contents


def _records(path: Path) -> list[Any]:
    try:
        text = path.read_text(encoding="utf-8-sig").strip()
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeError as error:
        raise DataError(f"{path} is not UTF-8 text; save it as that") from error
    if not text.startswith("{") and is_printout(text):
        return printed_results(str(path), text)
    try:
        records = _json_records(text)
    except (ValueError, RecursionError) as error:
        raise DataError(
            f"{path} is not what `vllm bench serve` prints, nor the JSON that it saves: {error}"
        ) from error
    if not records:
        raise DataError(f"{path} is empty")
    return records


def _json_records(text: str) -> list[Any]:
    """The values that follow one another, however they are laid out. A sweep saves a list."""
    records = []
    place = 0
    while place < len(text):
        value, place = json.JSONDecoder().raw_decode(text, place)
        records += value if isinstance(value, list) else [value]
        while text[place : place + 1].isspace():
            place += 1
    return records


class _Record:
    """A run's JSON object, whose values are checked as they are taken."""

    def __init__(self, name: str, contents: Any) -> None:
        if not is_bench_result(contents):
            raise DataError(f"{name} is not a result of `vllm bench serve`: it has no 'completed'")
        self.name = name
        self.contents = contents

    def has(self, key: str) -> bool:
        return self.contents.get(key) is not None

    def positive(self, key: str, may_be_infinite: bool = False) -> float:
        if not self.has(key):
            raise DataError(f"{self.name} has no {key!r}, which a fit needs")
        value = self.contents[key]
        number = _number(value)
        if may_be_infinite and number == math.inf:
            return number
        if not _LEAST_NUMBER <= number <= _MOST_NUMBER:
            raise DataError(
                f"{self.name}: {key} is {value!r:.40}; it must be a positive number, from"
                f" {_LEAST_NUMBER:g} to {_MOST_NUMBER:g}"
            )
        return number

    def optional(self, key: str, may_be_infinite: bool = False) -> float | None:
        return self.positive(key, may_be_infinite) if self.has(key) else None

    def for_each_request(self, key: str) -> np.ndarray:
        try:
            values = np.array(self.contents[key], dtype=np.float64)
            is_sound = values.shape == (len(self.contents["input_lens"]),)
        except (TypeError, ValueError, OverflowError):
            is_sound = False
        if not (is_sound and ((values >= 0) & (values < _MOST_NUMBER)).all()):
            raise DataError(f"{self.name}: {key} must be a list with a number for each request")
        return values


def _number(value: Any) -> float:
    """A number may be text, as an infinite rate always is. What is none gives NaN."""
    try:
        return math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def bench_result(name: str, contents: Any, most_requests: int) -> BenchResult:
    record = _Record(name, contents)
    if _number(record.contents["completed"]) == 0:
        raise DataError(f"{record.name}: no request completed, so there is nothing to fit")
    completed = math.ceil(record.positive("completed"))
    if completed > most_requests:
        raise DataError(f"{record.name} has over {most_requests:,} requests")
    has_each_length = record.has("input_lens") and record.has("output_lens")
    start_s = None
    if has_each_length:
        input_tokens, output_tokens, start_s = _each_request(record)
    else:
        input_tokens = np.full(completed, record.positive("total_input_tokens") / completed)
        output_tokens = np.full(completed, record.positive("total_output_tokens") / completed)
    max_concurrency = record.optional("max_concurrency")
    return BenchResult(
        name=record.name,
        model=str(record.contents["model_id"]) if record.has("model_id") else None,
        input_tokens=np.rint(input_tokens).astype(np.int64),
        output_tokens=np.rint(output_tokens).astype(np.int64),
        has_each_length=has_each_length,
        start_s=start_s,
        failed=_failed(record, completed),
        rate=record.positive("request_rate", may_be_infinite=True),
        burstiness=record.optional("burstiness", may_be_infinite=True) or 1.0,
        ramps_up=record.has("ramp_up_strategy"),
        max_concurrency=math.ceil(max_concurrency) if max_concurrency else None,
        duration_s=record.positive("duration"),
        accept_length=record.optional("spec_decode_acceptance_length"),
        mean_tpot_ms=record.positive("mean_tpot_ms"),
        mean_ttft_ms=record.optional("mean_ttft_ms"),
    )


def _failed(record: _Record, completed: int) -> int:
    if _number(record.contents.get("failed")) > 0:
        return math.ceil(record.positive("failed"))
    return max(int(record.optional("num_prompts") or 0) - completed, 0)


def _each_request(record: _Record) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """The lengths and starts of the requests that completed. One that failed has no answer."""
    input_tokens = record.for_each_request("input_lens")
    output_tokens = record.for_each_request("output_lens")
    kept = np.flatnonzero(output_tokens)
    if not len(kept):
        raise DataError(f"{record.name}: no request has an answer, so there is nothing to fit")
    if not record.has("start_times"):
        return input_tokens[kept], output_tokens[kept], None
    start_s = record.for_each_request("start_times")
    kept = kept[np.argsort(start_s[kept], kind="stable")]
    return input_tokens[kept], output_tokens[kept], start_s[kept] - start_s[kept[0]]
