"""Groups of rows, each of which gets a model, and what their fits start from.

A group is the rows of one regime under one timing: the method and software that measured them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from opperf_ml.bundle.regime import RegimeModel
from opperf_ml.bundle.timing import Timing
from opperf_ml.core.constants import assumed, fitted
from opperf_ml.hardware import Hardware
from opperf_ml.ops import Family

LEAST_CORRECTED_ROWS = assumed(
    10, "Fewer than ten rows cannot support a trend or trees, so they get a roofline only."
)
SELF_SUFFICIENT_ROWS = fitted(
    150,
    "The rows below which a regime or a timing leans on the others, chosen while the method was "
    "developed on the public tables.",
)


class Group(NamedTuple):
    regime: int  # An index into the family's regimes.
    timing: int  # An index into the starting point's timings.


@dataclass(frozen=True)
class StartingPoint:
    """What is known before any row is seen."""

    family: Family
    hardware: Hardware
    bases: Mapping[int, RegimeModel] = field(default_factory=dict)  # Models to adapt, by regime.
    timings: Sequence[Timing] = (Timing(""),)


def group_members(regimes: np.ndarray, timed_by: np.ndarray) -> dict[Group, np.ndarray]:
    """A mask of each group's rows. They are in order of regime, and the largest of each first."""
    members = {}
    for regime, timing in np.unique(np.column_stack([regimes, timed_by]), axis=0).tolist():
        members[Group(regime, timing)] = (regimes == regime) & (timed_by == timing)
    in_order = sorted(members, key=lambda group: (group.regime, -members[group].sum()))
    return {group: members[group] for group in in_order}
