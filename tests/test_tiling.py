import csv
import dataclasses

import pytest

from opperf_ml import ShapeError
from opperf_ml.features import describe
from opperf_ml.hardware import find_profile
from opperf_ml.ops import FAMILIES
from opperf_ml.tiling import pp_matmul
from opperf_ml.tiling.attention import divide_attention, visible_pairs
from opperf_ml.tiling.cann import cann_buffering, cann_plan, converted_bytes
from opperf_ml.tiling.gpu import gpu_plan
from opperf_ml.tiling.plan import Product

B2 = find_profile("ascend-910b2")


def product(m, n, k, element_bytes=2, trans_a=False, trans_b=True, nz=False):
    return Product(1.0, m, n, k, element_bytes, trans_a, trans_b, nz, False)


@pytest.fixture
def vectors(shared):
    with open(shared / "reference" / "pp_matmul_vectors.csv") as file:
        return list(csv.DictReader(file))


def test_pp_matmul_is_exact_on_every_vector(vectors):
    names = list(vectors[0])
    inputs, outputs = names[: names.index("m0")], names[names.index("m0") :]
    assert len(vectors) == 3000
    for vector in vectors:
        tiling = dataclasses.asdict(pp_matmul(**{name: vector[name] for name in inputs}))
        assert tiling == {name: int(vector[name]) for name in outputs}, vector


def test_the_compiled_features_hold_the_same_tiles(vectors):
    gemm = FAMILIES["gemm"]
    usable = [
        v
        for v in vectors
        if v["mm_type"] != "with_bias" and max(int(v[x]) for x in ("batch", "m", "n", "k")) <= 10**7
    ]
    assert len(usable) > 2000
    for vector in usable:
        chip = dataclasses.replace(
            B2,
            cores=int(vector["core_num"]),
            l2_mib=int(vector["l2_bytes"]) / 2**20,
            l0c_kib=int(vector["l0c_bytes"]) / 2**10,
        )
        shape = gemm.shape(
            {
                name: vector[name]
                for name in ("batch", "m", "n", "k", "dtype", "trans_a", "trans_b")
            },
            chip,
        )
        features = describe(gemm, chip, gemm.encode([shape])).features[0]
        tiles = [
            round(2.718281828459045 ** float(features[gemm.features.index(name)]))
            for name in ("m0", "n0", "k0")
        ]
        assert tiles == [int(vector[name]) for name in ("m0", "n0", "k0")], vector


def test_pp_matmul_rebalances_a_single_row():
    tiling = pp_matmul(m=16, k=7168, n=4096, mm_type="ein_sum")
    assert (tiling.m0, tiling.n0, tiling.k0, tiling.block_dim, tiling.tiling_key) == (
        16,
        176,
        512,
        24,
        10528,
    )


@pytest.mark.parametrize(
    "bad", [{"m": 0}, {"n": 16_000_000}, {"k": 2**31}, {"batch": 0}, {"dtype": "fp32"}]
)
def test_pp_matmul_refuses_what_the_reference_leaves_open(bad):
    with pytest.raises(ShapeError, match=next(iter(bad))):
        pp_matmul(**{"m": 1, "n": 1, "k": 1, **bad})


def test_cann_base_tile_and_l1_steps():
    problem = product(8192, 8192, 4096, trans_b=False)
    plan = cann_plan(problem, B2.chip())
    assert plan[:3] == (128, 256, 64)
    assert cann_buffering(problem, B2.chip(), plan)[:2] == (8, 4)
    assert cann_plan(problem._replace(trans_a=True, trans_b=True), B2.chip())[:2] == (256, 128)


def test_cann_splits_a_deep_k_unless_only_b_is_transposed():
    assert cann_plan(product(128, 128, 16384, trans_b=False), B2.chip()).split_k == 24
    assert cann_plan(product(128, 128, 16384), B2.chip()).split_k == 1


@pytest.mark.parametrize(
    ("k", "converted"),
    [(4096, False), (4100, True), (96, False), (192, False), (160, True), (65536, True)],
)
def test_the_alignment_cliff(k, converted):
    assert converted_bytes(product(64, 512, k)) == converted * (64 + 512) * k * 2


def test_an_nz_weight_needs_no_conversion():
    assert converted_bytes(product(64, 512, 4100, nz=True)) == 64 * 4100 * 2


def test_gpu_tiles_fit_the_lds_and_grow_with_the_problem():
    chip = find_profile("mi300x").chip()
    small, large = (gpu_plan(product(m, 8192, 8192), chip, chip.fp16_rate) for m in (1, 8192))
    assert small.tile_m == 16 < large.tile_m
    assert 2 * 2 * large.tile_k * (large.tile_m + large.tile_n) <= chip.l1_bytes


@pytest.mark.parametrize(
    ("q_len", "kv_len", "reach"), [(1, 9, 4), (5, 5, 5), (5, 9, 6), (7, 7, 2), (3, 4, 99)]
)
def test_visible_pairs_counts_a_causal_window(q_len, kv_len, reach):
    assert visible_pairs(q_len, kv_len, reach) == sum(
        min(kv_len - back, reach) for back in range(q_len)
    )


def test_flash_decode_starts_with_few_units_and_long_keys():
    splits = [
        divide_attention(B2.chip(), batch, 1, keys, 32, 4).kv_splits
        for batch, keys in ((1, 512), (1, 4096), (8, 4096))
    ]
    assert splits == [1, 6, 1]
