"""The real AIConfigurator (`pip install aiconfigurator-core==0.12.0`), as a yardstick for speed.

It imports nothing of ours, so that a fresh process can time the peer's start-up through it.
"""

import random
from collections.abc import Callable
from functools import cache, partial

from aiconfigurator_core.sdk import common, engine, operations, perf_database


@cache
def peer_handle() -> engine.EngineHandle:
    """Open the H100 database that comes with the peer."""
    database = perf_database.get_database("h100_sxm", "vllm", "0.24.0")
    return engine.EngineHandle.for_database(database)


def gemm_op(n: int, k: int) -> str:
    """Describe a bf16 GEMM as the peer takes it. Its m is given with the query."""
    gemm = operations.GEMM("gemm", 1.0, n, k, common.GEMMQuantMode.bfloat16)
    return engine.build_ops_json([gemm])


def off_grid_shape(rng: random.Random) -> tuple[int, int, int]:
    """Draw m, n and k. The last two start at 256, since the peer refuses the narrowest products."""
    return rng.randint(1, 8192), rng.randint(256, 16_384), rng.randint(256, 16_384)


def peer_queries(rng: random.Random, count: int) -> list[Callable[[], object]]:
    """Prepare off-grid queries. Make new ones for each round, as the peer remembers its answers."""
    ask = peer_handle().evaluate_ops_json
    shapes = [off_grid_shape(rng) for _ in range(count)]
    return [
        partial(ask, gemm_op(n, k), is_context=True, batch_size=1, s=1, x=m) for m, n, k in shapes
    ]
