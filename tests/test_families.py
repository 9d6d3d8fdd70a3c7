"""What must hold for every family, on every kind of chip."""

import math
from functools import cache

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from opperf_ml import Predictor, ShapeError
from opperf_ml.bundle.roofline import DERIVED_FEATURES
from opperf_ml.compiled import vectors
from opperf_ml.core.fields import Size
from opperf_ml.features import describe
from opperf_ml.hardware import find_profile
from opperf_ml.ops import FAMILIES
from opperf_ml.query import records as layout

pytestmark = pytest.mark.filterwarnings("ignore::opperf_ml.UnmeasuredWarning")

CHIPS = ("ascend-910b2", "ascend-910b4", "ascend-310p3", "h100-sxm", "a100-sxm", "mi300x", "cpu")
every_family = pytest.mark.parametrize("op", FAMILIES)


@cache
def predictor(chip):
    return Predictor(chip)


def values(field):
    least, most = field.codes
    if isinstance(field, Size):
        return st.one_of(
            st.integers(least, 130),
            st.integers(least, 20_000),
            st.integers(least, most),
            st.just(most),
        )
    return st.integers(least, most).map(field.decode)


@st.composite
def cases(draw, op):
    family, chip = FAMILIES[op], draw(st.sampled_from(CHIPS))
    required = {each.name: values(each) for each in family.fields if each.required}
    optional = {each.name: values(each) for each in family.fields if not each.required}
    shape = draw(st.fixed_dictionaries(required, optional=optional))
    for small, large in (
        ("q_len", "kv_len"),
        ("topk", "experts"),
        ("ep", "experts"),
        ("nodes", "ranks"),
    ):
        if small in shape and large in shape:
            shape[small] = min(shape[small], shape[large])
    if "kv_heads" in shape:
        shape["kv_heads"] = math.gcd(shape["heads"], shape["kv_heads"])
    if "key_heads" in shape:
        shape["key_heads"] = math.gcd(shape["value_heads"], shape["key_heads"])
    try:
        return chip, shape, family.shape(shape, find_profile(chip))
    except ShapeError:
        assume(False)


@every_family
@given(data=st.data())
def test_any_valid_shape_gets_one_positive_finite_answer(op, data):
    chip, given_shape, shape = data.draw(cases(op))
    family, served = FAMILIES[op], predictor(chip)
    answer = served.estimate(op, given_shape)
    assert 0 < answer.low_us <= answer.predicted_us <= answer.high_us < math.inf
    assert answer.low_us >= family.fastest_possible_us(shape, find_profile(chip)) * (1 - 1e-12)
    fixed = {name: value for name, value in given_shape.items() if name not in family.required[-2:]}
    others = [
        served.predict(op, given_shape),
        served.predict(op, shape),
        served.predict_many(op, {name: [value] * 2 for name, value in given_shape.items()})[1],
        served.bind(op, **fixed)(*(shape[name] for name in family.required[-2:])),
    ]
    assert others == pytest.approx([answer.predicted_us] * 4, rel=1e-9)
    assert served.predict(op, shape, quantile=0.95) == pytest.approx(answer.high_us)


@every_family
@pytest.mark.parametrize("chip", ["ascend-910b2", "h100-sxm"])
def test_a_bound_table_and_a_mixed_batch_agree_with_single_calls(op, chip):
    family, served = FAMILIES[op], predictor(chip)
    columns = family.grid(np.random.default_rng(0), 300)
    shapes = [
        dict(zip(columns, row, strict=True))
        for row in zip(*(each.tolist() for each in columns.values()), strict=True)
    ]
    shapes = [
        each
        for each in shapes
        if each.get("heads", 1) % each.get("kv_heads", 1) == 0 and each.get("ep", 1) <= 8
    ]
    batch = served.predict_many(op, {name: [each[name] for each in shapes] for name in columns})
    assert batch.tolist() == pytest.approx([served.predict(op, each) for each in shapes], rel=1e-9)
    fixed = {name: value for name, value in shapes[0].items() if name != family.sweep}
    bound = served.bind(op, **fixed)
    for size in (shapes[0][family.sweep] + step for step in (0, 1, 777, 100_000)):
        assert bound(size) == pytest.approx(
            served.predict(op, {**fixed, family.sweep: size}), rel=1e-9
        )


@every_family
@given(data=st.data())
def test_compiled_features_are_the_plain_python_ones(op, data):
    chip, _, shape = data.draw(cases(op))
    family, profile = FAMILIES[op], find_profile(chip)
    terms, features = family.describe(family.as_record(shape), profile.chip())
    described = describe(
        family, profile, family.encode([shape]), family.formulas._replace(terms=family.all_terms)
    )
    assert (terms._fields, features._fields) == (family.all_terms, family.all_features)
    assert min(terms) >= 0
    assert described.terms[0].tolist() == pytest.approx(list(terms), rel=1e-9)
    assert described.features[0].tolist() == pytest.approx(
        [math.log(getattr(features, name)) for name in family.features], abs=1e-5
    )
    assert family.regimes[described.regimes[0]] == family.regime(shape)


@every_family
def test_the_family_fits_the_engines_scratch_space(op):
    family = FAMILIES[op]
    assert family.record._fields == family.names
    assert family.weights.keys() <= set(family.all_terms) and set(family.retired_features) <= set(
        family.all_features
    )
    assert all(each.default is not None for each in family.fields if each.added)
    assert [each.added for each in family.fields] == sorted(each.added for each in family.fields)
    assert len(family.features) + len(DERIVED_FEATURES) <= layout.MOST_INPUTS == vectors.LANES


def test_sparse_attention_has_its_kink_at_top_k():
    times = [
        predictor("ascend-910b2").predict("sparse_attention", (64, 1, keys, 128))
        for keys in (512, 2048, 2400)
    ]
    assert times[1] > 2 * times[0]
    assert times[2] < 1.1 * times[1]


def test_moe_reads_only_the_experts_that_are_expected_to_be_active():
    moe = FAMILIES["moe"]
    moved = [moe.work(moe.record(tokens, 4096, 1024, 256, 8, 1, 0))[1] for tokens in (1, 1000)]
    expert_bytes = 3 * 4096 * 1024 * 2
    assert [each / expert_bytes for each in moved] == pytest.approx([8, 256], rel=0.02)


SHARED_STAGES = {"MLA prolog": (3.92, 122.6), "output projection": (8.05, 251.7)}
STAGES = {
    "dsa": {
        "indexer projections": (0.89, 27.9),
        "lightning indexer": (34.76, 536.9),
        "DSA attention": (18.25, 75.5),
    },
    "nsa": {
        "cache compression": (0.0, 0.1),
        "compressed attention": (36.50, 151.0),
        "block selection": (0.02, 67.1),
        "selected attention": (9.13, 37.7),
        "sliding window": (4.56, 18.9),
        "gated sum": (0.01, 16.8),
    },
}


@pytest.mark.parametrize("kind", STAGES)
def test_the_deepseek_presets_have_the_published_work(run, kind):
    decode, mtp = (
        run("explain", "--op", "sparse_attention", preset, f"kind={kind}", "--json").json
        for preset in ("deepseek-decode", "deepseek-mtp")
    )
    found = {
        each["name"]: (round(each["flops"] / 1e9, 2), round(each["bytes"] / 1e6, 1))
        for each in decode["stages"]
    }
    assert found == SHARED_STAGES | STAGES[kind]
    assert mtp["flops"] == pytest.approx(2 * decode["flops"], rel=1e-3)
