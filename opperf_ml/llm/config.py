"""A Hugging Face `config.json`, reduced to what decides a step's work."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opperf_ml.core.errors import ConfigError, ShapeError
from opperf_ml.core.fields import Size

GivenConfig = str | os.PathLike[str] | Mapping[str, Any]

_MODEL_TYPES = {
    "LlamaForCausalLM": "llama",
    "MistralForCausalLM": "mistral",
    "MixtralForCausalLM": "mixtral",
    "Qwen2ForCausalLM": "qwen2",
    "Qwen2MoeForCausalLM": "qwen2_moe",
    "Qwen3ForCausalLM": "qwen3",
    "Qwen3MoeForCausalLM": "qwen3_moe",
    "Glm4MoeForCausalLM": "glm4_moe",
    "DeepseekV2ForCausalLM": "deepseek_v2",
    "DeepseekV3ForCausalLM": "deepseek_v3",
    "DeepseekV32ForCausalLM": "deepseek_v32",
}
_EXPERT_COUNTS = {"mixtral": "num_local_experts", "qwen2_moe": "num_experts", "qwen3_moe": "num_experts"}
# Each of these changes the work in a way that no operator list here reflects.
_UNMODELLED = (
    "attention_chunk_size",
    "attn_logit_softcapping",
    "dual_chunk_attention_config",
    "index_topk_freq",
    "index_topk_pattern",
    "linear_attn_config",
    "vision_config",
)
_MOST_BYTES = 2**24
_MOST_LAYERS = 10_000


@dataclass(frozen=True)
class GroupedAttention:
    kv_heads: int
    head_dim: int
    rope_dim: int
    qk_norm: bool
    bias: bool
    window: int
    window_layers: int


@dataclass(frozen=True)
class LatentAttention:
    q_rank: int  # 0 where queries are projected directly.
    kv_rank: int
    nope_dim: int
    rope_dim: int
    value_dim: int
    index_heads: int  # 0 without sparse attention.
    index_dim: int
    index_topk: int


@dataclass(frozen=True)
class Experts:
    layers: int
    count: int
    topk: int
    intermediate: int
    shared_intermediate: int
    shared_gate: bool


@dataclass(frozen=True)
class Architecture:
    layers: int
    hidden: int
    heads: int
    intermediate: int
    mlp_bias: bool
    vocabulary: int
    attention: GroupedAttention | LatentAttention
    experts: Experts | None


def read_config(given: GivenConfig) -> dict[str, Any]:
    """The settings in a mapping, a `config.json`, or the folder that holds one."""
    if isinstance(given, Mapping):
        return dict(given)
    if not isinstance(given, str | os.PathLike):
        raise ConfigError(f"config is {given!r:.60}; it must be the path of a config.json, or a dict of its contents")
    path = Path(given).expanduser()
    path = path / "config.json" if path.is_dir() else path
    try:
        with path.open("rb") as file:
            text = file.read(_MOST_BYTES + 1)
        if len(text) > _MOST_BYTES:
            raise ValueError(f"it is over {_MOST_BYTES >> 20} MiB")
        settings = json.loads(text)
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(f"cannot read {path} as a model's config.json: {error}") from error
    if not isinstance(settings, dict):
        raise ConfigError(f"{path}: a model's config.json is one JSON object")
    return settings


def architecture(settings: Mapping[str, Any]) -> Architecture:
    kind = _model_type(settings)
    for name in _UNMODELLED:
        if settings.get(name):
            raise ConfigError(f"the config sets {name}, which the step model does not cover")
    if (activation := settings.get("hidden_act", "silu")) not in ("silu", "swish"):
        raise ConfigError(f"hidden_act is {activation!r:.60}; the step model covers only silu")
    layers = _size(settings, "num_hidden_layers", most=_MOST_LAYERS)
    experts = _experts(settings, kind, layers)
    return Architecture(
        layers=layers,
        hidden=_size(settings, "hidden_size"),
        heads=_size(settings, "num_attention_heads"),
        intermediate=0 if experts and experts.layers == layers else _size(settings, "intermediate_size"),
        mlp_bias=bool(settings.get("mlp_bias")),
        vocabulary=_size(settings, "vocab_size"),
        attention=_latent(settings, kind) if kind.startswith("deepseek") else _grouped(settings, kind, layers),
        experts=experts,
    )


def _model_type(settings: Mapping[str, Any]) -> str:
    named = settings.get("architectures") or settings.get("model_type")
    if not named:
        raise ConfigError("the config has neither architectures nor model_type; give a Hugging Face config.json")
    name = str(named[0] if isinstance(named, list | tuple) else named)
    kind = _MODEL_TYPES.get(name, name)
    if kind not in _MODEL_TYPES.values():
        raise ConfigError(f"the step model does not cover {name:.80}; it covers {', '.join(_MODEL_TYPES)}")
    return kind


def _size(settings: Mapping[str, Any], name: str, default: int | None = None, most: int = 1_000_000) -> int:
    value = settings.get(name)
    if value is None:
        if default is None:
            raise ConfigError(f"the config has no {name}")
        return default
    try:
        return Size(name, least=0 if default == 0 else 1, most=most).encode(value)
    except ShapeError as error:
        raise ConfigError(f"the config's {error}") from None


def _listed(settings: Mapping[str, Any], name: str) -> list[Any]:
    value = settings.get(name) or []
    if not isinstance(value, list | tuple):
        raise ConfigError(f"the config's {name} is {value!r:.60}; it must be a list")
    return list(value)


def _grouped(settings: Mapping[str, Any], kind: str, layers: int) -> GroupedAttention:
    heads = _size(settings, "num_attention_heads")
    kv_heads = _size(settings, "num_key_value_heads", heads)
    if heads % kv_heads:
        raise ConfigError(f"num_key_value_heads is {kv_heads}; it must divide num_attention_heads ({heads})")
    head_dim = _size(settings, "head_dim", 128 if kind == "qwen3" else max(_size(settings, "hidden_size") // heads, 1))
    rotary = settings.get("partial_rotary_factor") or 1
    if not (isinstance(rotary, int | float) and 0 < rotary <= 1):
        raise ConfigError(f"partial_rotary_factor is {rotary!r:.60}; it must be above 0 and at most 1")
    window_layers = _window_layers(settings, kind, layers)
    return GroupedAttention(
        kv_heads=kv_heads,
        head_dim=head_dim,
        rope_dim=max(int(head_dim * rotary), 1),
        qk_norm=kind.startswith("qwen3") or bool(settings.get("use_qk_norm")),
        bias=kind.startswith("qwen2") or bool(settings.get("attention_bias")),
        window=_size(settings, "sliding_window") if window_layers else 0,
        window_layers=window_layers,
    )


def _window_layers(settings: Mapping[str, Any], kind: str, layers: int) -> int:
    if types := _listed(settings, "layer_types"):
        for each in types:
            if each not in ("full_attention", "sliding_attention"):
                raise ConfigError(f"layer_types has {each!r:.60}, which the step model does not cover")
        return types[:layers].count("sliding_attention")
    if not settings.get("sliding_window"):
        return 0
    if not kind.startswith("qwen"):
        return layers
    return max(layers - _size(settings, "max_window_layers", 0), 0) if settings.get("use_sliding_window") else 0


def _latent(settings: Mapping[str, Any], kind: str) -> LatentAttention:
    sparse = kind == "deepseek_v32" or bool(settings.get("index_topk"))
    return LatentAttention(
        q_rank=_size(settings, "q_lora_rank", None if sparse else 0),
        kv_rank=_size(settings, "kv_lora_rank"),
        nope_dim=_size(settings, "qk_nope_head_dim"),
        rope_dim=_size(settings, "qk_rope_head_dim"),
        value_dim=_size(settings, "v_head_dim"),
        index_heads=_size(settings, "index_n_heads") if sparse else 0,
        index_dim=_size(settings, "index_head_dim") if sparse else 0,
        index_topk=_size(settings, "index_topk") if sparse else 0,
    )


def _experts(settings: Mapping[str, Any], kind: str, layers: int) -> Experts | None:
    if kind in _EXPERT_COUNTS:
        count = _size(settings, "num_local_experts" if "num_local_experts" in settings else _EXPERT_COUNTS[kind])
        every, dense = _size(settings, "decoder_sparse_step", 1), _listed(settings, "mlp_only_layers")
        sparse_layers = sum(layer not in dense and (layer + 1) % every == 0 for layer in range(layers))
    elif kind.startswith(("deepseek", "glm4")):
        count = _size(settings, "n_routed_experts", 0)
        every, first = _size(settings, "moe_layer_freq", 1), _size(settings, "first_k_dense_replace", 0)
        sparse_layers = sum(layer % every == 0 for layer in range(first, layers))
    else:
        return None
    if not (count and sparse_layers):
        return None
    intermediate = _size(settings, "intermediate_size" if kind == "mixtral" else "moe_intermediate_size")
    gated_shared = _size(settings, "shared_expert_intermediate_size", 0)
    return Experts(
        layers=sparse_layers,
        count=count,
        topk=_size(settings, "num_experts_per_tok", most=count),
        intermediate=intermediate,
        shared_intermediate=gated_shared or intermediate * _size(settings, "n_shared_experts", 0),
        shared_gate=gated_shared > 0,
    )
