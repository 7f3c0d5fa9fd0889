"""Where one GPU's memory goes, and what a request takes of the KV cache. docs/fit.md gives the evidence."""

import math
from dataclasses import dataclass

from vllm_worker.config.flags import Options
from vllm_worker.model.checkpoint import Checkpoint, quantized_weights
from vllm_worker.model.parts import Metadata
from vllm_worker.model.shape import Layers, Shape
from vllm_worker.plan.hardware import Hardware
from vllm_worker.plan.quantization import Precision, precision
from vllm_worker.plan.setup import Parallel
from vllm_worker.units import GIB

_STATE_VALUE_BYTES = 4
_PADDED_PAGE = 1.02  # it also holds the convolution's state, and is rounded up to whole tokens


@dataclass(frozen=True)
class KvLayout:
    caches: tuple[Layers, ...]
    value_bytes: float
    tensor_parallel: int
    pipeline_parallel: int
    block_tokens: int
    in_flight_tokens: int  # a window keeps these too until their step is done
    context_parallel: int = 1

    def request_bytes(self, tokens: int, *, at_least: bool = False) -> int:
        """`at_least` leaves out padding and tokens in flight, which depend on vLLM's release."""
        return int(
            sum(
                math.ceil((layers.count if at_least else self._padded_count(layers)) / self.pipeline_parallel)
                * self._layer_bytes(layers, tokens, 0 if at_least else self.in_flight_tokens)
                for layers in self.caches
            )
        )

    def longest_context(self, cache_bytes: float, limit: int) -> int:
        shortest = 0
        longest = limit
        while shortest < longest:
            middle = (shortest + longest + 1) // 2
            if self.request_bytes(middle) <= cache_bytes:
                shortest = middle
            else:
                longest = middle - 1
        return shortest

    def capacity_tokens(self, cache_bytes: float, context: int) -> int:
        """vLLM's "KV cache size": the requests of this length that fit, times their length."""
        per_request = self.request_bytes(context)
        return int(max(0, cache_bytes) / per_request * context) if per_request else 0

    def state_block_bytes(self) -> float:
        """Returns 0 for a model with no state. A block has a page for each layer of a group, and a state fills one."""
        page_bytes = max((self._layer_bytes(each, 0, 0) for each in self.caches if each.kind == "state"), default=0)
        return page_bytes and _PADDED_PAGE * page_bytes * math.ceil(self._group_size() / self.pipeline_parallel)

    def _layer_bytes(self, layers: Layers, tokens: int, in_flight_tokens: int) -> float:
        if layers.kind == "state":
            return layers.state_values * _STATE_VALUE_BYTES / self.tensor_parallel
        blocks = math.ceil(tokens / self.context_parallel / self.block_tokens)
        if layers.kind == "window":
            kept = min(tokens, layers.window - 1 + in_flight_tokens)
            spare_blocks = 1 if in_flight_tokens else 0  # a window need not begin where a block does
            blocks = math.ceil(kept / self.block_tokens) + spare_blocks
        heads = max(1, layers.kv_heads // self.tensor_parallel)  # with more GPUs than heads, heads are copied
        return blocks * self.block_tokens * heads * layers.values_per_head * self.value_bytes / layers.tokens_per_entry

    def _padded_count(self, layers: Layers) -> int:
        """Layers of different kinds share one pool of blocks, in groups of equal size."""
        if any(other.tokens_per_entry > 1 for other in self.caches):  # their blocks are packed
            return layers.count
        return math.ceil(layers.count / self._group_size()) * self._group_size()

    def _group_size(self) -> int:
        fewest = min(layers.count for layers in self.caches)
        most = max(layers.count for layers in self.caches)
        return most if most < 1.5 * fewest else fewest


DEFAULT_UTILIZATION = 0.92
CUDA_CONTEXT_BYTES = 0.5 * GIB  # taken before vLLM measures what is free
_SAMPLER_BYTES_PER_LOGIT = 8
_ENCODER_BYTES_PER_VALUE = 28
_GRAPH_BYTES_PER_LAYER = 0.0125 * GIB  # at 256 sequences
_CPU_RUNTIME_BYTES = 1.0 * GIB
_LEAST_SHARE = 0.98
_LEAST_SHARE_OF_A_GUESS = 0.8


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
    runtime_bytes: float  # kernels' workspaces and NCCL's buffers, which torch does not see
    fixed_kv_bytes: float | None
    kv_layout: KvLayout
    least_weight_bytes: float = 0  # under the kindest assumptions
    offloaded_bytes: float = 0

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


def estimate(metadata: Metadata, options: Options, hardware: Hardware, *, sized_after_warmup: bool) -> Budget:
    checkpoint = metadata.checkpoint
    shape = metadata.checkpoint.shape
    chosen = precision(checkpoint, options, hardware)
    batch = batch_limits(options, hardware)
    parallel = Parallel.of(options)
    tensor = parallel.tensor
    pipeline = parallel.pipeline
    on_gpu = hardware.device == "cuda"

    weight_bytes = _weight_bytes(checkpoint, chosen, options) + _adapter_bytes(shape, chosen, options)
    caches = shape.caches if shape else ()
    draft = metadata.draft
    if draft:
        weight_bytes += _weight_bytes(draft, precision(draft, {"dtype": chosen.dtype}, hardware), {})
    weight_bytes *= parallel.share_of_weights(shape.expert_parameters / shape.parameters if shape else 0)
    offloaded = _offloaded_bytes(weight_bytes, shape, options)
    layout = KvLayout(
        caches,
        chosen.kv_value_bytes * _draft_factor(metadata),
        tensor,
        pipeline,
        block_tokens=options.get("block_size", 16 if on_gpu else 128),
        in_flight_tokens=batch.tokens * (2 if on_gpu else 1),
        context_parallel=parallel.decode_context * parallel.prefill_context,
    )
    activation_bytes = _activation_bytes(shape, batch, chosen, options, tensor) if shape else GIB
    fixed_kv_bytes = options.get("kv_cache_memory_bytes")
    blocks = options.get("num_gpu_blocks_override")
    if blocks:
        fixed_kv_bytes = blocks * layout.request_bytes(layout.block_tokens, at_least=True)
    return Budget(
        allowed_bytes=_allowed_bytes(options, hardware, activation_bytes, sized_after_warmup),
        weight_bytes=weight_bytes - offloaded,
        activation_bytes=activation_bytes,
        graph_bytes=_graph_bytes(shape, batch) / pipeline if on_gpu and not options.get("enforce_eager") else 0,
        runtime_bytes=_runtime_bytes(shape, hardware, tensor) if on_gpu else _CPU_RUNTIME_BYTES,
        fixed_kv_bytes=fixed_kv_bytes,
        kv_layout=layout,
        least_weight_bytes=max(0, weight_bytes * _least_share(checkpoint, options) - offloaded),
        offloaded_bytes=offloaded,
    )


def _offloaded_bytes(weight_bytes: float, shape: Shape | None, options: Options) -> float:
    """A GPU offloads the last layers of each group, less those fetched ahead, or else a fixed amount."""
    group = options.get("offload_group_size")
    if group:
        layers = shape.layers if shape else 32 * group
        away = layers // group * options.get("offload_num_in_group", 1) - options.get("offload_prefetch_step", 1)
        return float(weight_bytes * min(1, max(0, away / layers)))
    return float(min(weight_bytes, options.get("cpu_offload_gb", 0) * GIB))


def _least_share(checkpoint: Checkpoint, options: Options) -> float:
    weights = checkpoint.weights
    shape = checkpoint.shape
    share = (_LEAST_SHARE_OF_A_GUESS if weights.guessed else _LEAST_SHARE) - weights.doubtful_share
    if 0 in options.get("limit_mm_per_prompt", {}).values():  # a tower that nothing can reach is not loaded
        share -= weights.encoder_share
    if shape and not shape.tied_head and (options.get("runner") == "pooling" or "convert" in options):
        share -= shape.vocab * shape.hidden / shape.parameters  # nor is the output head
    return share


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
    kept_share = 1 - weights.encoder_share if options.get("language_model_only") else 1
    if chosen.online_bits:
        weights = quantized_weights(checkpoint.shape, weights.float_values, chosen.online_bits, guessed=False)
    return (weights.float_values * chosen.value_bytes + weights.packed_bytes) * kept_share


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


def _activation_bytes(shape: Shape, batch: Batch, chosen: Precision, options: Options, tensor: int) -> float:
    """Returns the highest of four peaks, which do not coincide."""
    forward = batch.tokens * (3 * shape.ffn_width / tensor + 6 * shape.hidden) * chosen.value_bytes
    sampler = batch.sequences * shape.vocab * _SAMPLER_BYTES_PER_LOGIT if shape.caches else 0
    # torch.compile tunes its kernels on a random copy of their inputs, of which the embedding is the largest.
    compiler = 0 if options.get("enforce_eager") else shape.vocab * shape.hidden * chosen.value_bytes / tensor
    sees_images = not options.get("language_model_only") and options.get("limit_mm_per_prompt", {}).get("image") != 0
    encoder = shape.encoder_values * _ENCODER_BYTES_PER_VALUE if sees_images else 0
    return max(forward, sampler, compiler, encoder)


def _graph_bytes(shape: Shape | None, batch: Batch) -> float:
    layers = shape.layers if shape else 32
    batch_factor = (min(batch.sequences, 1024) / 256) ** 0.55
    expert_factor = 1.6 if shape and shape.experts else 1
    return float(_GRAPH_BYTES_PER_LAYER * layers * batch_factor * expert_factor)


def _runtime_bytes(shape: Shape | None, hardware: Hardware, tensor: int) -> float:
    size_gib = 0.6 if shape and shape.experts else 0.3  # of workspaces
    if tensor > 1:
        size_gib += 1.7 if hardware.capability in (9.0, 10.0) else 0.5  # NCCL's buffers; NVLink switches cost more
    return size_gib * GIB
