"""An adapter's settings, from the engine's config and from the environment."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from opperf_ml.core import arguments
from opperf_ml.core.errors import UsageError, nearest_name
from opperf_ml.query.checks import checked_quantile
from opperf_ml.step.deadlines import DEFAULT_MAX_WAIT_MS
from opperf_ml.step.prefill_budget import DEFAULT_QUANTILE

# It holds the same JSON object, for an engine whose config refuses a key that it does not know.
VARIABLE = "OPPERF_ML_SCHEDULER"


@dataclass(frozen=True)
class AdapterSettings:
    """The settings that `engines.vllm.Scheduler` documents."""

    target_ms: float | None = None
    quantile: float = DEFAULT_QUANTILE
    hardware: str | None = None
    trace: Path | None = None
    correction: Path | None = None
    ttft_ms: float | None = None
    tpot_ms: float | None = None
    max_wait_ms: float = DEFAULT_MAX_WAIT_MS

    @property
    def has_deadlines(self) -> bool:
        return bool(self.ttft_ms or self.tpot_ms)

    @property
    def aims(self) -> str:
        """The targets, in words for the log."""
        targets_ms = {"TTFT": self.ttft_ms, "TPOT": self.tpot_ms, "step": self.target_ms}
        aims = [f"a {name} target of {ms:g} ms" for name, ms in targets_ms.items() if ms]
        return ", ".join(aims) or "no target, so it only learns"

    @classmethod
    def of(cls, configured: object, rank: int = 0) -> "AdapterSettings":
        """Check and merge the settings. Those in the engine's config win over the environment's."""
        values = _that_are_set(_from_environment()) | _that_are_set(configured or {})
        known = [setting.name for setting in fields(cls)]
        for name in values:
            if name not in known:
                nearest = nearest_name(str(name), known)
                raise UsageError(f"there is no setting {name!r:.60}; did you mean {nearest}?")
            if name.endswith("_ms"):
                values[name] = arguments.positive(name, values[name])
        if "max_wait_ms" in values and not values.keys() & {"ttft_ms", "tpot_ms"}:
            raise UsageError("max_wait_ms needs ttft_ms or tpot_ms")
        if "quantile" in values:
            values["quantile"] = checked_quantile(values["quantile"])
        for name in ("trace", "correction"):
            if name in values:
                values[name] = _file_of_rank(arguments.path(name, values[name]).expanduser(), rank)
        if "trace" in values and values["trace"] == values.get("correction"):
            raise UsageError("trace and correction name one file; each would overwrite the other")
        return cls(**values)


def _from_environment() -> object:
    try:
        return json.loads(os.environ.get(VARIABLE) or "{}")
    except ValueError as error:
        raise UsageError(f"{VARIABLE} is not JSON: {error}") from error


def _that_are_set(settings: object) -> dict[str, Any]:
    if not isinstance(settings, Mapping):
        raise UsageError(
            f"the settings are {settings!r:.60}; they must be an object,"
            ' such as {"target_ms": 100}'
        )
    return {name: value for name, value in settings.items() if value is not None}


def _file_of_rank(path: Path, rank: int) -> Path:
    """Give each data-parallel rank past the first a file of its own."""
    return path.with_stem(f"{path.stem}.rank{rank}") if rank else path
