"""What the results of training and evaluating share."""

from typing import Any


class Scored:
    error: dict[str, Any]  # Every figure, overall and by regime, and their `basis`.

    @property
    def mape_pct(self) -> float:
        return float(self.error["mape_pct"])

    @property
    def coverage_pct(self) -> float:
        """The share of the scored rows that lie inside their 90% interval."""
        return float(self.error["coverage_pct"])
