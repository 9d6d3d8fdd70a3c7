"""Reading and writing tables: our own, and those of other tools."""

from opperf_ml.formats.reading import read_measurements
from opperf_ml.formats.shapes import ShapeTable, read_shapes, write_answers
from opperf_ml.formats.table import write_measurements
from opperf_ml.formats.tally import Reading, merge_repeats

__all__ = [
    "Reading",
    "ShapeTable",
    "merge_repeats",
    "read_measurements",
    "read_shapes",
    "write_answers",
    "write_measurements",
]
