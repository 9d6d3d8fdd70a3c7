"""`opperf-ml restore`."""

import argparse

from opperf_ml.cli.shared import report
from opperf_ml.core.home import Home
from opperf_ml.hardware import find_profile
from opperf_ml.hardware.profile import canonical_name
from opperf_ml.model.directory import BundleDirectory
from opperf_ml.ops import get_family
from opperf_ml.serving.catalogue import Catalogue


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--op", required=True)
    parser.add_argument("--hardware")


def run(args: argparse.Namespace) -> None:
    op, home = get_family(args.op).name, Home.find(args.home)
    name = args.hardware or Catalogue(home).default_name()  # Not from a model, which may be the damaged one.
    profile = find_profile(name, home)
    hardware = profile.name if profile else canonical_name(name)
    path = BundleDirectory(home.models).restore(hardware, op)
    text = f"restored the previous {op} model for {hardware}; the same command undoes this"
    report(args, {"op": op, "hardware": hardware, "model": str(path)}, text)
