"""A home that release 6e7dc00 made from made-up rows, and a program written against it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from damaged_stores import stored_rows

from tests.compatibility import released_program
from tests.compatibility.pins import FIXTURES, PACKAGE

HOME = FIXTURES / "home-6e7dc00"
RECORDED = json.loads((HOME / "answers.json").read_bytes())
# That release let a step get faster with one more request. Steps are now held near a rising curve
# over the tokens. Measured: they moved by 1.3% at most.
RECORDED |= {name: pytest.approx(RECORDED[name], rel=0.02) for name in ("steps", "corrected steps")}

NEW_FIELDS = 12
NEW_FEATURES = 3
RETIRED = '    retired_features=("m0", "n0", "k0"),\n'


def followed_by(anchor, line, count=1):
    """An edit that adds `count` numbered copies of a line after a piece of source."""
    return anchor, anchor + "".join(line.format(i=i) for i in range(count))


# A later release, in which GEMM gains terms, features, fields and a dtype, and collectives a kind.
# Each edit is the first place that holds some text, and what to put there instead.
GROWTH = {
    "core/dtypes.py": [
        followed_by('    "w8a16": Dtype(8, 16, "fp16"),\n', '    "w2a8": Dtype(2, 8, "int8"),\n'),
    ],
    "ops/gemm.py": [
        followed_by("blocked layout.\n", "    extra_{i}: float\n", NEW_FIELDS),
        followed_by('"nz"}),\n', '        Size("extra_{i}", 1, added=True),\n', NEW_FIELDS),
        followed_by("class Terms(NamedTuple):\n", "    unpacking_us: float\n"),
        followed_by(
            "return Terms(\n",
            "        unpacking_us=shape.extra_0 * shape.n * shape.k / chip.vector_rate,\n",
        ),
        ('"ideal_cube_us": Weight(0)', '"unpacking_us": Weight(0, 0.1)'),
        followed_by("    weight_over_l2: float\n", "    feature_{i}: float\n", NEW_FEATURES),
        followed_by(
            "return Features(\n", "        feature_{i}=shape.extra_{i} * shape.n,\n", NEW_FEATURES
        ),
        followed_by("    weights=_WEIGHTS,\n", RETIRED),
    ],
    "ops/grouped_gemm.py": [
        followed_by("        bias=0.0,\n", "        extra_{i}=1.0,\n", NEW_FIELDS),
        followed_by("    weights=gemm.FAMILY.weights,\n", RETIRED),
    ],
    "ops/collective.py": [("GRID_KINDS + MODEL_KINDS", '(*GRID_KINDS, *MODEL_KINDS, "broadcast")')],
}
GROWN_PROGRAM = """
import json, sys
from pathlib import Path
import pandas as pd
import opperf_ml.tracking.runs
from opperf_ml import Predictor, workflows
from opperf_ml.bundle.file import read_bundle
from tests.compatibility.released_program import answers

opperf_ml.tracking.runs.record = lambda *_, **__: None
home = sys.argv[1]
chip = "ascend-910b3"
report = {"before": answers(home)}

stored = pd.DataFrame(workflows.export("gemm", hardware=chip, home=home).table)
report["added again"] = workflows.import_files(stored, hardware=chip, home=home).added
report["trained on"] = workflows.evaluate("gemm", hardware=chip, data=stored, home=home).trained_on

new = stored[stored.dtype == "w8a8"].assign(dtype="w2a8", extra_11=[1, 2] * 20)
workflows.train("gemm", hardware=chip, data=new, trials=1, home=home)
adapted = workflows.train(
    "gemm", hardware="rack-8", data=stored, dtype="w8a8", base=chip, trials=1, home=home
)
layers = read_bundle(Path(adapted.model)).regimes["w8a8"].layers
report["adapted"] = [layer.formulas for layer in layers]
report["adapted error"] = adapted.mape_pct
report["after"] = answers(home)

predictor = Predictor(chip, home=home)
shape = {"m": 64, "n": 2048, "k": 2048}
changes = [{"dtype": "w2a8", "extra_11": 2}, {"extra_11": 1}, {"extra_11": 2}]
report["sources"] = [predictor.estimate("gemm", shape | change).source for change in changes]
print(json.dumps(report))
"""


def assert_holds(answer, recorded, place="answers"):
    """Later releases may add keys, but every recorded value stands."""
    if isinstance(recorded, dict):
        for name, value in recorded.items():
            assert_holds(answer[name], value, f"{place}/{name}")
    elif isinstance(recorded, list):
        assert len(answer) == len(recorded), place
        for index, value in enumerate(recorded):
            assert_holds(answer[index], value, f"{place}/{index}")
    elif isinstance(recorded, float):
        # Single-precision sums differ a little from one processor to another.
        assert answer == pytest.approx(recorded, rel=1e-4, abs=1e-4), place
    else:
        assert answer == recorded, place


@pytest.fixture
def old_home(tmp_path):
    return Path(shutil.copytree(HOME, tmp_path / "old"))


@pytest.fixture
def later_release(tmp_path):
    """A folder with a copy of the package that has had the edits of `GROWTH`."""
    package = tmp_path / "later" / "opperf_ml"
    shutil.copytree(PACKAGE, package, ignore=shutil.ignore_patterns("*.nb?"))
    for name, edits in GROWTH.items():
        source = (package / name).read_text()
        for old, new in edits:
            assert old in source, (name, old)
            source = source.replace(old, new, 1)
        (package / name).write_text(source)
    return package.parent


def test_the_released_program_gets_the_same_answers_and_only_upgrades_the_store(old_home):
    store = old_home / "measurements.sqlite"
    rows = stored_rows(store)
    assert_holds(released_program.answers(old_home), RECORDED)
    assert stored_rows(store) == rows
    for path in set(filter(Path.is_file, old_home.rglob("*"))) - {store}:
        assert path.read_bytes() == (HOME / path.relative_to(old_home)).read_bytes(), path


def test_the_old_home_answers_as_before_once_a_family_has_grown(old_home, later_release, tmp_path):
    search_path = os.pathsep.join([str(later_release), str(FIXTURES.parents[1])])
    process = subprocess.run(
        [sys.executable, "-c", GROWN_PROGRAM, old_home],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": search_path},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    report = json.loads(process.stdout)
    assert_holds(report["before"], RECORDED)
    without_models = {name: value for name, value in RECORDED.items() if name != "models"}
    assert_holds(report["after"], without_models)
    assert report["added again"] == 0
    assert report["trained on"] == 92
    assert report["sources"] == ["model", "model", "extrapolated"]
    assert ["unpacking_us" in terms for terms, _ in report["adapted"]] == [False, True]
    assert ["m0" in features for _, features in report["adapted"]] == [True, False]
    assert report["adapted error"] < 30
