"""What must hold for every family, on every kind of chip."""

import math
from contextlib import suppress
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
from opperf_ml.ops.requests import REQUEST_FIELDS
from opperf_ml.query import records

pytestmark = pytest.mark.filterwarnings("ignore::opperf_ml.UnmeasuredWarning")

CHIPS = ("ascend-910b2", "ascend-910b4", "ascend-310p3", "h100-sxm", "a100-sxm", "mi300x", "cpu")
every_family = pytest.mark.parametrize("op", FAMILIES)


@cache
def predictor_of(chip):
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


# Pairs of fields that a rule ties together. Drawn apart, they would seldom make a valid shape.
AT_MOST = {"q_len": "kv_len", "topk": "experts", "ep": "experts", "nodes": "ranks"}
DIVIDES = {"kv_heads": "heads", "key_heads": "value_heads"}


@st.composite
def cases(draw, op):
    """Draw a chip, a shape as a caller might give it, and that shape with every field."""
    family = FAMILIES[op]
    chip = draw(st.sampled_from(CHIPS))
    required = {field.name: values(field) for field in family.fields if field.required}
    optional = {field.name: values(field) for field in family.fields if not field.required}
    shape = draw(st.fixed_dictionaries(required, optional=optional))
    for small, large in AT_MOST.items():
        if small in shape and large in shape:
            shape[small] = min(shape[small], shape[large])
    for divisor, multiple in DIVIDES.items():
        if divisor in shape and multiple in shape:
            shape[divisor] = math.gcd(shape[multiple], shape[divisor])
    try:
        return chip, shape, family.shape(shape, find_profile(chip))
    except ShapeError:
        assume(False)


def valid_grid_shapes(family, chip, draws):
    columns = family.grid(np.random.default_rng(0), draws)
    shapes = []
    for row in range(draws):
        shape = {name: column[row].item() for name, column in columns.items()}
        with suppress(ShapeError):
            family.shape(shape, find_profile(chip))
            shapes.append(shape)
    return shapes


@every_family
@given(data=st.data())
def test_any_valid_shape_gets_one_positive_finite_answer(op, data):
    chip, given_shape, shape = data.draw(cases(op))
    family = FAMILIES[op]
    predictor = predictor_of(chip)
    answer = predictor.estimate(op, given_shape)
    assert 0 < answer.low_us <= answer.predicted_us <= answer.high_us < math.inf
    assert answer.low_us >= family.fastest_possible_us(shape, find_profile(chip)) * (1 - 1e-12)
    free = family.required[-2:]
    fixed = {name: value for name, value in given_shape.items() if name not in free}
    two_rows = {name: [value] * 2 for name, value in given_shape.items()}
    by_other_calls = [
        predictor.predict(op, given_shape),
        predictor.predict(op, shape),
        predictor.predict_many(op, two_rows)[1],
        predictor.bind(op, **fixed)(*(shape[name] for name in free)),
    ]
    assert by_other_calls == pytest.approx([answer.predicted_us] * 4, rel=1e-9)
    assert predictor.predict(op, shape, quantile=0.95) == pytest.approx(answer.high_us)


@every_family
@pytest.mark.parametrize("chip", ["ascend-910b2", "h100-sxm"])
def test_a_bound_table_and_a_mixed_batch_agree_with_single_calls(op, chip):
    family = FAMILIES[op]
    predictor = predictor_of(chip)
    shapes = valid_grid_shapes(family, chip, draws=300)
    first = shapes[0]
    columns = {name: [shape[name] for shape in shapes] for name in first}
    singly = [predictor.predict(op, shape) for shape in shapes]
    assert predictor.predict_many(op, columns).tolist() == pytest.approx(singly, rel=1e-9)
    fixed = {name: value for name, value in first.items() if name != family.sweep}
    bound = predictor.bind(op, **fixed)
    for step in (0, 1, 777, 100_000):
        size = first[family.sweep] + step
        single = predictor.predict(op, fixed | {family.sweep: size})
        assert bound(size) == pytest.approx(single, rel=1e-9)


@every_family
@given(data=st.data())
def test_compiled_features_are_the_plain_python_ones(op, data):
    chip, _, shape = data.draw(cases(op))
    family = FAMILIES[op]
    profile = find_profile(chip)
    terms, features = family.describe(family.as_record(shape), profile.chip())
    assert terms._fields == family.all_terms
    assert features._fields == family.all_features
    assert min(terms) >= 0
    formulas = family.formulas._replace(terms=family.all_terms)
    compiled = describe(family, profile, family.encode([shape]), formulas)
    logarithms = [math.log(getattr(features, name)) for name in family.features]
    assert compiled.terms[0].tolist() == pytest.approx(list(terms), rel=1e-9)
    assert compiled.features[0].tolist() == pytest.approx(logarithms, abs=1e-5)
    assert family.regimes[compiled.regimes[0]] == family.regime(shape)


@every_family
def test_the_family_fits_the_scratch_space_of_a_query(op):
    inputs = len(FAMILIES[op].features) + len(DERIVED_FEATURES)
    assert inputs <= records.MOST_INPUTS == vectors.LANES


@every_family
def test_added_fields_come_last_and_have_defaults(op):
    fields = FAMILIES[op].fields
    added = [field.added for field in fields]
    assert added == sorted(added)
    assert all(field.default is not None for field in fields if field.added)


@every_family
def test_the_family_names_only_what_it_has(op):
    """A misspelt name would mostly be ignored in silence."""
    family = FAMILIES[op]
    assert family.record._fields == family.names
    assert {family.sweep, *family.tokens, *family.paddable} <= set(family.names)
    assert {rule.field for rule in family.rules} <= set(family.names)
    assert set(family.streamed) <= family.weights.keys() <= set(family.all_terms)
    assert set(family.retired_features) <= set(family.all_features)
    assert {*family.noisy, *family.ranged} <= set(family.features)
    assert set().union(*family.alike) <= set(family.variants)
    for by_variant in family.priors.values():
        assert by_variant.keys() <= {"", *family.variants}
        assert all(prior.weights.keys() <= family.weights.keys() for prior in by_variant.values())
    if family.chunked:
        assert family.fields[: len(REQUEST_FIELDS)] == REQUEST_FIELDS


@pytest.mark.parametrize(
    ("op", "shape", "count"),
    [
        ("gemm", {"m": 5, "n": 7, "k": 11, "batch": 2}, 2 * 7 * 11),
        ("grouped_gemm", (3, 5, 7, 11), 3 * 7 * 11),
        (
            "moe",
            {"tokens": 1, "hidden": 7, "intermediate": 11, "experts": 9, "topk": 1, "ep": 2},
            5 * 3 * 7 * 11,
        ),
        ("mla", (1, 1, 9, 8), 0),
    ],
)
def test_a_call_counts_the_weights_that_its_device_holds(op, shape, count):
    family = FAMILIES[op]
    assert family.weight_count(family.shape(shape, find_profile("h100-sxm"))) == count


def test_sparse_attention_has_its_kink_at_top_k():
    def time_us(keys):
        return predictor_of("ascend-910b2").predict("sparse_attention", (64, 1, keys, 128))

    assert time_us(2048) > 2 * time_us(512)
    assert time_us(2400) < 1.1 * time_us(2048)


@pytest.mark.parametrize(("tokens", "active_experts"), [(1, 8), (1000, 256)])
def test_moe_reads_only_the_experts_that_are_expected_to_be_active(tokens, active_experts):
    moe = FAMILIES["moe"]
    layer = moe.record(tokens, hidden=4096, intermediate=1024, experts=256, topk=8, ep=1, dtype=0)
    _, moved = moe.work(layer)
    expert_bytes = 3 * 4096 * 1024 * 2
    assert moved / expert_bytes == pytest.approx(active_experts, rel=0.02)


# Each stage's GFLOP and MB, for the preset deepseek-decode.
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
    def explained(preset):
        return run("explain", "--op", "sparse_attention", preset, f"kind={kind}", "--json").json

    decode = explained("deepseek-decode")
    stages = {
        stage["name"]: (round(stage["flops"] / 1e9, 2), round(stage["bytes"] / 1e6, 1))
        for stage in decode["stages"]
    }
    assert stages == SHARED_STAGES | STAGES[kind]
    assert explained("deepseek-mtp")["flops"] == pytest.approx(2 * decode["flops"], rel=1e-3)
