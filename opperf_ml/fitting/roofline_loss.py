"""The least-squares problem behind a roofline, with its Jacobian.

The parameters are logarithms, which keeps the coefficients positive. In order, they are those of:

    each term's overlapped weight, then each term's serial weight,
    floor_us, launch_us, host_us, power - 1, exp(cliff), steepness

There is a residual for each row, which is its log error in units of its noise under a soft L1
loss. Then there is one for each parameter, which is its distance from the prior in units of the
prior's width.
"""

from typing import NamedTuple

import numpy as np

from opperf_ml.bundle.roofline import CLIFF_FEATURE, HOST_POWER, Roofline
from opperf_ml.core.constants import assumed, fitted
from opperf_ml.core.rounding import ceil_div
from opperf_ml.features import Description

# Places among the parameters. They count from the end, because families differ in their terms.
_FLOOR, _LAUNCH, _HOST, _POWER, _CLIFF, _STEEPNESS = range(-6, 0)
_WEIGHTS = slice(None, _FLOOR)
_SCALARS = slice(_FLOOR, None)
_DEVICE_FIXED_COSTS = slice(_FLOOR, _HOST)
_FIXED_COSTS = slice(_FLOOR, _POWER)
# What each timing of a joint roofline has for itself, beside a level for all of its weights.
_PER_TIMING = [_FLOOR, _LAUNCH, _HOST, _CLIFF]

UNEXPECTED_WEIGHT = fitted(
    0.02,
    "The prior weight of a work term that is not expected to matter, chosen while the method was "
    "developed on the public tables.",
)
_EXPECTED_WEIGHT_WIDTH = fitted(
    1.0,
    "The prior's width on the log weight of a term that is expected to matter, chosen while the "
    "method was developed on the public tables.",
)
_UNEXPECTED_WEIGHT_WIDTH = fitted(
    2.0,
    "The prior's width on the log weight of a term that is not expected to matter, chosen while "
    "the method was developed on the public tables.",
)
_SCALAR_WIDTHS = fitted(
    (2.0, 2.0, 2.0, 0.7, 1.5, 0.5),
    "The prior's log widths on the floor, launch cost, host time, power, cliff and steepness, "
    "chosen while the method was developed on the public tables.",
)
_OFFSET_WIDTHS = assumed(
    (0.2, 2.0, 2.0, 2.0, 1.5),
    "Two timing methods should agree on the level of the work to about 20%, while their floor, "
    "launch cost, host time and cliff are as free as in a roofline of their own.",
)
_LEVELLING_ROWS = assumed(
    10,
    "With ten rows at one end of the range, half of their offset from a prior that was itself "
    "fitted is believed.",
)
_STEEPEST = assumed(
    16.0, "At 16, the norm is already close to a maximum, and the cliff close to a step."
)
_LARGEST_LOG = 25

# How the starting points differ from the prior, in logarithms.
_WEIGHT_SCATTER = 0.5
_PAST_CLIFF_BOOST = 2
_CLIFF_SHIFTS = (0.0, -2.0, -1.0)
_FIXED_COST_CUT = 0.5
_HOST_QUANTILE = 0.1  # Of the measured times.


class RooflinePrior(NamedTuple):
    """The roofline that is expected before the rows are seen, and how firmly."""

    roofline: Roofline
    strength: float = 1.0  # Above 1 for a roofline that was itself fitted to measurements.


class _DeviceTime(NamedTuple):
    """The parts of each row's time on the device."""

    overlapped_us: np.ndarray  # [rows, terms + 1]: what each term, then the floor, adds to the norm
    serial_us: np.ndarray  # [rows, terms]
    norm_us: np.ndarray
    entropy: np.ndarray  # Of the terms' shares of the norm.
    total_us: np.ndarray


class RooflineLoss:
    """The residuals of one roofline on one set of rows."""

    def __init__(
        self, shapes: Description, log_us: np.ndarray, noise: np.ndarray, prior: RooflinePrior
    ) -> None:
        self._shapes = shapes
        self._log_us = log_us
        self._noise = noise
        self._gated = prior.roofline.gated
        self.centre, widths = _centre_and_widths(prior.roofline)
        self.stiffness = prior.strength / widths
        self._move_centre_to_the_rows(prior_was_fitted=prior.strength != 1)

    def _move_centre_to_the_rows(self, prior_was_fitted: bool) -> None:
        """A chip may be far from its profile, or have none, so the rows set the prior's level.

        The slowest third of the rows moves the weights, and the fastest third the fixed costs.
        """
        offsets = self._log_us - np.log(self.roofline(self.centre).time_us(self._shapes))
        fastest_first = offsets[np.argsort(self._log_us)]
        third = ceil_div(len(offsets), 3)
        trust = third / (third + _LEVELLING_ROWS) if prior_was_fitted else 1.0
        self.centre[_WEIGHTS] += trust * np.median(fastest_first[-third:])
        self.centre[_FIXED_COSTS] += trust * np.median(fastest_first[:third])

    def starting_point(self, number: int, rng: np.random.Generator) -> np.ndarray:
        """The first is the prior. The others move the cliff, and odd ones try a host floor."""
        logs = self.centre.copy()
        if number > 0:
            logs[_WEIGHTS] += rng.normal(0, _WEIGHT_SCATTER, len(logs[_WEIGHTS]))
            logs[_WEIGHTS] += np.tile(self._gated, 2) * _PAST_CLIFF_BOOST
            logs[_CLIFF] += _CLIFF_SHIFTS[number % len(_CLIFF_SHIFTS)]
        if number % 2 == 1:
            logs[_HOST] = np.quantile(self._log_us, _HOST_QUANTILE)
            logs[_DEVICE_FIXED_COSTS] -= _FIXED_COST_CUT
        return logs

    def roofline(self, logs: np.ndarray) -> Roofline:
        """The roofline that these parameters stand for."""
        logs = np.clip(logs, -_LARGEST_LOG, _LARGEST_LOG)
        values = np.exp(logs)
        overlapped, serial = np.split(values[_WEIGHTS], 2)
        floor_us, launch_us, host_us, power_above_one, _, steepness = map(float, values[_SCALARS])
        return Roofline(
            overlapped=overlapped,
            serial=serial,
            gated=self._gated,
            floor_us=floor_us,
            launch_us=launch_us,
            host_us=host_us,
            power=min(1 + power_above_one, _STEEPEST),
            cliff=float(logs[_CLIFF]),
            steepness=min(steepness, _STEEPEST),
        )

    def residuals(self, logs: np.ndarray) -> np.ndarray:
        return np.concatenate([self.row_residuals(logs), (logs - self.centre) * self.stiffness])

    def jacobian(self, logs: np.ndarray) -> np.ndarray:
        return np.vstack([self.row_jacobian(logs), np.diag(self.stiffness)])

    def row_residuals(self, logs: np.ndarray) -> np.ndarray:
        """Each row's error, softened so that its square is the soft L1 loss."""
        error = (np.log(self.roofline(logs).time_us(self._shapes)) - self._log_us) / self._noise
        return error * np.sqrt(2 / (1 + np.sqrt(1 + error**2)))

    def row_jacobian(self, logs: np.ndarray) -> np.ndarray:
        """The derivatives of `row_residuals`, as [rows, parameters], by the chain rule."""
        roofline = self.roofline(logs)
        device = _device_time(roofline, self._shapes)
        host_excess = (roofline.host_us / device.total_us) ** HOST_POWER
        slopes = _device_slopes(roofline, self._shapes, device)
        # The host floor lies outside the device's time. This slope has the same effect on the log.
        slopes[:, _HOST] = host_excess * device.total_us

        predicted_log_us = np.log(device.total_us) + np.log1p(host_excess) / HOST_POWER
        error = (predicted_log_us - self._log_us) / self._noise
        root = np.sqrt(1 + error**2)
        softening = np.sqrt((1 + root) / 2) / root
        slopes *= (softening / (self._noise * device.total_us * (1 + host_excess)))[:, None]
        return slopes


class JointLoss:
    """The residuals of several timings' rooflines, which share the weights of their terms.

    The parameters are the first timing's, then each other timing's offsets from them.
    """

    def __init__(self, losses: list[RooflineLoss]) -> None:
        first, *others = losses
        shared = len(first.centre)
        offset_stiffness = np.tile(np.reciprocal(_OFFSET_WIDTHS), len(others))
        self._losses = losses
        self._centre = np.pad(first.centre, (0, len(offset_stiffness)))
        self._stiffness = np.concatenate([first.stiffness, offset_stiffness])
        # Each matrix turns the joint parameters into those of one timing.
        self._selectors = [np.eye(shared, len(self._centre)) for _ in losses]
        for number, selector in enumerate(self._selectors[1:]):
            level = shared + len(_OFFSET_WIDTHS) * number
            selector[_WEIGHTS, level] = 1
            selector[_PER_TIMING, level + 1 + np.arange(len(_PER_TIMING))] = 1

    def starting_point(self, number: int, rng: np.random.Generator) -> np.ndarray:
        first, *others = (loss.starting_point(number, rng) for loss in self._losses)
        level = 0.0
        offsets = [[level, *(other - first)[_PER_TIMING]] for other in others]
        return np.concatenate([first, *offsets])

    def rooflines(self, logs: np.ndarray) -> list[Roofline]:
        return [loss.roofline(selector @ logs) for loss, selector in self._timings()]

    def residuals(self, logs: np.ndarray) -> np.ndarray:
        errors = [loss.row_residuals(selector @ logs) for loss, selector in self._timings()]
        return np.concatenate([*errors, (logs - self._centre) * self._stiffness])

    def jacobian(self, logs: np.ndarray) -> np.ndarray:
        slopes = [
            loss.row_jacobian(selector @ logs) @ selector for loss, selector in self._timings()
        ]
        return np.vstack([*slopes, np.diag(self._stiffness)])

    def _timings(self) -> list[tuple[RooflineLoss, np.ndarray]]:
        return list(zip(self._losses, self._selectors, strict=True))


def _centre_and_widths(prior: Roofline) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the standard deviation of each parameter's Gaussian prior."""
    weights = np.concatenate([prior.overlapped, prior.serial])
    is_expected = weights > 0
    scalars = [
        prior.floor_us,
        prior.launch_us,
        prior.host_us,
        prior.power - 1,
        np.exp(prior.cliff),
        prior.steepness,
    ]
    centre = np.log([*np.where(is_expected, weights, UNEXPECTED_WEIGHT), *scalars])
    weight_widths = np.where(is_expected, _EXPECTED_WEIGHT_WIDTH, _UNEXPECTED_WEIGHT_WIDTH)
    return centre, np.array([*weight_widths, *_SCALAR_WIDTHS])


def _device_time(roofline: Roofline, shapes: Description) -> _DeviceTime:
    terms = roofline.active_terms(shapes)
    scaled = np.column_stack([terms * roofline.overlapped, np.full(len(terms), roofline.floor_us)])
    largest = scaled.max(axis=1)
    powers = (scaled / largest[:, None]) ** roofline.power
    power_sum = powers.sum(axis=1)
    norm_us = largest * power_sum ** (1 / roofline.power)
    shares = powers / power_sum[:, None]
    serial_us = terms * roofline.serial
    return _DeviceTime(
        overlapped_us=norm_us[:, None] * shares,
        serial_us=serial_us,
        norm_us=norm_us,
        entropy=-(shares * np.log(np.maximum(shares, 1e-300))).sum(axis=1),
        total_us=roofline.launch_us + norm_us + serial_us.sum(axis=1),
    )


def _device_slopes(roofline: Roofline, shapes: Description, device: _DeviceTime) -> np.ndarray:
    """The derivative of each row's device time by each parameter. A capped one has none."""
    terms_us = device.overlapped_us[:, :-1]
    floor_us = device.overlapped_us[:, -1]
    gated_us = (terms_us + device.serial_us) @ roofline.gated
    by_position = gated_us * (1 - roofline.gate(shapes)) * roofline.steepness
    by_weights = np.hstack([terms_us, device.serial_us])

    slopes = np.zeros((len(shapes), by_weights.shape[1] + len(_SCALAR_WIDTHS)))
    slopes[:, _WEIGHTS] = by_weights
    slopes[:, _FLOOR] = floor_us
    slopes[:, _LAUNCH] = roofline.launch_us
    slopes[:, _CLIFF] = -by_position
    if roofline.power < _STEEPEST:
        power = roofline.power
        slopes[:, _POWER] = -device.norm_us * device.entropy * (power - 1) / power**2
    if roofline.steepness < _STEEPEST:
        slopes[:, _STEEPNESS] = by_position * (shapes.features[:, CLIFF_FEATURE] - roofline.cliff)
    return slopes
