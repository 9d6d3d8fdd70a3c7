"""How far an error may rise, or a coverage fall, before it counts as clearly worse.

The tests list the figures that were measured, and the margins are here. When a change improves a
figure, write the new one in, so that the gain is kept.
"""

import numpy as np

ERROR_MARGIN = 0.15  # A share of the recorded error...
LEAST_ERROR_MARGIN_PCT = 0.3  # ...or this many points, if that is more.
COVERAGE_MARGIN_PCT = 7
WIDTH_MARGIN = 0.3  # A share of the recorded width. Without it, a wider interval would always pass.


def mape_pct(predicted, measured):
    predicted = np.asarray(predicted, float)
    assert len(predicted) == len(measured) > 0
    assert np.all(np.isfinite(predicted) & (predicted > 0))
    return 100 * np.mean(np.abs(predicted / np.asarray(measured) - 1))


def coverage_pct(low, high, measured):
    measured = np.asarray(measured)
    return 100 * np.mean((np.asarray(low) <= measured) & (measured <= np.asarray(high)))


def assert_error_holds(found_pct, recorded_pct, margin=ERROR_MARGIN):
    limit_pct = recorded_pct + max(margin * recorded_pct, LEAST_ERROR_MARGIN_PCT)
    assert found_pct <= limit_pct, (
        f"the mean error is {found_pct:.1f}%; it was {recorded_pct}%, and may be {limit_pct:.1f}%"
    )


def assert_coverage_holds(found_pct, recorded_pct, margin_pct=COVERAGE_MARGIN_PCT):
    """A 90% interval that held more than 90% is free to come down to that."""
    limit_pct = min(recorded_pct, 90) - margin_pct
    assert found_pct >= limit_pct, (
        f"the interval holds {found_pct:.0f}%; it held {recorded_pct}%, and must hold {limit_pct}%"
    )


def assert_width_holds(low, high, predicted, recorded_pct):
    """The width is the median interval, as a percentage of the prediction."""
    found_pct = 100 * np.median((np.asarray(high) - np.asarray(low)) / np.asarray(predicted))
    limit_pct = (1 + WIDTH_MARGIN) * recorded_pct
    assert found_pct <= limit_pct, (
        f"the width is {found_pct:.0f}%; it was {recorded_pct}%, and may be {limit_pct:.0f}%"
    )
