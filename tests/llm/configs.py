"""Made-up models, one for each kind of layer."""

DENSE = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_hidden_layers": 12,
    "vocab_size": 50_000,
    "torch_dtype": "bfloat16",
}
WINDOWED = {**DENSE, "use_sliding_window": True, "sliding_window": 1024, "max_window_layers": 4}
MOE = {
    **DENSE,
    "architectures": ["Qwen2MoeForCausalLM"],
    "model_type": "qwen2_moe",
    "num_experts": 32,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1024,
    "shared_expert_intermediate_size": 4096,
    "mlp_only_layers": [0],
}
LATENT = {
    **DENSE,
    "architectures": ["DeepseekV3ForCausalLM"],
    "q_lora_rank": 768,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "n_routed_experts": 32,
    "n_shared_experts": 1,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1024,
    "first_k_dense_replace": 2,
}
SPARSE = {
    **LATENT,
    "architectures": ["DeepseekV32ForCausalLM"],
    "index_n_heads": 16,
    "index_head_dim": 128,
    "index_topk": 1024,
}
HYBRID = {
    **MOE,
    "architectures": ["Qwen3NextForCausalLM"],
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
_LOCAL_EXPERTS = {
    **DENSE,
    "num_local_experts": 32,
    "num_experts_per_tok": 2,
    "intermediate_size": 1024,
}
CONFIGS = {
    "dense": DENSE,
    "windowed": WINDOWED,
    "moe": MOE,
    "latent": LATENT,
    "sparse": SPARSE,
    "hybrid": HYBRID,
}
# With these, every reader in llm/architectures has one.
ARCHITECTURES = {
    **CONFIGS,
    "llama": {**DENSE, "architectures": ["LlamaForCausalLM"]},
    "qwen3 moe": {
        **MOE,
        "architectures": ["Qwen3MoeForCausalLM"],
        "shared_expert_intermediate_size": None,
    },
    "glm4": {**LATENT, "architectures": ["Glm4MoeForCausalLM"], "partial_rotary_factor": 0.5},
    "minimax": {**_LOCAL_EXPERTS, "architectures": ["MiniMaxM2ForCausalLM"], "use_qk_norm": True},
    "gpt-oss": {
        **_LOCAL_EXPERTS,
        "architectures": ["GptOssForCausalLM"],
        "head_dim": 64,
        "sliding_window": 128,
        "layer_types": ["sliding_attention", "full_attention"] * 6,
    },
    "llama4": {
        **_LOCAL_EXPERTS,
        "architectures": ["Llama4ForCausalLM"],
        "num_experts_per_tok": 1,
        "attention_chunk_size": 8192,
    },
}
