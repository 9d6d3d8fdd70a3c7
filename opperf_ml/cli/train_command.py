"""`opperf-ml train`."""

import argparse
import logging
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opperf_ml.cli import measuring_options as sampling
from opperf_ml.cli.scoring import add_timing_arguments, scores_text
from opperf_ml.cli.shared import natural_int, report
from opperf_ml.core import extras
from opperf_ml.core.errors import DataError, UsageError
from opperf_ml.core.home import Home
from opperf_ml.model.bundle import Bundle
from opperf_ml.model.directory import BundleDirectory
from opperf_ml.ops import FAMILIES, Family, get_family
from opperf_ml.serving.catalogue import Catalogue, same_kernel
from opperf_ml.serving.scoring import regime_names
from opperf_ml.tracking import runs
from opperf_ml.workflows.promotion import Promotion, promote
from opperf_ml.workflows.training_rows import Material, materials, split

if TYPE_CHECKING:
    from opperf_ml.train import Training

log = logging.getLogger(__name__)

_MOST_TRIALS = 1000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--op", required=True, help=f"{', '.join(FAMILIES)}, or all")
    add("--hardware", help="the chip; with no measuring option, its stored measurements are used")
    add("--data", nargs="+", action="extend", metavar="FILE", help="train on these files or folders, with no device")
    add("--holdout", nargs="+", action="extend", metavar="FILE", help="score on these rows, which training never sees")
    add("--from", dest="base", metavar="HARDWARE", help="adapt this chip's model, which takes far fewer shapes")
    add("--seed", type=natural_int, default=0, help="the same seed and rows give the same model (default: 0)")
    add("--trials", type=natural_int, metavar="N", help="Optuna trials; the first is the default settings (default: 8)")
    add("--force", action="store_true", help="replace the home's model even with a worse one")
    add_timing_arguments(parser)
    sampling.add_sampling_arguments(parser)


def run(args: argparse.Namespace) -> None:
    every = args.op.strip().lower() == "all"
    family = None if every else get_family(args.op)
    extras.require("train", "training")
    if (args.trials or 0) > _MOST_TRIALS:
        raise UsageError(f"--trials is {args.trials}; it must be at most {_MOST_TRIALS}")
    home = Home.find(args.home)
    if args.base and family:
        _base(args, home, family, needed=True)  # Before any device time is spent.
    if missing := [path for path in args.holdout or () if not Path(path).exists()]:
        raise DataError(f"--holdout: there is no {missing[0]}")
    results, texts = [], []
    for material in materials(args, home, family):
        try:
            result, text = _train_one(args, home, material)
        except DataError as error:
            if not every:
                raise
            log.warning("warning: no %s model: %s", material.family.name, error)
            continue
        results.append(result)
        texts.append(text)
    if not results:
        raise DataError("no op has enough usable rows to train on")
    report(args, results if every else results[0], "\n\n".join([*texts, _next_steps(args, results[0])]))


def _base(args: argparse.Namespace, home: Home, family: Family, needed: bool) -> Bundle | None:
    catalogue = Catalogue(home)
    name = catalogue.hardware(args.base).name
    if not (bundle := catalogue.bundle(name, family.name)) and needed:
        raise DataError(f"--from {name}: there is no {family.name} model for it, shipped or in the home")
    return bundle


def _train_one(args: argparse.Namespace, home: Home, material: Material) -> tuple[dict[str, Any], str]:
    from opperf_ml.train import DEFAULT_TRIALS, train

    family, hardware = material.family, material.hardware
    rows, holdout = split(args, material)
    base = _base(args, home, family, needed=False) if args.base else None
    for regime in sorted(set(regime_names(family, hardware, rows))) if args.base else ():
        if not (base and same_kernel(regime, base)):
            log.warning("warning: %s has no model of %s %s, so that is trained afresh", args.base, family.name, regime)
    trials = DEFAULT_TRIALS if args.trials is None else args.trials
    training = train(family, hardware, rows, holdout=holdout, base=base, seed=args.seed, trials=trials)
    promotion = promote(training, BundleDirectory(home.models), args.force)
    run_id = runs.record(home, f"opperf-ml {family.name}", _as_run(args, material, training, promotion))
    summary = training.scores.summary()
    result = {
        "op": family.name,
        "hardware": hardware.name,
        "training_rows": len(rows),
        "error": summary,
        "model": promotion.installed and str(promotion.installed),
        "kept_aside": promotion.aside and {"path": str(promotion.aside), "regimes": promotion.worse},
        "mlflow_run": run_id,
        "example": _example(training),
    }
    lines = [
        f"{family.name} on {hardware.name}, trained on {len(rows):,} shapes; {training.scores.basis} error:",
        scores_text(summary, list(training.scores.baselines_us)),
    ]
    lines += [f"Saved {promotion.installed}"] if promotion.installed else []
    lines += [
        f"{name} is worse than the home's model on {each['rows']} shapes that neither has seen"
        f" ({each['new_mape_pct']:.1f}% against {each['home_mape_pct']:.1f}%), so it is kept aside in"
        f" {promotion.aside}. Pass --force to use it."
        for name, each in promotion.worse.items()
    ]
    return result, "\n".join(lines)


def _as_run(args: argparse.Namespace, material: Material, training: "Training", promotion: Promotion) -> runs.Run:
    from opperf_ml.tracking.plots import draw_all

    def write_artifacts(folder: Path) -> None:
        draw_all(training.scores, folder)
        training.bundle.save(folder / f"{material.family.name}.npz")

    scores = training.scores
    parameters = {
        "op": material.family.name,
        "hardware": material.hardware.name,
        "data": material.origin,
        "timing": "; ".join(training.rows.timing),
        "training_rows": len(training.rows),
        "training_digest": training.rows.digest(),
        "scored_on": scores.basis,
        "holdout_digest": scores.rows.digest() if scores.basis == "held-out" else None,
        "adapted_from": args.base,
        "seed": args.seed,
        "trials": len(training.trials),
        "kept_aside": ", ".join(promotion.worse) or None,
        **training.chosen.settings,
    }
    children = [
        runs.Run(f"trial {number}", trial.settings, {"cross_validated_mape_pct": trial.mape_pct})
        for number, trial in enumerate(training.trials, 1)
    ]
    metrics = {**runs.scores_as_metrics(scores), "cross_validated_mape_pct": training.chosen.mape_pct}
    return runs.Run(
        f"{material.hardware.name}, {len(training.rows)} shapes", parameters, metrics, write_artifacts, children
    )


def _example(training: "Training") -> dict[str, Any]:
    family, rows = training.bundle.family, training.rows
    shape = family.decode(rows.codes[rows.latency_us.argsort()[len(rows) // 2]])
    defaults = family.defaults(shape, training.bundle.hardware)
    return {name: value for name, value in shape.items() if name not in defaults or value != defaults[name]}


def _next_steps(args: argparse.Namespace, result: dict[str, Any]) -> str:
    home = f" --home {shlex.quote(args.home)}" if args.home else ""
    shape = " ".join(f"{name}={value}" for name, value in result["example"].items())
    target = f"--op {result['op']} --hardware {result['hardware']}{home} {shape}"
    return f"Next:\n  opperf-ml predict {target}\n  opperf-ml explain {target}\n  opperf-ml ui{home}"
