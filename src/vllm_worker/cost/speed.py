"""How fast a worker serves a load, from what each step reads, computes and sends. docs/internals/ has the evidence."""

from dataclasses import dataclass
from functools import cached_property

from vllm_worker.fit.case import Case, Parallel
from vllm_worker.fit.hardware import Rates
from vllm_worker.fit.memory import batch_limits
from vllm_worker.fit.quantization import precision
from vllm_worker.fit.variants import task_of
from vllm_worker.fit.verdict import Plan
from vllm_worker.model.shape import Shape

RANGE_FACTOR = 1.35  # to either side of an estimate
# The rate of an embedder or a reranker has been held to no run. The range's top is about the card's peak.
POOLING_RANGE = (1 / 1.5, 1.2)
_HOST_MS_PER_INPUT = 1  # assumed, to tokenize it and to answer
_FP8_CAPABILITY = 8.9
_FP4_CAPABILITY = 10.0
_NVLINK_GB_S = 100  # no PCIe slot is as fast


@dataclass(frozen=True)
class Load:
    users: int = 1  # requests under way at once
    input_tokens: int = 1000
    output_tokens: int = 500
    least_tokens_per_s: float = 0  # for each user
    cached_tokens: int = 0  # of the input: a prefix that the worker has seen before
    max_first_token_s: float = 0
    has_affinity: bool = False  # a caller can return to the worker that it had

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens


@dataclass(frozen=True)
class Speed:
    """The speed of one worker."""

    token_ms: float
    first_token_ms: float  # with the wait in the queue
    output_tokens_per_s: float
    queue_ms: float

    @property
    def user_tokens_per_s(self) -> float:
        return 1000 / self.token_ms


@dataclass(frozen=True)
class Constants:
    """Fitted to public runs."""

    weight_read_share: float = 0.81  # each share is of the card's peak
    cache_read_share: float = 0.6
    arithmetic_share: float = 0.8
    attention_share: float = 0.13  # a single token's attention fills little of a tensor core
    pcie_share: float = 0.21
    nvlink_share: float = 0.28
    layer_ms: float = 0.05  # kernels too small to fill the card
    expert_layer_ms: float = 0.049
    sequence_ms: float = 0.054  # scheduling and sampling
    nvlink_hop_ms: float = 0.004
    pcie_hop_ms: float = 0.01
    spread_of_routing: float = 0.46  # tokens favour the same experts
    prefill_in_the_way: float = 0.65  # prompts that arrive together delay each other, not the decoding
    prompts_ahead_power: float = 0.52  # of the batch: how many prompts a first token waits for


FITTED = Constants()


def requests_held(plan: Plan, load: Load) -> int | None:
    """Counts requests at their full length. Returns None if the cache is not understood, or there is none."""
    request_bytes = plan.budget.kv_layout.request_bytes(load.tokens)
    if plan.failure:
        return 0
    if not (plan.knows_cache and request_bytes):
        return None
    return plan.budget.kv_layout.requests_held(plan.budget.kv_bytes, load.tokens) * Parallel.of(plan.options).data


def requests_at_once(case: Case, plan: Plan, load: Load) -> int:
    most = batch_limits(plan.options, case.hardware).sequences * Parallel.of(plan.options).data
    held = requests_held(plan, load)
    return most if held is None else max(1, min(most, held))


def estimate_speed(case: Case, plan: Plan, load: Load, constants: Constants = FITTED) -> Speed | None:
    """Returns None for a card whose rates are not known, and for a model that does not start or writes no text."""
    shape = case.metadata.checkpoint.shape
    rates = case.hardware.rates
    if plan.failure or not (shape and rates) or task_of(case) != "text":
        return None
    steps = _Steps(case, plan, shape, rates, constants)
    running = min(load.users, requests_at_once(case, plan, load))
    batch = max(1, running / Parallel.of(plan.options).data)
    decode_ms = steps.decode_ms(batch, load.input_tokens + load.output_tokens // 2)
    cached_tokens = load.cached_tokens if plan.options.get("enable_prefix_caching", True) else 0
    prefill_ms = steps.prefill_ms(load.input_tokens) - steps.prefill_ms(cached_tokens)
    others_ms = (batch - 1) * prefill_ms  # each other user brings one prompt while this one is served
    token_ms = decode_ms + constants.prefill_in_the_way * others_ms / load.output_tokens
    first_ms = 2 * decode_ms + prefill_ms * batch**constants.prompts_ahead_power  # the step under way, then its own
    request_ms = first_ms + token_ms * (load.output_tokens - 1)
    queue_ms = request_ms * (load.users - running) / running
    return Speed(token_ms, first_ms + queue_ms, 1000 * running * load.output_tokens / request_ms, queue_ms)


def estimate_input_ms(case: Case, plan: Plan, tokens: int) -> float | None:
    """Returns how long one input keeps an embedder or a reranker busy, which is a prefill and nothing else."""
    shape = case.metadata.checkpoint.shape
    rates = case.hardware.rates
    if plan.failure or not (shape and rates) or task_of(case) != "pooling":
        return None
    prefill_ms = _Steps(case, plan, shape, rates, FITTED).prefill_ms(tokens)
    return _HOST_MS_PER_INPUT + prefill_ms / Parallel.of(plan.options).data


@dataclass(frozen=True)
class _Steps:
    case: Case
    plan: Plan
    shape: Shape
    rates: Rates
    constants: Constants

    @cached_property
    def parallel(self) -> Parallel:
        return Parallel.of(self.plan.options)

    def decode_ms(self, batch: float, context: int) -> float:
        shape = self.shape
        constants = self.constants
        cache_bytes = batch * self.plan.budget.kv_layout.request_bytes(context, at_least=True)
        read_bytes = self._weight_bytes(batch) / constants.weight_read_share + cache_bytes / constants.cache_read_share
        read_ms = self.parallel.pipeline * read_bytes / self.rates.memory_gb_s / 1e6
        offload_ms = self.plan.budget.offloaded_bytes / min(self.rates.link_gb_s, 64) / 1e6
        layers_ms = shape.layers * (constants.layer_ms + (constants.expert_layer_ms if shape.experts else 0))
        batch_ms = batch * constants.sequence_ms + self._matrices_ms(batch) + self._attention_ms(batch, context)
        return read_ms + offload_ms + layers_ms + batch_ms + self._hops_ms() + self._sending_ms(batch)

    def _attention_ms(self, batch: float, context: int) -> float:
        """Every head works through the cache that it shares with others, which tells with latent attention."""
        values = sum(
            layers.count * layers.values_per_head * min(context, layers.window or context) / layers.tokens_per_entry
            for layers in self.shape.caches
        )
        operations = 2 * batch * values * self.shape.heads / self.parallel.tensor
        return operations / (self.rates.fp16_tflops * 1e9 * self.constants.attention_share)

    def prefill_ms(self, tokens: int) -> float:
        shape = self.shape
        attended = sum(
            layers.count * (tokens / 2 if layers.kind == "full" else min(tokens / 2, layers.window))
            for layers in shape.caches
        )
        if not shape.caches:  # in an encoder, every token sees all others
            attended = shape.layers * tokens
        attention_ms = self._arithmetic_ms(4 * tokens * attended * shape.hidden)
        return self._matrices_ms(tokens) + attention_ms + self._sending_ms(tokens)

    def _weight_bytes(self, batch: float) -> float:
        """Counts what one GPU reads in a step: rows of the embedding, and only the experts that the tokens choose."""
        shape = self.shape
        checkpoint = self.case.metadata.checkpoint
        gpus = self.parallel.tensor * self.parallel.pipeline
        table = shape.vocab * shape.hidden
        table_bytes = 2 * table / gpus
        tables = 1 if shape.tied_head else 2
        text_bytes = self.plan.budget.weight_bytes * (1 - checkpoint.weights.encoder_share)
        layer_bytes = max(0, text_bytes - tables * table_bytes)
        if not shape.experts:
            return table_bytes + layer_bytes
        always = max(1, shape.parameters - shape.expert_parameters - tables * table)
        always_bytes = layer_bytes * always / (always + shape.expert_parameters)
        if self._bits <= 4:  # such checkpoints pack the experts alone
            always_bytes = min(layer_bytes, 2 * always / gpus)
        draws = 1 + (batch - 1) * self.constants.spread_of_routing
        touched: float = 1 - (1 - shape.active_experts / shape.experts) ** draws
        return table_bytes + always_bytes + touched * (layer_bytes - always_bytes)

    @cached_property
    def _bits(self) -> int:
        checkpoint = self.case.metadata.checkpoint
        online_bits = precision(checkpoint, self.plan.options, self.case.hardware).online_bits
        return online_bits or (checkpoint.quantization and checkpoint.quantization.bits) or 16

    def _matrices_ms(self, tokens: float) -> float:
        shape = self.shape
        idle = shape.expert_parameters * (1 - shape.active_experts / max(1, shape.experts))
        active = max(1, shape.parameters - idle - shape.embedding_parameters)
        return self._arithmetic_ms(2 * tokens * active) / self._gain_of_fewer_bits

    @cached_property
    def _gain_of_fewer_bits(self) -> int:
        capability = self.case.hardware.capability
        method = precision(self.case.metadata.checkpoint, self.plan.options, self.case.hardware).method or ""
        if self._bits == 8 and capability >= _FP8_CAPABILITY:
            return 2
        return 3 if "fp4" in method and capability >= _FP4_CAPABILITY else 1

    def _arithmetic_ms(self, operations: float) -> float:
        return operations / (self.parallel.tensor * self.rates.fp16_tflops * 1e9 * self.constants.arithmetic_share)

    def _hops_ms(self) -> float:
        """Each layer has two all-reduces, and each of those a round for every doubling of the GPUs."""
        has_nvlink = self.rates.link_gb_s > _NVLINK_GB_S
        hop_ms = self.constants.nvlink_hop_ms if has_nvlink else self.constants.pcie_hop_ms
        return 2 * self.shape.layers * (self.parallel.tensor.bit_length() - 1) * hop_ms

    def _sending_ms(self, tokens: float) -> float:
        gpus = self.parallel.tensor
        link_gb_s = self.rates.link_gb_s
        sent_bytes = 2 * self.shape.layers * tokens * 2 * self.shape.hidden * 2 * (gpus - 1) / gpus
        share = self.constants.nvlink_share if link_gb_s > _NVLINK_GB_S else self.constants.pcie_share
        return sent_bytes / (link_gb_s * 1e6 * share)
