"""Training one op, every op, or those of one deployment."""

import logging
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from opperf_ml.core import arguments, extras
from opperf_ml.core.errors import DataError, NewerBundleError, UsageError
from opperf_ml.core.files import PathOrName
from opperf_ml.core.home import Home
from opperf_ml.data.tables.sheet import Table, is_frame
from opperf_ml.importers.detect import as_tables
from opperf_ml.measure.run.options import Options
from opperf_ml.tracking import runs
from opperf_ml.tracking.lookup import run_links
from opperf_ml.workflows._arguments import base_bundle, family_or_all
from opperf_ml.workflows._train.deployment import train_deployment
from opperf_ml.workflows._train.one_op import Fitter
from opperf_ml.workflows._train.rows import RowSource

log = logging.getLogger(__name__)

_MOST_TRIALS = 1000
_DEPLOYMENT_TRIALS = 2  # Its user is waiting on several ops.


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
) -> Any:
    """Train on `data`, the store or a device. Returns a `Trained`; for the op "all", a list of them.

    `data` and `holdout` are one table or several. `measuring` is as for `sample`. With `model=` and no op, it measures
    and trains what that deployment runs, and returns a `TrainedDeployment`.
    """
    if op is None and measuring.get("model") is None:
        raise UsageError("give `op=`, or `model=` for every op that a deployment runs")
    family, folder, began_at = (
        None if op is None else family_or_all(op),
        Home.find(home),
        time.time(),
    )
    extras.require("train", "training")
    from opperf_ml.train import DEFAULT_TRIALS

    trials = (DEFAULT_TRIALS if op else _DEPLOYMENT_TRIALS) if trials is None else trials
    options, name = (
        Options.of(measuring, seed, holdout=holdout is None),
        str(hardware) if hardware else None,
    )
    fit = Fitter(
        folder, base, options.seed, arguments.whole("trials", trials, 0, _MOST_TRIALS), force
    )
    if op is None:
        tables = {
            "data": data is not None,
            "holdout": holdout is not None,
            "only": only,
            "mix": mix,
        }
        return train_deployment(
            name, options, fit, [keyword for keyword, given in tables.items() if given]
        )
    data, holdout = (None if each is None else as_tables(each) for each in (data, holdout))
    if family:  # These two before any device time is spent.
        base_bundle(base, folder, family, needed=True)
    if missing := [
        each for each in holdout or () if not is_frame(each) and not Path(each).exists()
    ]:
        raise DataError(f"`holdout=`: there is no {missing[0]}")
    fit, results = replace(fit, holdout=holdout, dtype=options.dtype, only=only, mix=mix), []
    for found in RowSource(family, name, folder, base, options).training_sets(data, measuring):
        try:
            done, run = fit(found, began_at)
            run_id = runs.record(folder, f"opperf-ml {done.op}", run)
            results.append(replace(done, mlflow_run=run_id, links=run_links(folder, run_id)))
        except (DataError, NewerBundleError) as error:
            if family:
                raise
            log.warning("warning: no %s model: %s", found.family.name, error)
        began_at = time.time()
    if not results:
        raise DataError("no op has enough usable rows to train on")
    return results[0] if family else results
