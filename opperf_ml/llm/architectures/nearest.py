"""The nearest blocks to an architecture that is not covered, from its config's sizes alone."""

from dataclasses import replace

from opperf_ml.llm.architectures import deepseek
from opperf_ml.llm.architectures.decoder import decoder, grouped_attention, layers
from opperf_ml.llm.architectures.parts import (
    Architecture,
    DenseMlp,
    Experts,
    GroupedAttention,
    Indexer,
    LatentAttention,
    LinearAttention,
    Mixer,
    Mlp,
)
from opperf_ml.llm.config import ModelConfig, listed, size

_SPELLINGS = {  # Ours, then other configs'.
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
_LATENT_WIDTH = 512  # One KV head this wide is a latent cache in all but name.
_HEAD_DIM = 128


def read(given: ModelConfig, reason: str) -> Architecture:
    settings = {"intermediate_size": None, **given}
    for name, others in _SPELLINGS.items():
        values = (settings.get(each) for each in (name, *others))
        settings[name] = next(
            (value for value in values if isinstance(value, int) and value > 0), None
        )
    assumed, hidden = [reason], size(settings, "hidden_size")
    settings["intermediate_size"] = settings["intermediate_size"] or 8 * hidden // 3
    settings["moe_intermediate_size"] = (
        settings["moe_intermediate_size"] or settings["intermediate_size"]
    )
    settings["num_attention_heads"] = settings["num_attention_heads"] or max(hidden // _HEAD_DIM, 1)
    mlps = deepseek.mlps({**settings, "moe_layer_freq": 1})
    model = decoder(settings, _mixers(settings), mlps)
    for part in dict.fromkeys(each for block in model.blocks for each in (block.mixer, block.mlp)):
        count = sum(block.count for block in model.blocks if part in (block.mixer, block.mlp))
        assumed.append(f"{count} layers are taken to have {_described(part)}")
    if ignored := [name for name in _NOT_FOLLOWED if settings.get(name)]:
        assumed.append(f"{' and '.join(ignored)} are not followed")
    return replace(model, assumptions=tuple(assumed))


def _mixers(settings: ModelConfig) -> list[Mixer]:
    count, heads = len(layers(settings)), size(settings, "num_attention_heads")
    is_one_wide_head = (
        settings["num_key_value_heads"] == 1 and size(settings, "head_dim", 0) >= _LATENT_WIDTH
    )
    attention: Mixer = (
        _latent(settings)
        if settings.get("kv_lora_rank") or is_one_wide_head
        else grouped_attention(settings)
    )
    by_word: dict[str, Mixer] = dict.fromkeys(
        ("linear", "mamba", "conv"),
        LinearAttention(heads, heads, _HEAD_DIM, _HEAD_DIM, convolution=4),
    )
    if isinstance(attention, GroupedAttention):
        by_word["sliding"] = replace(attention, window=size(settings, "sliding_window", 0))
    types = [str(each) for each in listed(settings, "layer_types")] + [""] * count
    return [
        next((mixer for word, mixer in by_word.items() if word in each), attention)
        for each in types[:count]
    ]


def _latent(settings: ModelConfig) -> LatentAttention:
    heads, topk = size(settings, "num_attention_heads"), size(settings, "index_topk", 0)
    return LatentAttention(
        heads=heads,
        q_rank=size(settings, "q_lora_rank", 0),
        kv_rank=size(settings, "kv_lora_rank", _LATENT_WIDTH),
        nope_dim=size(settings, "qk_nope_head_dim", _HEAD_DIM),
        rope_dim=size(settings, "qk_rope_head_dim", 0) or _HEAD_DIM // 2,
        value_dim=size(settings, "v_head_dim", _HEAD_DIM),
        topk=topk,
        indexer=Indexer(
            size(settings, "index_n_heads", heads), size(settings, "index_head_dim", _HEAD_DIM)
        )
        if topk
        else None,
    )


def _described(part: Mixer | Mlp) -> str:
    match part:
        case GroupedAttention():
            keys = f"a window of {part.window}" if part.window else "every key"
            return f"attention over {keys}, with {part.kv_heads} KV heads of {part.head_dim}"
        case LatentAttention():
            keys = (
                f"the {part.topk} keys that an indexer picks from all" if part.topk else "every key"
            )
            return f"latent attention of rank {part.kv_rank} over {keys}"
        case LinearAttention():
            return f"linear attention with {part.heads} heads of {part.value_dim}"
        case DenseMlp():
            return f"a SwiGLU MLP of width {part.intermediate}"
        case Experts():
            return f"{part.topk} of {part.count} SwiGLU experts of width {part.intermediate}"
