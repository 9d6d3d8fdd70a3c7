"""The requests that a simulation serves."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from opperf_ml.core import arguments
from opperf_ml.core.errors import UsageError
from opperf_ml.core.fields import LARGEST_SIZE

GivenTable = Any  # A path or a DataFrame.
MOST_REQUESTS, MOST_CONCURRENCY = 1_000_000, 10_000
_ROUNDS, _POISSON_REQUESTS = 4, 1000  # By default: requests for each one in flight, or in all.


@dataclass(frozen=True)
class Traffic:
    """One entry for each request, in the order of arrival."""

    arrival_us: np.ndarray  # In a closed loop, infinite until an earlier request ends.
    input_tokens: np.ndarray
    output_tokens: np.ndarray
    concurrency: int = 0  # Of a closed loop.

    @classmethod
    def of(
        cls,
        concurrency: Any,
        rate: Any,
        arrivals: Any,
        input_tokens: Any,
        output_tokens: Any,
        requests: Any,
        seed: Any,
    ) -> "Traffic":
        if sum(each is not None for each in (concurrency, rate, arrivals)) != 1:
            raise UsageError(
                "give the load as exactly one of `concurrency=`, `rate=` and `arrivals=`"
            )
        if arrivals is not None:
            if (input_tokens, output_tokens, requests) != (None, None, None):
                raise UsageError(
                    "`arrivals=` holds the requests, so it takes no lengths and no `requests=`"
                )
            from opperf_ml.data.tables.arrivals import (
                read_arrivals,  # Prediction alone imports no file readers.
            )

            return cls(*read_arrivals(arrivals, MOST_REQUESTS))
        in_flight = (
            0
            if concurrency is None
            else arguments.whole("concurrency", concurrency, most=MOST_CONCURRENCY)
        )
        if input_tokens is None or output_tokens is None:
            raise UsageError("give each request's `input_tokens=` and `output_tokens=`")
        if requests is None:
            requests = _ROUNDS * in_flight if in_flight else _POISSON_REQUESTS
        count = arguments.whole("requests", requests, most=MOST_REQUESTS)
        inputs = np.full(
            count, arguments.whole("input_tokens", input_tokens, most=LARGEST_SIZE // 2)
        )
        outputs = np.full(
            count, arguments.whole("output_tokens", output_tokens, most=LARGEST_SIZE // 2)
        )
        if in_flight:
            return cls(
                np.where(np.arange(count) < in_flight, 0.0, np.inf), inputs, outputs, in_flight
            )
        rng = np.random.default_rng(arguments.whole("seed", seed, 0, arguments.LARGEST_SEED))
        return cls(
            rng.exponential(1e6 / arguments.positive("rate", rate), count).cumsum(), inputs, outputs
        )

    @property
    def is_in_step(self) -> bool:
        """Whether replicas that each serve such a load take the same steps at the same time."""
        return bool(self.concurrency) and not np.ptp(self.output_tokens)

    def with_outputs_spread(self, spread: Any, seed: Any) -> "Traffic":
        """Answers of one length end together, and a closed loop then sends their successors in bursts."""
        if not spread:
            return self
        rng = np.random.default_rng([arguments.whole("seed", seed, 0, arguments.LARGEST_SEED), 1])
        changes = arguments.positive("output_spread", spread, most=1) * rng.uniform(
            -1, 1, len(self.output_tokens)
        )
        return replace(
            self, output_tokens=np.rint(self.output_tokens * (1 + changes)).clip(1).astype(np.int64)
        )
