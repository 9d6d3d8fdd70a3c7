"""Relations between collectives, which hold on every built-in chip.

Long messages are bound by bandwidth, and keep the relations closely. Short ones are bound by each
library's protocols, where measured kinds differ by a factor of two within one server.
"""

import dataclasses
from functools import cache

import numpy as np
import pytest

from opperf_ml.bundle.timing import MEASURED, SERVING
from opperf_ml.core.home import Home
from opperf_ml.hardware import known_profiles
from opperf_ml.ops import FAMILIES
from opperf_ml.ops.collective import GRID_KINDS, KINDS
from opperf_ml.query.across_nodes import with_profile_network
from opperf_ml.query.catalogue import Catalogue

FAMILY = FAMILIES["collective"]
MIB = 2**20
DRAWS = 300
LONG_BYTES = 16 * MIB


@pytest.fixture(scope="module")
def catalogue(tmp_path_factory):
    return Catalogue(Home(tmp_path_factory.mktemp("home")))


@pytest.fixture(scope="module")
def chips(catalogue):
    profiles = known_profiles(catalogue.home).values()
    return [
        catalogue.load(FAMILY, profile, timing)
        for profile in profiles
        if profile.vendor != "cpu"
        for timing in (MEASURED, SERVING)
    ]


@cache
def drawn(node_devices):
    """Aligned buffers of 4 KiB to 256 MiB, on 2 to 64 ranks that fit on 1 to 8 nodes."""
    rng = np.random.default_rng(0)
    nodes = 2 ** rng.integers(0, 4, DRAWS)
    local_ranks = 2 ** rng.integers(0, node_devices.bit_length(), DRAWS)
    return 2 ** rng.integers(12, 29, DRAWS), np.clip(nodes * local_ranks, 2, 64), nodes


def codes(kind, size, ranks, nodes):
    columns = np.broadcast_arrays(KINDS.index(kind), np.atleast_1d(size), ranks, nodes)
    return np.column_stack(columns).astype(float)


def time_us(chip, *shape):
    return chip.answers(codes(*shape)).predicted_us


def assert_at_most(ratios, chip, *, long, short):
    size, ranks, nodes = drawn(chip.hardware.node_devices)
    over_limit = ratios / np.where(size >= LONG_BYTES, long, short)
    worst = over_limit.argmax()
    shape = (size[worst], ranks[worst], nodes[worst])
    assert over_limit[worst] <= 1, (chip.hardware.name, shape, ratios[worst])


@pytest.mark.parametrize("half", ["reduce_scatter", "all_gather"])
def test_half_of_an_all_reduce_is_not_much_slower_than_all_of_it(chips, half):
    for chip in chips:
        shapes = drawn(chip.hardware.node_devices)
        ratios = time_us(chip, half, *shapes) / time_us(chip, "all_reduce", *shapes)
        assert_at_most(ratios, chip, long=1.5, short=2.4)


def test_an_all_reduce_is_not_much_slower_than_its_halves(chips):
    for chip in chips:
        shapes = drawn(chip.hardware.node_devices)
        halves_us = time_us(chip, "reduce_scatter", *shapes) + time_us(chip, "all_gather", *shapes)
        assert_at_most(time_us(chip, "all_reduce", *shapes) / halves_us, chip, long=1.4, short=1.9)


@pytest.mark.parametrize("kind", GRID_KINDS)
def test_more_bytes_are_not_much_faster(chips, kind):
    for chip in chips:
        size, *group = drawn(chip.hardware.node_devices)
        ratios = time_us(chip, kind, size, *group) / time_us(chip, kind, 2 * size, *group)
        assert_at_most(ratios, chip, long=1.1, short=1.7)


@pytest.mark.parametrize("kind", GRID_KINDS)
def test_more_nodes_are_not_much_faster(chips, kind):
    for chip in chips:
        if (
            chip.hardware.network_gb_s > chip.hardware.link_gb_s / 2
            and not chip.hardware.mesh_peers
        ):
            short = 2.6  # An A3's network is as fast as its links, and its own rows price it.
        else:
            short = 1.5
        size, ranks, nodes = drawn(chip.hardware.node_devices)
        more_nodes = np.minimum(2 * nodes, ranks)
        fewer_us = time_us(chip, kind, size, ranks, nodes)
        more_us = time_us(chip, kind, size, ranks, more_nodes)
        assert_at_most(fewer_us / more_us, chip, long=1.5, short=short)


@pytest.mark.parametrize("name", ["ascend-910b2", "ascend-910b3"])
def test_across_machines_a_reduce_scatter_is_cheaper_than_its_all_reduce(catalogue, name):
    chip = catalogue.load(FAMILY, catalogue.hardware(name))
    shape = (128 * MIB, 4, 4)
    assert 0.4 < time_us(chip, "reduce_scatter", *shape) / time_us(chip, "all_reduce", *shape) < 0.9


def test_an_unaligned_reduce_scatter_stays_slow_within_a_server(catalogue):
    chip = catalogue.load(FAMILY, catalogue.hardware("ascend-910b2"))
    aligned_us, unaligned_us = time_us(chip, "reduce_scatter", [64 * MIB, 64 * MIB + 32], 8, 1)
    assert unaligned_us > 3 * aligned_us


@pytest.mark.parametrize(("name", "nodes"), [("ascend-910b2", 1), ("ascend-910-9392", 2)])
def test_a_model_is_unchanged_on_the_nodes_that_it_measured(catalogue, name, nodes):
    for kind, stored in catalogue.bundle(name, "collective").regimes.items():
        shapes = codes(kind, 2 ** np.arange(12, 29), 8 * nodes, nodes)
        before, after = (
            model.layers[-1].roofline.time_us(model.layers[-1].describe(FAMILY, shapes))
            for model in (stored, with_profile_network(FAMILY, kind, stored))
        )
        np.testing.assert_allclose(after, before, rtol=1e-12)


def test_faster_memory_does_not_speed_up_a_borrowed_collective(catalogue):
    h100 = catalogue.hardware("h100-sxm")
    faster = dataclasses.replace(h100, name="faster", bandwidth_tb_s=2 * h100.bandwidth_tb_s)
    own_us, borrowed_us = (
        time_us(catalogue.load(FAMILY, profile), "all_reduce", 128 * MIB, 8, 1)
        for profile in (h100, faster)
    )
    assert borrowed_us == pytest.approx(own_us, rel=0.1)
