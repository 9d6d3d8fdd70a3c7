"""Reading a request log: when each request arrives, its lengths, and what its prompt shares."""

from opperf_ml.data.tables.arrivals.reader import RequestLog, read_arrivals

__all__ = ["RequestLog", "read_arrivals"]
