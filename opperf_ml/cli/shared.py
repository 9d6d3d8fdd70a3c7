"""TEMPORARY ALIAS of `parsing` and `printing`."""

from opperf_ml.cli.parsing import assignments, keywords, natural_int, positive_float, positive_int
from opperf_ml.cli.printing import columns, links_text, report, shape_text, table_out

__all__ = [
    "assignments",
    "columns",
    "keywords",
    "links_text",
    "natural_int",
    "positive_float",
    "positive_int",
    "report",
    "shape_text",
    "table_out",
]
