"""Reading and writing tables: our own, and those of other tools."""

from opperf_ml.data.formats.reading import read_measurements
from opperf_ml.data.formats.shapes import read_shapes
from opperf_ml.data.formats.table import measurement_columns
from opperf_ml.data.formats.tally import Reading, merge_repeats

__all__ = ["Reading", "measurement_columns", "merge_repeats", "read_measurements", "read_shapes"]
