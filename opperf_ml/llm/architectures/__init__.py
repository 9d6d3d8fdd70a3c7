"""The architectures that the step model covers: one file for each, and a table from name to reader."""

from opperf_ml.core.errors import ConfigError
from opperf_ml.llm.architectures import (
    deepseek,
    glm4,
    llama,
    llama4,
    minimax,
    mixtral,
    nearest,
    qwen,
    qwen3_next,
)
from opperf_ml.llm.architectures.parts import Architecture
from opperf_ml.llm.config import ModelConfig

_READERS = {  # By the class in `architectures` less its ending, and the `model_type`.
    ("Llama", "llama"): llama.read,
    ("Llama4", "llama4"): llama4.read,
    ("Mistral", "mistral"): llama.read,
    ("Mixtral", "mixtral"): mixtral.read,
    ("GptOss", "gpt_oss"): mixtral.read,
    ("Qwen2", "qwen2"): qwen.read_qwen2,
    ("Qwen2Moe", "qwen2_moe"): qwen.read_qwen2,
    ("Qwen3", "qwen3"): qwen.read_qwen3,
    ("Qwen3Moe", "qwen3_moe"): qwen.read_qwen3_moe,
    ("Qwen3VL", "qwen3_vl"): qwen.read_qwen3,
    ("Qwen3VLMoe", "qwen3_vl_moe"): qwen.read_qwen3_moe,
    ("Qwen3Next", "qwen3_next"): qwen3_next.read,
    ("Qwen3_5", "qwen3_5"): qwen3_next.read,
    ("Qwen3_5Moe", "qwen3_5_moe"): qwen3_next.read,
    ("Glm4Moe", "glm4_moe"): glm4.read,
    ("GlmMoeDsa", "glm_moe_dsa"): deepseek.read_sparse,
    ("DeepseekV2", "deepseek_v2"): deepseek.read,
    ("DeepseekV3", "deepseek_v3"): deepseek.read,
    ("DeepseekV32", "deepseek_v32"): deepseek.read_sparse,
    ("KimiK2", "kimi_k2"): deepseek.read,
    ("KimiK25", "kimi_k25"): deepseek.read,
    ("MiniMaxM2", "minimax_m2"): minimax.read,
}
# Each of these changes the work in a way that only the readers beside it reflect.
_SPECIAL = {
    "attention_chunk_size": (llama4.read,),
    "attn_logit_softcapping": (),
    "dual_chunk_attention_config": (),
    "linear_attn_config": (),
}
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
_OR_APPROXIMATE = "`approximate=True` prices the nearest that it has"


def architecture(settings: ModelConfig, approximate: bool = False) -> Architecture:
    """With `approximate`, what is not covered becomes the nearest blocks that are."""
    try:
        return _covered(settings)
    except ConfigError as refusal:
        if not approximate:
            raise
        return nearest.read(settings, str(refusal).partition(";")[0])


def _covered(settings: ModelConfig) -> Architecture:
    named = settings.get("architectures") or settings.get("model_type")
    if not named:
        raise ConfigError(
            "the config has neither architectures nor model_type; give a Hugging Face config.json"
        )
    name = str(named[0] if isinstance(named, list | tuple) else named)
    stem = (
        name.removesuffix("ForCausalLM")
        .removesuffix("ForConditionalGeneration")
        .removesuffix("_text")
    )
    if not (read := next((read for names, read in _READERS.items() if stem in names), None)):
        covered = ", ".join(class_name for class_name, _ in _READERS)
        raise ConfigError(
            f"the step model does not cover {name:.80}; {_OR_APPROXIMATE}. It covers {covered}"
        )
    for setting, readers in _SPECIAL.items():
        if settings.get(setting) and read not in readers:
            raise ConfigError(
                f"the config sets {setting}, which the step model does not cover; {_OR_APPROXIMATE}"
            )
    if (activation := settings.get("hidden_act", "silu")) not in ("silu", "swish"):
        raise ConfigError(
            f"hidden_act is {activation!r:.60}, and the step model covers only silu; {_OR_APPROXIMATE}"
        )
    if "moe" in stem.lower() and all(settings.get(each) is None for each in _EXPERT_COUNTS):
        raise ConfigError(
            f"the config is of a {name:.80}, but does not say whether it has any experts"
        )
    return read(settings)
