"""Reading what `vllm bench serve` prints, for runs whose result was not saved."""

import re
import unicodedata
from typing import Any

from opperf_ml.core.errors import DataError

_HEADING = "Serving Benchmark Result"

# The key that each printed figure has in a saved result.
_KEYS = {
    "Traffic request rate": "request_rate",
    "Traffic ramp-up strategy": "ramp_up_strategy",
    "Burstiness factor": "burstiness",
    "Maximum request concurrency": "max_concurrency",
    "Successful requests": "completed",
    "Failed requests": "failed",
    "Request rate configured (RPS)": "request_rate",
    "Benchmark duration (s)": "duration",
    "Total input tokens": "total_input_tokens",
    "Total generated tokens": "total_output_tokens",
    "Mean TTFT (ms)": "mean_ttft_ms",
    "Mean TPOT (ms)": "mean_tpot_ms",
    "Acceptance length": "spec_decode_acceptance_length",
}
_FIRST_LABELS = ("Traffic request rate", "Traffic ramp-up strategy", "Successful requests")
_FIGURE = re.compile(rf"({'|'.join(map(re.escape, _KEYS))}):[^\S\n]+(\S+)")


def is_printout(text: str) -> bool:
    return _HEADING in _plain(text)


def printed_results(name: str, text: str) -> list[dict[str, Any]]:
    """Each run, as it would have been saved. Other lines may come between and around them."""
    runs: list[dict[str, Any]] = [{}]
    for label, word in _FIGURE.findall(_plain(text)):
        if label in _FIRST_LABELS and "completed" in runs[-1]:
            runs.append({})
        # The table repeats the rate, but rounds it.
        runs[-1].setdefault(_KEYS[label], None if word == "None" else word)
    return [_with_rate(name, run) for run in runs]


def _plain(text: str) -> str:
    """Text that was pasted from a page has non-breaking spaces."""
    return unicodedata.normalize("NFKC", text)


def _with_rate(name: str, run: dict[str, Any]) -> dict[str, Any]:
    """The table leaves out an infinite rate. Older ones leave out any rate and any limit."""
    if not run.keys() & {"request_rate", "max_concurrency"}:
        raise DataError(
            f"{name} gives neither a run's rate nor its concurrency; keep the output from the line"
            " 'Traffic request rate' on"
        )
    return {"request_rate": "inf"} | run
