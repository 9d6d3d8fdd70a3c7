"""Small made-up models of the newer families, and of those that have towers."""

SIZES = {
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "num_hidden_layers": 6,
    "vocab_size": 1000,
    "torch_dtype": "bfloat16",
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 256}


def named(name, **settings):
    return {**SIZES, "architectures": [f"{name}ForCausalLM"], **settings}


FAMILIES = {
    "glm": named("Glm"),
    "glm 0414": named("Glm4"),
    "glm flash": named(
        "Glm4MoeLite",
        **EXPERTS,
        n_routed_experts=8,
        n_shared_experts=1,
        q_lora_rank=128,
        kv_lora_rank=256,
        qk_nope_head_dim=96,
        qk_rope_head_dim=32,
        v_head_dim=128,
    ),
    "gemma3": named("Gemma3", sliding_window=256),
    "gemma4": named(
        "Gemma4",
        layer_types=["sliding_attention", "full_attention"] * 3,
        global_head_dim=128,
        num_kv_shared_layers=2,
        use_double_wide_mlp=True,
        hidden_size_per_layer_input=32,
        vocab_size_per_layer_input=1000,
    ),
    "gemma4 experts": named(
        "Gemma4Unified",
        enable_moe_block=True,
        num_experts=8,
        top_k_experts=2,
        moe_intermediate_size=256,
        attention_k_eq_v=True,
        global_head_dim=128,
        num_global_key_value_heads=1,
    ),
    "minimax m3": named(
        "MiniMaxM3Sparse",
        hidden_act="swigluoai",
        intermediate_size=256,
        dense_intermediate_size=1024,
        shared_intermediate_size=256,
        num_local_experts=8,
        num_experts_per_tok=2,
        num_mtp_modules=1,
        moe_layer_freq=[0, 0, 1, 1, 1, 1],
        sparse_attention_config={
            "sparse_attention_freq": [0, 0, 1, 1, 1, 1],
            "sparse_num_index_heads": 2,
            "sparse_index_dim": 32,
            "sparse_topk_blocks": 4,
        },
    ),
    "deepseek v4": named(
        "DeepseekV4",
        **EXPERTS,
        n_routed_experts=8,
        n_shared_experts=1,
        num_key_value_heads=1,
        head_dim=256,
        q_lora_rank=128,
        o_groups=4,
        o_lora_rank=64,
        index_n_heads=8,
        index_head_dim=64,
        index_topk=512,
        num_hash_layers=2,
        num_nextn_predict_layers=1,
        max_position_embeddings=2**20,
        compress_ratios=[128, 0, 4, 128, 4, 4, 0],
    ),
}
