"""The tilers, against PpMatmul's reference vectors and CANN's published rules."""

import csv
import dataclasses
import doctest
import math

import pytest

from opperf_ml import ShapeError
from opperf_ml.core.fields import LARGEST_SIZE
from opperf_ml.features import describe
from opperf_ml.hardware import find_profile
from opperf_ml.ops import FAMILIES
from opperf_ml.tiling import PpTiling, pp_matmul, ppmatmul_call
from opperf_ml.tiling.attention import divide_attention, visible_pairs
from opperf_ml.tiling.cann import cann_buffering, cann_tiling, converted_bytes
from opperf_ml.tiling.gpu import gpu_tiling
from opperf_ml.tiling.matmul import Product

B2 = find_profile("ascend-910b2")


def product(m, n, k, element_bytes=2, trans_a=False, trans_b=True, nz=False):
    return Product(1.0, m, n, k, element_bytes, trans_a, trans_b, weight_nz=nz, bias=False)


@pytest.fixture
def vectors(shared):
    with open(shared / "reference" / "pp_matmul_vectors.csv") as file:
        return list(csv.DictReader(file))


def test_pp_matmul_is_exact_on_every_vector(vectors):
    outputs = [field.name for field in dataclasses.fields(PpTiling)]
    assert len(vectors) == 3000
    for vector in vectors:
        inputs = {name: value for name, value in vector.items() if name not in outputs}
        expected = {name: int(vector[name]) for name in outputs}
        assert dataclasses.asdict(pp_matmul(**inputs)) == expected, vector


def is_a_gemm_shape(vector):
    largest = max(int(vector[name]) for name in ("batch", "m", "n", "k"))
    return vector["mm_type"] != "with_bias" and largest <= LARGEST_SIZE


def test_the_compiled_features_hold_the_same_tiles(vectors):
    gemm = FAMILIES["gemm"]
    fields = ("batch", "m", "n", "k", "dtype", "trans_a", "trans_b")
    usable = list(filter(is_a_gemm_shape, vectors))
    assert len(usable) > 2000
    for vector in usable:
        chip = dataclasses.replace(
            B2,
            cores=int(vector["core_num"]),
            l2_mib=int(vector["l2_bytes"]) / 2**20,
            l0c_kib=int(vector["l0c_bytes"]) / 2**10,
        )
        shape = gemm.shape({name: vector[name] for name in fields}, chip)
        (logarithms,) = describe(gemm, chip, gemm.encode([shape])).features
        for name in ("m0", "n0", "k0"):
            side = math.exp(logarithms[gemm.features.index(name)])
            assert round(side) == int(vector[name]), vector


def test_pp_matmul_rebalances_a_single_row():
    tiling = pp_matmul(m=16, k=7168, n=4096, mm_type="ein_sum")
    assert (tiling.m0, tiling.n0, tiling.k0) == (16, 176, 512)
    assert tiling.block_dim == 24
    assert tiling.tiling_key == 10528


def test_the_example_of_pp_matmul_runs():
    results = doctest.testmod(ppmatmul_call)
    assert results.attempted > 0
    assert results.failed == 0


@pytest.mark.parametrize(
    "bad", [{"m": 0}, {"n": 16_000_000}, {"k": 2**31}, {"batch": 0}, {"dtype": "fp32"}]
)
def test_pp_matmul_refuses_what_the_reference_leaves_open(bad):
    with pytest.raises(ShapeError, match=next(iter(bad))):
        pp_matmul(**({"m": 1, "n": 1, "k": 1} | bad))


def test_cann_base_tile_and_l1_steps():
    problem = product(8192, 8192, 4096, trans_b=False)
    tiling = cann_tiling(problem, B2.chip())
    assert (tiling.tile_m, tiling.tile_n, tiling.tile_k) == (128, 256, 64)
    buffering = cann_buffering(problem, B2.chip(), tiling)
    assert (buffering.step_ka, buffering.step_kb) == (8, 4)
    transposed = cann_tiling(problem._replace(trans_a=True, trans_b=True), B2.chip())
    assert (transposed.tile_m, transposed.tile_n) == (256, 128)


def test_cann_splits_a_deep_k_unless_only_b_is_transposed():
    assert cann_tiling(product(128, 128, 16384, trans_b=False), B2.chip()).split_k == 24
    assert cann_tiling(product(128, 128, 16384), B2.chip()).split_k == 1


@pytest.mark.parametrize(
    ("k", "converted"),
    [(4096, False), (4100, True), (96, False), (192, False), (160, True), (65536, True)],
)
def test_the_alignment_cliff(k, converted):
    operand_bytes = (64 + 512) * k * 2
    assert converted_bytes(product(64, 512, k)) == (operand_bytes if converted else 0)


def test_an_nz_weight_needs_no_conversion():
    assert converted_bytes(product(64, 512, 4100, nz=True)) == 64 * 4100 * 2


def test_gpu_tiles_fit_the_lds_and_grow_with_the_problem():
    chip = find_profile("mi300x").chip()
    small = gpu_tiling(product(1, 8192, 8192), chip, chip.fp16_rate)
    large = gpu_tiling(product(8192, 8192, 8192), chip, chip.fp16_rate)
    assert small.tile_m == 16 < large.tile_m
    assert 2 * 2 * large.tile_k * (large.tile_m + large.tile_n) <= chip.l1_bytes


@pytest.mark.parametrize(
    ("q_len", "kv_len", "reach"), [(1, 9, 4), (5, 5, 5), (5, 9, 6), (7, 7, 2), (3, 4, 99)]
)
def test_visible_pairs_counts_a_causal_window(q_len, kv_len, reach):
    keys_seen = [min(kv_len - back, reach) for back in range(q_len)]
    assert visible_pairs(q_len, kv_len, reach) == sum(keys_seen)


@pytest.mark.parametrize(("batch", "kv_len", "splits"), [(1, 512, 1), (1, 4096, 6), (8, 4096, 1)])
def test_flash_decode_starts_with_few_units_and_long_keys(batch, kv_len, splits):
    division = divide_attention(B2.chip(), batch, q_len=1, kv_len=kv_len, heads=32, kv_heads=4)
    assert division.kv_splits == splits
