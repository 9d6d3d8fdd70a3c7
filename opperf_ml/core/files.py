"""Writing a file so that a reader, or a crash, never meets half of it."""

import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PathOrName = str | os.PathLike[str]

_DESCRIPTOR = re.compile(r"/dev/std(out|err)|/(dev|proc/self)/fd/\d+")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` if the block succeeds."""
    if _is_stream(path):  # It cannot be replaced, so it is added to.
        with tempfile.NamedTemporaryFile() as spooled:
            yield Path(spooled.name)
            with path.open("ab") as stream:
                shutil.copyfileobj(spooled, stream)
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        yield scratch
        with scratch.open("r+b") as written:
            os.fsync(written.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def _is_stream(path: Path) -> bool:
    """Whether it is a pipe, a device, or wherever a name like /dev/stdout leads."""
    if not path.exists() or path.is_dir():
        return False
    return not path.is_file() or bool(_DESCRIPTOR.fullmatch(str(path)))
