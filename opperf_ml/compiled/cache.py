"""The compile cache: a file of machine code for each function, which starts with its checksum.

Damaged machine code would crash the process that ran it, so a file that fails its checksum counts
as missing. It is replaced once the function has been compiled again.
"""

import hashlib
import os
import tempfile
from pathlib import Path

import numba

from opperf_ml.core.files import replacing

_PACKAGE = Path(__file__).parents[1]
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def cache_folders() -> list[Path]:
    """Where the cache may be, in order of preference."""
    folders = []
    if chosen := numba.config.CACHE_DIR:  # type: ignore[attr-defined]
        folders.append(Path(chosen, "opperf_ml"))
    folders.append(_PACKAGE / "__pycache__")
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    if os.path.isabs(user_cache):  # A container's user may have no home.
        folders.append(Path(user_cache, "opperf-ml"))
    return folders


class CacheEntry:
    """One function's place in the cache, under a name that covers all that decides its code."""

    def __init__(self, name: str) -> None:
        self._file_name = f"{name}.nbc"

    def read(self) -> bytes | None:
        """Return the sound code, from the first writable folder or a read-only one before it."""
        for folder in cache_folders():
            code = self._read_from(folder)
            if code is not None or _is_writable(folder):
                return code
        return None

    def write(self, folder: Path, code: bytes) -> None:
        """Save the code, in the place of any earlier file."""
        with replacing(folder / self._file_name) as scratch:
            scratch.write_bytes(self._checksum(code) + code)

    def _read_from(self, folder: Path) -> bytes | None:
        try:
            contents = (folder / self._file_name).read_bytes()
        except OSError:
            return None
        code = contents[_CHECKSUM_BYTES:]
        return code if contents[:_CHECKSUM_BYTES] == self._checksum(code) else None

    def _checksum(self, code: bytes) -> bytes:
        """It covers the name too, so that another function's sound file fails."""
        return hashlib.sha256(self._file_name.encode() + code).digest()


def writable_folder() -> Path | None:
    """The folder that newly compiled code goes to, if there is one."""
    return next(filter(_is_writable, cache_folders()), None)


def _is_writable(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True
