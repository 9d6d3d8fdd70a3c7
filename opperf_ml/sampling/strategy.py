"""The base class of a sampling strategy: a way of choosing which shapes to measure next."""

from abc import ABC, abstractmethod

from opperf_ml.sampling.candidates import Candidates
from opperf_ml.sampling.history import History


class Strategy(ABC):
    """Chooses among a sampler's candidates. The sampler does the bookkeeping.

    To add a strategy, subclass this in a file of its own beside this one, write `choose`, and name
    the class in the table of `opperf_ml.sampler`. That file is imported whenever the command
    starts, so import anything heavier than NumPy inside `choose`.

    Attributes:
        candidates: The shapes to choose from, and which are still open.
        history: What has been measured, and what is being measured now.
        budget: How many shapes the whole run is expected to measure.
        seed: The only source of chance. The same seed and history must give the same choice.

    Example:
        >>> class CheapestFirst(Strategy):
        ...     def choose(self, most):
        ...         pool = self.candidates.pool()
        ...         by_cost = pool.cost[pool.is_open].argsort()
        ...         return pool.places[pool.is_open][by_cost][:most].tolist()
    """

    def __init__(self, candidates: Candidates, history: History, *, budget: int, seed: int) -> None:
        self.candidates = candidates
        self.history = history
        self.budget = budget
        self.seed = seed

    @abstractmethod
    def choose(self, most: int) -> list[int]:
        """Pick the next shapes, and change neither the candidates nor the history.

        Args:
            most: The most to pick. It is at least 1, and more than this many candidates are open.

        Returns:
            The places of distinct open candidates, in the order to measure them. Give fewer than
            `most` to hear their results before going on. An empty list ends the run.
        """
