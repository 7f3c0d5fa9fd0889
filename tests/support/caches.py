"""A model for each kind of cache, with the real widths of its layers."""

from benchmarks import families
from benchmarks.families import widths


def _model(architecture, model_type, layers, text):
    usual = {"dtype": "bfloat16", "max_position_embeddings": 131072, "num_hidden_layers": layers}
    return {"architectures": [architecture], "model_type": model_type} | usual | text


def _long(config, **text):
    config["text_config"] |= {"max_position_embeddings": 131072} | text
    return config


_LATENT = {"kv_lora_rank": 512, "q_lora_rank": 768, "qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "v_head_dim": 256}
_EXPERTS = {"n_routed_experts": 64, "n_shared_experts": 1, "num_experts_per_tok": 4, "moe_intermediate_size": 1536}
_INDEX = {"index_head_dim": 128, "index_n_heads": 64, "index_topk": 512}
_MAMBA2 = {"mamba_num_heads": 64, "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 8, "conv_kernel": 4}
_DELTA = {
    "kda_layers": [1, 2, 3],
    "full_attn_layers": [4],
    "num_heads": 32,
    "head_dim": 128,
    "short_conv_kernel_size": 4,
}

QWEN36 = _long(families.QWEN35_EXPERTS.config(40), linear_key_head_dim=128, linear_value_head_dim=128)
GLM47_FLASH = _model(
    "Glm4MoeLiteForCausalLM",
    "glm4_moe_lite",
    47,
    widths(2048, 10240, 20, 20, 154880, first_k_dense_replace=1) | _LATENT | _EXPERTS,
)
DEEPSEEK_V4_FLASH = _model(
    "DeepseekV4ForCausalLM",
    "deepseek_v4",
    43,
    widths(4096, 2048, 64, 1, 129280, head_dim=512, sliding_window=128, compress_ratios=[0, 0, *[4, 128] * 20, 4, 0])
    | {"q_lora_rank": 1024, "o_lora_rank": 1024, "o_groups": 8, "qk_rope_head_dim": 64, "compress_rope_theta": 160000}
    | {"n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 6, "moe_intermediate_size": 2048}
    | {"hc_eps": 1e-06, "hc_mult": 4, "hc_sinkhorn_iters": 20, "num_hash_layers": 3, "swiglu_limit": 10.0}
    | {"hidden_act": "silu", "rms_norm_eps": 1e-06, "norm_topk_prob": True, "routed_scaling_factor": 1.5}
    | {"scoring_func": "sqrtsoftplus", "topk_method": "noaux_tc", "expert_dtype": "fp4", "rope_theta": 10000}
    | {"rope_scaling": {"type": "yarn", "factor": 2, "original_max_position_embeddings": 65536}}
    | {"quantization_config": families.FP8_IN_BLOCKS | {"fmt": "e4m3", "scale_fmt": "ue8m0"}}
    | _INDEX,
)
KINDS = {
    "gated-delta": QWEN36,
    "mamba2": _model(
        "NemotronHForCausalLM",
        "nemotron_h",
        7,
        widths(2688, 1856, 32, 2, 131072, head_dim=128, hybrid_override_pattern="M-M-M*-") | _MAMBA2,
    ),
    "kimi-delta": _model(
        "KimiLinearForCausalLM",
        "kimi_linear",
        4,
        widths(2304, 9216, 32, 32, 163840, linear_attn_config=_DELTA, mla_use_nope=True)
        | {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128},
    ),
    "convolution": _model(
        "Lfm2ForCausalLM",
        "lfm2",
        3,
        widths(2048, 8192, 32, 8, 65536, conv_L_cache=3, layer_types=["conv", "conv", "full_attention"])
        | {"conv_dim": 2048, "block_dim": 2048, "block_ff_dim": 8192},
    ),
    "latent": GLM47_FLASH | {"num_hidden_layers": 4},
    "sparse": _model(
        "GlmMoeDsaForCausalLM",
        "glm_moe_dsa",
        8,
        widths(6144, 12288, 64, 64, 154880, index_topk_freq=4, index_skip_topk_offset=3) | _LATENT | _EXPERTS | _INDEX,
    ),
    "compressed": DEEPSEEK_V4_FLASH,
    "sliding": _long(families.GEMMA4.config(6), use_bidirectional_attention="vision")
    | {"vision_config": {"num_hidden_layers": 1, "default_output_length": 280}},
}
