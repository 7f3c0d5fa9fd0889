"""What a request takes of the KV cache, in the blocks that vLLM makes. tests/cuda/caches.py holds it to vLLM's own."""

import bisect
import math
from dataclasses import dataclass, replace
from functools import cached_property

from vllm_worker.model.layers import INDEXED_RATIO, Layers

_SCALE_BYTES = 4  # of an index's entry
_LATENT_BLOCK_TOKENS = 128  # in a model that also has state
# DeepSeek V4's cache is always in FP8. Each part of it has blocks of its own length.
_COMPRESSED_ENTRY_BYTES = 584
_COMPRESSED_PAGE_STEP_BYTES = 576
_COMPRESSED_BLOCK_TOKENS = 256
_COMPRESSED_WINDOW_BLOCK_TOKENS = 64


@dataclass(frozen=True)
class KvLayout:
    caches: tuple[Layers, ...]
    value_bytes: float
    tensor_parallel: int
    pipeline_parallel: int
    block_tokens: int
    in_flight_tokens: int  # a window keeps these too until their step is done
    context_parallel: int = 1
    model_value_bytes: int = 2
    state_value_bytes: int | None = None  # where the user has set it
    caches_prefixes: bool = True
    draft_tokens: int = 0

    def request_bytes(self, tokens: int, *, at_least: bool = False) -> int:
        """`at_least` leaves out padding and tokens in flight, which depend on vLLM's release."""
        if at_least:
            return int(sum(self._on_this_gpu(layers.count) * self._own_bytes(layers, tokens) for layers in self.caches))
        if self._is_compressed:
            return int(self._compressed_blocks(tokens) * self._compressed_block_bytes)
        size_bytes = 0.0
        for layers in self.caches:
            size_bytes += self._on_this_gpu(self._padded_count(layers)) * self._page_bytes(layers, tokens)
        return int(size_bytes)

    def requests_held(self, cache_bytes: float, tokens: int) -> int:
        """The tokens in flight are those of one step, so all requests share the room for them."""
        first_bytes = self.request_bytes(tokens)
        if cache_bytes < first_bytes:
            return 0
        return 1 + int((cache_bytes - first_bytes) // replace(self, in_flight_tokens=1).request_bytes(tokens))

    def longest_context(self, cache_bytes: float, limit: int) -> int:
        return bisect.bisect_right(range(1, limit + 1), cache_bytes, key=self.request_bytes)

    def capacity_tokens(self, cache_bytes: float, context: int) -> int:
        """vLLM's "KV cache size": the requests of this length that fit, times their length."""
        per_request = self.request_bytes(context)
        return int(max(0, cache_bytes) / per_request * context) if per_request else 0

    def state_block_bytes(self) -> float:
        """Returns 0 for a model with no state. A block has a page for each layer of a group, and a state fills one."""
        return self._state_page_bytes and self._state_page_bytes * self._on_this_gpu(self._group_size)

    def _on_this_gpu(self, layer_count: int) -> int:
        return math.ceil(layer_count / self.pipeline_parallel)

    def _token_bytes(self, layers: Layers) -> float:
        heads = max(1, layers.kv_heads // self.tensor_parallel)  # with more GPUs than heads, heads are copied
        index_bytes = layers.index_values + _SCALE_BYTES if layers.index_values else 0
        return (heads * layers.values_per_head * self.value_bytes + index_bytes) / layers.tokens_per_entry

    def _state_bytes(self, layers: Layers) -> float:
        value_bytes = self.state_value_bytes or (4 if layers.has_float32_state else self.model_value_bytes)
        size_bytes = layers.state_values * value_bytes + layers.convolution_values * self.model_value_bytes
        return size_bytes / self.tensor_parallel

    def _own_bytes(self, layers: Layers, tokens: int) -> float:
        if layers.kind == "state":
            return self._state_bytes(layers)
        kept = min(tokens, layers.window - 1) if layers.kind == "window" else tokens / self.context_parallel
        return math.ceil(kept / self.block_tokens) * self.block_tokens * self._token_bytes(layers)

    def _page_bytes(self, layers: Layers, tokens: int) -> float:
        """Returns the size of all pages that a request takes in one such layer."""
        if layers.kind == "state":
            return self._state_pages(layers) * self._state_page_bytes
        block_tokens = self._attention_block_tokens
        blocks = math.ceil(tokens / self.context_parallel / block_tokens)
        if layers.kind == "window":
            blocks = self._window_blocks(tokens, layers.window, block_tokens)
        return blocks * block_tokens * self._token_bytes(layers)

    def _window_blocks(self, tokens: int, window: int, block_tokens: int) -> int:
        """There is one more, as a window need not begin where a block does."""
        return math.ceil(min(tokens, window - 1 + self.in_flight_tokens) / block_tokens) + 1

    def _state_pages(self, layers: Layers) -> int:
        """For the prefix cache, a request keeps its state at the last block's end too."""
        kept = 2 + layers.keeps_a_checkpoint if self.caches_prefixes else 1
        return kept + self.draft_tokens

    @cached_property
    def _largest_state_bytes(self) -> float:
        return max((self._state_bytes(layers) for layers in self.caches if layers.kind == "state"), default=0)

    @cached_property
    def _largest_token_bytes(self) -> float:
        return max((self._token_bytes(layers) for layers in self.caches if layers.kind != "state"), default=0)

    @cached_property
    def _attention_block_tokens(self) -> int:
        """All pages are of one size, so attention's blocks grow until a state fits into one."""
        if not (self._largest_state_bytes and self._largest_token_bytes):
            return self.block_tokens
        step = self.block_tokens
        if any(layers.is_latent for layers in self.caches):
            step = max(step, _LATENT_BLOCK_TOKENS)
        return step * math.ceil(self._largest_state_bytes / self._largest_token_bytes / step)

    @cached_property
    def _state_page_bytes(self) -> float:
        if not self._largest_state_bytes:
            return 0
        return max(self._largest_state_bytes, self._attention_block_tokens * self._largest_token_bytes)

    def _padded_count(self, layers: Layers) -> int:
        """Layers of different kinds share one pool of blocks, in groups of equal size."""
        if all(other.kind == "full" for other in self.caches):
            return layers.count
        return math.ceil(layers.count / self._group_size) * self._group_size

    @cached_property
    def _group_size(self) -> int:
        fewest = min(layers.count for layers in self.caches)
        most = max(layers.count for layers in self.caches)
        return most if most < 1.5 * fewest else fewest

    @cached_property
    def _compressed(self) -> list[Layers]:
        return [layers for layers in self.caches if layers.tokens_per_entry > 1]

    @property
    def _is_compressed(self) -> bool:
        return bool(self._compressed)

    @cached_property
    def _compressed_block_bytes(self) -> int:
        """A block has a page of each compressed layer, and of each index. Every other part takes whole blocks too."""

        def page_bytes(layers: Layers, entry_bytes: int) -> int:
            size_bytes = _COMPRESSED_BLOCK_TOKENS // layers.tokens_per_entry * entry_bytes
            return math.ceil(size_bytes / _COMPRESSED_PAGE_STEP_BYTES) * _COMPRESSED_PAGE_STEP_BYTES

        size_bytes = 0
        for layers in self._compressed:
            index_bytes = page_bytes(layers, layers.index_values + _SCALE_BYTES) if layers.index_values else 0
            size_bytes += self._on_this_gpu(layers.count) * (page_bytes(layers, _COMPRESSED_ENTRY_BYTES) + index_bytes)
        return size_bytes

    def _compressed_blocks(self, tokens: int) -> int:
        """Most are the compressors', which keep every token in flight in float32, four or eight to a block."""
        blocks = math.ceil(tokens / _COMPRESSED_BLOCK_TOKENS)
        layers_in_a_block = max(layers.count for layers in self._compressed) + 1
        for layers in self.caches:
            if layers.kind == "window":
                groups = math.ceil(layers.count / layers_in_a_block)
                blocks += groups * self._window_blocks(tokens, layers.window, _COMPRESSED_WINDOW_BLOCK_TOKENS)
            elif layers.tokens_per_entry == INDEXED_RATIO:  # its entries overlap
                blocks += self._window_blocks(tokens, 2 * layers.tokens_per_entry, block_tokens=4)
            else:
                blocks += self._window_blocks(tokens, layers.tokens_per_entry, block_tokens=8)
        return blocks
