"""One model's own shapes, dense along what a scheduler varies, for another tool's database."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from opperf_ml.exporters.dense_grid import Columns, dense_grid, requests
from opperf_ml.llm.architectures.parts import GroupedAttention, LatentAttention
from opperf_ml.llm.deployment import Deployment
from opperf_ml.llm.drivers import EACH_REQUEST
from opperf_ml.llm.operators import Load, operators
from opperf_ml.ops import axes

log = logging.getLogger(__name__)

Row = dict[str, Any]


def model_grids(
    on: Deployment, expressible: Collection[tuple[str, str]]
) -> dict[tuple[str, str], Columns]:
    """By op and dtype. Those tools price kernels one by one, so fused ones are taken apart."""
    found = defaultdict[tuple[str, str], dict[tuple[Any, ...], Row]](dict)
    for op, row in (*_operators(on), *_unfused(on), *_experts(on)):
        parts = [(op, row)]
        if op == "gemm" and row["dtype"] == "w8a8" and (op, "w8a8") not in expressible:
            parts = [(op, {**row, "dtype": "int8"}), _vector(on, "quant", row["m"], row["k"])]
        for own_op, own in parts:
            fields = {name: value for name, value in own.items() if name != "dtype"}
            found[own_op, own.get("dtype", "")][tuple(fields.values())] = fields
    ops = {op for op, _ in expressible}
    runs = {(each.family.name, each.shape.get("dtype", "")) for each in operators(on)} - {
        ("gemm", "w8a8")
    }
    if len(ops) > 1 and (lost := sorted(runs - set(expressible))):
        log.warning(
            "warning: this format has no place for the model's %s",
            ", ".join(f"{op} in {d}" for op, d in lost),
        )
    rows = {key: list(found[key].values()) for key in expressible if key in found}
    return {
        key: {name: np.array([row[name] for row in own]) for name in own[0]}
        for key, own in rows.items()
    }


def _operators(on: Deployment) -> Iterator[tuple[str, Row]]:
    grid = requests(("decode", "prefill"))
    each_request = Load(
        *np.array([grid["batch"], grid["q_len"], grid["kv_len"] - grid["q_len"]], np.float64)
    )
    for operator in operators(on):
        op = operator.family.name
        codes, worth = operator.sized(
            each_request if operator.driver == EACH_REQUEST else Load.counted(axes.GEMM_ROWS)
        )
        for shape in map(operator.family.decode, np.unique(codes[worth > 0], axis=0)):
            if op == "gemm" and shape["batch"] == 1:
                yield op, {name: shape[name] for name in ("m", "n", "k", "dtype")}
            elif op == "elementwise" and shape["kind"] != "rope":
                yield op, {**shape, "kv_heads": 0, "head_dim": 0}
            elif op in ("attention", "collective") or (op == "mla" and shape["q_len"] == 1):
                yield op, shape
        if op == "collective":  # They interpolate over sizes.
            yield from (
                (op, {**operator.shape, "bytes": size})
                for size in np.unique(dense_grid(op)["bytes"]).tolist()
            )


def _unfused(on: Deployment) -> Iterator[tuple[str, Row]]:
    for mixer, tokens in (
        (block.mixer, tokens) for block in on.model.blocks for tokens in axes.GEMM_ROWS
    ):
        heads = on.share(mixer.heads)
        yield _vector(on, "rms_norm", tokens, on.model.hidden)
        yield _vector(on, "add", tokens, on.model.hidden)
        if isinstance(mixer, GroupedAttention):
            kv_heads, width = on.share(mixer.kv_heads), mixer.head_dim
            yield _vector(on, "rope", tokens, (heads + kv_heads) * width, kv_heads, width)
            yield from (
                _vector(on, "rms_norm", tokens * count, width)
                for count in (heads, kv_heads)
                if mixer.qk_norm
            )
        elif isinstance(mixer, LatentAttention):
            yield _vector(on, "rope", tokens, (heads + 1) * mixer.rope_dim, 1, mixer.rope_dim)
            yield _vector(on, "rms_norm", tokens, mixer.kv_rank)


def _experts(on: Deployment) -> Iterator[tuple[str, Row]]:
    """The whole layer, as AIConfigurator asks for it."""
    if experts := on.model.experts:
        tp = max(on.tp // on.ep, 1)
        layer = {
            "hidden": on.model.hidden,
            "intermediate": -(-experts.intermediate // tp),
            "experts": experts.count,
        }
        layer |= {"topk": experts.topk, "ep": on.ep, "tp": tp}
        dtypes = {each.shape["dtype"] for each in operators(on) if each.family.name == "moe"}
        yield from (
            ("moe", {**layer, "tokens": n, "dtype": dtype})
            for dtype in dtypes
            for n in axes.EXPERT_TOKENS
        )


def _vector(
    on: Deployment, kind: str, tokens: int, hidden: int, kv_heads: int = 0, head_dim: int = 0
) -> tuple[str, Row]:
    shape = {"kind": kind, "tokens": tokens, "hidden": hidden, "dtype": on.precision.activations}
    return "elementwise", {**shape, "kv_heads": kv_heads, "head_dim": head_dim}
