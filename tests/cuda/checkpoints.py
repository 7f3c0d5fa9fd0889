"""Checkpoints of real sizes, with the real names of their tensors, as sparse files that take no room."""

import json
import os
import shutil

from tests.support.models import AWQ, llama, safetensors_header

DENSE = llama(32, 4096, 14336, 32, 8, 128256, 8192)  # Llama 3 8B
QUANTIZED = llama(24, 5120, 13824, 40, 8, 152064, 32768, torch_dtype="float16") | {  # half of Qwen2.5 14B AWQ
    "quantization_config": AWQ["quantization_config"] | {"group_size": 128, "zero_point": True, "version": "gemm"}
}
EXPERTS = llama(
    4, 4096, 14336, 32, 8, 49152, 8192, num_local_experts=8, num_experts_per_tok=2
) | {  # of Mixtral's layers
    "architectures": ["MixtralForCausalLM"],
    "model_type": "mixtral",
}
# Qwen3.5 in small. Its code initialises CUDA as it is imported.
HYBRID = {
    "architectures": ["Qwen3_5ForConditionalGeneration"],
    "model_type": "qwen3_5",
    "text_config": {
        "model_type": "qwen3_5_text",
        "dtype": "bfloat16",
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "hidden_size": 1024,
        "intermediate_size": 2048,
        "vocab_size": 49152,
        "max_position_embeddings": 8192,
    },
    "vision_config": {"depth": 1, "out_hidden_size": 1024},
}


def write_checkpoint(folder, config, tokenizer_folder):
    shutil.copytree(tokenizer_folder, folder, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    header, size = safetensors_header(tensors_of(config))
    (folder / "model.safetensors").write_bytes(header)
    os.truncate(folder / "model.safetensors", len(header) + size)
    return {"MODEL_NAME": str(folder)}


def tensors_of(config):
    hidden, ffn = config["hidden_size"], config["intermediate_size"]
    kv = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    dtype = "F16" if config["torch_dtype"] == "float16" else "BF16"
    linears = {
        f"self_attn.{name}_proj": (width, hidden) for name, width in zip("qkvo", (hidden, kv, kv, hidden), strict=True)
    }
    if experts := config.get("num_local_experts"):
        linears["block_sparse_moe.gate"] = (experts, hidden)
        shapes = {"w1": (ffn, hidden), "w2": (hidden, ffn), "w3": (ffn, hidden)}
        linears |= {
            f"block_sparse_moe.experts.{n}.{name}": shape for n in range(experts) for name, shape in shapes.items()
        }
    else:
        linears |= {"mlp.gate_proj": (ffn, hidden), "mlp.up_proj": (ffn, hidden), "mlp.down_proj": (hidden, ffn)}
    layer = {f"{name}_layernorm.weight": (dtype, [hidden]) for name in ("input", "post_attention")}
    for name, (outputs, inputs) in linears.items():
        if "quantization_config" in config:
            layer[f"{name}.qweight"] = ("I32", [inputs, outputs // 8])
            layer[f"{name}.qzeros"] = ("I32", [inputs // 128, outputs // 8])
            layer[f"{name}.scales"] = (dtype, [inputs // 128, outputs])
        else:
            layer[f"{name}.weight"] = (dtype, [outputs, inputs])
    tensors = {
        f"model.layers.{n}.{name}": entry for n in range(config["num_hidden_layers"]) for name, entry in layer.items()
    }
    embeddings = dict.fromkeys(("model.embed_tokens.weight", "lm_head.weight"), (dtype, [config["vocab_size"], hidden]))
    return tensors | embeddings | {"model.norm.weight": (dtype, [hidden])}
