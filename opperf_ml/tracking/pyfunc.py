"""A bundle as an MLflow model. MLflow loads it through this module by name, so logged models depend on that name."""

import tempfile
from pathlib import Path
from typing import Any

from opperf_ml.bundle.bundle import Bundle
from opperf_ml.bundle.file import read_bundle, write_bundle
from opperf_ml.query import entry_points as calls
from opperf_ml.query.records import SOURCES
from opperf_ml.query.scores import load_alone
from opperf_ml.version import __version__


class BundleModel:
    def __init__(self, bundle: Bundle) -> None:
        self._served = load_alone(bundle)

    def predict(self, model_input: Any, params: Any = None) -> Any:
        """A DataFrame of shapes, or a dict of columns, to a DataFrame of answers."""
        import pandas

        rows = self._served.estimate_columns(model_input, 0.0, threads=1)
        times = {
            "predicted_us": rows[:, calls.TIME],
            "low_us": rows[:, calls.LOW],
            "high_us": rows[:, calls.HIGH],
        }
        sources = [SOURCES[int(each)] for each in rows[:, calls.SOURCE]]
        return pandas.DataFrame(
            {**times, "source": sources}, index=getattr(model_input, "index", None)
        )


def _load_pyfunc(path: str) -> BundleModel:
    return BundleModel(read_bundle(Path(path)))


def log_bundle(client: Any, experiment_id: str, run_id: str, bundle: Bundle) -> None:
    import mlflow.pyfunc
    from mlflow.entities import LoggedModelOutput

    with tempfile.TemporaryDirectory() as scratch:
        data, folder = Path(scratch) / f"{bundle.family.name}.npz", str(Path(scratch) / "model")
        write_bundle(bundle, data)
        needs = [f"opperf-ml>={__version__}"]
        mlflow.pyfunc.save_model(
            folder, loader_module=__name__, data_path=str(data), pip_requirements=needs
        )
        model_id = client.create_logged_model(experiment_id, "model", run_id).model_id
        client.log_model_artifacts(model_id, folder)
    client.finalize_logged_model(model_id, "READY")
    client.log_outputs(run_id, [LoggedModelOutput(model_id, 0)])
