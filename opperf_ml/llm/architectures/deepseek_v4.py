"""DeepSeek-V4, which has compressed attention, hyper-connections, and experts in every layer."""

from dataclasses import asdict, replace

from opperf_ml.core.constants import documented
from opperf_ml.core.errors import ConfigError
from opperf_ml.llm.architecture import Architecture, Layer, Tables
from opperf_ml.llm.architectures.decoder import decoder, layer_count, layer_types, routed_experts
from opperf_ml.llm.architectures.settings import refuse_unless, section
from opperf_ml.llm.config import ModelConfig, listed, size
from opperf_ml.llm.layers.compressed_attention import CompressedAttention
from opperf_ml.llm.layers.hyper_connections import HyperConnectedExperts
from opperf_ml.llm.layers.latent_attention import Indexer

_INDEXED_RATIO = 4
_RATIO_OF_TYPE = {
    "sliding_attention": 0,
    "compressed_sparse_attention": _INDEXED_RATIO,
    "heavily_compressed_attention": 128,
}
_INDEX_BYTES = 4  # int32
_STREAM_ELEMENT_BYTES = 2
_ROTARY_BYTES = documented(
    2 * 2 * 4,
    "For each position and rotary dimension, vLLM-Ascend keeps a cosine and a sine in fp32, at two"
    " bases.",
)


def read(config: ModelConfig) -> Architecture:
    refuse_unless(config, use_index_cache=(False,), num_key_value_heads=(1,))
    streams = size(config, "hc_mult", 4)
    windowed = _windowed_attention(config, streams)
    mixers = [_compressed(config, windowed, ratio) for ratio in _ratios(config)]
    routed = routed_experts(config, "n_routed_experts")
    experts = HyperConnectedExperts(**asdict(routed), streams=streams)
    model = decoder(config, mixers, [experts] * len(mixers))
    key_choice_bytes = size(config, "index_topk", 512) * _INDEX_BYTES
    rotary_bytes = (model.longest_context or 0) * windowed.rope_dim * _ROTARY_BYTES
    hash_bytes = _hash_layers(config) * model.vocabulary * experts.topk * _INDEX_BYTES
    return replace(
        model,
        tables=Tables(
            whole_bytes=rotary_bytes + hash_bytes,
            # The last layer's streams are kept for the MTP layer, whether or not it drafts.
            batch_token_bytes=key_choice_bytes + streams * model.hidden * _STREAM_ELEMENT_BYTES,
        ),
        mtp_layer=Layer(windowed, experts),
        mtp_tables=Tables(
            split_parameters=2 * model.vocabulary * model.hidden,  # Its own embedding and head.
            batch_token_bytes=key_choice_bytes,
        ),
    )


def _windowed_attention(config: ModelConfig, streams: int) -> CompressedAttention:
    heads = size(config, "num_attention_heads")
    groups = size(config, "o_groups", 8)
    if heads % groups:
        raise ConfigError(f"o_groups is {groups}; it must divide num_attention_heads ({heads})")
    return CompressedAttention(
        heads=heads,
        head_dim=size(config, "head_dim", 512),
        rope_dim=size(config, "qk_rope_head_dim", 64),
        q_rank=size(config, "q_lora_rank"),
        output_groups=groups,
        output_rank=size(config, "o_lora_rank", 1024),
        window=size(config, "sliding_window", 128),
        streams=streams,
    )


def _compressed(
    config: ModelConfig, windowed: CompressedAttention, ratio: int
) -> CompressedAttention:
    if ratio != _INDEXED_RATIO:
        return replace(windowed, ratio=ratio)
    indexer = Indexer(size(config, "index_n_heads", 64), size(config, "index_head_dim", 128))
    return replace(windowed, ratio=ratio, indexer=indexer, topk=size(config, "index_topk", 512))


def _ratios(config: ModelConfig) -> list[int]:
    """Each layer's, from DeepSeek's own list or from the names that `transformers` writes."""
    for layer_type, ratio in section(config, "compress_rates").items():
        if ratio != _RATIO_OF_TYPE.get(layer_type):
            raise ConfigError(
                f"compress_rates has {ratio!r:.60}, which the step model does not cover"
            )
    count = layer_count(config)
    ratios = listed(config, "compress_ratios")[:count]
    if not ratios:
        types = layer_types(config, "layer_types", tuple(_RATIO_OF_TYPE))
        ratios = [_RATIO_OF_TYPE[layer_type] for layer_type in types]
    if len(ratios) < count:
        raise ConfigError(f"compress_ratios must have an entry for each of the {count} layers")
    for ratio in ratios:
        if ratio not in _RATIO_OF_TYPE.values():
            raise ConfigError(
                f"compress_ratios has {ratio!r:.60}, and the step model covers only 0, 4 and 128"
            )
    return [int(ratio) for ratio in ratios]


def _hash_layers(config: ModelConfig) -> int:
    types = layer_types(config, "mlp_layer_types", ("moe", "hash_moe"))
    return types.count("hash_moe") or size(config, "num_hash_layers", 0)
