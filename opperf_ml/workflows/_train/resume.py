"""Notes in the home of the trainings that are still measuring, so that a later one can finish them.

A note is a JSON file of measuring keywords, at `unfinished/HARDWARE/OP.DTYPE.json`. It never
names a user's kernel, since nothing in a home may cause code to run.
"""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from opperf_ml.core.files import replacing
from opperf_ml.core.home import Home
from opperf_ml.data.tables.sheet import is_frame
from opperf_ml.hardware import Hardware
from opperf_ml.measure.run.options import KEYWORDS, MeasuringOptions

_FILE_KEYWORDS = ("model", "shapes")
_NOTED_KEYWORDS = set(KEYWORDS) - {"kernel"}


@contextmanager
def noted_until_done(
    home: Home, hardware: Hardware, op: str, options: MeasuringOptions
) -> Iterator[None]:
    """Keep a note while the block runs. It stays if the block is killed, interrupted or raises."""
    dtype = options.dtype or hardware.default_dtype
    path = home.unfinished / hardware.name / f"{op}.{dtype}.json"
    if not (is_frame(options.shapes) or options.kernel):  # The same call resumes those.
        with replacing(path) as scratch:
            scratch.write_text(json.dumps(_note(options), default=str), encoding="utf-8")
    yield
    path.unlink(missing_ok=True)


def unfinished_trainings(
    home: Home, hardware_name: str, op: str, dtype: str | None
) -> list[dict[str, Any]]:
    """The measuring keywords of each note about an op: of one `dtype`, or of any if it is None."""
    notes = []
    for path in sorted((home.unfinished / hardware_name).glob(f"{op}.{dtype or '*'}.json")):
        with suppress(OSError, ValueError):  # A note is a convenience, and holds no measurement.
            keywords = json.loads(path.read_bytes())
            if isinstance(keywords, dict) and keywords.keys() <= _NOTED_KEYWORDS:
                notes.append(keywords)
    return notes


def _note(options: MeasuringOptions) -> dict[str, Any]:
    """The options as keywords that mean the same from any working folder."""
    keywords = options.as_keywords()
    for name in keywords.keys() & _FILE_KEYWORDS:
        value = keywords[name]
        keywords[name] = dict(value) if isinstance(value, Mapping) else os.path.abspath(value)
    return keywords
