"""Learning one kind of time, such as TTFT, from measured requests.

A measured time is taken as a gain on the replay's time, plus what the replay leaves out: a wait for
the request, and a wait for each token of its prompt. An extended Kalman filter follows these three
figures. It works on log errors, so that short times count as much as long ones.
"""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from opperf_ml.core.constants import assumed
from opperf_ml.step.correction.residuals import Residuals


class Terms(NamedTuple):
    """The three figures that are learned, or the doubt about each as a standard deviation."""

    log_gain: float = 0.0
    request_us: float = 0.0
    token_us: float = 0.0


TTFT_DOUBT = assumed(
    Terms(log_gain=0.5, request_us=20_000, token_us=5),
    "Before any TTFT is measured: the doubt about steps, the network and the front end.",
)
TPOT_DOUBT = assumed(
    Terms(log_gain=0.5), "Before any TPOT is measured: the doubt about steps and later arrivals."
)
_NOISE = assumed(0.2, "The usual log error of one request's time, which no correction removes.")
_DRIFT = assumed(5e-4, "Each request brings back this share of the first doubt, as a variance.")
_MOST_DEVIATIONS = assumed(2, "An error of more standard deviations counts as only this many.")
_NEW_LEVEL_RUN = assumed(5, "So many such errors in a row, on one side, mean a lasting change.")


@dataclass(frozen=True, eq=False)
class Learned:
    """What measured requests have shown of one kind of time. Learning makes a new one."""

    doubt: Terms  # Before the first request.
    terms: Terms = field(default_factory=Terms)
    covariance: np.ndarray | None = None
    residuals: Residuals = field(default_factory=Residuals)
    outliers: int = 0  # How many have come in a row. It is negative if they were too short.

    @property
    def gain(self) -> float:
        return math.exp(self.terms.log_gain)

    def time_us(self, replayed_us: float, prompt_tokens: int) -> float:
        terms = self.terms
        return self.gain * replayed_us + terms.request_us + terms.token_us * prompt_tokens

    def after(self, replayed_us: float, prompt_tokens: int, measured_us: float) -> "Learned":
        """The error is against today's terms, since many answers are out while it learns."""
        expected_us = self.time_us(replayed_us, prompt_tokens)
        error = math.log(measured_us / expected_us)
        slopes = np.array([self.gain * replayed_us, 1.0, prompt_tokens]) / expected_us
        covariance = self._covariance_now()
        leverage = covariance @ slopes
        variance = float(slopes @ leverage) + _NOISE**2
        limit = _MOST_DEVIATIONS * math.sqrt(variance)
        bounded_error = min(max(error, -limit), limit)
        log_gain, request_us, token_us = self.terms + leverage * bounded_error / variance
        return replace(
            self,
            terms=Terms(float(log_gain), max(float(request_us), 0.0), max(float(token_us), 0.0)),
            covariance=covariance - np.outer(leverage, leverage) / variance,
            residuals=self.residuals.after(measured_us / expected_us),
            outliers=self._outliers_after(error - bounded_error),
        )

    def _covariance_now(self) -> np.ndarray:
        first = np.diag(np.square(self.doubt))
        if self.covariance is None or abs(self.outliers) >= _NEW_LEVEL_RUN:
            return first
        return self.covariance + _DRIFT * (first - self.covariance)

    def _outliers_after(self, excess: float) -> int:
        side = int(np.sign(excess))
        return self.outliers + side if side * self.outliers > 0 else side
