import copy
import json
import warnings
from functools import cache

import pytest

from opperf_ml import StepModel, UnmeasuredWarning
from tests.llm.configs import ARCHITECTURES, DENSE


@pytest.fixture(autouse=True)
def _quiet():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UnmeasuredWarning)
        yield


@pytest.fixture(scope="session")
def make(tmp_path_factory):
    """A step model that has observed nothing. Its tables are made once."""
    empty_home = tmp_path_factory.mktemp("home")

    @cache
    def loaded(name, hardware, tp, **options):
        return StepModel(ARCHITECTURES[name], hardware, tp, home=empty_home, **options)

    def make(name="dense", hardware="ascend-910b2", tp=2, **options):
        return copy.copy(loaded(name, hardware, tp, **options))

    return make


@pytest.fixture
def config_file(tmp_path):
    path = tmp_path / "config.json"
    path.write_text(json.dumps(DENSE))
    return path
