"""DeepSeek-V2 to V3.2, and Kimi-K2."""

from opperf_ml.llm.architectures.decoder import decoder, layer_count, routed_experts
from opperf_ml.llm.architectures.parts import Architecture, Experts, LatentAttention
from opperf_ml.llm.config import Settings, size


def read(settings: Settings) -> Architecture:
    return decoder(settings, _latent(settings, sparse=bool(settings.get("index_topk"))), experts(settings))


def read_sparse(settings: Settings) -> Architecture:
    return decoder(settings, _latent(settings, sparse=True), experts(settings))


def experts(settings: Settings) -> Experts | None:
    every, first = size(settings, "moe_layer_freq", 1), size(settings, "first_k_dense_replace", 0)
    layers = sum(layer % every == 0 for layer in range(first, layer_count(settings)))
    return routed_experts(settings, size(settings, "n_routed_experts", 0), layers)


def _latent(settings: Settings, sparse: bool) -> LatentAttention:
    return LatentAttention(
        q_rank=size(settings, "q_lora_rank", None if sparse else 0),
        kv_rank=size(settings, "kv_lora_rank"),
        nope_dim=size(settings, "qk_nope_head_dim"),
        rope_dim=size(settings, "qk_rope_head_dim"),
        value_dim=size(settings, "v_head_dim"),
        index_heads=size(settings, "index_n_heads") if sparse else 0,
        index_dim=size(settings, "index_head_dim") if sparse else 0,
        index_topk=size(settings, "index_topk") if sparse else 0,
    )
