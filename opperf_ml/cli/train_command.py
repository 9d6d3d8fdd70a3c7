"""`opperf-ml train`."""

import argparse
import logging
import os
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opperf_ml import extras
from opperf_ml.cli import sampling
from opperf_ml.cli.scoring import add_timing_arguments, read_files, scores_text
from opperf_ml.cli.shared import natural_int, report
from opperf_ml.errors import DataError, UsageError
from opperf_ml.hardware import Hardware, profile_or_placeholder
from opperf_ml.home import Home
from opperf_ml.model.bundle import Bundle
from opperf_ml.model.shelf import Shelf
from opperf_ml.ops import FAMILIES, Family, get_family
from opperf_ml.promotion import Promotion, promote
from opperf_ml.rows import Rows, one_timing
from opperf_ml.serving.catalogue import Catalogue
from opperf_ml.store import Measurement, Store
from opperf_ml.tracking import runs

if TYPE_CHECKING:
    from opperf_ml.train import Training

log = logging.getLogger(__name__)

_MOST_TRIALS = 1000
_ADAPTING_BUDGET = 40


@dataclass(frozen=True)
class _Material:
    family: Family
    hardware: Hardware
    measurements: list[Measurement]  # Training and held-out rows, by their role.
    origin: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--op", required=True, help=f"{', '.join(FAMILIES)}, or all")
    add("--hardware", help="the chip; its stored measurements are used unless a measuring option is given")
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
        _base(args, home, family)  # Before any device time is spent.
    if missing := [path for path in args.holdout or () if not Path(path).exists()]:
        raise DataError(f"--holdout: there is no {missing[0]}")
    results, texts = [], []
    for material in _materials(args, home, family):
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


def _materials(args: argparse.Namespace, home: Home, family: Family | None) -> Iterator[_Material]:
    """Each op's rows, from files, from the store or from a device. Lazy, so a model is saved as soon as it can be."""
    measuring = _measuring_options(args)
    if args.data:
        if unused := [name for name in measuring if name != "dtype"]:
            raise UsageError(f"--data trains on files, so --{unused[0].replace('_', '-')} has no effect; drop one")
        if not (name := args.hardware or os.environ.get("OPPERF_ML_HARDWARE")):
            raise UsageError("--data needs --hardware: the chip that the rows were measured on")
        hardware = profile_or_placeholder(name, home)
        rows = read_files(args.data, hardware, family.name if family else None)
        for op in dict.fromkeys(row.op for row in rows):
            yield _Material(FAMILIES[op], hardware, [row for row in rows if row.op == op], " ".join(args.data))
        return
    if args.hardware and not set(measuring) - {"dtype"}:
        hardware, store = profile_or_placeholder(args.hardware, home), Store(home.store)
        stored = {
            each: store.measurements(hardware.name, each.name) for each in ([family] if family else FAMILIES.values())
        }
        stored = {each: _of_dtype(rows, each, args.dtype) for each, rows in stored.items()}
        if any(stored.values()):
            log.info("using the stored measurements; pass --budget to measure more")
            yield from (_Material(each, hardware, rows, "store") for each, rows in stored.items() if rows)
            return
    if args.base and not {"budget", "minutes", "target_error", "shapes"} & set(measuring):
        args.budget = _ADAPTING_BUDGET
    for each in [family] if family else sampling.runnable_families(args, home):
        found = sampling.collect(args, each, home, holdout=not args.holdout)
        yield _Material(each, found.hardware, found.train + found.holdout, "device")


def _measuring_options(args: argparse.Namespace) -> list[str]:
    sampling.add_sampling_arguments(probe := argparse.ArgumentParser())
    return [name for name, default in vars(probe.parse_args([])).items() if getattr(args, name) != default]


def _of_dtype(rows: list[Measurement], family: Family, dtype: str | None) -> list[Measurement]:
    if dtype is None or "dtype" not in family.names:
        return rows
    wanted = family.canonical({"dtype": dtype}).get("dtype")
    return [row for row in rows if row.shape["dtype"] == wanted]


def _base(args: argparse.Namespace, home: Home, family: Family) -> Bundle:
    catalogue = Catalogue(home)
    name = catalogue.hardware(args.base).name
    if not (bundle := catalogue.bundle(name, family.name)):
        raise DataError(f"--from {name}: there is no {family.name} model for it, shipped or in the home")
    return bundle


def _split(args: argparse.Namespace, material: _Material) -> tuple[Rows, Rows | None]:
    family = material.family
    measurements = one_timing(_of_dtype(material.measurements, family, args.dtype), args.only, args.mix)
    rows = Rows.of(family, [row for row in measurements if row.role == "train"])
    held_rows = [row for row in measurements if row.role != "train"]
    if args.holdout:
        held_rows = _of_dtype(read_files(args.holdout, material.hardware, family.name), family, args.dtype)
    held = Rows.of(family, held_rows)
    if (seen := held.among(rows)).any():
        if seen.all() and args.holdout:
            raise DataError("every shape of --holdout is also a training shape, so nothing is held out")
        log.warning("warning: %d held-out shapes are also training shapes, and are not scored", seen.sum())
    return rows, held[~seen] if not seen.all() else None


def _train_one(args: argparse.Namespace, home: Home, material: _Material) -> tuple[dict[str, Any], str]:
    from opperf_ml.train import DEFAULT_TRIALS, train

    family, hardware = material.family, material.hardware
    rows, holdout = _split(args, material)
    base = _base(args, home, family) if args.base else None
    trials = DEFAULT_TRIALS if args.trials is None else args.trials
    training = train(family, hardware, rows, holdout=holdout, base=base, seed=args.seed, trials=trials)
    promotion = promote(training, Shelf(home.models), args.force)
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


def _as_run(args: argparse.Namespace, material: _Material, training: "Training", promotion: Promotion) -> runs.Run:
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
