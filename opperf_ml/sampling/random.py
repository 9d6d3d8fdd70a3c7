"""The `random` strategy, against which the others are compared."""

from opperf_ml.sampling.strategy import Strategy


class RandomStrategy(Strategy):
    """Draws shapes in proportion to their importance."""

    def choose(self, most: int) -> list[int]:
        return self.candidates.open_at_random(most)
