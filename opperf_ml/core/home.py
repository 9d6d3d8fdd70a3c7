"""The folder that holds a user's measurements, models and MLflow data."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Home:
    """Paths only: nothing is created until something is written."""

    root: Path

    @classmethod
    def find(cls, given: str | os.PathLike[str] | None = None) -> "Home":
        root = given or os.environ.get("OPPERF_ML_HOME") or _user_data_folder() / "opperf-ml"
        return cls(Path(root).expanduser().absolute())

    @property
    def store(self) -> Path:
        return self.root / "measurements.sqlite"

    @property
    def models(self) -> Path:
        return self.root / "models"

    @property
    def profiles(self) -> Path:
        return self.root / "hardware"

    @property
    def unfinished(self) -> Path:
        return self.root / "unfinished"

    @property
    def mlflow(self) -> Path:
        return self.root / "mlflow"


def _user_data_folder() -> Path:
    """Written out because prediction must install with nothing but NumPy and Numba."""
    if sys.platform == "darwin":
        return Path("~/Library/Application Support")
    return Path(
        os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_DATA_HOME")
        or "~/.local/share"
    )
