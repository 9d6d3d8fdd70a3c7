"""What `explain` leads with, the names that it defines, and the warning of an unmeasured op."""

import math
import shlex
from pathlib import Path

import pandas as pd
import pytest

from opperf_ml import Predictor, UnmeasuredError, cli, predict, workflows
from opperf_ml.core.home import Home
from opperf_ml.ops import FAMILIES
from opperf_ml.query.catalogue import Catalogue
from opperf_ml.workflows import explain
from opperf_ml.workflows._explain import names
from opperf_ml.workflows._trial_shapes import trial_times_us
from scripts import list_names
from tests.made_up import CHIP, gemm_rows, write_table

pytestmark = pytest.mark.filterwarnings("ignore::opperf_ml.UnmeasuredWarning")

SHAPES = {
    "gemm": (129, 4096, 7168),
    "grouped_gemm": (8, 15, 2048, 4096),
    "moe": (64, 4096, 1024, 64, 6),
    "attention": (20, 1, 3000, 16, 2, 128),
    "mla": "deepseek-decode",
    "indexer": "deepseek-decode",
    "sparse_attention": "deepseek-mtp",
    "linear_attention": (4, 1, 16, 32),
    "elementwise": ("rms_norm", 50, 4096),
    "collective": ("all_reduce", 2**20, 8),
}
DEFINITION = """
name = "blocked"
flops = "2 * m * n * k"
bytes = "2 * (m * k + k * n + m * n)"
tiles = "cdiv(m, block_m) * cdiv(n, 256)"
constraints = ["block_m <= m"]
[fields]
m = [1, 8192]
n = [256, 16384]
k = [256, 16384]
[variants]
block_m = [32, 64]
"""


def assert_is_whole(explanation):
    """The parts add up, the bound is the longest kind, and every name has a meaning."""
    kinds_us = {kind: sum(terms.values()) for kind, terms in explanation["parts_us"].items()}
    assert sum(kinds_us.values()) == pytest.approx(explanation["predicted_us"])
    del kinds_us["corrections"]
    assert explanation["bound"] == max(kinds_us, key=kinds_us.get)
    assert "other work" not in kinds_us
    meanings = explanation["meanings"]
    assert meanings["features"].keys() == explanation["features"].keys()
    assert meanings["terms"].keys() >= explanation["terms"].keys()
    assert all(all(section.values()) for section in meanings.values())
    return kinds_us


@pytest.mark.parametrize("op", SHAPES)
def test_the_parts_are_the_rooflines_and_every_name_is_defined(op):
    explanation = explain(op, SHAPES[op])
    kinds_us = assert_is_whole(explanation)
    assert sum(kinds_us.values()) == pytest.approx(explanation["roofline_us"])


def test_a_thin_product_is_bound_by_memory_and_a_square_one_is_not():
    thin = explain("gemm", (1, 16384, 8192), timing="serving")
    assert thin["bound"] == "memory traffic"
    assert thin["parts_us"]["the host"] == {"host": pytest.approx(0, abs=1e-6)}
    square = explain("gemm", (4096, 4096, 4096))
    assert square["bound"] in ("matrix arithmetic", "cache traffic")
    rates = square["rates"]
    assert rates["tflops"] == pytest.approx(2 * 4096**3 / square["predicted_us"] / 1e6)
    assert rates["gb_s"] == pytest.approx(6 * 4096**2 / square["predicted_us"] / 1e3)
    assert (round(rates["peak_tflops"]), rates["peak_gb_s"]) == (354, 1600)


@pytest.mark.parametrize("m", [126, 129])
def test_the_nearest_cliff_is_where_a_second_wave_starts(m):
    cliff = explain("gemm", (m, 4096, 7168))["cliff"]
    assert (cliff["field"], cliff["size"], cliff["changes"]["waves"]) == ("m", 128, [1, 2])
    assert cliff["above_us"] == pytest.approx(predict("gemm", (129, 4096, 7168)), rel=1e-4)


def test_invalid_shapes_nearby_hide_no_valid_ones_time():
    loaded = Catalogue(Home.find(None)).load(FAMILIES["attention"], CHIP)
    codes = loaded.family.encode([loaded.family.shape((1, 512, 512, 16, 2, 128), CHIP)] * 2)
    codes[0, loaded.family.names.index("kv_len")] = 511
    too_few_keys_us, whole_prompt_us = trial_times_us(loaded, codes)
    assert math.isnan(too_few_keys_us)
    assert whole_prompt_us > 0


def test_a_last_wave_leaves_cores_idle():
    use = explain("elementwise", ("add", 49, 4096))["core_use"]
    assert (use["tasks"], use["cores"], use["waves"]) == (49, 48, 2)
    assert use["idle_share"] == pytest.approx(47 / 96)


def test_the_nearest_rows_are_the_homes_or_else_the_shipped_models(tmp_path):
    shipped = explain("gemm", (129, 4096, 7168))["nearest"][0]
    assert (shipped["shape"]["m"], shipped["shape"]["k"], shipped["measured_us"]) == (
        128,
        7168,
        None,
    )

    rows = gemm_rows(40)
    workflows.import_files(write_table(tmp_path / "rows.csv", rows), hardware=CHIP.name)
    table = pd.DataFrame(workflows.export("gemm", hardware=CHIP.name).table).iloc[7]
    beside = (int(table.m), int(table.n), int(table.k) + 1)
    nearest = explain("gemm", beside, hardware=CHIP.name)["nearest"]
    assert len(nearest) == 3
    assert (nearest[0]["shape"]["k"], nearest[0]["measured_us"]) == (table.k, table.latency_us)


def test_the_largest_and_the_least_sizes_are_explained():
    for size in (1, 10_000_000):
        assert_is_whole(explain("gemm", (size, size, size)))


def test_an_op_of_ones_own_is_explained(tmp_path, run):
    (tmp_path / "blocked.toml").write_text(DEFINITION)
    workflows.define(tmp_path / "blocked.toml")
    shape = {"m": 70, "n": 6144, "k": 4096, "block_m": 64}
    explanation = explain("blocked", shape)
    assert_is_whole(explanation)
    assert explanation["core_use"]["tasks"] == 2 * 24
    assert explanation["core_use"]["padding_share"] == pytest.approx(1 - 70 / 128)
    assert "--kernel FILE:FUNCTION" in explanation["unmeasured"]
    assert explanation["should_run"]
    too_few_rows = run("explain", "--op", "blocked", "m=8", "n=8", "k=8", "block_m=32")
    assert "may not run" in too_few_rows.out
    fields = [f"{name}={value}" for name, value in shape.items()]
    assert "The fixed cost of each wave" in run("explain", "--op", "blocked", *fields, "--full").out


def test_the_command_leads_with_the_answer_and_keeps_the_tables_behind_a_flag(run):
    words = ["explain", "--op", "gemm", "m=129", "n=4096", "k=7168"]
    brief = run(*words).out
    assert brief.startswith(f"gemm on ascend-910b2 takes {predict('gemm', SHAPES['gemm']):.2f} us")
    assert "more than m=128" in brief
    assert "swizzle_count" not in brief
    assert names.TILING["swizzle_count"] in run(*words, "--full").out


def test_a_kind_of_cost_that_nearly_limits_is_named_too(run):
    fields = ["batch=8", "q_len=1", "kv_len=4097", "heads=32", "kv_heads=8", "head_dim=128"]
    assert "with memory traffic close behind" in run("explain", "--op", "attention", *fields).out
    tiny = run("explain", "--op", "gemm", "m=1", "n=1", "k=1", "--timing", "serving").out
    assert "It is bound by fixed costs.\nIt moves at least 0.000006 MB" in tiny


def test_the_page_of_names_is_current_and_has_every_family():
    page = list_names.PAGE.read_text(encoding="utf-8")
    assert page == list_names.page_text(), "run: python -m scripts.list_names"
    assert all(f"`{name}`" in page for family in FAMILIES.values() for name in family.all_features)
    assert "|  |" not in page


@pytest.mark.parametrize(
    ("op", "shape", "missing", "flags"),
    [
        (
            "gemm",
            {"m": 8, "n": 64, "k": 64, "dtype": ["bf16", "int8"]},
            "gemm in int8 is not measured on ascend-910b2 (only the dtype is missing: it has bf16,",
            {"dtype": "int8", "device": "npu:0"},
        ),
        (
            "elementwise",
            {"kind": "gating", "tokens": [8], "hidden": 64},
            "elementwise (gating) in bf16 is not measured",
            {"shapes": "SHAPES.csv", "dtype": None},
        ),
        (
            "collective",
            {"kind": "mc2", "bytes": [4096], "ranks": 8},
            "collective (mc2) is not measured",
            {"devices": "npu:0-7", "dtype": None},
        ),
        (
            "gemm",
            {"m": [8], "n": 64, "k": 64, "dtype": "w4a4"},
            "gemm in w4a4",
            {"data": ["TIMES.csv"], "device": None},
        ),
    ],
)
def test_an_unmeasured_op_names_what_is_missing_and_a_command(op, shape, missing, flags):
    with pytest.raises(UnmeasuredError) as refusal:
        Predictor(strict=True).predict_many(op, shape)
    (line,) = str(refusal.value).splitlines()
    assert line.startswith(missing)
    program, *words = shlex.split(line.partition("To measure it: ")[2])
    parsed = vars(cli._parser(words).parse_args(words))
    assert (program, words[0], parsed["op"]) == ("opperf-ml", "train", op)
    assert {name: parsed[name] for name in flags} == flags


def test_a_steps_parts_are_grouped_and_sorted(run):
    model = Path(__file__).parents[1] / "examples" / "small-model"
    _, table, _ = run("step", "--model", model, "--tp", 2, "8x1+1535").out.split("\n\n")
    groups = {}
    for line in table.splitlines()[1:]:
        time_us = next(float(word.replace(",", "")) for word in line.split() if "." in word)
        if not line.startswith(" "):
            parts_us = groups[time_us] = []
        else:
            parts_us.append(time_us)
    assert len(groups) == 4
    assert list(groups) == sorted(groups, reverse=True)
    for total_us, parts_us in groups.items():
        assert parts_us == sorted(parts_us, reverse=True)
        assert sum(parts_us) == pytest.approx(total_us, abs=0.5)
