"""How much an interval widens for what a training's cross-validation cannot show.

A model's own errors say nothing of other teams, chips or dtypes, or of sizes outside its range.
Each such *cause* has an *amount*. That amount, times how far the cause applies to an answer, is a
*doubt*. Doubts add to the square of the answer's scale, which is a mean absolute log error.
"""

import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from opperf_ml.core.constants import assumed, fitted

# The amounts by cause. A key "VENDOR.CAUSE" overrides a cause on one vendor's chips, and a key
# "OP.NAME" overrides OUTSIDE for one field or one ranged feature.
Widening = Mapping[str, float]

# The causes for a shape that is unlike the measured ones.
OUTSIDE = "outside"  # For each unit of log distance outside the measured range.
GAP = "gap"  # For each unit of log distance from the nearest value of a coarse grid.
SETTING = "setting"  # For each flag or option that was never measured.
BRIDGE = "bridge"  # For a chunk, where only decodes and whole prompts were measured.
CONVERSION = "conversion"  # Times the square of the log change from measured to serving timing.

# The causes for a model that someone else measured.
TEAM = "team"
# Their launch cost is not yours. These three are multiplied by log(1 + FLOOR_US / time)^2.
LOWER_FLOOR = "lower floor"  # It widens the lower side of the interval.
HIGHER_FLOOR = "higher floor"  # It widens the upper side.
KERNEL_FLOOR = "kernel floor"  # It replaces both in serving timing, which has no host time.
FLOORS = (LOWER_FLOOR, HIGHER_FLOOR, KERNEL_FLOOR)

# The causes for a borrowed model, or for none.
TWIN = "twin"  # For a dtype that runs the same kernel, as bf16 does for fp16.
OTHER_DTYPE = "other dtype"
OTHER_KERNEL = "other kernel"
OTHER_CHIP = "other chip"  # For a chip of another generation.
CHIP_DISTANCE = "chip distance"  # For each unit of `donors.profile_distance`.
ANALYTICAL = "analytical"
NO_PROFILE = "no profile"  # In place of ANALYTICAL, where even the chip's rates are unknown.

_FITTED_AMOUNTS = fitted(
    "widening.json",
    "experiments/fit_widening.py fits the amounts in this file to the 5% and 95% quantiles, by "
    "leaving out whole values, ranges and sources of the public measurements.",
)
FITTED = Path(__file__).with_name(_FITTED_AMOUNTS)

FLOOR_US = assumed(
    20.0,
    "Launch costs are some tens of microseconds at most, so another team's matters to times near "
    "this one or below it.",
)
_TWIN_SCALE = assumed(
    0.03,
    "A bf16 model that answers for fp16, or the reverse, is taken to be off by this mean log "
    "error, since both run the same kernel; no public rows can test it.",
)
_BRIDGE_SCALE = assumed(
    0.12,
    "A chunk half-way between a measured decode and a measured whole prompt is taken to be off by "
    "this mean log error; no public rows can test it.",
)
_CONVERSION_SCALE = assumed(
    0.25,
    "The log change from measured to serving timing is taken to be off by this share of itself; no "
    "public rows can test it.",
)
_NO_PROFILE_SCALE = assumed(
    0.35,
    "An analytical answer for a chip whose rates are unknown is taken to be off by this mean log "
    "error; no public rows can test it.",
)
ASSUMED = {
    TWIN: _TWIN_SCALE**2,
    BRIDGE: _BRIDGE_SCALE**2,
    CONVERSION: _CONVERSION_SCALE**2,
    NO_PROFILE: _NO_PROFILE_SCALE**2,
}


@cache
def default_widening() -> Widening:
    """Return the fitted amounts together with the assumed ones."""
    return json.loads(FITTED.read_bytes()) | ASSUMED


def amount(amounts: Widening, vendor: str, cause: str) -> float:
    """Look up a cause's amount on a vendor's chips."""
    return amounts.get(f"{vendor}.{cause}", amounts.get(cause, 0.0))


def outside(amounts: Widening, op: str, name: str) -> float:
    """Look up the amount of OUTSIDE for one of an op's fields or ranged features."""
    return amounts.get(f"{op}.{name}", amounts.get(OUTSIDE, 0.0))
