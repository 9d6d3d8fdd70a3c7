"""The architectures that the step model covers: a file for each, and a table of their names."""

from collections.abc import Callable
from typing import NamedTuple

from opperf_ml.core.errors import ConfigError
from opperf_ml.llm.architecture import Architecture
from opperf_ml.llm.architectures import (
    deepseek,
    deepseek_v4,
    gemma,
    glm,
    llama,
    minimax,
    minimax_m3,
    nearest,
    qwen,
    qwen3_next,
    towers,
)
from opperf_ml.llm.architectures.settings import OR_APPROXIMATE
from opperf_ml.llm.config import ModelConfig
from opperf_ml.llm.refusals import NotCoveredError, reason_of

Reader = Callable[[ModelConfig], Architecture]


class Covered(NamedTuple):
    class_name: str  # As in a config's `architectures`, less its ending.
    model_type: str
    read: Reader
    encoders: towers.Towers = towers.NONE
    other_names: tuple[str, ...] = ()


COVERED = (
    Covered("Llama", "llama", llama.read),
    Covered("Llama4", "llama4", llama.read_llama4, towers.LLAMA4),
    Covered("Mistral", "mistral", llama.read),
    Covered("Mixtral", "mixtral", llama.read_mixtral),
    Covered("GptOss", "gpt_oss", llama.read_mixtral),
    Covered("Qwen2", "qwen2", qwen.read_qwen2),
    Covered("Qwen2Moe", "qwen2_moe", qwen.read_qwen2),
    Covered("Qwen2VL", "qwen2_vl", qwen.read_qwen2, towers.QWEN2_VL),
    Covered("Qwen2_5_VL", "qwen2_5_vl", qwen.read_qwen2, towers.QWEN25_VL),
    Covered(
        "Qwen2_5Omni",
        "qwen2_5_omni",
        qwen.read_qwen2,
        towers.QWEN25_OMNI,
        other_names=("Qwen2_5OmniModel", "Qwen2OmniNaViT"),
    ),
    Covered("Qwen3", "qwen3", qwen.read_qwen3),
    Covered("Qwen3Moe", "qwen3_moe", qwen.read_qwen3_moe),
    Covered("Qwen3VL", "qwen3_vl", qwen.read_qwen3, towers.QWEN3_VL),
    Covered("Qwen3VLMoe", "qwen3_vl_moe", qwen.read_qwen3_moe, towers.QWEN3_VL),
    Covered("Qwen3OmniMoe", "qwen3_omni_moe", qwen.read_qwen3_moe, towers.QWEN3_OMNI),
    Covered("Qwen3Next", "qwen3_next", qwen3_next.read),
    Covered("Qwen3_5", "qwen3_5", qwen3_next.read, towers.QWEN35),
    Covered("Qwen3_5Moe", "qwen3_5_moe", qwen3_next.read, towers.QWEN35),
    Covered("Gemma3", "gemma3", gemma.read_gemma3, towers.GEMMA3),
    Covered("Gemma4", "gemma4", gemma.read_gemma4, towers.GEMMA4),
    Covered("Gemma4Unified", "gemma4_unified", gemma.read_gemma4_unified),
    Covered("Glm", "glm", glm.read_dense),
    Covered("Glm4", "glm4", glm.read_dense_0414),
    Covered("Glm4MoeLite", "glm4_moe_lite", glm.read_flash),
    Covered("Glm4Moe", "glm4_moe", deepseek.read_glm4_moe),
    Covered("GlmMoeDsa", "glm_moe_dsa", deepseek.read_sparse),
    Covered("DeepseekV2", "deepseek_v2", deepseek.read),
    # Kimi-K2.5's text_config goes by this name.
    Covered("DeepseekV3", "deepseek_v3", deepseek.read, towers.KIMI),
    Covered("DeepseekV32", "deepseek_v32", deepseek.read_sparse),
    Covered("DeepseekV4", "deepseek_v4", deepseek_v4.read),
    Covered("KimiK2", "kimi_k2", deepseek.read, towers.KIMI),
    Covered("KimiK25", "kimi_k25", deepseek.read, towers.KIMI),
    Covered("MiniMaxM2", "minimax_m2", minimax.read),
    Covered(
        "MiniMaxM3Sparse",
        "minimax_m3_vl",
        minimax_m3.read,
        towers.MINIMAX,
        other_names=("MiniMaxM3VL", "minimax_m3"),
    ),
)
# Each of these settings changes the work in a way that only the readers beside it follow.
_SPECIAL_SETTINGS: dict[str, tuple[Reader, ...]] = {
    "attention_chunk_size": (llama.read_llama4,),
    "attn_logit_softcapping": (),
    "dual_chunk_attention_config": (),
    "linear_attn_config": (),
}
_NAME_ENDINGS = ("ForCausalLM", "ForConditionalGeneration", "Thinker", "_text", "_thinker")
_SWIGLU_NAMES = ("silu", "swish", "swigluoai")
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


def read_architecture(config: ModelConfig, approximate: bool = False) -> Architecture:
    """With `approximate`, what is not covered becomes the nearest layers that are."""
    try:
        name = _architecture_name(config)
        covered = _covered(name)
        _check_settings(config, name, covered.read)
        return towers.with_towers(covered.read(config), config, covered.encoders)
    except ConfigError as refusal:
        if not approximate:
            raise
        return towers.with_towers(nearest.read(config, reason_of(refusal)), config, towers.NONE)


def _architecture_name(config: ModelConfig) -> str:
    names = config.get("architectures") or config.get("model_type")
    if not names:
        raise NotCoveredError(
            "the config has neither architectures nor model_type",
            "give a Hugging Face config.json",
        )
    return str(names[0] if isinstance(names, list | tuple) else names)


def _covered(name: str) -> Covered:
    stem = name
    for ending in _NAME_ENDINGS:
        stem = stem.removesuffix(ending)
    for covered in COVERED:
        if stem in (covered.class_name, covered.model_type, *covered.other_names):
            return covered
    class_names = ", ".join(covered.class_name for covered in COVERED)
    raise NotCoveredError(
        f"the step model does not cover {name:.80}",
        f"{OR_APPROXIMATE}. It covers {class_names}",
    )


def _check_settings(config: ModelConfig, name: str, read: Reader) -> None:
    for setting, readers in _SPECIAL_SETTINGS.items():
        if config.get(setting) and read not in readers:
            reason = f"the config sets {setting}, which the step model does not cover"
            raise NotCoveredError(reason, OR_APPROXIMATE)
    activation = config.get("hidden_act", "silu")
    if activation not in _SWIGLU_NAMES:
        reason = f"hidden_act is {activation!r:.60}, and the step model covers only silu"
        raise NotCoveredError(reason, OR_APPROXIMATE)
    if "moe" in name.lower() and all(config.get(count) is None for count in _EXPERT_COUNTS):
        raise ConfigError(
            f"the config is of a {name:.80}, but does not say whether it has any experts"
        )
