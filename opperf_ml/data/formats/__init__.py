"""Reading and writing tables: our own, and those of other tools."""

from opperf_ml.data.formats.reading import read_measurements
from opperf_ml.data.formats.shapes import ShapeTable, read_shapes, write_answers
from opperf_ml.data.formats.table import write_measurements
from opperf_ml.data.formats.tally import Reading, merge_repeats

__all__ = [
    "Reading",
    "ShapeTable",
    "merge_repeats",
    "read_measurements",
    "read_shapes",
    "write_answers",
    "write_measurements",
]
