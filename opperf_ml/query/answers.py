"""What the compiled kernel says about many shapes, as named arrays."""

from dataclasses import dataclass

import numpy as np

from opperf_ml.query import entry_points
from opperf_ml.query.records import SOURCES


@dataclass(frozen=True)
class Answers:
    """The answers for some shapes. Every array has one entry for each shape.

    Attributes:
        predicted_us: The prediction, or the time at the quantile that was asked for.
        low_us: The lower end of the 90% interval.
        high_us: Its upper end.
        source_codes: Indexes into `records.SOURCES`. A greater code is trusted less.
        model_numbers: Which of `LoadedFamily.models` answered.
    """

    predicted_us: np.ndarray
    low_us: np.ndarray
    high_us: np.ndarray
    source_codes: np.ndarray
    model_numbers: np.ndarray

    @classmethod
    def from_table(cls, table: np.ndarray) -> "Answers":
        """Name the columns of a table that `entry_points.estimate_rows` has filled."""
        return cls(
            predicted_us=table[:, entry_points.TIME],
            low_us=table[:, entry_points.LOW],
            high_us=table[:, entry_points.HIGH],
            source_codes=table[:, entry_points.SOURCE].astype(np.intp),
            model_numbers=table[:, entry_points.MODEL_NUMBER].astype(np.intp),
        )

    @classmethod
    def blank(cls, count: int) -> "Answers":
        """Make room for `count` answers, to be filled in by assigning to its rows."""
        return cls.from_table(np.zeros((count, entry_points.ESTIMATE_COLUMNS)))

    @property
    def sources(self) -> np.ndarray:
        """The name of each answer's source, such as "model"."""
        return np.array(SOURCES, dtype=object)[self.source_codes]

    @property
    def least_trusted_code(self) -> int:
        """The greatest of the source codes, or that of "model" if there are no shapes."""
        return int(self.source_codes.max(initial=0))

    def __len__(self) -> int:
        return len(self.predicted_us)

    def __getitem__(self, rows: np.ndarray | slice) -> "Answers":
        return Answers(**{name: column[rows] for name, column in vars(self).items()})

    def __setitem__(self, rows: np.ndarray | slice, answers: "Answers") -> None:
        for name, column in vars(self).items():
            column[rows] = getattr(answers, name)
