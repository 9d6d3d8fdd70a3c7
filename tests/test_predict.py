"""`Predictor`, `predict` and `estimate`: what they take, what they refuse, and where they run."""

import doctest
import math
import multiprocessing
import pickle
import subprocess
import sys
import threading
import time
import warnings
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pandas as pd
import pytest

import opperf_ml
from opperf_ml import (
    HardwareError,
    Predictor,
    ShapeError,
    UnmeasuredError,
    UnmeasuredWarning,
    UsageError,
)
from opperf_ml.bundle.bundle import Bundle
from opperf_ml.bundle.directory import BundleDirectory
from opperf_ml.hardware import find_profile
from opperf_ml.query.bound_call import Binding

SHAPE = (128, 4096, 7168)
FIELDS = {"m": 128, "n": 4096, "k": 7168}


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    return Predictor("ascend-910b2", home=tmp_path_factory.mktemp("empty"))


def install(home, training, hardware):
    bundle = Bundle(training.bundle.family, find_profile(hardware), training.bundle.regimes)
    BundleDirectory(home / "models").install(bundle)


def output_of_python(code):
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout.strip()


def test_the_examples_in_the_docstrings_run():
    # The package's attribute `predict` is the function, and not its module.
    outcome = doctest.testmod(sys.modules["opperf_ml.predict"])
    assert outcome.attempted > 0
    assert outcome.failed == 0


def test_every_way_of_giving_a_shape_agrees(shipped):
    ways = [
        list(SHAPE),
        np.array(SHAPE),
        (128.0, np.int32(4096), "7168"),
        FIELDS,
        {**FIELDS, "dtype": "BFloat16", "bias": None},
    ]
    assert {shipped.predict("GEMM", shape) for shape in ways} == {shipped.predict("gemm", SHAPE)}


def test_a_tuple_that_compiled_code_reads_agrees_with_every_other_kind(shipped):
    shipped.predict("gemm", SHAPE)  # After this, plain tuples go straight to compiled code.
    named = namedtuple("Named", FIELDS)(*SHAPE)
    ways = [SHAPE, named, tuple(np.array(SHAPE)), tuple(map(float, SHAPE))]
    expected_us = shipped.estimate("gemm", SHAPE).predicted_us
    assert {shipped.predict("gemm", shape) for shape in ways} == {expected_us}
    for wrong in [(), SHAPE[:2], (*SHAPE, 1), SHAPE * 3, SHAPE * 1000, (2**64 + 128, 4096, 7168)]:
        with pytest.raises(ShapeError):
            shipped.predict("gemm", wrong)


def test_a_kinds_code_does_not_stand_for_its_name(shipped):
    shipped.predict("collective", ("all_reduce", 4096, 8))
    with pytest.raises(ShapeError, match="kind is 0"):
        shipped.predict("collective", (0, 4096, 8))


@pytest.mark.parametrize(
    "m",
    [
        0,
        -1,
        1.5,
        math.nan,
        math.inf,
        10**7 + 1,
        pytest.param(10**400, id="huge"),
        True,
        "many",
        None,
        [1],
    ],
)
def test_a_bad_size_is_refused_by_name_on_every_path(shipped, m):
    calls = [
        lambda: shipped.predict("gemm", (m, 4096, 7168)),
        lambda: shipped.predict("gemm", {"m": m, "n": 4096, "k": 7168}),
        lambda: shipped.estimate("gemm", (m, 4096, 7168)),
        lambda: shipped.predict_many("gemm", {"m": pd.Series([m]), "n": 4096, "k": 7168}),
        lambda: shipped.bind("gemm", n=4096, k=7168)(m),
    ]
    for call in calls:
        with pytest.raises(ShapeError, match=r"\bm is"):
            call()


@pytest.mark.parametrize(
    ("op", "shape", "message"),
    [
        ("gemn", SHAPE, "nearest: gemm"),
        ("gemm", (1, 2), r"takes \(m, n, k\)"),
        ("gemm", (1, 2, 3, 4), r"takes \(m, n, k\)"),
        ("gemm", {"m": 1, "n": 2, "k": 3, "dtpye": "bf16"}, "nearest: dtype"),
        ("gemm", {"m": 1, "n": 2, "k": 3, "dtype": "int4"}, "one of bf16"),
        ("attention", (1, 9, 8, 8, 8, 128), r"kv_len is 8; it must be at least q_len \(9\)"),
        ("attention", (1, 1, 8, 8, 3, 128), "divisor of heads"),
        ("elementwise", ("gelu", 1, 1), "kind is 'gelu'"),
        ("elementwise", (0, 1, 1), "kind is 0"),
    ],
)
def test_a_bad_shape_says_what_is_allowed(shipped, op, shape, message):
    shipped.predict("gemm", SHAPE)  # The quick path has then seen a good shape.
    with pytest.raises(ShapeError, match=message):
        shipped.predict(op, shape)


def test_a_misspelt_keyword_to_bind_is_a_shape_error_and_a_type_error(shipped):
    bound = shipped.bind("gemm", n=4096, k=7168)
    for call in (partial(shipped.bind, "gemm"), partial(bound, 128)):
        with pytest.raises(ShapeError, match="nearest: dtype") as misspelt:
            call(dtpye="bf16")
        assert isinstance(misspelt.value, TypeError)
        with pytest.raises(ShapeError, match="one of bf16") as bad_value:
            call(dtype="int4")
        assert not isinstance(bad_value.value, TypeError)


@pytest.mark.parametrize(("sizes", "named"), [((1, 2), {}), ((1,), {"m": 1}), ((1,), {"n": 8})])
def test_a_bound_function_takes_each_free_field_once(shipped, sizes, named):
    with pytest.raises(ShapeError, match=r"takes \(m\), each once"):
        shipped.bind("gemm", n=4096, k=7168)(*sizes, **named)


@pytest.mark.parametrize("quantile", [0, 1, 90, math.nan, "high"])
def test_a_bad_quantile_is_refused(shipped, quantile):
    with pytest.raises(UsageError, match="quantile"):
        shipped.predict("gemm", SHAPE, quantile=quantile)


def test_quantiles_rise_through_the_prediction(shipped):
    time_at = {
        quantile: shipped.predict("gemm", SHAPE, quantile=quantile)
        for quantile in (0.001, 0.05, 0.5, 0.9, 0.95, 0.999)
    }
    assert list(time_at.values()) == sorted(set(time_at.values()))
    answer = shipped.estimate("gemm", SHAPE)
    assert time_at[0.05] == pytest.approx(answer.low_us)
    assert time_at[0.5] == pytest.approx(answer.predicted_us)
    assert time_at[0.95] == pytest.approx(answer.high_us)
    assert shipped.bind("gemm", n=4096, k=7168, quantile=0.9)(128) == time_at[0.9]
    assert shipped.predict_many("gemm", FIELDS, quantile=0.9).tolist() == [time_at[0.9]]


def test_a_dataframe_with_blanks_and_other_columns(shipped):
    frame = pd.DataFrame(
        {
            "m": [1, 2, 3],
            "n": 512,
            "k": 512,
            "dtype": ["w8a8", None, "bf16"],
            "batch": [1, None, 4],
            "note": "x",
        }
    )
    rows = [{"m": 1, "dtype": "w8a8"}, {"m": 2}, {"m": 3, "batch": 4}]
    assert shipped.predict_many("gemm", frame).tolist() == [
        shipped.predict("gemm", {"n": 512, "k": 512, **row}) for row in rows
    ]
    assert shipped.predict_many("gemm", frame[:0]).shape == (0,)


@pytest.mark.parametrize(
    "titles", [("M", "Dtype", "trans_b"), (" m ", "DTYPE", "Trans B"), ("m", "d_type", "transB")]
)
def test_a_dataframes_titles_are_matched_as_a_files_are(shipped, titles):
    frame = pd.DataFrame([[9, "w8a8", True, 512, 512]], columns=[*titles, "n", "k"])
    shape = {"m": 9, "n": 512, "k": 512, "dtype": "w8a8", "trans_b": True}
    expected = [shipped.predict("gemm", shape)]
    assert shipped.predict_many("gemm", frame).tolist() == expected
    assert shipped.predict_many("gemm", frame.set_index(titles[1])).tolist() == expected
    with pytest.raises(ShapeError, match="several columns named k"):
        shipped.predict_many("gemm", frame.assign(K=1))


@pytest.mark.parametrize("backend", ["numpy_nullable", "pyarrow"])
def test_pandas_na_is_a_blank_in_every_kind_of_column(shipped, backend):
    optional = {"dtype": "w8a8", "batch": 4, "bias": True}
    sizes = {"m": 9, "n": 512, "k": 512}
    frame = pd.DataFrame([sizes | optional, sizes]).convert_dtypes(dtype_backend=backend)
    expected = [shipped.predict("gemm", sizes | optional), shipped.predict("gemm", sizes)]
    assert shipped.predict_many("gemm", frame).tolist() == expected
    assert shipped.predict("gemm", sizes | dict.fromkeys(optional, pd.NA)) == expected[1]
    with pytest.raises(ShapeError, match="m is"):
        shipped.predict("gemm", sizes | {"m": pd.NA})


def test_batches_name_the_bad_row_and_refuse_ragged_columns(shipped):
    sizes = np.ones(20_000, int)
    sizes[17_000] = 0
    with pytest.raises(ShapeError, match="row 17000: m is 0"):
        shipped.predict_many("gemm", {"m": sizes, "n": 1, "k": 1}, threads=2)
    with pytest.raises(ShapeError, match="equally long"):
        shipped.predict_many("gemm", {"m": [1, 2], "n": [1, 2, 3], "k": 1})


@pytest.mark.parametrize(
    ("chip", "op", "shape", "source"),
    [
        ("ascend-910b2", "gemm", SHAPE, "model"),
        ("ascend-910b2", "gemm", (128, 262_144, 7168), "extrapolated"),
        ("ascend-910b2", "gemm", {"m": 128, "n": 4096, "k": 7168, "bias": True}, "extrapolated"),
        ("ascend-910b2", "gemm", {"m": 128, "n": 4096, "k": 7168, "dtype": "fp16"}, "extrapolated"),
        ("ascend-910b2", "attention", (1, 512, 512, 32, 8, 128), "model"),
        ("ascend-910b2", "attention", (1, 512, 4096, 32, 8, 128), "extrapolated"),
        ("ascend-910b4", "gemm", SHAPE, "transferred"),
        ("ascend-910b2", "gemm", (128, 4096, 4097), "extrapolated"),
        ("ascend-910b2", "mla", (32, 1, 4096, 128), "model"),
        ("ascend-910b2", "attention", (8, 1, 4096, 16, 2, 256), "model"),
        ("ascend-910b2", "indexer", "deepseek-decode", "analytical"),
        ("ascend-950pr-9579", "moe", (64, 4096, 1024, 64, 8), "analytical"),
        ("ascend-950pr-9599", "attention", (1, 2048, 2048, 32, 8, 128), "transferred"),
        (
            "h100-sxm",
            "elementwise",
            {"kind": "softmax", "tokens": 9, "hidden": 4096, "dtype": "fp16"},
            "transferred",
        ),
        ("mi300x", "gemm", SHAPE, "analytical"),
    ],
)
def test_the_source_is_honest(chip, op, shape, source):
    assert Predictor(chip).estimate(op, shape).source == source


def test_intervals_widen_with_distance_from_the_data(shipped):
    answers = [shipped.estimate("gemm", (4096, n, 4096)) for n in (4096, 32_768, 262_144)]
    answers.append(Predictor("mi300x").estimate("gemm", (4096, 4096, 4096)))
    widths = [answer.high_us / answer.low_us for answer in answers]
    assert widths == sorted(set(widths))


def test_unmeasured_answers_warn_once_or_raise(monkeypatch):
    monkeypatch.setattr("opperf_ml.query.checks.warned", set())
    lenient = Predictor("ascend-910b4")
    strict = Predictor("ascend-910b4", strict=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            lenient.predict("gemm", SHAPE)
    (warning,) = caught
    assert warning.category is UnmeasuredWarning
    assert warning.filename == __file__
    with pytest.raises(ShapeError, match="m is 0"):  # Having warned must not skip this.
        lenient.predict("gemm", (0, 4096, 7168))
    for call in (
        strict.predict,
        strict.estimate,
        strict.predict_many,
        lambda op, _: strict.bind(op, n=1, k=1)(1),
    ):
        with pytest.raises(UnmeasuredError, match="transferred"):
            call("gemm", FIELDS)


def test_the_default_hardware(home, training, monkeypatch):
    install(home, training, "cpu")
    assert Predictor().hardware == "ascend-910b2"
    install(home, training, "ascend-910b3")
    assert Predictor().hardware == "ascend-910b3"
    install(home, training, "l40s")
    with pytest.raises(HardwareError, match="ascend-910b3, l40s"):
        Predictor()
    monkeypatch.setenv("OPPERF_ML_HARDWARE", "L40S")
    assert Predictor().hardware == "l40s"


def test_the_home_wins_regime_by_regime(home, training, shipped):
    install(home, training, "ascend-910b2")
    trained = Predictor("ascend-910b2")
    quantised = {**FIELDS, "dtype": "w8a8"}
    assert trained.predict("gemm", SHAPE) != shipped.predict("gemm", SHAPE)
    assert trained.estimate("gemm", quantised) == shipped.estimate("gemm", quantised)


def test_reload_while_other_threads_predict(home, training):
    predictor = Predictor("ascend-910b2")
    bound = predictor.bind("gemm", n=4096, k=7168)
    before = predictor.predict("gemm", SHAPE)
    stop = threading.Event()

    def keep_asking():
        seen = set()
        while not stop.is_set():
            seen.add(predictor.predict("gemm", SHAPE))
            seen.add(bound(128))
            seen.update(predictor.predict_many("gemm", {**FIELDS, "m": [128] * 99}))
        return seen

    with ThreadPoolExecutor(3) as pool:
        askers = [pool.submit(keep_asking) for _ in range(3)]
        try:
            install(home, training, "ascend-910b2")
            predictor.reload()
        finally:
            stop.set()
    after = Predictor("ascend-910b2").predict("gemm", SHAPE)
    assert bound(128) == predictor.predict("gemm", SHAPE) == after != before
    for asker in askers:
        assert asker.result() <= {before, after}


def test_a_failed_reload_keeps_the_loaded_models(home, training):
    install(home, training, "ascend-910b3")
    predictor = Predictor()
    before = predictor.predict("gemm", SHAPE)
    (home / "models" / "ascend-910b3" / "gemm.npz").write_bytes(b"half a file")
    with pytest.raises(opperf_ml.BundleError):
        predictor.reload()
    assert predictor.predict("gemm", SHAPE) == before


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_after_fork_and_after_pickling(shipped):
    context = multiprocessing.get_context("fork")
    answer = context.Value("d")
    child = context.Process(target=lambda: setattr(answer, "value", shipped.predict("gemm", SHAPE)))
    child.start()
    child.join()
    expected = shipped.predict("gemm", SHAPE)
    assert answer.value == expected
    assert pickle.loads(pickle.dumps(shipped)).predict("gemm", SHAPE) == expected


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("busy_with", ["reload", "bind"])
def test_a_child_forked_while_bindings_change_can_bind(monkeypatch, busy_with):
    predictor = Predictor("ascend-910b2")
    inside = threading.Event()
    tabulate = Binding.tabulate
    bound = predictor.bind("gemm", n=4096, k=7168)

    def slowly(self, loaded):
        inside.set()
        time.sleep(0.3)
        tabulate(self, loaded)

    def in_child():
        predictor.reload()
        sys.exit(predictor.bind("gemm", n=4096, k=7168)(128) != bound(128))

    monkeypatch.setattr(Binding, "tabulate", slowly)
    with ThreadPoolExecutor(1) as pool:
        if busy_with == "reload":
            pool.submit(predictor.reload)
        else:
            pool.submit(predictor.bind, "gemm", n=1, k=1)
        inside.wait()
        child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
        child.start()
    child.join(60)
    assert child.exitcode == 0


def test_prediction_is_a_quiet_guest():
    code = """
import sys, threading, warnings
import opperf_ml.predict
from numba.core import event
from opperf_ml import Predictor, predict
assert callable(predict)
warnings.simplefilter("ignore")
predictor = Predictor()
with event.install_recorder("numba:compile") as compiles:
    predictor.predict("gemm", (1, 2, 3), quantile=0.9)
    predictor.estimate("mla", "deepseek-mtp")
    predictor.bind("gemm", n=2, k=3)(1)
    predictor.predict_many("collective", {"kind": "all_reduce", "bytes": [1, 2], "ranks": 2})
heavy = {"pandas", "sklearn", "xgboost", "mlflow", "torch", "optuna", "ray", "filelock"}
print(len(compiles.buffer), threading.active_count(), heavy & set(sys.modules))
"""
    assert output_of_python(code) == "0 1 set()"


def test_compiling_needs_no_writable_folder():
    code = """
from pathlib import Path
from opperf_ml.compiled import cache
cache.cache_folders = lambda: [Path("/dev/null/cache")]
from opperf_ml.features import kernel
from opperf_ml.ops import FAMILIES
compiled = kernel(FAMILIES["collective"])
print(compiled.address > 0, compiled.cache_hits)
"""
    assert output_of_python(code) == "True 0"
