"""A home that release aeba5ca made from made-up rows, a program for it, and its public surface.

In the home, the 910B3's GEMM has two timings, and rack-9's is adapted from it and was logged to
MLflow. The correction learned from the steps of the trace.
"""

import json
import shutil
from pathlib import Path

import pytest

from opperf_ml import Predictor, workflows
from tests.compatibility import released_program_aeba5ca as program
from tests.compatibility import surface

FIXTURES = Path(__file__).parents[1] / "fixtures"
HOME = FIXTURES / "home-aeba5ca"
ANSWERS = json.loads((HOME / "answers.json").read_bytes())
RELEASED = json.loads((FIXTURES / "surface-aeba5ca.json").read_bytes())
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD", "VAR_POSITIONAL")


def assert_values_hold(found, recorded, place):
    """Later releases may add keys, but every recorded value stands."""
    if isinstance(recorded, dict):
        for key, value in recorded.items():
            assert key in found, f"{place} has no {key}"
            assert_values_hold(found[key], value, f"{place}/{key}")
    elif isinstance(recorded, list):
        assert len(found) == len(recorded), place
        for index, value in enumerate(recorded):
            assert_values_hold(found[index], value, f"{place}/{index}")
    elif isinstance(recorded, float):
        # Single-precision sums differ a little from one processor to another.
        assert found == pytest.approx(recorded, rel=1e-4), place
    else:
        assert found == recorded, place


def assert_outline_holds(found, recorded, place):
    if isinstance(recorded, dict):
        assert isinstance(found, dict), place
        for key, value in recorded.items():
            assert key in found, f"{place} has no {key}"
            assert_outline_holds(found[key], value, f"{place}/{key}")
    elif isinstance(recorded, list):
        assert isinstance(found, list), place
        if recorded:
            assert found, f"{place} is empty"
            assert_outline_holds(found[0], recorded[0], f"{place}/0")
    elif recorded is not None:
        assert found == recorded, place


@pytest.mark.usefixtures("untracked")
@pytest.mark.parametrize("part", ANSWERS)
def test_the_released_program_gets_the_same_answers(part):
    found = program.answers(part, HOME)
    assert_values_hold(found["exact"], ANSWERS[part]["exact"], part)
    assert_outline_holds(found["outline"], ANSWERS[part]["outline"], part)


def test_reading_the_home_changes_no_file(tmp_path):
    home = Path(shutil.copytree(HOME, tmp_path / "old"))
    Predictor(program.CHIP, home=home).predict("gemm", program.GEMMS[0])
    workflows.status(home=home)
    for released in HOME.glob("models/*/*.npz"):
        assert (home / released.relative_to(HOME)).read_bytes() == released.read_bytes()


def test_every_released_name_is_still_public():
    assert set(RELEASED["names"]) <= surface.public_objects().keys()


def test_every_class_keeps_its_members():
    members = surface.members()
    for name, released in RELEASED["members"].items():
        assert set(released) <= set(members[name]), name


def test_every_error_is_still_caught_as_before():
    bases = surface.error_bases()
    for name, released in RELEASED["error_bases"].items():
        assert set(released) <= set(bases[name]), name


def positional_names(parameters):
    return [name for name, (kind, _) in parameters.items() if kind in POSITIONAL]


def takes_any_keyword(parameters):
    return any(kind == "VAR_KEYWORD" for kind, _ in parameters.values())


@pytest.mark.parametrize("name", RELEASED["signatures"])
def test_every_released_call_still_binds(name):
    """A keyword may move into or out of a `**keywords`: the released program passes each one."""
    released = RELEASED["signatures"][name]
    today = surface.signatures()[name]
    released_order = positional_names(released)
    assert positional_names(today)[: len(released_order)] == released_order

    for parameter, (kind, default) in released.items():
        if kind.startswith("VAR_"):
            continue
        if parameter not in today:
            assert takes_any_keyword(today), parameter
            continue
        kind_today, default_today = today[parameter]
        assert kind_today in (kind, "POSITIONAL_OR_KEYWORD"), parameter
        # A default may become None, so that a call can tell that it was not given.
        assert default == surface.REQUIRED or default_today in (default, "None"), parameter

    for parameter in today.keys() - released.keys():
        kind, default = today[parameter]
        assert kind.startswith("VAR_") or default != surface.REQUIRED, parameter


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_every_command_keeps_its_flags(command):
    today = surface.flags_of(*command.split())
    for flag, choices in RELEASED["flags"][command].items():
        assert flag in today
        if today[flag]:
            assert set(choices) <= set(today[flag]), flag
