"""Importing Ascend profiles, and turning the tensors of each CANN kernel into a shape."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opperf_ml.core.errors import DataError
from opperf_ml.hardware import find_profile
from opperf_ml.importers import read_measurements
from opperf_ml.importers.cann import kernels
from opperf_ml.importers.cann.tensors import Call, Tensor
from opperf_ml.importers.row_reader import Skipped
from opperf_ml.ops import FAMILIES

NZ_WEIGHT = {"formats": "ND;FRACTAL_NZ"}
ALL_NZ = {"formats": "FRACTAL_NZ;FRACTAL_NZ", "output_formats": "FRACTAL_NZ"}


@pytest.fixture
def profile(read, tensor_titles, tensor_cells):
    """Import a profile of one call. `more` holds any types and formats for `tensor_cells`."""

    def profile(kernel, inputs, outputs, more):
        header = ["Name", "Type", "Duration(us)", *tensor_titles]
        return read(
            [header, ["aclnnAny", kernel, "50.5\t", *tensor_cells(inputs, outputs, **more)]]
        )

    return profile


@pytest.mark.parametrize(
    ("kernel", "inputs", "outputs", "more", "expected"),
    [
        ("MatMulV2", "7,64;96,64", "7,96", {}, {}),
        ("MatMulV3", "7,64;64,96", "7,96", {}, {"trans_b": False}),
        ("MatMulV3", "64,7;64,96", "7,96", {}, {"trans_a": True, "trans_b": False}),
        (
            "MatMul",
            "7,64;96,64;96",
            "7,96",
            {"types": "FLOAT;FLOAT;FLOAT"},
            {"bias": True, "dtype": "fp32"},
        ),
        (
            "MatMulCommon",
            "7,64;96,64;;",
            "7,96",
            {"types": "FLOAT16;FLOAT16;DT_UNDEFINED;"},
            {"dtype": "fp16"},
        ),
        (
            "MatMulV2",
            "7,60;4,6,16,16",
            "7,90",
            NZ_WEIGHT,
            {"n": 90, "k": 60, "weight_format": "nz"},
        ),
        ("MatMulV2", "7,64;96,64", "7,96", NZ_WEIGHT, {"weight_format": "nz"}),
        ("MatMul", "4,1,16,16;4,6,16,16", "6,1,16,16", ALL_NZ, {"m": 16, "weight_format": "nz"}),
        (
            "QuantBatchMatmulV3",
            "7,64;3,4,16,32;96;;;7",
            "7,96",
            {"types": "INT8;INT8;FLOAT;;;FLOAT", **NZ_WEIGHT},
            {"dtype": "int8", "trans_b": False, "weight_format": "nz"},
        ),
        ("BatchMatMulV2", "2,5,7,64;2,5,64,96", "2,5,7,96", {}, {"batch": 10, "trans_b": False}),
        ("BatchMatMulV2", "5,7,64;96,64", "5,7,96", {}, {"m": 35}),
        ("TransposeBatchMatMul", "5,7,64;5,64,96", "7,5,96", {}, {"batch": 5, "trans_b": False}),
        ("TransposeBatchMatMul", "7,5,64;5,64,96", "7,5,96", {}, {"batch": 5, "trans_b": False}),
    ],
)
def test_products_become_gemm(profile, kernel, inputs, outputs, more, expected):
    (row,) = profile(kernel, inputs, outputs, more).rows
    linear = {
        "m": 7,
        "n": 96,
        "k": 64,
        "dtype": "bf16",
        "batch": 1,
        "trans_a": False,
        "trans_b": True,
        "bias": False,
        "weight_format": "nd",
    }
    assert row.shape == linear | expected
    assert row.latency_us == 50.5


def test_what_the_file_cannot_show_is_reported_as_assumed(profile):
    square = profile("MatMulV2", "7,64;64,64", "7,64", {})
    assert square.rows[0].shape["trans_b"]
    assert "transpose" in square.notes()[1]
    assert "padded size" in profile("MatMul", "4,1,16,16;4,6,16,16", "6,1,16,16", ALL_NZ).notes()[1]
    assert not profile("MatMulV2", "7,64;96,64", "7,96", {}).assumed


@pytest.mark.parametrize(
    ("kernel", "inputs", "outputs", "expected"),
    [
        ("Add", "3,5,80;3,5,80", "3,5,80", ("add", 15, 80)),
        ("MulAiCore", "3,5,4,80;3,5,4,80", "3,5,4,80", ("mul", 15, 320)),
        ("RmsNorm", "9,4,80;80", "9,4,80;9,4,1", ("rms_norm", 36, 80)),
        ("AddRmsNormBias", "9,80;9,80;80;", "9,80;9,1;9,80", ("add_rms_norm", 9, 80)),
        ("SwiGlu", "9,160", "9,80", ("swiglu", 9, 80)),
        ("RotaryPositionEmbedding", "2,9,4,64;1,9,1,64;1,9,1,64", "2,9,4,64", ("rope", 18, 256)),
        ("RotaryMul", "2,4,9,64;1,1,9,64;1,1,9,64", "2,4,9,64", ("rope", 18, 256)),
        ("InterleaveRope", "9,4,1,64;9,1,1,64;9,1,1,64", "9,4,1,64", ("rope", 9, 256)),
        (
            "ApplyRotaryPosEmb",
            "1,9,4,64;1,9,1,64;1,9,1,64;1,9,1,64",
            "1,9,4,64;1,9,1,64",
            ("rope", 9, 320),
        ),
        ("SoftmaxV2", "2,9,80", "2,9,80", ("softmax", 18, 80)),
        ("DynamicQuant", "9,80", "9,80;9", ("quant", 9, 80)),
        ("PadV3", "9,80;4;", "16,80", ("pad", 9, 80)),
    ],
)
def test_vector_kernels_become_elementwise(profile, kernel, inputs, outputs, expected):
    more = {"output_types": "INT8;FLOAT"} if "Quant" in kernel else {}
    (row,) = profile(kernel, inputs, outputs, more).rows
    assert tuple(row.shape.values()) == (*expected, "bf16")


@pytest.mark.parametrize(
    ("kernel", "inputs", "outputs", "more", "reason"),
    [
        ("Add", "9,80;80", "9,80", {}, "broadcast"),
        ("Mul", "9,80;", "9,80", {}, "scalar"),
        ("Add", "80;80", "80", {}, "flat tensor"),
        ("Add", "9,80;9,80", "9,80", {"types": "FLOAT;DT_BF16"}, "mixed"),
        ("Add", "5,1,16,16;5,1,16,16", "5,1,16,16", ALL_NZ, "layout"),
        ("RmsNorm", "0,80;80", "0,80", {}, "empty tensor"),
        ("RmsNormGrad", "9,80;9,80;9,1;80", "9,80;80", {}, "gradient"),
        ("SwiGlu", "18,80", "9,80", {}, "last axis"),
        ("PadV3", "9,80;4;", "9,96", {}, "multiple of 16"),
        ("BatchMatMulV2", "7,64;5,64,96", "5,7,96", {}, "broadcast"),
        ("MatMulV2", "7,64;96,32", "7,96", {}, "line 2: .* cannot give"),
        ("MatMulV2", "7,6x;96,64", "7,96", {}, "line 2: '7,6x'"),
        ("MatMulV2", "N/A", "N/A", {"types": "N/A"}, "ProfilerLevel.Level1"),
        ("FusedInferAttentionScore", "4,8,128;90,128,256;90,128,256", "4,8,128", {}, "KV lengths"),
        ("GroupedMatmul", "40,64;4,64,96", "40,96", {}, "tokens per expert"),
        ("hcom_allReduce_", "N/A", "N/A", {}, "ranks"),
        ("Gelu", "9,80", "9,80", {}, r"no op of ours matches the kernel\): Gelu 1"),
    ],
)
def test_nothing_is_guessed(profile, kernel, inputs, outputs, more, reason):
    with pytest.raises(DataError, match=reason):
        profile(kernel, inputs, outputs, more)


def test_repeated_calls_of_op_summary_merge_and_hf32_is_left_out(read, tensor_titles, tensor_cells):
    call = tensor_cells("7,64;96,64", "7,96", types="FLOAT;FLOAT")
    times = [(300, "NO"), (11, "NO"), (5, "YES"), (12, "NO"), (10, "NO"), ("N/A", "NO")]
    header = ["Op Name", "OP Type", "Task Duration(us)", "HF32 Eligible", *tensor_titles]
    reading = read([header, *(["x", "MatMulV2", *cells, *call] for cells in times)])
    assert [(row.latency_us, row.repeats, row.method) for row in reading.rows] == [
        (11.5, 4, "profiler")
    ]
    assert reading.skipped.total() == 1
    assert reading.unusable == 1


def test_a_profile_with_more_distinct_calls_than_are_remembered_loses_none(
    read, tensor_titles, tensor_cells, monkeypatch
):
    monkeypatch.setattr("opperf_ml.importers.tally._MOST_REMEMBERED_ROWS", 2)
    products = [["MatMulV2", 9, *tensor_cells(f"{m},64;96,64", f"{m},96")] for m in (1, 2, 3)]
    unknown = ["Gelu", 9, *tensor_cells("9,80", "9,80")]
    rows = [*products, unknown, unknown] * 3
    reading = read([["Type", "Duration(us)", *tensor_titles], *rows])
    assert {row.shape["m"]: row.repeats for row in reading.rows} == {1: 3, 2: 3, 3: 3}
    assert reading.skipped.total() == 6


def test_a_semicolon_profile_takes_its_decimal_mark_from_any_column(read):
    titles = (
        "Input Shapes;Input Data Types;Input Formats;Output Shapes;Output Data Types;Output Formats"
    )
    text = (
        f"Type;Duration(us);{titles};aiv_time(us)\nSwiGlu;3.120;9,160;FLOAT;ND;9,80;FLOAT;ND;0.5\n"
    )
    assert read(text).rows[0].latency_us == read(text.replace(".", ",")).rows[0].latency_us == 3.12


def test_the_two_files_of_one_run_give_the_same_rows(shared, chip):
    folder = shared / "data/raw/profiler/cann9"
    details, summary = (read_measurements([path], chip).rows for path in sorted(folder.iterdir()))
    assert details
    assert details == summary == read_measurements([folder], chip).rows


@pytest.mark.parametrize("run_name", ["llm-train", "cnn-910a"])
def test_every_row_of_a_real_profile_is_accounted_for(shared, run_name):
    path = shared / "data/raw/profiler" / run_name / "kernel_details.csv"
    reading = read_measurements([path], find_profile("ascend-910b3"))
    _header, *lines = path.read_text().splitlines()
    assert reading.taken.total() + reading.skipped.total() == len(lines)
    products = sum(
        ",MatMul" in line or ",BatchMatMul" in line
        for line in lines
        if "AI_CORE" in line or "MIX" in line
    )
    assert sum(row.repeats for row in reading.rows if row.op == "gemm") == products > 0


def test_a_level0_profile_gets_the_setting_that_records_shapes(shared, chip):
    with pytest.raises(DataError, match=r"profiler_level=ProfilerLevel\.Level1, aic_metrics="):
        read_measurements([shared / "data/raw/profiler/level0"], chip)


@given(
    st.sampled_from(sorted(kernels._CONVERTERS)),
    st.lists(
        st.lists(st.sampled_from([-1, 0, 1, 2, 16, 16, 32]), max_size=5), min_size=2, max_size=5
    ),
    st.sampled_from(["ND", "FRACTAL_NZ"]),
)
@settings(max_examples=400)
def test_any_tensors_give_a_valid_shape_or_a_reason(kernel, shapes, layout):
    output, *inputs = (Tensor(tuple(dims), "bf16", layout) for dims in shapes)
    try:
        case = kernels.kernel_case(kernel, [], lambda row: Call(inputs, [output]), "profiler")
    except (Skipped, DataError) as reason:
        assert str(reason)
    else:
        assert FAMILIES[case.op].shape(case.fields, find_profile("ascend-910b2"))["dtype"] == "bf16"
