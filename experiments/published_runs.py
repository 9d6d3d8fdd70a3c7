"""The published steps and serving runs: their rows, step models and arguments for `simulate`."""

import tempfile
import warnings
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from opperf_ml import Pool, StepModel, UnmeasuredWarning

Row = Mapping[str, Any]  # The cells of a table's row that are not blank.

_MOST_OPEN_REQUESTS = 3000
_ROUNDS = 4  # The requests for each one in flight, where a row does not say.
_OPTIONS = ("tp", "ep", "dtype", "kv_dtype", "speculative_tokens", "draft", "engine")
_LIMITS = ("replicas", "max_batch_tokens", "max_requests")
_OTHER_SETTINGS = ("concurrency", "rate", "chunked_prefill", "accept_length")


def read_rows(data_folder: Path, table: str) -> list[Row]:
    frame = pd.read_csv(data_folder / f"steps/{table}.csv").convert_dtypes()
    frame["config"] = [data_folder / f"steps/configs/{model}.json" for model in frame.model]
    return [
        {name: cell for name, cell in record.items() if pd.notna(cell)}
        for record in frame.to_dict("records")
    ]


def read_runs(data_folder: Path) -> list[Row]:
    """The runs whose settings are known."""
    return read_rows(data_folder, "runs")


def step_model_of(row: Row) -> StepModel:
    return _load(row["config"], row["hardware"], **_cells(row, *_OPTIONS))


def arguments_of(row: Row) -> dict[str, Any]:
    """For a run whose settings are known."""
    arguments = _cells(row, *_LIMITS, *_OTHER_SETTINGS)
    arguments["step"] = step_model_of(row)
    arguments["arrivals"] = _requests(row)
    if row.get("engine") == "vllm":  # Other engines mean something else by the share.
        arguments |= _cells(row, "memory_share")
    if row["kind"] == "split":
        options = _cells(row, "dtype", "engine") | _cells(row, *_OPTIONS, prefix="prefill_")
        step = _load(row["config"], row["hardware"], **options)
        arguments["prefill"] = Pool(step, **_cells(row, *_LIMITS, prefix="prefill_"))
    return arguments


def usual_arguments_of(row: Row) -> dict[str, Any]:
    """For a run whose settings are unknown."""
    decode_only = row["mode"] == "decode"
    return _cells(row, "concurrency", "input_tokens", "output_tokens", "accept_length") | {
        "step": step_model_of(row),
        "requests": row["concurrency"] * (1 if decode_only else _ROUNDS),
        "decode_only": decode_only,
    }


def _cells(row: Row, *names: str, prefix: str = "") -> dict[str, Any]:
    return {name: row[prefix + name] for name in names if prefix + name in row}


def _requests(row: Row) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    count = row["requests"]
    if row["kind"] == "open":
        count = min(count, _MOST_OPEN_REQUESTS)
    columns = {}
    for name in ("input_tokens", "output_tokens"):
        shares = rng.uniform(row["shortest_share"], row["longest_share"], count)
        columns[name] = np.rint(row[name] * shares).astype(int)
    if row.get("prefixes"):
        in_turn = np.arange(count) % row["prefixes"]
        # One source's client goes through its prompts in order, and vLLM's shuffles them.
        columns["prefix_id"] = in_turn if row["source"] == "blis" else rng.permutation(in_turn)
        columns["prefix_tokens"] = np.minimum(row["prefix_tokens"], columns["input_tokens"])
    return columns


@cache
def _load(config: Path, hardware: str, **options: Any) -> StepModel:
    with tempfile.TemporaryDirectory() as home, warnings.catch_warnings():
        warnings.simplefilter("ignore", UnmeasuredWarning)
        return StepModel(config, hardware, home=home, **options)
