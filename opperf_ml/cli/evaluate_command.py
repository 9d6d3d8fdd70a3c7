"""`opperf-ml evaluate`."""

import argparse
import logging
from functools import partial

from opperf_ml.cli.scoring import add_timing_arguments, read_files, scores_text
from opperf_ml.cli.shared import positive_float, report
from opperf_ml.core import extras
from opperf_ml.core.errors import DataError
from opperf_ml.core.home import Home
from opperf_ml.data.rows import Rows, one_timing
from opperf_ml.data.store import Store
from opperf_ml.ops import get_family
from opperf_ml.serving import calls
from opperf_ml.serving.catalogue import Catalogue
from opperf_ml.serving.layout import SOURCES
from opperf_ml.serving.scoring import Scores, score
from opperf_ml.serving.served import ServedFamily
from opperf_ml.tracking import runs

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--op", required=True)
    add("--hardware")
    add(
        "--data", nargs="+", action="extend", metavar="FILE",
        help="tables or profiles (default: the stored measurements of shapes that the model was not trained on)",
    )  # fmt: skip
    add("--max-error", type=positive_float, metavar="PCT", help="exit with 1 if the MAPE is above this")
    add_timing_arguments(parser)


def run(args: argparse.Namespace) -> int:
    family, home = get_family(args.op), Home.find(args.home)
    catalogue = Catalogue(home)
    hardware = catalogue.hardware(args.hardware)
    served = ServedFamily(family, hardware, catalogue.resolve(family, hardware))
    found = (
        read_files(args.data, hardware, family.name)
        if args.data
        else Store(home.store).measurements(hardware.name, family.name)
    )
    rows = Rows.of(family, one_timing(found, args.only, args.mix))
    bundle = catalogue.bundle(hardware.name, family.name)
    models = list(bundle.regimes.values()) if bundle else []
    seen = rows.latency_us < 0
    for model in models:
        seen |= model.has_seen(rows.codes)
    trained_timing = {timing for model in models for timing in model.card.get("timing", ())}
    if not args.data and trained_timing.issuperset(rows.timing):  # Then they are the very rows it was fitted to.
        rows, seen = rows[~seen], seen[~seen]
    if not len(rows):
        raise DataError(
            f"the store has no {family.name} rows for {hardware.name} that are new to the model; pass --data"
        )
    if seen.any():
        log.warning("note: the model was trained on %d of these %d shapes, which flatters it", seen.sum(), len(rows))

    scores = score(served, rows, "fresh")
    numbers = served.estimate_codes(rows.codes)[:, calls.SOURCE]
    sources = {name: count for number, name in enumerate(SOURCES) if (count := int((numbers == number).sum()))}
    summary = scores.summary()
    mape_pct = scores.figures()["mape_pct"]
    passed = args.max_error is None or mape_pct <= args.max_error
    parameters = {"op": family.name, "hardware": hardware.name, "data": " ".join(args.data or ["store"])}
    parameters |= {"timing": "; ".join(rows.timing), "holdout_digest": rows.digest(), "scored_on": scores.basis}
    run_id = _record(home, scores, {**parameters, "max_error": args.max_error, "passed": passed})
    result: dict[str, object] = {"op": family.name, "hardware": hardware.name, "error": summary, "sources": sources}
    result |= {"trained_on": int(seen.sum()), "passed": passed, "mlflow_run": run_id}
    answers = ", ".join(f"{count} {name}" for name, count in sources.items())
    verdict = "" if passed else f"\nThe MAPE of {mape_pct:.1f}% is above the limit of {args.max_error:g}%."
    report(args, result, f"{family.name} on {hardware.name} ({answers}):\n{scores_text(summary)}{verdict}")
    return 0 if passed else 1


def _record(home: Home, scores: Scores, parameters: dict[str, object]) -> str | None:
    if not (extras.installed("mlflow") and extras.installed("matplotlib")):
        log.info("this is not logged to MLflow, which comes with the 'train' extra")
        return None
    from opperf_ml.tracking.plots import draw_all

    run = runs.Run(
        f"{parameters['hardware']}, evaluation", parameters, runs.scores_as_metrics(scores), partial(draw_all, scores)
    )
    return runs.record(home, f"opperf-ml {scores.family.name}", run)
