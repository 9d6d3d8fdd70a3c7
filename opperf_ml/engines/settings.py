"""An adapter's settings."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from opperf_ml.core import arguments
from opperf_ml.core.errors import UsageError, nearest_name
from opperf_ml.query.checks import checked_quantile
from opperf_ml.step.prefill_budget import DEFAULT_QUANTILE

VARIABLE = "OPPERF_ML_SCHEDULER"  # The same JSON object, for an engine whose config refuses a key it does not know.


@dataclass(frozen=True)
class Settings:
    target_ms: float | None = None
    quantile: float = DEFAULT_QUANTILE
    hardware: str | None = None
    trace: Path | None = None
    correction: Path | None = None

    @classmethod
    def of(cls, given: Any, rank: int = 0) -> "Settings":
        """`given` wins over the environment. Each data-parallel rank past the first gets files of its own."""
        try:
            inherited = json.loads(os.environ.get(VARIABLE) or "{}")
        except ValueError as error:
            raise UsageError(f"{VARIABLE} is not JSON: {error}") from error
        known, found = [each.name for each in fields(cls)], dict[str, Any]()
        for each in (inherited, given or {}):
            if not isinstance(each, Mapping):
                raise UsageError(
                    f'the settings are {each!r:.60}; they must be an object, such as {{"target_ms": 100}}'
                )
            found |= {name: value for name, value in each.items() if value is not None}
        for name in found.keys() - known:
            raise UsageError(
                f"there is no setting {name!r:.60}; did you mean {nearest_name(str(name), known)}?"
            )
        if "target_ms" in found:
            found["target_ms"] = arguments.positive("target_ms", found["target_ms"])
        if "quantile" in found:
            found["quantile"] = checked_quantile(found["quantile"])
        for name in found.keys() & {"trace", "correction"}:
            path = arguments.path(name, found[name]).expanduser()
            found[name] = path.with_stem(f"{path.stem}.rank{rank}") if rank else path
        return cls(**found)
