"""Runs the `opperf-ml` command as `python -m opperf_ml`."""

import sys

from opperf_ml.cli import main

if __name__ == "__main__":
    sys.exit(main())
