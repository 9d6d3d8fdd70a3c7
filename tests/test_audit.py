"""`audit` on a server's profile: waiting, sizes that are not recorded, and a whole step."""

from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opperf_ml import DataError, StepModel, UsageError, predict
from opperf_ml.hardware import Hardware
from opperf_ml.importers import profile_calls
from opperf_ml.importers.cann.bounds import GivenSizes
from opperf_ml.workflows import audit, explain

pytestmark = pytest.mark.filterwarnings("ignore::opperf_ml.UnmeasuredWarning")

EXAMPLES = Path(__file__).parents[1] / "examples"
PROFILE = EXAMPLES / "decode_kernel_details.csv"
MODEL = EXAMPLES / "small-moe"
DURATION = "Duration(us)"
ATTENTION = "FusedInferAttentionScore"
DISPATCH = "MoeDistributeDispatchV2"
COMBINE = "MoeDistributeCombineV2"


@pytest.fixture
def decode():
    return pd.read_csv(PROFILE, keep_default_na=False)


def slowed(frame, kernel, factor):
    frame.loc[frame.Type == kernel, DURATION] *= factor
    return frame


def call(kernel, inputs, output="8", time_us=100.0):
    """A profile's row. `inputs` has a shape, or a shape and a dtype, by slot."""
    slots = [inputs.get(slot, ("", "DT_UNDEFINED")) for slot in range(max(inputs) + 1)]
    tensors = [(slot, "DT_BF16") if isinstance(slot, str) else slot for slot in slots]
    return {
        "Type": kernel,
        DURATION: time_us,
        "Input Shapes": ";".join(shape for shape, _ in tensors),
        "Input Data Types": ";".join(dtype for _, dtype in tensors),
        "Input Formats": "ND",
        "Output Shapes": output,
        "Output Data Types": "DT_BF16",
        "Output Formats": "ND",
    }


def read(rows, **given):
    frame = pd.DataFrame(rows)
    return profile_calls.read_profile_calls([frame], Hardware("any"), GivenSizes(**given))


def extremes_of(row, *names, before=(), **given):
    *_, calls = read([*before, row], **given).calls.values()
    return calls.op, [tuple(shape[name] for name in names) for shape in calls.extremes]


def test_a_servers_working_time_is_judged_and_its_waiting_is_apart(decode):
    audited = audit(PROFILE)
    waiting_us = 0.0
    for kernel in (DISPATCH, COMBINE):
        times_us = decode[DURATION][decode.Type == kernel]
        waiting_us += (times_us - times_us.min()).sum()
    assert audited.waiting_us == pytest.approx(waiting_us)
    assert audited.working_us == pytest.approx(decode[DURATION].sum() - waiting_us)
    assert audited.waiting[0].name == DISPATCH
    assert audited.judged_share >= 0.8
    assert not any(kernel.marked for kernel in audited.kernels)


@pytest.mark.parametrize("hardware", ["ascend-910b2", "ascend-910-9392"])
@pytest.mark.parametrize("kernel", [ATTENTION, "GroupedMatmul"])
def test_a_kernel_slowed_fourfold_comes_first(decode, kernel, hardware):
    assert audit(decode, hardware=hardware).kernels[0].name != kernel
    assert audit(slowed(decode, kernel, 4), hardware=hardware).kernels[0].name == kernel


@pytest.mark.parametrize(
    ("kernel", "option"),
    [(ATTENTION, {"context": 1300}), ("GroupedMatmul", {"expert_tokens": 15})],
)
def test_a_given_size_marks_what_the_range_would_allow(decode, kernel, option):
    slowed(decode, kernel, 1.8)
    assert not audit(decode).kernels[0].marked
    worst = audit(decode, **option).kernels[0]
    assert (worst.name, worst.marked, worst.open_fields) == (kernel, True, ())


def test_a_range_runs_between_the_predictions_for_what_the_tensors_allow():
    audited = audit(PROFILE)
    (attention,) = (kernel for kernel in audited.ranged if kernel.name == ATTENTION)
    for kv_len, time_us in ((1, attention.quickest_us), (64 * 128, attention.slowest_us)):
        shape = (20, 1, kv_len, 16, 2, 128)
        assert time_us == pytest.approx(predict("attention", shape, timing="serving"), rel=1e-4)
    assert 0.5 < audited.ranged_share < audited.judged_share


def test_what_is_not_judged_is_listed_by_time_with_its_reason(decode, run, tmp_path):
    others = [call("Cast", {0: "8"}, time_us=30.0)] * 2 + [call(ATTENTION, {0: "2,3,4,5"})]
    frame = pd.concat([decode, pd.DataFrame(others)])
    audited = audit(frame)
    assert [tuple(vars(kernel).values()) for kernel in audited.unjudged] == [
        (ATTENTION, 1, 100.0, "an unfamiliar tensor layout"),
        ("Cast", 2, 60.0, "no op of ours matches the kernel"),
    ]
    assert audited.judged_share == pytest.approx(1 - 160 / audited.working_us)

    frame.to_csv(tmp_path / "kernel_details.csv", index=False)
    text = run("audit", tmp_path).out
    assert "no op of ours matches" in text
    assert "kv_len=1..8192" in text
    assert run("audit", tmp_path, "--json").json["unjudged"][1]["calls"] == 2


def test_a_collective_of_unknown_size_waits_only_beyond_its_like():
    def layer(tokens, time_us):
        product = call("MatMulV2", {0: f"{tokens},64", 1: "32,64"}, f"{tokens},32")
        return [product, call("hcom_allReduce_", {0: ("N/A", "N/A")}, time_us=time_us)]

    rows = layer(8, 20.0) * 3 + layer(8, 9000.0) + layer(4096, 700.0) * 2
    audited = audit(pd.DataFrame(rows))
    assert audited.waiting_us == 9000 - 20
    assert audited.unjudged[0].time_us == 4 * 20 + 2 * 700


def test_a_dispatch_that_cannot_be_judged_still_has_its_waiting_apart(decode):
    audited = audit(decode.sort_values(DURATION, ascending=False))
    assert DISPATCH in [kernel.name for kernel in audited.unjudged]
    assert audited.working_us == pytest.approx(audit(decode).working_us, rel=0.01)


@pytest.mark.parametrize(("ep", "ranks"), [(1, 8), (4, 4), (8, 8)])
def test_a_dispatch_doubts_an_ep_that_its_tensors_do_not_fit(decode, ep, ranks):
    (calls,) = (calls for calls in read(decode, ep=ep).calls.values() if calls.name == DISPATCH)
    assert calls.extremes[0]["ranks"] == ranks
    assert ("Is `ep=` right?" in calls.assumed) == (ep != 8)


def test_a_lone_collective_works_no_longer_than_a_larger_one(shared):
    audited = audit(shared / "data/raw/profiler-db")
    times_us = {kernel.shape.get("bytes"): kernel.measured_us for kernel in audited.kernels}
    assert times_us[16_388_000] == times_us[67_125_248]  # The first took 88,751 us.
    assert audited.waiting_us > audited.working_us


def test_the_profiles_step_stands_beside_the_step_models(decode):
    two_steps = slowed(pd.concat([decode, decode], ignore_index=True), "GroupedMatmul", 4)
    options = {"hardware": "ascend-910-9392", "dp": 8, "ep": 8}
    audited = audit(two_steps, model=MODEL, context=1300, **options)
    step = audited.step
    assert step.steps == 2
    assert step.profile_us == pytest.approx(audited.working_us / 2)
    assert step.predicted_us == pytest.approx(StepModel(MODEL, **options).predict([(1, 1299)] * 20))
    assert step.parts[0].name == "experts"
    parts = {part.name: part for part in step.parts}
    qkv = decode["Input Shapes"].str.contains("2560,4096")
    assert parts["qkv projection"].profile_us == pytest.approx(decode[DURATION][qkv].sum())
    assert parts["LM head"].profile_us == 0
    assert audited.kernels[0].shape["m"] == 20 * 6 / 8
    assert not step.context_is_inferred


def test_without_a_context_the_step_says_that_attention_is_no_check(run):
    outcome = run("audit", PROFILE, "--model", MODEL, "--tp", 2, "--ep", 8)
    assert "context was inferred" in outcome.out
    assert "Are --model and --tp right?" in outcome.err


def test_a_profile_without_attention_gets_no_step(decode, caplog):
    assert audit(decode[decode.Type != ATTENTION], model=MODEL).step is None
    assert "no step is compared" in caplog.text


@pytest.mark.parametrize(
    ("option", "message"),
    [({"context": 0}, "context"), ({"expert_tokens": -1}, "expert_tokens"), ({"tp": 2}, "model")],
)
def test_a_bad_option_is_refused(option, message):
    with pytest.raises(UsageError, match=f"`{message}=`"):
        audit(PROFILE, **option)


def test_a_broken_row_is_named_and_the_rest_are_judged(decode, caplog):
    decode.loc[4, "Input Shapes"] = "20,x"
    (attention,) = (kernel for kernel in audit(decode).ranged if kernel.name == ATTENTION)
    assert attention.calls == 5
    assert "'20,x' is not a list of whole numbers" in caplog.text


def test_long_work_shows_progress(monkeypatch, run):
    monkeypatch.setattr(profile_calls, "_PROGRESS_ROWS", 50)
    assert "read 50 rows" in run("audit", PROFILE).err


def test_limits_and_paddings_of_many_shapes_are_those_of_each_alone():
    largest = (10_000_000, 16, 16)  # Its padding is too large to be a shape.
    sizes = [largest, (1, 512, 512), (128, 4096, 4097), (4096, 4096, 4096), (127, 4097, 8191)]
    rows = [call("MatMulV2", {0: f"{m},{k}", 1: f"{n},{k}"}, f"{m},{n}", 1e5) for m, n, k in sizes]
    together = audit(pd.DataFrame(rows)).kernels
    assert any(kernel.padded for kernel in together)
    for kernel in together:
        alone = explain("gemm", kernel.shape, timing="serving")
        assert (kernel.limited_by, kernel.bound) == (alone["limited_by"], alone["bound"])
        if kernel.padded:
            padded_us = predict("gemm", kernel.padded["shape"], timing="serving")
            assert kernel.padded["expected_us"] == pytest.approx(padded_us, rel=1e-4)


TABLE = ("4,10", "INT32")
LENGTHS = ("batch", "q_len", "kv_len")


@pytest.mark.parametrize(
    ("kernel", "inputs", "names", "expected"),
    [
        (  # A small cache limits the mean context more than the table does.
            ATTENTION,
            {0: "4,8,128", 1: "20,128,256", 14: TABLE},
            (*LENGTHS, "kv_heads"),
            ("attention", [(4, 1, 1, 2), (4, 1, 640, 2)]),
        ),
        (
            "PagedAttentionMaskNdKernel",
            {0: "8,8,128", 1: "99,128,4,128", 3: TABLE},
            (*LENGTHS, "kv_heads"),
            ("attention", [(4, 2, 2, 4), (4, 2, 1280, 4)]),
        ),
        (  # Whole prompts, with no cache.
            ATTENTION,
            {0: "3000,8,128", 1: "3000,2,128", 6: ("3", "INT64")},
            LENGTHS,
            ("attention", [(3, 1000, 1000), (1, 3000, 3000)]),
        ),
        (
            ATTENTION,
            {0: "4,16,1,512", 1: "99,1,128,512", 14: TABLE, 24: "4,16,1,64"},
            ("kv_len", "heads", "kv_lora_rank", "rope_dim"),
            ("mla", [(1, 16, 512, 64), (1280, 16, 512, 64)]),
        ),
        (
            "SparseFlashAttention",
            {0: "4,16,512", 1: "99,128,1,512", 3: ("4,1,1024", "INT32"), 4: TABLE},
            ("kv_len", "topk"),
            ("sparse_attention", [(1, 1024), (1280, 1024)]),
        ),
        (
            "GroupedMatmulSwigluQuant",
            {0: ("96,512", "INT8"), 1: ("4,8,32,16,32", "INT8")},
            ("groups", "m", "n", "k", "dtype"),
            ("grouped_gemm", [(1, 1, 256, 512, "int8"), (4, 24, 256, 512, "int8")]),
        ),
    ],
)
def test_the_tensors_bound_the_sizes(kernel, inputs, names, expected):
    assert extremes_of(call(kernel, inputs), *names) == expected


def test_a_context_applies_to_decodes_within_their_blocks_and_not_to_prompts():
    decodes = call(ATTENTION, {0: "4,8,128", 1: "99,128,256", 14: TABLE})
    assert extremes_of(decodes, "kv_len", context=700)[1] == [(700,)]
    assert extremes_of(decodes, "kv_len", context=9999)[1] == [(1280,)]
    mixed = call(ATTENTION, {0: "503,8,128", 1: "99,128,256", 14: TABLE})
    assert len(extremes_of(mixed, "kv_len", context=700)[1]) == 3


def test_even_routing_gives_a_device_its_share_of_a_gathered_buffer():
    gating = call("MoeGatingTopK", {0: "100,32"}, "100,8")
    product = call("GroupedMatmul", {0: "800,512", 1: "8,512,256"})
    assert extremes_of(product, "groups", "m", before=[gating], ep=4)[1] == [(8, 25)]


SHAPES = st.lists(st.sampled_from([-1, 0, 1, 2, 16, 128, 512]), max_size=5).map(
    lambda dims: ",".join(map(str, dims))
)
KERNELS = [ATTENTION, "LightningIndexer", "SparseFlashAttention", "GroupedMatmul", DISPATCH]
KERNELS += [COMBINE, "MoeGatingTopK", "MoeInitRoutingV3", "ScatterPaKvCache", "MatMulV2"]
KERNELS += ["split_qkv_rmsnorm_rope_kernel"]
CALLS = st.builds(
    call,
    st.sampled_from(KERNELS),
    st.fixed_dictionaries(
        {0: SHAPES, 1: SHAPES, 6: SHAPES, 14: st.tuples(SHAPES, st.just("INT32"))}
    ),
    st.lists(SHAPES, min_size=1, max_size=4).map(";".join),
)


@settings(max_examples=25)
@given(st.lists(CALLS, min_size=20, max_size=20), st.sampled_from([None, 4]))
def test_any_tensors_are_bounded_or_accounted_for(rows, ep):
    try:
        found = read(rows, ep=ep)
    except DataError as error:
        assert "no usable rows" in str(error)
        return
    judged = sum(len(calls.times_us) for calls in found.calls.values())
    unjudged = sum(map(len, found.unsized.values())) + found.reading.skipped.total()
    assert judged + unjudged + found.reading.unusable == len(rows)
    assert all(calls.times_us for calls in found.calls.values())
