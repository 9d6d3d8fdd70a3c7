"""Where a user's kernel is: a function in a Python file. Only a worker ever runs that file."""

import ast
import hashlib
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opperf_ml.core.errors import UsageError

_DIGEST_LENGTH = 8


@dataclass(frozen=True)
class KernelFile:
    """A function `FUNCTION(device, **shape)`, which returns the call to time.

    Attributes:
        path: Its file's absolute path.
        function: Its name.
        digest: Stands for the file's code, without the comments and the spacing.
    """

    path: str
    function: str
    digest: str

    @classmethod
    def from_text(cls, keyword: str, given: Any) -> "KernelFile":
        """Check a keyword's value of the form FILE:FUNCTION."""
        file, _, function = str(given).strip().rpartition(":")
        if not (file and function.isidentifier()) or "\0" in file:
            raise UsageError(
                f"`{keyword}=` is {given!r:.80}; it must be FILE:FUNCTION, as in kernels.py:make"
            )
        path = Path(file).expanduser().absolute()
        try:
            return cls(str(path), function, code_digest(path.read_bytes()))
        except OSError as error:
            raise UsageError(f"`{keyword}=`: cannot read {file} ({error.strerror})") from error
        except (SyntaxError, ValueError, RecursionError) as error:
            raise UsageError(f"`{keyword}=`: {file} is not valid Python: {error}") from error

    @property
    def version(self) -> str:
        """What the rows' software says, so that times from before an edit are kept apart."""
        return f"{self.function}@{self.digest}"

    def __str__(self) -> str:
        return f"{self.path}:{self.function}"


def code_digest(source: bytes) -> str:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python's advice is for whoever runs the file.
        code = ast.unparse(ast.parse(source, "the file"))
    return hashlib.sha256(code.encode(errors="replace")).hexdigest()[:_DIGEST_LENGTH]
