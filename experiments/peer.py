"""The real AIConfigurator (`pip install aiconfigurator-core==0.12.0`), as a yardstick."""

import random
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from aiconfigurator_core.sdk import common, engine, operations, perf_database


@cache
def peer_engine() -> Any:
    return engine.EngineHandle.for_database(
        perf_database.get_database("h100_sxm", "vllm", "0.24.0")
    )


def gemm_op(n: int, k: int) -> Any:
    return engine.build_ops_json(
        [operations.GEMM("gemm", 1.0, n, k, common.GEMMQuantMode.bfloat16)]
    )


def off_grid_shape(rng: random.Random) -> tuple[int, int, int]:
    """The peer refuses the narrowest products."""
    return rng.randint(1, 8192), rng.randint(256, 16_384), rng.randint(256, 16_384)


def peer_queries(rng: random.Random, count: int) -> list[Callable[[], object]]:
    """New ones for each round, because the peer remembers its answers."""
    ask, shapes = peer_engine().evaluate_ops_json, (off_grid_shape(rng) for _ in range(count))
    return [
        partial(ask, gemm_op(n, k), is_context=True, batch_size=1, s=1, x=m) for m, n, k in shapes
    ]
