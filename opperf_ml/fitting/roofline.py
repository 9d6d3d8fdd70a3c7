"""Fit the roofline's positive coefficients to log latency, with a robust loss and a weak prior."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import least_squares

from opperf_ml.bundle.roofline import CLIFF_FEATURE, HOST_POWER, Roofline
from opperf_ml.features import Description
from opperf_ml.ops import Family

NOISE = 0.04  # Log errors beyond this count linearly.
UNEXPECTED_WEIGHT = 0.02  # Prior for a term that is not expected to matter.
_MOST_ROWS = 2000
_LEVELLING_ROWS = (
    10  # With this many rows at one end, half of their offset from a fitted prior is believed.
)
_STEEPEST = 16.0
# Parameters are logarithms: the overlapped weights, the serial weights, then these.
_FLOOR, _LAUNCH, _HOST, _POWER, _CLIFF, _STEEPNESS = range(-6, 0)
_PRIOR_WIDTHS = (2.0, 2.0, 2.0, 0.7, 1.5, 0.5)
_OWN = [_FLOOR, _LAUNCH, _HOST, _CLIFF]  # What each timing has of its own, beside a level.
_OFFSET_WIDTHS = (0.2, 2.0, 2.0, 2.0, 1.5)  # Of that level, and of these.


def fit_roofline(
    family: Family,
    shapes: Description,
    latency_us: np.ndarray,
    prior: Roofline,
    *,
    starts: int = 6,
    prior_strength: float = 1.0,
) -> Roofline:
    """`prior_strength` scales the prior: above 1 for a prior that was itself fitted to measurements."""
    rng = np.random.default_rng(0)
    problem = _problem(family, shapes, latency_us, prior, prior_strength, rng)
    return problem.roofline(_solve(problem, starts, rng))


def fit_jointly(
    family: Family,
    timings: Sequence[tuple[Description, np.ndarray]],
    prior: Roofline,
    prior_strength: float = 1.0,
) -> list[Roofline]:
    """One roofline for each timing's shapes and latencies. They share the work terms' weights, and differ in level,
    fixed costs and the place of the cliff."""
    rng = np.random.default_rng(0)
    joint = _JointProblem([_problem(family, *each, prior, prior_strength, rng) for each in timings])
    found = _solve(joint, 4, rng)
    return [
        problem.roofline(own @ found)
        for problem, own in zip(joint.problems, joint.maps, strict=True)
    ]


def _problem(
    family: Family,
    shapes: Description,
    latency_us: np.ndarray,
    prior: Roofline,
    strength: float,
    rng: np.random.Generator,
) -> "_Problem":
    rows = rng.permutation(len(shapes))[:_MOST_ROWS]
    noise = NOISE * np.exp(
        shapes.features[:, [family.features.index(name) for name in family.noisy]].sum(axis=1)
    )
    return _Problem(shapes[rows], np.log(latency_us[rows]), prior, strength, noise[rows])


def _solve(
    problem: "_Problem | _JointProblem", starts: int, rng: np.random.Generator
) -> np.ndarray:
    settings = {"max_nfev": 50, "ftol": 1e-4, "x_scale": 1.0, "method": "lm"}
    guesses = (problem.guess(start, rng) for start in range(starts))
    fits = [
        least_squares(problem.residuals, guess, problem.jacobian, **settings) for guess in guesses
    ]
    return min(fits, key=lambda fit: fit.cost).x


class _Problem:
    def __init__(
        self,
        shapes: Description,
        log_us: np.ndarray,
        prior: Roofline,
        prior_strength: float,
        noise: np.ndarray,
    ) -> None:
        self.noise = noise
        self.shapes, self.log_us, self.gated = shapes, log_us, prior.gated
        weights = np.concatenate([prior.overlapped, prior.serial])
        expected = weights > 0
        scalars = [
            prior.floor_us,
            prior.launch_us,
            prior.host_us,
            prior.power - 1,
            np.exp(prior.cliff),
            prior.steepness,
        ]
        self.centre = np.log([*np.where(expected, weights, UNEXPECTED_WEIGHT), *scalars])
        self.stiffness = prior_strength / np.array([*np.where(expected, 1.0, 2.0), *_PRIOR_WIDTHS])
        # A chip may be far from its profile, or have none: move the prior to the data's level first.
        by_size = (log_us - np.log(self.roofline(self.centre).time_us(shapes)))[np.argsort(log_us)]
        third = -(-len(by_size) // 3)
        trust = 1.0 if prior_strength == 1 else third / (third + _LEVELLING_ROWS)
        self.centre[:_FLOOR] += trust * np.median(by_size[-third:])
        self.centre[_FLOOR:_POWER] += trust * np.median(by_size[:third])

    def guess(self, start: int, rng: np.random.Generator) -> np.ndarray:
        """The prior, then starts that try a host floor and cliffs at other places: the loss has several minima."""
        logs = self.centre.copy()
        if start:
            logs[:_FLOOR] += rng.normal(0, 0.5, len(logs[:_FLOOR]))
            logs[:_FLOOR] += np.tile(self.gated, 2) * 2
            logs[_CLIFF] += (0.0, -2.0, -1.0)[start % 3]
        if start % 2:
            logs[_HOST] = np.quantile(self.log_us, 0.1)
            logs[_FLOOR:_HOST] -= 0.5
        return logs

    def roofline(self, logs: np.ndarray) -> Roofline:
        logs = np.clip(logs, -25, 25)
        values = np.exp(logs)
        overlapped, serial = np.split(values[:_FLOOR], 2)
        floor_us, launch_us, host_us, power, _, steepness = map(float, values[_FLOOR:])
        power, steepness = min(1 + power, _STEEPEST), min(steepness, _STEEPEST)
        return Roofline(
            overlapped,
            serial,
            self.gated,
            floor_us,
            launch_us,
            host_us,
            power,
            float(logs[_CLIFF]),
            steepness,
        )

    def residuals(self, logs: np.ndarray) -> np.ndarray:
        error = (np.log(self.roofline(logs).time_us(self.shapes)) - self.log_us) / self.noise
        soft_l1 = error * np.sqrt(2 / (1 + np.sqrt(1 + error**2)))
        return np.concatenate([soft_l1, (logs - self.centre) * self.stiffness])

    def jacobian(self, logs: np.ndarray) -> np.ndarray:
        roof = self.roofline(logs)
        terms = roof.active_terms(self.shapes)
        scaled = np.column_stack([terms * roof.overlapped, np.full(len(terms), roof.floor_us)])
        largest = scaled.max(axis=1)
        powers = (scaled / largest[:, None]) ** roof.power
        total = powers.sum(axis=1)
        norm, shares = largest * total ** (1 / roof.power), powers / total[:, None]
        overlapped, serial = norm[:, None] * shares, terms * roof.serial
        entropy = -(shares * np.log(np.maximum(shares, 1e-300))).sum(axis=1)
        by_gate = (
            ((overlapped[:, :-1] + serial) @ roof.gated)
            * (1 - roof.gate(self.shapes))
            * roof.steepness
        )
        device_us = roof.launch_us + norm + serial.sum(axis=1)
        host_excess = (roof.host_us / device_us) ** HOST_POWER

        slopes = np.empty((len(terms), len(logs)))  # Of the device time at first.
        slopes[:, :_FLOOR] = np.hstack([overlapped[:, :-1], serial])
        slopes[:, _FLOOR] = overlapped[:, -1]
        slopes[:, _LAUNCH] = roof.launch_us
        slopes[:, _HOST] = host_excess * device_us
        slopes[:, _POWER] = (
            -norm * entropy * (roof.power - 1) / roof.power**2 * (roof.power < _STEEPEST)
        )
        slopes[:, _CLIFF] = -by_gate
        slopes[:, _STEEPNESS] = (
            by_gate
            * (self.shapes.features[:, CLIFF_FEATURE] - roof.cliff)
            * (roof.steepness < _STEEPEST)
        )
        error = (np.log(device_us) + np.log1p(host_excess) / HOST_POWER - self.log_us) / self.noise
        root = np.sqrt(1 + error**2)
        softening = np.sqrt((1 + root) / 2) / root
        slopes *= (softening / (self.noise * device_us * (1 + host_excess)))[:, None]
        return np.vstack([slopes, np.diag(self.stiffness)])


class _JointProblem:
    """The parameters are the first timing's, then each other timing's offsets from them."""

    def __init__(self, problems: list[_Problem]) -> None:
        self.problems, first = problems, problems[0]
        shared, each = len(first.centre), len(_OFFSET_WIDTHS)
        self.maps = [np.eye(shared, shared + each * (len(problems) - 1)) for _ in problems]
        for place, own in enumerate(self.maps[1:]):
            level = shared + each * place
            own[:_FLOOR, level] = 1
            own[_OWN, level + 1 + np.arange(len(_OWN))] = 1
        self._centre = np.pad(first.centre, (0, each * (len(problems) - 1)))
        self._stiffness = np.concatenate(
            [first.stiffness, np.tile(np.reciprocal(_OFFSET_WIDTHS), len(problems) - 1)]
        )

    def guess(self, start: int, rng: np.random.Generator) -> np.ndarray:
        first, *others = (problem.guess(start, rng) for problem in self.problems)
        return np.concatenate([first, *([0.0, *(other - first)[_OWN]] for other in others)])

    def residuals(self, logs: np.ndarray) -> np.ndarray:
        pairs = zip(self.problems, self.maps, strict=True)
        errors = [problem.residuals(own @ logs)[: len(problem.log_us)] for problem, own in pairs]
        return np.concatenate([*errors, (logs - self._centre) * self._stiffness])

    def jacobian(self, logs: np.ndarray) -> np.ndarray:
        pairs = zip(self.problems, self.maps, strict=True)
        slopes = [
            problem.jacobian(own @ logs)[: len(problem.log_us)] @ own for problem, own in pairs
        ]
        return np.vstack([*slopes, np.diag(self._stiffness)])
