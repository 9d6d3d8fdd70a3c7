"""Defining an op: its arithmetic, the faults of its file, and changing it."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from opperf_ml import DataError, ShapeError, UsageError, workflows
from opperf_ml.features import describe
from opperf_ml.hardware import find_profile
from opperf_ml.ops.defined.family import family_of
from opperf_ml.query import records
from opperf_ml.sampling import grid
from tests.own_op.tiled import CHIP, TILED, table

PROFILE = find_profile(CHIP)
TOML = """
name = "scale"
flops = "m * n"
bytes = "4 * m * n"

[fields]
m = [1, 512]
n = [64, 4096]

[variants]
block = [16, 32]
order = ["rows", "columns"]
"""
PYTHONS_OWN = {"cdiv": lambda a, b: -(-a // b), **vars(math)}


@pytest.mark.parametrize(
    "formula",
    [
        "m * n - m // 3 + n % 7 + m / 8",
        "cdiv(m, block_m) * block_m * max(n, 300, m) + min(m, n)",
        "m ** 2 + sqrt(n) + log2(n) + ceil(m / 5) + floor(n / 5) - -m",
        "m if 2 <= m < block_m or not n != 256 else n + (m > 7 and n >= 512)",
    ],
)
@given(m=st.integers(1, 4096), n=st.integers(256, 8192), block_m=st.sampled_from([16, 128]))
def test_arithmetic_is_pythons_both_plain_and_compiled(formula, m, n, block_m):
    family = family_of(TILED | {"flops": formula})
    shape = {"m": m, "n": n, "block_m": block_m, "block_n": 64}
    expected = pytest.approx(eval(formula, PYTHONS_OWN | shape))
    assert family.work(family.as_record(shape))[0] == expected
    assert describe(family, PROFILE, family.encode([shape])).flops[0] == expected


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ('"m * n"', "\"open('made', 'w')\"", "is not allowed"),
        ('"m * n"', '"m.real"', "is not allowed"),
        ('"m * n"', '"m * nn"', "'nn' is no field (nearest: n)"),
        ('"m * n"', '"m *"', "is not arithmetic"),
        ('"m * n"', '"m * order"', "order is a word"),
        ('"m * n"', '"9 ** 9 ** 9"', "flops is not finite"),
        ('"m * n"', '"n / (m - 1)"', "flops is not finite at m=1"),
        ('"m * n"', '"m - n"', "it must be from 0"),
        ('"m * n"', f'"{"m+" * 120}m"', "the limit is 200"),
        ('"m * n"', f'"{"(" * 600}m{")" * 600}"', "the limit is 1,000"),
        ('"scale"', '"gemm"', "is built in"),
        ('"scale"', '"../up"', "lower-case letters"),
        ("flops =", "flop =", "nearest: flops"),
        ("[1, 512]", "[512, 1]", "[least, greatest]"),
        ("[16, 32]", "[]", "must list 1 to 64"),
        ("[16, 32]", "[16, 16]", "twice"),
        ("block =", "m =", "need distinct names"),
        ("block =", "latency_us =", "has another use"),
        ("[fields]", "[fields", "not valid TOML"),
        ("[fields]", 'constraints = ["m > n * n"]\n[fields]', "no shape of the grid"),
        ("[fields]", 'constraints = ["m"]\n[fields]', "must be a comparison"),
        ("[variants]", '[variants]\ntiles = "m"', "move it above"),
        ("[variants]", f"#{' ' * 70_000}\n[variants]", "larger than the limit"),
    ],
    ids=lambda text: text[:24],
)
def test_a_bad_definition_gets_one_line_and_changes_nothing(
    old, new, complaint, run, tmp_path, home, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "op.toml").write_text(TOML.replace(old, new))
    outcome = run("define", "op.toml")
    assert outcome.status == 2
    assert complaint in outcome.err
    assert outcome.err.count("\n") == 1
    assert [path.name for path in tmp_path.iterdir()] == ["op.toml"]


def test_a_file_as_windows_saves_it_is_the_same_definition(run, tmp_path):
    path = tmp_path / "op.toml"
    path.write_text(TOML)
    first = run("define", path, "--json").json
    respaced = TOML.replace("m * n", "m*n").replace("[16, 32]", "[32, 16]")
    path.write_bytes(respaced.replace("\n", "\r\n").encode("utf-8-sig"))
    assert run("define", path, "--json").json == first
    assert (first["variants"], first["changed"]) == (4, [])


def test_the_largest_definition_fits_the_compiled_query():
    sizes = {f"size_{number}": [1, 64] for number in range(9)}
    words = {name: list("abcdefgh") for name in ("x", "y", "z")}
    family = family_of(
        {
            "name": "large",
            "flops": "*".join(sizes),
            "bytes": "size_0 + size_1 + size_2 + size_3",
            "tiles": "cdiv(size_0, 8)",
            "fields": sizes | {"dtype": ["bf16"]},
            "variants": words,
        }
    )
    assert len(family.fields) <= records.MOST_FIELDS
    assert len(family.all_terms) <= records.MOST_TERMS
    assert 2 + len(family.all_terms) + len(family.all_features) <= records.DESCRIPTION_SIZE


def test_the_grid_keeps_to_the_ranges_and_the_constraints():
    family = family_of(TILED | {"constraints": ["block_m <= m"]})
    m, n, block_m, _ = family.encode(grid.candidates(family, PROFILE, seed=0)).T
    assert (m.min(), m.max(), n.min(), n.max()) == (16, 4096, 256, 8192)
    assert (block_m <= m).all()
    assert np.mean(m % 2) > 0.05


def usable_rows():
    return {rows["op"]: rows["train"] for rows in workflows.status().measurements}.get("tiled", 0)


def test_a_changed_definition_sets_rows_aside_and_loses_none():
    workflows.define(TILED)
    count = workflows.import_files(table(3), op="tiled", hardware=CHIP).added

    changed = workflows.define(TILED | {"flops": "m * n"})
    assert (changed.changed, changed.rows_aside, usable_rows()) == (["flops"], count, 0)
    with pytest.raises(DataError, match="no measurements"):
        workflows.export()

    workflows.define(TILED)
    assert usable_rows() == count


def test_rows_are_carried_over_only_on_request_and_while_valid():
    workflows.define(TILED)
    count = workflows.import_files(table(3), op="tiled", hardware=CHIP).added
    with pytest.raises(UsageError, match="needs the same fields"):
        workflows.define(TILED | {"fields": TILED["fields"] | {"k": [1, 8]}}, keep_rows=True)

    fewer = TILED["variants"] | {"block_m": [16, 32]}
    assert workflows.define(TILED | {"variants": fewer}, keep_rows=True).rows_kept == count / 2
    assert usable_rows() == count / 2


def test_a_damaged_definition_stops_only_its_own_op(run, home):
    workflows.define(TILED)
    (home / "ops" / "tiled.json").write_text("{")
    assert "is damaged" in run("predict", "--op", "tiled", "m=1").err
    assert run("predict", "--op", "gemm", "m=1", "n=64", "k=64").status == 0
    assert workflows.define(TILED).op == "tiled"


def test_an_unknown_op_suggests_a_defined_one():
    workflows.define(TILED)
    with pytest.raises(ShapeError, match="nearest: tiled"):
        workflows.sweep("tild", {"m": range(1, 4)})


def test_an_autotuners_table_taken_as_gemm_is_warned_of(run, tmp_path):
    table(3, k=512, note="same").to_csv(tmp_path / "tuned.csv", index=False)
    printed = run("import", tmp_path / "tuned.csv", "--hardware", CHIP).out
    assert "ignored 3 columns: block_m, block_n, note" in printed
    assert "at 3 shapes, rows that count as repeats differ in block_m, block_n, and by" in printed


def test_repeats_that_agree_in_time_are_not_warned_of():
    imported = workflows.import_files(table(5, k=512).assign(latency_us=500.0), hardware=CHIP)
    assert (imported.ignored_columns, imported.false_repeats) == (["block_m", "block_n"], 0)


def test_a_table_with_the_variants_columns_is_taken_as_the_defined_op():
    workflows.define(TILED | {"fields": TILED["fields"] | {"k": [512, 512]}})
    rows = table(3, k=512)
    imported = workflows.import_files(rows, hardware=CHIP)
    assert (imported.shapes, imported.false_repeats) == ({"tiled": len(rows)}, 0)
    assert workflows.import_files(rows, hardware=CHIP, op="gemm").shapes == {"gemm": 3}
