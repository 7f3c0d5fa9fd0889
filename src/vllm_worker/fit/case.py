"""The planner's input: a model with its options on a machine, and what the planner does not understand of it."""

import contextlib
import re
from dataclasses import dataclass, replace
from typing import Literal

from vllm_worker.config.access import is_serverless
from vllm_worker.config.deployment import Deployment
from vllm_worker.config.flags import Options
from vllm_worker.config.front_end import is_on
from vllm_worker.config.schema import WITHOUT_ENGINE, Schema
from vllm_worker.config.settings import VARIABLES
from vllm_worker.config.values import parse_int
from vllm_worker.fit.hardware import Hardware
from vllm_worker.model.parts import Metadata

SIZE_OPTIONS = tuple(
    f"{kind}_parallel_size" for kind in ("tensor", "pipeline", "data", "prefill_context", "decode_context")
)


@dataclass(frozen=True)
class Parallel:
    tensor: int = 1
    pipeline: int = 1
    data: int = 1
    prefill_context: int = 1
    decode_context: int = 1  # shares the GPUs of `tensor`, and splits each request's tokens among them

    @classmethod
    def of(cls, options: Options) -> "Parallel":
        return cls(*(options.get(name, 1) for name in SIZE_OPTIONS))

    @property
    def gpus(self) -> int:
        return self.tensor * self.pipeline * self.data * self.prefill_context

    def share_of_weights(self, expert_share: float) -> float:
        """Returns one GPU's share. Experts are always spread over all ranks, and the rest is copied."""
        return expert_share / self.gpus + (1 - expert_share) / (self.tensor * self.pipeline)


@dataclass(frozen=True)
class Case:
    metadata: Metadata
    options: Options
    hardware: Hardware
    schema: Schema = WITHOUT_ENGINE
    use_all_gpus: bool = True
    allow_long_context: bool = False
    cpu_kv_cache_gib: int | None = None
    unjudged_arguments: tuple[str, ...] = ()
    adapters_on_request: bool = False
    start_mode: Literal["auto", "fast", "throughput"] = "auto"
    is_serverless: bool = True
    has_stored_cache: bool = False  # of compiled code for this plan
    has_fused_norm: bool = True  # the feature
    download_hides_the_compile: bool = False
    vllms_variables: tuple[str, ...] = ()  # the names of those that are set
    never_stops: bool = False  # it is one of an endpoint's active workers

    @classmethod
    def of(cls, deployment: Deployment, metadata: Metadata, hardware: Hardware, schema: Schema) -> "Case":
        env = deployment.env
        cpu_kv_cache_gib = None
        with contextlib.suppress(KeyError, ValueError):
            cpu_kv_cache_gib = parse_int(env["VLLM_CPU_KVCACHE_SPACE"])
        settings = deployment.settings
        return cls(
            metadata,
            deployment.options | ({"enable_lora": True} if metadata.tune else {}),
            hardware,
            schema,
            use_all_gpus=settings.use_all_gpus,
            allow_long_context=is_on(env, "VLLM_ALLOW_LONG_MAX_MODEL_LEN"),
            cpu_kv_cache_gib=cpu_kv_cache_gib,
            unjudged_arguments=tuple(deployment.raw_arguments),
            adapters_on_request=bool(settings.lora_sources),
            start_mode=settings.start_mode,
            is_serverless=_starts_often(deployment),
            vllms_variables=tuple(name for name in env if name.startswith("VLLM_") and name not in VARIABLES),
            has_fused_norm="fused_norm" in settings.features,
        )

    def with_options(self, changes: Options) -> "Case":
        return replace(self, options=self.options | changes)

    def on(self, hardware: Hardware) -> "Case":
        """Returns the same case on other GPUs, over all of which it is then spread."""
        options = {name: value for name, value in self.options.items() if name not in SIZE_OPTIONS}
        return replace(self, hardware=hardware, options=options, use_all_gpus=True)


def _starts_often(deployment: Deployment) -> bool:
    """A queue's worker that is on no Pod is being planned or tried for serverless."""
    is_for_a_queue = "RUNPOD_POD_ID" not in deployment.env and deployment.settings.worker_mode == "queue"
    return is_serverless(deployment.env) or is_for_a_queue


# In memory.py, choices.py and quantization.py.
_MODELLED = """max_model_len gpu_memory_utilization kv_cache_memory_bytes num_gpu_blocks_override block_size dtype
    kv_cache_dtype quantization load_format config_format hf_overrides max_num_seqs max_num_batched_tokens
    enable_chunked_prefill enforce_eager performance_mode tensor_parallel_size pipeline_parallel_size data_parallel_size
    enable_expert_parallel decode_context_parallel_size prefill_context_parallel_size cpu_offload_gb offload_group_size
    offload_num_in_group offload_prefetch_step enable_lora max_loras max_lora_rank speculative_config
    language_model_only limit_mm_per_prompt runner convert"""
# These change neither the weights on a GPU nor what a token takes of the cache. A refusal assumes next to no overhead.
_HARMLESS = re.compile(
    r"""(?!offload_|quantization_|mm_encoder_only)(
    seed|served_model_name|trust_remote_code|code_revision|(skip_)?tokenizer\w*|\w*generation_config|\w*logprobs\w*
    |logits_processors|allow\w+|download_dir|ignore_patterns|safetensors_\w+|use_tqdm_on_load|max_parallel_loading_workers
    |model_loader_extra_config|\w*_(backend|parser|parser_plugin|timeout|timeout_seconds|interval)|\w*prefix_cach\w+
    |(compilation|kernel|structured_outputs|reasoning|pooler|profiler|kv_events|watermark)_config|optimization_level
    |\w*cudagraph\w*|async_scheduling|disable_(log_stats|custom_all_reduce|cascade_attn|chunked_mm_input)|\w*_metrics
    |enable_(log_requests|flashinfer_autotune|prompt_embeds|sleep_mode|dbo|mm_embeds)|\w*lora\w*|numa_\w+|mamba_\w+
    |mm_\w+|media_io_kwargs|interleave_mm_strings|skip_mm_profiling|video_\w+|max_num_\w+|long_prefill_\w+
    |schedul\w+|renderer_num_workers|kv_offloading_size|ray_workers_use_nsight|master_\w+|fail_on_environ_validation)""",
    re.VERBOSE,
)
OUTSIDE_THE_ENGINE = ("Frontend", "ObservabilityConfig", "LoggingConfig")
_SIZED_KV_DTYPES = re.compile(r"auto|b?float16|fp8(_e\dm\d|_inc|_ds_mla)?")
_UNSIZED_METHODS = ("torchao", "humming", "online", "experts_int8", "nvfp4_per_token", "mxfp4")
# With one of these, vLLM builds another model than the files at hand describe.
OTHER_MODEL = ("hf_config_path", "model_class_overrides", "worker_cls")
# With one of these, this worker's GPUs are not all that there are.
OTHER_GPUS = ("nnodes", "data_parallel_size_local", "data_parallel_rank", "data_parallel_start_rank", "device_ids")


def unknowns(case: Case) -> list[str]:
    """Names, in the user's words, what the planner does not understand. A refusal needs there to be none."""
    options = case.options
    checkpoint = case.metadata.checkpoint
    found = [name.upper() for name, value in options.items() if _is_unknown(name, value, case)]
    if not _SIZED_KV_DTYPES.fullmatch(options.get("kv_cache_dtype", "auto")):
        found.append(f"KV_CACHE_DTYPE={options['kv_cache_dtype']}")
    if options.get("quantization") in _UNSIZED_METHODS and not checkpoint.quantization:
        found.append(f"QUANTIZATION={options['quantization']}")
    found += [word for word in case.unjudged_arguments if word.startswith("-")]
    return found + [f"the model's {key}" for key in checkpoint.unknowns]


def _is_unknown(name: str, value: object, case: Case) -> bool:
    flag = case.schema.flags.get(name)
    if name in _MODELLED.split() or name == "chat_template" or (flag and flag.group in OUTSIDE_THE_ENGINE):
        return False
    is_default = value in (False, "auto") or (name == "nnodes" and value == 1)  # as forms send them
    return not is_default and not _HARMLESS.fullmatch(name)
