"""Dimensions of well-known models, and small files in their formats."""

import array
import json
import math
import random
import struct

from benchmarks.rig import one_layer_model
from vllm_worker.config.deployment import read_deployment
from vllm_worker.config.schema import WITHOUT_ENGINE
from vllm_worker.fit.case import Case
from vllm_worker.fit.hardware import Card, empty_cards
from vllm_worker.model.parts import find_parts
from vllm_worker.units import GIB


def llama(layers, hidden, ffn, heads, kv_heads, vocab, context, **more):
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": ffn,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocab,
        "max_position_embeddings": context,
        "torch_dtype": "bfloat16",
    } | more


AWQ = {"quantization_config": {"quant_method": "awq", "bits": 4}}
LLAMA3_70B = llama(80, 8192, 28672, 64, 8, 128256, 8192)
LLAMA3_8B = llama(32, 4096, 14336, 32, 8, 128256, 8192)
LLAMA31_8B = LLAMA3_8B | {"max_position_embeddings": 131072}
LLAMA2_7B = llama(32, 4096, 11008, 32, 32, 32000, 4096, torch_dtype="float16")
QWEN3_30B_A3B = llama(48, 2048, 6144, 32, 4, 151936, 40960, head_dim=128, moe_intermediate_size=768) | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "num_experts": 128,
    "num_experts_per_tok": 8,
}
TINY = llama(2, 64, 128, 2, 2, 1000, 2048)

_BYTES = {"F32": 4, "F16": 2, "BF16": 2, "I32": 4, "F8_E4M3": 1}


def safetensors_header(tensors):
    """`tensors` maps a name to its dtype and shape. Gives the header, and the length of the data after it."""
    entries, offset = {}, 0
    for name, (dtype, shape) in tensors.items():
        size = math.prod(shape) * _BYTES[dtype]
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [offset, offset + size]}
        offset += size
    header = json.dumps(entries).encode()
    return struct.pack("<Q", len(header)) + header, offset


def safetensors(tensors, fill=b"\x01"):
    header, size = safetensors_header(tensors)
    return header + (fill * size)[:size]


def repo_files(config=TINY, **more):
    return {
        "config.json": json.dumps(config).encode(),
        "tokenizer.json": b"{}",
        "model.safetensors": safetensors({"model.embed_tokens.weight": ("BF16", [1000, 64])}),
    } | more


def adapter(strength=1.0, rank=8, width=64, module="self_attn.o_proj", **config):
    prefix = f"base_model.model.model.layers.0.{module}"
    tensors = {f"{prefix}.lora_A.weight": ("F32", [rank, width]), f"{prefix}.lora_B.weight": ("F32", [width, rank])}
    config = {"r": rank, "lora_alpha": 64, "target_modules": ["o_proj"], "base_model_name_or_path": "org/base"} | config
    fill = struct.pack("<5f", *(strength * value for value in (0.3, -0.2, 0.1, 0.25, -0.15)))
    return {"adapter_config.json": json.dumps(config).encode(), "adapter_model.safetensors": safetensors(tensors, fill)}


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def card(size_gib, count=1, capability=8.6):
    return empty_cards(Card("GPU", size_gib, capability), count)


def case_for(folder, config, checkpoint_gib, hardware, schema=WITHOUT_ENGINE, **env):
    (folder / "config.json").write_text(json.dumps(config))
    deployment = read_deployment({"MODEL_NAME": str(folder)} | env, schema)
    parts = find_parts(deployment, planning_only=True, size_bytes=int(checkpoint_gib * GIB))
    return Case.of(deployment, parts.metadata, hardware, schema)


def varied_model(folder):
    """One random layer. Dummy weights repeat a token, which would hide a stream that went on at the wrong place."""
    one_layer_model(folder)
    chance, layer = random.Random(1), "model.layers.0"
    shapes = {f"{layer}.self_attn.{name}_proj": [64, 64] for name in "qkvo"}
    shapes |= {f"{layer}.mlp.{name}_proj": [128, 64] for name in ("gate", "up")}
    shapes |= {f"{layer}.mlp.down_proj": [64, 128], "model.embed_tokens": [49152, 64], "model.norm": [64]}
    shapes |= {f"{layer}.{name}_layernorm": [64] for name in ("input", "post_attention")}
    header, size = safetensors_header({f"{name}.weight": ("F32", shape) for name, shape in shapes.items()})
    values = array.array("f", (chance.gauss(0, 0.5) for _ in range(size // 4)))
    (folder / "model.safetensors").write_bytes(header + values.tobytes())
    return {"MODEL_NAME": str(folder)}
