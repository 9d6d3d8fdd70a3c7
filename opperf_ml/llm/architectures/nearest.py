"""The nearest layers to an architecture that is not covered, from its config's sizes alone."""

from collections import Counter
from dataclasses import replace
from itertools import chain
from typing import Any

from opperf_ml.core.constants import assumed
from opperf_ml.llm.architecture import Architecture
from opperf_ml.llm.architectures import deepseek
from opperf_ml.llm.architectures.decoder import decoder, grouped_attention, layer_count
from opperf_ml.llm.config import ModelConfig, listed, size
from opperf_ml.llm.layers.base import Mixer
from opperf_ml.llm.layers.grouped_attention import GroupedAttention
from opperf_ml.llm.layers.latent_attention import Indexer, LatentAttention
from opperf_ml.llm.layers.linear_attention import LinearAttention

_OTHER_SPELLINGS = {
    "hidden_size": ("d_model", "n_embd", "model_dim"),
    "num_hidden_layers": ("num_layers", "n_layer", "n_layers"),
    "num_attention_heads": ("n_head", "n_heads", "num_heads"),
    "num_key_value_heads": ("num_kv_heads", "multi_query_group_num", "num_attention_groups"),
    "intermediate_size": ("ffn_hidden_size", "ffn_dim", "d_ff", "n_inner"),
    "vocab_size": ("padded_vocab_size",),
    "n_routed_experts": ("num_local_experts", "num_experts", "moe_num_experts"),
    "num_experts_per_tok": (
        "num_experts_per_token",
        "moe_topk",
        "moe_top_k",
        "moe_k",
        "top_k_experts",
    ),
    "moe_intermediate_size": ("expert_ffn_hidden_size", "intermediate_size"),
    "n_shared_experts": ("num_shared_experts", "moe_num_shared_experts"),
}
_NOT_FOLLOWED = ("compress_ratios", "expert_dtype")
_RECURRENT_WORDS = ("linear", "mamba", "conv")
_LATENT_WIDTH = assumed(512, "DeepSeek's. One KV head this wide is taken for a latent cache.")
_HEAD_DIM = assumed(128, "The commonest head size, for an approximated config that gives none.")


def read(given: ModelConfig, reason: str) -> Architecture:
    """`reason` says why the architecture is not covered."""
    config = _with_usual_sizes(_in_our_spelling(given))
    mlps = deepseek.mlps(config | {"moe_layer_freq": 1})
    model = decoder(config, _mixers(config), mlps)
    assumptions = [reason]
    for sublayer, count in Counter(chain.from_iterable(model.layers)).items():
        assumptions.append(f"{count} layers are taken to have {sublayer.describe()}")
    if ignored := [name for name in _NOT_FOLLOWED if config.get(name)]:
        assumptions.append(f"{' and '.join(ignored)} are not followed")
    return replace(model, assumptions=tuple(assumptions))


def _in_our_spelling(given: ModelConfig) -> dict[str, Any]:
    """A size that has no spelling in the config becomes None."""
    config = dict(given)
    for name, other_names in _OTHER_SPELLINGS.items():
        values = [config.get(spelling) for spelling in (name, *other_names)]
        sizes = [value for value in values if isinstance(value, int) and value > 0]
        config[name] = sizes[0] if sizes else None
    return config


def _with_usual_sizes(config: dict[str, Any]) -> dict[str, Any]:
    hidden = size(config, "hidden_size")
    intermediate = config["intermediate_size"] or 8 * hidden // 3
    return config | {
        "intermediate_size": intermediate,
        "moe_intermediate_size": config["moe_intermediate_size"] or intermediate,
        "num_attention_heads": config["num_attention_heads"] or max(hidden // _HEAD_DIM, 1),
    }


def _mixers(config: ModelConfig) -> list[Mixer]:
    count = layer_count(config)
    attention = _latent_attention(config) if _is_latent(config) else grouped_attention(config)
    types = [str(layer_type) for layer_type in listed(config, "layer_types")] + [""] * count
    return [_mixer_of_type(config, layer_type, attention) for layer_type in types[:count]]


def _mixer_of_type(config: ModelConfig, layer_type: str, attention: Mixer) -> Mixer:
    if any(word in layer_type for word in _RECURRENT_WORDS):
        heads = size(config, "num_attention_heads")
        return LinearAttention(heads, heads, _HEAD_DIM, _HEAD_DIM, convolution=4)
    if "sliding" in layer_type and isinstance(attention, GroupedAttention):
        return replace(attention, window=size(config, "sliding_window", 0))
    return attention


def _is_latent(config: ModelConfig) -> bool:
    if config.get("kv_lora_rank"):
        return True
    return config["num_key_value_heads"] == 1 and size(config, "head_dim", 0) >= _LATENT_WIDTH


def _latent_attention(config: ModelConfig) -> LatentAttention:
    heads = size(config, "num_attention_heads")
    dense = LatentAttention(
        heads=heads,
        q_rank=size(config, "q_lora_rank", 0),
        kv_rank=size(config, "kv_lora_rank", _LATENT_WIDTH),
        nope_dim=size(config, "qk_nope_head_dim", _HEAD_DIM),
        rope_dim=size(config, "qk_rope_head_dim", 0) or _HEAD_DIM // 2,
        value_dim=size(config, "v_head_dim", _HEAD_DIM),
    )
    topk = size(config, "index_topk", 0)
    if not topk:
        return dense
    indexer = Indexer(
        heads=size(config, "index_n_heads", heads),
        head_dim=size(config, "index_head_dim", _HEAD_DIM),
    )
    return replace(dense, topk=topk, indexer=indexer)
