"""`opperf-ml status`."""

import argparse
from collections import Counter
from collections.abc import Iterator
from typing import Any

from opperf_ml.cli.shared import columns, report
from opperf_ml.core.errors import BundleError
from opperf_ml.core.home import Home
from opperf_ml.data.rows import timing
from opperf_ml.data.store import Store
from opperf_ml.hardware import known_profiles
from opperf_ml.model.directory import BundleDirectory


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--profiles", action="store_true", help="list the hardware profiles instead")


def run(args: argparse.Namespace) -> None:
    home = Home.find(args.home)
    if args.profiles:
        _list_profiles(args, home)
        return
    measurements = list(_measurements(Store(home.store)))
    models = [*_models(BundleDirectory(home.models), "home"), *_models(BundleDirectory.shipped(), "shipped")]
    problems = [model.pop("problem") for model in models if "problem" in model]
    result = {"home": str(home.root), "measurements": measurements, "models": models, "problems": problems}
    parts = [f"Home: {home.root}", _table("Measurements", measurements), _table("Models", models), *problems]
    report(args, result, "\n\n".join(parts))


def _measurements(store: Store) -> Iterator[dict[str, Any]]:
    for hardware, op in store.contents():
        counts = Counter((timing(row), "flagged" if row.flag else row.role) for row in store.measurements(hardware, op))
        counts.update((timing(row), "failed") for row in store.failures(hardware, op))
        for method in dict.fromkeys(method for method, _ in counts):
            tally = {kind: counts[method, kind] for kind in ("train", "holdout", "flagged", "failed")}
            yield {"hardware": hardware, "op": op, **tally, "timing": method}


def _models(directory: BundleDirectory, place: str) -> Iterator[dict[str, Any]]:
    for hardware, ops in directory.contents().items():
        for op in ops:
            try:
                bundle = directory.load(hardware, op)
            except BundleError as error:
                yield {"hardware": hardware, "op": op, "regime": "unreadable", "place": place, "problem": str(error)}
                continue
            for regime, model in bundle.regimes.items() if bundle else ():
                card, scored = model.card, model.card.get("error", {})
                yield {
                    "hardware": hardware,
                    "op": op,
                    "regime": regime,
                    "place": place,
                    "rows": card.get("rows"),
                    "mape_pct": round(scored["mape_pct"], 1) if scored else None,
                    "basis": scored.get("basis"),
                    "trained_at": card.get("trained_at"),
                }


def _list_profiles(args: argparse.Namespace, home: Home) -> None:
    figures = ("name", "cores", "clock_mhz", "l2_mib", "memory_gib", "bandwidth_tb_s", "fp16_tflops", "int8_tops")
    profiles = known_profiles(home).values()
    rows = [[f"{getattr(each, name)}{'?' * (name in each.unconfirmed)}" for name in figures] for each in profiles]
    report(args, [vars(each) for each in profiles], columns([figures, *rows]) + "\n\n? marks an unconfirmed figure.")


def _table(title: str, rows: list[dict[str, Any]]) -> str:
    if not rows:
        return f"{title}: none"
    names = list(dict.fromkeys(name for row in rows for name in row))
    return f"{title}:\n" + columns([names, *([row.get(name, "") for name in names] for row in rows)])
