"""What a search is after. The search itself is the same for every goal."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from opperf_ml.core.constants import assumed
from opperf_ml.simulation.sizing.choices import FleetChoice, Split
from opperf_ml.simulation.sizing.judge import Conditions, Judges, Trial
from opperf_ml.simulation.sizing.prospects import Prospect

USUAL_SHARE_OF_IDEAL = assumed(
    0.75, "A search begins at this share of a split's ideal rate. It changes only the time taken."
)
MOST_SHARE_OF_IDEAL = assumed(
    1.15, "A split is left out if it could not win even at this share of its ideal rate."
)


class Guess(NamedTuple):
    choice: FleetChoice
    cost: float


class Goal(ABC):
    """One subclass for each question that a plan answers."""

    def __init__(self, judges: Judges) -> None:
        self.judges = judges
        self.workshop = judges.workshop

    @abstractmethod
    def cost(self, trial: Trial) -> float:
        """What the search makes as low as it can."""

    @abstractmethod
    def least_cost(self, split: Split) -> float:
        """A cost that no pool of this split is below, known without a step model."""

    @abstractmethod
    def describe(self, trial: Trial) -> str:
        """That figure in words, for showing progress."""

    @abstractmethod
    def fit_pool(
        self, prospect: Prospect, conditions: Conditions, most_cost: float
    ) -> Trial | None:
        """The best that one pool of this split can do with any budget, if it is within the cost."""

    @abstractmethod
    def join(self, prefill: Trial, decode: Trial) -> Guess | None:
        """A first guess at a fleet of two pools that were fitted apart."""

    @abstractmethod
    def refit(
        self, choice: FleetChoice, cost: float, conditions: Conditions, may_improve: bool = True
    ) -> Trial | None:
        """The best that these splits and budgets can do, which is expected to be near the cost.

        Without `may_improve`, nothing below that cost is tried.
        """
