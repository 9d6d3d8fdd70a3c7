"""A trained model as an MLflow model, which maps a table of shapes to a table of answers.

Every training logs its model, with no pickle, and anyone who has opperf-ml can open it:

    model = mlflow.pyfunc.load_model("runs:/RUN_ID/model")
    model.predict(pandas.DataFrame({"m": [1, 512], "n": 4096, "k": 4096}))

A logged model holds a bundle, which is the file of one op's models for one chip, and the name of
this module. MLflow imports the module and calls its `_load_pyfunc`. Models that earlier releases
logged do the same, so neither name may change.
"""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from numpy.typing import ArrayLike

from opperf_ml.bundle.bundle import Bundle
from opperf_ml.bundle.file import read_bundle, write_bundle
from opperf_ml.query.scores import load_alone
from opperf_ml.version import __version__

if TYPE_CHECKING:
    import pandas
    from mlflow import MlflowClient


class BundleModel:
    """What MLflow's `load_model` wraps. It answers from its bundle, and from no other model.

    Args:
        bundle: One op's models for one chip.
    """

    def __init__(self, bundle: Bundle) -> None:
        self._loaded = load_alone(bundle)

    def predict(
        self,
        model_input: "pandas.DataFrame | Mapping[str, ArrayLike]",
        params: Mapping[str, object] | None = None,
    ) -> "pandas.DataFrame":
        """Predict the time of each shape.

        Args:
            model_input: The shapes, as a DataFrame or a dict with a column for each of the op's
                fields. Optional fields may be left out.
            params: Not used. MLflow passes it to every model.

        Returns:
            A row for each shape, under the index of a DataFrame that was given. `predicted_us` is
            the time, `low_us` and `high_us` bound its 90% interval, and `source` says what the
            answer rests on, as in `Estimate`.

        Raises:
            ShapeError: A column is missing, or a shape is not valid.
        """
        import pandas

        answers = self._loaded.answer_columns(model_input, threads=1)
        columns = {
            "predicted_us": answers.predicted_us,
            "low_us": answers.low_us,
            "high_us": answers.high_us,
            "source": answers.sources.tolist(),
        }
        return pandas.DataFrame(columns, index=getattr(model_input, "index", None))


def _load_pyfunc(path: str) -> BundleModel:
    """MLflow's entry point. `path` is that of the bundle inside the logged model."""
    return BundleModel(read_bundle(Path(path)))


def log_bundle(client: "MlflowClient", experiment_id: str, run_id: str, bundle: Bundle) -> None:
    """Log a bundle as a run's model, under the name "model".

    Args:
        client: The client of the MLflow store that holds the run.
        experiment_id: The id of the run's experiment.
        run_id: The run's id.
        bundle: One op's models for one chip.
    """
    from mlflow.entities import LoggedModelOutput

    with tempfile.TemporaryDirectory() as scratch:
        folder = _save_model(bundle, Path(scratch))
        model_id = client.create_logged_model(experiment_id, "model", run_id).model_id
        client.log_model_artifacts(model_id, str(folder))
    client.finalize_logged_model(model_id, "READY")
    client.log_outputs(run_id, [LoggedModelOutput(model_id, step=0)])


def _save_model(bundle: Bundle, scratch: Path) -> Path:
    """Write the bundle as an MLflow model, and return that model's folder."""
    import mlflow.pyfunc

    bundle_file = scratch / f"{bundle.family.name}.npz"
    write_bundle(bundle, bundle_file)
    folder = scratch / "model"
    mlflow.pyfunc.save_model(
        str(folder),
        loader_module=__name__,
        data_path=str(bundle_file),
        pip_requirements=[f"opperf-ml>={__version__}"],
    )
    return folder
