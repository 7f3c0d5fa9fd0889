"""Where one GPU's memory goes. docs/internals/estimates.md gives the evidence."""

import math
import re
from dataclasses import dataclass

from vllm_worker.config.flags import Options
from vllm_worker.fit.case import Parallel
from vllm_worker.fit.hardware import Hardware
from vllm_worker.fit.kv_layout import KvLayout
from vllm_worker.fit.quantization import Precision, precision
from vllm_worker.model.checkpoint import Checkpoint, quantized_weights
from vllm_worker.model.parts import Metadata
from vllm_worker.model.shape import Shape, text_config
from vllm_worker.units import GIB

DEFAULT_UTILIZATION = 0.92
CUDA_CONTEXT_BYTES = 0.5 * GIB  # taken before vLLM measures what is free
_SAMPLER_BYTES_PER_LOGIT = 4
_COUNT_BYTES_PER_LOGIT = 4  # for the penalties, vLLM counts each sequence's tokens
_LIBRARIES_BYTES = 0.15 * GIB
_EXPERTS_LIBRARIES_BYTES = 0.15 * GIB
_LATENT_CHUNK_TOKENS = 65_536
_LATENT_GRAPH_BYTES_PER_HEAD = 0.085 * GIB  # on Hopper, at 512 sequences or more
_SPARSE_WORKSPACE_BYTES_PER_ENTRY = 5 * 576 * 2
_ENCODER_BYTES_PER_VALUE = 28
_GRAPH_BYTES_PER_LAYER = 0.0125 * GIB  # at 256 sequences
_GEMMA4_VIDEO_TOKENS = 2496  # vLLM makes its step long enough for one
_SPARSE_FP8_VALUE_BYTES = 656 / 576  # with scales, and the rotary part in 16 bits
_STATE_DTYPE_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}
_MXFP4_VALUE_BYTES = 17 / 32
_NCCL_GIB = {8.0: 0.5, 9.0: 1.7, 10.0: 1.7, 10.3: 1.7}  # its buffers, by the capability of cards with NVLink
_NCCL_WITHOUT_NVLINK_GIB = 0.1
_CPU_RUNTIME_BYTES = 1.0 * GIB


@dataclass(frozen=True)
class Batch:
    tokens: int
    sequences: int


@dataclass(frozen=True)
class Budget:
    allowed_bytes: float  # the share of the device that vLLM may take
    weight_bytes: float
    activation_bytes: float
    graph_bytes: float
    runtime_bytes: float  # kernels' workspaces and NCCL's buffers, which stay after the profile run
    fixed_kv_bytes: float | None
    kv_layout: KvLayout
    offloaded_bytes: float = 0
    compilers_bytes: float = 0  # what a start that does not compile would need beyond this, should it have to after all

    @property
    def overhead_bytes(self) -> float:
        return self.activation_bytes + self.graph_bytes + self.runtime_bytes

    @property
    def spare_bytes(self) -> float:
        return self.allowed_bytes - self.weight_bytes - self.overhead_bytes

    @property
    def kv_bytes(self) -> float:
        return self.spare_bytes if self.fixed_kv_bytes is None else self.fixed_kv_bytes


def batch_limits(options: Options, hardware: Hardware) -> Batch:
    """Returns the user's, else the defaults of vLLM's server for this card."""
    if hardware.device == "cpu":
        default = Batch(2048, 128)
    elif hardware.total_bytes < 70 * GIB or hardware.capability == 8.0:  # 8.0 is the A100
        default = Batch(2048, 256)
    else:
        default = Batch(16384 if hardware.total_bytes >= 160 * GIB else 8192, 1024)
    if options.get("performance_mode") == "throughput":
        default = Batch(2 * default.tokens, 2 * default.sequences)
    tokens: int = options.get("max_num_batched_tokens", default.tokens)
    if options.get("enable_chunked_prefill") is False:
        tokens = max(tokens, options.get("max_model_len", 0))
    return Batch(tokens, options.get("max_num_seqs", min(tokens, default.sequences)))


def estimate(
    metadata: Metadata,
    options: Options,
    hardware: Hardware,
    *,
    sized_after_warmup: bool,
    is_never_compiled: bool = False,
) -> Budget:
    checkpoint = metadata.checkpoint
    shape = metadata.checkpoint.shape
    chosen = precision(checkpoint, options, hardware)
    batch = batch_limits(options, hardware)
    parallel = Parallel.of(options)
    tensor = parallel.tensor
    on_gpu = hardware.device == "cuda"

    weight_bytes = _weight_bytes(checkpoint, chosen, options) + _adapter_bytes(shape, chosen, options)
    draft = metadata.draft
    if draft:
        weight_bytes += _weight_bytes(draft, precision(draft, {"dtype": chosen.dtype}, hardware), {})
    weight_bytes *= parallel.share_of_weights(shape.expert_parameters / shape.parameters if shape else 0)
    offloaded = _offloaded_bytes(weight_bytes, shape, options)
    layout = _kv_layout(metadata, options, hardware, chosen, batch)
    asked_context = options.get("max_model_len", 0)
    context = asked_context if asked_context > 0 else checkpoint.context_limit or 0
    activation_bytes = _activation_bytes(shape, batch, chosen, options, tensor, context) if shape else GIB
    with_the_compiler_bytes = max(activation_bytes, _compilers_peak_bytes(shape, chosen, options))
    if options.get("compilation_config", {}).get("mode") != 0 and not is_never_compiled:
        activation_bytes = with_the_compiler_bytes
    has_graphs = on_gpu and not options.get("enforce_eager")
    fixed_kv_bytes = options.get("kv_cache_memory_bytes")
    blocks = options.get("num_gpu_blocks_override")
    if blocks:
        fixed_kv_bytes = blocks * layout.request_bytes(layout.block_tokens, at_least=True)
    return Budget(
        allowed_bytes=_allowed_bytes(options, hardware, activation_bytes, sized_after_warmup),
        weight_bytes=weight_bytes - offloaded,
        activation_bytes=activation_bytes,
        graph_bytes=_graph_bytes(shape, batch, hardware, parallel) if has_graphs else 0,
        runtime_bytes=_runtime_bytes(shape, batch, hardware, tensor, context) if on_gpu else _CPU_RUNTIME_BYTES,
        fixed_kv_bytes=fixed_kv_bytes,
        kv_layout=layout,
        offloaded_bytes=offloaded,
        compilers_bytes=0 if is_never_compiled else with_the_compiler_bytes - activation_bytes,
    )


def _kv_layout(metadata: Metadata, options: Options, hardware: Hardware, chosen: Precision, batch: Batch) -> KvLayout:
    shape = metadata.checkpoint.shape
    caches = shape.caches if shape else ()
    parallel = Parallel.of(options)
    on_gpu = hardware.device == "cuda"
    step_tokens = batch.tokens
    block_tokens = 16 if on_gpu else 128
    if text_config(metadata.checkpoint.config).get("use_bidirectional_attention") == "vision":  # as in Gemma 4
        has_long_blocks = hardware.capability == 10.0 or (hardware.capability == 9.0 and chosen.kv_value_bytes == 1)
        block_tokens = 64 if has_long_blocks else block_tokens
        if "max_num_batched_tokens" not in options and takes(options, "video"):
            step_tokens = max(step_tokens, _GEMMA4_VIDEO_TOKENS)
    return KvLayout(
        caches,
        _cached_value_bytes(metadata.checkpoint, chosen, options, hardware) * _draft_factor(metadata),
        parallel.tensor,
        parallel.pipeline,
        block_tokens=options.get("block_size", block_tokens),
        in_flight_tokens=step_tokens * (2 if on_gpu else 1),
        context_parallel=parallel.decode_context * parallel.prefill_context,
        model_value_bytes=chosen.value_bytes,
        state_value_bytes=_STATE_DTYPE_BYTES.get(options.get("mamba_ssm_cache_dtype", "auto")),
        caches_prefixes=options.get("enable_prefix_caching", True) and options.get("mamba_cache_mode") != "none",
        draft_tokens=_draft_tokens(options),
    )


def _cached_value_bytes(checkpoint: Checkpoint, chosen: Precision, options: Options, hardware: Hardware) -> float:
    """Each card has its own kernels for sparse attention, and they have their own forms of FP8."""
    caches = checkpoint.shape.caches if checkpoint.shape else ()
    if any(layers.tokens_per_entry > 1 for layers in caches):
        return 1
    if not any(layers.index_values for layers in caches):
        return chosen.kv_value_bytes
    asked = options.get("kv_cache_dtype", "auto")
    if hardware.capability == 12.0 or asked == "fp8_ds_mla":
        return _SPARSE_FP8_VALUE_BYTES
    if hardware.capability == 9.0:  # it passes over a checkpoint's own FP8 cache
        return _SPARSE_FP8_VALUE_BYTES if "fp8" in asked else 2
    if hardware.capability in (10.0, 10.3) and checkpoint.model_type == "glm_moe_dsa" and asked == "auto":
        return 1
    return chosen.kv_value_bytes


def _draft_tokens(options: Options) -> int:
    tokens = options.get("speculative_config", {}).get("num_speculative_tokens")
    return tokens if isinstance(tokens, int) and tokens > 0 else 0


def _offloaded_bytes(weight_bytes: float, shape: Shape | None, options: Options) -> float:
    """A GPU offloads the last layers of each group, less those fetched ahead, or else a fixed amount."""
    group = options.get("offload_group_size")
    if group:
        layers = shape.layers if shape else 32 * group
        away = layers // group * options.get("offload_num_in_group", 1) - options.get("offload_prefetch_step", 1)
        return float(weight_bytes * min(1, max(0, away / layers)))
    return float(min(weight_bytes, options.get("cpu_offload_gb", 0) * GIB))


def _allowed_bytes(options: Options, hardware: Hardware, activation_bytes: float, sized_after_warmup: bool) -> float:
    if "kv_cache_memory_bytes" in options:  # vLLM then ignores the share
        return hardware.free_bytes
    if not sized_after_warmup:
        return float(hardware.total_bytes * options.get("gpu_memory_utilization", DEFAULT_UTILIZATION))
    margin_bytes = max(GIB, 0.75 * activation_bytes)
    share_bytes: float = hardware.total_bytes * options.get("gpu_memory_utilization", 1.0)
    return min(share_bytes, hardware.free_bytes - CUDA_CONTEXT_BYTES - margin_bytes)


def _weight_bytes(checkpoint: Checkpoint, chosen: Precision, options: Options) -> float:
    weights = checkpoint.weights
    kept_share = 1 - weights.encoder_share if is_text_only(checkpoint, options) else 1
    if chosen.online_bits:
        weights = quantized_weights(checkpoint.shape, weights.float_values, chosen.online_bits, guessed=False)
    size_bytes = weights.float_values * chosen.value_bytes + weights.packed_bytes
    return (size_bytes + _padding_bytes(checkpoint, chosen)) * kept_share


def _padding_bytes(checkpoint: Checkpoint, chosen: Precision) -> float:
    """The kernels for MXFP4 experts round both of their widths up, and gpt-oss's 2,880 is far from round."""
    shape = checkpoint.shape
    if not (shape and shape.experts and chosen.method == "mxfp4"):
        return 0
    expert_width = shape.ffn_width / max(1, shape.active_experts)
    padded = 256 * math.ceil(shape.hidden / 256) * 128 * math.ceil(expert_width / 128)
    return shape.expert_parameters * (padded / (shape.hidden * expert_width) - 1) * _MXFP4_VALUE_BYTES


def takes(options: Options, modality: str) -> bool:
    limit = options.get("limit_mm_per_prompt", {}).get(modality)
    count = limit.get("count") if isinstance(limit, dict) else limit
    return not options.get("language_model_only") and count != 0


def is_text_only(checkpoint: Checkpoint, options: Options) -> bool:
    """vLLM leaves out a tower whose modalities all have a limit of 0."""
    modalities = ["image"] + [name for name in ("video", "audio") if re.search(name, " ".join(checkpoint.config))]
    return not any(takes(options, modality) for modality in modalities)


def _adapter_bytes(shape: Shape | None, chosen: Precision, options: Options) -> float:
    """Slots are allocated at the largest rank for all seven projections, whatever the adapters hold."""
    if not (shape and options.get("enable_lora")):
        return 0
    widths = shape.layers * (9.5 * shape.hidden + 3 * shape.ffn_width)
    return float(options.get("max_loras", 1) * options.get("max_lora_rank", 16) * widths * chosen.value_bytes)


def _draft_factor(metadata: Metadata) -> float:
    """A draft model keeps its own keys and values in the same cache."""

    def values_per_token(checkpoint: Checkpoint | None) -> int:
        caches = checkpoint.shape.caches if checkpoint and checkpoint.shape else ()
        return sum(layers.count * layers.kv_heads * layers.values_per_head for layers in caches)

    return 1 + values_per_token(metadata.draft) / max(1, values_per_token(metadata.checkpoint))


def _activation_bytes(
    shape: Shape, batch: Batch, chosen: Precision, options: Options, tensor: int, context: int
) -> float:
    """Returns the highest of three peaks, which do not coincide."""
    forward = batch.tokens * (3 * shape.ffn_width / tensor + 6 * shape.hidden) * chosen.value_bytes
    # Latent attention unpacks the keys and values of a long prompt, a chunk at a time.
    chunk_tokens = min(_LATENT_CHUNK_TOKENS, max(8 * context, 64 * batch.sequences))
    forward = max(forward, chunk_tokens * shape.unpacked_values / tensor * chosen.value_bytes + forward / 2)
    sampler = batch.sequences * shape.vocab * _SAMPLER_BYTES_PER_LOGIT if shape.caches else 0
    encoder = shape.encoder_values * _ENCODER_BYTES_PER_VALUE if takes(options, "image") else 0
    return max(forward, sampler, encoder)


def _compilers_peak_bytes(shape: Shape | None, chosen: Precision, options: Options) -> float:
    """torch.compile tunes its kernels on a random copy of their inputs, of which the embedding is the largest."""
    if shape is None or options.get("enforce_eager"):
        return 0
    return shape.vocab * shape.hidden * chosen.value_bytes / Parallel.of(options).tensor


def _graph_bytes(shape: Shape | None, batch: Batch, hardware: Hardware, parallel: Parallel) -> float:
    layers = (shape.layers if shape else 32) / parallel.pipeline
    batch_factor = (min(batch.sequences, 1024) / 256) ** 0.55
    expert_factor = 1.6 if shape and shape.experts else 1
    size_bytes = float(_GRAPH_BYTES_PER_LAYER * layers * batch_factor * expert_factor)
    is_dense_and_latent = shape and shape.unpacked_values and not any(each.index_values for each in shape.caches)
    if shape and is_dense_and_latent and hardware.capability == 9.0:  # its kernel keeps 32 partial sums for a token
        size_bytes += _LATENT_GRAPH_BYTES_PER_HEAD * shape.heads / parallel.tensor * min(1, batch.sequences / 512)
    return size_bytes


def _runtime_bytes(shape: Shape | None, batch: Batch, hardware: Hardware, tensor: int, context: int) -> float:
    size_bytes = _LIBRARIES_BYTES
    if shape and shape.caches:
        size_bytes += batch.sequences * shape.vocab * _COUNT_BYTES_PER_LOGIT
    if shape and shape.experts:
        size_bytes += _EXPERTS_LIBRARIES_BYTES + _workspace_bytes(shape, batch, tensor, context)
    if tensor > 1:
        size_bytes += _NCCL_GIB.get(hardware.capability, _NCCL_WITHOUT_NVLINK_GIB) * GIB
    return size_bytes


def _workspace_bytes(shape: Shape, batch: Batch, tensor: int, context: int) -> float:
    """The experts and sparse attention take turns in one."""
    expert_width = shape.ffn_width / max(1, shape.active_experts) / tensor
    routed_values = batch.tokens * shape.active_experts * (max(2 * expert_width, shape.hidden) + shape.hidden)
    entries = max((context / layers.tokens_per_entry for layers in shape.caches if layers.index_values), default=0)
    return max(2 * routed_values, entries * _SPARSE_WORKSPACE_BYTES_PER_ENTRY)
