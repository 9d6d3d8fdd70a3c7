"""MiniMax-M3, most of whose layers attend to a few blocks of keys.

MiniMax's own configs and those that `transformers` writes spell the kinds of layer differently.
"""

from dataclasses import asdict, replace

from opperf_ml.core.errors import ConfigError
from opperf_ml.llm.architecture import Architecture, Layer
from opperf_ml.llm.architectures.decoder import (
    decoder,
    dense_mlp,
    grouped_attention,
    layer_count,
    layer_types,
    routed_experts,
)
from opperf_ml.llm.architectures.settings import refuse_unless, section, with_defaults
from opperf_ml.llm.config import ModelConfig, listed, size
from opperf_ml.llm.layers.block_sparse_attention import BlockSparseAttention
from opperf_ml.llm.layers.grouped_attention import GroupedAttention
from opperf_ml.llm.layers.latent_attention import Indexer

_DEFAULTS = {
    "head_dim": 128,
    "rotary_dim": 64,
    "dense_intermediate_size": 12_288,
    "shared_intermediate_size": 3072,
}
_ATTENTION_TYPES = ("full_attention", "indexed_attention", "minimax_m3_sparse")


def read(given: ModelConfig) -> Architecture:
    refuse_unless(given, attention_output_gate=(False,), qk_norm_type=("per_head",))
    config = with_defaults(given, _DEFAULTS)
    full = replace(grouped_attention(config), qk_norm="head")
    sparse = _sparse_attention(config, full)
    dense = dense_mlp(config, "dense_intermediate_size")
    experts = routed_experts(config, "num_local_experts", "intermediate_size")
    experts = replace(experts, shared_intermediate=size(config, "shared_intermediate_size", 0))
    mixers = [sparse if is_sparse else full for is_sparse in _has_sparse_attention(config)]
    mlps = [experts if is_routed else dense for is_routed in _has_experts(config)]
    return replace(decoder(config, mixers, mlps), mtp_layer=Layer(sparse, experts))


def _sparse_attention(config: ModelConfig, full: GroupedAttention) -> BlockSparseAttention:
    sparse = section(config, "sparse_attention_config")

    def index_size(minimax_name: str, name: str, default: int) -> int:
        return size(sparse, minimax_name, size(config, name, default))

    return BlockSparseAttention(
        **asdict(full),
        indexer=Indexer(
            heads=index_size("sparse_num_index_heads", "index_n_heads", 4),
            head_dim=index_size("sparse_index_dim", "index_head_dim", 128),
        ),
        blocks=index_size("sparse_topk_blocks", "index_topk_blocks", 16),
        block_tokens=index_size("sparse_block_size", "index_block_size", 128),
    )


def _has_sparse_attention(config: ModelConfig) -> list[bool]:
    if types := layer_types(config, "layer_types", _ATTENTION_TYPES):
        return [layer_type != "full_attention" for layer_type in types]
    sparse = section(config, "sparse_attention_config")
    return _flags(sparse, "sparse_attention_freq", layer_count(config), default=False)


def _has_experts(config: ModelConfig) -> list[bool]:
    if types := layer_types(config, "mlp_layer_types", ("sparse", "dense")):
        return [layer_type == "sparse" for layer_type in types]
    return _flags(config, "moe_layer_freq", layer_count(config), default=True)


def _flags(config: ModelConfig, name: str, count: int, *, default: bool) -> list[bool]:
    flags = listed(config, name) or [default] * count
    if len(flags) < count:
        raise ConfigError(f"{name} must have an entry for each of the {count} layers")
    return [bool(flag) for flag in flags[:count]]
