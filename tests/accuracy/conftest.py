import warnings

import pytest

from opperf_ml import UnmeasuredWarning


@pytest.fixture(autouse=True)
def _quiet():
    """Much of what is scored here is transferred from another chip, on purpose."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UnmeasuredWarning)
        yield
