"""A home that release 6e7dc00 made from made-up rows, and a program written against that release."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.compatibility import released_program
from tests.compatibility.pins import FIXTURES, PACKAGE

HOME = FIXTURES / "home-6e7dc00"
RECORDED = json.loads((HOME / "answers.json").read_bytes())
# That release let a step get faster with one more request. Steps are now held near a rising curve over the tokens.
# Measured: they moved by 1.3% at most.
RECORDED |= {name: pytest.approx(RECORDED[name], rel=0.02) for name in ("steps", "corrected steps")}

# A later release, in which GEMM gains terms, features, fields and a dtype, and collectives a kind.
MORE = range(12)
GROWTH = {
    "core/dtypes.py": [("}\n\nSPELLINGS", '    "w2a8": Dtype(2, 8, "int8"),\n}\n\nSPELLINGS')],
    "ops/gemm.py": [
        (
            "    weight_format: float\n",
            "    weight_format: float\n" + "".join(f"    extra_{i}: float\n" for i in MORE),
        ),
        (
            '"nz"}),\n',
            '"nz"}),\n' + "".join(f'        Size("extra_{i}", 1, added=True),\n' for i in MORE),
        ),
        ("class Terms(NamedTuple):\n", "class Terms(NamedTuple):\n    unpacking_us: float\n"),
        ("Terms(\n", "Terms(\n        unpacking_us=s.extra_0 * s.n * s.k / chip.vector_rate,\n"),
        ('        "ideal_cube_us": Weight(0),\n', '        "unpacking_us": Weight(0, 0.1),\n'),
        (
            "    m_loop: float\n",
            "    m_loop: float\n" + "".join(f"    feature_{i}: float\n" for i in range(3)),
        ),
        (
            "Features(\n",
            "Features(\n" + "".join(f"        feature_{i}=s.extra_{i} * s.n,\n" for i in range(3)),
        ),
        (
            "    all_features=Features._fields,\n",
            '    all_features=Features._fields,\n    retired_features=("m0", "n0", "k0"),\n',
        ),
    ],
    "ops/grouped_gemm.py": [
        ("1.0 if weight_nz else 0.0)", "1.0 if weight_nz else 0.0" + ", 1.0" * len(MORE) + ")"),
        ("    weights=", '    retired_features=("m0", "n0", "k0"),\n    weights='),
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

opperf_ml.tracking.runs.record = lambda *_: None
home, chip = sys.argv[1], "ascend-910b3"
found = {"before": answers(home)}
stored = pd.DataFrame(workflows.export("gemm", hardware=chip, home=home).table)
found["added again"] = workflows.import_files(stored, hardware=chip, home=home).added
new = stored[stored.dtype == "w8a8"].assign(dtype="w2a8", extra_11=[1, 2] * 20)
found["trained on"] = workflows.evaluate("gemm", hardware=chip, data=stored, home=home).trained_on
workflows.train("gemm", hardware=chip, data=new, trials=1, home=home)
adapted = workflows.train("gemm", hardware="rack-8", data=stored, dtype="w8a8", base=chip, trials=1, home=home)
found["adapted"] = [layer.formulas for layer in read_bundle(Path(adapted.model)).regimes["w8a8"].layers]
found["adapted error"] = adapted.mape_pct
found["after"] = answers(home)
shape = {"m": 64, "n": 2048, "k": 2048}
asked = [{"dtype": "w2a8", "extra_11": 2}, {"extra_11": 1}, {"extra_11": 2}]
found["sources"] = [Predictor(chip, home=home).estimate("gemm", shape | each).source for each in asked]
print(json.dumps(found))
"""


def assert_holds(found, recorded, place="answers"):
    """Later releases may add keys, but every recorded value stands."""
    if isinstance(recorded, dict):
        for name, value in recorded.items():
            assert_holds(found[name], value, f"{place}/{name}")
    elif isinstance(recorded, list):
        for index, (one, other) in enumerate(zip(found, recorded, strict=True)):
            assert_holds(one, other, f"{place}/{index}")
    else:  # Single-precision sums differ a little from one processor to another.
        assert found == (
            pytest.approx(recorded, rel=1e-4, abs=1e-4) if isinstance(recorded, float) else recorded
        ), place


@pytest.fixture
def old_home(tmp_path):
    return Path(shutil.copytree(HOME, tmp_path / "old"))


def test_the_released_program_gets_the_same_answers_and_changes_no_file(old_home):
    assert_holds(released_program.answers(old_home), RECORDED)
    files = [path.relative_to(old_home) for path in old_home.rglob("*") if path.is_file()]
    assert [
        name for name in files if (old_home / name).read_bytes() != (HOME / name).read_bytes()
    ] == []


def test_the_old_home_answers_as_before_once_a_family_has_grown(old_home, tmp_path):
    package = Path(
        shutil.copytree(
            PACKAGE, tmp_path / "later" / "opperf_ml", ignore=shutil.ignore_patterns("*.nb?")
        )
    )
    for name, changes in GROWTH.items():
        source = (package / name).read_text()
        for old, new in changes:
            assert old in source, (name, old)
            source = source.replace(old, new, 1)
        (package / name).write_text(source)
    paths = {"PYTHONPATH": os.pathsep.join([str(package.parent), str(FIXTURES.parents[1])])}
    command = [sys.executable, "-c", GROWN_PROGRAM, old_home]
    done = subprocess.run(
        command, cwd=tmp_path, env=os.environ | paths, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert_holds(found["before"], RECORDED)
    assert_holds(
        found["after"], {name: value for name, value in RECORDED.items() if name != "models"}
    )
    assert (found["added again"], found["trained on"]) == (0, 92)
    assert found["sources"] == ["model", "model", "extrapolated"]
    assert ["unpacking_us" in terms for terms, _ in found["adapted"]] == [False, True]
    assert ["m0" in features for _, features in found["adapted"]] == [True, False]
    assert found["adapted error"] < 30
