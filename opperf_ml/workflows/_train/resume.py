"""A note in the home of each training that is still measuring, so that a later one can finish its work."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from opperf_ml.core.files import replacing
from opperf_ml.core.home import Home
from opperf_ml.data.tables.sheet import is_frame
from opperf_ml.hardware import Hardware
from opperf_ml.measure.run.options import KEYWORDS, Options


@contextmanager
def noted_until_done(home: Home, hardware: Hardware, op: str, options: Options) -> Iterator[None]:
    """The note stays if the block is killed, interrupted or loses its device."""
    path, default = (
        home.unfinished / hardware.name / f"{op}.{options.dtype or hardware.default_dtype}.json",
        Options(),
    )
    if not is_frame(options.shapes):  # Those cannot be noted, but the same call resumes them.
        given = {
            name: value
            for name in KEYWORDS
            if (value := getattr(options, name)) != getattr(default, name)
        }
        for name in given.keys() & {"model", "shapes"}:
            given[name] = (
                {**given[name]}
                if isinstance(given[name], Mapping)
                else os.path.abspath(given[name])
            )
        with replacing(path) as scratch:
            scratch.write_text(json.dumps(given, default=str), encoding="utf-8")
    yield
    path.unlink(missing_ok=True)


def unfinished(home: Home, hardware: str, op: str, dtype: str | None) -> list[dict[str, Any]]:
    """The measuring keywords of each such training; with `dtype`, of that type only."""
    found = []
    for path in sorted((home.unfinished / hardware).glob(f"{op}.{dtype or '*'}.json")):
        with suppress(OSError, ValueError):  # A note is a convenience, and holds no measurement.
            keywords = json.loads(path.read_bytes())
            if isinstance(keywords, dict) and keywords.keys() <= {*KEYWORDS}:
                found.append(keywords)
    return found
