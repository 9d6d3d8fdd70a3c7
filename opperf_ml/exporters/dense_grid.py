"""Whole products of the theory grid's axes, for tools that look a shape up and do not model it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from opperf_ml.ops import axes, collective, elementwise

Columns = dict[str, np.ndarray]

_MOST_PROMPT_TOKENS = 2**18
_MOST_CACHED_TOKENS = 2**23

# A lookup needs the very layer, and the product of the MoE axes has millions of points that no model uses.
_EXPERT_LAYERS = (  # hidden, intermediate, experts, topk
    (2048, 512, 512, 10),  # Qwen3-Next-80B-A3B
    (2048, 768, 128, 8),  # Qwen3-30B-A3B
    (2048, 1408, 64, 6),  # DeepSeek-V2-Lite
    (3072, 1536, 256, 8),  # MiniMax-M2
    (3584, 2560, 64, 8),  # Qwen2-57B-A14B
    (4096, 1408, 128, 8),  # GLM-4.5-Air
    (4096, 1536, 128, 8),  # Qwen3-235B-A22B
    (4096, 14336, 8, 2),  # Mixtral 8x7B
    (5120, 1536, 160, 8),  # GLM-4.5
    (6144, 2048, 256, 8),  # GLM-5
    (6144, 2560, 160, 8),  # Qwen3-Coder-480B-A35B
    (6144, 16384, 8, 2),  # Mixtral 8x22B
    (7168, 2048, 256, 8),  # DeepSeek-V3
    (7168, 2048, 384, 8),  # Kimi K2
)


def dense_grid(op: str) -> Columns:
    """By column. Besides the fields, `moe` has `tp`: how many ways its `intermediate` has been split.
    `elementwise` has `kv_heads` and `head_dim`, which say how a RoPE's width is made up."""
    return _GRIDS[op]()


def where(columns: Mapping[str, np.ndarray], keep: np.ndarray) -> Columns:
    return {name: column[keep] for name, column in columns.items()}


def _product(**values: Sequence[Any]) -> Columns:
    meshes = np.meshgrid(*map(np.array, values.values()), indexing="ij")
    return {name: mesh.ravel() for name, mesh in zip(values, meshes, strict=True)}


def requests(phases: Sequence[str], **values: Sequence[Any]) -> Columns:
    """Decode steps and whole prompts."""
    grid = _product(phase=phases, **values, batch=axes.BATCHES, kv_len=axes.LENGTHS[1:])
    is_decode = grid.pop("phase") == "decode"
    grid["q_len"] = np.where(is_decode, 1, grid["kv_len"])
    return where(
        grid,
        grid["batch"] * grid["kv_len"]
        <= np.where(is_decode, _MOST_CACHED_TOKENS, _MOST_PROMPT_TOKENS),
    )


def _attention() -> Columns:
    kv_heads = sorted({*axes.KV_HEADS, *axes.QUERY_HEADS})
    grid = requests(
        ("decode", "prefill"), head_dim=axes.HEAD_SIZES, heads=axes.QUERY_HEADS, kv_heads=kv_heads
    )
    is_grouped = np.isin(grid["kv_heads"], axes.KV_HEADS) & (grid["heads"] % grid["kv_heads"] == 0)
    return where(grid, is_grouped | (grid["heads"] == grid["kv_heads"]))


def _moe() -> Columns:
    grid = _product(
        layer=range(len(_EXPERT_LAYERS)),
        tp=(1, 2, 4, 8, 16),
        ep=(1, 2, 4, 8, 16, 32, 64),
        tokens=axes.EXPERT_TOKENS,
    )
    hidden, intermediate, experts, topk = np.array(_EXPERT_LAYERS)[grid.pop("layer")].T
    grid |= {
        "hidden": hidden,
        "intermediate": intermediate // grid["tp"],
        "experts": experts,
        "topk": topk,
    }
    return where(grid, experts % grid["ep"] == 0)


def _elementwise() -> Columns:
    kinds = [kind for kind in elementwise.GRID_KINDS if kind not in ("rope", "pad")]
    plain = {"hidden": axes.WIDTHS, "kv_heads": [0], "head_dim": [0]}
    rope = _product(
        kind=["rope"],
        heads=axes.QUERY_HEADS,
        kv_heads=axes.KV_HEADS,
        head_dim=(64, 128),
        tokens=axes.TOKENS,
    )
    rope = where(rope, rope["heads"] % rope["kv_heads"] == 0)
    rope["hidden"] = (rope.pop("heads") + rope["kv_heads"]) * rope["head_dim"]
    parts = [
        _product(kind=kinds, **plain, tokens=axes.TOKENS),
        _product(kind=["pad"], **plain, tokens=axes.PAD_TOKENS),
        rope,
    ]
    return {name: np.concatenate([part[name] for part in parts]) for name in rope}


_GRIDS: dict[str, Callable[[], Columns]] = {
    "gemm": lambda: _product(n=axes.WIDTHS, k=axes.WIDTHS, m=axes.GEMM_ROWS),
    "moe": _moe,
    "attention": _attention,
    "mla": lambda: requests(("decode",), heads=axes.LATENT_HEADS),
    "elementwise": _elementwise,
    "collective": lambda: _product(
        kind=collective.GRID_KINDS, ranks=(2, 4, 8), bytes=[2**power for power in range(9, 32)]
    ),
}
