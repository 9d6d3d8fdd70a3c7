"""How much an interval widens where the folds of a training say nothing.

Each cause adds to the square of a scale, which is a mean absolute log error. `experiments/fit_widening.py` fits the
amounts in widening.json, by leaving out whole values, ranges and sources of the public measurements.
"""

import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path

Widening = Mapping[str, float]

FITTED = Path(__file__).with_name("widening.json")

# "VENDOR.CAUSE" overrides a cause on one vendor's chips.
# "OP.FIELD" overrides OUTSIDE for one field, or one ranged feature.
# These two are per unit of log distance.
OUTSIDE, GAP = "outside", "gap"
SETTING = "setting"  # For each flag or option that was never measured.
# For a model that someone else measured.
TEAM = "team"
# Times log(1 + FLOOR_US / time)^2, each on one side of the interval: their launch cost is not yours.
LOWER_FLOOR, HIGHER_FLOOR = "lower floor", "higher floor"
KERNEL_FLOOR = "kernel floor"  # The same on both sides in serving timing, which has no host time.
FLOORS, FLOOR_US = (LOWER_FLOOR, HIGHER_FLOOR, KERNEL_FLOOR), 20.0
# For a borrowed model, or none.
OTHER_DTYPE, OTHER_KERNEL, OTHER_CHIP = "other dtype", "other kernel", "other chip"
CHIP_DISTANCE = "chip distance"  # Per unit of `profile_distance`.
ANALYTICAL = "analytical"
# No public measurements can test these, so they are assumed.
TWIN, BRIDGE, CONVERSION, NO_PROFILE = "twin", "bridge", "conversion", "no profile"
ASSUMED = {
    TWIN: 0.03**2,  # bf16 for fp16.
    BRIDGE: 0.12**2,  # Half-way between a decode and a whole prompt.
    CONVERSION: 0.25**2,  # Times the square of the log change from measured to serving timing.
    NO_PROFILE: 0.35**2,
}


@cache
def default_widening() -> Widening:
    return {**json.loads(FITTED.read_bytes()), **ASSUMED}


def amount(widening: Widening, vendor: str, cause: str) -> float:
    return widening.get(f"{vendor}.{cause}", widening.get(cause, 0.0))


def outside(widening: Widening, op: str, name: str) -> float:
    return widening.get(f"{op}.{name}", widening.get(OUTSIDE, 0.0))
