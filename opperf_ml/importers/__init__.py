"""Reading measurements from our own tables and from other tools' files.

`detect` finds the files and recognises each one's format. The format's module supplies a
`RowReader`, and `tally` passes over the rows with it and fills a `Reading`.
"""

from opperf_ml.importers.detect import read_measurements
from opperf_ml.importers.own_table import measurement_columns
from opperf_ml.importers.reading import Reading
from opperf_ml.importers.repeats import merge_repeats
from opperf_ml.importers.shapes import read_shapes

__all__ = ["Reading", "measurement_columns", "merge_repeats", "read_measurements", "read_shapes"]
