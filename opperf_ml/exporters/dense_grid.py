"""The shapes to export for tools that look a shape up, and do not model it.

Sampling draws a few points from the axes in `ops.axes`. A dense grid has every combination of them.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from opperf_ml.ops import axes, collective, elementwise
from opperf_ml.ops.family import Columns

_Axis = Sequence[int] | Sequence[str]

# The limits of a whole batch.
_MOST_PROMPT_TOKENS = 2**18
_MOST_CACHED_TOKENS = 2**23

# A lookup needs the very layer, and the product of the MoE axes has millions of points that no
# model uses.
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
_MESSAGE_BYTES = [2**power for power in range(9, 32)]  # From 512 B to 2 GiB.


def dense_grid(op: str) -> Columns:
    """Return the shapes of an op that some format has a table for, by column.

    Two ops have columns besides their fields. In `moe`, `tp` says how many ways `intermediate` has
    been split. In `elementwise`, `kv_heads` and `head_dim` say how a RoPE's width is made up.
    """
    return _GRIDS[op]()


def where(columns: Mapping[str, np.ndarray], keep: np.ndarray) -> Columns:
    """Return the rows that a mask or an array of indexes picks."""
    return {name: column[keep] for name, column in columns.items()}


def request_grid(phases: Sequence[str], **other_axes: _Axis) -> Columns:
    """Return batches of equal requests. In a "decode" phase each has one new token.

    In a "prefill" phase each is a whole prompt.
    """
    lengths = [length for length in axes.LENGTHS if length > 1]
    grid = _product(phase=phases, **other_axes, batch=axes.BATCHES, kv_len=lengths)
    is_decode = grid.pop("phase") == "decode"
    grid["q_len"] = np.where(is_decode, 1, grid["kv_len"])
    most_tokens = np.where(is_decode, _MOST_CACHED_TOKENS, _MOST_PROMPT_TOKENS)
    return where(grid, grid["batch"] * grid["kv_len"] <= most_tokens)


def _product(**named_axes: _Axis) -> Columns:
    """Return every combination of the axes. The last one varies fastest."""
    meshes = np.meshgrid(*map(np.array, named_axes.values()), indexing="ij")
    return {name: mesh.ravel() for name, mesh in zip(named_axes, meshes, strict=True)}


def _gemm() -> Columns:
    return _product(n=axes.WIDTHS, k=axes.WIDTHS, m=axes.GEMM_ROWS)


def _attention() -> Columns:
    grid = request_grid(
        phases=("decode", "prefill"),
        head_dim=axes.HEAD_SIZES,
        heads=axes.QUERY_HEADS,
        kv_heads=sorted({*axes.KV_HEADS, *axes.QUERY_HEADS}),
    )
    heads = grid["heads"]
    kv_heads = grid["kv_heads"]
    is_grouped_query = np.isin(kv_heads, axes.KV_HEADS) & (heads % kv_heads == 0)
    is_multi_head = heads == kv_heads
    return where(grid, is_grouped_query | is_multi_head)


def _mla() -> Columns:
    return request_grid(phases=("decode",), heads=axes.LATENT_HEADS)


def _moe() -> Columns:
    grid = _product(
        layer=range(len(_EXPERT_LAYERS)),
        tp=(1, 2, 4, 8, 16),
        ep=(1, 2, 4, 8, 16, 32, 64),
        tokens=axes.EXPERT_TOKENS,
    )
    layers = np.array(_EXPERT_LAYERS)[grid.pop("layer")]
    hidden, intermediate, experts, topk = layers.T
    grid |= {
        "hidden": hidden,
        "intermediate": intermediate // grid["tp"],
        "experts": experts,
        "topk": topk,
    }
    return where(grid, experts % grid["ep"] == 0)


def _elementwise() -> Columns:
    plain_kinds = [kind for kind in elementwise.GRID_KINDS if kind not in ("rope", "pad")]
    plain = _without_heads(plain_kinds, axes.TOKENS)
    pad = _without_heads(["pad"], axes.PAD_TOKENS)
    rope = _rope()
    return {name: np.concatenate([plain[name], pad[name], rope[name]]) for name in rope}


def _without_heads(kinds: Sequence[str], tokens: Sequence[int]) -> Columns:
    return _product(kind=kinds, hidden=axes.WIDTHS, kv_heads=[0], head_dim=[0], tokens=tokens)


def _rope() -> Columns:
    grid = _product(
        kind=["rope"],
        heads=axes.QUERY_HEADS,
        kv_heads=axes.KV_HEADS,
        head_dim=(64, 128),
        tokens=axes.TOKENS,
    )
    grid = where(grid, grid["heads"] % grid["kv_heads"] == 0)
    heads = grid.pop("heads")
    grid["hidden"] = (heads + grid["kv_heads"]) * grid["head_dim"]
    return grid


def _collective() -> Columns:
    return _product(kind=collective.GRID_KINDS, ranks=(2, 4, 8), bytes=_MESSAGE_BYTES)


_GRIDS: dict[str, Callable[[], Columns]] = {
    "gemm": _gemm,
    "moe": _moe,
    "attention": _attention,
    "mla": _mla,
    "elementwise": _elementwise,
    "collective": _collective,
}
