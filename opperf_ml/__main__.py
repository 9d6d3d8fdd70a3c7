import sys

from opperf_ml.cli import main

if __name__ == "__main__":
    sys.exit(main())
