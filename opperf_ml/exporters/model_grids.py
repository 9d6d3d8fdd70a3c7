"""One model's own shapes, dense along what a scheduler varies, for another tool's database.

Those tools price kernels one by one, so fused ones are taken apart here.
"""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterator
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from opperf_ml.core.fields import Shape
from opperf_ml.exporters.dense_grid import dense_grid, request_grid
from opperf_ml.llm.builder import OperatorBuilder
from opperf_ml.llm.deployment import Deployment
from opperf_ml.llm.drivers import EACH_REQUEST
from opperf_ml.llm.forward import operators
from opperf_ml.llm.layers.base import Mixer
from opperf_ml.llm.layers.grouped_attention import GroupedAttention
from opperf_ml.llm.layers.latent_attention import LatentAttention
from opperf_ml.llm.operator import Load, Operator
from opperf_ml.ops import axes
from opperf_ml.ops.family import Columns

log = logging.getLogger(__name__)

OpAndDtype = tuple[str, str]
_QUANTISING_GEMM = ("gemm", "w8a8")


class _Row(NamedTuple):
    op: str
    shape: Shape

    @property
    def table(self) -> OpAndDtype:
        return self.op, self.shape.get("dtype", "")


def model_grids(
    deployment: Deployment, expressible: Collection[OpAndDtype]
) -> dict[OpAndDtype, Columns]:
    """The distinct shapes of each op and dtype that the format can express."""
    rows = chain(_step_rows(deployment), _unfused_rows(deployment), _expert_rows(deployment))
    if _QUANTISING_GEMM not in expressible:
        rows = chain.from_iterable(_with_quantising_apart(deployment, row) for row in rows)
    tables: dict[OpAndDtype, dict[tuple[Any, ...], Shape]] = defaultdict(dict)
    for row in rows:
        sizes = {name: value for name, value in row.shape.items() if name != "dtype"}
        tables[row.table][tuple(sizes.values())] = sizes
    _warn_of_inexpressible(deployment, expressible)
    return {key: _as_columns(list(tables[key].values())) for key in expressible if key in tables}


def _as_columns(shapes: list[Shape]) -> Columns:
    return {name: np.array([shape[name] for shape in shapes]) for name in shapes[0]}


def _warn_of_inexpressible(deployment: Deployment, expressible: Collection[OpAndDtype]) -> None:
    is_for_one_op = len({op for op, _ in expressible}) <= 1
    tables = {
        _Row(operator.family.name, operator.shape).table for operator in operators(deployment)
    }
    lost = sorted(tables - {_QUANTISING_GEMM, *expressible})
    if lost and not is_for_one_op:
        names = ", ".join(f"{op} in {dtype}" for op, dtype in lost)
        log.warning("warning: this format has no place for the model's %s", names)


def _with_quantising_apart(deployment: Deployment, row: _Row) -> list[_Row]:
    if row.table != _QUANTISING_GEMM:
        return [row]
    product = _Row(row.op, row.shape | {"dtype": "int8"})
    return [product, _vector_row(deployment, "quant", row.shape["m"], row.shape["k"])]


def _step_rows(deployment: Deployment) -> Iterator[_Row]:
    for operator in operators(deployment):
        op = operator.family.name
        for shape in _shapes_over_loads(operator):
            if known := _as_the_tools_know_it(op, shape):
                yield _Row(op, known)
        if operator.family.across_devices:
            yield from _rows_over_sizes(operator)


def _rows_over_sizes(exchange: Operator) -> Iterator[_Row]:
    """The tools interpolate over an exchange's sizes."""
    op = exchange.family.name
    for size in np.unique(dense_grid(op)["bytes"]).tolist():
        yield _Row(op, exchange.shape | {"bytes": size})


def _shapes_over_loads(operator: Operator) -> list[Shape]:
    if operator.driver == EACH_REQUEST:
        grid = request_grid(("decode", "prefill"))
        lengths = [grid["batch"], grid["q_len"], grid["kv_len"] - grid["q_len"]]
        load = Load(*np.array(lengths, np.float64))
    else:
        load = Load.counted(axes.GEMM_ROWS)
    sized = operator.sized(load)
    return [operator.family.decode(codes) for codes in np.unique(sized.codes[sized.runs], axis=0)]


def _as_the_tools_know_it(op: str, shape: Shape) -> Shape | None:
    """None for a kernel that they lack, or that they need in another form than the step's."""
    if op == "gemm" and shape["batch"] == 1:
        return {name: shape[name] for name in ("m", "n", "k", "dtype")}
    if op == "elementwise" and shape["kind"] != "rope":
        return shape | {"kv_heads": 0, "head_dim": 0}
    is_latent_decode = op == "mla" and shape["q_len"] == 1
    return shape if is_latent_decode or op in ("attention", "collective") else None


def _unfused_rows(deployment: Deployment) -> Iterator[_Row]:
    hidden = deployment.model.hidden
    for layer in deployment.model.layer_counts:
        for tokens in axes.GEMM_ROWS:
            yield _vector_row(deployment, "rms_norm", tokens, hidden)
            yield _vector_row(deployment, "add", tokens, hidden)
            yield from _rope_and_norm_rows(deployment, layer.mixer, tokens)


def _rope_and_norm_rows(deployment: Deployment, mixer: Mixer, tokens: int) -> Iterator[_Row]:
    """The tools know these two kinds of attention."""
    if isinstance(mixer, GroupedAttention):
        heads = deployment.share(mixer.heads)
        kv_heads = deployment.share(mixer.kv_heads)
        width = (heads + kv_heads) * mixer.head_dim
        yield _vector_row(deployment, "rope", tokens, width, kv_heads, mixer.head_dim)
        if mixer.qk_norm:
            yield _vector_row(deployment, "rms_norm", tokens * heads, mixer.head_dim)
            yield _vector_row(deployment, "rms_norm", tokens * kv_heads, mixer.head_dim)
    elif isinstance(mixer, LatentAttention):
        width = (deployment.share(mixer.heads) + 1) * mixer.rope_dim
        yield _vector_row(deployment, "rope", tokens, width, 1, mixer.rope_dim)
        yield _vector_row(deployment, "rms_norm", tokens, mixer.kv_rank)


def _expert_rows(deployment: Deployment) -> Iterator[_Row]:
    """The whole layer, as AIConfigurator asks for it."""
    experts = deployment.model.experts
    if not experts:
        return
    layer = {
        "hidden": deployment.model.hidden,
        "intermediate": experts.local_width(deployment.expert_devices, deployment.ep),
        "experts": experts.count,
        "topk": experts.topk,
        "ep": deployment.ep,
        "tp": max(deployment.tp // deployment.ep, 1),
    }
    shapes = [operator.shape for operator in operators(deployment) if operator.family.name == "moe"]
    for dtype in {shape["dtype"] for shape in shapes}:
        for tokens in axes.EXPERT_TOKENS:
            yield _Row("moe", layer | {"tokens": tokens, "dtype": dtype})
    if deployment.ep > 1:  # The tool may dispatch by all-to-all where our backend does not.
        build = OperatorBuilder(deployment, deployment.precision, deployment.model.hidden)
        yield from _rows_over_sizes(build.collective("dispatch", "all_to_all", 1, deployment.ep))


def _vector_row(
    deployment: Deployment,
    kind: str,
    tokens: int,
    hidden: int,
    kv_heads: int = 0,
    head_dim: int = 0,
) -> _Row:
    shape = {
        "kind": kind,
        "tokens": tokens,
        "hidden": hidden,
        "dtype": deployment.precision.activations,
        "kv_heads": kv_heads,
        "head_dim": head_dim,
    }
    return _Row("elementwise", shape)
