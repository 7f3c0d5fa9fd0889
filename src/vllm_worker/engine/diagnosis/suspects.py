"""Which of the few settings that a user has made an error concerns, by its words and by the code that raised it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from vllm_worker.config import images

_INNERMOST_FRAMES = 4  # the outer ones are the same for any error
_MAX_SUSPECTS = 3


@dataclass(frozen=True)
class Clues:
    """What is known of the exception that ended an engine."""

    exception: str
    text: str  # empty where a request may have written it
    frames: tuple[str, ...] = ()  # each a file and a function, the outermost first
    phase: str | None = None

    @property
    def innermost(self) -> str:
        return "\n".join(self.frames[-_INNERMOST_FRAMES:])


@dataclass(frozen=True)
class _Area:
    """A part of vLLM, with the settings that bear on it. The patterns are sought in an error and in its frames."""

    variables: str
    near: str  # what an error there speaks of
    only_if_set: str = r"(?!)"  # code or words that vLLM reaches only with the first of the variables


_AREAS = (
    _Area(
        "SPECULATIVE_CONFIG",
        r"spec_?decod|speculat|\bdraft|eagle|\bmtp|_mtp|ngram|medusa|propos",
        r"/spec_decode/|rejection_sampler|_(mtp|eagle3?)\.py|config/speculative\.py",
    ),
    _Area(
        "KV_TRANSFER_CONFIG KV_OFFLOADING_SIZE KV_OFFLOADING_BACKEND",
        r"connector|kv.?(transfer|offload)|nixl|lmcache|mooncake",
        r"/kv_transfer/|/kv_offload/|/lmcache/",
    ),
    _Area("LORA_MODULES ENABLE_LORA MAX_LORA_RANK MAX_LORAS FULLY_SHARDED_LORAS", r"lora|punica", r"vllm/lora/"),
    _Area("HF_HUB_OFFLINE", r"offline", r"\bget_model_path\b|OfflineModeIsEnabled|outgoing traffic has been disabled"),
    _Area("ENABLE_SLEEP_MODE", r"cumem|\bsleep|wake_up", r"device_allocator/cumem"),
    _Area("CPU_OFFLOAD_GB OFFLOAD_GROUP_SIZE", r"offload|\buva|pin_memory|on the same device|cpu tensor"),
    _Area("ENABLE_EPLB EPLB_CONFIG", r"eplb", r"/eplb/"),
    _Area("DISTRIBUTED_EXECUTOR_BACKEND", r"\bray\b|ray_\w+|\bRay[A-Z]", r"-packages/ray/"),
    _Area(
        "ATTENTION_BACKEND ATTENTION_CONFIG BLOCK_SIZE",
        r"attention|attn|flashinfer|\bmla|head.?(size|dim)|page.size|block.size|reshape_kv_cache",
    ),
    _Area("KV_CACHE_DTYPE CALCULATE_KV_SCALES", r"kv.?cache(?!s)|attention/|fp8|float8|e4m3|e5m2|[kv]_scale|page.size"),
    _Area("QUANTIZATION", r"quant|marlin|awq|gptq|fp8|fp4|bitsandbytes|gguf|scaled_mm|weight_(scale|loader)"),
    _Area("DTYPE", r"dtype|scalar type|b?float(16|32)|\bhalf\b|\b[bf][fp]16\b"),
    _Area(
        "RUNNER CONVERT POOLER_CONFIG HF_OVERRIDES MODEL_IMPL LOAD_FORMAT CONFIG_FORMAT",
        r"load_weights|were not initialized|no module or parameter|lm_head|pool(er|ing)|architecture",
    ),
    _Area("HF_OVERRIDES MAX_MODEL_LEN", r"\brope|_rope|rotary|yarn|max_position"),
    _Area("LOAD_FORMAT MODEL_LOADER_EXTRA_CONFIG SAFETENSORS_LOAD_STRATEGY", r"model_loader/|runai|tensorizer"),
    _Area("TOKENIZER_MODE TOKENIZER_NAME SKIP_TOKENIZER_INIT", r"tokeniz|tekken|mistral_common|vocab"),
    _Area("TRUST_REMOTE_CODE", r"transformers_modules"),
    _Area("TOOL_CALL_PARSER REASONING_PARSER CHAT_TEMPLATE", r"tool_parser|reasoning|harmony|jinja|chat.template"),
    _Area("STRUCTURED_OUTPUTS_CONFIG", r"structured_output|grammar|guidance|outlines"),
    _Area(
        "COMPILATION_CONFIG OPTIMIZATION_LEVEL CUDAGRAPH_CAPTURE_SIZES MAX_CUDAGRAPH_CAPTURE_SIZE",
        r"compil|inductor|dynamo|cuda.?graph|captur",
    ),
    _Area("MOE_BACKEND ENABLE_EXPERT_PARALLEL ALL2ALL_BACKEND", r"\bmoe|_moe|expert|all2all|deep_?ep|pplx"),
    _Area("DATA_PARALLEL_SIZE ENABLE_DBO", r"\bdp_|_dp\b|data.parallel|coordinator|ubatch"),
    _Area("PIPELINE_PARALLEL_SIZE", r"\bpp_|PPMissing|pipeline.parallel|intermediate_tensors"),
    _Area("DECODE_CONTEXT_PARALLEL_SIZE PREFILL_CONTEXT_PARALLEL_SIZE", r"\b[dp]cp|context.parallel"),
    _Area(
        "TENSOR_PARALLEL_SIZE",
        r"all_?(reduce|gather)|nccl|\btp_|divisible|partition|\bshard|device_communicators|exceeds dimension",
    ),
    _Area("ENABLE_PREFIX_CACHING MAMBA_CACHE_MODE", r"prefix.cach|block_pool|kv_cache_(manager|coordinator)|mamba"),
    _Area("ASYNC_SCHEDULING ENABLE_CHUNKED_PREFILL SCHEDULING_POLICY", r"/sched/|async_sched|chunked"),
    _Area("MAX_NUM_BATCHED_TOKENS MAX_NUM_SEQS", r"num_(batched|scheduled)_tokens|batch.size|workspace"),
    _Area(
        "LIMIT_MM_PER_PROMPT MM_PROCESSOR_KWARGS MM_ENCODER_TP_MODE MEDIA_IO_KWARGS LANGUAGE_MODEL_ONLY",
        r"multimodal|vision|visual|\bmm_|image|video|audio",
    ),
    _Area("PYTORCH_CUDA_ALLOC_CONF", r"expandable|CUDACachingAllocator"),
)
# These cannot keep an engine from starting or running, or have checks of their own.
_HARMLESS = re.compile(
    r"MODEL(_TAG)?|SERVED_MODEL_NAME|HOST|PORT|\w*(API_KEY|HF_TOKEN)|DOWNLOAD_DIR|SEED|(\w+_)?LOG(S|GING)?(_\w+)?"
    r"|ALLOW(ED)?_\w+|ENABLE_AUTO_TOOL_CHOICE|\w*GENERATION_CONFIG|VLLM_NO_USAGE_STATS|VLLM_ENABLE_CUDA_COMPATIBILITY"
)
# Most deployments have some of these, so each is seldom the cause.
_COMMON = (
    *("QUANTIZATION", "DTYPE", "TENSOR_PARALLEL_SIZE", "MAX_NUM_BATCHED_TOKENS", "ENABLE_PREFIX_CACHING"),
    *("ENABLE_CHUNKED_PREFILL", "REASONING_PARSER", "TOOL_CALL_PARSER", "MAX_NUM_SEQS", "MAX_MODEL_LEN"),
    *("GPU_MEMORY_UTILIZATION", "TRUST_REMOTE_CODE", "ENFORCE_EAGER"),
)
_DEFAULT_VALUES = ("auto", "none", "null", "{}", "[]")
_WORD_OF_A_VALUE = re.compile(r"[a-z][a-z0-9_]{3,}|\b\d{4,}\b", re.IGNORECASE)
_IN_ANY_VALUE = {"true", "false", "none", "null", "model", "method", "backend", "config", "type", "mode", "name"}


def worth_suspecting(settings: Mapping[str, str]) -> dict[str, str]:
    """Takes values as text, by the names of their variables."""
    made = {name: value for name, value in settings.items() if value.lower() not in _DEFAULT_VALUES}
    return {name: value for name, value in made.items() if not _HARMLESS.fullmatch(name)}


def touched(clues: Clues, given: Mapping[str, str], *, may_be_more: bool) -> list[str]:
    """Returns the likeliest first. With `may_be_more`, the user may have made settings that are not given."""
    weights = {name: _weight(name, value, clues) for name, value in given.items()}
    whole = "\n".join([clues.exception, clues.text, *clues.frames])
    for area in _AREAS:
        names = area.variables.split()
        is_reached = re.search(area.only_if_set, whole)
        if is_reached and may_be_more and not given.keys() & set(names):
            weights[names[0]] = 0
        for name in weights.keys() & set(names):
            weights[name] += 4 * bool(is_reached)
            weights[name] += 2 * bool(re.search(area.near, clues.text, re.IGNORECASE))
            weights[name] += bool(re.search(area.near, clues.innermost, re.IGNORECASE))
    suspects = [name for name in by_risk(weights) if weights[name]]
    return sorted(suspects, key=lambda name: -weights[name])[:_MAX_SUSPECTS]


def _weight(name: str, value: str, clues: Clues) -> int:
    spelled = name.removeprefix("VLLM_").removeprefix("USE_").removeprefix("ENABLE_").replace("_", "[-_ ]?")
    words = {word for word in _WORD_OF_A_VALUE.findall(value) if word.lower() not in _IN_ANY_VALUE}
    weight = 0
    if re.search(rf"(?<![a-z0-9_])(VLLM_|USE_|ENABLE[-_])*{spelled}", clues.text, re.IGNORECASE):
        weight += 4
    if any(re.search(rf"\b{word}", clues.text, re.IGNORECASE) for word in words):
        weight += 2
    if re.search(spelled, clues.innermost, re.IGNORECASE):
        weight += 1
    return weight


def named_in(text: str) -> list[str]:
    """Returns the variables for the flags that vLLM's own message speaks of."""
    flags = images.DEFAULT.flags.keys() | images.NEXT.flags.keys()
    names = []
    for word in re.findall(r"--[a-z][\w-]+|\b[a-z]+(?:_[a-z0-9]+)+\b|\bVLLM_[A-Z0-9_]+", text):
        name = option_of(word)
        if (name in flags or name.startswith("VLLM_")) and not _HARMLESS.fullmatch(name.upper()):
            names.append(name.upper())
    return list(dict.fromkeys(names))[:_MAX_SUSPECTS]


def option_of(flag: str) -> str:
    return flag.removeprefix("--no-").removeprefix("--").replace("-", "_")


def by_risk(names: Mapping[str, object]) -> list[str]:
    """The rarer a setting, the less it has been tried. Those with an area here are known to reach deep."""
    in_areas = " ".join(area.variables for area in _AREAS).split()

    def rank(name: str) -> tuple[int, int]:
        if name in _COMMON:
            return 2, _COMMON.index(name)
        return (0, in_areas.index(name)) if name in in_areas else (1, 0)

    return sorted(sorted(names), key=rank)


def is_common(name: str) -> bool:
    return name in _COMMON
