"""Other tools' files to measurements."""

from opperf_ml.importers.detect import read_measurements
from opperf_ml.importers.own_table import measurement_columns
from opperf_ml.importers.shapes import read_shapes
from opperf_ml.importers.tally import Reading, merge_repeats

__all__ = ["Reading", "measurement_columns", "merge_repeats", "read_measurements", "read_shapes"]
