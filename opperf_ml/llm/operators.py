"""The operators that one device runs in a step, in the order and the fusions that vLLM uses."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from opperf_ml.core.dtypes import DTYPES
from opperf_ml.core.fields import Shape
from opperf_ml.llm.architectures.parts import Experts, GroupedAttention, LatentAttention
from opperf_ml.llm.deployment import Deployment
from opperf_ml.llm.kernels import ATTENDED, DECODE, DRAFT, KEYS, LONG, REQUESTS, SCORES, SHORT, TOKENS
from opperf_ml.ops import FAMILIES, Family

_COPY = "pad"  # The elementwise kind that reads a tensor and writes it once.
_ANY_REQUEST = {"batch": 1, "q_len": 1, "kv_len": 1}


@dataclass(frozen=True)
class Operator:
    """`shape` is complete. The batch replaces its field `sized`, or under ATTENDED its first three."""

    name: str
    family: Family
    shape: Shape
    calls: int
    sized: str
    driver: int = TOKENS  # What is counted to get that field...
    groups: tuple[int, int] = (DECODE, LONG)  # ...among the requests of these groups, first to last...
    each: float = 1.0  # ...and how much each counts.
    reach: int = 0  # The most keys that a query sees; 0 for all.

    @property
    def tabulated(self) -> bool:
        """Whether the step's token count alone decides the shape."""
        return self.driver == TOKENS and self.groups == (DECODE, LONG)


def operators(deployment: Deployment) -> list[Operator]:
    return [each for each in _Builder(deployment).step() if each.calls]


class _Builder:
    def __init__(self, deployment: Deployment) -> None:
        self.on, self.model = deployment, deployment.model
        self.heads = deployment.share(self.model.heads)

    def step(self) -> Iterator[Operator]:
        model, layers = self.model, self.model.layers
        yield self.vector("embedding", _COPY, model.hidden, 1)
        yield self.vector("residual norm", "add_rms_norm", model.hidden, 2 * layers + 1)
        if isinstance(model.attention, GroupedAttention):
            yield from self.grouped_attention(model.attention)
        else:
            yield from self.latent_attention(model.attention)
        if dense_layers := layers - (model.experts.layers if model.experts else 0):
            yield from self.mlp("mlp", model.intermediate, dense_layers)
        if model.experts:
            yield from self.experts(model.experts)
        # After the embedding, and after each layer's attention and its MLP or experts.
        yield self.collective("all-reduce", "all_reduce", model.hidden, self.on.tp, 2 * layers + 1)
        # Only each request's last token gets logits.
        vocabulary = self.on.share(model.vocabulary)
        for each in (
            self.linear("LM head", vocabulary, model.hidden, 1, dtype=self.on.activations),
            self.collective("logits all-gather", "all_gather", vocabulary * self.on.tp, self.on.tp, 1),
            self.vector("sampling", "softmax", model.vocabulary, 1, dtype="fp32"),
        ):
            yield replace(each, driver=REQUESTS)

    def grouped_attention(self, attention: GroupedAttention) -> Iterator[Operator]:
        layers, hidden, heads = self.model.layers, self.model.hidden, self.heads
        kv_heads, width = self.on.share(attention.kv_heads), attention.head_dim  # Replicated once tp exceeds them.
        yield self.linear("qkv projection", (heads + 2 * kv_heads) * width, hidden, layers, bias=attention.bias)
        if attention.qk_norm:
            yield self.vector("q norm", "rms_norm", heads * width, layers)
            yield self.vector("k norm", "rms_norm", kv_heads * width, layers)
        yield self.vector("rope", "rope", (heads + kv_heads) * attention.rope_dim, layers)
        # A decode's latency already includes its cache write.
        yield replace(self.vector("cache write", _COPY, 2 * kv_heads * width, layers), groups=(DRAFT, LONG))
        sizes = {"heads": heads, "kv_heads": kv_heads, "head_dim": width}
        yield self.attend("attention", "attention", layers - attention.window_layers, **sizes)
        windowed = self.attend(
            "window attention", "attention", attention.window_layers, window=attention.window, **sizes
        )
        yield replace(windowed, reach=attention.window)
        yield self.linear("output projection", hidden, heads * width, layers)

    def latent_attention(self, latent: LatentAttention) -> Iterator[Operator]:
        layers, hidden, heads = self.model.layers, self.model.hidden, self.heads
        query_dim, cached_dim = latent.nope_dim + latent.rope_dim, latent.kv_rank + latent.rope_dim
        yield self.linear("latent projection", latent.q_rank + cached_dim, hidden, layers)
        if latent.q_rank:
            yield self.vector("q norm", "rms_norm", latent.q_rank, layers)
        yield self.vector("kv norm", "rms_norm", latent.kv_rank, layers)
        yield self.linear("q projection", heads * query_dim, latent.q_rank or hidden, layers)
        yield self.vector("rope", "rope", (heads + 1) * latent.rope_dim, layers)
        yield self.vector("cache write", _COPY, cached_dim, layers)
        # Sparse attention is always absorbed. Dense MLA absorbs for decodes, and expands the cache for prefills.
        absorbed = (DECODE, LONG if latent.index_topk else DRAFT)
        per_head: dict[str, Any] = {"batch": heads, "dtype": self.on.activations}
        yield replace(self.linear("q absorption", latent.kv_rank, latent.nope_dim, layers, **per_head), groups=absorbed)
        if latent.index_topk:
            yield from self.sparse_attention(latent)
        else:
            sizes = {"heads": heads, "kv_lora_rank": latent.kv_rank, "rope_dim": latent.rope_dim}
            yield replace(self.attend("latent attention", "mla", layers, **sizes), groups=absorbed)
            expanded = heads * (latent.nope_dim + latent.value_dim)
            for each in (
                self.linear("kv expansion", expanded, latent.kv_rank, layers),
                self.vector("key assembly", _COPY, heads * query_dim, layers),
            ):
                yield replace(each, driver=KEYS, groups=(SHORT, LONG))
            # Keys are wider than values; their mean width gives the same arithmetic and bytes.
            sizes = {"heads": heads, "kv_heads": heads, "head_dim": (query_dim + latent.value_dim + 1) // 2}
            yield replace(self.attend("prefill attention", "attention", layers, **sizes), groups=(SHORT, LONG))
        yield replace(self.linear("v expansion", latent.value_dim, latent.kv_rank, layers, **per_head), groups=absorbed)
        yield self.linear("output projection", hidden, heads * latent.value_dim, layers)

    def sparse_attention(self, latent: LatentAttention) -> Iterator[Operator]:
        """Every device runs the whole indexer."""
        layers, hidden, heads, width = self.model.layers, self.model.hidden, latent.index_heads, latent.index_dim
        yield self.linear("indexer q projection", heads * width, latent.q_rank, layers)
        yield self.linear("indexer k projection", width, hidden, layers)
        yield self.linear("indexer head weights", heads, hidden, layers, dtype=self.on.activations)
        yield self.vector("indexer k norm", "rms_norm", width, layers)
        yield self.vector("indexer rope", "rope", (heads + 1) * latent.rope_dim, layers)
        yield self.vector("indexer cache write", _COPY, width, layers)
        hardware = self.on.hardware
        on_ascend = hardware.vendor == "ascend"
        # GPU indexers score in fp8, whatever the weights are.
        dtype = "fp8" if hardware.fp8_tflops and not on_ascend else self.on.activations
        if dtype == "fp8":
            yield self.vector("indexer quantisation", "quant", (heads + 1) * width, layers)
        yield self.attend(
            "indexer", "indexer", layers, heads=heads, head_dim=width, topk=latent.index_topk, dtype=dtype
        )
        if not on_ascend:  # Ascend's indexer kernel selects as well. A selection reads its scores as a softmax does.
            yield replace(self.vector("indexer top-k", "softmax", 1, layers, dtype="fp32"), driver=SCORES)
        attention = self.attend(
            "sparse attention", "sparse_attention", layers, heads=self.heads, topk=latent.index_topk
        )
        yield replace(attention, reach=latent.index_topk)

    def mlp(self, name: str, intermediate: int, layers: int) -> Iterator[Operator]:
        width, hidden, bias = self.on.share(intermediate), self.model.hidden, self.model.mlp_bias
        yield self.linear(f"{name} gate and up", 2 * width, hidden, layers, bias=bias)
        yield self.vector(f"{name} swiglu", "swiglu", width, layers)
        yield self.linear(f"{name} down", hidden, width, layers, bias=bias)

    def experts(self, experts: Experts) -> Iterator[Operator]:
        layers, hidden, tp, ep = experts.layers, self.model.hidden, self.on.tp, self.on.ep
        yield self.linear("router", experts.count, hidden, layers, dtype=self.on.activations)
        yield self.vector("gating", "softmax", experts.count, layers)
        # Past tp, ep spans data-parallel replicas, each taken to run a batch like this one.
        replicas = max(ep // tp, 1)
        yield replace(self.vector("routing", _COPY, hidden, layers), each=experts.topk * replicas / ep)
        if replicas > 1:
            yield self.collective("dispatch and combine", "all_to_all", hidden * experts.topk / tp, ep, 2 * layers)
        sizes = {
            "tokens": 1,
            "hidden": hidden,
            "intermediate": -(-experts.intermediate // max(tp // ep, 1)),
            "experts": experts.count,
            "topk": experts.topk,
        }
        routed = self.operator("experts", "moe", layers, "tokens", **sizes, ep=ep, dtype=self.on.dtype)
        yield replace(routed, each=replicas)
        if experts.shared_intermediate:
            yield from self.mlp("shared expert", experts.shared_intermediate, layers)
            if experts.shared_gate:
                yield self.linear("shared expert gate", 1, hidden, layers, dtype=self.on.activations)
                yield self.vector("shared expert scaling", "mul", hidden, layers)
            yield self.vector("shared expert sum", "add", hidden, layers)

    def linear(self, name: str, n: int, k: int, calls: int, **options: Any) -> Operator:
        return self.operator(name, "gemm", calls, "m", m=1, n=n, k=k, **{"dtype": self.on.linear_dtype, **options})

    def vector(self, name: str, kind: str, width: int, calls: int, dtype: str | None = None) -> Operator:
        dtype = dtype or self.on.activations
        return self.operator(name, "elementwise", calls, "tokens", kind=kind, tokens=1, hidden=width, dtype=dtype)

    def collective(self, name: str, kind: str, width: float, ranks: int, calls: int) -> Operator:
        nodes = -(-ranks // self.on.hardware.node_devices)
        made = self.operator(
            name, "collective", calls if ranks > 1 else 0, "bytes", kind=kind, bytes=1, ranks=ranks, nodes=nodes
        )
        return replace(made, each=width * DTYPES[self.on.activations].result_bits / 8)

    def attend(self, name: str, op: str, calls: int, **sizes: Any) -> Operator:
        made = self.operator(name, op, calls, "batch", **{**_ANY_REQUEST, "dtype": self.on.activations, **sizes})
        return replace(made, driver=ATTENDED)

    def operator(self, name: str, op: str, calls: int, sized: str, /, **shape: Any) -> Operator:
        return Operator(name, FAMILIES[op], FAMILIES[op].shape(shape, self.on.hardware), calls, sized)
