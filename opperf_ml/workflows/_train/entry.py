"""Training one op, every op, or those of one deployment."""

import logging
import time
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, overload

from opperf_ml.core import arguments, extras
from opperf_ml.core.errors import DataError, NewerBundleError, UsageError
from opperf_ml.core.files import PathOrName
from opperf_ml.core.home import Home
from opperf_ml.data.tables.sheet import Table, is_frame
from opperf_ml.importers.detect import as_tables
from opperf_ml.measure.run.options import KEYWORDS, MeasuringOptions
from opperf_ml.tracking import runs
from opperf_ml.tracking.lookup import run_links
from opperf_ml.workflows._arguments import base_bundle, family_or_all
from opperf_ml.workflows._train.deployment import TrainedDeployment, train_deployment
from opperf_ml.workflows._train.one_op import Trained, Trainer
from opperf_ml.workflows._train.rows import RowChoice, RowSource, TrainingSet

log = logging.getLogger(__name__)

_MOST_TRIALS = 1000
_DEPLOYMENT_TRIALS = 2  # Its user is waiting on several ops.


@overload
def train(op: None = None, **keywords: Any) -> TrainedDeployment: ...
@overload
def train(op: Literal["all"], **keywords: Any) -> list[Trained]: ...  # type: ignore[overload-overlap]
@overload
def train(op: str, **keywords: Any) -> Trained: ...
def train(
    op: str | None = None,
    *,
    hardware: PathOrName | None = None,
    data: Table | None = None,
    holdout: Table | None = None,
    base: PathOrName | None = None,
    seed: int = 0,
    trials: int | None = None,
    force: bool = False,
    only: str | None = None,
    mix: bool = False,
    home: PathOrName | None = None,
    **measuring: Any,
) -> Trained | list[Trained] | TrainedDeployment:
    """Train a latency model, score it, save it in the home, and log the run to MLflow.

    The rows come from `data` if that is given. They come from the home's stored measurements if
    `hardware` has some and no measuring keyword but `dtype` is given. Otherwise they are measured
    on a device first, as by `sample`.

    Args:
        op: An op's name, or "all". Leave it out, and give `model`, to measure and train every op
            that one deployment of that model runs.
        hardware: The chip, by name or profile file. When measuring, by default the device's own.
        data: One table or several to train on, each a file, a folder or a DataFrame.
        holdout: One table or several to score on. Training never sees them.
        base: A chip whose model to adapt, which takes far fewer shapes than starting afresh.
        seed: The seed for sampling and fitting. The same seed and rows give the same model.
        trials: How many settings Optuna tries, the defaults first. By default 8, or 2 with no `op`.
        force: Whether to replace the home's model even with a worse one.
        only: Keep only the rows whose timing method or software contains this text.
        mix: Whether to count all timing methods and software versions as one.
        home: The folder that holds the measurements and models. By default, the usual home.
        **measuring: The keywords below. `sample` gives their defaults and says more.

    Keyword Args:
        device: One device, such as "npu:0", "cuda:0" or "cpu".
        devices: Several devices of this host, as in "npu:0-7".
        ray: The address of a Ray cluster, to use all its devices.
        budget: How many training shapes are wanted in all. With `base`, by default 40.
        minutes: Stop measuring after this long. With no `op`, by default 20.
        target_error: Stop once fresh shapes are predicted with this mean error, in percent.
        strategy: How shapes are chosen: "spread", "adaptive", "contenders" or "random".
        kernel: For an op that you defined, "FILE:FUNCTION", which makes the call to time.
        dtype: The element type to measure and to train on, or with `model` the weights' type.
        timer: "graph", "eager" or "profiler".
        cache: Whether inputs are "cold" or "warm" in the cache.
        shapes: A table of the shapes to measure, in place of the sampler's choice.
        max_latency_ms: Skip shapes that are expected to be slower.
        timeout_s: How long one shape may take before it counts as hung.
        retry_failed: Whether to measure only the shapes that failed before.
        model: A Hugging Face config.json, its folder or its contents. The keywords below say how
            it is deployed, as for `StepModel`.
        command: A `vllm serve` line, which gives `model` and the keywords below.
        tp: Devices in tensor parallel. With an `op` it may be a list of degrees.
        ep: Devices that share out the experts.
        dp: Data-parallel ranks.
        dcp: Devices among the tp that share out each request's cache.
        pcp: Groups of tp devices that share out each prompt.
        kv_dtype: The KV cache's type.
        speculative_tokens: Draft tokens verified in each decode.
        draft: What drafts them: "mtp", "eagle3" or "none".
        approximate: Whether to treat an architecture that is not covered as the nearest one.

    Returns:
        A `Trained`. For the op "all", a list of them. With no op, a `TrainedDeployment`.

    Raises:
        UsageError: A keyword is misspelt or out of range, or two do not go together.
        DataError: A table cannot be read, or there are too few rows to train on.
        DeviceError: The device cannot be opened, or cannot run the shapes.

    Example:
        >>> from opperf_ml import workflows
        >>> trained = workflows.train(
        ...     "gemm", hardware="cpu", data="examples/cpu-gemm.csv", trials=1
        ... )
        >>> trained.training_rows, trained.error["basis"]
        (300, 'held-out')
    """
    arguments.known_keywords(measuring, KEYWORDS, train)
    if op is None and measuring.get("model") is None and measuring.get("command") is None:
        raise UsageError("give `op=`, or `model=` for every op that a deployment runs")
    home_folder = Home.find(home)
    family = None if op is None else family_or_all(op, home_folder)
    began_at = time.time()
    extras.require("train", "training")
    options = MeasuringOptions.from_keywords(measuring, seed, holdout=holdout is None)
    hardware_name = str(hardware) if hardware else None
    trainer = Trainer(home_folder, base, options.seed, _checked_trials(trials, op), force)

    if op is None:
        _check_suits_deployment(
            data=data is not None,
            holdout=holdout is not None,
            only=only,
            mix=mix,
            budget=options.budget,
            target_error=options.target_error,
            retry_failed=options.retry_failed,
        )
        return train_deployment(hardware_name, options, trainer)

    data_tables = None if data is None else as_tables(data)
    holdout_tables = None if holdout is None else as_tables(holdout)
    # These two mistakes are caught before any device time is spent.
    if family:
        base_bundle(base, home_folder, family, needed=True)
    _check_holdout_exists(holdout_tables or [])

    trainer = replace(trainer, row_choice=RowChoice(holdout_tables, options.dtype, only, mix))
    source = RowSource(family, hardware_name, home_folder, base, options)
    training_sets = source.training_sets(data_tables, measuring)
    results = _train_each(trainer, training_sets, began_at, skip_failures=family is None)
    return results[0] if family else results


def _train_each(
    trainer: Trainer, training_sets: Iterable[TrainingSet], began_at: float, skip_failures: bool
) -> list[Trained]:
    """Train a model on each set, and log each as an MLflow run of its own."""
    results = []
    for training_set in training_sets:
        try:
            trained, run = trainer.train(training_set, began_at)
            run_id = runs.record(trainer.home, f"opperf-ml {trained.op}", run)
            links = run_links(trainer.home, run_id)
            results.append(replace(trained, mlflow_run=run_id, links=links))
        except (DataError, NewerBundleError) as error:
            if not skip_failures:
                raise
            log.warning("warning: no %s model: %s", training_set.family.name, error)
        began_at = time.time()
    if not results:
        raise DataError("no op has enough usable rows to train on")
    return results


def _checked_trials(trials: int | None, op: str | None) -> int:
    from opperf_ml.train import DEFAULT_TRIALS

    if trials is None:
        return DEFAULT_TRIALS if op else _DEPLOYMENT_TRIALS
    return arguments.whole("trials", trials, 0, _MOST_TRIALS)


def _check_suits_deployment(**keywords_for_one_op: object) -> None:
    """Refuse the first of these keywords that is set."""
    for name, is_set in keywords_for_one_op.items():
        if is_set:
            raise UsageError(
                f"`{name}=` needs `op=`. A whole deployment is measured for `minutes=`"
            )


def _check_holdout_exists(tables: list[Table]) -> None:
    for table in tables:
        if not is_frame(table) and not Path(table).exists():
            raise DataError(f"`holdout=`: there is no {table}")
