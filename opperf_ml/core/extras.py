"""Optional dependencies, checked where they are first needed."""

from importlib.util import find_spec

from opperf_ml.core.errors import MissingExtraError

_MODULES = {
    "train": ("scipy", "sklearn", "xgboost", "optuna", "mlflow", "matplotlib", "pandas", "pyarrow"),
    "measure": ("torch", "sklearn"),
    "cluster": ("ray",),
}


def installed(module: str) -> bool:
    return find_spec(module) is not None


def require(extra: str, purpose: str, *modules: str) -> None:
    """Raise with the install command unless `modules` (by default all of the extra's) are present."""
    missing = [module for module in modules or _MODULES[extra] if not installed(module)]
    if missing:
        raise MissingExtraError(
            f"{purpose} needs {', '.join(missing)}. Install the '{extra}' extra: pip install 'opperf-ml[{extra}]'"
        )
