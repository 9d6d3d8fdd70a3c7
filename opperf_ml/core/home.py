"""The folder that holds a user's measurements, models and MLflow data."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Home:
    """The paths inside a home. Nothing is created until something is written."""

    root: Path

    @classmethod
    def find(cls, given: str | os.PathLike[str] | None = None) -> "Home":
        """Take the given folder, or else $OPPERF_ML_HOME, or else the user's data folder."""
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
    def definitions(self) -> Path:
        return self.root / "ops"

    @property
    def unfinished(self) -> Path:
        return self.root / "unfinished"

    @property
    def mlflow(self) -> Path:
        return self.root / "mlflow"


def _user_data_folder() -> Path:
    """Where the system keeps a user's data. No library is used, to keep prediction's needs few."""
    if sys.platform == "darwin":
        return Path("~/Library/Application Support")
    variable = "LOCALAPPDATA" if sys.platform == "win32" else "XDG_DATA_HOME"
    return Path(os.environ.get(variable) or "~/.local/share")
