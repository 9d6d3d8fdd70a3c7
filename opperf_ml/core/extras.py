"""Optional dependencies, checked where they are first needed."""

from importlib.util import find_spec

from opperf_ml.core.errors import MissingExtraError

# The modules that each extra of the package brings.
_MODULES = {
    "train": ("scipy", "sklearn", "xgboost", "optuna", "mlflow", "matplotlib", "pandas", "pyarrow"),
    "measure": ("torch", "sklearn"),
    "cluster": ("ray",),
}


def installed(module: str) -> bool:
    """Whether a module can be imported. It is not imported."""
    return find_spec(module) is not None


def require(extra: str, purpose: str, *modules: str) -> None:
    """Raise, with the command that installs the extra, if `purpose` lacks a module.

    It needs `modules`, or by default all of the extra's.
    """
    missing = [module for module in modules or _MODULES[extra] if not installed(module)]
    if missing:
        raise MissingExtraError(
            f"{purpose} needs {', '.join(missing)}."
            f" Install the '{extra}' extra: pip install 'opperf-ml[{extra}]'"
        )
