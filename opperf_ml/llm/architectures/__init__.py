"""The architectures that the step model covers: one file for each, and a table from name to reader."""

from opperf_ml.core.errors import ConfigError
from opperf_ml.llm.architectures import deepseek, glm4, llama, mixtral, qwen
from opperf_ml.llm.architectures.parts import Architecture
from opperf_ml.llm.config import Settings

_READERS = {  # By the class in `architectures`, and the `model_type`.
    ("LlamaForCausalLM", "llama"): llama.read,
    ("MistralForCausalLM", "mistral"): llama.read,
    ("MixtralForCausalLM", "mixtral"): mixtral.read,
    ("Qwen2ForCausalLM", "qwen2"): qwen.read_qwen2,
    ("Qwen2MoeForCausalLM", "qwen2_moe"): qwen.read_qwen2_moe,
    ("Qwen3ForCausalLM", "qwen3"): qwen.read_qwen3,
    ("Qwen3MoeForCausalLM", "qwen3_moe"): qwen.read_qwen3_moe,
    ("Glm4MoeForCausalLM", "glm4_moe"): glm4.read,
    ("DeepseekV2ForCausalLM", "deepseek_v2"): deepseek.read,
    ("DeepseekV3ForCausalLM", "deepseek_v3"): deepseek.read,
    ("DeepseekV32ForCausalLM", "deepseek_v32"): deepseek.read_sparse,
}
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


def architecture(settings: Settings) -> Architecture:
    named = settings.get("architectures") or settings.get("model_type")
    if not named:
        raise ConfigError("the config has neither architectures nor model_type; give a Hugging Face config.json")
    name = str(named[0] if isinstance(named, list | tuple) else named)
    if not (read := next((read for names, read in _READERS.items() if name in names), None)):
        covered = ", ".join(class_name for class_name, _ in _READERS)
        raise ConfigError(f"the step model does not cover {name:.80}; it covers {covered}")
    for setting in _UNMODELLED:
        if settings.get(setting):
            raise ConfigError(f"the config sets {setting}, which the step model does not cover")
    if (activation := settings.get("hidden_act", "silu")) not in ("silu", "swish"):
        raise ConfigError(f"hidden_act is {activation!r:.60}; the step model covers only silu")
    return read(settings)
